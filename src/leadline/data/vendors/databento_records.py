"""The framing of a DBN file: its metadata, and the runs of records of one type that follow."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import databento_dbn
import numpy as np
from numpy.typing import NDArray

from leadline.data.io.files import InputFile
from leadline.runtime.messages import LeadlineError

Run = NDArray[np.uint8]  # [records, bytes]; a record starts with its length in words, and its type

_KNOWN_TYPES = {int(rtype) for rtype in databento_dbn.RType.variants()}
_READ_BYTES = 512 << 10
_MAX_METADATA_BYTES = 1 << 30


def read_metadata(source: InputFile, head: bytes) -> tuple[databento_dbn.Metadata, int]:
    """Returns the metadata, and the position of the first record."""
    data, end = bytearray(), 8 + int.from_bytes(head[4:8], "little")
    for block in [head] if end <= len(head) else source.blocks(1 << 16):
        data += block
        end = 8 + int.from_bytes(data[4:8], "little")
        if len(data) >= end or end > _MAX_METADATA_BYTES:
            break
    if len(data) < end:
        raise LeadlineError(f"{source}: the DBN header is corrupt or cut off. Download the file again.")
    with decoder_errors(source):
        return databento_dbn.Metadata.decode(bytes(data[:end])), end


@contextmanager
def decoder_errors(source: InputFile) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the vendor's decoder is not an Exception
        raise LeadlineError(f"{source}: cannot read the DBN header or records ({error}). Download it again.") from error


def record_runs(source: InputFile, start: int, sizes: dict[int, int], block_bytes: int) -> Iterator[list[Run]]:
    """Yields each block's runs, which are valid until the next. `sizes` has the bytes that some types must have."""
    position = 0  # the buffer's, in the decompressed file
    # One buffer serves throughout: fresh memory for each block would cost more than decompressing it.
    buffer, filled = np.empty(block_bytes, np.uint8), 0
    for block in chain(source.blocks(_READ_BYTES), [b""]):
        if not block or filled + len(block) > len(buffer):
            runs, offset = [], min(max(start - position, 0), filled)
            while offset + 2 <= filled:
                size, rtype = 4 * int(buffer[offset]), int(buffer[offset + 1])
                if size < 16 or rtype not in _KNOWN_TYPES or size != sizes.get(rtype, size):
                    at = position + offset
                    raise LeadlineError(f"{source}: the record at byte {at:,} is corrupt. Download it again.")
                if offset + size > filled:
                    break
                runs.append(_first_run(buffer[offset:filled], size))
                offset += runs[-1].size
            yield runs
            position, rest = position + offset, buffer[offset:filled].copy()
            filled = len(rest)
            if filled + len(block) > len(buffer):
                buffer = np.empty(filled + len(block), np.uint8)
            buffer[:filled] = rest
        buffer[filled : filled + len(block)] = np.frombuffer(block, np.uint8)
        filled += len(block)
    source.truncated |= filled > 0


def _first_run(data: NDArray[np.uint8], size: int) -> Run:
    records = data[: len(data) // size * size].reshape(-1, size)
    heads = records.view(np.uint16)[:, 0]
    for window in 32, 1024, len(heads):  # a live capture's runs are short
        other = heads[:window] != heads[0]
        if end := other.argmax():
            return records[:end]
    return records
