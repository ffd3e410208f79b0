"""A market on disk: a raw file per column, appended to while reading and memory-mapped afterwards."""

import json
import math
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.grid import Grid
from leadline.data.market import BookOutages, Instrument, Ints, Market, Mask, SourceFile, Trades
from leadline.data.stats import ReadStats
from leadline.features.sets import feature_chunks
from leadline.native import _core

FORMAT_VERSION = 1
INDEX = "market.json"
_TRADE_COLUMNS = "trade_event", "trade_price", "trade_size", "trade_side"
_CHUNK_EVENTS = 8192
_ALWAYS_CHECKED_BYTES = 1 << 30


@dataclass(frozen=True)
class Events:
    """One or more consecutive events, in the readers' units."""

    ts: Ints
    values: Ints
    starts: Mask  # of segments
    trades: Trades
    gap_ns: int
    outages: BookOutages = field(default_factory=BookOutages)

    def first(self, count: int) -> "Events":
        trades = self.trades.where(self.trades.event < count)
        outages = BookOutages(*(column[self.outages.event < count] for column in vars(self.outages).values()))
        return Events(self.ts[:count], self.values[:count], self.starts[:count], trades, self.gap_ns, outages)


class MarketWriter:
    """Files are written, never mapped, so a full disk is an error and not a crash."""

    def __init__(self, folder: Path, grid: Grid) -> None:
        self._folder, self._grid = folder, grid
        self._columns: dict[str, dict[str, Any]] = {}
        self.events = self._gap_ns = 0

    def add(self, events: Events) -> None:
        self._grid.observe(events.ts, events.values, events.trades.size)
        trades = events.trades
        self._append("ts", events.ts)
        self._append("values", events.values, final=False)
        self._append("segment_starts", self.events + np.flatnonzero(events.starts))
        self._append("trade_event", self.events + trades.event)
        self._append("trade_price", trades.price_nanos)
        self._append("trade_size", trades.size, final=False)
        self._append("trade_side", trades.side)
        self._append("outage_event", self.events + events.outages.event)
        self._append("outage_ts", events.outages.ts)
        self.events, self._gap_ns = self.events + len(events.ts), events.gap_ns

    def finish(self, instrument: Instrument, sources: tuple[SourceFile, ...], stats: ReadStats) -> None:
        """Only now are the tick and the lot known, so convert to them, then compute the features."""
        self._divide("values", self._grid.units(instrument), self._grid.narrowest_type(instrument))
        self._divide("trade_size", np.array([self._grid.lot_units(instrument)], np.uint64), "int64")
        index = {
            "format_version": FORMAT_VERSION,
            "instrument": asdict(instrument),
            "gap_ns": self._gap_ns,
            "feed_delay_ns": stats.feed_delay_ns,
            "bar_shift_ns": stats.bar_shift_ns,
            "sources": [asdict(source) for source in sources],
            **{name: dict(+counter) for name, counter in (("dropped", stats.dropped), ("counts", stats.counts))},
            **{
                name: list(dict.fromkeys(lines))
                for name, lines in (("notes", stats.notes), ("warnings", stats.warnings))
            },
            "columns": self._columns,
        }
        for chunk in feature_chunks(open_market(self._folder, index)):
            self._append("features", chunk)
        for name, column in self._columns.items():
            column["modified_ns"] = (self._folder / name).stat().st_mtime_ns
        text = json.dumps(index)
        (self._folder / INDEX).write_text(json.dumps({"crc32": zlib.crc32(text.encode()), "index": index}))

    def _append(self, name: str, rows: NDArray[Any], *, final: bool = True) -> None:
        rows = np.ascontiguousarray(rows)
        column = self._columns.setdefault(name, {"dtype": rows.dtype.name, "shape": [0, *rows.shape[1:]], "crc32": 0})
        with (self._folder / name).open("ab" if column["shape"][0] else "wb") as file:
            file.write(rows.data if len(rows) else b"")
        column["shape"][0] += len(rows)
        if final and len(rows):
            column["crc32"] = zlib.crc32(rows.data, column["crc32"])

    def _divide(self, name: str, units: NDArray[np.uint64], dtype: str) -> None:
        """In place: the result is no larger than what was read, so writing stays behind reading."""
        column, path = self._columns[name], self._folder / name
        with path.open("rb") as source, path.open("r+b") as target:
            while data := source.read(_CHUNK_EVENTS * 8 * len(units)):
                raw = np.frombuffer(data, np.int64).reshape(-1, len(units))
                _core.divide_columns(raw, units, whole := np.empty_like(raw))
                result = whole.astype(dtype, copy=False).data
                target.write(result)
                column["crc32"] = zlib.crc32(result, column["crc32"])
            target.truncate()
        column["dtype"] = dtype


def read_index(folder: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        stored = json.loads((folder / INDEX).read_bytes())
        index: dict[str, Any] = stored["index"]
        sound = zlib.crc32(json.dumps(index).encode()) == stored["crc32"] and index["format_version"] == FORMAT_VERSION
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return index if sound else None


def is_whole(folder: Path, index: dict[str, Any]) -> bool:
    """Check every column's checksum, except those of very large files that were not touched since."""
    try:
        for name, column in index["columns"].items():
            status = (folder / name).stat()
            if status.st_size != math.prod(column["shape"]) * np.dtype(column["dtype"]).itemsize:
                return False
            if status.st_size <= _ALWAYS_CHECKED_BYTES or status.st_mtime_ns != column["modified_ns"]:
                crc = 0
                with (folder / name).open("rb") as file:
                    while data := file.read(1 << 20):
                        crc = zlib.crc32(data, crc)
                if crc != column["crc32"]:
                    return False
    except OSError:
        return False
    return True


def open_market(folder: Path, index: dict[str, Any]) -> Market:
    """The market stays readable if its folder is then removed."""
    columns: dict[str, NDArray[Any]] = {}
    for name, column in index["columns"].items():
        shape, dtype = tuple(column["shape"]), column["dtype"]
        columns[name] = (
            np.asarray(np.memmap(folder / name, dtype, "r", shape=shape)) if shape[0] else np.zeros(shape, dtype)
        )
    market = Market(
        Instrument(**index["instrument"]),
        columns["ts"],
        columns["values"],
        Trades(*(columns[name] for name in _TRADE_COLUMNS)),
        columns["segment_starts"],
        index["dropped"],
        index["counts"],
        tuple(SourceFile(**source) for source in index["sources"]),
        index["gap_ns"],
        index["feed_delay_ns"],
        index["bar_shift_ns"],
        BookOutages(columns["outage_event"], columns["outage_ts"]),
    )
    object.__setattr__(market, "features", columns.get("features"))
    return market
