"""Databento: the layout of DBN versions 1 to 3, its reader, and the rules that turn its records into book updates."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update, update_of_row, with_matches
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import SizeOverflowError
from leadline.data.market import BOOK_GAP_NS, DAY_NS, LATEST_NS, LEVELS, MISSING, NANO, Ints, Mask, Trades, no_matches
from leadline.data.vendors.databento_records import Run, decoder_errors, read_metadata, record_runs
from leadline.data.vendors.databento_symbols import SymbolMap, book_of, find_symbology, header_symbols
from leadline.data.vendors.reader import Reader, RowFilter, Rows, UnusedFile, lag, lead, take, whole_updates
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

MBP_10, _STATUS, _DEFINITION, _SYMBOL_MAPPING = 0x0A, 0x12, 0x13, 0x16
BAR_INTERVAL_NS = {0x20: NANO, 0x21: 60 * NANO, 0x22: 3600 * NANO, 0x23: DAY_NS, 0x24: DAY_NS}  # by record type
CONSOLIDATED = "cmbp-1", "tcbbo", "cbbo-1s", "cbbo-1m"
_SAMPLE_BYTES = 4 << 20
_BLOCK_RECORDS = 1 << 15  # with a third as many, threads wait for one another four times as often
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
_STATUS_FIELDS = [
    *_HEADER,
    ("ts_recv", "<i8"),
    ("action", "<u2"),
    ("cause", "V4"),
    ("is_trading", "u1"),
    ("rest", "V9"),
]
_SAMPLED = {"cbbo-1s": 192, "bbo-1s": 195, "cbbo-1m": 193, "bbo-1m": 196}

# Each schema's layout and record types, its own first. Sampled quotes have MBP-1's layout, with some fields unused.
SCHEMAS: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
    "mbo": (_MBO, (0xA0,)),
    "mbp-10": (np.dtype([*_TRADE_FIELDS, ("levels", _LEVEL, (LEVELS,))]), (MBP_10,)),
    "mbp-1": (_MBP_1, (0x01,)),
    "cmbp-1": (_MBP_1, (0xB1,)),
    "tbbo": (_MBP_1, (0x01, 0xC5)),
    "tcbbo": (_MBP_1, (0xC2,)),
    **{name: (_MBP_1, (rtype, *_SAMPLED.values())) for name, rtype in _SAMPLED.items()},
    **{f"ohlcv-{name}": (_BAR, (0x20 + index, 0x11)) for index, name in enumerate(("1s", "1m", "1h", "1d", "eod"))},
    "trades": (np.dtype(_TRADE_FIELDS), (0x00,)),
    "status": (np.dtype(_STATUS_FIELDS), (_STATUS,)),
}
# The schema of each record type, richest first. TBBO may also have MBP-1's type.
SCHEMA_OF_RTYPE = {rtypes[0]: name for name, (_, rtypes) in SCHEMAS.items() if name != "tbbo"} | {0xC5: "tbbo"}


def open_dbn(source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    if not (head.startswith(b"DBN") and head[3:4] < b" "):  # the fourth byte is the version
        return None
    metadata, start = read_metadata(source, head)
    schema = _infer_schema(source, start) if metadata.schema is None else str(metadata.schema)
    if schema == "definition":
        return DefinitionReader((source,), partial(_read_definitions, source))
    if schema not in SCHEMAS:
        return UnusedFile((source,), f"Databento {schema}")
    return DbnReader(source, metadata, start, schema, config.data.order_counts)


def _infer_schema(source: InputFile, start: int) -> str:
    """Returns the richest schema of a live capture, whose header names none, going by where its prices begin."""
    seen, has_quotes, priced_blocks = set[int](), False, 0
    for runs in record_runs(source, start, {}, _SAMPLE_BYTES):
        seen.update(int(run[0, 1]) for run in runs)
        has_quotes = has_quotes or any((run[:, 28:29] != _TRADE).any() for run in runs if run[0, 1] == 0x01)
        priced_blocks += any(SCHEMA_OF_RTYPE.get(rtype) not in (None, "trades", "status") for rtype in seen)
        if priced_blocks == 2:
            break
    others = "definition" if _DEFINITION in seen else "records of other kinds"
    schema = next((name for rtype, name in SCHEMA_OF_RTYPE.items() if rtype in seen), others)
    return "tbbo" if schema == "mbp-1" and not has_quotes else schema


class DbnReader(Reader):
    def __init__(
        self, source: InputFile, metadata: databento_dbn.Metadata, start: int, schema: str, counts_orders: bool
    ) -> None:
        super().__init__((source,), str(source))
        self._counts_orders = counts_orders and schema not in CONSOLIDATED  # which has the venues in their place
        self._source, self._start, self._dbn_schema = source, start, schema
        if schema.startswith("ohlcv"):
            self.kind = "bars"
        elif schema in ("trades", "status"):
            self.kind = "trades" if schema == "trades" else "status"
        self.schema = "bars" if self.kind == "bars" else schema
        self.is_incremental = schema == "mbo"
        self.forgets_at_gaps = self.kind == "book" and not self.is_incremental
        # A sampled quote repeats the latest trade, which says nothing of the others.
        self.has_trades = self.kind in ("book", "trades") and schema not in _SAMPLED
        self.statuses: list[Rows] = []  # those among a live capture's other records, once it is scanned
        layout, rtypes = SCHEMAS[schema]
        self._rtypes = rtypes if metadata.schema else rtypes[:1] + (0xC5,) * (schema == "tbbo")
        # A live capture may follow each record with the time that it was sent.
        self._layout, self._status_layout = (
            np.dtype([*own.descr, ("ts_out", "<i8")]) if metadata.ts_out else own
            for own in (layout, SCHEMAS["status"][0])
        )
        with decoder_errors(source):
            self._symbols, is_mapped = header_symbols(metadata), bool(metadata.mappings)
        is_single = str(metadata.stype_in) == "raw_symbol" and len(metadata.symbols) == 1 and not is_mapped
        self._requested = metadata.symbols[0] if is_single and metadata.symbols[0] != "ALL_SYMBOLS" else ""
        self._symbology = None if is_mapped and str(metadata.stype_in) != "instrument_id" else find_symbology(source)
        self.side_files = (self._symbology.source,) if self._symbology else ()

    @property
    def format(self) -> str:
        return f"Databento DBN {self._dbn_schema}"

    def scan(self) -> Iterator[Rows]:
        self.statuses = []
        for _, fields, rows in self._chunks(self.statuses):
            if self.kind == "bars":
                rows["volume"] = fields["volume"].copy()
            elif self.has_trades:
                rows["volume"] = fields["size"] * (fields["action"] == ord("T"))
            yield rows

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        for records, fields, rows in self._chunks([]):
            kept = keep(rows)
            if not kept.all():
                records, fields, rows = records.compress(kept), fields.compress(kept), take(rows, kept)
            if len(records) and self.kind == "status":
                yield rows | _decode_statuses(records)
            elif len(records) and self.kind == "bars":
                yield rows | self._decode_bars(records, 10**size_decimals)
            elif len(records):
                yield rows | self._decode_records(records, fields, 10**size_decimals)

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        return book_updates(chunks, self, gap_ns, stats, counts_orders=self._counts_orders)

    def _decode_records(self, records: NDArray[Any], fields: NDArray[Any], size_unit: int) -> Rows:
        count = len(records)
        rows: Rows = {name: fields[name].copy() for name in ("action", "side", "price", "flags")}
        rows["size"] = fields["size"] * np.int64(size_unit)
        if not self.has_trades:
            rows["action"][:] = rows["side"][:] = ord("N")
        if not (_IS_ACTION[rows["action"]] & _IS_SIDE[rows["side"]]).all():
            raise LeadlineError(f"{self.name}: a record is corrupt: its action or side is unknown. Download it again.")
        if self.kind == "trades":
            return {"side": _aggressor_sign(rows["side"]), "price": rows["price"], "size": rows["size"]}
        if self.has_trades:  # a sampled quote carries its last trade's time
            self.count_delays((fields["ts_recv"] - fields["ts_event"])[is_live(rows["flags"])])
        has_sequence = self.schema not in CONSOLIDATED
        rows["sequence"] = fields["sequence"].astype(np.int64) if has_sequence else np.full(count, -1)
        rows["standalone"] = np.full(count, "bbo" in self.schema)
        if self.schema == "mbo":
            rows["order_id"] = records["order_id"].copy()
        else:
            rows["levels"] = np.empty((count, 4, LEVELS), np.int64)
            packed, depth = records.view(np.uint8).reshape(count, -1), records["levels"].shape[1]
            _core.unpack_levels(packed, _LEVELS_OFFSET, depth, size_unit, rows["levels"])
            if self._counts_orders:
                rows["order_counts"] = np.zeros((count, LEVELS, 2), np.int64)
                rows["order_counts"][:, :depth] = records["levels"]["counts"]
        return rows

    def _decode_bars(self, records: NDArray[Any], size_unit: int) -> Rows:
        if records["volume"].max() >= MISSING // size_unit:
            raise SizeOverflowError(f"{self.name}: a volume is too large. The file may be corrupt.")
        return {
            "bars": np.column_stack([records["prices"], records["volume"].astype(np.int64) * size_unit]),
            "interval": np.full(len(records), BAR_INTERVAL_NS[self._rtypes[0]]),
            "stamps_close": np.zeros(len(records), dtype=bool),
        }

    def _chunks(self, statuses: list[Rows]) -> Iterator[tuple[NDArray[Any], NDArray[Any], Rows]]:
        """Yields the schema's records, the same without their levels, and their times and books. Fills `statuses` too.

        The records are valid until the next chunk.
        """
        live_symbols, others = SymbolMap(), 0
        sizes = {_STATUS: self._status_layout.itemsize} | dict.fromkeys(self._rtypes, self._layout.itemsize)
        for block in record_runs(self._source, self._start, sizes, _BLOCK_RECORDS * self._layout.itemsize):
            for is_mapping, group in groupby(block, lambda run: run[0, 1] == _SYMBOL_MAPPING):
                if is_mapping:  # it holds for the records after it
                    for record in (record for run in group for record in run):
                        live_symbols.add_message(record.tobytes())
                    continue
                own: list[Run] = []
                status: list[Run] = []
                for run in group:
                    if (rtype := int(run[0, 1])) in sizes:
                        (own if rtype in self._rtypes else status).append(run)
                    else:
                        self.dropped["other_record_type"] = others = others + len(run)
                if status:
                    records = _as_records(status, self._status_layout)
                    statuses.append(self._times_and_books(records, live_symbols) | _decode_statuses(records))
                if own:
                    records = _as_records(own, self._layout)
                    fields = _without_levels(records)
                    yield records, fields, self._times_and_books(fields, live_symbols)

    def _times_and_books(self, records: NDArray[Any], live_symbols: SymbolMap) -> Rows:
        ts = records["ts_recv" if "ts_recv" in (records.dtype.names or ()) else "ts_event"].copy()
        if ts.min() < 0 or ts.max() > LATEST_NS:
            raise LeadlineError(f"{self.name}: a record is corrupt: it has no valid time. Download it again.")
        day = ts // DAY_NS  # instrument ids change meaning from day to day
        keys = (day - day.min()) << 47 ^ records["publisher_id"].astype(np.int64) << 32 ^ records["instrument_id"]
        firsts, inverse = np.zeros(1, np.int64), np.zeros(len(keys), np.int64)
        if (keys != keys[0]).any():
            _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        # Each venue has a status of its own, also in a consolidated feed.
        is_consolidated, indices = self.schema in CONSOLIDATED and records["rtype"][0] != _STATUS, []
        ids, publishers = (map(str, records[name][firsts].tolist()) for name in ("instrument_id", "publisher_id"))
        for instrument_id, publisher, its_day in zip(ids, publishers, day[firsts].tolist(), strict=True):
            symbol = self._symbol(instrument_id, its_day, live_symbols)
            book = book_of(self, symbol, instrument_id, publisher, is_consolidated=is_consolidated)
            indices.append(self.book_index(book))
        return {"ts": ts, "book": np.array(indices)[inverse]}

    def _symbol(self, instrument_id: str, day: int, live_symbols: SymbolMap) -> str:
        """Returns "" if nothing names the id. The file's own mappings hold for all its records, whatever their day."""
        for symbols in live_symbols, self._symbols:
            if symbol := symbols.symbol(instrument_id, day, or_nearest=True):
                return symbol
        return self._requested or (self._symbology.symbols.symbol(instrument_id, day) if self._symbology else "")


