"""Turning a vendor's updates into events, by the rules in native/data/events.hpp, and counting what is dropped."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import Period
from leadline.data.market import ASK_PX, BID_PX, BookOutages, Instrument, Ints, Mask, Trades, no_matches
from leadline.native import _core

WAITING, FIRST, NEW, UNCHANGED = range(4)  # the first of `_core.STATUSES`; the rest are faults
_DROPPED_BITS = 16  # of a delay as a float32, which leaves bins under 1% wide
_ZERO_BIN, _BINS = (127 << 7) - 1, (63 << 7) + 2  # it lies just under that of 1 ns, and the last holds 2^63


@dataclass
class ReadStats:
    """What reading counts: dropped and repaired rows, notes for the user, and the feed's delay."""

    dropped: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    # Kept with a cached market, and shown each time that it is read.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    feed_delay_ns: int | None = None
    bar_shift_ns: int = 0
    roll_ts: list[int] = field(default_factory=list)
    quote_ts: list[int] = field(default_factory=list)  # the first times of any best quotes that are merged in
    depth_ts: list[int] = field(default_factory=list)  # and of the depth that they are merged into
    blank_bars: int = 0  # the empty bars that have no price at all, and so lose nothing

    def add(self, later: "ReadStats") -> None:
        """Adds what was counted while later events were formed."""
        self.dropped.update(later.dropped)
        self.counts.update(later.counts)
        self.roll_ts += later.roll_ts

    def drop(self, reason: str, mask: Mask) -> None:
        self.dropped[reason] += int(np.count_nonzero(mask))

    def count(self, name: str, mask: Mask) -> None:
        self.counts[name] += int(np.count_nonzero(mask))

    def drop_faulty(self, keep: Mask, faults: Mapping[str, Mask]) -> Mask:
        """Returns `keep` without the faulty rows, and counts each as dropped for the first fault that it has."""
        for reason, fault in faults.items():
            self.drop(reason, keep & fault)
            keep = keep & ~fault
        return keep


def delay_histogram(delays_ns: Ints) -> Ints:
    """Counts delays in logarithmic bins. Two clocks may disagree, so a delay under 0 counts as 0."""
    bins = np.maximum(delays_ns, 0).astype(np.float32).view(np.int32) >> _DROPPED_BITS
    return np.bincount(np.maximum(bins - _ZERO_BIN, 0), minlength=_BINS)


def median_delay_ns(counts: Ints) -> int | None:
    """Returns a histogram's median to two digits, or None if it is 0, as when one time merely copies the other."""
    if not (middle := np.searchsorted(np.cumsum(counts), counts.sum() / 2)):
        return None
    centre = np.int32((2 * (middle + _ZERO_BIN) + 1) << (_DROPPED_BITS - 1)).view(np.float32)
    return round(float(f"{centre:.2g}"))


@dataclass(frozen=True)
class Updates:
    """One or more consecutive finished updates, in the readers' units. Their times never decrease."""

    ts: Ints
    levels: Ints  # [updates, 4, LEVELS]
    breaks: Mask  # a halt, a clear, lost updates or a roll came just before this one
    trades: Trades = field(default_factory=Trades.none)  # `event` indexes these updates
    unusable: Mapping[str, Mask] = field(default_factory=dict)  # by reason, where the vendor says so
    book_precedes_trade: bool = False
    matches: Ints = field(default_factory=no_matches)  # the trades' ranges count from the first of these
    exchange_order: Ints | None = None  # the exchange's own number or time for each, to merge two streams by
    order_counts: Ints | None = None  # [updates, LEVELS, 2]: of the bids and the asks, if they were asked for


def with_matches(trades: Trades, counts: Ints, traded: Mask) -> Trades:
    """Gives the trades their ranges of matches. `counts` has a number for each record, and `traded` marks theirs."""
    stops = np.cumsum(counts)
    return replace(trades, match_start=(stops - counts)[traded], match_stop=stops[traded])


def update_of_row(ends: Mask) -> Ints:
    return np.cumsum(ends) - ends


def any_in_update(flag: Mask, ends: Mask) -> Mask:
    if not flag.any():
        return np.zeros(np.count_nonzero(ends), bool)
    return np.diff(np.cumsum(flag)[ends], prepend=0) > 0


