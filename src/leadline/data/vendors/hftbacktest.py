"""hftbacktest's arrays of events, in .npz or .npy files."""

import copy
import datetime
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from leadline.data.clock import MIN_EPOCH_COUNT, UNIT_DECIMALS, epoch_unit, parse_time_ns
from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates, forward_fill
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.market import DAY_NS, DECIMALS, LATEST_NS, MISSING, BookKey, Ints, Mask
from leadline.data.vendors.databento import F_SNAPSHOT
from leadline.data.vendors.diffs import CLEAR_THROUGH, apply_diffs, book_updates, replay_updates
from leadline.data.vendors.reader import Reader, RowFilter, Rows, UnusedFile, lag, last_of_run, take
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

# An event's code is its type, in the lowest byte, and these flags.
EXCH, LOCAL, BUY, SELL = (1 << bit for bit in (31, 30, 29, 28))
DEPTH, TRADE, CLEAR, SNAPSHOT, BBO = range(1, 6)
ADD, CANCEL, MODIFY = range(10, 13)  # a fill, which is 13, changes nothing: a cancel or a modify follows it
_TYPES = {"L3": (ADD, CANCEL, MODIFY), "L2": (DEPTH, SNAPSHOT), "L1": (BBO,)}  # a file is read by the first that it has
_FIELDS = "ev", "exch_ts", "local_ts", "px", "qty"
_VERSION_1_FIELDS = "ev", "exch_ts", "local_ts", "side", "px", "qty"  # the columns of a plain matrix
_VERSION_1 = np.dtype([(name, "<f8") for name in _VERSION_1_FIELDS])
_BLOCK_BYTES = 4 << 20
_EARLIEST_NS = MIN_EPOCH_COUNT["ns"]