def _as_records(runs: list[Run], layout: np.dtype[Any]) -> NDArray[Any]:
    return (runs[0] if len(runs) == 1 else np.concatenate(runs)).reshape(-1).view(layout)


def _without_levels(records: NDArray[Any]) -> NDArray[Any]:
    """Returns a compact copy of the fields before any levels. Reading one from the records would pull in all."""
    if "levels" not in (records.dtype.names or ()):
        return records
    return records.view(np.uint8).reshape(len(records), -1)[:, :_LEVELS_OFFSET].copy().view(SCHEMAS["trades"][0])[:, 0]


def _decode_statuses(records: NDArray[Any]) -> Rows:
    return {name: records[name].copy() for name in ("action", "is_trading")}


class Definition(NamedTuple):
    symbol: str
    instrument_id: str
    tick_nanos: int
    # From `unit_of_measure_qty`. Despite its name, `contract_multiplier` counts delivery periods.
    quantity_nanos: int
    unit: str  # of that quantity
    currency: str  # of the price
    settlement_currency: str
    match_algorithm: str

    @property
    def is_inverse(self) -> bool:
        """Whether its size is a sum of the price's own currency, while it settles in another."""
        return self.unit == self.currency != "" and self.settlement_currency not in ("", self.currency)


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
        with decoder_errors(source):
            decoder.write(block)
            definitions = [
                Definition(
                    msg.raw_symbol,
                    str(msg.instrument_id),
                    msg.min_price_increment,
                    msg.unit_of_measure_qty,
                    msg.unit_of_measure,
                    msg.currency,
                    msg.settl_currency,
                    str(msg.match_algorithm),
                )
                for msg in decoder.decode()
                if isinstance(msg, databento_dbn.InstrumentDefMsg)
            ]
        yield from definitions


