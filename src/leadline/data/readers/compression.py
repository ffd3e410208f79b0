"""A file's bytes, decompressed piece by piece. Compression is recognised by content."""

import gzip
import zlib
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import zstandard

from leadline.runtime.errors import LeadlineError

_PIECE_BYTES = 256 << 10


class Decompressed:
    """Iterate to get the bytes. Afterwards, `cut_off` tells whether the compressed stream stopped short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cut_off = False

    def __iter__(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                yield from _pieces(file)
        except EOFError:
            self.cut_off = True
        except (gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise LeadlineError(f"{self.path}: the compressed data is corrupt ({error}). Download it again.") from error
        except OSError as error:
            raise LeadlineError(f"{self.path}: cannot read it: {error.strerror}.") from error

    def blocks(self, size: int) -> Iterator[bytes]:
        """Pieces joined to at least `size` bytes, except for the last."""
        pieces: list[bytes] = []
        held = 0
        for piece in self:
            pieces.append(piece)
            held += len(piece)
            if held >= size:
                yield b"".join(pieces)
                pieces, held = [], 0
        if held:
            yield b"".join(pieces)

    def head(self) -> bytes:
        head = next(self.blocks(_PIECE_BYTES), b"")
        if self.cut_off and not head:
            raise LeadlineError(f"{self.path}: the file is cut off before its first record. Download it again.")
        return head[:_PIECE_BYTES]


def _pieces(file: BufferedReader) -> Iterator[bytes]:
    magic = file.peek(4)[:4]
    if magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        yield from _zstd_pieces(file)
        return
    stream = gzip.GzipFile(fileobj=file) if magic.startswith(b"\x1f\x8b") else file
    while piece := stream.read1(_PIECE_BYTES):  # `read` would lose what it had when the stream stops short
        yield piece


def _zstd_pieces(file: BufferedReader) -> Iterator[bytes]:
    """The library's stream reader takes a cut-off frame for a whole one, so follow the frames here."""
    decompressor = zstandard.ZstdDecompressor()
    frame = decompressor.decompressobj()
    while data := file.read(4096):  # small, since a little input can make 30,000 times as much output
        while data:
            if frame.eof:
                frame = decompressor.decompressobj()
            yield frame.decompress(data)
            data = frame.unused_data if frame.eof else b""
    if not frame.eof:
        raise EOFError
