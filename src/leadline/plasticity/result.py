"""What a run gives, and the check that each one passes."""

import copy
import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from leadline.plasticity.rules import Floats
from leadline.plasticity.trials import Synapses, Trial

_ONE = np.float32(1).view(np.uint32)


@dataclass(frozen=True, eq=False)
class Result:
    """One trial's outcome. The arrays are float32 and read-only, and traces are in the order of `kc`."""

    sampled_trace: Floats
    final_trace: Floats
    snapshots: Floats  # [commands, KCs]
    delta_after: Floats
    _timing: dict[str, float] = field(repr=False)
    _audit: dict[str, Any] = field(repr=False)

    @property
    def timing(self) -> dict[str, float]:
        """In seconds, for the whole call."""
        return dict(self._timing)

    @property
    def audit(self) -> dict[str, Any]:
        return copy.deepcopy(self._audit)


class Outputs(NamedTuple):
    """A row a trial, but for the snapshots, which have a row a command."""

    sampled: Floats
    last: Floats
    snapshots: Floats
    after: Floats


class Clock:
    def __init__(self) -> None:
        parts = "input_checks", "preparation", "build", "packing", "transfers", "kernels", "output_checks"
        self.seconds = dict.fromkeys(parts, 0.0)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - began


def require_sound(outputs: Outputs, synapses: Synapses, trials: Sequence[Trial]) -> None:
    """A failure here is a fault of the code or of the hardware, and not of the input."""
    lower = functools.cache(lambda floor: -floor * synapses.base)
    elsewhere = functools.cache(lambda compartment: synapses.compartments != compartment)
    # As unsigned integers, only the floats from +0 to 1 are at most 1.
    if any(own.view(np.uint32).max(initial=0) > _ONE for own in outputs[:3]):
        raise RuntimeError("Plasticity failed its own check: a trace is outside [0, 1].")
    for trial, after in zip(trials, outputs.after, strict=True):
        if not (after >= lower(trial.floor)).all() or after.max(initial=0) > 0:
            raise RuntimeError("Plasticity failed its own check: a delta is beyond its floor, or above 0.")
        changed = after.view(np.uint32) != trial.before.view(np.uint32)
        if (changed & elsewhere(trial.compartment) if trial.d and not trial.frozen else changed).any():
            raise RuntimeError("Plasticity failed its own check: a synapse changed that was not to learn.")
