"""Runs one trial, or many at once, on any back end, and checks what comes out."""

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from leadline.native import _core
from leadline.plasticity import backends, inputs
from leadline.plasticity.inputs import Floats, Indices, Prepared, Synapses, Trial, is_array, reject
from leadline.runtime.installation import library_versions
from leadline.runtime.kernels.receipts import KernelUsage

COMPARTMENTS = "B2B'2a", "a1", "y2a'1", "y5B'2a"
"""The default names of the mushroom body's compartments."""

_BACKENDS = {"cpu": backends.run_native, "cuda": backends.run_cuda, "reference": backends.run_reference}
_library_versions = functools.cache(library_versions)

Value = TypeVar("Value")
PerTrial: TypeAlias = Value | Sequence[Value]


@dataclass(frozen=True, eq=False)
class Result:
    """One trial's outcome. The arrays are float32 and read-only, and traces are in the order of `kc`.

    Attributes:
        sampled_trace: The traces at the last command, or zeros without one, [KCs].
        final_trace: The traces after the last tick, [KCs].
        snapshots: The traces at each command, [commands, KCs].
        delta_after: The synapses' new deltas in mV, [synapses].

    Examples:
        >>> kc, base = np.int32([2, 5]), np.ones(2, np.float32)
        >>> prepared = prepare_events(np.int32([1, 3]), kc, kc, steps=10, command_steps=[4])
        >>> print(run(prepared, kc, ["a1", "a1"], "a1", np.zeros_like(base), base).delta_after)
    """

    sampled_trace: Floats
    final_trace: Floats
    snapshots: Floats
    delta_after: Floats
    _timing: dict[str, float] = field(repr=False)
    _audit: dict[str, Any] = field(repr=False)

    @property
    def timing(self) -> dict[str, float]:
        """The seconds that each phase took, for all the trials of the call together."""
        return dict(self._timing)

    @property
    def audit(self) -> dict[str, Any]:
        """How the result was made: the back end, the counts, the decay's bits, versions and the kernel's receipt."""
        return copy.deepcopy(self._audit)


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
    """Runs one trial, which weakens the synapses in `compartment` by their cells' traces at the last command.

    Args:
        prepared: The trial's spikes and commands, from `prepare_events`.
        candidate_sources: The neuron id of each synapse's KC, int32 [synapses].
        candidate_compartments: The name of each synapse's compartment, [synapses].
        compartment: The name of the compartment that learns.
        delta_before: Each synapse's change so far in mV, float32 [synapses], from its floor to +0.
        base_candidate: Each synapse's base weight in mV, float32 [synapses], finite and positive.
        d: The dopamine gate: 1 to learn, or 0 not to.
        frozen: If true, no delta changes.
        eta_mv: The learning rate: the mV that a trace of 1 takes off.
        floor_fraction: A delta's floor is minus this fraction of its base. It is above 0 and at most 1.
        decay: What each tick multiplies a trace by. It is above 0 and at most 1.
        device: "cpu", "cuda", or "reference" for the plain NumPy loop. All give the same bits.
        compartments: The names of all compartments.
        repeats: How often to compute it, for timing. Each starts from `delta_before`, and times are means.

    Returns:
        The traces and the new deltas.

    Examples:
        >>> kc, base = np.int32([2, 5]), np.ones(2, np.float32)
        >>> prepared = prepare_events(np.int32([1, 3]), kc, kc, steps=10, command_steps=[4])
        >>> delta = run(prepared, kc, ["a1", "a1"], "a1", np.zeros_like(base), base, eta_mv=0.1).delta_after
    """
    trial = {"prepared": prepared, "compartment": compartment, "delta_before": delta_before, "d": d, "frozen": frozen}
    trial |= {"eta_mv": eta_mv, "floor_fraction": floor_fraction, "decay": decay}
    return _run([trial], (candidate_sources, candidate_compartments, base_candidate, compartments), device, repeats)[0]


