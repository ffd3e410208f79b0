"""The reader of Databento's binary encoding: books, bars, trades and definitions."""

import datetime
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.io.inputs import InputFile
from leadline.data.market import DAY_NS, LATEST_NS, LEVELS, MISSING, BookKey, Ints
from leadline.data.vendors import dbn_records
from leadline.data.vendors.bars import INTERVAL_NS
from leadline.data.vendors.databento import ACTIONS, F_SNAPSHOT, SIDES, aggressor
from leadline.data.vendors.definitions import Definition, Definitions
from leadline.data.vendors.reader import Keep, Reader, SizeOverflowError
from leadline.data.vendors.rows import Rows, take
from leadline.native import _core
from leadline.runtime.errors import LeadlineError

_IS_ACTION, _IS_SIDE = (np.isin(np.arange(256), list(codes)) for codes in (ACTIONS, SIDES))


def recognises(head: bytes) -> bool:
    return head.startswith(b"DBN") and head[3:4] < b" "


def open_dbn(source: InputFile) -> Reader:
    metadata, start = dbn_records.read_metadata(source)
    schema = dbn_records.first_schema(source, start) if metadata.schema is None else str(metadata.schema)
    if schema == "definition":
        return Definitions((source,), partial(_definitions, source))
    if schema not in dbn_records.SCHEMAS:
        raise LeadlineError(f"{source}: the schema is {schema}, which holds no book and no bars.")
    return DbnReader(source, metadata, start, schema)


