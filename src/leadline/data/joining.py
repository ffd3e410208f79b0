"""Joining a user's columns to a market's events as of their times, so that no event sees a later row."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadline.data import row_numbers
from leadline.data.config import DataConfig
from leadline.data.io.row_block import ArrowTable, is_table
from leadline.data.io.text import CsvFile, find_columns, normalise_name
from leadline.data.market import Ints, Market, iso
from leadline.data.user_tables import (
    SYMBOL_COLUMN,
    blocks_of,
    carry_bar_opens,
    open_table,
    table_of_columns,
    time_parser,
)
from leadline.runtime.messages import LeadlineError, note

Floats = NDArray[np.floating]
_TIME = (  # those that say when a row was known come first
    *("ts", "tsrecv", "localtimestamp", "closetime", "tsevent", "timestamp(utc)?", "datetime(utc)?", "time(utc)?"),
    *("opentime", "indexlevel0"),
)
_UNNAMED = "", "Unnamed: 0"
_CSV_INDEX = "Unnamed: 0"  # no column of numbers has this name
_ROW_NUMBERS = "row", "index"  # what an index of pandas may be called


class Joined(NamedTuple):
    columns: dict[str, Floats]  # a value for each event, or NaN
    ts: Ints  # of the rows, unless there is one for each event
    first_events: Ints  # that know each of those rows
    metadata: Mapping[bytes, bytes]  # of an Arrow table, or of a Parquet or Feather file


def join(source: object, market: Market, what: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Joined:
    """A row with a time is known from that time on. A table with no times has a row for each event."""
    config = market.read_with.data if market.read_with else DataConfig()
    expected = f"A table of {what} has a header that names its columns"
    table = open_table(_as_table(source, market, what), what, expected, config, _is_header_with_time, _is_header)
    ts, columns = _read(table, market, config, what, is_wanted)
    count, none, blank = _row_count(columns), np.zeros(0, np.int64), ""
    if not len(ts) and isinstance(table, CsvFile) and count < len(market):
        # Rows of missing values look like a spreadsheet's padding. They count where that gives a row for each event.
        _, padded = _read(replace(table, keeps_blank_rows=True), market, config, what, is_wanted)
        if _row_count(padded) == len(market):
            columns, count = padded, len(market)
        elif _row_count(padded) > count:
            blank = f" With its empty lines it has {_row_count(padded):,}."
    metadata = (table.metadata if isinstance(table, ArrowTable) else None) or {}
    if not len(ts):
        _require_own_rows(row_numbers.numbers_in(metadata, count), market, table)
    if np.array_equal(ts, market.ts) or (not len(ts) and count == len(market)):
        return Joined(columns, none, none, metadata)
    if not len(ts):
        raise LeadlineError(
            f"{table}: it has {count:,} rows, and the market {len(market):,} events.{blank} Give a row for each event, "
            "or a column ts that says when each row became known."
        )
    first_events = _first_events(ts, market, str(table), what)
    rows = np.searchsorted(first_events, np.arange(len(market)), "right") - 1
    return Joined({name: as_of(values, rows) for name, values in columns.items()}, ts, first_events, metadata)


def as_of(values: Floats, rows: Ints) -> Floats:
    """Returns these rows, and NaN for the row -1."""
    taken = values[rows]
    taken[rows < 0] = np.nan
    return taken


def _row_count(columns: Mapping[str, Floats]) -> int:
    return len(next(iter(columns.values())))


def _require_own_rows(numbers: row_numbers.RowNumbers, market: Market, where: object) -> None:
    row_numbers.require_order(numbers, where)
    row_numbers.require_same_start(numbers, market, where)


def _as_table(source: Any, market: Market, what: str) -> object:
    if isinstance(source, Mapping):
        for name, column in () if _find_times(list(source)) else source.items():
            _require_own_rows(row_numbers.numbers_of(column), market, f"The column {name!r}")
        source = table_of_columns(source, what)
    if not (is_table(source) or isinstance(source, str | os.PathLike)):
        raise LeadlineError(
            f"Give {what} as a pandas, Polars or Arrow table, a dict of columns, or the path of a CSV or Parquet file, "
            f"not as a {type(source).__name__}."
        )
    if hasattr(source, "to_frame") and not hasattr(source, "columns"):
        if source.name in (None, ""):
            raise LeadlineError(f"A series of {what} needs a name.")
        source = source.to_frame()
    if (
        hasattr(source, "rename_axis")
        and source.index.dtype.kind == "M"
        and not _find_times([source.index.name, *source])
    ):
        return source.rename_axis("ts")
    return source


def _is_header(cells: list[str]) -> bool:
    return any(re.search("[a-df-z]|^e", cell.lower()) or not cell.isascii() for cell in cells) and cells[0][:1] != "#"


def _is_header_with_time(cells: list[str]) -> bool:
    """Tells the header from a title above it, which any other words would pass for."""
    return len(cells) > 1 and bool(_find_times(cells)) and all(_is_header([cell]) for cell in cells if cell)


def _find_times(header: list[Any]) -> dict[str, int]:
    return find_columns(list(map(str, header)), {"ts": _TIME, "date": ("date",)})


def _read(
    table: CsvFile | ArrowTable, market: Market, config: DataConfig, what: str, is_wanted: Callable[[str], bool]
) -> tuple[Ints, dict[str, Floats]]:
    """Returns the rows' times, if they have any, and the columns of numbers."""
    times, numbers = _columns(table, is_wanted)
    index = {_CSV_INDEX: 0} if numbers and not times and _has_row_numbers(table) else {}
    numbers |= index
    parse_ts, stamps = time_parser(market, config, "ts"), [np.zeros(0, np.int64)]
    parts: dict[str, list[Floats]] = {name: [np.zeros(0, np.float32)] for name in numbers}
    advice = ". Leave out columns of text" if times else ". If this column is the time, name it ts"
    for block in blocks_of(table, times | numbers, what, market):
        stamps += [parse_ts(block)] if times else []
        for name, values in parts.items():
            values.append(block.floats(name, advice))
            block.reject(name, np.abs(values[-1]) > np.float32(1e30), "is infinite, or nearly. Leave such cells empty")
    ts, columns = np.concatenate(stamps), {name: np.concatenate(parts.pop(name)) for name in numbers}
    for name in columns.keys() & {*_ROW_NUMBERS, *index}:
        is_index = not (columns[name] % 1).any() and len(np.unique(columns[name])) == len(columns[name])
        if is_index and not times:
            _require_own_rows(columns[name], market, table)
        if is_index or name in index:
            del columns[name]
    if not columns:
        raise LeadlineError(f"{table}: it has no column of {what} ({', '.join(table.header[:8])}).")
    if not _row_count(columns):
        raise LeadlineError(f"{table}: it has no rows.")
    if times and config.timezone and not np.isin(ts, market.ts).all():
        parse_utc = time_parser(market, config.model_copy(update={"timezone": None}), "ts")
        in_utc = np.concatenate([parse_utc(block) for block in table.blocks(times)])
        if np.isin(in_utc, market.ts).all():
            raise LeadlineError(
                f"{table}: its times are the market's if they are UTC, but data.timezone is {config.timezone}. Give "
                "them a zone, or give them as nanoseconds."
            )
    return ts, columns


