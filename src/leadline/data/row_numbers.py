"""Checking the index of pandas on a table that has a row for each event, and no times.

Such rows are matched to the events by position. After `diff(5).dropna()` that would show each event a later one's row.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.clock import UNIT_DECIMALS
from leadline.data.market import Market
from leadline.runtime.messages import LeadlineError

RowNumbers = NDArray[Any] | range
_ADVICE = "or give each row its time in a column ts. Only if the rows are the events', use reset_index(drop=True)."


def numbers_of(source: Any) -> RowNumbers:
    """Returns the index of a pandas object if it numbers the rows, and else none."""
    if not hasattr(source, "rename_axis") or source.index.dtype.kind not in "iu" or not source.index.is_unique:
        return range(0)
    index = source.index
    return range(index.start, index.stop, index.step) if hasattr(index, "step") else np.asarray(index)


def numbers_in(metadata: Mapping[bytes, bytes], rows: int) -> RowNumbers:
    """Returns an index that is a range, which Arrow and Parquet keep in their metadata and not as a column."""
    for index in json.loads(metadata.get(b"pandas", b"{}")).get("index_columns", ()):
        if isinstance(index, dict) and len(numbers := range(index["start"], index["stop"], index["step"])) == rows:
            return numbers
    return range(0)


def numbered_like(market: Market, source: object) -> Market:
    """Returns the market, knowing its first event's row if each row of a frame became an event."""
    if len(numbers := numbers_of(source)) != len(market):
        return market
    return replace(market, first_rows=(int(numbers[0]),)).with_cached(market.cached_features, market.read_with)


def require_order(numbers: RowNumbers, where: object) -> None:
    if not _rise(numbers):
        raise LeadlineError(f"{where}: its index is out of order, so its rows may be too. Sort it, {_ADVICE}")


def require_same_start(numbers: RowNumbers, market: Market, where: object) -> None:
    """A whole market that was read from files has no numbers to compare, and there the count of rows must do."""
    if not (known := market.first_rows) or len(numbers) != len(market):
        return
    own_time = (int(market.ts[0]) // 10**decimals for decimals in UNIT_DECIMALS.values())  # an index may count time
    if int(numbers[0]) not in (0, *known, *own_time) and _rise(numbers):
        raise LeadlineError(
            f"{where}: its index starts at {int(numbers[0]):,}, and the market at row {known[0]:,}, so each event "
            f"would get another's row. Cut both to the same rows, {_ADVICE}"
        )


def _rise(numbers: RowNumbers) -> bool:
    return numbers.step > 0 if isinstance(numbers, range) else bool((numbers[1:] > numbers[:-1]).all())
