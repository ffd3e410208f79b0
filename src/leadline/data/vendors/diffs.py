"""The feed of changes to price levels: Tardis's incremental L2, and Binance's and Bybit's streams.

Rows have `side` (+1 bid, -1 ask, 0 neither), `price`, `size` and `snapshot`. Streams add what `sync.py` needs.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.events import Updates
from leadline.data.market import LEVELS, Trades
from leadline.data.stats import ReadStats
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.rows import (
    Rows,
    any_in_update,
    following,
    latest,
    preceding,
    take,
    update_of_row,
    whole_updates,
)
from leadline.data.vendors.streams import StreamReader
from leadline.data.vendors.sync import in_sync
from leadline.native import _core
from leadline.runtime.errors import LeadlineError


def updates(chunks: Iterable[Rows], reader: Reader, gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    book = _core.LevelBook()
    ready = in_sync(chunks, stats) if isinstance(reader, StreamReader) else _from_first_snapshot(chunks, stats)
    for rows in whole_updates(ready, _mark, stats):
        ends, traded = rows["ends"], rows["traded"]
        levels = np.empty((np.count_nonzero(ends), 4, LEVELS), np.int64)
        try:
            book.replay(rows["side"] * ~traded, rows["price"], rows["size"], rows["wipe"], ends, levels)
        except ValueError as error:
            raise LeadlineError(f"{reader.name}: {error}, which is the limit.") from error
        stats.counts["stale_levels_evicted"] = book.evicted
        ts, breaks = rows["ts"][ends], any_in_update(rows["broken"], ends)
        trades = Trades(update_of_row(ends), rows["price"], rows["size"], rows["side"]).where(traded)
        waits = ts[trades.event] - rows["ts"][traded]
        lost = breaks[trades.event] | (waits > gap_ns)
        stats.drop("trade_without_book", lost)
        stats.count("trades_between_updates", (waits > 0) & ~lost)
        yield Updates(ts, levels, breaks, trades.where(~lost))


def _mark(rows: Rows) -> Rows:
    """A stream's message is an update. In a table, the rows that share a time are."""
    if "ends" in rows:
        return {"ends": rows["ends"] & ~rows["traded"]}
    return {"ends": (following(rows["ts"], -1) != rows["ts"]) | following(rows["broken"], False)}


def _from_first_snapshot(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
    """Changes before a snapshot have no book to change. A snapshot is one message, so it has one time."""
    in_snapshot, now, started = False, -1, False
    for rows in chunks:
        snapshot, ts = rows["snapshot"], rows["ts"]
        wipe = snapshot & (~preceding(snapshot, in_snapshot) | (ts != preceding(ts, now)) | rows["roll"])
        usable = latest(snapshot, snapshot | rows["roll"], started).astype(bool)
        broken = usable & (rows["roll"] | ~preceding(usable, started))
        in_snapshot, now, started = snapshot[-1], ts[-1], usable[-1]
        stats.drop("awaiting_snapshot", ~usable)
        if usable.any():
            yield take(rows | {"wipe": wipe, "broken": broken, "traded": np.zeros_like(wipe)}, usable)
