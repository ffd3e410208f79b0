"""What a vendor's reader offers, and the steps that readers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from leadline.data.events import Tally, Updates
from leadline.data.market import LEVELS, MISSING, NANO, PRICES, SIZES, Ints, Mask, iso
from leadline.runtime.errors import LeadlineError

Rows = dict[str, NDArray[Any]]  # columns of one length

_MAX_STEP_BACK_NS = 60 * NANO


class Book(NamedTuple):
    """One venue's book of one instrument."""

    symbol: str
    instrument_id: int | None = None
    publisher: int | None = None


@dataclass(frozen=True)
class Extent:
    records: int
    first_ts: int
    last_ts: int

    def __add__(self, other: "Extent") -> "Extent":
        first, last = min(self.first_ts, other.first_ts), max(self.last_ts, other.last_ts)
        return Extent(self.records + other.records, first, last)


class Reader(ABC):
    """One file, or the few that only make sense together."""

    paths: tuple[Path, ...]
    format: str  # as shown to the user; known after the survey
    schema: str  # readers join into one market only if this is the same

    @abstractmethod
    def survey(self) -> dict[Book, Extent]:
        """A quick first pass: which books are here."""

    @classmethod
    @abstractmethod
    def updates(cls, readers: Sequence[Self], books: Set[Book], tally: Tally) -> Generator[Updates]:
        """The updates of `books`, from readers given in the order of time."""


class Clock:
    """Keeps time from running backwards. A record stamped early cannot have been known before its forerunner."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._now = 0

    def advance(self, path: Path, ts: Ints, may_be_old: Mask | bool = False) -> Ints:
        known: Ints = np.maximum.accumulate(np.maximum(ts, self._now))
        if (far := (known - ts > _MAX_STEP_BACK_NS) & np.logical_not(may_be_old)).any():
            raise LeadlineError(
                f"{path}: time runs backwards, from {iso(known[far][0])} to {iso(ts[far][0])}. "
                "Sort the rows by time, oldest first."
            )
        self._tally.counts["times_moved_forward"] += int(np.count_nonzero(known != ts))
        self._now = known[-1]
        return known


def take(rows: Rows, which: slice | Mask) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def join(first: Rows, second: Rows) -> Rows:
    return {name: np.concatenate([first[name], column]) for name, column in second.items()} if first else second


def following(column: NDArray[Any], last: int) -> NDArray[Any]:
    """Each row's successor, and `last` for the final row."""
    return np.concatenate([column[1:], np.array([last], column.dtype)])


def whole_updates(chunks: Iterable[Rows], mark: Callable[[Rows], Rows], tally: Tally) -> Iterator[Rows]:
    """Recut chunks so that each stops at the end of an update.

    `mark` returns more columns, `ends` among them, and may look one row ahead to do so.
    """
    held: Rows = {}
    for chunk in chunks:
        rows = join(held, chunk)
        marks = mark(rows)
        cut = _through_last(marks["ends"][:-1])
        held = take(rows, slice(cut, None))
        if cut:
            yield take(rows | marks, slice(cut))
    if held:
        marks = mark(held)
        cut = _through_last(marks["ends"])
        tally.dropped["unfinished_update"] += int(cut < len(marks["ends"]))
        if cut:
            yield take(held | marks, slice(cut))


def _through_last(ends: Mask) -> int:
    return len(ends) - int(ends[::-1].argmax()) if ends.any() else 0


def update_of_row(ends: Mask) -> Ints:
    return np.cumsum(ends) - ends


def any_in_update(flag: Mask, ends: Mask) -> Mask:
    return np.diff(np.cumsum(flag)[ends], prepend=0) > 0


def ten_levels(levels: Ints) -> Ints:
    """Pad [rows, 4, depth] to ten levels, and zero those that lack a price or a size."""
    prices, sizes = levels[:, PRICES], levels[:, SIZES]
    present = (prices != MISSING) & (sizes != MISSING) & (sizes > 0)
    out = np.zeros((len(levels), 4, LEVELS), np.int64)
    np.multiply(prices, present, out=out[:, PRICES, : levels.shape[2]])
    np.multiply(sizes, present, out=out[:, SIZES, : levels.shape[2]])
    return out
