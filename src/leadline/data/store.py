"""A market on disk: a raw file per column, appended to while reading and memory-mapped afterwards."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32  # ten times as fast as zlib's
from numpy.typing import NDArray

from leadline.data.market import (
    BookOutages,
    Float32Array,
    Funding,
    Instrument,
    Market,
    SourceFile,
    Trades,
)
from leadline.data.order_counts import as_features
from leadline.runtime.threads import chunks, thread_map

_FORMAT_VERSION = 1
_INDEX_FILE = "market.json"
_TRADE_COLUMNS = "trade_event", "trade_price", "trade_size", "trade_side", "trade_lead", "match_start", "match_stop"
FUNDING_COLUMNS = "funding_ts", "funding_rate", "funding_mark"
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
            valid = crc32(json.dumps(index).encode()) == saved["crc32"]
            return cls(folder, index) if valid and index["format_version"] == _FORMAT_VERSION else None
        except (OSError, ValueError, LookupError, TypeError):
            return None

    def save_index(self) -> None:
        for name, column in self.index["columns"].items():
            column["modified_ns"] = (self.folder / name).stat().st_mtime_ns
        checksum = crc32(json.dumps(self.index).encode())
        (self.folder / _INDEX_FILE).write_text(json.dumps({"crc32": checksum, "index": self.index}))

    def append(self, name: str, rows: NDArray[Any]) -> None:
        if not len(rows) and name in self.index["columns"]:
            return
        rows = np.ascontiguousarray(rows)
        column = self.index["columns"].setdefault(name, _new_column(rows.dtype, [0, *rows.shape[1:]], [(0, 0)]))
        with (self.folder / name).open("ab" if column["shape"][0] else "wb") as file:
            column["parts"] = [_write_part(file, [rows] if len(rows) else [], *column["parts"][0])]
        column["shape"][0] += len(rows)

    def write_parts(
        self, name: str, width: int, parts: Sequence[tuple[slice, Iterable[Float32Array]]], threads: int
    ) -> None:
        """Writes a column whose consecutive parts are computed side by side. Each has its rows, and their chunks."""
        dtype, path = np.dtype(np.float32), self.folder / name

        def write(part: tuple[slice, Iterable[Float32Array]]) -> tuple[int, int]:
            with path.open("r+b") as file:
                file.seek(part[0].start * width * dtype.itemsize)
                return _write_part(file, part[1])

        path.write_bytes(b"")
        self.index["columns"][name] = _new_column(dtype, [parts[-1][0].stop, width], thread_map(write, parts, threads))

    def rewrite(self, name: str, chunks: Iterable[NDArray[Any]]) -> None:
        """Replaces a column. Whoever has mapped it still sees the old one."""
        del self.index["columns"][name]
        (self.folder / name).unlink()
        for rows in chunks:
            self.append(name, rows)

    def is_intact(self) -> bool:
        """Verifies every column's checksum, except those of very large files that were not touched since."""
        try:
            for name, column in self.index["columns"].items():
                status = (self.folder / name).stat()
                if status.st_size != math.prod(column["shape"]) * np.dtype(column["dtype"]).itemsize:
                    return False
                trusted = status.st_size > _ALWAYS_CHECKED_BYTES and status.st_mtime_ns == column["modified_ns"]
                if not trusted and not _has_checksums(self.folder / name, column["parts"]):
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
            funding=Funding(*map(self.column, FUNDING_COLUMNS)),
            sources=tuple(SourceFile(**source) for source in self.index["sources"]),
            planned_breaks=self.index["planned_breaks"],
            rolls=self.index["rolls"],
            sample_ns=self.index["sample_ns"],
            extra=as_features(self.column("order_counts")) if "order_counts" in self.index["columns"] else {},
            **{name: self.index[name] for name in ("dropped", "counts", "gap_ns", "feed_delay_ns", "bar_shift_ns")},
        )


def _new_column(dtype: np.dtype[Any], shape: list[int], parts: list[tuple[int, int]]) -> dict[str, Any]:
    """`parts` has the bytes and the CRC-32 of each consecutive part of the file."""
    return {"dtype": dtype.name, "shape": shape, "parts": parts}


def _write_part(file: IO[bytes], chunks: Iterable[NDArray[Any]], size: int = 0, crc: int = 0) -> tuple[int, int]:
    for rows in chunks:
        size, crc = size + file.write(rows.data), crc32(rows.data, crc)
    return size, crc


def _has_checksums(path: Path, parts: Iterable[tuple[int, int]]) -> bool:
    with path.open("rb") as file:
        for size, expected in parts:
            crc = 0
            for span in chunks(size, 1 << 20):
                crc = crc32(file.read(span.stop - span.start), crc)
            if crc != expected:
                return False
    return True
