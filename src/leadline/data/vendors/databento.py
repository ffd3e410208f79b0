"""Databento: the layout of DBN versions 1 to 3, its reader, and the rules that turn its records into book updates."""

import datetime
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update, update_of_row
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import SizeOverflowError
from leadline.data.market import DAY_NS, LATEST_NS, LEVELS, MISSING, NANO, BookKey, Ints, Mask, Trades
from leadline.data.vendors.reader import Reader, RowFilter, Rows, lag, lead, take, whole_updates
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

MBP_10 = 0x0A
BAR_INTERVAL_NS = {0x20: NANO, 0x21: 60 * NANO, 0x22: 3600 * NANO, 0x23: DAY_NS, 0x24: DAY_NS}  # by record type
_KNOWN_TYPES = {int(rtype) for rtype in databento_dbn.RType.variants()}
_READ_BYTES, _BLOCK_BYTES = 128 << 10, 4 << 20
_MAX_METADATA_BYTES = 1 << 30
F_LAST, F_SNAPSHOT, F_MAYBE_BAD_BOOK = 128, 32, 4
ACTIONS, SIDES = b"ACMRTFN", b"ABN"
_IS_ACTION, _IS_SIDE = (np.isin(np.arange(256), list(codes)) for codes in (ACTIONS, SIDES))
_TRADE, _FILL, _CLEAR = b"TFR"
_MAX_SNAPSHOT_GAP_NS = 10 * NANO  # records further apart belong to two snapshots


_HEADER = [("length", "u1"), ("rtype", "u1"), ("publisher_id", "<u2"), ("instrument_id", "<u4"), ("ts_event", "<i8")]
_ORDER = [("price", "<i8"), ("size", "<u4")]
_ACTION = [("action", "u1"), ("side", "u1")]
_TIMES = [("ts_recv", "<i8"), ("ts_in_delta", "<i4"), ("sequence", "<u4")]
_LEVEL = np.dtype([("bid_px", "<i8"), ("ask_px", "<i8"), ("bid_sz", "<u4"), ("ask_sz", "<u4"), ("counts", "<u4", 2)])
_TRADE_FIELDS = [*_HEADER, *_ORDER, *_ACTION, ("flags", "u1"), ("depth", "u1"), *_TIMES]
_MBP_1 = np.dtype([*_TRADE_FIELDS, ("levels", _LEVEL, (1,))])
_LEVELS_OFFSET = np.dtype(_TRADE_FIELDS).itemsize
_MBO = np.dtype([*_HEADER, ("order_id", "<i8"), *_ORDER, ("flags", "u1"), ("channel", "u1"), *_ACTION, *_TIMES])
_BAR = np.dtype([*_HEADER, ("prices", "<i8", 4), ("volume", "<u8")])

# Each schema's layout, and its record types. Sampled quotes have MBP-1's layout, with some fields unused.
SCHEMAS: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
    "mbo": (_MBO, (0xA0,)),
    "mbp-10": (np.dtype([*_TRADE_FIELDS, ("levels", _LEVEL, (LEVELS,))]), (MBP_10,)),
    "mbp-1": (_MBP_1, (0x01,)),
    "cmbp-1": (_MBP_1, (0xB1,)),
    "tbbo": (_MBP_1, (0x01, 0xC5)),
    "tcbbo": (_MBP_1, (0xC2,)),
    **dict.fromkeys(("bbo-1s", "bbo-1m", "cbbo-1s", "cbbo-1m"), (_MBP_1, (192, 193, 195, 196))),
    **{f"ohlcv-{name}": (_BAR, (0x20 + index, 0x11)) for index, name in enumerate(("1s", "1m", "1h", "1d", "eod"))},
    "trades": (np.dtype(_TRADE_FIELDS), (0x00,)),
}


