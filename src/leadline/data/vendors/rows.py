"""Records as a dictionary of columns, and the operations on them that the readers share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import LEVELS, MISSING, PRICES, SIZES, Ints, Mask

Rows = dict[str, NDArray[Any]]  # columns of one length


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


def pad_levels(levels: Ints) -> Ints:
    """Pad [rows, 4, depth] to ten levels, and zero those that lack a price or a size."""
    prices, sizes = levels[:, PRICES], levels[:, SIZES]
    present = (prices != MISSING) & (sizes > 0)
    out = np.zeros((len(levels), 4, LEVELS), np.int64)
    np.multiply(prices, present, out=out[:, PRICES, : levels.shape[2]])
    np.multiply(sizes, present, out=out[:, SIZES, : levels.shape[2]])
    return out
