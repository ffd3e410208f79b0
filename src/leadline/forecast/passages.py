"""Recognising a copy of a market whatever its times are, by passages: runs of changes of its best quotes or bars.

Runs and studies store the digests of some passages, so the arithmetic here must never change.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import TunedConfig
from leadline.data.market import LATEST_NS, VOLUME, Ints, Market, iso
from leadline.runtime.threads import chunks, thread_map

# By digest, in the market's order: each passage's first and last event, and the time of its first.
Passages = Mapping[str, Sequence[int]]
Digests = NDArray[np.uint64]

_COUNT, _STUDY_COUNT = 512, 16  # for each view
_CHUNK_EVENTS = 1 << 19  # with fewer, many threads mostly wait for the GIL
_FILTER_BITS = 20
_FOUND = WeakKeyDictionary[Market, dict[tuple[str, ...], Ints]]()  # a command asks several times


class _View(NamedTuple):
    """A market as a sequence of states."""

    events: Ints  # those that change the state
    states: Digests
    length: int  # of a passage, a power of two. The less a state tells, the longer it must be.
    min_states: int  # a market that only flickers among a few may do the same on another day


def top_units(market: Market) -> list[int]:
    """Returns the unit, in nanos, of each value of an event's best quotes or bar."""
    tick, lot = market.instrument.tick_nanos, market.instrument.lot_nanos
    return [tick, lot] * 2 if market.kind == "book" else [tick] * 4 + [lot]


def choose_passages(market: Market, stop: int, count: int = _COUNT) -> Passages:
    """Returns evenly spread passages of the events before `stop`. Each occurs only once in the market."""
    passages, views = {}, _views(market)
    for events, states, length, min_states in views:
        last = int(np.searchsorted(events, stop)) - length
        # Event 0 may be no change in a longer copy.
        for first in np.unique(np.linspace(1, last, count).astype(np.int64)) if last > 0 else ():
            if len(np.unique(passage := states[first : first + length])) >= min_states:
                span = events[[first, first + length - 1]].tolist()
                passages[f"{_digests(passage, length)[0]:016x}"] = [*span, int(market.ts[span[0]])]
    occurrences = np.bincount(_search(views, tuple(passages))[0], minlength=len(passages))
    unique = [item for item, times in zip(passages.items(), occurrences, strict=True) if times == 1]
    chosen = dict(sorted(unique, key=lambda item: item[1]))
    places = [(index, first, last) for index, (first, last, _) in enumerate(chosen.values())]
    _FOUND.setdefault(market, {})[tuple(chosen)] = np.array(places, np.int64).reshape(-1, 3).T
    return chosen


def find_copies(passages: Passages, stop: int, market: Market, known: slice) -> slice:
    """Returns the range of the market that holds the original's events before `stop`, besides the `known` range.

    A passage that is found stands for all the events up to the far ends of its neighbours, since a copy that was cut
    may end anywhere before those.
    """
    found = _found(market, tuple(passages))
    index, first, last = found[:, (found[1] < known.start) | (found[2] >= known.stop)]
    if not len(index):
        return slice(0, 0)
    firsts, lasts, _ = np.array(list(passages.values())).T
    next_stops = np.append(np.maximum.accumulate(lasts)[1:] + 1, stop)
    starts, stops = np.append(0, firsts)[index], np.minimum(next_stops, stop)[index]
    starts, stops = starts + first - firsts[index], stops + last - lasts[index]
    if not (before_stop := np.append(0, firsts)[index] < stop).any():
        return slice(0, 0)
    return slice(*np.clip([starts[before_stop].min(), stops[before_stop].max()], 0, len(market)).tolist())


def common_shift_ns(passages: Passages, market: Market) -> int | None:
    """Returns how much later the passages lie in this market, if most of those that it has agree on that."""
    index, first, _ = _found(market, tuple(passages))
    times = np.array([ts for _, _, ts in passages.values()], np.int64)
    shifts, counts = np.unique(market.ts[first] - times[index], return_counts=True)
    return int(shifts[counts.argmax()]) if len(index) > 1 and 2 * counts.max() > len(index) else None


