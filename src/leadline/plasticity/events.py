"""A trial's spikes, packed by Kenyon cell."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.plasticity.rules import (
    Indices,
    is_array,
    is_plain_empty,
    is_whole,
    refuse,
    require_rising,
    require_under,
    sealed,
    vector,
    whole,
)


@dataclass(frozen=True, eq=False)
class Prepared:
    """What `prepare_events` returns. Cell `kc[i]` spiked at the ticks `spike_steps[offsets[i] : offsets[i + 1]]`."""

    kc: Indices
    offsets: NDArray[np.int64]
    spike_steps: Indices
    steps: int
    command_steps: Indices
    n_neurons: int
    seconds: float = 0.0  # that preparing took


def prepare_events(
    step: Indices, neuron_idx: Indices, kc: Indices, steps: int, command_steps: Any, n_neurons: int = 166_700
) -> Prepared:
    """Check a trial's spikes, and keep those of the cells `kc`.

    prepared = prepare_events(np.int32([3, 3, 8]), np.int32([0, 5, 5]), np.int32([2, 5]), 10, [4, 9])
    """
    began = time.perf_counter()
    kc, steps, commands, n_neurons = _frame("", kc, steps, command_steps, n_neurons)
    ticks = vector("step", step, np.int32)
    neurons = vector("neuron_idx", neuron_idx, np.int32)
    if len(ticks) != len(neurons):
        refuse("step and neuron_idx", f"have one length, not {len(ticks):,} and {len(neurons):,}")
    require_under("step", ticks, steps, "steps")
    require_under("neuron_idx", neurons, n_neurons, "n_neurons")
    if ((ticks[1:] < ticks[:-1]) | ((ticks[1:] == ticks[:-1]) & (neurons[1:] <= neurons[:-1]))).any():
        refuse("step and neuron_idx", "be unique pairs, sorted by tick and then by neuron")

    kept = np.isin(neurons, kc)
    cells = places(kc, neurons[kept])
    offsets = np.append(0, np.cumsum(np.bincount(cells, minlength=len(kc))))
    order = np.argsort(cells.astype(np.min_scalar_type(len(kc))), kind="stable")  # narrow keys sort faster
    return Prepared(
        kc, sealed(offsets), sealed(ticks[kept][order]), steps, commands, n_neurons, time.perf_counter() - began
    )


def places(kc: Indices, neurons: Indices) -> Indices:
    """Of neurons that are all among `kc`. A table is faster than a search, unless the ids are far apart."""
    if kc[-1] > 100 * len(neurons):
        return np.searchsorted(kc, neurons).astype(np.int32)
    table = np.empty(int(kc[-1]) + 1, np.int32)
    table[kc] = np.arange(len(kc))
    return table[neurons]


def checked(given: object) -> Prepared:
    """A copy. The original may have been forged or changed."""
    if not isinstance(given, Prepared):
        refuse("prepared", f"come from prepare_events, and not be a {type(given).__name__}")
    own = {name: getattr(given, name, None) for name in Prepared.__dataclass_fields__}
    kc, steps, commands, n_neurons = _frame(
        "prepared.", own["kc"], own["steps"], own["command_steps"], own["n_neurons"]
    )
    offsets = vector("prepared.offsets", own["offsets"], np.int64, len(kc) + 1)
    ticks = vector("prepared.spike_steps", own["spike_steps"], np.int32)
    if offsets[0] != 0 or offsets[-1] != len(ticks) or (offsets[1:] < offsets[:-1]).any():
        refuse("prepared.offsets", "run from 0 to the number of spikes, and never fall")
    require_under("prepared.spike_steps", ticks, steps, "steps")
    rises = np.ones(len(ticks) + 1, bool)
    rises[1:-1] = ticks[1:] > ticks[:-1]
    rises[offsets] = True
    if not rises.all():
        refuse("prepared.spike_steps", "rise strictly within each cell")
    if not (isinstance(seconds := own["seconds"], float) and 0 <= seconds < np.inf):
        refuse("prepared.seconds", "be a duration")
    return Prepared(kc, offsets, ticks, steps, commands, n_neurons, seconds)


def _frame(
    owner: str, kc: object, steps: object, commands: Any, n_neurons: object
) -> tuple[Indices, int, Indices, int]:
    tick_count, neuron_count = whole(f"{owner}steps", steps, 1), whole(f"{owner}n_neurons", n_neurons, 1)
    if not len(cells := vector(f"{owner}kc", kc, np.int32)):
        refuse(f"{owner}kc", "not be empty")
    require_under(f"{owner}kc", cells, neuron_count, "n_neurons")
    require_rising(f"{owner}kc", cells)

    name = f"{owner}command_steps"
    if isinstance(commands, list | tuple | range) and all(map(is_whole, commands)):
        commands = np.array([int(own) for own in commands], object)
    elif not (is_array(commands) and commands.ndim == 1 and (commands.dtype.kind in "iu" or is_plain_empty(commands))):
        refuse(name, "be a list or a vector of integers")
    require_under(name, commands, tick_count, "steps")
    require_rising(name, commands)
    return cells, tick_count, sealed(commands.astype(np.int32)), neuron_count
