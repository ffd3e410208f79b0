"""Joining a user's columns to a market's events as of their times, so that no event sees a later row."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from leadline.data.config import DataConfig
from leadline.data.io.row_block import ArrowTable, is_table
from leadline.data.io.text import CsvFile, find_columns
from leadline.data.market import Ints, Market, iso
from leadline.data.user_tables import SYMBOL_COLUMN, blocks_of, carry_bar_opens, open_table, time_parser
from leadline.runtime.messages import LeadlineError, note

Floats = NDArray[np.floating]
_TIME = "ts", "tsrecv", "localtimestamp", "tsevent", "timestamp", "datetime", "time", "(close|open)time", "indexlevel0"
_ROW_NUMBER = r"row|index|Unnamed: 0|"  # what pandas calls an index with no name


class Joined(NamedTuple):
    columns: dict[str, Floats]  # a value for each event, or NaN
    end: int  # the events from here on are later than the table reaches, and hold its last row


def join(source: object, market: Market, what: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Joined:
    """A row with a time is known from that time on. A table with no times has a row for each event."""
    config = market.read_with.data if market.read_with else DataConfig()
    expected = f"A table of {what} has a header that names its columns"
    table = open_table(_as_table(source, what), what, expected, config, _is_header)
    times, numbers = _columns(table, is_wanted)
    if not numbers:
        raise LeadlineError(f"{table}: it has no column of {what} ({', '.join(table.header[:8])}).")
    parse_ts, stamps = time_parser(market, config, "ts"), [np.zeros(0, np.int64)]
    parts: dict[str, list[Floats]] = {name: [] for name in numbers}
    for block in blocks_of(table, times | numbers, what, market):
        stamps += [parse_ts(block)] if times else []
        for name, values in parts.items():
            values.append(block.floats(name))
            block.reject(name, np.abs(values[-1]) > np.float32(1e30), "is infinite, or nearly. Leave such cells empty")
    if not sum(map(len, parts[next(iter(parts))])):
        raise LeadlineError(f"{table}: it has no rows.")
    columns = {name: np.concatenate(parts.pop(name)) for name in numbers}
    ts, count = np.concatenate(stamps), len(next(iter(columns.values())))
    if np.array_equal(ts, market.ts) or (not times and count == len(market)):
        return Joined(columns, len(market))
    if not times:
        raise LeadlineError(
            f"{table}: it has {count:,} rows, and the market {len(market):,} events. Give a row for each event, or a "
            "column ts that says when each row became known."
        )
    first_events = _first_events(ts, market, str(table), what)
    rows = np.searchsorted(first_events, np.arange(len(market)), "right") - 1
    reach_ts = ts[-1] + (int(np.median(np.diff(ts))) if len(ts) > 1 else 0)
    end = max(int(np.searchsorted(market.ts, reach_ts)), min(int(first_events[-1]) + 1, len(market)))
    return Joined({name: as_of(values, rows) for name, values in columns.items()}, end)


def as_of(values: Floats, rows: Ints) -> Floats:
    """Returns these rows, and NaN for the row -1."""
    taken = values[rows]
    taken[rows < 0] = np.nan
    return taken


def _as_table(source: Any, what: str) -> object:
    if isinstance(source, Mapping):
        try:
            return pa.table(dict(source))
        except (pa.ArrowException, TypeError) as error:
            raise LeadlineError(f"These {what} make no table: {error}.") from error
    if not (is_table(source) or isinstance(source, str | os.PathLike)):
        raise LeadlineError(
            f"Give {what} as a pandas, Polars or Arrow table, a dict of columns, or the path of a CSV or Parquet file, "
            f"not as a {type(source).__name__}."
        )
    if hasattr(source, "to_frame"):
        if source.name in (None, ""):
            raise LeadlineError(f"A series of {what} needs a name.")
        return source.to_frame()
    return source


def _is_header(cells: list[str]) -> bool:
    return any(re.match(r"[^\W\d]", cell) for cell in cells) and not cells[0].startswith("#")


def _columns(table: CsvFile | ArrowTable, is_wanted: Callable[[str], bool]) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the columns that make the time, and those of numbers."""
    header = [name.strip() for name in table.header]
    times = find_columns(header, {"ts": _TIME, "date": ("date",)})
    if "ts" not in times and isinstance(table, CsvFile) and not header[0] and "-" in "".join(table.first_row[:1]):
        times["ts"] = 0  # pandas' index of times
    if "ts" not in times and "date" in times:
        times = {"ts": times["date"]}
    others = {*times.values(), *find_columns(header, SYMBOL_COLUMN).values()}
    named = [(name, at) for at, name in enumerate(header) if at not in others and not re.fullmatch(_ROW_NUMBER, name)]
    named = [(name, at) for name, at in named if is_wanted(name)]
    if repeated := [name for name, count in Counter([*times, *(name for name, _ in named)]).items() if count > 1]:
        raise LeadlineError(f"{table}: two columns are named {repeated[0]!r}. Rename one.")
    return times, dict(named)


def _first_events(ts: Ints, market: Market, where: str, what: str) -> Ints:
    """Returns the first event that knows each row."""
    if (is_earlier := np.diff(ts) < 0).any():
        row = int(is_earlier.argmax()) + 1
        raise LeadlineError(
            f"{where}: its times are not in order: row {row + 1:,} is at {iso(ts[row])}, after one at "
            f"{iso(ts[row - 1])}. Sort it by time."
        )
    if (is_early := carry_bar_opens(ts, market)).any():
        note(f"The bar files stamp each bar's open, and so may the {what}, so each row counts from that bar's close.")
        ts = np.maximum.accumulate(ts + is_early * market.bar_shift_ns)
    first = np.searchsorted(market.ts, ts)
    if first[0] == len(market):
        raise LeadlineError(
            f"{where}: it starts at {iso(ts[0])}, after the market's last event at {iso(market.ts[-1])}. Times with no "
            "zone are UTC, unless data.timezone says otherwise."
        )
    if np.diff(ts).all() or (is_early.any() and np.diff(ts - is_early * market.bar_shift_ns).all()):
        return first
    # Rows may share a time as the market's events do. They are then those events' rows, counted from the last.
    rows_left = np.searchsorted(ts, ts, "right") - np.arange(len(ts))
    own = np.searchsorted(market.ts, ts, "right") - rows_left
    if (is_repeated := (own < first) & (rows_left > 1)).any():
        raise LeadlineError(
            f"{where}: it has more than one row at {iso(ts[is_repeated.argmax()])}. Keep one for each time, or give "
            "one for each event."
        )
    return np.maximum(own, first)
