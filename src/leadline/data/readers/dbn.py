"""Databento's binary encoding, versions 1 to 3. Records are viewed in place as NumPy rows."""

import datetime
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.events import Tally
from leadline.data.market import DAY_NS, LEVELS, NANO, SIZES, Ints, Mask
from leadline.data.readers.compression import Decompressed
from leadline.data.readers.databento import ACTIONS, SIDES, DatabentoReader
from leadline.data.readers.reader import Book, Rows
from leadline.runtime.errors import LeadlineError, warn

MBP_1, MBP_10, MBO = 0x01, 0x0A, 0xA0
_RECORD_TYPES = {"mbp-1": MBP_1, "tbbo": MBP_1, "mbp-10": MBP_10, "mbo": MBO}
_KNOWN_TYPES = {int(rtype) for rtype in databento_dbn.RType.variants()}
_BLOCK_BYTES = 4 << 20
_MAX_METADATA_BYTES = 1 << 30

_HEADER = [("length", "u1"), ("rtype", "u1"), ("publisher_id", "<u2"), ("instrument_id", "<u4"), ("ts_event", "<i8")]
_ORDER = [("price", "<i8"), ("size", "<u4")]
_TIMES = [("ts_recv", "<i8"), ("ts_in_delta", "<i4"), ("sequence", "<u4")]
_LEVEL = np.dtype([("bid_px", "<i8"), ("ask_px", "<i8"), ("bid_sz", "<u4"), ("ask_sz", "<u4"), ("counts", "<u4", 2)])
_MBP = [*_HEADER, *_ORDER, *((name, "u1") for name in ("action", "side", "flags", "depth")), *_TIMES]
LAYOUTS: dict[int, np.dtype[Any]] = {
    MBP_1: np.dtype([*_MBP, ("levels", _LEVEL, (1,))]),
    MBP_10: np.dtype([*_MBP, ("levels", _LEVEL, (LEVELS,))]),
    MBO: np.dtype(
        [
            *_HEADER,
            ("order_id", "<i8"),
            *_ORDER,
            *((name, "u1") for name in ("flags", "channel", "action", "side")),
            *_TIMES,
        ]
    ),
}


def recognises(head: bytes) -> bool:
    return head.startswith(b"DBN") and head[3:4] < b" "


