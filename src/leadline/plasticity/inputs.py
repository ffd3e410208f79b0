"""Checks plasticity's arguments, and turns them into spikes by Kenyon cell (KC), synapses and trials.

Every error names its argument, and every array is copied, so that the caller's is neither kept nor changed.
"""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import numpy as np
from numpy.typing import NDArray

from leadline.runtime.messages import LeadlineError

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]


@dataclass(frozen=True, eq=False)
class Prepared:
    """A trial's spikes by cell, from `prepare_events`. Cell `kc[i]` has `spike_steps[offsets[i] : offsets[i + 1]]`.

    Examples:
        >>> kc = np.int32([2, 5])
        >>> prepared = prepare_events(np.int32([1, 3]), kc, kc, steps=10, command_steps=[4])
    """

    kc: Indices
    offsets: NDArray[np.int64]
    spike_steps: Indices
    steps: int
    command_steps: Indices
    n_neurons: int
    seconds: float = 0.0  # how long `prepare_events` took


@dataclass(frozen=True)
class Synapses:
    sources: Indices  # indices into `kc`
    compartments: Indices  # indices into the compartments' names
    base: Floats


@dataclass(frozen=True)
class Trial:
    events: Prepared
    delta_before: Floats
    compartment: int
    d: int
    frozen: bool
    eta: np.float32
    floor: np.float32
    decay: np.float32


def prepare_events(
    step: Indices, neuron_idx: Indices, kc: Indices, steps: int, command_steps: Any, n_neurons: int = 166_700
) -> Prepared:
    """Checks a trial's spikes, and keeps those of the Kenyon cells (KCs).

    Args:
        step: Each spike's tick, as an int32 vector.
        neuron_idx: Each spike's neuron, as an int32 vector. The pairs are unique, and sorted by tick and then neuron.
        kc: The KCs' neuron ids, as a strictly rising int32 vector with at least one.
        steps: The trial's length in ticks.
        command_steps: The ticks of the dopamine commands, strictly rising. There may be none.
        n_neurons: The number of neurons. Every id is below it.

    Returns:
        The spikes and commands, for any number of calls to `run` or `run_many`.

    Examples:
        >>> prepared = prepare_events(np.int32([3, 3, 8]), np.int32([0, 5, 5]), np.int32([2, 5]), 10, [4, 9])
    """
    started = time.perf_counter()
    kc, steps, commands, n_neurons = _check_trial_layout("", kc, steps, command_steps, n_neurons)
    ticks = _check_vector("step", step, np.int32)
    neurons = _check_vector("neuron_idx", neuron_idx, np.int32)
    if len(ticks) != len(neurons):
        reject("step and neuron_idx", f"have one length, not {len(ticks):,} and {len(neurons):,}")
    _check_below("step", ticks, steps, "steps")
    _check_below("neuron_idx", neurons, n_neurons, "n_neurons")
    if ((ticks[1:] < ticks[:-1]) | ((ticks[1:] == ticks[:-1]) & (neurons[1:] <= neurons[:-1]))).any():
        reject("step and neuron_idx", "be unique pairs, sorted by tick and then by neuron")

    is_kc = np.isin(neurons, kc)
    cells = _kc_indices(kc, neurons[is_kc])
    offsets = read_only(np.append(0, np.cumsum(np.bincount(cells, minlength=len(kc)))))
    order = np.argsort(cells.astype(np.min_scalar_type(len(kc))), kind="stable")  # narrow keys sort faster
    spike_steps = read_only(ticks[is_kc][order])
    return Prepared(kc, offsets, spike_steps, steps, commands, n_neurons, time.perf_counter() - started)


