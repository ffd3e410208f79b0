"""Decoding many files in parallel, and merging their records by time into one stream that has each record once."""

import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from leadline.data.events import ReadStats, Updates
from leadline.data.market import MISSING, NANO, Ints, Trades, iso
from leadline.data.selection import MAX_DAYS, Coverage, Survey, book_day_keys, contract_of, total_coverage
from leadline.data.vendors.databento import is_live
from leadline.data.vendors.reader import Reader, Rows, concat, lag, row_count, take
from leadline.runtime.messages import LeadlineError

_MAX_STEP_BACK_NS = 60 * NANO
_DIGEST_COLUMNS = "price", "size", "action", "side", "order_id", "sequence", "levels", "bars", "last_id"


@dataclass(frozen=True)
class FileSpan:
    """A run of consecutive days from one reader."""

    reader: Reader
    survey: Survey
    coverage: Coverage


def spans_by_time(surveys: Mapping[Reader, Survey]) -> list[FileSpan]:
    """Return the files as spans. A file is one span, unless another file has days that fall in a gap of it."""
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


def merged_rows(
    spans: Sequence[FileSpan], size_decimals: int, workers: int, scratch: Path, stats: ReadStats
) -> Generator[Rows]:
    """Yield rows whose times never decrease, with `roll` set where a new contract begins."""
    contracts: dict[tuple[str, str], int] = {}
    last_contract = None
    overlaps = _OverlapFilter(spans, stats)
    with closing(read_ahead([_decode(span, size_decimals) for span in spans], workers, scratch)) as streams:
        for span, chunks in zip(spans, streams, strict=True):
            by_book = np.array([contracts.setdefault(contract_of(book), len(contracts)) for book in span.reader.books])
            for rows in overlaps.new_rows(span, chunks):
                contract = by_book[rows.pop("book")]
                rows["roll"] = contract != lag(contract, contract[0] if last_contract is None else last_contract)
                last_contract = contract[-1]
                stats.counts["times_moved_forward"] += int(np.count_nonzero(rows.pop("late")))
                yield rows


def _decode(span: FileSpan, size_decimals: int) -> Iterator[Rows]:
    """Decode a span. A record stamped before the previous one cannot have been known sooner, so it takes its time."""
    reader, last_ts = span.reader, 0
    wanted = np.array([reader.book_index(book) * MAX_DAYS + day for book, day in span.survey])
    for rows in reader.decode(lambda rows: np.isin(book_day_keys(rows), wanted), size_decimals):
        ts = rows["ts"]
        known_ts = np.maximum.accumulate(np.maximum(ts, last_ts))
        newest_first = np.count_nonzero(ts[1:] < ts[:-1]) > max(int(np.count_nonzero(ts[1:] > ts[:-1])), 5)
        too_early = known_ts - ts > (0 if reader.kind == "bars" or newest_first else _MAX_STEP_BACK_NS)
        if too_early.any():
            raise LeadlineError(
                f"{reader.name}: time runs backwards, from {iso(known_ts[too_early][0])} to {iso(ts[too_early][0])}. "
                "Sort the rows by time, oldest first."
            )
        last_ts = known_ts[-1]
        yield rows | {"ts": known_ts, "late": known_ts != ts}


