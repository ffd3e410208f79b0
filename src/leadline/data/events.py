"""Turning a vendor's finished updates into events. Every reader ends here, so these rules hold for all.

An event is an update that leaves the book two-sided and uncrossed, and that changed the ten levels or printed
a trade. The trades of a dropped update go to the next event, if no break lies between.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import DataConfig
from leadline.data.grid import Grid
from leadline.data.market import ASK_PX, BID_PX, LEVELS, PRICES, SIZES, Ints, Market, Mask, Source, Trades
from leadline.runtime.errors import LeadlineError
from leadline.runtime.settings import duration_ns

_TRADE = np.dtype([("index", "i8"), ("ts", "i8"), ("breaks", "i8"), ("price", "i8"), ("size", "i8"), ("side", "i1")])


@dataclass(frozen=True)
class Updates:
    """Consecutive finished updates. Prices and sizes are in units of 1e-9, in `trades` too."""

    ts: Ints
    levels: Ints  # [updates, 4, LEVELS]
    breaks: Mask  # a halt, a clear, lost updates or a roll came just before this one
    trades: Trades  # `event` indexes these updates
    unusable: Mapping[str, Mask] = field(default_factory=dict)  # by reason, where the vendor says so
    book_precedes_trade: bool = False


@dataclass
class Tally:
    dropped: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)

    def drop(self, reason: str, mask: Mask) -> None:
        self.dropped[reason] += int(np.count_nonzero(mask))


class EventBuilder:
    """Takes updates a batch at a time. How they are cut into batches never changes the result."""

    def __init__(self, config: DataConfig, tally: Tally) -> None:
        self._limit = config.max_events
        self._gap_ns = duration_ns(config.max_gap)
        self._tally = tally
        self._grid = Grid(config)
        self._parts: dict[str, list[NDArray[Any]]] = {"ts": [], "levels": [], "starts": [], "trades": []}
        self._events = 0
        self._breaks = 0  # so far; two updates with the same count have no break between them
        self._waiting = np.zeros(0, _TRADE)
        # Of the last usable update, and the time of the last event.
        self._last_levels, self._last_breaks, self._last_ts = np.zeros((1, 4, LEVELS), np.int64), -1, 0
        self._last_event_ts = 0

    @property
    def full(self) -> bool:
        return self._events == self._limit

    def add(self, updates: Updates) -> None:
        self._tally.counts["updates"] += len(updates.ts)
        breaks = self._breaks + np.cumsum(updates.breaks)
        self._breaks += int(np.count_nonzero(updates.breaks))
        usable = np.flatnonzero(self._usable(updates))
        trades = self._place_trades(updates, breaks, usable)
        if not len(usable):
            return

        ts, levels, breaks = updates.ts[usable], updates.levels[usable], breaks[usable]
        broken = np.diff(breaks, prepend=self._last_breaks) > 0
        keep = broken | (np.diff(ts, prepend=self._last_ts) > self._gap_ns)
        keep[0] |= (levels[0] != self._last_levels).any()
        keep[1:] |= (levels[1:] != levels[:-1]).any(axis=(1, 2))
        keep[trades["index"]] = True
        self._last_levels, self._last_breaks, self._last_ts = levels[-1], breaks[-1], ts[-1]
        self._tally.drop("unchanged", ~keep)

        if self._limit is not None:
            keep &= self._events + np.cumsum(keep) <= self._limit
            trades = trades[keep[trades["index"]]]
        if keep.any():
            trades["index"] = self._events + np.cumsum(keep)[trades["index"]] - 1
            self._append(ts[keep], levels[keep], broken[keep], trades)

    def finish(self, symbol: str, sources: tuple[Source, ...]) -> Market:
        if not self.full:
            self._tally.dropped["trade_without_book"] += len(self._waiting)
        dropped = dict(+self._tally.dropped)
        if not self._events:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items()) or "none"
            raise LeadlineError(
                f"{sources[0].name}: no update leaves a two-sided, uncrossed book (dropped: {reasons})."
            )
        ts, levels, starts, trades = (np.concatenate(self._parts.pop(name)) for name in list(self._parts))
        instrument = self._grid.instrument(symbol)
        levels[:, PRICES] //= instrument.tick_nanos
        levels[:, SIZES] //= instrument.lot_nanos
        sizes = trades["size"] // instrument.lot_nanos
        table = Trades(trades["index"].copy(), trades["price"].copy(), sizes, trades["side"].copy())
        return Market(instrument, ts, levels, table, starts, dropped, dict(+self._tally.counts), sources)

    def _usable(self, updates: Updates) -> Mask:
        prices, present = updates.levels[:, PRICES], updates.levels[:, SIZES] > 0
        outward = np.diff(prices) * np.array([[-1], [1]]) > 0  # bids fall and asks rise with depth
        faults = {
            **updates.unusable,
            "one_sided": ~(present[:, 0].any(axis=1) & present[:, 1].any(axis=1)),
            "levels_out_of_order": (present[..., 1:] & ~(present[..., :-1] & outward)).any(axis=(1, 2)),
            "crossed": updates.levels[:, BID_PX, 0] >= updates.levels[:, ASK_PX, 0],
        }
        usable = np.ones(len(updates.ts), dtype=bool)
        for reason, fault in faults.items():
            self._tally.drop(reason, usable & fault)
            usable &= ~fault
        return usable

    def _place_trades(self, updates: Updates, breaks: Ints, usable: Ints) -> NDArray[Any]:
        """The trades that found a usable update, each with its position in `usable` as its index."""
        own = updates.trades.event
        new = np.empty(len(own), _TRADE)
        # Where the book is from before the trade, the next book is the first to show what the trade did.
        new["index"], new["ts"], new["breaks"] = (own + updates.book_precedes_trade, updates.ts[own], breaks[own])
        new["price"], new["size"], new["side"] = (updates.trades.price_nanos, updates.trades.size, updates.trades.side)
        trades = np.concatenate([self._waiting, new])
        trades["index"] = np.searchsorted(usable, trades["index"])

        waits = trades["index"] == len(usable)
        self._waiting, trades = trades[waits], trades[~waits]
        self._waiting["index"] = 0
        home = usable[trades["index"]]
        lost = (breaks[home] != trades["breaks"]) | (updates.ts[home] - trades["ts"] > self._gap_ns)
        self._tally.drop("trade_without_book", lost)
        placed: NDArray[Any] = trades[~lost]
        return placed

    def _append(self, ts: Ints, levels: Ints, broken: Mask, trades: NDArray[Any]) -> None:
        self._grid.observe(ts, levels, trades["size"])
        starts = np.flatnonzero(broken | (np.diff(ts, prepend=self._last_event_ts) > self._gap_ns))
        for parts, part in zip(self._parts.values(), (ts, levels, self._events + starts, trades), strict=True):
            parts.append(part)
        self._events += len(ts)
        self._last_event_ts = ts[-1]
