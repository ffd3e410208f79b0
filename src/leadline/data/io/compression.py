"""Decompressing a file as it is read, up to the cut if it is truncated."""

import bz2
import gzip
import lzma
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import zstandard

CODEC_ERRORS = zlib.error, lzma.LZMAError, zstandard.ZstdError, zipfile.BadZipFile, struct.error, EOFError
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}


def decompress(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Recognise the codec by content. A truncated stream yields what precedes the cut, and then raises EOFError."""
    magic = file.read(6)
    file.seek(0)
    if magic[:4] == zstandard.FRAME_HEADER or magic[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return _decompress_zstd(file, size)
    if magic[:4] == b"PK\x03\x04":
        return _decompress_truncated_zip(file)
    stream: Any = next((opener(file) for start, opener in _OPENERS.items() if magic.startswith(start)), file)
    return iter(lambda: stream.read1(size), b"")  # `read` would lose what it had when the stream stops short


def _decompress_zstd(file: IO[bytes], size: int) -> Iterator[bytes]:
    """Decompress with Arrow. Where it fails, go over the file again with zstandard, to recover the rest."""
    stream, offset = pa.CompressedInputStream(file, "zstd"), 0
    try:
        while data := stream.read(size):
            offset += len(data)
            yield data
    except OSError as error:
        # Arrow drops the output of a failed read, and refuses the windows of `zstd --long=28` and up.
        file.seek(0)
        decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        frame = decompressor.decompressobj()
        while packed := frame.unused_data or file.read(4096):
            frame = decompressor.decompressobj() if frame.eof else frame
            data = frame.decompress(packed)
            yield data[max(offset, 0) :]
            offset -= len(data)
        if not frame.eof:
            raise EOFError from error


def _decompress_truncated_zip(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the first member of an archive that has lost the directory at its end."""
    method, name_bytes, extra_bytes = struct.unpack("<8xH16xHH", file.read(30))
    if method != zipfile.ZIP_DEFLATED:
        raise zipfile.BadZipFile("the archive has no directory")
    file.read(name_bytes + extra_bytes)
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (data := file.read(16384)):
        yield inflater.decompress(data)
    raise EOFError
