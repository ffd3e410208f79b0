"""Readers of tables of levels, orders, trades and definitions, whether in CSV, in Parquet or in memory.

They read Databento's exports, Tardis's snapshots, quotes and trades, and any table that `columns.py` understands.
"""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import product

import numpy as np

from leadline.data.config import ColumnsConfig, ReadConfig
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import ArrowTable, RowBlock
from leadline.data.io.text import CsvFile, first_lines, normalise_name
from leadline.data.io.times import TimeParser
from leadline.data.market import DECIMALS, LEVELS, MISSING, PRICES, SIZES, BookKey, Ints, Mask
from leadline.data.vendors.columns import BAR_PRICES, LEVEL_PARTS, Layout, looks_like_header
from leadline.data.vendors.reader import Reader, RowFilter, Rows, take
from leadline.runtime.messages import LeadlineError

Table = CsvFile | ArrowTable

_KEY_COLUMNS = "time", "date", "time_offset", "symbol", "instrument_id", "publisher_id", "exchange"
_AGGRESSORS = {"BUY": 1, "B": 1, "SELL": -1, "S": -1, "A": -1, "UNKNOWN": 0, "N": 0, "": 0}
_MIN_FIXED_POINT = 10**6  # as fixed point this is a price of 0.001; as a decimal, a million
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"


def find_known_csv(source: InputFile, head: bytes, config: ReadConfig) -> CsvFile | None:
    """Open a table with a header that Leadline knows, or else one that the user's mapping fits."""
    mapped = [
        (role, column)
        for role, value in config.columns
        if value and role != "time_offset_unit"
        for column in ([value] if isinstance(value, str) else value)
    ]
    names = {normalise_name(column) for _, column in mapped if not column.strip().isdecimal()}
    indices = [(role, int(column) - 1) for role, column in mapped if column.strip().isdecimal()]

    def is_wide_enough(cells: list[str]) -> bool:
        return bool(mapped) and len(cells) > max([2, *(index for _, index in indices)])

    def is_header(cells: list[str]) -> bool:
        if not names:
            return looks_like_header(cells)
        return is_wide_enough(cells) and names <= set(map(normalise_name, cells))

    def is_record(cells: list[str]) -> bool:
        prices = [index for role, index in indices if role.endswith("price") or role in BAR_PRICES]
        return not names and is_wide_enough(cells) and any(re.fullmatch(_NUMBER, cells[index]) for index in prices)

    return CsvFile.open(source, head, config.data.decimal, is_header, is_record)


def find_any_csv(source: InputFile, head: bytes, config: ReadConfig) -> CsvFile | None:
    """Open anything that has cells, so that an error can say what is wrong with it."""

    def has_cells(cells: list[str]) -> bool:
        return len(cells) > 3 and " ".join(cells).replace("\0", "").isprintable() and "\ufffd" not in "".join(cells)

    top = first_lines(head, 1)[0]
    is_text_table = re.search("[,;\t|]", top) and not re.match(r"\s*[\[{]", top)
    return CsvFile.open(source, head, config.data.decimal, has_cells) if is_text_table else None


