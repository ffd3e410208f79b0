"""A first pass over the files: which books they hold on each day, and whether their times are in order."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from leadline.data.market import DAY_NS, MISSING, BookKey, Ints, Mask
from leadline.data.vendors.reader import Reader, RowFilter, Rows, lag, take
from leadline.runtime.messages import progress

_MAX_DAYS = 1 << 17  # more than int64 nanoseconds reach, so `book * _MAX_DAYS + day` names a book on a day


@dataclass(slots=True)
class Coverage:
    """The counts and the time range of some records. `+` combines two."""

    records: int = 0
    updates: int = 0  # an upper bound
    volume: float = 0
    steps_back: int = 0  # records stamped before their book's previous one in the file
    steps_forward: int = 0
    first_ts: int = MISSING
    last_ts: int = -1
    max_step_back_ns: int = 0

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(
            self.records + other.records,
            self.updates + other.updates,
            self.volume + other.volume,
            self.steps_back + other.steps_back,
            self.steps_forward + other.steps_forward,
            min(self.first_ts, other.first_ts),
            max(self.last_ts, other.last_ts),
            max(self.max_step_back_ns, other.max_step_back_ns),
        )


Survey = dict[tuple[BookKey, int], Coverage]  # by book and UTC day


def total_coverage(*surveys: Survey) -> Coverage:
    return sum((coverage for survey in surveys for coverage in survey.values()), Coverage())


@dataclass(frozen=True)
class FileSpan:
    """A run of consecutive days from one reader."""

    reader: Reader
    survey: Survey
    coverage: Coverage

    def row_filter(self) -> RowFilter:
        wanted = np.array([self.reader.book_index(book) * _MAX_DAYS + day for book, day in self.survey])

        def is_wanted(rows: Rows) -> Mask:
            keys = _book_day_keys(rows)
            return np.isin(keys, wanted) if len(wanted) > 1 else np.asarray(keys == wanted[0])

        return is_wanted


def spans_by_time(surveys: Mapping[Reader, Survey]) -> list[FileSpan]:
    """Returns the files as spans. A file is one span, unless another file has days that fall in a gap of it."""
    rank = {day: index for index, day in enumerate(sorted({day for survey in surveys.values() for _, day in survey}))}
    spans = []
    for reader, survey in surveys.items():
        runs: dict[int, Survey] = {}
        file_rank = {day: index for index, day in enumerate(sorted({day for _, day in survey}))}
        for (book, day), coverage in survey.items():
            runs.setdefault(rank[day] - file_rank[day], {})[book, day] = coverage
        spans += [FileSpan(reader, run, total_coverage(run)) for run in runs.values()]
    # Of two that start together the shorter goes first: it may hold the start of an instant that the other lacks.
    return sorted(spans, key=lambda span: (span.coverage.first_ts, span.coverage.last_ts, span.reader.name))


def survey_files(readers: Sequence[Reader], workers: int, *, quiet: bool) -> dict[Reader, Survey]:
    stop = threading.Event()
    inputs = [file for reader in readers for file in reader.inputs[:1]]
    for file in inputs:
        file.position = 0
    total_bytes = sum(file.size for file in inputs)
    with ThreadPoolExecutor(workers) as pool, progress("Scanning", total_bytes, quiet=quiet) as show_progress:
        try:
            futures = [pool.submit(_survey_file, reader, stop) for reader in readers]
            for future in futures:
                while wait([future], timeout=0.2).not_done:
                    show_progress(sum(file.position for file in inputs), "")
                future.result()
        finally:
            stop.set()
    return {reader: future.result() for reader, future in zip(readers, futures, strict=True)}


def _book_day_keys(rows: Rows) -> Ints:
    return np.asarray(rows["book"] * _MAX_DAYS + rows["ts"] // DAY_NS)


def _sorting(keys: Ints) -> Ints | slice:
    """Returns the index that sorts the keys. Most are sorted already, and a slice copies nothing."""
    return np.argsort(keys, kind="stable") if (keys[1:] < keys[:-1]).any() else slice(None)


def _survey_file(reader: Reader, stop: threading.Event) -> Survey:
    survey: Survey = {}
    chunks, latest_ts, last_ts = reader.scan(), dict[int, int](), 0
    while not stop.is_set() and (rows := next(chunks, None)):
        reader.is_in_time_order &= bool((rows["ts"] >= lag(rows["ts"], last_ts)).all())
        last_ts = rows["ts"][-1]
        rows = take(rows, _sorting(rows["book"].astype(np.min_scalar_type(len(reader.books)))))  # short ones sort fast
        keys = _book_day_keys(rows)
        order = _sorting(keys)
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        ones, ts, steps_ns = np.ones(len(keys), np.int64), rows["ts"][order], _steps_ns(rows, latest_ts)[order]
        counted = ones, rows.get("ends", ones).astype(np.int64), rows.get("volume", 0 * ones).astype(np.float64)
        columns = (
            keys[order][starts],
            *(np.add.reduceat(column[order], starts) for column in counted),
            *(np.add.reduceat(mask, starts, dtype=np.int64) for mask in (steps_ns < 0, steps_ns > 0)),
            np.minimum.reduceat(ts, starts),
            np.maximum.reduceat(ts, starts),
            -np.minimum.reduceat(steps_ns, starts),
        )
        for key, *fields in zip(*(column.tolist() for column in columns), strict=True):
            book_day = reader.books[key // _MAX_DAYS], key % _MAX_DAYS
            survey[book_day] = survey[book_day] + Coverage(*fields) if book_day in survey else Coverage(*fields)
    return survey


def _steps_ns(rows: Rows, latest_ts: dict[int, int]) -> Ints:
    """Returns the time since each book's previous record, for rows sorted by book. `latest_ts` carries over."""
    book, ts = rows["book"], rows["ts"]
    starts = np.flatnonzero(np.diff(book, prepend=-1))
    previous_ts, books = lag(ts, 0), book[starts].tolist()
    previous_ts[starts] = list(map(latest_ts.get, books, ts[starts].tolist()))
    latest_ts.update(zip(books, ts[np.r_[starts[1:], len(ts)] - 1].tolist(), strict=True))
    return np.asarray(ts - previous_ts)
