"""What Databento's records mean, whether they come from DBN or from CSV.

Records arrive as columns: `ts`, `book` (an index into the reader's `books`), `action`, `side`, `price`, `size`
and `flags`; `sequence` if known; and `levels`, or `order_id` for MBO.
"""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence, Set
from typing import Self

import numpy as np

from leadline.data.events import Tally, Updates
from leadline.data.market import LEVELS, MISSING, Ints, Mask, Trades
from leadline.data.readers.reader import (
    Book,
    Clock,
    Extent,
    Reader,
    Rows,
    any_in_update,
    following,
    ten_levels,
    update_of_row,
    whole_updates,
)  # fmt: skip
from leadline.native import _core
from leadline.runtime.errors import LeadlineError

F_LAST, F_SNAPSHOT, F_MAYBE_BAD_BOOK = 128, 32, 4
ACTIONS, SIDES = b"ACMRTFN", b"ABN"
_TRADE, _FILL, _CLEAR = b"TFR"


class DatabentoReader(Reader):
    def __init__(self) -> None:
        self._numbers: dict[Book, int] = {}

    @property
    def books(self) -> list[Book]:
        return list(self._numbers)

    def number(self, book: Book) -> int:
        return self._numbers.setdefault(book, len(self._numbers))

    @abstractmethod
    def identities(self) -> Iterator[Rows]:
        """Only `ts`, `book` and `flags`, of every record."""

    @abstractmethod
    def records(self, wanted: Mask, tally: Tally) -> Iterator[Rows]:
        """The records of the books that `wanted` marks. No chunk is empty."""

    def survey(self) -> dict[Book, Extent]:
        extents: dict[Book, Extent] = {}
        for rows in self.identities():
            books, order = self.books, np.argsort(rows["book"], kind="stable")
            numbers, starts = np.unique(rows["book"][order], return_index=True)
            for number, own in zip(numbers, np.split(order, starts[1:]), strict=True):
                ts = rows["ts"][own]
                live = ts[rows["flags"][own] & F_SNAPSHOT == 0]  # a snapshot may carry its orders' old times
                extent = Extent(len(ts), int(live[0] if len(live) else ts.max()), int(ts.max()))
                book = books[number]
                extents[book] = extents[book] + extent if book in extents else extent
        return extents

    @classmethod
    def updates(cls, readers: Sequence[Self], books: Set[Book], tally: Tally) -> Generator[Updates]:
        feed = Feed(tally)
        for reader in readers:
            for rows in whole_updates(feed.stamped(reader, books), _mark, tally):
                yield feed.updates(reader, rows)


class Feed:
    """One book followed from file to file: an hourly MBO file starts where the one before it stopped."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._clock = Clock(tally)
        self._orders = _core.OrderBook()
        self._instrument_id: int | None = None

    def stamped(self, reader: DatabentoReader, books: Set[Book]) -> Iterator[Rows]:
        """Records with times that never fall, and with `roll` and `wipe` where the old book stops counting."""
        ids = np.array([book.instrument_id or 0 for book in reader.books])
        in_snapshot = False
        for rows in reader.records(np.array([book in books for book in reader.books]), self._tally):
            self._tally.counts["records"] += len(rows["ts"])
            snapshot, own_ids = rows["flags"] & F_SNAPSHOT != 0, ids[rows["book"]]
            rows["ts"] = self._clock.advance(reader.paths[0], rows["ts"], snapshot)
            rows["roll"] = (
                np.diff(own_ids, prepend=own_ids[0] if self._instrument_id is None else self._instrument_id) != 0
            )
            # A snapshot is the whole book, but older files send no clear before it.
            rows["wipe"] = rows["roll"] | (snapshot & np.diff(snapshot, prepend=in_snapshot))
            self._instrument_id, in_snapshot = own_ids[-1], snapshot[-1]
            yield rows

    def replay(self, rows: Rows, emit: Mask) -> Ints:
        """Apply MBO records, and return the levels after each one that `emit` marks."""
        levels = np.empty((np.count_nonzero(emit), 4, LEVELS), np.int64)
        columns = {name: rows[name] for name in ("action", "side", "price", "size", "order_id", "flags", "wipe")}
        self._orders.replay(**columns, emit=emit, out=levels)
        self._tally.dropped["unknown_order"] = self._orders.unknown_orders
        return levels

    def updates(self, reader: DatabentoReader, rows: Rows) -> Updates:
        ends = rows["ends"]
        try:
            levels = ten_levels(rows["levels"][ends]) if "levels" in rows else self.replay(rows, ends)
        except OverflowError as error:
            raise LeadlineError(f"{reader.paths[0]}: {error}. The file may be corrupt.") from error

        traded = rows["action"] == _TRADE
        blank = traded & ((rows["price"] == MISSING) | (rows["size"] == 0))
        self._tally.drop("empty_trade", blank)
        traded &= ~blank
        side = (rows["side"][traded] == ord("B")).astype(np.int8) - (rows["side"][traded] == ord("A"))
        trades = Trades(update_of_row(ends)[traded], rows["price"][traded], rows["size"][traded], side)

        doubtful = any_in_update(rows["flags"] & F_MAYBE_BAD_BOOK != 0, ends)
        breaks = any_in_update(rows["cleared"] | rows["roll"], ends) | doubtful
        return Updates(rows["ts"][ends], levels, breaks, trades, {"maybe_bad_book": doubtful}, reader.schema == "tbbo")


def _mark(rows: Rows) -> Rows:
    """Find where updates end, and which clears are breaks."""
    action, last = rows["action"], rows["flags"] & F_LAST != 0
    snapshot = rows["flags"] & F_SNAPSHOT != 0
    snapshot_next = following(snapshot, False)
    ends = last | ((following(rows["ts"], -1) != rows["ts"]) & ~(snapshot & snapshot_next))
    # A trade belongs with the change that it causes, which may come in a later packet.
    goes_on = following(rows["sequence"], -1) == rows["sequence"] if "sequence" in rows else np.zeros_like(last)
    ends = np.where((action == _TRADE) | (action == _FILL), last & ~goes_on, ends)
    return {"ends": ends | rows.get("alone", False), "cleared": (action == _CLEAR) & ~snapshot_next}
