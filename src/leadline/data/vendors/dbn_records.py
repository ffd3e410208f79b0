"""The layout of DBN files, versions 1 to 3: their metadata, and their records viewed in place as NumPy rows."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.io.inputs import InputFile
from leadline.data.market import LEVELS
from leadline.runtime.errors import LeadlineError

MBP_10 = 0x0A
_KNOWN_TYPES = {int(rtype) for rtype in databento_dbn.RType.variants()}
_PIECE_BYTES, _BLOCK_BYTES = 128 << 10, 4 << 20
_MAX_METADATA_BYTES = 1 << 30


def _bytes(*names: str) -> list[tuple[str, str]]:
    return [(name, "u1") for name in names]


_HEADER = [*_bytes("length", "rtype"), ("publisher_id", "<u2"), ("instrument_id", "<u4"), ("ts_event", "<i8")]
_ORDER = [("price", "<i8"), ("size", "<u4")]
_TIMES = [("ts_recv", "<i8"), ("ts_in_delta", "<i4"), ("sequence", "<u4")]
_LEVEL = np.dtype([("bid_px", "<i8"), ("ask_px", "<i8"), ("bid_sz", "<u4"), ("ask_sz", "<u4"), ("counts", "<u4", 2)])
_TRADE = [*_HEADER, *_ORDER, *_bytes("action", "side", "flags", "depth"), *_TIMES]
_TOP = np.dtype([*_TRADE, ("levels", _LEVEL, (1,))])
LEVELS_OFFSET = np.dtype(_TRADE).itemsize
_BAR = np.dtype([*_HEADER, ("prices", "<i8", 4), ("volume", "<u8")])

# Each schema's layout, and its record types. Sampled quotes have MBP-1's layout, with some fields unused.
SCHEMAS: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
    "mbo": (
        np.dtype([*_HEADER, ("order_id", "<i8"), *_ORDER, *_bytes("flags", "channel", "action", "side"), *_TIMES]),
        (0xA0,),
    ),
    "mbp-10": (np.dtype([*_TRADE, ("levels", _LEVEL, (LEVELS,))]), (MBP_10,)),
    "mbp-1": (_TOP, (0x01,)),
    "cmbp-1": (_TOP, (0xB1,)),
    "tbbo": (_TOP, (0x01, 0xC5)),
    "tcbbo": (_TOP, (0xC2,)),
    **dict.fromkeys(("bbo-1s", "bbo-1m", "cbbo-1s", "cbbo-1m"), (_TOP, (192, 193, 195, 196))),
    **{f"ohlcv-{name}": (_BAR, (0x20 + index, 0x11)) for index, name in enumerate(("1s", "1m", "1h", "1d", "eod"))},
    "trades": (np.dtype(_TRADE), (0x00,)),
}


def read_metadata(source: InputFile) -> tuple[databento_dbn.Metadata, int]:
    """The metadata, and the position of the first record."""
    data, end = bytearray(), 8
    for piece in source.blocks(1 << 16):
        data += piece
        end = 8 + int.from_bytes(data[4:8], "little")
        if len(data) >= end or end > _MAX_METADATA_BYTES:
            break
    if len(data) < end:
        raise LeadlineError(f"{source}: the DBN header is corrupt or cut off. Download the file again.")
    return guarded(source, lambda: databento_dbn.Metadata.decode(bytes(data[:end]))), end


def guarded(source: InputFile, decode: Callable[[], Any]) -> Any:
    try:
        return decode()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the vendor's decoder is no Exception
        raise LeadlineError(f"{source}: cannot read the DBN header or records ({error}). Download it again.") from error


def first_schema(source: InputFile, start: int) -> str:
    """For a live capture, which names none: the fullest schema among its first records."""
    data, offset, seen = next(source.blocks(start + _BLOCK_BYTES)), start, set()
    while offset + 2 <= len(data) and data[offset]:
        seen.add(data[offset + 1])
        offset += 4 * data[offset]
    return next((name for name, (_, rtypes) in SCHEMAS.items() if rtypes[0] in seen), "mixed")


def chunks(
    source: InputFile, start: int, layout: np.dtype[Any], rtypes: tuple[int, ...], on_other: Callable[[], None]
) -> Iterator[NDArray[Any]]:
    """The records of the given types, valid until the next chunk. `on_other` is called for each of another type."""
    position = 0  # of the buffer in the decompressed file
    # One buffer serves throughout: fresh memory for each block would cost more than decompressing it.
    buffer, filled = np.empty(_BLOCK_BYTES, np.uint8), 0
    for piece in chain(source.blocks(_PIECE_BYTES), [b""]):
        if not piece or filled + len(piece) > len(buffer):
            first = min(max(start - position, 0), filled)
            runs, used = _runs(buffer[:filled], first, layout, rtypes, on_other)
            if used < 0:
                raise LeadlineError(f"{source}: the record at byte {position + ~used:,} is corrupt. Download it again.")
            if runs:
                yield runs[0] if len(runs) == 1 else np.concatenate(runs)
            position, rest = position + used, buffer[used:filled].copy()
            if (filled := len(rest)) + len(piece) > len(buffer):
                buffer = np.empty(filled + len(piece), np.uint8)
            buffer[:filled] = rest
        buffer[filled : filled + len(piece)] = np.frombuffer(piece, np.uint8)
        filled += len(piece)
    source.cut_off |= filled > 0


def _runs(
    data: NDArray[np.uint8], offset: int, layout: np.dtype[Any], rtypes: tuple[int, ...], on_other: Callable[[], None]
) -> tuple[list[NDArray[Any]], int]:
    """Runs of whole records, and where they stop. A corrupt record's offset comes back as its complement."""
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
