"""The cache of converted markets that every command shares.

An entry is a folder named by its key. It is built under another name and renamed when whole, while its key's
lock is held, so any number of processes may use one cache.
"""

import functools
import hashlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from leadline.data import store
from leadline.data.config import CacheConfig
from leadline.data.market import NANO, Market, iso
from leadline.native import _core
from leadline.runs.settings import size_bytes
from leadline.runtime.console import format_bytes, note
from leadline.runtime.errors import LeadlineError, warn
from leadline.runtime.files import cache_folder

_DEFAULT_MAX_SIZE = "200GB"
_ENTRY_NAME = re.compile(r"market-([0-9a-f]{32})(\.partial)?")  # nothing else is ever removed

# Writes a market into a folder. It first reports how many bytes that may take.
Build = Callable[[Path, Callable[[int], None]], None]


@dataclass(frozen=True)
class Entry:
    path: Path
    key: str
    size: int
    used_at: float


@functools.cache
def code_fingerprint() -> str:
    """Of everything that reads files or computes features."""
    digest, here = hashlib.sha256(), Path(__file__).parent
    for path in [*sorted(here.rglob("*.py")), Path(_core.__file__)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def make_key(*facts: object) -> str:
    return hashlib.sha256(repr((code_fingerprint(), facts)).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, config: CacheConfig) -> None:
        self._chosen = bool(config.dir or os.environ.get("LEADLINE_CACHE_DIR"))
        self.folder = config.dir.expanduser() if config.dir else cache_folder()
        try:
            self.max_bytes = size_bytes(config.max_size or os.environ.get("LEADLINE_CACHE_SIZE") or _DEFAULT_MAX_SIZE)
        except ValueError as error:
            raise LeadlineError(f"LEADLINE_CACHE_SIZE: {error}.") from error

    def fetch(self, key: str, build: Build, *, announce: bool = False) -> Market:
        """Open the entry, building it first if it is missing or damaged."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            problem = f"{self.folder}: cannot keep the cache there ({error.strerror}). Set LEADLINE_CACHE_DIR"
            if self._chosen or announce:
                raise LeadlineError(f"{problem} to a folder that can be written.") from error
            warn(f"{problem}; until then, files are converted anew each time.")
            return without_cache(build)

        path = self.folder / f"market-{key}"
        with self._locked(key, wait=True), _disk_errors(self.folder):
            index = store.read_index(path)
            if index is None or not store.is_whole(path, index):
                if path.exists():
                    note("The cached copy is damaged, so the files are converted again.")
                    shutil.rmtree(path)
                self._build(path, build, announce)
            elif announce:
                note(f"Already in the cache at {self.folder}.")
            try:
                os.utime(path, ns=(time.time_ns(),) * 2)  # the system's own stamps tie within a few milliseconds
            except PermissionError:
                os.utime(path)  # only an entry's owner may give a time
            market = _open(path)
            if (size := _size(path)) > self.max_bytes:
                shutil.rmtree(path)
                warn(
                    f"This market takes {format_bytes(size)}, more than the cache's cap of "
                    f"{format_bytes(self.max_bytes)}, so it was not kept. Raise cache.max_size."
                )
            self.shrink_to(self.max_bytes)
        return market

    def instrument_of(self, key: str) -> tuple[str, str] | None:
        """The symbol and publisher of an entry, if there is one."""
        index = store.read_index(self.folder / f"market-{key}")
        return (index["instrument"]["symbol"], index["instrument"]["publisher"]) if index else None

    def entries(self) -> list[Entry]:
        """Most recently used first, unfinished ones included."""
        found = []
        for path in self.folder.glob("market-*"):
            if (match := _ENTRY_NAME.fullmatch(path.name)) and path.is_dir() and not path.is_symlink():
                with suppress(FileNotFoundError):  # another process may be removing it
                    found.append(Entry(path, match[1], _size(path), path.stat().st_mtime))
        return sorted(found, key=lambda entry: -entry.used_at)

    def summary(self) -> dict[str, Any]:
        """What `leadline cache --json` prints."""
        rows = []
        for entry in self.entries():
            index = store.read_index(entry.path)
            rows.append(
                {
                    "symbol": index["instrument"]["symbol"] if index else "(unfinished or damaged)",
                    "events": index["columns"]["ts"]["shape"][0] if index else 0,
                    "files": [source["name"] for source in index["sources"]] if index else [],
                    "bytes": entry.size,
                    "last_used": iso(int(entry.used_at) * NANO),
                }
            )
        return {
            "dir": str(self.folder),
            "max_bytes": self.max_bytes,
            "bytes": sum(row["bytes"] for row in rows),
            "entries": rows,
        }

    def shrink_to(self, most_bytes: int) -> list[Entry]:
        """Remove what killed builds left, and the least recently used entries. Returns what was removed."""
        entries, removed = self.entries(), []
        total = sum(entry.size for entry in entries)
        for entry in sorted(entries, key=lambda entry: (not entry.path.suffix, entry.used_at)):
            if total > most_bytes or entry.path.suffix or not most_bytes:
                with suppress(filelock.Timeout), self._locked(entry.key, wait=False):
                    shutil.rmtree(entry.path, ignore_errors=True)
                    total -= entry.size
                    removed.append(entry)
        return removed

    def _build(self, path: Path, build: Build, announce: bool) -> None:
        def make_room(needed: int) -> None:
            if announce or needed > 100e6:
                note(f"Converting into the cache at {self.folder}. This needs up to {format_bytes(needed)} of disk.")
            if needed < self.max_bytes:
                self.shrink_to(self.max_bytes - needed)
            _require_disk(self.folder, needed)

        partial = path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            build(partial, make_room)
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    @contextmanager
    def _locked(self, key: str, *, wait: bool) -> Iterator[None]:
        lock = filelock.FileLock(self.folder / "locks" / key)  # which makes its folder
        try:
            lock.acquire(timeout=2 if wait else 0)
        except filelock.Timeout:
            if not wait:
                raise
            note("Waiting for another process that is converting the same files.")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()


def without_cache(build: Build) -> Market:
    with _disk_errors(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory(prefix="leadline-") as folder:
        build(Path(folder), functools.partial(_require_disk, Path(folder)))
        return _open(Path(folder))


def _open(path: Path) -> Market:
    index: dict[str, Any] | None = store.read_index(path)
    if index is None:
        raise LeadlineError(f"{path}: something else changed this folder while it was being written. Try again.")
    for line in index["notes"]:
        note(line)
    for line in index["warnings"]:
        warn(line)
    return store.open_market(path, index)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.iterdir())


def _require_disk(folder: Path, needed: int) -> None:
    """`needed` is an upper bound, so refuse only where even a third of it would not fit."""
    if needed / 3 > (free := shutil.disk_usage(folder).free):
        raise LeadlineError(
            f"{folder}: converting needs up to {format_bytes(needed)}, and {format_bytes(free)} is free. "
            "Set LEADLINE_CACHE_DIR to a larger disk, or read less with --start and --end."
        )


@contextmanager
def _disk_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LeadlineError(
            f"{folder}: cannot write the converted data: {error.strerror or error}. Make room with "
            "`leadline cache clear`, or set LEADLINE_CACHE_DIR to another disk."
        ) from error
