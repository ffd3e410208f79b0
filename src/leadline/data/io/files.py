"""Finding the user's files in folders, globs and zip archives, and decompressing them as they are read."""

import bz2
import glob
import gzip
import hashlib
import lzma
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import zstandard

from leadline.runtime.messages import LeadlineError

HEAD_BYTES = 256 << 10
_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_CODEC_ERRORS = zlib.error, lzma.LZMAError, zstandard.ZstdError, zipfile.BadZipFile, struct.error, EOFError
# What downloads put beside the data. These are skipped in a folder or an archive.
_SIDE_FILE = re.compile(
    r"\..*|_success|(condition|manifest|meta|metadata|symbology)\.(json|csv)|.*readme.*|licen[cs]e.*|.*\.(md|checksum)",
    re.IGNORECASE,
)


class InputFile:
    """A file, or a member of a zip archive."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member = path, member
        self.name = Path(member or path).name
        self.symbol = self.guess_symbol()  # for data that names no instrument
        self.truncated = False  # known once it has been read to its end
        self.position = 0  # how many of its `size` bytes the current pass has consumed

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    @property
    def identity(self) -> tuple[Path, str | None]:
        return self.path.resolve(), self.member

    @cached_property
    def size(self) -> int:
        if self.member is None:
            return self.path.stat().st_size
        with zipfile.ZipFile(self.path) as archive:
            return archive.getinfo(self.member).file_size

    @cached_property
    def sha256(self) -> str:
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def guess_symbol(self) -> str:
        """Return the symbol in a folder such as symbol=AAPL, or else the name up to any date or part number."""
        if folder := re.search(r"/(?:symbol|ticker)=([^/]+)/", str(self)):
            return folder[1]
        stem = self.name.split(".")[0]
        return re.split(r"[-_ ]\d", stem)[0] or stem

    def siblings(self) -> list["InputFile"]:
        if self.member is not None:
            return _files_in(self.path)
        return [InputFile(path) for path in sorted(self.path.parent.iterdir()) if path.is_file()]

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield the decompressed content, in blocks of at least `size` bytes, except for the last."""
        pending: list[bytes] = []
        pending_bytes = 0
        with self._open() as file:
            try:
                for data in _decompress(file, size):
                    pending.append(data)
                    pending_bytes += len(data)
                    if pending_bytes >= size:
                        self.position = file.tell()
                        yield b"".join(pending)
                        pending, pending_bytes = [], 0
            except EOFError:
                self.truncated = True
        if pending_bytes:
            yield b"".join(pending)

    def head(self) -> bytes:
        head = next(self.blocks(HEAD_BYTES), b"")
        if self.truncated and not head:
            raise LeadlineError(f"{self}: the file is cut off before its first record. Download it again.")
        return head[:HEAD_BYTES]

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with _read_errors(self):
            if self.member is None:
                with self.path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                    yield file


def find_files(source: object) -> list[InputFile]:
    names = [source] if isinstance(source, str | os.PathLike) or not isinstance(source, Iterable) else source
    files: dict[object, InputFile] = {}
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise LeadlineError(
                f"Cannot read a {type(name).__name__}. Give a path, a glob, a folder, a list of those, or one table."
            )
        with _read_errors(name):
            for path in _expand(Path(name).expanduser()):
                files |= {file.identity: file for file in _files_in(path)}
    if not files:
        raise LeadlineError("No files were given.")
    return list(files.values())


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        inside = (file for file in sorted(path.rglob("*")) if file.is_file())
        if files := [file for file in inside if not any(map(_SIDE_FILE.fullmatch, file.relative_to(path).parts))]:
            return files
        raise LeadlineError(f"{path}: the folder holds no files of data.")
    if path.is_file():
        return [path]
    if path.exists():
        raise LeadlineError(f"{path}: this is a pipe or a device, and the data is read more than once. Save it first.")
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [file for match in map(Path, matches) if match.exists() for file in _expand(match)]
    raise LeadlineError(f"{path}: no such file.")


def _files_in(path: Path) -> list[InputFile]:
    """Return the members of a zip archive, or else the file itself."""
    with path.open("rb") as file:
        if not (file.read(2) == b"PK" and zipfile.is_zipfile(file)):
            return [InputFile(path)]
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name[-1:] != "/" and not _SIDE_FILE.fullmatch(Path(name).name)]
    if "[Content_Types].xml" in names:
        raise LeadlineError(f"{path}: this is an office document. Save the sheet as CSV.")
    if not names:
        raise LeadlineError(f"{path}: the archive holds no files of data.")
    return [InputFile(path, name) for name in sorted(names)]


def _decompress(file: IO[bytes], size: int) -> Iterator[bytes]:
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


@contextmanager
def _read_errors(where: object) -> Iterator[None]:
    try:
        yield
    except LeadlineError:
        raise
    except (*_CODEC_ERRORS, OSError, RuntimeError, ValueError) as error:  # RuntimeError: an encrypted archive
        if isinstance(error, OSError) and error.strerror:
            raise LeadlineError(f"{where}: cannot read it: {error.strerror}.") from error
        raise LeadlineError(f"{where}: the compressed data is corrupt ({error}). Download it again.") from error
