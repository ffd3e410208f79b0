"""What every trunk offers."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from leadline.forecast.config import ModelConfig
from leadline.nn.layers import CfC
from leadline.nn.recurrent import Recurrent

State = tuple[Tensor, ...]  # all that a model remembers; each part has the lanes first


class Trunk(nn.Module):
    """`(x, reset, state) -> (hidden, state)`. `x` is [lanes, steps, inputs], scaled, and a fresh state is all zeros."""

    reads_levels: ClassVar[bool] = False  # and not the features
    width: int  # of `hidden`
    state_shapes: list[tuple[int, ...]]  # of one lane
    floats_per_event: int  # activations and their gradients, at the peak of a training step

    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__()

    @property
    def cfc(self) -> CfC | None:
        """The cell that gives `hidden`, if it is a CfC. Its state is then the last part."""
        return None

    def cell_parameters(self) -> list[nn.Parameter]:
        """The recurrent cell's weights, which learn at the heads' rate."""
        return [own for layer in self.modules() if isinstance(layer, Recurrent) for own in layer.parameters()]

    def feature_weights(self, x: Tensor) -> Tensor | None:
        """The weight that variable selection gives each input, with a mean of 1."""
        return None


def level_sides(x: Tensor) -> Tensor:
    """The level inputs as [..., levels, 4]: the ask's price and size, then the bid's."""
    skew, total = x.view(*x.shape[:-1], -1, 4).chunk(2, -1)
    return torch.cat([total + skew, total - skew], -1) * math.sqrt(0.5)