class DbnReader(Reader):
    def __init__(self, source: InputFile, metadata: databento_dbn.Metadata, start: int, schema: str) -> None:
        super().__init__((source,), str(source))
        self._source, self._start, self._written_schema = source, start, schema
        self.feed = "bars" if schema.startswith("ohlcv") else "trades" if schema == "trades" else "records"
        self.schema = {"tcbbo": "tbbo", "cmbp-1": "mbp-1"}.get(schema, "bars" if self.feed == "bars" else schema)
        # A sampled quote repeats the latest trade, which says nothing of the others.
        self.has_trades = self.feed != "bars" and "bbo-" not in schema
        layout, self._rtypes = dbn_records.SCHEMAS[schema]
        # A live capture may follow each record with the time that it was sent.
        self._layout = np.dtype(layout.descr + [("ts_out", "<i8")] * metadata.ts_out)
        self._symbols = dbn_records.guarded(source, lambda: _Symbols(metadata))

    @property
    def format(self) -> str:
        return f"Databento DBN {self._written_schema}"

    def identities(self) -> Iterator[Rows]:
        for records, rows in self._chunks():
            if self.feed == "bars":
                rows["volume"] = records["volume"].copy()
            elif self.has_trades:
                rows["volume"] = records["size"] * (records["action"] == ord("T"))
            yield rows

    def rows(self, keep: Keep, size_decimals: int) -> Iterator[Rows]:
        for records, rows in self._chunks():
            if not (own := keep(rows)).all():
                records, rows = records[own], take(rows, own)
            if len(records):
                yield rows | (self._bars if self.feed == "bars" else self._records)(records, 10**size_decimals)

    def _records(self, records: NDArray[Any], size_unit: int) -> Rows:
        count = len(records)
        rows: Rows = {name: records[name].copy() for name in ("action", "side", "price", "flags")}
        rows["size"] = records["size"] * np.int64(size_unit)
        if not self.has_trades:
            rows["action"][:] = rows["side"][:] = ord("N")
        if not (_IS_ACTION[rows["action"]] & _IS_SIDE[rows["side"]]).all():
            raise LeadlineError(f"{self.name}: a record is corrupt: its action or side is unknown. Download it again.")
        if self.feed == "trades":
            return {"side": aggressor(rows["side"]), "price": rows["price"], "size": rows["size"]}
        live = records["flags"] & F_SNAPSHOT == 0
        if self.has_trades:  # a sampled quote carries its last trade's time
            self.count_delays((records["ts_recv"] - records["ts_event"])[live])
        numbered = not self._written_schema.startswith(("c", "tc"))
        rows["sequence"] = records["sequence"].astype(np.int64) if numbered else np.full(count, -1)
        rows["alone"] = np.full(count, "bbo" in self.schema)
        if self.schema == "mbo":
            rows["order_id"] = records["order_id"].copy()
        else:
            rows["levels"] = np.empty((count, 4, LEVELS), np.int64)
            packed, depth = records.view(np.uint8).reshape(count, -1), records["levels"].shape[1]
            _core.unpack_levels(packed, dbn_records.LEVELS_OFFSET, depth, size_unit, rows["levels"])
        return rows

    def _bars(self, records: NDArray[Any], size_unit: int) -> Rows:
        if records["volume"].max() >= MISSING // size_unit:
            raise SizeOverflowError(f"{self.name}: a volume is too large. The file may be corrupt.")
        return {
            "bars": np.column_stack([records["prices"], records["volume"].astype(np.int64) * size_unit]),
            "interval": np.full(len(records), INTERVAL_NS[self._rtypes[0]]),
            "stamps_close": np.zeros(len(records), dtype=bool),
        }

    def _chunks(self) -> Iterator[tuple[NDArray[Any], Rows]]:
        others = 0

        def count_other() -> None:
            nonlocal others
            self.dropped["other_record_type"] = others = others + 1

        for records in dbn_records.chunks(self._source, self._start, self._layout, self._rtypes, count_other):
            ts = records["ts_event" if self.feed == "bars" else "ts_recv"].copy()
            if ts.min() < 0 or ts.max() > LATEST_NS:
                raise LeadlineError(f"{self.name}: a record is corrupt: it has no valid time. Download it again.")
            yield records, {"ts": ts, "book": self._book_numbers(records, ts // DAY_NS)}

    def _book_numbers(self, records: NDArray[Any], day: Ints) -> Ints:
        """Instrument ids change meaning from day to day, so a record's day is part of its identity."""
        keys = (day - day.min()) << 47 ^ records["publisher_id"].astype(np.int64) << 32 ^ records["instrument_id"]
        if (keys == keys[0]).all():
            keys = keys[:1]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        numbers = []
        for first in firsts:
            instrument_id, publisher = str(records["instrument_id"][first]), str(records["publisher_id"][first])
            numbers.append(
                self.number(BookKey(self._symbols.name(instrument_id, int(day[first])), instrument_id, publisher))
            )
        return np.array(numbers)[inverse] if len(keys) > 1 else np.full(len(records), numbers[0])


class _Symbols:
    """Which symbol an instrument id stood for on a given day."""

    def __init__(self, metadata: databento_dbn.Metadata) -> None:
        self._spans: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        epoch, by_id = datetime.date(1970, 1, 1), str(metadata.stype_in) == "instrument_id"
        for asked, intervals in metadata.mappings.items():
            for interval in intervals:
                first, stop = (interval["start_date"] - epoch).days, (interval["end_date"] - epoch).days
                instrument_id, symbol = (asked, interval["symbol"]) if by_id else (interval["symbol"], asked)
                self._spans[instrument_id].append((first, stop, symbol))
        lone = str(metadata.stype_in) == "raw_symbol" and len(metadata.symbols) == 1
        self._only = metadata.symbols[0] if lone and not self._spans and metadata.symbols[0] != "ALL_SYMBOLS" else None

    def name(self, instrument_id: str, day: int) -> str:
        """Where no mapping covers the day, the nearest one does."""
        spans = [
            (max(first - day, day + 1 - stop, 0), name) for first, stop, name in self._spans.get(instrument_id, [])
        ]
        return min(spans)[1] if spans else self._only or instrument_id


def _definitions(source: InputFile) -> Iterator[Definition]:
    decoder = databento_dbn.DBNDecoder()

    def decode(block: bytes) -> list[Definition]:
        decoder.write(block)
        return [
            Definition(
                record.raw_symbol, str(record.instrument_id), record.min_price_increment, record.unit_of_measure_qty
            )
            for record in decoder.decode()
            if isinstance(record, databento_dbn.InstrumentDefMsg)
        ]

    for block in source.blocks(1 << 20):
        yield from dbn_records.guarded(source, partial(decode, block))