def _has_row_numbers(table: CsvFile | ArrowTable) -> bool:
    return isinstance(table, CsvFile) and not table.header[0] and "".join(table.first_row[:1]).isdecimal()


def _columns(table: CsvFile | ArrowTable, is_wanted: Callable[[str], bool]) -> tuple[dict[str, int], dict[str, int]]:
    """Returns the columns that make the time, and those of numbers. A second time is neither."""
    header = [name.strip() for name in table.header]
    times = _find_times(header)
    if "ts" not in times and isinstance(table, CsvFile) and not header[0] and "-" in "".join(table.first_row[:1]):
        times["ts"] = 0  # pandas' index of times
    if "ts" not in times and "date" in times:
        times = {"ts": times["date"]}
    others = {*times.values(), *find_columns(header, SYMBOL_COLUMN).values()}
    others |= {
        at for at, name in enumerate(header) if name in _UNNAMED or re.fullmatch("|".join(_TIME), normalise_name(name))
    }
    named = [(name, at) for at, name in enumerate(header) if at not in others and is_wanted(name)]
    if repeated := [name for name, count in Counter(name for name, _ in named).items() if count > 1]:
        raise LeadlineError(f"{table}: two columns are named {repeated[0]!r}. Rename one.")
    return times, dict(named)


def _first_events(ts: Ints, market: Market, where: str, what: str) -> Ints:
    """Returns the first event that knows each row. Of events at a row's own time, only the last surely does."""
    if (is_earlier := np.diff(ts) < 0).any():
        row = int(is_earlier.argmax()) + 1
        raise LeadlineError(
            f"{where}: its times are not in order: row {row + 1:,} is at {iso(ts[row])}, after one at "
            f"{iso(ts[row - 1])}. Sort it by time."
        )
    # Rows may share a time as the market's events do. They are then those events' rows, counted from the last.
    rows_left = np.searchsorted(ts, ts, "right") - np.arange(len(ts))
    first, own = np.searchsorted(market.ts, ts), np.searchsorted(market.ts, ts, "right") - rows_left
    is_repeated = (own < first) & (rows_left > 1)
    if ts[0] < market.ts[0]:  # the market was cut shorter than the table, maybe among the events of one time
        is_repeated &= ts > market.ts[0]
    if ts[-1] > market.ts[-1]:
        if is_repeated[at_end := ts == market.ts[-1]].any():
            own[at_end] = np.minimum(first[at_end] + np.arange(at_end.sum()), len(market))
        is_repeated &= ts < market.ts[-1]
    if is_repeated.any():
        raise LeadlineError(
            f"{where}: it has more than one row at {iso(ts[is_repeated.argmax()])}. Keep one for each time, or give "
            "one for each event."
        )
    is_long_past = len(ts) > 1 and ts[-1] + 10 * np.diff(ts).max() < market.ts[0]
    if first[0] == len(market) or is_long_past:
        raise LeadlineError(
            f"{where}: it runs from {iso(ts[0])} to {iso(ts[-1])}, and the market from {iso(market.ts[0])} to "
            f"{iso(market.ts[-1])}. Times with no zone are UTC, unless data.timezone says otherwise."
        )
    if not np.array_equal(ts, market.ts[-len(ts) :]) and (is_early := carry_bar_opens(ts, market)).any():
        note(
            f"The bar files stamp each bar's open, and so may the {what}, so no row counts before that bar's close. If "
            "the times are closes, give a row for each event."
        )
        return np.searchsorted(market.ts, np.maximum.accumulate(ts + is_early * market.bar_shift_ns))
    return np.maximum(own, first)
