"""Records as columns, and the steps on them that feeds share."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import LEVELS, MISSING, PRICES, SIZES, Ints, Mask
from leadline.data.stats import ReadStats
from leadline.runtime.errors import LeadlineError

Rows = dict[str, NDArray[Any]]  # columns of one length

MAX_UPDATE_RECORDS = 2_000_000


def length(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def take(rows: Rows, which: slice | Mask | Ints) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def join(first: Rows, second: Rows) -> Rows:
    if not length(first):
        return second
    return {name: np.concatenate([first[name], column]) for name, column in second.items()}


def following(column: NDArray[Any], last: int) -> NDArray[Any]:
    """Each row's successor, and `last` for the final row."""
    return np.concatenate([column[1:], np.array([last], column.dtype)])


def preceding(column: NDArray[Any], first: int) -> NDArray[Any]:
    return np.concatenate([np.array([first], column.dtype), column[:-1]])


def latest(values: NDArray[Any], tells: Mask, before: int) -> NDArray[Any]:
    """For each row, the value of the last row up to it that `tells` marks, or `before`."""
    at = np.maximum.accumulate(np.where(tells, np.arange(len(tells)), -1))
    return np.where(at < 0, before, values[at])


def whole_updates(chunks: Iterable[Rows], mark: Callable[[Rows], Rows], stats: ReadStats) -> Iterator[Rows]:
    """Recut chunks so that each stops at the end of an update.

    `mark` returns more columns, `ends` among them, and may look one row ahead to do so.
    """
    held: Rows = {}
    for chunk in chunks:
        rows = join(held, chunk)
        marks = mark(rows)
        cut = _through_last(marks["ends"][:-1])
        held = take(rows, slice(cut, None))
        if length(held) > MAX_UPDATE_RECORDS:
            raise LeadlineError(
                f"One update has more than the limit of {MAX_UPDATE_RECORDS:,} records. Check the time column."
            )
        if cut:
            yield take(rows | marks, slice(cut))
    if held:
        marks = mark(held)
        cut = _through_last(marks["ends"])
        stats.dropped["unfinished_update"] += int(cut < len(marks["ends"]))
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
    present = (prices != MISSING) & (sizes > 0)
    out = np.zeros((len(levels), 4, LEVELS), np.int64)
    np.multiply(prices, present, out=out[:, PRICES, : levels.shape[2]])
    np.multiply(sizes, present, out=out[:, SIZES, : levels.shape[2]])
    return out
