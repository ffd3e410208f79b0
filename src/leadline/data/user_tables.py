"""Opening a table that a user lays beside a market: orders, positions, features or forecasts."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from leadline.data.clock import MIN_EPOCH_COUNT
from leadline.data.config import DataConfig, ReadConfig
from leadline.data.futures import root_of
from leadline.data.io.files import InputFile, find_files
from leadline.data.io.row_block import ArrowTable, RowBlock, is_table
from leadline.data.io.text import CellTest, CsvFile, find_columns, widest_line
from leadline.data.io.times import TimeParser
from leadline.data.market import Ints, Market, Mask
from leadline.runtime.messages import LeadlineError

SYMBOL_COLUMN = {"symbol": ("symbol", "rawsymbol", "ticker", "instrument")}


def open_table(
    source: object, what: str, expected: str, config: DataConfig, is_header: CellTest, has_name: CellTest | None = None
) -> CsvFile | ArrowTable:
    """`what` names the rows, and `expected` is a sentence on the columns.

    Where the columns may have any names, `has_name` finds the header if `is_header` does not.
    """
    if isinstance(source, Mapping):
        source = table_of_columns(source, what)
    if is_table(source):
        return ArrowTable.in_memory(source)
    file, *others = find_files(source)
    if others:
        raise LeadlineError(f"{source}: give one file of {what}, not {len(others) + 1}.")
    head = file.head()
    if head.startswith(b"PAR1"):
        return ArrowTable.parquet(file)
    if head.startswith(b"ARROW1"):
        return ArrowTable.feather(file)
    for test in _header_tests(head, is_header, has_name):
        if (table := _open_csv(file, head, config, test)) is not None:
            return table
    raise LeadlineError(f"{file}: no header was found. {expected}.")


def table_of_columns(columns: Mapping[str, Any], what: str) -> object:
    """Returns a dict of columns as a table. Series of pandas over time keep their times."""
    dated = [column for column in columns.values() if hasattr(column, "to_period") and column.index.dtype.kind == "M"]
    try:
        return type(dated[0].to_frame())(dict(columns)) if dated else pa.table(dict(columns))
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise LeadlineError(f"These {what} make no table: {error}.") from error


def blocks_of(table: CsvFile | ArrowTable, columns: Mapping[str, int], what: str, market: Market) -> Iterator[RowBlock]:
    """Yields these columns. Rows that name another symbol than the market's are refused."""
    for block in table.blocks({**columns, **find_columns(table.header, SYMBOL_COLUMN)}):
        if "symbol" in block:
            names, index = block.categories("symbol")
            is_other = [market.symbol.upper() not in (name, root_of(name)) for name in map(str.upper, names)]
            other = np.array(is_other)[index]
            block.reject("symbol", other, f"is not {market.symbol}. Keep only its rows, or remove the column")
        yield block
    if any(file.truncated for file in table.inputs):
        raise LeadlineError(f"{table}: the file is cut off, so some {what} are missing. Save it again.")


def _header_tests(head: bytes, is_header: CellTest, has_name: CellTest | None) -> Iterator[CellTest]:
    yield is_header
    if has_name is None:
        return
    # Any words pass for names, a title's too. So the widest line comes first, if it is all names.
    widest = widest_line(head)
    if any(widest[1:]) and all(has_name([cell]) for cell in widest if cell):
        yield lambda cells: cells == widest
    yield has_name


def _open_csv(file: InputFile, head: bytes, config: DataConfig, is_header: CellTest) -> CsvFile | None:
    try:
        table = CsvFile.open(file, head, None, is_header)
    except LeadlineError as error:
        # The file's decimal mark need not be the market's, so the setting only settles an ambiguity.
        if not config.decimal:
            raise LeadlineError(f"{error} If the market's files differ, write a fourth decimal.") from error
        table = CsvFile.open(file, head, config.decimal, is_header)
    # A market order's line ends in empty cells, as if it were cut off. A line that really is short is still rejected.
    return replace(table, trust_last_line=True) if table else None


def time_parser(market: Market, config: DataConfig, column: str) -> TimeParser:
    unit = "ns" if market.ts[0] < MIN_EPOCH_COUNT["ns"] else None  # before 1973, a count does not show its unit
    return TimeParser(ReadConfig(data=config.model_copy(update={"time_unit": unit})), column)


def is_bar_open(ts: Ints, market: Market) -> Mask:
    if not market.bar_shift_ns:
        return np.zeros(len(ts), bool)
    return np.isin(ts, market.ts - market.bar_shift_ns)


def carry_bar_opens(ts: Ints, market: Market) -> Mask:
    """Marks the times that may be the files' own stamps of bars, whose prices are known only at their closes.

    One bar's open is another's close. Only a close before a gap shows that a table's times are closes.
    """
    at_open = is_bar_open(ts, market)
    if not at_open.any():
        return at_open
    at_close = np.isin(ts, market.ts)
    only_close = at_close & ~at_open & (ts < market.ts[-1])  # the data may have been cut shorter than the table
    return at_open & (not only_close.any() or bool((at_open & ~at_close).any()))
