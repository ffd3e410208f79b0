"""Trials as the flat arrays of `Job` in native/plasticity.hpp, and running them on the CPU."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from leadline.native import _core
from leadline.plasticity.result import Clock, Outputs
from leadline.plasticity.trials import Synapses, Trial
from leadline.runtime.threads import core_count

TRIAL_FIELDS = (
    *("offsets_row", "first_spike", "first_command", "commands", "last_tick", "table", "first_snapshot", "before_row"),
    *("compartment", "frozen"),
)
# A product that changes a trace takes off at least 2/3 of 1 - decay, even rounded, and float32 ends at e^-104.
_DECAYS_TO_REST = 160

Allocate = Callable[[tuple[int, ...], Any], NDArray[Any]]
Item = TypeVar("Item")


def pack(synapses: Synapses, trials: Sequence[Trial], empty: Allocate) -> dict[str, NDArray[Any]]:
    """The inputs, in memory from `empty`."""

    def joined(parts: Sequence[Any], dtype: Any) -> NDArray[Any]:
        out = empty((sum(map(len, parts)), *np.shape(parts[0])[1:]), dtype)
        np.concatenate(parts, out=out)
        return out

    events, event_rows = _distinct([own.events for own in trials])
    befores, before_rows = _distinct([own.before for own in trials])
    decays, tables = np.unique([own.decay for own in trials], return_inverse=True)
    spans = np.zeros(len(decays), np.int64)
    np.maximum.at(spans, tables, [min(own.events.steps, _ticks_to_rest(float(own.decay))) for own in trials])
    commands = [len(own.events.command_steps) for own in trials]
    columns = {
        "offsets_row": event_rows,
        "first_spike": _starts([len(own.spike_steps) for own in events])[event_rows],
        "first_command": _starts([len(own.command_steps) for own in events])[event_rows],
        "commands": commands,
        "last_tick": [own.events.steps - 1 for own in trials],
        "table": tables,
        "first_snapshot": _starts(commands),
        "before_row": before_rows,
        "compartment": [own.compartment if own.d else -1 for own in trials],
        "frozen": [own.frozen for own in trials],
    }
    return {
        "trials": joined([np.array([columns[name] for name in TRIAL_FIELDS]).T], np.int64),
        "factors": joined([[(-own.eta, -own.floor) for own in trials]], np.float32),
        "decays": joined([decays], np.float32),
        "table_starts": joined([[0], spans.cumsum()], np.int64),
        "offsets": joined([own.offsets[None] for own in events], np.int64),
        "spikes": joined([own.spike_steps for own in events], np.int32),
        "commands": joined([own.command_steps for own in events], np.int32),
        **{name: joined([own], own.dtype) for name, own in vars(synapses).items()},
        "before": joined([own[None] for own in befores], np.float32),
    }


def shapes(inputs: Mapping[str, NDArray[Any]]) -> dict[str, tuple[int, ...]]:
    """Of what the kernels write."""
    count, cells = len(inputs["trials"]), inputs["offsets"].shape[1] - 1
    return {
        "tables": (int(inputs["table_starts"][-1]),),
        "snapshots": (int(inputs["trials"][:, TRIAL_FIELDS.index("commands")].sum()), cells),
        "sampled": (count, cells),
        "last": (count, cells),
        "after": (count, len(inputs["base"])),
    }


def compute(synapses: Synapses, trials: Sequence[Trial], clock: Clock) -> Outputs:
    with clock.timing("packing"):
        inputs = pack(synapses, trials, np.empty)
        written = {name: np.empty(shape, np.float32) for name, shape in shapes(inputs).items()}
    with clock.timing("kernels"):
        _core.plasticity(**inputs, **written, threads=core_count())
    return Outputs(*(written[name] for name in Outputs._fields))


def _ticks_to_rest(decay: float) -> int:
    return math.ceil(_DECAYS_TO_REST / (1 - decay)) if decay < 1 else 1


def _distinct(items: Sequence[Item]) -> tuple[list[Item], list[int]]:
    """By identity; and each item's place among them."""
    found = {id(own): own for own in items}
    rows = {key: row for row, key in enumerate(found)}
    return list(found.values()), [rows[id(own)] for own in items]


def _starts(lengths: Sequence[int]) -> NDArray[np.int64]:
    return np.cumsum([0, *lengths[:-1]])
