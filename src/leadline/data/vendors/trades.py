"""Joining a separate file of trades to a book that has none. Rows have `side`, `price` and `size`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from leadline.data.events import Updates
from leadline.data.market import MISSING, Trades
from leadline.data.stats import ReadStats
from leadline.data.vendors.rows import Rows, join, length, preceding, take


def joined(batches: Iterable[Updates], chunks: Iterator[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """A trade goes with the first update at or after it, and never with an earlier one."""
    held: Rows = {}
    last_ts = -1
    for updates in batches:
        ts = updates.ts
        while not (length(held) and held["ts"][-1] > ts[-1]) and (rows := next(chunks, None)):
            held = join(held, rows)
        if length(held):
            due = int(np.searchsorted(held["ts"], ts[-1], "right"))
            rows, held = take(held, slice(due)), take(held, slice(due, None))
            update = np.searchsorted(ts, rows["ts"])
            # Before the first book, or in a hole between two, nobody can say which book a trade met.
            unseen = ((ts - preceding(ts, last_ts) > gap_ns) | updates.breaks)[update] & (rows["ts"] < ts[update])
            faults = {"empty_trade": (rows["price"] == MISSING) | (rows["size"] == 0), "trade_without_book": unseen}
            trades = Trades(update, rows["price"], rows["size"], rows["side"])
            kept = stats.sift(np.ones(due, dtype=bool), faults)
            stats.count("trades_between_updates", kept & (rows["ts"] < ts[update]))
            updates = replace(updates, trades=trades.where(kept))
        last_ts = ts[-1]
        yield updates
    stats.dropped["trade_without_book"] += length(held) + sum(map(length, chunks))
