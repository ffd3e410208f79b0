"""A first pass over the files: which books they hold, on which days, and how much each traded."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from leadline.data.market import DAY_NS, MISSING, BookKey, Ints
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.rows import Rows
from leadline.runtime.console import progress

MAX_DAYS = 1 << 17  # more than int64 nanoseconds reach, so `book * MAX_DAYS + day` names a book on a day


@dataclass(frozen=True)
class Coverage:
    """The counts and the time range of some records. `+` combines two."""

    records: int = 0
    updates: int = 0  # an upper bound
    volume: float = 0
    first_ts: int = MISSING
    last_ts: int = -1

    def __add__(self, other: "Coverage") -> "Coverage":
        totals = self.records + other.records, self.updates + other.updates, self.volume + other.volume
        return Coverage(*totals, min(self.first_ts, other.first_ts), max(self.last_ts, other.last_ts))


Survey = dict[tuple[BookKey, int], Coverage]  # by book and UTC day


def total_coverage(*surveys: Survey) -> Coverage:
    return sum((coverage for survey in surveys for coverage in survey.values()), Coverage())


def survey_files(readers: Sequence[Reader], workers: int, *, quiet: bool) -> dict[Reader, Survey]:
    stop = threading.Event()
    inputs = [file for reader in readers for file in reader.inputs[:1]]
    for file in inputs:
        file.position = 0
    with (
        ThreadPoolExecutor(workers) as pool,
        progress("Scanning", sum(file.size for file in inputs), quiet=quiet) as show_progress,
    ):
        try:
            futures = [pool.submit(_survey_file, reader, stop) for reader in readers]
            for future in futures:
                while wait([future], timeout=0.2).not_done:
                    show_progress(sum(file.position for file in inputs), "")
                future.result()
        finally:
            stop.set()
    return {reader: future.result() for reader, future in zip(readers, futures, strict=True)}


def book_day_keys(rows: Rows) -> Ints:
    return np.asarray(rows["book"] * MAX_DAYS + rows["ts"] // DAY_NS)


def _survey_file(reader: Reader, stop: threading.Event) -> Survey:
    survey: Survey = {}
    chunks = reader.scan()
    while not stop.is_set() and (rows := next(chunks, None)):
        keys = book_day_keys(rows)
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        ones, ts = np.ones(len(keys), np.int64), rows["ts"][order]
        counted = ones, rows.get("ends", ones).astype(np.int64), rows.get("volume", 0 * ones).astype(np.float64)
        sums = [np.add.reduceat(column[order], starts) for column in counted]
        columns = keys[order][starts], *sums, np.minimum.reduceat(ts, starts), np.maximum.reduceat(ts, starts)
        for key, *fields in zip(*(column.tolist() for column in columns), strict=True):
            book_day = reader.books[key // MAX_DAYS], key % MAX_DAYS
            survey[book_day] = survey.get(book_day, Coverage()) + Coverage(*fields)
    return survey
