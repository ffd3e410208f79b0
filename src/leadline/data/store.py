"""A market on disk: a raw file per column, appended to while reading and memory-mapped afterwards."""

import json
import math
import os
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from leadline.data.events import Events, ReadStats
from leadline.data.grid import IS_PRICE, Sample, lot_of
from leadline.data.market import (
    DECIMALS,
    PRICES,
    VOLUME,
    BookOutages,
    Funding,
    Instrument,
    Ints,
    Market,
    MarketKind,
    SourceFile,
    Trades,
    from_nanos,
)
from leadline.data.order_counts import OrderCounts, as_features
from leadline.data.timing import Timeline, Timing
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

_FORMAT_VERSION = 1
_INDEX_FILE = "market.json"
_TRADE_COLUMNS = "trade_event", "trade_price", "trade_size", "trade_side", "trade_lead", "match_start", "match_stop"
_FUNDING_COLUMNS = "funding_ts", "funding_rate", "funding_mark"
_CHUNK_EVENTS = 8192
_SAMPLE_CELLS = 1 << 16  # from which the tick is found
_ALWAYS_CHECKED_BYTES = 1 << 30


@dataclass
class StoredMarket:
    """A folder of columns and their index. Files are written, never mapped, so a full disk is an error, not a crash."""

    folder: Path
    index: dict[str, Any] = field(default_factory=lambda: {"format_version": _FORMAT_VERSION, "columns": {}})

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Reads the index. Returns None if it is missing or damaged."""
        try:
            saved = json.loads((folder / _INDEX_FILE).read_bytes())
            index = saved["index"]
            valid = zlib.crc32(json.dumps(index).encode()) == saved["crc32"]
            return cls(folder, index) if valid and index["format_version"] == _FORMAT_VERSION else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def save_index(self) -> None:
        for name, column in self.index["columns"].items():
            column["modified_ns"] = (self.folder / name).stat().st_mtime_ns
        checksum = zlib.crc32(json.dumps(self.index).encode())
        (self.folder / _INDEX_FILE).write_text(json.dumps({"crc32": checksum, "index": self.index}))

    def append(self, name: str, rows: NDArray[Any], *, checksum: bool = True) -> None:
        if not len(rows) and name in self.index["columns"]:
            return
        rows = np.ascontiguousarray(rows)
        empty = {"dtype": rows.dtype.name, "shape": [0, *rows.shape[1:]], "crc32": 0}
        column = self.index["columns"].setdefault(name, empty)
        with (self.folder / name).open("ab" if column["shape"][0] else "wb") as file:
            file.write(rows.data if len(rows) else b"")
        column["shape"][0] += len(rows)
        if checksum and len(rows):
            column["crc32"] = zlib.crc32(rows.data, column["crc32"])

    def rewrite(self, name: str, rows: NDArray[Any]) -> None:
        del self.index["columns"][name]
        self.append(name, rows)

    def divide(self, name: str, units: NDArray[np.uint64], dtype: str) -> None:
        """Divides a column in place and takes its checksum. The result is no larger, so writes stay behind reads."""
        column, path = self.index["columns"][name], self.folder / name
        with path.open("rb") as source, path.open("r+b") as target:
            while data := source.read(_CHUNK_EVENTS * 8 * len(units)):
                raw = np.frombuffer(data, np.int64).reshape(-1, len(units))
                _core.divide_columns(raw, units, quotients := np.empty_like(raw))
                result = quotients.astype(dtype, copy=False).data
                target.write(result)
                column["crc32"] = zlib.crc32(result, column["crc32"])
            target.truncate()
        column["dtype"] = dtype

    def is_intact(self) -> bool:
        """Verifies every column's checksum, except those of very large files that were not touched since."""
        try:
            for name, column in self.index["columns"].items():
                status = (self.folder / name).stat()
                if status.st_size != math.prod(column["shape"]) * np.dtype(column["dtype"]).itemsize:
                    return False
                trusted = status.st_size > _ALWAYS_CHECKED_BYTES and status.st_mtime_ns == column["modified_ns"]
                if not trusted and _file_crc32(self.folder / name) != column["crc32"]:
                    return False
        except OSError:
            return False
        return True

    def column(self, name: str) -> NDArray[Any]:
        """Maps a column. It stays readable if the folder is then renamed or removed."""
        column = self.index["columns"][name]
        if not column["shape"][0]:
            return np.zeros(column["shape"], column["dtype"])
        # Unlike NumPy's, this mapping keeps no file open. A hundred markets would pass the usual limit of 1,024.
        with pa.memory_map(os.fsencode(self.folder / name)) as file:
            return np.frombuffer(file.read_buffer(), column["dtype"], math.prod(column["shape"])).reshape(
                column["shape"]
            )

    def market(self) -> Market:
        return Market(
            Instrument(**self.index["instrument"]),
            self.column("ts"),
            self.column("values"),
            Trades(*map(self.column, _TRADE_COLUMNS)),
            self.column("segment_starts"),
            outages=BookOutages(self.column("outage_event"), self.column("outage_ts")),
            matches=self.column("matches"),
            funding=Funding(*map(self.column, _FUNDING_COLUMNS)),
            sources=tuple(SourceFile(**source) for source in self.index["sources"]),
            planned_breaks=self.index["planned_breaks"],
            rolls=self.index["rolls"],
            sample_ns=self.index["sample_ns"],
            extra=as_features(self.column("order_counts")) if "order_counts" in self.index["columns"] else {},
            **{name: self.index[name] for name in ("dropped", "counts", "gap_ns", "feed_delay_ns", "bar_shift_ns")},
        )


