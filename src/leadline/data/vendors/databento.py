"""The feed of Databento's records, whether they come from DBN or from a table.

Rows have `action`, `side`, `price`, `size`, `flags` and `sequence` (-1 if unknown); `alone` where each record is
an update; and `levels`, or `order_id` for MBO.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.events import Updates
from leadline.data.market import LEVELS, MISSING, NANO, Ints, Mask, Trades
from leadline.data.stats import ReadStats
from leadline.data.vendors.reader import Reader, SizeOverflowError
from leadline.data.vendors.rows import Rows, any_in_update, following, preceding, update_of_row, whole_updates
from leadline.native import _core
from leadline.runtime.errors import LeadlineError

F_LAST, F_SNAPSHOT, F_MAYBE_BAD_BOOK = 128, 32, 4
ACTIONS, SIDES = b"ACMRTFN", b"ABN"
_TRADE, _FILL, _CLEAR = b"TFR"
_SNAPSHOT_PAUSE_NS = 10 * NANO  # records further apart belong to two snapshots


def updates(chunks: Iterable[Rows], reader: Reader, gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """One book goes on from file to file: an hourly MBO file starts where the one before it stopped."""
    orders = _core.OrderBook()
    for rows in whole_updates(with_wipes(chunks), lambda rows: _mark(rows, gap_ns), stats):
        ends = rows["ends"]
        if "levels" in rows:
            levels = rows["levels"] if ends.all() else rows["levels"].compress(ends, axis=0)
        else:
            levels = replay(orders, rows, ends, reader.name)
            stats.dropped["unknown_order"] = orders.unknown_orders
            stats.drop("empty_order", (rows["action"] == ord("A")) & (rows["price"] == MISSING) & (rows["size"] > 0))

        traded = stats.sift(rows["action"] == _TRADE, {"empty_trade": (rows["price"] == MISSING) | (rows["size"] == 0)})
        trades = Trades(
            update_of_row(ends)[traded], rows["price"][traded], rows["size"][traded], aggressor(rows["side"][traded])
        )
        doubtful = any_in_update(rows["flags"] & F_MAYBE_BAD_BOOK != 0, ends)
        breaks = any_in_update(rows["cleared"] | rows["roll"], ends) | doubtful
        yield Updates(rows["ts"][ends], levels, breaks, trades, {"maybe_bad_book": doubtful}, reader.schema == "tbbo")


def aggressor(side: np.typing.NDArray[np.uint8]) -> np.typing.NDArray[np.int8]:
    signs: np.typing.NDArray[np.int8] = (side == ord("B")).astype(np.int8) - (side == ord("A"))
    return signs


def with_wipes(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Add `wipe` where the old book stops counting. A snapshot is the whole book, but may have no clear before it."""
    in_snapshot, now = False, 0
    for rows in chunks:
        snapshot, ts = rows["flags"] & F_SNAPSHOT != 0, rows["ts"]
        goes_on = preceding(snapshot, in_snapshot) & (ts - preceding(ts, now) <= _SNAPSHOT_PAUSE_NS)
        in_snapshot, now = snapshot[-1], ts[-1]
        yield rows | {"wipe": rows["roll"] | (snapshot & ~goes_on)}


def replay(orders: _core.OrderBook, rows: Rows, emit: Mask, where: str) -> Ints:
    """Apply MBO records, and return the levels after each one that `emit` marks."""
    levels = np.empty((np.count_nonzero(emit), 4, LEVELS), np.int64)
    columns = {name: rows[name] for name in ("action", "side", "price", "size", "order_id", "flags", "wipe")}
    try:
        orders.replay(**columns, emit=emit, out=levels)
    except OverflowError as error:
        raise SizeOverflowError(f"{where}: {error}.") from error
    except ValueError as error:
        raise LeadlineError(f"{where}: {error}.") from error
    return levels


def _mark(rows: Rows, gap_ns: int) -> Rows:
    """Find where updates end, and which clears are breaks."""
    action, ts, last = rows["action"], rows["ts"], rows["flags"] & F_LAST != 0
    snapshot, wait = rows["flags"] & F_SNAPSHOT != 0, following(ts, -1) - ts
    snapshot_next = following(snapshot, False)
    ends = last | ((wait != 0) & ~(snapshot & snapshot_next))
    # A trade belongs with the change that it causes, which may come in a later packet.
    goes_on = (following(rows["sequence"], -1) == rows["sequence"]) & (rows["sequence"] != -1)
    ends = np.where((action == _TRADE) | (action == _FILL), last & ~goes_on, ends)
    cleared = (action == _CLEAR) & ~snapshot_next
    # Nothing reaches across a break, or on into the next snapshot.
    ends |= following(rows["roll"] | cleared, False) | (wait > np.where(snapshot, _SNAPSHOT_PAUSE_NS, gap_ns))
    return {"ends": ends | rows["alone"], "cleared": cleared}
