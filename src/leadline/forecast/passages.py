"""Recognising a copy of a market whatever its times are, by passages: runs of changes of its best quotes or bars.

A run stores the digests of some passages, so the arithmetic here must never change.
"""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Ints, Market
from leadline.runtime.threads import chunks, thread_map

Passages = Mapping[str, Sequence[int]]  # each one's first and last event, by its digest, in the market's order
Digests = NDArray[np.uint64]

_LENGTH = 64  # in changes; a power of two
_MIN_STATES = 12  # a quote that only flickers among a few states may do the same on another day
_COUNT = 512
_CHUNK_EVENTS = 1 << 16
_FILTER_BITS = 20
_FOUND = WeakKeyDictionary[Market, dict[tuple[str, ...], Ints]]()  # a command asks several times


def top_units(market: Market) -> list[int]:
    """Returns the unit, in nanos, of each value of an event's best quotes or bar."""
    tick, lot = market.instrument.tick_nanos, market.instrument.lot_nanos
    return [tick, lot] * 2 if market.kind == "book" else [tick] * 4 + [lot]


def choose_passages(market: Market, stop: int) -> Passages:
    """Returns evenly spread passages of the events before `stop`. Each occurs only once in the market."""
    events, states = _changes(market)
    if (last := int(np.searchsorted(events, stop)) - _LENGTH) < 1:
        return {}
    passages = {}
    for first in np.unique(np.linspace(1, last, _COUNT).astype(np.int64)):  # event 0 may be no change in a longer copy
        if len(np.unique(passage := states[first : first + _LENGTH])) >= _MIN_STATES:
            passages[f"{_digests(passage)[0]:016x}"] = events[[first, first + _LENGTH - 1]].tolist()
    occurrences = np.bincount(_search(events, states, tuple(passages))[0], minlength=len(passages))
    return {digest: span for (digest, span), times in zip(passages.items(), occurrences, strict=True) if times == 1}


def find_copies(passages: Passages, stop: int, market: Market, known: slice) -> slice:
    """Returns the range of the market that holds the original's events before `stop`, besides the `known` range.

    A passage that is found stands for all the events up to the far ends of its neighbours, since a copy that was cut
    may end anywhere before those.
    """
    found = _FOUND.setdefault(market, {})
    if (digests := tuple(passages)) not in found:
        found[digests] = _search(*_changes(market), digests)
    index, first, last = found[digests][:, (found[digests][1] < known.start) | (found[digests][2] >= known.stop)]
    if not len(index):
        return slice(0, 0)
    firsts, lasts = np.array(list(passages.values())).T
    starts, stops = np.append(0, firsts)[index], np.minimum(np.append(lasts[1:] + 1, stop), stop)[index]
    starts, stops = starts + first - firsts[index], stops + last - lasts[index]
    if not (before_stop := np.append(0, firsts)[index] < stop).any():
        return slice(0, 0)
    return slice(*np.clip([starts[before_stop].min(), stops[before_stop].max()], 0, len(market)).tolist())


def _search(events: Ints, states: Digests, digests: Sequence[str]) -> Ints:
    """Returns [3, occurrences]: the passage's index in `digests`, and its first and last event in the market."""
    indices = {int(digest, 16): index for index, digest in enumerate(digests)}
    may_match = np.zeros(1 << _FILTER_BITS, bool)
    may_match[[digest >> (64 - _FILTER_BITS) for digest in indices]] = True

    def search(rows: slice) -> list[tuple[int, int, int]]:
        here, at = _digests(states[rows.start : rows.stop + _LENGTH - 1]), events[rows.start :]
        candidates = np.flatnonzero(may_match[here >> np.uint64(64 - _FILTER_BITS)])
        return [(indices[key], at[i], at[i + _LENGTH - 1]) for i in candidates if (key := int(here[i])) in indices]

    matches = thread_map(search, chunks(len(states) - _LENGTH + 1, _CHUNK_EVENTS))
    return np.array([match for part in matches for match in part], np.int64).reshape(-1, 3).T


def _changes(market: Market) -> tuple[Ints, Digests]:
    """Returns the events that change the best quotes or the bar, and a digest of what each changes them to."""
    states, units = np.zeros(len(market), np.uint64), np.array(top_units(market), np.uint64)

    def digest(rows: slice) -> None:
        values = market.values[rows, :, 0] if market.kind == "book" else market.values[rows]
        for nanos in (values.astype(np.uint64) * units).T:
            states[rows] = _mixed(states[rows]) + nanos

    thread_map(digest, chunks(len(market), _CHUNK_EVENTS))
    events = np.flatnonzero(np.append(True, states[1:] != states[:-1]))
    return events, states[events]


def _digests(states: Digests) -> Digests:
    """Returns the digest of the passage that starts at each state. Each step joins two runs of half the length."""
    for power in range(_LENGTH.bit_length() - 1):
        states = _mixed(_mixed(states[: -(1 << power)]) + states[1 << power :])
    return states


def _mixed(values: Digests) -> Digests:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(32))
