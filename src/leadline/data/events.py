"""Turning a vendor's finished updates into events, by the rules in native/data/events.hpp."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from leadline.data.config import Period
from leadline.data.market import BookOutages, Ints, Mask, Trades
from leadline.data.stats import ReadStats
from leadline.data.store import Events
from leadline.native import _core

WAITING, FIRST, NEW, UNCHANGED = range(4)  # the first of `_core.STATUSES`; the rest are faults


@dataclass(frozen=True)
class Updates:
    """One or more consecutive finished updates, in the readers' units. Their times never decrease."""

    ts: Ints
    levels: Ints  # [updates, 4, LEVELS]
    breaks: Mask  # a halt, a clear, lost updates or a roll came just before this one
    trades: Trades  # `event` indexes these updates
    unusable: Mapping[str, Mask] = field(default_factory=dict)  # by reason, where the vendor says so
    book_precedes_trade: bool = False


def book_events(batches: Iterable[Updates], period: Period, gap_ns: int, stats: ReadStats) -> Iterator[Events]:
    """Yields the events, and counts what is dropped. How the updates are cut into batches never changes the result."""
    builder = _core.EventBuilder(gap_ns)
    for updates in batches:
        ts = updates.ts
        stats.counts["updates"] += len(ts)
        in_period = stats.drop_faulty(np.ones(len(ts), dtype=bool), period.outside(ts))
        valid = stats.drop_faulty(in_period, updates.unusable)
        trades = np.stack([*vars(updates.trades).values()], axis=1, dtype=np.int64)[in_period[updates.trades.event]]
        trade_count = builder.num_waiting + len(trades)

        status, outage_ts = np.empty(len(ts), np.uint8), np.empty(len(ts), np.int64)
        breaks = updates.breaks | ~in_period
        assigned = builder.add_books(
            ts, updates.levels, valid, breaks, trades, updates.book_precedes_trade, status, outage_ts
        )
        usable = stats.drop_faulty(valid, faults(status))
        stats.dropped["trade_without_book"] += trade_count - len(assigned) - builder.num_waiting
        is_event = stats.drop_faulty(usable, {"unchanged": status == UNCHANGED}) if usable.any() else usable

        if is_event.any():
            update, price, size, side = assigned.T
            event_trades = Trades(np.cumsum(is_event)[update] - 1, price, size, side.astype(np.int8))
            ends_outage = (outage_ts < ts) & (status == NEW)
            outages = BookOutages(np.flatnonzero(ends_outage[is_event]), outage_ts[ends_outage])
            levels = updates.levels if is_event.all() else updates.levels.compress(is_event, axis=0)
            yield Events(ts[is_event], levels, status[is_event] == FIRST, event_trades, gap_ns, outages)
        if ts[-1] >= period.end_ns:
            break
    stats.dropped["trade_without_book"] += builder.num_waiting


def faults(status: np.typing.NDArray[np.uint8]) -> dict[str, Mask]:
    """Returns which updates have each fault."""
    return {name: status == code for code, name in enumerate(_core.STATUSES) if code > UNCHANGED}