def book_updates(
    chunks: Iterable[Rows], reader: Reader, gap_ns: int, stats: ReadStats, *, counts_orders: bool
) -> Iterator[Updates]:
    """Apply Databento's rules to rows from DBN or from a table. One MBO book carries on from file to file.

    The rows have `action`, `side`, `price`, `size`, `flags` and `sequence` (-1 if unknown); `standalone` where each
    record is a whole update; and `levels` with any `order_counts`, or `order_id` for MBO.
    """
    orders = _core.OrderBook()
    for rows in whole_updates(_with_wipes(chunks), lambda rows: _mark_ends(rows, gap_ns), stats):
        ends, matches, match_counts = rows["ends"], no_matches(), None
        if "levels" in rows:
            levels = rows["levels"] if ends.all() else rows["levels"].compress(ends, axis=0)
            order_counts = rows["order_counts"][ends] if counts_orders else None
        else:
            order_counts = np.empty((np.count_nonzero(ends), LEVELS, 2), np.int64) if counts_orders else None
            levels, matches, match_counts = replay_orders(orders, rows, ends, reader.name, order_counts)
            stats.dropped["unknown_order"] = orders.unknown_orders
            stats.drop("empty_order", (rows["action"] == ord("A")) & (rows["price"] == MISSING) & (rows["size"] > 0))

        is_empty = (rows["price"] == MISSING) | (rows["size"] == 0)
        traded = stats.drop_faulty(rows["action"] == _TRADE, {"empty_trade": is_empty})
        last_rows, trade_rows = np.flatnonzero(ends), np.flatnonzero(traded)  # indices select faster than masks
        ts, update = rows["ts"][last_rows], update_of_row(ends)[trade_rows]
        price, size, side, trade_ts = (rows[name][trade_rows] for name in ("price", "size", "side", "ts"))
        trades = Trades(update, price, size, _aggressor_sign(side), ts[update] - trade_ts)
        trades = trades if match_counts is None else with_matches(trades, match_counts, traded)
        maybe_bad = any_in_update(rows["flags"] & F_MAYBE_BAD_BOOK != 0, ends)
        breaks = any_in_update(rows["cleared"] | rows["roll"], ends) | maybe_bad
        book_precedes_trade = reader.schema in ("tbbo", "tcbbo")
        unusable = {"maybe_bad_book": maybe_bad}
        yield Updates(ts, levels, breaks, trades, unusable, book_precedes_trade, matches, None, order_counts)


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


