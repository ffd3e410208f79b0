"""Running one trial, or many at once, on any of the three paths."""

import functools
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

import numpy as np

from leadline.native import _core
from leadline.plasticity.events import Prepared
from leadline.plasticity.result import Clock, Result, require_sound
from leadline.plasticity.rules import Floats, Indices, is_array, refuse, sealed, whole
from leadline.plasticity.trials import Trial, checked_inputs
from leadline.runtime.installation import library_versions
from leadline.runtime.kernels.usage import KernelUsage

COMPARTMENTS = "B2B'2a", "a1", "y2a'1", "y5B'2a"
_PATHS = {"cpu": "batch", "cuda": "cuda", "reference": "reference"}
_versions = functools.cache(library_versions)

Value = TypeVar("Value")
Each: TypeAlias = Value | Sequence[Value]


def run(
    prepared: Prepared,
    candidate_sources: Indices,
    candidate_compartments: Any,
    compartment: str,
    delta_before: Floats,
    base_candidate: Floats,
    d: int = 1,
    frozen: bool = False,
    eta_mv: float = 0.05,
    floor_fraction: float = 0.9,
    decay: float = 0.9999,
    device: str = "cpu",
    *,
    compartments: Sequence[str] = COMPARTMENTS,
    repeats: int = 1,
) -> Result:
    """Trace one trial, and weaken the synapses in `compartment` by their cells' traces at the last command.

    `device` is "cpu", "cuda" or "reference". With `repeats`, each starts from `delta_before`, and times are means.

        result = run(prepared, sources, labels, "a1", delta, base, eta_mv=0.1)
        delta = result.delta_after
    """
    trial = {"prepared": prepared, "compartment": compartment, "delta_before": delta_before, "d": d, "frozen": frozen}
    trial |= {"eta_mv": eta_mv, "floor_fraction": floor_fraction, "decay": decay}
    return _run([trial], (candidate_sources, candidate_compartments, base_candidate, compartments), device, repeats)[0]


def run_many(
    prepared: Each[Prepared],
    candidate_sources: Indices,
    candidate_compartments: Any,
    compartment: Each[str],
    delta_before: Each[Floats],
    base_candidate: Floats,
    d: Each[int] = 1,
    frozen: Each[bool] = False,
    eta_mv: Each[float] = 0.05,
    floor_fraction: Each[float] = 0.9,
    decay: Each[float] = 0.9999,
    device: str = "cpu",
    *,
    compartments: Sequence[str] = COMPARTMENTS,
    repeats: int = 1,
) -> list[Result]:
    """Independent trials on the same synapses, in one launch. Each equals that trial's `run`.

    Any argument but those of the synapses may be a list or an array, with an item for each trial.

        results = run_many(prepared, sources, labels, "a1", delta, base, decay=[0.999, 0.9999], device="cuda")
    """
    given: dict[str, Any] = {"prepared": prepared, "compartment": compartment, "delta_before": delta_before, "d": d}
    given |= {"frozen": frozen, "eta_mv": eta_mv, "floor_fraction": floor_fraction, "decay": decay}
    listed = {
        name: list(own)
        for name, own in given.items()
        if isinstance(own, list | tuple) or (is_array(own) and own.ndim == 1 + (name == "delta_before"))
    }
    first = next(iter(listed), None)
    count = len(listed[first]) if first else 1
    for name, own in listed.items():
        if not own or len(own) != count:
            refuse(name, f"have {count:,} trials as {first} does, not {len(own):,}" if count else "have a trial")
    trials = [given | {name: own[index] for name, own in listed.items()} for index in range(count)]
    return _run(trials, (candidate_sources, candidate_compartments, base_candidate, compartments), device, repeats)


def _run(
    given: Sequence[Mapping[str, Any]], shared: tuple[Any, Any, Any, Any], device: object, repeats: object
) -> list[Result]:
    if not isinstance(device, str) or device not in _PATHS:
        refuse("device", f"be one of {', '.join(_PATHS)}, not {device!r}")
    count, clock, usage = whole("repeats", repeats, 1), Clock(), KernelUsage()
    with _core.DefaultFloats(), np.errstate(under="ignore", over="ignore"):
        with clock.timing("input_checks"):
            synapses, trials = checked_inputs(given, *shared)
        with clock.timing("build"):
            compute = import_module(f"leadline.plasticity.{_PATHS[device]}").compute
        for _ in range(count):
            outputs = compute(synapses, trials, clock)
            with clock.timing("output_checks"):
                require_sound(outputs, synapses, trials)

    timing = clock.seconds | {
        name: clock.seconds[name] / count for name in ("packing", "transfers", "kernels", "output_checks")
    }
    timing["preparation"] = sum({id(own.events): own.events.seconds for own in trials}.values())
    audit = {
        "backend": {"cpu": f"native ({_core.instruction_set()})", "cuda": "cuda", "reference": "numpy"}[device],
        "trials": len(trials),
        "repeats": count,
        "synapses": len(synapses.base),
        "versions": _versions(),
        "receipt": next(iter(usage.receipts()), None) if device == "cuda" else None,
    }
    sampled, last, snapshots, after = map(sealed, outputs)
    pieces = np.split(snapshots, np.cumsum([len(own.events.command_steps) for own in trials[:-1]], dtype=np.int64))
    return [
        Result(sampled[row], last[row], pieces[row], after[row], timing, audit | _facts(trial))
        for row, trial in enumerate(trials)
    ]


def _facts(trial: Trial) -> dict[str, Any]:
    events = trial.events
    counts = {"neurons": events.n_neurons, "kcs": len(events.kc), "kc_spikes": len(events.spike_steps)}
    counts |= {"steps": events.steps, "commands": len(events.command_steps)}
    return {**counts, "decay_bits": f"0x{int(trial.decay.view(np.uint32)):08x}"}
