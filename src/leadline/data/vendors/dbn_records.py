"""The binary layout of Databento's DBN, versions 1 to 3: its metadata, and its records viewed as NumPy rows."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.io.files import InputFile
from leadline.data.market import DAY_NS, LEVELS, NANO
from leadline.runtime.errors import LeadlineError

T = TypeVar("T")

MBP_10 = 0x0A
BAR_INTERVAL_NS = {0x20: NANO, 0x21: 60 * NANO, 0x22: 3600 * NANO, 0x23: DAY_NS, 0x24: DAY_NS}  # by record type
_KNOWN_TYPES = {int(rtype) for rtype in databento_dbn.RType.variants()}
_READ_BYTES, _BLOCK_BYTES = 128 << 10, 4 << 20
_MAX_METADATA_BYTES = 1 << 30


def _byte_fields(*names: str) -> list[tuple[str, str]]:
    return [(name, "u1") for name in names]


_HEADER = [*_byte_fields("length", "rtype"), ("publisher_id", "<u2"), ("instrument_id", "<u4"), ("ts_event", "<i8")]
_ORDER = [("price", "<i8"), ("size", "<u4")]
_TIMES = [("ts_recv", "<i8"), ("ts_in_delta", "<i4"), ("sequence", "<u4")]
_LEVEL = np.dtype([("bid_px", "<i8"), ("ask_px", "<i8"), ("bid_sz", "<u4"), ("ask_sz", "<u4"), ("counts", "<u4", 2)])
_TRADE = [*_HEADER, *_ORDER, *_byte_fields("action", "side", "flags", "depth"), *_TIMES]
_MBP_1 = np.dtype([*_TRADE, ("levels", _LEVEL, (1,))])
LEVELS_OFFSET = np.dtype(_TRADE).itemsize
_BAR = np.dtype([*_HEADER, ("prices", "<i8", 4), ("volume", "<u8")])

# Each schema's layout, and its record types. Sampled quotes have MBP-1's layout, with some fields unused.
SCHEMAS: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
    "mbo": (
        np.dtype(
            [*_HEADER, ("order_id", "<i8"), *_ORDER, *_byte_fields("flags", "channel", "action", "side"), *_TIMES]
        ),
        (0xA0,),
    ),
    "mbp-10": (np.dtype([*_TRADE, ("levels", _LEVEL, (LEVELS,))]), (MBP_10,)),
    "mbp-1": (_MBP_1, (0x01,)),
    "cmbp-1": (_MBP_1, (0xB1,)),
    "tbbo": (_MBP_1, (0x01, 0xC5)),
    "tcbbo": (_MBP_1, (0xC2,)),
    **dict.fromkeys(("bbo-1s", "bbo-1m", "cbbo-1s", "cbbo-1m"), (_MBP_1, (192, 193, 195, 196))),
    **{f"ohlcv-{name}": (_BAR, (0x20 + index, 0x11)) for index, name in enumerate(("1s", "1m", "1h", "1d", "eod"))},
    "trades": (np.dtype(_TRADE), (0x00,)),
}


def read_metadata(source: InputFile) -> tuple[databento_dbn.Metadata, int]:
    """Return the metadata, and the position of the first record."""
    data, end = bytearray(), 8
    for block in source.blocks(1 << 16):
        data += block
        end = 8 + int.from_bytes(data[4:8], "little")
        if len(data) >= end or end > _MAX_METADATA_BYTES:
            break
    if len(data) < end:
        raise LeadlineError(f"{source}: the DBN header is corrupt or cut off. Download the file again.")
    return call_decoder(source, lambda: databento_dbn.Metadata.decode(bytes(data[:end]))), end


def call_decoder(source: InputFile, decode: Callable[[], T]) -> T:
    try:
        return decode()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the vendor's decoder is not an Exception
        raise LeadlineError(f"{source}: cannot read the DBN header or records ({error}). Download it again.") from error


def infer_schema(source: InputFile, start: int) -> str:
    """Return the richest schema among the first records of a live capture, whose header names none."""
    data = next(source.blocks(start + _BLOCK_BYTES))
    offset, seen = start, set()
    while offset + 2 <= len(data) and data[offset]:
        seen.add(data[offset + 1])
        offset += 4 * data[offset]
    return next((name for name, (_, rtypes) in SCHEMAS.items() if rtypes[0] in seen), "mixed")


def read_records(
    source: InputFile, start: int, layout: np.dtype[Any], rtypes: tuple[int, ...], on_other: Callable[[], None]
) -> Iterator[NDArray[Any]]:
    """Yield the records of `rtypes`, valid until the next chunk. Call `on_other` for each record of another type."""
    position = 0  # of the buffer in the decompressed file
    # One buffer serves throughout: fresh memory for each block would cost more than decompressing it.
    buffer, filled = np.empty(_BLOCK_BYTES, np.uint8), 0
    for block in chain(source.blocks(_READ_BYTES), [b""]):
        if not block or filled + len(block) > len(buffer):
            first = min(max(start - position, 0), filled)
            runs, used = _split_runs(buffer[:filled], first, layout, rtypes, on_other)
            if used < 0:
                raise LeadlineError(f"{source}: the record at byte {position + ~used:,} is corrupt. Download it again.")
            if runs:
                yield runs[0] if len(runs) == 1 else np.concatenate(runs)
            position, rest = position + used, buffer[used:filled].copy()
            filled = len(rest)
            if filled + len(block) > len(buffer):
                buffer = np.empty(filled + len(block), np.uint8)
            buffer[:filled] = rest
        buffer[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
        filled += len(block)
    source.truncated |= filled > 0


def _split_runs(
    data: NDArray[np.uint8], offset: int, layout: np.dtype[Any], rtypes: tuple[int, ...], on_other: Callable[[], None]
) -> tuple[list[NDArray[Any]], int]:
    """Return the runs of whole records and the offset of their end, or `~offset` for a corrupt record."""
    runs = []
    while offset + 2 <= len(data):
        size, rtype = 4 * int(data[offset]), int(data[offset + 1])
        if size < 16 or rtype not in _KNOWN_TYPES or (rtype in rtypes and size != layout.itemsize):
            return [], ~offset
        if offset + size > len(data):
            break
        if rtype in rtypes:
            run = np.frombuffer(data, layout, (len(data) - offset) // size, offset)
            other = (run["length"] != size // 4) | (run["rtype"] != rtype)
            runs.append(run[: other.argmax()] if other.any() else run)
            size = runs[-1].nbytes
        else:
            on_other()
        offset += size
    return runs, offset