class MarketWriter:
    """Stores events in the readers' units, and tracks the greatest common divisors of their prices and sizes."""

    def __init__(self, folder: Path, kind: MarketKind, size_decimals: int, *, has_sizes: bool) -> None:
        self._stored, self._kind, self._is_price = StoredMarket(folder), kind, IS_PRICE[kind]
        self._is_size = ~self._is_price & has_sizes
        self._size_nanos: int = 10 ** (DECIMALS - size_decimals)
        self._divisor, self._largest = np.zeros((2, len(self._is_price)), np.uint64)
        self._trade_size_divisor = self.events = 0

    def add(self, events: Events) -> None:
        stored, trades = self._stored, events.trades
        _core.measure_columns(events.values.reshape(len(events.ts), -1), self._divisor, self._largest)
        self._trade_size_divisor = math.gcd(self._trade_size_divisor, int(np.gcd.reduce(trades.size)))
        stored.append("ts", events.ts)
        stored.append("values", events.values, checksum=False)
        stored.append("segment_starts", self.events + np.flatnonzero(events.starts))
        stored.append("trade_event", self.events + trades.event)
        stored.append("trade_price", trades.price_nanos)
        stored.append("trade_size", trades.size, checksum=False)
        stored.append("trade_side", trades.side)
        stored.append("trade_lead", trades.lead_ns)
        stored.append("match_start", trades.match_start)
        stored.append("match_stop", trades.match_stop)
        stored.append("matches", events.matches)
        stored.append("outage_event", self.events + events.outages.event)
        stored.append("outage_ts", events.outages.ts)
        stored.index["gap_ns"] = events.gap_ns
        self.events += len(events.ts)

    def prices(self) -> Sample:
        """Samples the prices of the book or the bars. Those of trades may lie between ticks."""
        values = self._sample("values")
        prices = values[:, PRICES] if self._kind == "book" else values[:, :VOLUME]
        return Sample(prices, int(np.gcd.reduce(self._divisor[self._is_price])))

    def trade_prices(self) -> Ints:
        return self._sample("trade_price")

    def sizes(self) -> Ints:
        """Samples the sizes of levels, bars and trades, unless some are too large to count in units of 1e-9."""
        values = self._sample("values").reshape(-1, len(self._is_size))[:, self._is_size]
        sizes = np.append(values, self._sample("trade_size"))
        return sizes if self._size_nanos == 1 else sizes[:0]

    def timeline(self) -> Timeline:
        return Timeline(*map(self._stored.column, ("ts", "segment_starts", "trade_event")))

    @property
    def has_one_level(self) -> bool:
        return self._kind == "book" and not self._largest.reshape(4, -1)[:, 1:].any()

    def place_late_trades(self) -> None:
        """Moves the time of each trade that arrived after the quote that shows it. Its event stays the same."""
        names = "ts", "values", "trade_event", "trade_price", "trade_size", "trade_side"
        lead_ns = self._stored.column("trade_lead").copy()
        ts, values, event, price, size, side = map(self._stored.column, names)
        _core.place_trades(ts, values, event, price, size, side, lead_ns)
        self._stored.rewrite("trade_lead", lead_ns)

    def add_funding(self, funding: Funding) -> None:
        for name, column in zip(_FUNDING_COLUMNS, vars(funding).values(), strict=True):
            self._stored.append(name, column)

    def _sample(self, name: str) -> Ints:
        column = self._stored.column(name)
        return column[:: column.size // _SAMPLE_CELLS + 1].copy()

    def _lot_nanos(self, known_nanos: int) -> int:
        divisor = math.gcd(self._trade_size_divisor, *self._divisor[self._is_size].tolist()) * self._size_nanos
        if known_nanos and (divisor % known_nanos or known_nanos % self._size_nanos):
            raise LeadlineError(
                f"Not every size is a multiple of the lot size {from_nanos(known_nanos)}: their greatest common "
                f"divisor is {from_nanos(divisor)}. Correct --lot-size or leave it out."
            )
        return known_nanos or lot_of(divisor)

    def add_order_counts(self, counts: OrderCounts) -> None:
        self._stored.append("order_counts", counts.at(self._stored.column("ts")))

    def finish(self, instrument: Instrument, sources: tuple[SourceFile, ...], stats: ReadStats, timing: Timing) -> None:
        """Converts to ticks and lots, and writes the index. A lot of 0 is inferred."""
        instrument = replace(instrument, lot_nanos=self._lot_nanos(instrument.lot_nanos))
        lot = np.uint64(instrument.lot_nanos // self._size_nanos)
        units = np.where(self._is_size, lot, np.maximum(self._divisor, 1))  # a size that stands in becomes one lot
        units[self._is_price] = instrument.tick_nanos
        self._stored.divide("values", units, "int32" if (self._largest // units).max() < 2**30 else "int64")
        self._stored.divide("trade_size", np.array([lot]), "int64")
        if len(matches := self._stored.column("matches").copy()):
            matches[:, 0] = np.rint(matches[:, 0] / lot)  # these may carry a float's noise
            self._stored.rewrite("matches", matches)
        self._stored.index |= {
            "instrument": asdict(instrument),
            "feed_delay_ns": stats.feed_delay_ns,
            "bar_shift_ns": stats.bar_shift_ns,
            **timing._asdict(),
            "sources": [asdict(source) for source in sources],
            "dropped": dict(+stats.dropped),
            "counts": dict(+stats.counts),
            "notes": list(dict.fromkeys(stats.notes)),
            "warnings": list(dict.fromkeys(stats.warnings)),
        }
        self._stored.save_index()


def _file_crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while data := file.read(1 << 20):
            crc = zlib.crc32(data, crc)
    return crc