def forward_fill(values: NDArray[Any], valid: Mask, initial: int) -> NDArray[Any]:
    """Returns for each row the value of the last `valid` row up to it, or `initial` if there is none."""
    index = np.maximum.accumulate(np.where(valid, np.arange(len(valid)), -1))
    return np.where(index < 0, initial, values[index])


@dataclass(frozen=True)
class Events:
    """One or more consecutive events, in the readers' units."""

    ts: Ints
    values: Ints
    starts: Mask  # of segments
    trades: Trades
    gap_ns: int
    outages: BookOutages = field(default_factory=BookOutages)
    matches: Ints = field(default_factory=no_matches)  # new ones; the trades' ranges count from the market's first

    def first(self, count: int) -> "Events":
        trades, outages = self.trades.window(0, count), self.outages.window(0, count)
        return replace(
            self,
            ts=self.ts[:count],
            values=self.values[:count],
            starts=self.starts[:count],
            trades=trades,
            outages=outages,
        )


def event_builder(gap_ns: int, instrument: Instrument) -> _core.EventBuilder:
    builder = _core.EventBuilder(gap_ns)
    builder.keeps_repeats = not instrument.has_sizes
    builder.widen_locked_by = instrument.tick_nanos if instrument.widens_locked else 0
    return builder


def book_events(
    batches: Iterable[Updates], period: Period, builder: _core.EventBuilder, stats: ReadStats, max_events: int | None
) -> Iterator[Events]:
    """Yields the events, and counts what is dropped. How the updates are cut into batches never changes the result."""
    room, matches, match_count = max_events or 2**62, [no_matches()], 0
    for updates in batches:
        ts, levels = updates.ts, np.require(updates.levels, np.int64, ["C", "W"])
        stats.counts["updates"] += len(ts)
        in_period = stats.drop_faulty(np.ones(len(ts), dtype=bool), period.outside(ts))
        valid = stats.drop_faulty(in_period, updates.unusable)
        trades = np.stack([*vars(updates.trades).values()], axis=1, dtype=np.int64)
        trades = trades if in_period.all() else trades[in_period[updates.trades.event]]
        if len(updates.matches) and len(trades):
            trades[:, -2:] += match_count
            matches.append(updates.matches)
            match_count += len(updates.matches)
        trade_count = builder.num_waiting + len(trades)

        status, outage_ts = np.empty(len(ts), np.uint8), np.empty(len(ts), np.int64)
        breaks = updates.breaks | ~in_period
        is_locked = levels[:, BID_PX, 0] == levels[:, ASK_PX, 0] if builder.widen_locked_by else np.False_
        assigned = builder.add_books(ts, levels, valid, breaks, trades, updates.book_precedes_trade, status, outage_ts)
        is_event = (status == FIRST) | (status == NEW)
        wanted = valid & (np.cumsum(is_event) - is_event < room)  # what follows must not sway how it is read
        room -= int(is_event.sum())
        stats.drop_faulty(wanted, fault_masks(status) | {"unchanged": status == UNCHANGED})
        stats.count("widened_locked_books", wanted & is_event & is_locked)
        stats.dropped["trade_without_book"] += trade_count - len(assigned) - builder.num_waiting

        if is_event.any():
            update, price, size, side, *others = assigned.T
            event_trades = Trades(np.cumsum(is_event)[update] - 1, price, size, side.astype(np.int8), *others)
            ends_outage = (outage_ts < ts) & (status == NEW)
            outages = BookOutages(np.flatnonzero(ends_outage[is_event]), outage_ts[ends_outage])
            levels = levels if is_event.all() else levels.compress(is_event, axis=0)
            starts, new_matches, matches = status[is_event] == FIRST, np.concatenate(matches), [no_matches()]
            yield Events(ts[is_event], levels, starts, event_trades, builder.gap_ns, outages, new_matches)
        if ts[-1] >= period.end_ns:
            break
    stats.dropped["trade_without_book"] += builder.num_waiting


def fault_masks(status: np.typing.NDArray[np.uint8]) -> dict[str, Mask]:
    return {name: status == code for code, name in enumerate(_core.STATUSES) if code > UNCHANGED}
