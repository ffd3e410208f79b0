"""Finding the user's files in folders, globs and archives, and reading their bytes."""

import glob
import hashlib
import os
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from leadline.data.io.compression import CODEC_ERRORS, decompress
from leadline.data.io.file_names import symbol_in_name
from leadline.runtime.messages import LeadlineError

HEAD_BYTES = 256 << 10
# Hidden files, and what downloads and file managers put beside the data. No table has such a name.
_NEVER_DATA = re.compile(
    r"\..*|__MACOSX|_SUCCESS|(?i:thumbs\.db|desktop\.ini|symbology\.(json|csv)|.+\.(md|rst|pdf|checksum|sha256|md5))"
)


class InputFile:
    """A file, or a member of an archive."""

    def __init__(self, path: Path, member: str | None = None, tar_entry: tarfile.TarInfo | None = None) -> None:
        self.path, self.member, self._tar_entry = path, member, tar_entry
        self.name = Path(member or path).name
        self.symbol = symbol_in_name(str(self))  # for data that names no instrument
        self.truncated = False  # known once it has been read to its end
        self.position = 0  # how many of its `size` bytes the current pass has consumed

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    @cached_property
    def identity(self) -> tuple[Path, str | None]:
        return self.path.resolve(), self.member

    @cached_property
    def size(self) -> int:
        if self.member is None:
            return self.path.stat().st_size
        if self._tar_entry:
            return self._tar_entry.size
        with zipfile.ZipFile(self.path) as archive:
            return archive.getinfo(self.member).file_size

    @cached_property
    def sha256(self) -> str:
        with self._open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def siblings(self) -> list["InputFile"]:
        """Returns all files in the same folder or archive."""
        if self.member is not None:
            return _members(self.path)
        with _read_errors(self.path.parent):
            return [InputFile(path) for path in sorted(self.path.parent.iterdir()) if path.is_file()]

    def blocks(self, size: int) -> Iterator[bytes]:
        """Yield the decompressed content, in blocks of at least `size` bytes, except for the last."""
        pending: list[bytes] = []
        pending_bytes = 0
        with self._open() as file:
            try:
                for data in decompress(file, size):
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
            elif self._tar_entry:
                with tarfile.open(self.path) as tar:
                    yield tar.extractfile(self._tar_entry)
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as file:
                    yield file


def find_files(source: object, skipped: list[str] | None = None) -> list[InputFile]:
    """Returns the files that `source` names. The names of hidden files, checksums and the like go into `skipped`."""
    names = (
        [source] if isinstance(source, str | os.PathLike | dict) or not isinstance(source, Iterable) else list(source)
    )
    skipped = [] if skipped is None else skipped
    files: dict[object, InputFile] = {}
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise LeadlineError(
                f"Cannot read a {type(name).__name__}. Give a path, a glob, a folder, a table, or a list of those."
            )
        with _read_errors(name):
            for path in _expand(Path(name).expanduser(), skipped):
                files |= {file.identity: file for file in _files_in(path, skipped)}
    if not files:
        raise LeadlineError("No files were given.")
    return list(files.values())


def _expand(path: Path, skipped: list[str]) -> list[Path]:
    if path.is_dir():
        if files := list(_walk(path, set(), skipped)):
            return files
        raise LeadlineError(f"{path}: the folder holds no files of data.")
    if path.is_file():
        return [path]
    if path.exists():
        raise LeadlineError(f"{path}: this is a pipe or a device, and the data is read more than once. Save it first.")
    if path.is_symlink():
        raise LeadlineError(f"{path}: this is a link to {path.readlink()}, which is not there. Mend or remove it.")
    # A glob would pass over a folder that it cannot read, or a link to a disk that is not mounted.
    for pattern in (parent for parent in path.parents if glob.escape(str(parent)) != str(parent)):
        for folder in map(Path, _glob(pattern)):
            with _read_errors(folder):
                if not folder.is_file():
                    os.scandir(folder).close()
    if matches := _glob(path):
        return [file for match in matches for file in _expand(Path(match), skipped)]
    raise LeadlineError(f"{path}: no such file.")


def _glob(pattern: Path) -> list[str]:
    return sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207


def _walk(folder: Path, visited: set[Path], skipped: list[str]) -> Iterator[Path]:
    """Yields the files at any depth. Links are followed, and a folder is entered once, so a loop of them ends."""
    visited.add(folder.resolve())
    with _read_errors(folder):
        for path in sorted(folder.iterdir()):
            if _NEVER_DATA.fullmatch(path.name):
                skipped.append(path.name)
            elif not path.is_dir():
                yield from _expand(path, skipped)
            elif path.resolve() not in visited:
                yield from _walk(path, visited, skipped)


def _files_in(path: Path, skipped: list[str]) -> list[InputFile]:
    """Returns the members of an archive, or else the file itself."""
    with _read_errors(path):
        files = _members(path)
    if any(file.member == "[Content_Types].xml" for file in files):
        raise LeadlineError(f"{path}: this is an office document. Save the sheet as CSV.")
    unwanted = {file for file in files if file.member and _NEVER_DATA.fullmatch(file.name)}
    if len(unwanted) == len(files):
        raise LeadlineError(f"{path}: the archive holds no files of data.")
    skipped += sorted(file.name for file in unwanted)
    return [file for file in files if file not in unwanted]


def _members(path: Path) -> list[InputFile]:
    with path.open("rb") as file:
        start = file.read(512)
        is_zip = start.startswith(b"PK") and zipfile.is_zipfile(file)
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            return [InputFile(path, name) for name in sorted(archive.namelist()) if not name.endswith("/")]
    if start[257:262] == b"ustar" or re.search(r"(?i)\.(tar\.(gz|bz2|xz)|tgz)$", path.name):
        with tarfile.open(path) as tar:
            return [InputFile(path, entry.name, entry) for entry in tar if not entry.isdir()]
    return [InputFile(path)]


@contextmanager
def _read_errors(where: object) -> Iterator[None]:
    try:
        yield
    except LeadlineError:
        raise
    except (
        *CODEC_ERRORS,
        tarfile.TarError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:  # RuntimeError: an encrypted archive
        if isinstance(error, OSError) and error.strerror:
            raise LeadlineError(f"{where}: cannot read it: {error.strerror}.") from error
        raise LeadlineError(f"{where}: the compressed data is corrupt ({error}). Download it again.") from error
