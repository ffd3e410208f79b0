"""Joining the records of many files into one stream in the order of time, each record once."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from leadline.data.market import NANO, Ints, iso
from leadline.data.stats import ReadStats
from leadline.data.vendors.databento import F_SNAPSHOT
from leadline.data.vendors.futures import contract_of
from leadline.data.vendors.parallel import read_ahead
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.rows import Rows, join, length, preceding, take
from leadline.data.vendors.survey import DAYS, Extent, Survey, day_keys
from leadline.runtime.errors import LeadlineError

_MAX_STEP_BACK_NS = 60 * NANO
_COMPARED = "price", "size", "action", "side", "order_id", "sequence", "levels", "bars", "last_id"


@dataclass(frozen=True)
class Piece:
    """Consecutive days of one reader."""

    reader: Reader
    places: Survey
    extent: Extent


def pieces_in_order(surveys: Mapping[Reader, Survey]) -> list[Piece]:
    """A file is one piece, unless another file has days that fall in a hole of it."""
    rank = {day: index for index, day in enumerate(sorted({day for own in surveys.values() for _, day in own}))}
    pieces = []
    for reader, survey in surveys.items():
        runs: dict[int, Survey] = {}
        own_rank = {day: index for index, day in enumerate(sorted({day for _, day in survey}))}
        for (book, day), extent in survey.items():
            runs.setdefault(rank[day] - own_rank[day], {})[book, day] = extent
        pieces += [Piece(reader, run, sum(run.values(), Extent())) for run in runs.values()]
    # Of two that start together the shorter goes first: it may hold the start of an instant that the other lacks.
    return sorted(pieces, key=lambda piece: (piece.extent.first_ts, piece.extent.last_ts, piece.reader.name))


def merged_rows(
    pieces: Sequence[Piece], size_decimals: int, workers: int, scratch: Path, stats: ReadStats
) -> Generator[Rows]:
    """Rows whose times never fall, with `roll` set where a new contract begins."""
    contracts: dict[tuple[str, str], int] = {}
    contract, seam = None, _Seam(pieces, stats)
    with closing(
        read_ahead([partial(_decoded, piece, size_decimals) for piece in pieces], workers, scratch)
    ) as streams:
        for piece, chunks in zip(pieces, streams, strict=True):
            numbers = np.array([contracts.setdefault(contract_of(book), len(contracts)) for book in piece.reader.books])
            for rows in seam.fresh(piece, chunks):
                own = numbers[rows.pop("book")]
                rows["roll"] = own != preceding(own, own[0] if contract is None else contract)
                contract = own[-1]
                stats.counts["times_moved_forward"] += int(np.count_nonzero(rows.pop("late")))
                yield rows


def _decoded(piece: Piece, size_decimals: int) -> Iterator[Rows]:
    """A record stamped before its forerunner cannot have been known before it, so it takes that one's time."""
    reader, now = piece.reader, 0
    wanted = np.array([reader.number(book) * DAYS + day for book, day in piece.places])
    for rows in reader.rows(lambda rows: np.isin(day_keys(rows), wanted), size_decimals):
        ts = rows["ts"]
        known = np.maximum.accumulate(np.maximum(ts, now))
        newest_first = np.count_nonzero(ts[1:] < ts[:-1]) > max(int(np.count_nonzero(ts[1:] > ts[:-1])), 5)
        if (far := known - ts > (0 if reader.feed == "bars" or newest_first else _MAX_STEP_BACK_NS)).any():
            raise LeadlineError(
                f"{reader.name}: time runs backwards, from {iso(known[far][0])} to {iso(ts[far][0])}. "
                "Sort the rows by time, oldest first."
            )
        now = known[-1]
        yield rows | {"ts": known, "late": known != ts}