class _OverlapFilter:
    """Drops the start of each span, as far as earlier spans have covered it, and checks that it was a repeat."""

    def __init__(self, spans: Sequence[FileSpan], stats: ReadStats) -> None:
        self._stats, self._is_single = stats, len(spans) == 1
        self._latest: Rows = {}  # the rows so far that share the latest time
        # For each time at which an overlap can start or stop: the count and checksum of the rows before it.
        self._times = np.unique([ts for span in spans for ts in (span.coverage.first_ts + 1, span.coverage.last_ts)])
        self._sums_before = np.zeros((len(self._times), 2), np.int64)

    def new_rows(self, span: FileSpan, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in filter(row_count, self._trim(span, iter(chunks)) if self._latest else chunks):
            if not self._is_single:
                ts = rows["ts"]
                self._sums_before += _running_sums(rows)[np.searchsorted(ts, self._times)]
                tail = take(rows, slice(np.searchsorted(ts, ts[-1]), None))
                self._latest = concat(self._latest, tail) if self._latest and self._latest["ts"][0] == ts[-1] else tail
            yield rows

    def _trim(self, span: FileSpan, chunks: Iterator[Rows]) -> Iterator[Rows]:
        last_ts, first_ts = self._latest["ts"][0], span.coverage.first_ts
        overlap = np.array([first_ts + 1, max(min(span.coverage.last_ts, last_ts), first_ts + 1)])
        unmatched = np.diff(self._sums_before[np.searchsorted(self._times, overlap)], axis=0)
        pending: Rows = {}
        for rows in chunks:
            self._stats.drop("overlap", rows["ts"] < last_ts)
            unmatched -= np.diff(_running_sums(rows)[np.searchsorted(rows["ts"], overlap)], axis=0)
            pending = concat(pending, take(rows, slice(np.searchsorted(rows["ts"], last_ts), None)))
            if row_count(pending) and pending["ts"][-1] > last_ts:
                break
        ties = take(pending, slice(np.searchsorted(pending["ts"], last_ts, "right"))) if row_count(pending) else {}
        repeated = _count_repeated(self._latest, ties)
        if unmatched.any() or (first_ts < last_ts and row_count(ties) and not repeated):
            self._report_mismatch(span, overlap[1])
        if first_ts < last_ts:
            repeated = min(row_count(ties), row_count(self._latest))
        self._stats.dropped["overlap"] += repeated
        yield take(pending, slice(repeated, None))
        yield from chunks

    def _report_mismatch(self, span: FileSpan, until: int) -> None:
        problem = f"overlaps another file from {iso(span.coverage.first_ts)} to {iso(until)}, and their records differ"
        if any(book.guessed for book, _ in span.survey):
            raise LeadlineError(
                f"{span.reader.name} {problem}. If they are of two instruments, give only one, or choose a file's "
                "name with --symbol. Otherwise cut the overlap from one of them."
            )
        self._stats.warnings.append(f"{Path(span.reader.name).name} {problem}. Its records there were dropped.")


def _running_sums(rows: Rows) -> Ints:
    """Return a running count and checksum, [rows + 1, 2], without snapshots, which differ between downloads."""
    live = is_live(rows["flags"]) if "flags" in rows else ~rows.get("snapshot", np.zeros(row_count(rows), bool))
    cells = rows["levels"][:, :, 0] if "levels" in rows else rows["bars"] if "bars" in rows else rows["price"][:, None]
    sums = np.zeros((row_count(rows) + 1, 2), np.int64)
    np.cumsum(np.stack([live, live * (cells.sum(axis=1) + rows["ts"])], axis=1), axis=0, out=sums[1:])
    return sums


def _count_repeated(before: Rows, after: Rows) -> int:
    """Return how many of the first rows of `after` repeat rows of `before`. All share one time."""
    if not row_count(after):
        return 0
    old, new = _digests(before), _digests(after)
    for start in np.flatnonzero(old == new[0]):
        count = min(len(old) - int(start), len(new))
        if np.array_equal(old[start : start + count], new[:count]):
            return count
    return 0


def _digests(rows: Rows) -> Ints:
    columns = [rows[name].reshape(row_count(rows), -1).astype(np.int64) for name in _DIGEST_COLUMNS if name in rows]
    cells = np.column_stack(columns)
    digests: Ints = cells @ (np.random.default_rng(0).integers(2**62, size=cells.shape[1]) * 2 + 1)  # wraps round
    return digests


def join_trades(batches: Iterable[Updates], chunks: Iterator[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """Add separate trades, with `side`, `price` and `size`, each to the first update at or after its time."""
    pending: Rows = {}
    last_ts = -1
    for updates in batches:
        ts = updates.ts
        while not (row_count(pending) and pending["ts"][-1] > ts[-1]) and (rows := next(chunks, None)):
            pending = concat(pending, rows)
        if row_count(pending):
            due = int(np.searchsorted(pending["ts"], ts[-1], "right"))
            rows, pending = take(pending, slice(due)), take(pending, slice(due, None))
            update = np.searchsorted(ts, rows["ts"])
            # Before the first book, or in a gap between two, nobody can say which book a trade met.
            no_book = ((ts - lag(ts, last_ts) > gap_ns) | updates.breaks)[update] & (rows["ts"] < ts[update])
            faults = {"empty_trade": (rows["price"] == MISSING) | (rows["size"] == 0), "trade_without_book": no_book}
            trades = Trades(update, rows["price"], rows["size"], rows["side"])
            kept = stats.drop_faulty(np.ones(due, dtype=bool), faults)
            stats.count("trades_between_updates", kept & (rows["ts"] < ts[update]))
            updates = replace(updates, trades=trades.where(kept))
        last_ts = ts[-1]
        yield updates
    stats.dropped["trade_without_book"] += row_count(pending) + sum(map(row_count, chunks))


def read_ahead(streams: Sequence[Iterator[Rows]], workers: int, scratch: Path) -> Generator[Iterator[Rows]]:
    """Yield the streams in order while threads run the next few. Those wait on disk, which bounds the memory."""
    if workers == 1 or len(streams) < 2:
        yield from streams
        return
    stop = threading.Event()
    with ThreadPoolExecutor(workers) as pool:
        try:
            ahead = deque(_Spool(stream, pool, stop, scratch) for stream in streams[1:workers])
            yield streams[0]
            for index in range(1, len(streams)):
                if index + workers - 1 < len(streams):
                    ahead.append(_Spool(streams[index + workers - 1], pool, stop, scratch))
                yield ahead.popleft().chunks()
        finally:
            stop.set()


class _Spool:
    """Writes a stream to a temporary file until its turn comes, and from then on passes it through."""

    def __init__(self, chunks: Iterator[Rows], pool: ThreadPoolExecutor, stop: threading.Event, scratch: Path) -> None:
        self._chunks, self._stop = chunks, stop
        self._is_due = False
        self._names: list[list[str]] = []
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._filling = pool.submit(self._fill)

    def __del__(self) -> None:
        self._file.close()

    def _fill(self) -> None:
        while not (self._is_due or self._stop.is_set()) and (rows := next(self._chunks, None)):
            for column in rows.values():
                np.save(self._file, column)
            self._names.append(list(rows))

    def chunks(self) -> Iterator[Rows]:
        self._is_due = True
        self._filling.result()
        self._file.seek(0)
        for names in self._names:
            yield {name: np.load(self._file) for name in names}
        self._file.close()
        yield from self._chunks