def replay_orders(
    orders: _core.OrderBook, rows: Rows, emit: Mask, where: str, order_counts: Ints | None = None
) -> tuple[Ints, Ints, Ints]:
    """Applies MBO records. Returns the levels after each that `emit` marks, the matches, and each one's count.

    `order_counts` is filled with the number of orders at each of those levels.
    """
    levels, counts = np.empty((np.count_nonzero(emit), 4, LEVELS), np.int64), np.empty(len(emit), np.int64)
    columns = {name: rows[name] for name in ("ts", "action", "side", "price", "size", "order_id", "flags", "wipe")}
    try:
        matches = orders.replay(**columns, emit=emit, out=levels, match_counts=counts, order_counts=order_counts)
    except OverflowError as error:
        raise SizeOverflowError(f"{where}: {error}.") from error
    except ValueError as error:
        raise LeadlineError(f"{where}: {error}.") from error
    return levels, matches, counts


def _mark_ends(rows: Rows, gap_ns: int) -> Rows:
    """Mark where updates end, and which clears are breaks."""
    action, ts, last = rows["action"], rows["ts"], rows["flags"] & F_LAST != 0
    snapshot, wait_ns = ~is_live(rows["flags"]), lead(ts, -1) - ts
    snapshot_next = lead(snapshot, False) & (wait_ns <= BOOK_GAP_NS)
    ends = last | ((wait_ns != 0) & ~(snapshot & snapshot_next))
    # A trade belongs with the change that it causes, which may come in a later packet.
    # Some datasets, such as EQUS.MINI, number every record 0.
    sequence = rows["sequence"]
    continues = (lead(sequence, -1) == sequence) & (sequence != -1) & ((sequence != 0) | (wait_ns == 0))
    ends = np.where((action == _TRADE) | (action == _FILL), last & ~continues, ends)
    cleared = (action == _CLEAR) & ~snapshot_next
    # Nothing reaches across a break, or on into the next snapshot.
    ends |= lead(rows["roll"] | cleared, False) | (wait_ns > np.where(snapshot, _MAX_SNAPSHOT_GAP_NS, gap_ns))
    return {"ends": ends | rows["standalone"], "cleared": cleared}