def open_dbn(source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    if not (head.startswith(b"DBN") and head[3:4] < b" "):  # the fourth byte is the version
        return None
    metadata, start = _read_metadata(source)
    schema = _infer_schema(source, start) if metadata.schema is None else str(metadata.schema)
    if schema == "definition":
        return DefinitionReader((source,), partial(_read_definitions, source))
    if schema not in SCHEMAS:
        raise LeadlineError(f"{source}: the schema is {schema}, which holds no book and no bars.")
    return DbnReader(source, metadata, start, schema)


def _read_metadata(source: InputFile) -> tuple[databento_dbn.Metadata, int]:
    """Return the metadata, and the position of the first record."""
    data, end = bytearray(), 8
    for block in source.blocks(1 << 16):
        data += block
        end = 8 + int.from_bytes(data[4:8], "little")
        if len(data) >= end or end > _MAX_METADATA_BYTES:
            break
    if len(data) < end:
        raise LeadlineError(f"{source}: the DBN header is corrupt or cut off. Download the file again.")
    with _decoder_errors(source):
        return databento_dbn.Metadata.decode(bytes(data[:end])), end


@contextmanager
def _decoder_errors(source: InputFile) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the vendor's decoder is not an Exception
        raise LeadlineError(f"{source}: cannot read the DBN header or records ({error}). Download it again.") from error


def _infer_schema(source: InputFile, start: int) -> str:
    """Return the richest schema among the first records of a live capture, whose header names none."""
    data = next(source.blocks(start + _BLOCK_BYTES))
    offset, seen = start, set()
    while offset + 2 <= len(data) and data[offset]:
        seen.add(data[offset + 1])
        offset += 4 * data[offset]
    return next((name for name, (_, rtypes) in SCHEMAS.items() if rtypes[0] in seen), "mixed")


class DbnReader(Reader):
    def __init__(self, source: InputFile, metadata: databento_dbn.Metadata, start: int, schema: str) -> None:
        super().__init__((source,), str(source))
        self._source, self._start, self._dbn_schema = source, start, schema
        self.kind = "bars" if schema.startswith("ohlcv") else "trades" if schema == "trades" else "book"
        self.schema = {"tcbbo": "tbbo", "cmbp-1": "mbp-1"}.get(schema, "bars" if self.kind == "bars" else schema)
        self.is_incremental = schema == "mbo"
        # A sampled quote repeats the latest trade, which says nothing of the others.
        self.has_trades = self.kind != "bars" and "bbo-" not in schema
        layout, self._rtypes = SCHEMAS[schema]
        # A live capture may follow each record with the time that it was sent.
        self._layout = np.dtype([*layout.descr, ("ts_out", "<i8")]) if metadata.ts_out else layout
        with _decoder_errors(source):
            self._symbols = _SymbolMap(metadata)

    @property
    def format(self) -> str:
        return f"Databento DBN {self._dbn_schema}"

    def scan(self) -> Iterator[Rows]:
        for records, rows in self._chunks():
            if self.kind == "bars":
                rows["volume"] = records["volume"].copy()
            elif self.has_trades:
                rows["volume"] = records["size"] * (records["action"] == ord("T"))
            yield rows

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        for records, rows in self._chunks():
            kept = keep(rows)
            if not kept.all():
                records, rows = records[kept], take(rows, kept)
            if len(records):
                decode = self._decode_bars if self.kind == "bars" else self._decode_records
                yield rows | decode(records, 10**size_decimals)

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        return book_updates(chunks, self, gap_ns, stats)

    def _decode_records(self, records: NDArray[Any], size_unit: int) -> Rows:
        count = len(records)
        rows: Rows = {name: records[name].copy() for name in ("action", "side", "price", "flags")}
        rows["size"] = records["size"] * np.int64(size_unit)
        if not self.has_trades:
            rows["action"][:] = rows["side"][:] = ord("N")
        if not (_IS_ACTION[rows["action"]] & _IS_SIDE[rows["side"]]).all():
            raise LeadlineError(f"{self.name}: a record is corrupt: its action or side is unknown. Download it again.")
        if self.kind == "trades":
            return {"side": _aggressor_sign(rows["side"]), "price": rows["price"], "size": rows["size"]}
        if self.has_trades:  # a sampled quote carries its last trade's time
            self.count_delays((records["ts_recv"] - records["ts_event"])[is_live(rows["flags"])])
        has_sequence = not self._dbn_schema.startswith(("c", "tc"))  # the consolidated schemas have none
        rows["sequence"] = records["sequence"].astype(np.int64) if has_sequence else np.full(count, -1)
        rows["standalone"] = np.full(count, "bbo" in self.schema)
        if self.schema == "mbo":
            rows["order_id"] = records["order_id"].copy()
        else:
            rows["levels"] = np.empty((count, 4, LEVELS), np.int64)
            packed, depth = records.view(np.uint8).reshape(count, -1), records["levels"].shape[1]
            _core.unpack_levels(packed, _LEVELS_OFFSET, depth, size_unit, rows["levels"])
        return rows

    def _decode_bars(self, records: NDArray[Any], size_unit: int) -> Rows:
        if records["volume"].max() >= MISSING // size_unit:
            raise SizeOverflowError(f"{self.name}: a volume is too large. The file may be corrupt.")
        return {
            "bars": np.column_stack([records["prices"], records["volume"].astype(np.int64) * size_unit]),
            "interval": np.full(len(records), BAR_INTERVAL_NS[self._rtypes[0]]),
            "stamps_close": np.zeros(len(records), dtype=bool),
        }

    def _chunks(self) -> Iterator[tuple[NDArray[Any], Rows]]:
        for records in self._records():
            ts = records["ts_event" if self.kind == "bars" else "ts_recv"].copy()
            if ts.min() < 0 or ts.max() > LATEST_NS:
                raise LeadlineError(f"{self.name}: a record is corrupt: it has no valid time. Download it again.")
            yield records, {"ts": ts, "book": self._book_indices(records, ts // DAY_NS)}

    def _records(self) -> Iterator[NDArray[Any]]:
        """Yield the schema's records in chunks, each valid until the next, and count those of other types."""
        position = others = 0  # `position` is the buffer's, in the decompressed file
        # One buffer serves throughout: fresh memory for each block would cost more than decompressing it.
        buffer, filled = np.empty(_BLOCK_BYTES, np.uint8), 0
        for block in chain(self._source.blocks(_READ_BYTES), [b""]):
            if not block or filled + len(block) > len(buffer):
                runs, used, skipped = self._split_runs(buffer[:filled], position)
                if skipped:
                    others += skipped
                    self.dropped["other_record_type"] = others
                if runs:
                    yield runs[0] if len(runs) == 1 else np.concatenate(runs)
                position, rest = position + used, buffer[used:filled].copy()
                filled = len(rest)
                if filled + len(block) > len(buffer):
                    buffer = np.empty(filled + len(block), np.uint8)
                buffer[:filled] = rest
            buffer[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
            filled += len(block)
        self._source.truncated |= filled > 0

    def _split_runs(self, data: NDArray[np.uint8], position: int) -> tuple[list[NDArray[Any]], int, int]:
        """Return the runs of whole records, the offset of their end, and how many records were of other types."""
        runs, skipped = [], 0
        offset = min(max(self._start - position, 0), len(data))
        while offset + 2 <= len(data):
            size, rtype = 4 * int(data[offset]), int(data[offset + 1])
            if size < 16 or rtype not in _KNOWN_TYPES or (rtype in self._rtypes and size != self._layout.itemsize):
                at = position + offset
                raise LeadlineError(f"{self.name}: the record at byte {at:,} is corrupt. Download it again.")
            if offset + size > len(data):
                break
            if rtype in self._rtypes:
                run = np.frombuffer(data, self._layout, (len(data) - offset) // size, offset)
                other = (run["length"] != size // 4) | (run["rtype"] != rtype)
                runs.append(run[: other.argmax()] if other.any() else run)
                size = runs[-1].nbytes
            else:
                skipped += 1
            offset += size
        return runs, offset, skipped

    def _book_indices(self, records: NDArray[Any], day: Ints) -> Ints:
        """Return each record's book. Instrument ids change meaning from day to day, so the day is part of the key."""
        keys = (day - day.min()) << 47 ^ records["publisher_id"].astype(np.int64) << 32 ^ records["instrument_id"]
        if (keys == keys[0]).all():
            keys = keys[:1]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        indices = []
        for first in firsts:
            instrument_id, publisher = str(records["instrument_id"][first]), str(records["publisher_id"][first])
            symbol = self._symbols.symbol(instrument_id, int(day[first]))
            indices.append(self.book_index(BookKey(symbol, instrument_id, publisher)))
        return np.array(indices)[inverse] if len(keys) > 1 else np.full(len(records), indices[0])


class _SymbolMap:
    """Tells which symbol an instrument id stood for on a given day."""

    def __init__(self, metadata: databento_dbn.Metadata) -> None:
        self._spans: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        epoch, by_id = datetime.date(1970, 1, 1), str(metadata.stype_in) == "instrument_id"
        for requested, intervals in metadata.mappings.items():
            for interval in intervals:
                first, stop = (interval["start_date"] - epoch).days, (interval["end_date"] - epoch).days
                instrument_id, symbol = (requested, interval["symbol"]) if by_id else (interval["symbol"], requested)
                self._spans[instrument_id].append((first, stop, symbol))
        is_single = str(metadata.stype_in) == "raw_symbol" and len(metadata.symbols) == 1 and not self._spans
        self._default = metadata.symbols[0] if is_single and metadata.symbols[0] != "ALL_SYMBOLS" else None

    def symbol(self, instrument_id: str, day: int) -> str:
        """Return the symbol of the mapping that covers `day`, or else of the nearest one."""
        spans = self._spans.get(instrument_id, [])
        by_distance = [(max(first - day, day + 1 - stop, 0), symbol) for first, stop, symbol in spans]
        return min(by_distance)[1] if spans else self._default or instrument_id


class Definition(NamedTuple):
    symbol: str
    instrument_id: str
    tick_nanos: int
    # From `unit_of_measure_qty`. Despite its name, `contract_multiplier` counts delivery periods.
    multiplier_nanos: int


class DefinitionReader(Reader):
    """Reads instrument definitions, which supply a tick size and a multiplier but no rows."""

    kind, schema = "definitions", "Databento definitions"

    def __init__(self, inputs: tuple[InputFile, ...], read: Callable[[], Iterator[Definition]]) -> None:
        super().__init__(inputs, str(inputs[0]) if inputs else "The table")
        self.read = read

    def scan(self) -> Iterator[Rows]:
        return iter(())

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        return iter(())


def _read_definitions(source: InputFile) -> Iterator[Definition]:
    decoder = databento_dbn.DBNDecoder()
    for block in source.blocks(1 << 20):
        with _decoder_errors(source):
            decoder.write(block)
            definitions = [
                Definition(msg.raw_symbol, str(msg.instrument_id), msg.min_price_increment, msg.unit_of_measure_qty)
                for msg in decoder.decode()
                if isinstance(msg, databento_dbn.InstrumentDefMsg)
            ]
        yield from definitions


def book_updates(chunks: Iterable[Rows], reader: Reader, gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """Apply Databento's rules to rows from DBN or from a table. One MBO book carries on from file to file.

    The rows have `action`, `side`, `price`, `size`, `flags` and `sequence` (-1 if unknown); `standalone` where each
    record is a whole update; and `levels`, or `order_id` for MBO.
    """
    orders = _core.OrderBook()
    for rows in whole_updates(_with_wipes(chunks), lambda rows: _mark_ends(rows, gap_ns), stats):
        ends = rows["ends"]
        if "levels" in rows:
            levels = rows["levels"] if ends.all() else rows["levels"].compress(ends, axis=0)
        else:
            levels = replay_orders(orders, rows, ends, reader.name)
            stats.dropped["unknown_order"] = orders.unknown_orders
            stats.drop("empty_order", (rows["action"] == ord("A")) & (rows["price"] == MISSING) & (rows["size"] > 0))

        is_empty = (rows["price"] == MISSING) | (rows["size"] == 0)
        traded = stats.drop_faulty(rows["action"] == _TRADE, {"empty_trade": is_empty})
        sides = _aggressor_sign(rows["side"][traded])
        trades = Trades(update_of_row(ends)[traded], rows["price"][traded], rows["size"][traded], sides)
        maybe_bad = any_in_update(rows["flags"] & F_MAYBE_BAD_BOOK != 0, ends)
        breaks = any_in_update(rows["cleared"] | rows["roll"], ends) | maybe_bad
        yield Updates(rows["ts"][ends], levels, breaks, trades, {"maybe_bad_book": maybe_bad}, reader.schema == "tbbo")


def is_live(flags: NDArray[np.uint8]) -> Mask:
    """Mark the records that are not part of a snapshot."""
    return np.asarray(flags & F_SNAPSHOT == 0)


def _aggressor_sign(side: NDArray[np.uint8]) -> NDArray[np.int8]:
    return np.asarray((side == ord("B")).astype(np.int8) - (side == ord("A")))


def _with_wipes(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Add `wipe` where the old book is discarded. A snapshot is the whole book, but may have no clear before it."""
    in_snapshot, last_ts = False, 0
    for rows in chunks:
        snapshot, ts = ~is_live(rows["flags"]), rows["ts"]
        continues = lag(snapshot, in_snapshot) & (ts - lag(ts, last_ts) <= _MAX_SNAPSHOT_GAP_NS)
        in_snapshot, last_ts = snapshot[-1], ts[-1]
        yield rows | {"wipe": rows["roll"] | (snapshot & ~continues)}


def replay_orders(orders: _core.OrderBook, rows: Rows, emit: Mask, where: str) -> Ints:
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


def _mark_ends(rows: Rows, gap_ns: int) -> Rows:
    """Mark where updates end, and which clears are breaks."""
    action, ts, last = rows["action"], rows["ts"], rows["flags"] & F_LAST != 0
    snapshot, wait_ns = ~is_live(rows["flags"]), lead(ts, -1) - ts
    snapshot_next = lead(snapshot, False)
    ends = last | ((wait_ns != 0) & ~(snapshot & snapshot_next))
    # A trade belongs with the change that it causes, which may come in a later packet.
    continues = (lead(rows["sequence"], -1) == rows["sequence"]) & (rows["sequence"] != -1)
    ends = np.where((action == _TRADE) | (action == _FILL), last & ~continues, ends)
    cleared = (action == _CLEAR) & ~snapshot_next
    # Nothing reaches across a break, or on into the next snapshot.
    ends |= lead(rows["roll"] | cleared, False) | (wait_ns > np.where(snapshot, _MAX_SNAPSHOT_GAP_NS, gap_ns))
    return {"ends": ends | rows["standalone"], "cleared": cleared}
