"""The parts of a live stream that have no native code, and so run in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.market import Float32Array, Mask
from leadline.runtime.device import default_precision


class PythonStage(NamedTuple):
    """Its outputs times `weights` are added to the other stages'."""

    predict: Callable[[Tensor, Tensor, tuple[Tensor, ...]], tuple[Tensor, tuple[Tensor, ...]]]
    initial_state: tuple[Tensor, ...]
    weights: Float32Array  # [horizons, outputs]


class PythonStages:
    """Runs one stream's stages, and holds their states."""

    def __init__(self, stages: Sequence[PythonStage]) -> None:
        self._stages, self._states = stages, [stage.initial_state for stage in stages]

    def step(self, inputs: Float32Array, reset: bool) -> Float32Array:
        return self.run(inputs[None], np.array([reset])).ravel()

    def run(self, inputs: Float32Array, resets: Mask) -> Float32Array:
        """Returns their part of the outputs, as [events, horizons * 3]."""
        total = torch.zeros(len(inputs), len(self._stages[0].weights), 3, dtype=torch.float32, device="cpu")
        batch = torch.from_numpy(inputs[None]), torch.from_numpy(resets[None])
        with default_precision(), torch.no_grad():
            for index, stage in enumerate(self._stages if len(inputs) else ()):
                outputs, self._states[index] = stage.predict(*batch, self._states[index])
                total[..., : outputs.shape[-1]] += torch.from_numpy(stage.weights) * outputs[0]
        return total.flatten(1).numpy()

    def saved(self) -> list[NDArray[Any]]:
        return [part.numpy() for state in self._states for part in state]

    def restore(self, parts: Iterator[NDArray[Any]]) -> None:
        self._states = [tuple(torch.tensor(next(parts)) for _ in old) for old in self._states]