class DbnReader(DatabentoReader):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.paths, self._path = (path,), path
        metadata, self._records_from = _read_metadata(path)
        self.schema = str(metadata.schema) if metadata.schema is not None else "mixed"
        self.format = f"Databento DBN {self.schema}"
        if self.schema not in _RECORD_TYPES:
            raise LeadlineError(
                f"{path}: the schema is {self.schema}, and Leadline needs an order book: {', '.join(_RECORD_TYPES)}."
            )
        self._rtype = _RECORD_TYPES[self.schema]
        # A live capture may follow each record with the time that it was sent.
        self._layout = np.dtype(LAYOUTS[self._rtype].descr + [("ts_out", "<i8")] * metadata.ts_out)
        self._symbols = _Symbols(metadata)

    def identities(self) -> Iterator[Rows]:
        for records in self._chunks(None):
            yield {"ts": records["ts_recv"], "book": self._book_numbers(records), "flags": records["flags"]}

    def records(self, wanted: Mask, tally: Tally) -> Iterator[Rows]:
        for records in self._chunks(tally):
            book = self._book_numbers(records)
            if not (keep := wanted[book]).all():
                records, book = records[keep], book[keep]
            if len(records):
                yield {"book": book, **self._columns(records)}

    def _columns(self, records: NDArray[Any]) -> Rows:
        rows = {name: records[name].copy() for name in ("action", "side", "price", "flags")}
        rows |= {"ts": records["ts_recv"], "size": records["size"] * np.int64(NANO)}
        rows["sequence"] = records["sequence"].astype(np.int64)
        if self._rtype == MBO:
            rows["order_id"] = records["order_id"].copy()
        else:
            rows["levels"] = np.stack([records["levels"][name] for name in ("bid_px", "bid_sz", "ask_px", "ask_sz")], 1)
            rows["levels"][:, SIZES] *= NANO
        if self.schema == "tbbo":
            rows["alone"] = np.ones(len(records), dtype=bool)
        return rows

    def _book_numbers(self, records: NDArray[Any]) -> Ints:
        """Instrument ids change meaning from day to day, so a record's day is part of its identity."""
        day = records["ts_recv"] // DAY_NS
        first_day = int(day.min())
        keys = (day - first_day) << 48 | records["publisher_id"].astype(np.int64) << 32 | records["instrument_id"]
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        numbers = []
        for first in firsts:
            instrument_id, publisher = (int(records["instrument_id"][first]), int(records["publisher_id"][first]))
            numbers.append(
                self.number(Book(self._symbols.name(instrument_id, int(day[first])), instrument_id, publisher))
            )
        return np.array(numbers)[inverse]

    def _chunks(self, tally: Tally | None) -> Iterator[NDArray[Any]]:
        """Runs of this schema's records. With a tally, count what else there is and warn of a cut."""
        source = Decompressed(self._path)
        rest, position = b"", 0  # `position` is that of `rest` in the decompressed file
        for block in source.blocks(_BLOCK_BYTES):
            data = rest + block
            offset = min(max(self._records_from - position, 0), len(data))
            runs = []
            while offset + 2 <= len(data):
                size, rtype = 4 * data[offset], data[offset + 1]
                if size < 16 or rtype not in _KNOWN_TYPES or (rtype == self._rtype and size != self._layout.itemsize):
                    raise self._corrupt(position + offset)
                if offset + size > len(data):
                    break
                if rtype == self._rtype:
                    runs.append(self._run(data, offset, position))
                    size = runs[-1].nbytes
                elif tally is not None:
                    tally.dropped["other_record_type"] += 1
                offset += size
            rest, position = data[offset:], position + offset
            if runs:
                yield runs[0] if len(runs) == 1 else np.concatenate(runs)
        if tally is not None and (rest or source.cut_off):
            warn(f"{self._path}: the file is cut off at its end. Its whole records were read.")

    def _run(self, data: bytes, offset: int, position: int) -> NDArray[Any]:
        size = self._layout.itemsize
        records = np.frombuffer(data, self._layout, (len(data) - offset) // size, offset)
        if (other := (records["length"] != size // 4) | (records["rtype"] != self._rtype)).any():
            records = records[: other.argmax()]
        sound = np.isin(records["action"], list(ACTIONS)) & np.isin(records["side"], list(SIDES))
        if not (sound := sound & (records["ts_recv"] >= 0)).all():
            raise self._corrupt(position + offset + size * int(sound.argmin()))
        return records

    def _corrupt(self, position: int) -> LeadlineError:
        return LeadlineError(f"{self._path}: the record at byte {position:,} is corrupt. Download the file again.")


def _read_metadata(path: Path) -> tuple[databento_dbn.Metadata, int]:
    """The metadata, and the position of the first record."""
    data, end = bytearray(), 8
    for piece in Decompressed(path):
        data += piece
        end = 8 + int.from_bytes(data[4:8], "little")
        if len(data) >= end or end > _MAX_METADATA_BYTES:
            break
    if len(data) < end:
        raise LeadlineError(f"{path}: the DBN header is corrupt or cut off. Download the file again.")
    try:
        return databento_dbn.Metadata.decode(bytes(data[:end])), end
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the decoder is no Exception
        raise LeadlineError(f"{path}: cannot read the DBN header ({error}). Download the file again.") from error


class _Symbols:
    """Which symbol an instrument id stood for on a given day."""

    def __init__(self, metadata: databento_dbn.Metadata) -> None:
        self._spans: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
        epoch = datetime.date(1970, 1, 1)
        for asked, intervals in metadata.mappings.items():
            for interval in intervals:
                first, stop = (interval["start_date"] - epoch).days, (interval["end_date"] - epoch).days
                by_id = str(metadata.stype_in) == "instrument_id"
                instrument_id, symbol = (asked, interval["symbol"]) if by_id else (interval["symbol"], asked)
                self._spans[instrument_id].append((first, stop, symbol))
        lone = str(metadata.stype_in) == "raw_symbol" and len(metadata.symbols) == 1
        self._only = metadata.symbols[0] if lone and not self._spans and metadata.symbols[0] != "ALL_SYMBOLS" else None

    def name(self, instrument_id: int, day: int) -> str:
        spans = self._spans.get(str(instrument_id), [])
        names = {name for first, stop, name in spans if first <= day < stop} or {name for _, _, name in spans}
        return min(names) if names else self._only or str(instrument_id)