class _Seam:
    """Drops the start of each piece, as far as earlier pieces have covered it, and checks that it was a repeat."""

    def __init__(self, pieces: Sequence[Piece], stats: ReadStats) -> None:
        self._stats, self._alone = stats, len(pieces) == 1
        self._last: Rows = {}  # the rows so far that share the latest time
        # For each time at which an overlap can start or stop: the count and checksum of the rows before it.
        self._times = np.unique([ts for own in pieces for ts in (own.extent.first_ts + 1, own.extent.last_ts)])
        self._before = np.zeros((len(self._times), 2), np.int64)

    def fresh(self, piece: Piece, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in self._trimmed(piece, iter(chunks)) if self._last else chunks:
            if length(rows) and not self._alone:
                ts = rows["ts"]
                self._before += _running_sums(rows)[np.searchsorted(ts, self._times)]
                tail = take(rows, slice(np.searchsorted(ts, ts[-1]), None))
                self._last = join(self._last, tail) if self._last and self._last["ts"][0] == ts[-1] else tail
            if length(rows):
                yield rows

    def _trimmed(self, piece: Piece, chunks: Iterator[Rows]) -> Iterator[Rows]:
        now, first_ts = self._last["ts"][0], piece.extent.first_ts
        inside = np.array([first_ts + 1, max(min(piece.extent.last_ts, now), first_ts + 1)])
        unmatched = np.diff(self._before[np.searchsorted(self._times, inside)], axis=0)
        held: Rows = {}
        for rows in chunks:
            self._stats.drop("overlap", rows["ts"] < now)
            unmatched -= np.diff(_running_sums(rows)[np.searchsorted(rows["ts"], inside)], axis=0)
            held = join(held, take(rows, slice(np.searchsorted(rows["ts"], now), None)))
            if length(held) and held["ts"][-1] > now:
                break
        ties = take(held, slice(np.searchsorted(held["ts"], now, "right"))) if length(held) else {}
        repeated = _repeated(self._last, ties)
        if unmatched.any() or (first_ts < now and length(ties) and not repeated):
            self._report(piece, inside[1])
        if first_ts < now:
            repeated = min(length(ties), length(self._last))
        self._stats.dropped["overlap"] += repeated
        yield take(held, slice(repeated, None))
        yield from chunks

    def _report(self, piece: Piece, until: int) -> None:
        problem = f"overlaps another file from {iso(piece.extent.first_ts)} to {iso(until)}, and their records differ"
        if any(book.guessed for book, _ in piece.places):
            raise LeadlineError(
                f"{piece.reader.name} {problem}. If they are of two instruments, give only one, or choose a file's "
                "name with --symbol. Otherwise cut the overlap from one of them."
            )
        self._stats.warnings.append(f"{Path(piece.reader.name).name} {problem}. Its own were dropped there.")


def _running_sums(rows: Rows) -> Ints:
    """[rows + 1, 2]: a count and a checksum. Snapshots are left out, since each download brings its own."""
    live = rows["flags"] & F_SNAPSHOT == 0 if "flags" in rows else ~rows.get("snapshot", np.zeros(length(rows), bool))
    cells = rows["levels"][:, :, 0] if "levels" in rows else rows["bars"] if "bars" in rows else rows["price"][:, None]
    sums = np.zeros((length(rows) + 1, 2), np.int64)
    np.cumsum(np.stack([live, live * (cells.sum(axis=1) + rows["ts"])], axis=1), axis=0, out=sums[1:])
    return sums


def _repeated(before: Rows, after: Rows) -> int:
    """How many of the first rows of `after` repeat rows of `before`. All share one time."""
    if not length(after):
        return 0
    old, new = _digests(before), _digests(after)
    for start in np.flatnonzero(old == new[0]):
        count = min(len(old) - int(start), len(new))
        if np.array_equal(old[start : start + count], new[:count]):
            return count
    return 0


def _digests(rows: Rows) -> Ints:
    cells = np.column_stack(
        [rows[name].reshape(length(rows), -1).astype(np.int64) for name in _COMPARED if name in rows]
    )
    digests: Ints = cells @ (np.random.default_rng(0).integers(2**62, size=cells.shape[1]) * 2 + 1)  # wraps round
    return digests
