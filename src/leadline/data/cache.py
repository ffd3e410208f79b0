"""The cache of converted markets that every command shares.

An entry is a folder named by its key. It is built under another name and renamed when complete, while its key's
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
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

import filelock

from leadline.data.config import CacheConfig
from leadline.data.market import NANO, iso
from leadline.data.store import StoredMarket
from leadline.native import _core
from leadline.runs.settings import size_bytes
from leadline.runtime.files import cache_folder, scratch_folder
from leadline.runtime.messages import LeadlineError, format_bytes, note, warn, warn_all
from leadline.runtime.termination import unwinding_on_sigterm

_DEFAULT_MAX_SIZE = "200GB"
_ENTRY_NAME = re.compile(r"market-([0-9a-f]{32})(\.partial)?")  # nothing else is ever removed

Reserve = Callable[[int], None]  # is told how many bytes of disk a build may take, before it writes
Build = Callable[[Path, Reserve], None]  # writes a market into a folder


class Entry(NamedTuple):
    path: Path
    key: str
    size: int
    used_at: float


class EntrySummary(TypedDict):
    symbol: str
    events: int
    files: list[str]
    bytes: int
    last_used: str


class CacheSummary(TypedDict):
    dir: str
    max_bytes: int
    bytes: int
    entries: list[EntrySummary]


@functools.cache
def code_fingerprint() -> str:
    """Returns a hash of the code that reads files, and of the extension."""
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(_core.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def make_key(*parts: object) -> str:
    return hashlib.sha256(repr((code_fingerprint(), parts)).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, config: CacheConfig) -> None:
        self._chosen_by_user = bool(config.dir or os.environ.get("LEADLINE_CACHE_DIR"))
        self.folder = config.dir.expanduser() if config.dir else cache_folder()
        try:
            self.max_bytes = size_bytes(config.max_size or os.environ.get("LEADLINE_CACHE_SIZE") or _DEFAULT_MAX_SIZE)
        except ValueError as error:
            raise LeadlineError(f"LEADLINE_CACHE_SIZE: {error}.") from error

    def open(self, key: str, build: Build, *, announce: bool) -> AbstractContextManager[StoredMarket]:
        """Opens an entry for a `with` block. A cache that cannot be written still gives the entries that it has."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
            with suppress(filelock.Timeout), self._lock(key).acquire(timeout=0):
                pass  # in a shared cache, the lock may be another user's
        except OSError as error:
            if (stored := StoredMarket.load(self.folder / f"market-{key}")) and stored.is_intact():
                if announce:
                    note(f"Already in the cache at {self.folder}.")
                _show_messages(stored)
                return nullcontext(stored)
            problem = f"{self.folder}: cannot keep the cache there ({error.strerror}). Set LEADLINE_CACHE_DIR"
            if announce or (self._chosen_by_user and not self.folder.is_dir()):
                raise LeadlineError(f"{problem} to a folder that can be written.") from error
            warn(f"{problem}; until then, files that it lacks are converted anew each time.")
            return without_cache(build)
        return self._open_locked(key, build, announce=announce)

    @contextmanager
    def _open_locked(self, key: str, build: Build, *, announce: bool) -> Iterator[StoredMarket]:
        """Yields the entry. One that was missing or damaged is built first, and published after the block."""
        path = self.folder / f"market-{key}"
        with _acquire(self._lock(key)), _disk_errors(self.folder):
            stored = StoredMarket.load(path)
            if stored and stored.is_intact():
                if announce:
                    note(f"Already in the cache at {self.folder}.")
                yield stored
            else:
                if path.exists():
                    note("The cached copy is damaged, so the files are converted again.")
                    shutil.rmtree(path)
                with _published_as(path) as partial:
                    build(partial, functools.partial(self._make_room, announce=announce))
                    yield (stored := _load_built(partial))
            try:
                os.utime(path, ns=(time.time_ns(),) * 2)  # the system's own stamps tie within a few milliseconds
            except PermissionError:
                with suppress(PermissionError):
                    os.utime(path)  # only an entry's owner may give a time
            _show_messages(stored)
            if (size := _size(path)) > self.max_bytes:
                shutil.rmtree(path)
                warn(
                    f"This market takes {format_bytes(size)}, more than the cache's cap of "
                    f"{format_bytes(self.max_bytes)}, so it was not kept. Raise cache.max_size."
                )
            self.shrink_to(self.max_bytes)

    def instrument_of(self, key: str) -> tuple[str, str] | None:
        """Returns the symbol and publisher of an entry, if there is one."""
        stored = StoredMarket.load(self.folder / f"market-{key}")
        return (stored.index["instrument"]["symbol"], stored.index["instrument"]["publisher"]) if stored else None

    def entries(self) -> list[Entry]:
        """Returns the entries, unfinished ones included, most recently used first."""
        entries = []
        for path in self.folder.glob("market-*"):
            if (match := _ENTRY_NAME.fullmatch(path.name)) and path.is_dir() and not path.is_symlink():
                with suppress(FileNotFoundError):  # another process may be removing it
                    entries.append(Entry(path, match[1], _size(path), path.stat().st_mtime))
        return sorted(entries, key=lambda entry: -entry.used_at)

    def summary(self) -> CacheSummary:
        """Returns what `leadline cache --json` prints."""
        rows = [_summarize(entry) for entry in self.entries()]
        total = sum(row["bytes"] for row in rows)
        return CacheSummary(dir=str(self.folder), max_bytes=self.max_bytes, bytes=total, entries=rows)

    def shrink_to(self, max_bytes: int) -> list[Entry]:
        """Removes what killed builds left, and the least recently used entries. Returns what was removed."""
        entries, removed = self.entries(), []
        total = sum(entry.size for entry in entries)
        spared = OSError if max_bytes else FileNotFoundError  # only clearing must fail at another user's entry
        for entry in sorted(entries, key=lambda entry: (not entry.path.suffix, entry.used_at)):
            if total > max_bytes or entry.path.suffix or not max_bytes:
                with suppress(filelock.Timeout, spared), self._lock(entry.key).acquire(timeout=0):
                    shutil.rmtree(entry.path)
                    total -= entry.size
                    removed.append(entry)
        return removed

    def _make_room(self, needed: int, *, announce: bool) -> None:
        if announce or needed > 100e6:
            note(f"Converting into the cache at {self.folder}. This needs up to {format_bytes(needed)} of disk.")
        if needed < self.max_bytes:
            self.shrink_to(self.max_bytes - needed)
        _require_disk(self.folder, needed)

    def _lock(self, key: str) -> filelock.BaseFileLock:
        return filelock.FileLock(self.folder / "locks" / key)  # which makes its folder