class TableReader(Reader):
    """The base of the readers of tables. It finds each row's time and book, and leaves the rest to `decode_block`."""

    scan_columns: tuple[str, ...] = ()  # the columns that `scan_block` needs

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table.inputs, str(table))
        self._table, self.layout = table, layout
        self._parse_time = TimeParser(config)
        self._parse_exchange_time = TimeParser(config.model_copy(update={"columns": ColumnsConfig()}), "exchange_time")
        self.is_databento = layout.time_name in ("tsrecv", "tsevent") or "rtype" in layout.columns
        self._is_tardis = layout.time_name == "localtimestamp" and "exchange" in layout.columns
        # Only Databento's export may have fixed-point prices without the setting.
        self._fixed_point = config.data.fixed_point if self.is_databento else bool(config.data.fixed_point)
        self._default_symbol = table.inputs[0].symbol if table.inputs else "table"

    @property
    def format(self) -> str:
        vendor = "Databento " if self.is_databento else "Tardis " if self._is_tardis else ""
        return f"{vendor}{self._table.container} {self.schema}"

    def scan(self) -> Iterator[Rows]:
        for block in self._blocks([*_KEY_COLUMNS, *self.scan_columns]):
            rows = self._times_and_books(block)
            yield rows | self.scan_block(block, rows["ts"])

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        for block in self._blocks(self.layout.columns):
            rows = self._times_and_books(block)
            if (kept := keep(rows)).any():
                rows, block = take(rows, kept), block.where(kept)
                if "exchange_time" in block and self.kind != "bars":
                    with suppress(LeadlineError):  # nothing else needs that column, so it may be blank or malformed
                        self.count_delays((rows["ts"] - self._parse_exchange_time(block))[self.is_live(block)])
                yield rows | self.decode_block(block, size_decimals)

    def is_live(self, block: RowBlock) -> Mask:
        """Marks the rows that show the feed's delay, as a snapshot's rows do not."""
        return np.ones(len(block), dtype=bool)

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        """Return the columns that `scan` yields besides `ts` and `book`."""
        return {}

    @abstractmethod
    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        """Return the columns that `decode` yields besides `ts` and `book`."""

    def _blocks(self, names: Iterable[str]) -> Iterator[RowBlock]:
        return self._table.blocks({name: self.layout.columns[name] for name in names if name in self.layout.columns})

    def _times_and_books(self, block: RowBlock) -> Rows:
        key = np.zeros(len(block), np.int64)
        names = "symbol", "instrument_id", "publisher_id", "exchange"
        categories = [block.categories(name) if name in block else ([""], key) for name in names]
        for labels, codes in categories:
            key = key * len(labels) + codes
        _, firsts, inverse = np.unique(key, return_index=True, return_inverse=True)
        indices = []
        for first in firsts:
            symbol, *ids = (labels[codes[first]] for labels, codes in categories)
            instrument_id, publisher, exchange = (text.removesuffix(".0") for text in ids)  # ids saved as floats
            # Outside Tardis, a column of exchanges says where the best quote came from, within one book.
            venue = publisher or (exchange.lower() if self._is_tardis else "")
            name = unicodedata.normalize("NFC", symbol) or instrument_id
            book = BookKey(name or self._default_symbol, instrument_id, venue, guessed=not name)
            indices.append(self.book_index(book))
        return {"ts": self._parse_time(block), "book": np.array(indices)[inverse]}

    def prices(self, block: RowBlock, name: str, *, required: bool = False) -> Ints:
        """Return a column in units of 1e-9. The first prices show whether the table is in those units already."""
        if self._fixed_point is None:
            prices = block.numbers(name)
            defined = prices[(prices != MISSING) & (prices != 0)]
            if len(defined):
                self._fixed_point = bool(np.median(np.abs(defined)) >= _MIN_FIXED_POINT)
                if self._fixed_point and not {"rtype", "publisher_id"} & set(self.layout.columns):
                    self.notes.append("Prices are taken as units of 1e-9. If not, add --set data.fixed_point=false.")
        return block.numbers(name, 0 if self._fixed_point else DECIMALS, required=required)


class TradeTableReader(TableReader):
    kind = schema = "trades"

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        side = block.codes("side", _AGGRESSORS).astype(np.int8)
        return {"side": side, "price": self.prices(block, "price"), "size": block.sizes("size", size_decimals)}


def parse_levels(block: RowBlock, depth: int, prices: Callable[[RowBlock, str], Ints], size_decimals: int) -> Ints:
    """Return [rows, 4, depth] from columns named like "bid_price 1". `prices` parses a column of prices."""
    levels = np.empty((4, depth, len(block)), np.int64)
    for (row, part), level in product(enumerate(LEVEL_PARTS), range(depth)):
        name = f"{part} {level + 1}"
        levels[row, level] = prices(block, name) if "price" in part else block.sizes(name, size_decimals)
    return levels.transpose(2, 0, 1)


def pad_levels(levels: Ints) -> Ints:
    """Pad [rows, 4, depth] to ten levels, and zero those that lack a price or a size."""
    prices, sizes = levels[:, PRICES], levels[:, SIZES]
    present = (prices != MISSING) & (sizes > 0)
    out = np.zeros((len(levels), 4, LEVELS), np.int64)
    np.multiply(prices, present, out=out[:, PRICES, : levels.shape[2]])
    np.multiply(sizes, present, out=out[:, SIZES, : levels.shape[2]])
    return out
