"""Finding the files that the user means, in folders, globs and zip archives."""

import glob
import hashlib
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO

from leadline.data.io import compression
from leadline.runtime.errors import LeadlineError

_HEAD_BYTES = 256 << 10
# What downloads put beside the data. These are passed over in a folder or an archive.
_SIDE_FILE = re.compile(
    r"\..*|_success|(condition|manifest|meta|metadata|symbology)\.(json|csv)|.*readme.*|licen[cs]e.*|.*\.(md|checksum)",
    re.IGNORECASE,
)


class InputFile:
    """A file, or a member of a zip archive."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self.path, self.member = path, member
        self.name = Path(member or path).name
        self.cut_off = False  # known once it has been read to its end
        self.position = 0  # how many of its `size` bytes the current pass has taken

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
        digest = hashlib.sha256()
        with self._opened() as file:
            while data := file.read(1 << 20):
                digest.update(data)
        return digest.hexdigest()

    def likely_symbol(self) -> str:
        """From a folder such as symbol=AAPL, or from the name up to any date or part number."""
        if folder := re.search(r"/(?:symbol|ticker)=([^/]+)/", str(self)):
            return folder[1]
        stem = self.name.split(".")[0]
        return re.split(r"[-_ ]\d", stem)[0] or stem

    def neighbours(self) -> list["InputFile"]:
        if self.member is not None:
            return _members(self.path)
        return [InputFile(path) for path in sorted(self.path.parent.iterdir()) if path.is_file()]

    def blocks(self, size: int) -> Iterator[bytes]:
        """The decompressed content, in blocks of at least `size` bytes, except for the last."""
        pieces: list[bytes] = []
        held = 0
        with self._opened() as file:
            try:
                for piece in compression.pieces(file, size):
                    pieces.append(piece)
                    if (held := held + len(piece)) >= size:
                        self.position = file.tell()
                        yield b"".join(pieces)
                        pieces, held = [], 0
            except EOFError:
                self.cut_off = True
        if held:
            yield b"".join(pieces)

    def head(self) -> bytes:
        head = next(self.blocks(_HEAD_BYTES), b"")
        if self.cut_off and not head:
            raise LeadlineError(f"{self}: the file is cut off before its first record. Download it again.")
        return head[:_HEAD_BYTES]

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _read_errors(self):
            if self.member is None:
                with self.path.open("rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                    yield file


def find_files(source: object) -> list[InputFile]:
    names = [source] if isinstance(source, str | os.PathLike) or not isinstance(source, Iterable) else source
    found: dict[object, InputFile] = {}
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise LeadlineError(
                f"Cannot read a {type(name).__name__}. Give a path, a glob, a folder, a list of those, or one table."
            )
        with _read_errors(name):
            for path in _files(Path(name).expanduser()):
                found |= {own.identity: own for own in (_members(path) if _is_archive(path) else [InputFile(path)])}
    if not found:
        raise LeadlineError("No files were given.")
    return list(found.values())


def _files(path: Path) -> list[Path]:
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
        return [file for match in map(Path, matches) if match.exists() for file in _files(match)]
    raise LeadlineError(f"{path}: no such file.")


def _is_archive(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK" and zipfile.is_zipfile(file)


def _members(path: Path) -> list[InputFile]:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name[-1:] != "/" and not _SIDE_FILE.fullmatch(Path(name).name)]
    if "[Content_Types].xml" in names:
        raise LeadlineError(f"{path}: this is an office document. Save the sheet as CSV.")
    if not names:
        raise LeadlineError(f"{path}: the archive holds no files of data.")
    return [InputFile(path, name) for name in sorted(names)]


@contextmanager
def _read_errors(where: object) -> Iterator[None]:
    try:
        yield
    except LeadlineError:
        raise
    except (*compression.ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise LeadlineError(f"{where}: cannot read it: {error.strerror}.") from error
        raise LeadlineError(f"{where}: the compressed data is corrupt ({error}). Download it again.") from error
