"""Checked inputs: the synapses that all trials share, and each trial's own."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leadline.plasticity.events import Prepared, checked, places
from leadline.plasticity.rules import Floats, Indices, is_array, is_plain_empty, positive, refuse, vector, whole
from leadline.runtime.errors import LeadlineError


@dataclass(frozen=True)
class Synapses:
    sources: Indices  # places among the KCs
    compartments: Indices  # places among the names
    base: Floats


@dataclass(frozen=True)
class Trial:
    events: Prepared
    before: Floats
    compartment: int
    d: int
    frozen: bool
    eta: np.float32
    floor: np.float32
    decay: np.float32


def checked_inputs(
    trials: Sequence[Mapping[str, Any]], sources: object, labels: Any, base: object, names: Any
) -> tuple[Synapses, list[Trial]]:
    """An object that several trials share is checked and copied once."""
    events = {key: checked(own) for key, own in _distinct(trials, "prepared").items()}
    kc = next(iter(events.values())).kc
    if not all(np.array_equal(own.kc, kc) for own in events.values()):
        refuse("prepared", "have the same kc in every trial, since the synapses are shared")
    known = _names(names)
    synapses = _synapses(kc, sources, labels, base, known)
    befores = {
        key: vector("delta_before", own, np.float32, len(synapses.base))
        for key, own in _distinct(trials, "delta_before").items()
    }

    @functools.cache
    def lower_bounds(floor: np.float32) -> Floats:
        if not (lower := -floor * synapses.base).all():  # a bound of -0 would turn a delta of +0 into -0
            refuse("floor_fraction times base_candidate", "not underflow float32")
        return lower

    @functools.cache
    def checked_before(key: int, floor: np.float32) -> Floats:
        before = befores[key]
        if not (before >= lower_bounds(floor)).all() or not ((before < 0) | (before.view(np.uint32) == 0)).all():
            refuse("delta_before", "lie from -floor_fraction * base_candidate to 0, with zero as +0")
        return before

    def trial(own: Mapping[str, Any]) -> Trial:
        if not isinstance(own["compartment"], str) or own["compartment"] not in known:
            refuse("compartment", f"be one of {', '.join(known)}, not {own['compartment']!r}")
        if not isinstance(own["frozen"], bool | np.bool_):
            refuse("frozen", f"be True or False, not {own['frozen']!r}")
        floor = positive("floor_fraction", own["floor_fraction"], 1)
        return Trial(
            events[id(own["prepared"])],
            checked_before(id(own["delta_before"]), floor),
            known.index(own["compartment"]),
            whole("d", own["d"], 0, 1),
            bool(own["frozen"]),
            positive("eta_mv", own["eta_mv"]),
            floor,
            positive("decay", own["decay"], 1),
        )

    checked_trials: list[Trial] = []
    try:
        checked_trials.extend(map(trial, trials))
    except LeadlineError as error:
        raise LeadlineError(str(error) + f" That is in trial {len(checked_trials)}." * (len(trials) > 1)) from None
    return synapses, checked_trials


def _distinct(trials: Sequence[Mapping[str, Any]], name: str) -> dict[int, Any]:
    return {id(own[name]): own[name] for own in trials}


def _is_text(given: Any) -> bool:
    if isinstance(given, list | tuple):
        return all(isinstance(own, str) and not own.endswith("\0") for own in given)  # NumPy would drop that
    return is_array(given) and given.ndim == 1 and (given.dtype.kind == "U" or is_plain_empty(given))


def _names(given: Any) -> list[str]:
    if not _is_text(given) or not 0 < len(set(given)) == len(given):
        refuse("compartments", "be a list of different names")
    return list(map(str, given))


def _synapses(kc: Indices, given_sources: object, labels: Any, given_base: object, names: list[str]) -> Synapses:
    sources = vector("candidate_sources", given_sources, np.int32)
    if not np.isin(sources, kc).all():
        refuse("candidate_sources", "each be one of kc")
    if not _is_text(labels) or len(labels) != len(sources):
        refuse("candidate_compartments", f"be Unicode text, with a name for each of the {len(sources):,} synapses")
    texts, codes = np.asarray(labels, np.str_), np.zeros(len(sources), np.int32)
    for code, name in enumerate(names, 1):
        codes += (texts == name) * np.int32(code)
    if not codes.all():
        refuse("candidate_compartments", f"each be one of {', '.join(names)}, unlike {str(texts[codes.argmin()])!r}")
    base = vector("base_candidate", given_base, np.float32, len(sources))
    if not ((base > 0) & (base < np.inf)).all():
        refuse("base_candidate", "be finite and positive")
    return Synapses(places(kc, sources), codes - 1, base)
