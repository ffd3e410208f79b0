"""Turning a vendor's finished updates into events. Every book reader ends here, so these rules hold for all.

An event is an update that leaves the book two-sided and uncrossed, and that changed the ten levels or printed
a trade. The trades of a dropped update go to the next event, if no break lies between.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import Period
from leadline.data.market import LEVELS, MISSING, BookOutages, Ints, Mask, Trades
from leadline.data.stats import ReadStats
from leadline.data.store import Events
from leadline.native import _core

_CHANGED, UNCHANGED = range(2)  # `Verdict` in screening.hpp
FAULTS = {"one_sided": 2, "levels_out_of_order": 3, "crossed": 4}
_TRADE = np.dtype([("index", "i8"), ("ts", "i8"), ("breaks", "i8"), ("price", "i8"), ("size", "i8"), ("side", "i1")])


@dataclass(frozen=True)
class Updates:
    """One or more consecutive finished updates, in the readers' units."""

    ts: Ints
    levels: Ints  # [updates, 4, LEVELS]
    breaks: Mask  # a halt, a clear, lost updates or a roll came just before this one
    trades: Trades  # `event` indexes these updates
    unusable: Mapping[str, Mask] = field(default_factory=dict)  # by reason, where the vendor says so
    book_precedes_trade: bool = False


def book_events(batches: Iterable[Updates], period: Period, gap_ns: int, stats: ReadStats) -> Iterator[Events]:
    """How the updates are cut into batches never changes the result."""
    former = _Former(period, gap_ns, stats)
    for updates in batches:
        yield from former.events(updates)
        if updates.ts[-1] >= period.end_ns:
            break
    stats.dropped["trade_without_book"] += len(former.waiting)


class _Former:
    def __init__(self, period: Period, gap_ns: int, stats: ReadStats) -> None:
        self._period, self._gap_ns, self._stats = period, gap_ns, stats
        self._breaks = 0  # so far; two updates with the same count have no break between them
        self.waiting = np.zeros(0, _TRADE)
        # Of the last usable update, and the time of the last event.
        self._last_levels, self._last_breaks, self._last_ts = np.zeros((4, LEVELS), np.int64), -1, 0
        self._last_event_ts, self._outage_ts = 0, MISSING

    def events(self, updates: Updates) -> Iterator[Events]:
        stats = self._stats
        stats.counts["updates"] += len(updates.ts)
        asked = stats.sift(np.ones(len(updates.ts), dtype=bool), self._period.outside(updates.ts))
        wanted = stats.sift(asked, updates.unusable)
        verdicts = np.empty(len(wanted), np.uint8)
        _core.judge_books(updates.levels, wanted, self._last_levels, verdicts)
        usable = np.flatnonzero(stats.sift(wanted, {reason: verdicts == code for reason, code in FAULTS.items()}))

        breaks = self._breaks + np.cumsum(updates.breaks | ~asked)
        self._breaks = breaks[-1]
        trades = self._place_trades(updates, updates.trades.where(asked[updates.trades.event]), breaks, usable)
        outage_ts = self._lapses(updates.ts, usable)
        if not len(usable):
            return
        ts, breaks = updates.ts[usable], breaks[usable]
        broken = np.diff(breaks, prepend=self._last_breaks) > 0
        keep = (verdicts[usable] == _CHANGED) | broken | (np.diff(ts, prepend=self._last_ts) > self._gap_ns)
        keep[trades["index"]] = True
        self._last_breaks, self._last_ts = breaks[-1], ts[-1]
        stats.drop("unchanged", ~keep)
        if keep.any():
            ts, rows = ts[keep], usable[keep]
            starts = broken[keep] | (np.diff(ts, prepend=self._last_event_ts) > self._gap_ns)
            self._last_event_ts = ts[-1]
            placed = Trades(np.cumsum(keep)[trades["index"]] - 1, trades["price"], trades["size"], trades["side"])
            levels = updates.levels if len(rows) == len(wanted) else updates.levels.take(rows, axis=0)
            lapsed = np.flatnonzero((outage_ts[keep] < ts) & ~starts)
            yield Events(ts, levels, starts, placed, self._gap_ns, BookOutages(lapsed, outage_ts[keep][lapsed]))

    def _lapses(self, ts: Ints, usable: Ints) -> Ints:
        """For each usable update, the time of the first update since the usable one before it. Often that is itself."""
        firsts: Ints = np.append(ts, MISSING)[np.append(0, usable + 1)]
        firsts[0] = min(firsts[0], self._outage_ts)
        self._outage_ts = firsts[-1]
        return firsts[:-1]

    def _place_trades(self, updates: Updates, own: Trades, breaks: Ints, usable: Ints) -> NDArray[Any]:
        """The trades that found a usable update, each with its position in `usable` as its index."""
        new = np.empty(len(own.event), _TRADE)
        # Where the book is from before the trade, the next book is the first to show what the trade did.
        new["index"] = own.event + updates.book_precedes_trade
        new["ts"], new["breaks"] = updates.ts[own.event], breaks[own.event]
        new["price"], new["size"], new["side"] = own.price_nanos, own.size, own.side
        trades = np.concatenate([self.waiting, new]) if len(self.waiting) else new
        trades["index"] = np.searchsorted(usable, trades["index"])

        waits = trades["index"] == len(usable)
        hopeless = (trades["breaks"] != breaks[-1]) | (updates.ts[-1] - trades["ts"] > self._gap_ns)
        self._stats.drop("trade_without_book", waits & hopeless)
        self.waiting, trades = trades[waits & ~hopeless], trades[: len(trades) - np.count_nonzero(waits)]
        self.waiting["index"] = 0
        home = usable[trades["index"]]
        lost = (breaks[home] != trades["breaks"]) | (updates.ts[home] - trades["ts"] > self._gap_ns)
        self._stats.drop("trade_without_book", lost)
        placed: NDArray[Any] = trades[~lost] if lost.any() else trades
        return placed