def check_trials(
    trials: Sequence[Mapping[str, Any]], sources: object, labels: Any, base: object, names: Any
) -> tuple[Synapses, list[Trial]]:
    """Checks each trial's arguments and the synapses. An object that several trials share is checked once."""
    events = {key: _check_prepared(value) for key, value in _by_identity(trials, "prepared").items()}
    kc = next(iter(events.values())).kc
    if not all(np.array_equal(prepared.kc, kc) for prepared in events.values()):
        reject("prepared", "have the same kc in every trial, since the synapses are shared")
    if not _is_strings(names) or not 0 < len(set(names)) == len(names):
        reject("compartments", "be a list of different names")
    compartments = list(map(str, names))
    synapses = _check_synapses(kc, sources, labels, base, compartments)
    deltas = {
        key: _check_vector("delta_before", value, np.float32, len(synapses.base))
        for key, value in _by_identity(trials, "delta_before").items()
    }

    @functools.cache
    def lower_bounds(floor: np.float32) -> Floats:
        if not (lower := -floor * synapses.base).all():  # a bound of -0 would turn a delta of +0 into -0
            reject("floor_fraction times base_candidate", "not underflow float32")
        return lower

    @functools.cache
    def check_delta(key: int, floor: np.float32) -> Floats:
        delta = deltas[key]
        if not (delta >= lower_bounds(floor)).all() or not ((delta < 0) | (delta.view(np.uint32) == 0)).all():
            reject("delta_before", "lie from -floor_fraction * base_candidate to 0, with zero as +0")
        return delta

    def check_trial(arguments: Mapping[str, Any]) -> Trial:
        if not isinstance(compartment := arguments["compartment"], str) or compartment not in compartments:
            reject("compartment", f"be one of {', '.join(compartments)}, not {compartment!r}")
        if not isinstance(frozen := arguments["frozen"], bool | np.bool_):
            reject("frozen", f"be True or False, not {frozen!r}")
        floor = _check_positive("floor_fraction", arguments["floor_fraction"], 1)
        delta = check_delta(id(arguments["delta_before"]), floor)
        d = check_integer("d", arguments["d"], 0, 1)
        eta, decay = _check_positive("eta_mv", arguments["eta_mv"]), _check_positive("decay", arguments["decay"], 1)
        prepared = events[id(arguments["prepared"])]
        return Trial(prepared, delta, compartments.index(compartment), d, bool(frozen), eta, floor, decay)

    checked = []
    for index, arguments in enumerate(trials):
        try:
            checked.append(check_trial(arguments))
        except LeadlineError as error:
            raise LeadlineError(f"{error} That is in trial {index}." if len(trials) > 1 else str(error)) from None
    return synapses, checked


def _by_identity(trials: Sequence[Mapping[str, Any]], name: str) -> dict[int, Any]:
    return {id(arguments[name]): arguments[name] for arguments in trials}


def _kc_indices(kc: Indices, neurons: Indices) -> Indices:
    """Returns each neuron's index in `kc`, which holds them all. A table beats a search, unless ids are far apart."""
    if kc[-1] > 100 * len(neurons):
        return np.searchsorted(kc, neurons).astype(np.int32)
    table = np.empty(int(kc[-1]) + 1, np.int32)
    table[kc] = np.arange(len(kc))
    return table[neurons]


def _check_prepared(prepared: object) -> Prepared:
    """Returns a checked copy, since the caller may have built or changed the original."""
    if not isinstance(prepared, Prepared):
        reject("prepared", f"come from prepare_events, and not be a {type(prepared).__name__}")
    fields = {name: getattr(prepared, name, None) for name in Prepared.__dataclass_fields__}
    layout = (fields[name] for name in ("kc", "steps", "command_steps", "n_neurons"))
    kc, steps, commands, n_neurons = _check_trial_layout("prepared.", *layout)
    offsets = _check_vector("prepared.offsets", fields["offsets"], np.int64, len(kc) + 1)
    ticks = _check_vector("prepared.spike_steps", fields["spike_steps"], np.int32)
    if offsets[0] != 0 or offsets[-1] != len(ticks) or (offsets[1:] < offsets[:-1]).any():
        reject("prepared.offsets", "run from 0 to the number of spikes, and never fall")
    _check_below("prepared.spike_steps", ticks, steps, "steps")
    rises = np.ones(len(ticks) + 1, bool)
    rises[1:-1] = ticks[1:] > ticks[:-1]
    rises[offsets] = True
    if not rises.all():
        reject("prepared.spike_steps", "rise strictly within each cell")
    if not (isinstance(seconds := fields["seconds"], float) and 0 <= seconds < np.inf):
        reject("prepared.seconds", "be a duration")
    return Prepared(kc, offsets, ticks, steps, commands, n_neurons, seconds)


