"""Records as a dictionary of columns, and the operations on them that the readers share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import LEVELS, MISSING, PRICES, SIZES, Ints, Mask
from leadline.data.stats import ReadStats
from leadline.runtime.errors import LeadlineError

Rows = dict[str, NDArray[Any]]  # columns of one length

MAX_UPDATE_RECORDS = 2_000_000


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def take(rows: Rows, which: slice | Mask | Ints) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def concat(first: Rows, second: Rows) -> Rows:
    if not row_count(first):
        return second
    return {name: np.concatenate([first[name], column]) for name, column in second.items()}


def lead(column: NDArray[Any], last: int) -> NDArray[Any]:
    """Return each row's next value, and `last` for the final row."""
    return np.concatenate([column[1:], np.array([last], column.dtype)])


def lag(column: NDArray[Any], first: int) -> NDArray[Any]:
    """Return each row's previous value, and `first` for the first row."""
    return np.concatenate([np.array([first], column.dtype), column[:-1]])


def last_of_run(column: Ints) -> Mask:
    """Mark the last row of each run of equal values, which must not be negative."""
    return np.asarray(lead(column, -1) != column)


def forward_fill(values: NDArray[Any], valid: Mask, initial: int) -> NDArray[Any]:
    """Return for each row the value of the last `valid` row up to it, or `initial` if there is none."""
    index = np.maximum.accumulate(np.where(valid, np.arange(len(valid)), -1))
    return np.where(index < 0, initial, values[index])


def whole_updates(chunks: Iterable[Rows], mark: Callable[[Rows], Rows], stats: ReadStats) -> Iterator[Rows]:
    """Recut chunks so that each stops at the end of an update.

    `mark` returns more columns, and may look one row ahead. Its `ends` marks the last row of each update.
    """
    pending: Rows = {}
    for chunk in chunks:
        rows = concat(pending, chunk)
        marks = mark(rows)
        cut = _last_end(marks["ends"][:-1])
        pending = take(rows, slice(cut, None))
        if row_count(pending) > MAX_UPDATE_RECORDS:
            raise LeadlineError(
                f"One update has more than the limit of {MAX_UPDATE_RECORDS:,} records. Check the time column."
            )
        if cut:
            yield take(rows | marks, slice(cut))
    if pending:
        marks = mark(pending)
        cut = _last_end(marks["ends"])
        stats.dropped["unfinished_update"] += int(cut < len(marks["ends"]))
        if cut:
            yield take(pending | marks, slice(cut))


def _last_end(ends: Mask) -> int:
    """Return how many rows there are up to the end of the last update."""
    return len(ends) - int(ends[::-1].argmax()) if ends.any() else 0


def update_of_row(ends: Mask) -> Ints:
    return np.cumsum(ends) - ends


def any_in_update(flag: Mask, ends: Mask) -> Mask:
    return np.diff(np.cumsum(flag)[ends], prepend=0) > 0


def pad_levels(levels: Ints) -> Ints:
    """Pad [rows, 4, depth] to ten levels, and zero those that lack a price or a size."""
    prices, sizes = levels[:, PRICES], levels[:, SIZES]
    present = (prices != MISSING) & (sizes > 0)
    out = np.zeros((len(levels), 4, LEVELS), np.int64)
    np.multiply(prices, present, out=out[:, PRICES, : levels.shape[2]])
    np.multiply(sizes, present, out=out[:, SIZES, : levels.shape[2]])
    return out