def open_events(source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    if not head.startswith(npy.MAGIC_PREFIX):
        return None
    file = io.BytesIO(head)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(file)
    except Exception as error:  # NumPy parses the header as Python, which fails in many ways
        raise LeadlineError(f"{source}: the array's header is corrupt ({str(error)[:80]}).") from error
    if len(shape) == 2 and shape[1] == len(_VERSION_1_FIELDS) and dtype == "<f8":
        if by_column:
            raise LeadlineError(f"{source}: the array is stored by column. Save np.ascontiguousarray(data) instead.")
        dtype = _VERSION_1
    elif len(shape) != 1 or not set(_FIELDS) <= set(dtype.names or ()):
        if source.member and source.name != "data.npy" and any(file.name == "data.npy" for file in source.siblings()):
            return UnusedFile((source,), "an array beside the events")
        raise LeadlineError(
            f"{source}: this array is not of hftbacktest's events, which have the fields {', '.join(_FIELDS)}. "
            "Save other data as a table."
        )
    if any(dtype[name].kind not in "iuf" for name in dtype.names or ()):
        raise LeadlineError(f"{source}: the array's fields are not all plain numbers.")
    return EventReader(source, dtype, file.tell(), shape[0], config)


class EventReader(Reader):
    is_incremental = has_receive_times = True
    schema = order_key = "hftbacktest"

    def __init__(self, source: InputFile, dtype: np.dtype, offset: int, count: int, config: ReadConfig) -> None:
        super().__init__((source,), str(source))
        self._source, self._dtype, self._offset, self._count = source, dtype, offset, count
        self._date = config.data.date
        self._level = ""  # a key of _TYPES, once scanned
        self._has_quotes = False
        self.book_index(BookKey(source.symbol, guessed=True))

    def scan(self) -> Iterator[Rows]:
        types: set[int] = set()
        for rows in self._events():
            types.update(np.unique(rows["type"]).tolist())
            yield {"ts": rows["ts"], "book": rows["book"], "ends": last_of_run(rows["ts"])}
        self._level = next((level for level in _TYPES if types & set(_TYPES[level])), "")
        self.schema, self.has_trades = f"hftbacktest {self._level or 'trades'}", TRADE in types
        if not self._level and types:
            self.kind = "trades" if self.has_trades else "unused"
        self._has_quotes = self._level == "L2" and BBO in types

    def best_quotes(self) -> Reader | None:
        if not self._has_quotes:
            return None
        quotes = copy.copy(self)
        quotes.kind, quotes._level, quotes.dropped = "quotes", "L1", Counter()
        return quotes

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        wanted = (TRADE, CLEAR, *_TYPES[self._level]) if self._level else (TRADE,)
        wanted = (BBO,) if self.kind == "quotes" else wanted
        self.dropped.clear()
        for events in self._events():
            events = take(events, keep(events))
            useful = np.isin(events["type"], wanted)
            self.dropped["other_record_type"] += int(np.count_nonzero(~useful & (events["type"] != BBO)))
            if useful.any():
                rows = take(events, useful)
                self.count_delays((rows["ts"] - rows["exch_ts"])[rows["exch_ts"] > 0])
                yield self._numbers(rows, size_decimals)

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        """Make an update of the events that share a time. Trades alone join the next one."""
        rows = map(_with_breaks, book_updates(self._from_first_book(chunks, stats), _ends, stats))
        if self._level != "L3":
            return apply_diffs(rows, self.name, gap_ns, stats)
        book, cleared_ts = _core.OrderBook(), -1

        def replay(rows: Rows, levels: Ints, match_counts: Ints) -> Ints:
            nonlocal cleared_ts
            types, ts, known_before = rows["type"], rows["ts"], book.unknown_orders
            action = np.select(
                [types == code for code in (ADD, CANCEL, MODIFY, CLEAR, TRADE)], list(b"ACMRT"), ord("N")
            )
            last_clear_ts = forward_fill(ts, types == CLEAR, cleared_ts)
            flags, cleared_ts = np.where(ts == last_clear_ts, F_SNAPSHOT, 0).astype(np.uint8), last_clear_ts[-1]
            side = np.array(list(b"NBA"), np.uint8)[rows["side"]]
            size = np.where((types == CANCEL) & (rows["size"] == 0), MISSING, np.maximum(rows["size"], 0))
            columns = action.astype(np.uint8), side, rows["price"], size, rows["order_id"], flags
            matches = book.replay(ts, *columns, rows["wipe"], rows["ends"], levels, match_counts)
            stats.dropped["unknown_order"] += book.unknown_orders - known_before
            return matches

        return replay_updates(rows, replay, self.name, gap_ns, stats)

    def _from_first_book(self, chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
        """Drop the changes of levels before the first snapshot or clear, and mark where the book is wiped."""
        has_book, in_snapshot, last_ts = self._level != "L2", False, -1
        for rows in chunks:
            types, ts = rows["type"], rows["ts"]
            starts = (types == SNAPSHOT) | (types == CLEAR)
            # A snapshot replaces the book, unless a clear before it has said how much of it.
            is_bare = (types == SNAPSHOT) & ~(lag(starts, in_snapshot) & (ts == lag(ts, last_ts)))
            wipe = is_bare | ((types == CLEAR) & (rows["side"] == 0)) | rows["roll"]
            usable = forward_fill(starts, starts, has_book)
            has_book, in_snapshot, last_ts = usable[-1], starts[-1], ts[-1]
            stats.drop("awaiting_snapshot", ~usable & ~rows["traded"])
            stats.drop("trade_without_book", ~usable & rows["traded"])
            if usable.any():
                yield take(rows | {"wipe": wipe}, usable)

    def _numbers(self, rows: Rows, size_decimals: int) -> Rows:
        """Return the rows with exact prices and sizes, and with clears as the book's commands."""
        if self._level == "L1":  # a best quote first clears its side
            rows = take(rows, np.repeat(np.arange(len(rows["ts"])), 1 + (rows["type"] == BBO)))
            first = (rows["type"] == BBO) & ~last_of_run(rows["row"])
            rows["type"][first], rows["px"][first] = CLEAR, np.nan
        clears, by_id = rows["type"] == CLEAR, rows["type"] == CANCEL
        no_price = (clears | by_id) & ~np.isfinite(rows["px"])
        cells = {"px": np.where(no_price, 0, rows["px"]), "qty": np.where(clears, 0, rows["qty"])}
        block = RowBlock({name: pa.array(cells[name]) for name in cells}, f"{self.name}, row", rows["row"])
        price, size = block.numbers("px", DECIMALS, required=True), block.sizes("qty", size_decimals)
        return {name: rows[name] for name in ("ts", "book", "type", "side", "order_id")} | {
            "price": np.where(no_price, np.where(rows["side"] > 0, -MISSING, MISSING), price),
            "size": np.where(clears, CLEAR_THROUGH, size),
            "traded": rows["type"] == TRADE,
            "snapshot": clears | (rows["type"] == SNAPSHOT),
            **({"exchange_order": rows["exch_ts"]} if self.gives_exchange_order else {}),
        }

    def _events(self) -> Iterator[Rows]:
        """Yield the events as the recorder saw them. One that came out of order is also there as the exchange's."""
        first_row, unit_ns = 1, 0
        for array in self._arrays():
            code, exch_ts, ts = (self._whole(array, name, first_row) for name in _FIELDS[:3])
            if self._dtype is _VERSION_1:
                side, is_local = np.sign(self._whole(array, "side", first_row)), ts >= 0
                if (wrong := (np.abs(array["side"]) > 1) | (array["ev"] % 1 != 0) | (code > 255)).any():
                    raise self._error(first_row + wrong.argmax(), "not an hftbacktest event and side")
            else:
                side, is_local = np.sign(code & BUY) - np.sign(code & SELL), code & (EXCH | LOCAL) != EXCH
            types, row = code & 0xFF, first_row + np.arange(len(array))
            first_row += len(array)

            is_timed = is_local & (ts > 0)
            if not unit_ns and is_timed.any():  # version 1 counts microseconds, and so do files converted from it
                unit_ns = 10 ** UNIT_DECIMALS[epoch_unit(int(ts[is_timed][0])) or "ns"]
            is_valid = (ts >= _EARLIEST_NS // max(unit_ns, 1)) & (ts <= LATEST_NS // max(unit_ns, 1))
            untimed_snapshot = (is_local | (exch_ts <= 0)) & (ts <= 0) & (types == SNAPSHOT)
            if (wrong := is_local & ~is_valid & ~untimed_snapshot).any():
                raise self._error(row[wrong.argmax()], "local_ts is not a time from 1973 to 2200")
            rows = {"ts": ts * unit_ns, "exch_ts": np.where(exch_ts <= ts, exch_ts, ts) * unit_ns, "row": row}
            if untimed_snapshot.any():
                rows["ts"][untimed_snapshot] = self._end_of_day()
            order_id = array["order_id"] if "order_id" in (self._dtype.names or ()) else np.zeros(len(array))
            rows |= {"type": types, "side": side.astype(np.int8), "order_id": order_id.astype(np.int64)}
            rows |= {"px": array["px"], "qty": array["qty"], "book": np.zeros(len(array), np.int64)}
            if (kept := is_local | untimed_snapshot).any():
                yield take(rows, kept)

    def _arrays(self) -> Iterator[np.ndarray]:
        pending, skip, left = b"", self._offset, self._count
        for block in self._source.blocks(_BLOCK_BYTES):
            pending, skip = pending + block[skip:], max(skip - len(block), 0)
            if (count := min(len(pending) // self._dtype.itemsize, left)) > 0:
                yield np.frombuffer(pending, self._dtype, count)
                pending, left = pending[count * self._dtype.itemsize :], left - count
            if left <= 0:
                pending = b""  # reading on to the end checks the archive's checksum
        self._source.truncated |= left > 0

    def _whole(self, array: np.ndarray, name: str, first_row: int) -> Ints:
        if (wrong := ~(np.abs(array[name].astype(np.float64)) < 2**63)).any():
            raise self._error(first_row + wrong.argmax(), f"{name} is not a whole number of 64 bits")
        return array[name].astype(np.int64)

    def _end_of_day(self) -> int:
        """Return the time of an end-of-day snapshot, which hftbacktest saves with none."""
        named = re.search(r"(20\d\d)-?([01]\d)-?([0-3]\d)[-_.]eod", self._source.path.name, re.IGNORECASE)
        try:
            date = datetime.date(*map(int, named.groups())) if named else self._date
        except ValueError:
            date = self._date
        if date is None:
            raise LeadlineError(
                f"{self.name}: this snapshot has no time. Name the UTC day that it ends with --set "
                "data.date=YYYY-MM-DD, or in the file's name, as in btcusdt_20240808_eod.npz."
            )
        return parse_time_ns(date.isoformat()) + DAY_NS - 1

    def _error(self, row: np.integer, cause: str) -> LeadlineError:
        return LeadlineError(f"{self.name}, row {row:,}: {cause}.")


def _ends(rows: Rows) -> Mask:
    book_ts = np.maximum.accumulate(np.where(rows["traded"], -1, rows["ts"]))
    return np.asarray(last_of_run(rows["ts"]) & (book_ts == rows["ts"]))


def _with_breaks(rows: Rows) -> Rows:
    """Start a segment at a roll, and at a clear of the whole book that nothing fills again at once."""
    return rows | {"breaks": rows["roll"] | (rows["ends"] & rows["wipe"] & (rows["type"] == CLEAR))}
