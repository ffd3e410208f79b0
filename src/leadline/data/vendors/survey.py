"""A first pass over the files: which books they hold, on which days, and how much each traded."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from leadline.data.market import DAY_NS, MISSING, BookKey
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.rows import Rows
from leadline.runtime.console import progress

DAYS = 1 << 17  # more than int64 nanoseconds reach, so `book * DAYS + day` names a book on a day


@dataclass(frozen=True)
class Extent:
    records: int = 0
    updates: int = 0  # at most
    volume: float = 0
    first_ts: int = MISSING
    last_ts: int = -1

    def __add__(self, other: "Extent") -> "Extent":
        first, last = min(self.first_ts, other.first_ts), max(self.last_ts, other.last_ts)
        return Extent(
            self.records + other.records, self.updates + other.updates, self.volume + other.volume, first, last
        )


Survey = dict[tuple[BookKey, int], Extent]  # by book and UTC day


def survey(readers: Sequence[Reader], workers: int, *, quiet: bool) -> dict[Reader, Survey]:
    stop = threading.Event()
    inputs = [own for reader in readers for own in reader.inputs[:1]]
    for own in inputs:
        own.position = 0
    with (
        ThreadPoolExecutor(workers) as pool,
        progress("Scanning", sum(own.size for own in inputs), quiet=quiet) as show,
    ):
        try:
            futures = [pool.submit(_survey, reader, stop) for reader in readers]
            for future in futures:
                while wait([future], timeout=0.2).not_done:
                    show(sum(own.position for own in inputs), "")
                future.result()
        finally:
            stop.set()
    return {reader: future.result() for reader, future in zip(readers, futures, strict=True)}


def day_keys(rows: Rows) -> np.typing.NDArray[np.int64]:
    keys: np.typing.NDArray[np.int64] = rows["book"] * DAYS + rows["ts"] // DAY_NS
    return keys


def _survey(reader: Reader, stop: threading.Event) -> Survey:
    found: Survey = {}
    chunks = reader.identities()
    while not stop.is_set() and (rows := next(chunks, None)):
        keys = day_keys(rows)
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        ones, ts = np.ones(len(keys), np.int64), rows["ts"][order]
        counted = ones, rows.get("ends", ones).astype(np.int64), rows.get("volume", 0 * ones).astype(np.float64)
        sums = [np.add.reduceat(column[order], starts) for column in counted]
        columns = keys[order][starts], *sums, np.minimum.reduceat(ts, starts), np.maximum.reduceat(ts, starts)
        for key, *facts in zip(*(column.tolist() for column in columns), strict=True):
            place = reader.books[key // DAYS], key % DAYS
            found[place] = found.get(place, Extent()) + Extent(*facts)
    return found