def run_many(
    prepared: PerTrial[Prepared],
    candidate_sources: Indices,
    candidate_compartments: Any,
    compartment: PerTrial[str],
    delta_before: PerTrial[Floats],
    base_candidate: Floats,
    d: PerTrial[int] = 1,
    frozen: PerTrial[bool] = False,
    eta_mv: PerTrial[float] = 0.05,
    floor_fraction: PerTrial[float] = 0.9,
    decay: PerTrial[float] = 0.9999,
    device: str = "cpu",
    *,
    compartments: Sequence[str] = COMPARTMENTS,
    repeats: int = 1,
) -> list[Result]:
    """Runs independent trials on the same KCs and synapses in one launch. Each equals that trial's `run`.

    Args:
        prepared: As in `run`, or a list with one for each trial. All have the same `kc`.
        candidate_sources: As in `run`. All trials share it.
        candidate_compartments: As in `run`. All trials share it.
        compartment: The compartment that learns, or one for each trial.
        delta_before: The deltas in mV, [synapses] or [trials, synapses].
        base_candidate: As in `run`. All trials share it.
        d: The dopamine gate, or one for each trial.
        frozen: Whether the deltas are frozen, or a flag for each trial.
        eta_mv: The learning rate in mV, or one for each trial.
        floor_fraction: The floor as a fraction of the base, or one for each trial.
        decay: The traces' decay per tick, or one for each trial.
        device: "cpu", "cuda" or "reference".
        compartments: The names of all compartments.
        repeats: How often to compute them, for timing.

    Returns:
        A result for each trial.

    Examples:
        >>> kc, base = np.int32([2, 5]), np.ones(2, np.float32)
        >>> prepared = prepare_events(np.int32([1, 3]), kc, kc, steps=10, command_steps=[4])
        >>> results = run_many(prepared, kc, ["a1", "a1"], "a1", np.zeros_like(base), base, decay=[0.5, 0.9])
    """
    arguments: dict[str, Any] = {"prepared": prepared, "compartment": compartment, "delta_before": delta_before, "d": d}
    arguments |= {"frozen": frozen, "eta_mv": eta_mv, "floor_fraction": floor_fraction, "decay": decay}
    per_trial = {
        name: list(value)
        for name, value in arguments.items()
        if isinstance(value, list | tuple) or (is_array(value) and value.ndim == (2 if name == "delta_before" else 1))
    }
    first = next(iter(per_trial), None)
    count = len(per_trial[first]) if first else 1
    for name, values in per_trial.items():
        if not values or len(values) != count:
            reject(name, f"have {count:,} trials as {first} does, not {len(values):,}" if count else "have a trial")
    trials = [arguments | {name: values[index] for name, values in per_trial.items()} for index in range(count)]
    return _run(trials, (candidate_sources, candidate_compartments, base_candidate, compartments), device, repeats)


def _run(arguments: Sequence[Mapping[str, Any]], shared: tuple[Any, ...], device: object, repeats: int) -> list[Result]:
    if not isinstance(device, str) or device not in _BACKENDS:
        reject("device", f"be one of {', '.join(_BACKENDS)}, not {device!r}")
    repeats = inputs.check_integer("repeats", repeats, 1)
    timer = backends.Timer()
    usage = KernelUsage()
    with _core.DefaultFloats(), np.errstate(under="ignore", over="ignore"):
        with timer.phase("input_checks"):
            synapses, trials = inputs.check_trials(arguments, *shared)
        for _ in range(repeats):
            outputs = _BACKENDS[device](synapses, trials, timer)
            with timer.phase("output_checks"):
                _check_outputs(outputs, synapses, trials)

    for phase in "packing", "transfers", "kernels", "output_checks":
        timer.seconds[phase] /= repeats
    timer.seconds["preparation"] = sum({id(trial.events): trial.events.seconds for trial in trials}.values())
    audit = {
        "backend": {"cpu": f"native ({_core.instruction_set()})", "cuda": "cuda", "reference": "numpy"}[device],
        "trials": len(trials),
        "repeats": repeats,
        "synapses": len(synapses.base),
        "versions": _library_versions(),
        "receipt": next(iter(usage.receipts()), None) if device == "cuda" else None,
    }
    sampled, last, all_snapshots, after = map(inputs.read_only, outputs)
    ends = np.cumsum([len(trial.events.command_steps) for trial in trials[:-1]], dtype=np.int64)
    return [
        Result(sampled[row], last[row], snapshots, after[row], timer.seconds, audit | _trial_audit(trial))
        for row, (trial, snapshots) in enumerate(zip(trials, np.split(all_snapshots, ends), strict=True))
    ]


def _check_outputs(outputs: backends.Outputs, synapses: Synapses, trials: Sequence[Trial]) -> None:
    """Raises if the outputs break the rule's invariants, which is a fault of the code or the hardware."""
    lower_bounds = functools.cache(lambda floor: -floor * synapses.base)
    outside = functools.cache(lambda compartment: synapses.compartments != compartment)
    # As unsigned integers, only the floats from +0 to 1 are at most 1.
    if any(traces.view(np.uint32).max(initial=0) > np.float32(1).view(np.uint32) for traces in outputs[:3]):
        raise RuntimeError("Plasticity failed its own check: a trace is outside [0, 1].")
    for trial, after in zip(trials, outputs.after, strict=True):
        if not (after >= lower_bounds(trial.floor)).all() or after.max(initial=0) > 0:
            raise RuntimeError("Plasticity failed its own check: a delta is beyond its floor, or above 0.")
        changed = after.view(np.uint32) != trial.delta_before.view(np.uint32)
        if (changed & outside(trial.compartment) if trial.d and not trial.frozen else changed).any():
            raise RuntimeError("Plasticity failed its own check: a synapse changed that was not to learn.")


def _trial_audit(trial: Trial) -> dict[str, Any]:
    events = trial.events
    counts = {"neurons": events.n_neurons, "kcs": len(events.kc), "kc_spikes": len(events.spike_steps)}
    counts |= {"steps": events.steps, "commands": len(events.command_steps)}
    return {**counts, "decay_bits": f"0x{int(trial.decay.view(np.uint32)):08x}"}