def _check_trial_layout(
    prefix: str, kc: Any, steps: Any, commands: Any, n_neurons: Any
) -> tuple[Indices, int, Indices, int]:
    steps = check_integer(f"{prefix}steps", steps, 1)
    n_neurons = check_integer(f"{prefix}n_neurons", n_neurons, 1)
    if not len(kc := _check_vector(f"{prefix}kc", kc, np.int32)):
        reject(f"{prefix}kc", "not be empty")
    _check_below(f"{prefix}kc", kc, n_neurons, "n_neurons", rising=True)
    if isinstance(commands, list | tuple | range) and all(map(_is_integer, commands)):
        commands = np.array(list(map(int, commands)), object)
    elif not _is_vector_of(commands, "iu"):
        reject(f"{prefix}command_steps", "be a list or a vector of integers")
    _check_below(f"{prefix}command_steps", commands, steps, "steps", rising=True)
    return kc, steps, read_only(commands.astype(np.int32)), n_neurons


def _check_synapses(kc: Indices, sources: Any, labels: Any, base: Any, names: list[str]) -> Synapses:
    sources = _check_vector("candidate_sources", sources, np.int32)
    if not np.isin(sources, kc).all():
        reject("candidate_sources", "each be one of kc")
    if not _is_strings(labels) or len(labels) != len(sources):
        reject("candidate_compartments", f"be Unicode text, with a name for each of the {len(sources):,} synapses")
    labels = np.asarray(labels, np.str_)
    codes = np.zeros(len(sources), np.int32)  # 0 stands for an unknown name
    for code, name in enumerate(names, 1):
        codes += (labels == name) * np.int32(code)
    if not codes.all():
        reject("candidate_compartments", f"each be one of {', '.join(names)}, unlike {str(labels[codes.argmin()])!r}")
    base = _check_vector("base_candidate", base, np.float32, len(sources))
    if not ((base > 0) & (base < np.inf)).all():
        reject("base_candidate", "be finite and positive")
    return Synapses(_kc_indices(kc, sources), codes - 1, base)


def _check_vector(name: str, value: object, dtype: type[np.generic], length: int | None = None) -> NDArray[Any]:
    if not is_array(value) or value.dtype != dtype or value.ndim != 1:
        actual = f"{value.dtype} of the shape {value.shape}" if is_array(value) else type(value).__name__
        reject(name, f"be a NumPy vector of {dtype.__name__}, not {actual}")
    if length not in (None, len(value)):
        reject(name, f"have {length:,} items, not {len(value):,}")
    return read_only(np.array(value))


def _check_below(name: str, values: NDArray[Any], limit: int, limit_name: str, *, rising: bool = False) -> None:
    if len(values) and not 0 <= values.min() <= values.max() < limit:
        reject(name, f"lie from 0 to {limit_name} - 1, which is {limit - 1:,}")
    if rising and (values[1:] <= values[:-1]).any():
        reject(name, "rise strictly")


def check_integer(name: str, value: Any, minimum: int, maximum: int = 2**31 - 1) -> int:
    if not (_is_integer(value) and minimum <= value <= maximum):
        reject(name, f"be an integer from {minimum} to {maximum:,}, not {value!r}")
    return int(value)


def _check_positive(name: str, value: Any, maximum: float = math.inf) -> np.float32:
    if not ((_is_integer(value) or isinstance(value, float | np.floating)) and 0 < value <= maximum):
        upper = f" and at most {maximum:g}" if maximum < math.inf else ""
        reject(name, f"be a number above 0{upper}, not {value!r}")
    with np.errstate(all="ignore"):
        rounded = np.float32(min(value, 2**128) if isinstance(value, int) else value)
    if not 0 < rounded < np.inf:
        reject(name, f"neither underflow nor overflow float32, as {value!r} does")
    return rounded


def is_array(value: object) -> TypeGuard[NDArray[Any]]:
    return type(value) in (np.ndarray, np.memmap)  # a masked array would hide values from the checks


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool | np.timedelta64)


def _is_vector_of(value: object, kinds: str) -> bool:
    """Accepts a vector of one of these dtype kinds, or the empty float64 one that NumPy makes from `[]`."""
    if not is_array(value) or value.ndim != 1:
        return False
    return value.dtype.kind in kinds or (not len(value) and value.dtype == np.float64)


def _is_strings(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, str) and not item.endswith("\0") for item in value)  # NumPy would drop the NUL
    return _is_vector_of(value, "U")


def read_only(array: NDArray[Any]) -> NDArray[Any]:
    array.flags.writeable = False
    return array.view()  # unlike the array itself, a view cannot be made writeable again


def reject(name: str, rule: str) -> NoReturn:
    raise LeadlineError(f"{name} must {rule}.")
