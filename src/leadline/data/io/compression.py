"""Decompressing piece by piece. The method is recognised by content, and a stream that stops short raises EOFError."""

import bz2
import gzip
import lzma
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import zstandard

# Besides OSError. An encrypted archive raises RuntimeError, and a mangled one ValueError.
ERRORS = (
    zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
    zipfile.BadZipFile,
    struct.error,
    RuntimeError,
    ValueError,
    EOFError,
)
_ZSTD_FRAME = b"\x28\xb5\x2f\xfd"
_OPENERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}


def pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    magic = file.read(6)
    file.seek(0)
    if magic[:4] == _ZSTD_FRAME or magic[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return _zstd_pieces(file, size)
    if magic[:4] == b"PK\x03\x04":
        return _cut_zip_pieces(file)
    stream: Any = next((opener(file) for start, opener in _OPENERS.items() if magic.startswith(start)), file)
    return iter(lambda: stream.read1(size), b"")  # `read` would lose what it had when the stream stops short


def _zstd_pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    reader = zstandard.ZstdDecompressor(max_window_size=1 << 31).stream_reader(
        file, read_across_frames=True, closefd=False
    )
    yield from iter(lambda: reader.read(size), b"")
    _require_whole_frames(file)  # the library takes a cut-off frame for a whole one


def _require_whole_frames(file: IO[bytes]) -> None:
    """Hop from header to header (RFC 8878) to the end of the file."""
    file.seek(0)

    def number(size: int) -> int:
        if len(data := file.read(size)) < size:
            raise EOFError
        return int.from_bytes(data, "little")

    def skip(size: int) -> None:
        if size:
            file.seek(size - 1, os.SEEK_CUR)
            number(1)

    while magic := file.read(4):
        if magic != _ZSTD_FRAME:
            skip(number(4))
            continue
        descriptor = number(1)
        one_segment, has_checksum = descriptor >> 5 & 1, descriptor >> 2 & 1
        skip(1 - one_segment + (0, 1, 2, 4)[descriptor & 3] + (one_segment, 2, 4, 8)[descriptor >> 6])
        last = False
        while not last:
            header = number(3)
            last, is_run = bool(header & 1), header >> 1 & 3 == 1
            skip(1 if is_run else header >> 3)
        skip(4 * has_checksum)


def _cut_zip_pieces(file: IO[bytes]) -> Iterator[bytes]:
    """The first member of an archive that has lost the directory at its end."""
    method, name_bytes, extra_bytes = struct.unpack("<8xH16xHH", file.read(30))
    if method != zipfile.ZIP_DEFLATED:
        raise zipfile.BadZipFile("the archive has no directory")
    file.read(name_bytes + extra_bytes)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (data := file.read(16384)):
        yield inflater.decompress(data)
    raise EOFError