@contextmanager
def without_cache(build: Build) -> Iterator[StoredMarket]:
    """Yields a market that is built in a temporary folder, which is removed after the block."""
    with _disk_errors(Path(tempfile.gettempdir())), scratch_folder() as folder:
        build(folder, functools.partial(_require_disk, folder))
        yield (stored := _load_built(folder))
        _show_messages(stored)


@contextmanager
def _published_as(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which is renamed to `path` if the block succeeds, and removed if it fails."""
    partial = path.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    with unwinding_on_sigterm():
        try:
            partial.mkdir()
            yield partial
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _acquire(lock: filelock.BaseFileLock) -> AbstractContextManager[object]:
    with suppress(filelock.Timeout):
        return lock.acquire(timeout=2)
    note("Waiting for another process that is converting the same files.")
    return lock.acquire()


def _load_built(path: Path) -> StoredMarket:
    if stored := StoredMarket.load(path):
        return stored
    raise LeadlineError(f"{path}: something else changed this folder while it was being written. Try again.")


def _show_messages(stored: StoredMarket) -> None:
    for line in stored.index["notes"]:
        note(line)
    warn_all(stored.index["warnings"])


def _summarize(entry: Entry) -> EntrySummary:
    stored = StoredMarket.load(entry.path)
    return EntrySummary(
        symbol=stored.index["instrument"]["symbol"] if stored else "(unfinished or damaged)",
        events=stored.index["columns"]["ts"]["shape"][0] if stored else 0,
        files=[source["name"] for source in stored.index["sources"]] if stored else [],
        bytes=entry.size,
        last_used=iso(int(entry.used_at) * NANO),
    )


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.iterdir())


def _require_disk(folder: Path, needed: int) -> None:
    """Raises if even a third of `needed` bytes would not fit: it is only an upper bound."""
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