def study_passages(market: Market, stop: int) -> str:
    """Returns the setting `tuned.passages`: a few digests, each with how long before the event `stop` it begins."""
    passages = choose_passages(market, stop, _STUDY_COUNT)
    return " ".join(f"{digest}:{market.ts[stop] - ts}" for digest, (_, _, ts) in passages.items())


def tuning_in(market: Market, tuned: TunedConfig) -> TunedConfig:
    """Returns the record with `until` moved to where the study ended in this market, if that is a later copy."""
    if not (leads_ns := dict(passage.split(":") for passage in (tuned.passages or "").split())):
        return tuned
    index, first, _ = _found(market, tuple(leads_ns))
    ends = market.ts[first] + np.array(list(leads_ns.values()), np.int64)[index]
    until_ns = min(int(ends.max(initial=0)), LATEST_NS)
    return tuned.model_copy(update={"until": iso(until_ns)}) if until_ns > tuned.until_ns else tuned


def _found(market: Market, digests: tuple[str, ...]) -> Ints:
    if digests not in (found := _FOUND.setdefault(market, {})):
        found[digests] = _search(_views(market), digests)
    return found[digests]


def _search(views: Sequence[_View], digests: Sequence[str]) -> Ints:
    """Returns [3, occurrences]: the passage's index in `digests`, and its first and last event in the market."""
    indices = {int(digest, 16): index for index, digest in enumerate(digests)}
    may_match = np.zeros(1 << _FILTER_BITS, bool)
    may_match[[digest >> (64 - _FILTER_BITS) for digest in indices]] = True

    def search(part: tuple[_View, slice]) -> list[tuple[int, int, int]]:
        (events, states, length, _), rows = part
        here, at = _digests(states[rows.start : rows.stop + length - 1], length), events[rows.start :]
        candidates = np.flatnonzero(may_match[here >> np.uint64(64 - _FILTER_BITS)])
        return [(indices[key], at[i], at[i + length - 1]) for i in candidates if (key := int(here[i])) in indices]

    parts = [(view, rows) for view in views for rows in chunks(len(view.states) - view.length + 1, _CHUNK_EVENTS)]
    return np.array([match for part in thread_map(search, parts) for match in part], np.int64).reshape(-1, 3).T


def _views(market: Market) -> list[_View]:
    """Books go by their best quotes. Bars go by their prices, and by their ups and downs, which survive adjusting."""
    is_book, units = market.kind == "book", np.array(top_units(market)[:4], np.uint64)
    values = market.values[:, :, 0] if is_book else market.values[:, :VOLUME]
    is_change, shapes = np.ones(len(market), bool), np.zeros(0 if is_book else len(market), np.uint64)

    def compare(rows: slice) -> None:
        both = np.array(values[max(rows.start - 1, 0) : rows.stop])
        now, before = (both[1:], both[:-1]) if rows.start else (both, np.vstack([both[:1], both[:-1]]))
        is_change[rows] = (now != before).any(1)
        if not is_book:  # the high, the low and the close against the last bar's, and the close against the open
            signs = np.sign(np.column_stack([now[:, 1:] - before[:, 1:], now[:, 3] - now[:, 0]]))
            shapes[rows] = 1 + (signs + 1) @ 3 ** np.arange(4)

    def digest(rows: slice) -> None:
        for nanos in (values[events[rows]].astype(np.uint64) * units).T:
            states[rows] = _mixed(states[rows]) + nanos

    thread_map(compare, chunks(len(market), _CHUNK_EVENTS))
    is_change[:1] = True
    events = np.flatnonzero(is_change)
    states = np.zeros(len(events), np.uint64)
    thread_map(digest, chunks(len(events), _CHUNK_EVENTS))
    if is_book:
        return [_View(events, states, 32 if market.instrument.has_sizes else 64, 12)]
    return [_View(events, states, 16, 14), _View(np.arange(len(market)), shapes, 32, 8)]


def _digests(states: Digests, length: int) -> Digests:
    """Returns the digest of the passage that starts at each state. Each step joins two runs of half the length."""
    for power in range(length.bit_length() - 1):
        states = _mixed(_mixed(states[: -(1 << power)]) + states[1 << power :])
    return states


def _mixed(values: Digests) -> Digests:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(32))
