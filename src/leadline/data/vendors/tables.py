"""Readers of tables of levels and of trades, whether in CSV, in Parquet, in Feather or in memory."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa

from leadline.data.config import ColumnsConfig, ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update
from leadline.data.io.list_cells import holds_lists, list_items
from leadline.data.io.row_block import ArrowTable, RowBlock
from leadline.data.io.text import CsvFile, normalise_name
from leadline.data.io.times import TimeParser
from leadline.data.market import DAY_NS, DECIMALS, LEVELS, MISSING, NANO, PRICES, SIZES, BookKey, Ints, Mask, Trades
from leadline.data.vendors.columns import LEVEL_PARTS, Layout
from leadline.data.vendors.reader import Reader, RowFilter, Rows, last_of_run, lead, take, whole_updates
from leadline.runtime.messages import LeadlineError

Table = CsvFile | ArrowTable

_NAME_COLUMNS = "symbol", "symbol_suffix", "instrument_id", "publisher_id", "exchange", "expiry", "strike", "right"
_TIME_COLUMNS = "time", "date", "time_offset", "trading_day"
_AGGRESSORS = {"BUY": 1, "B": 1, "SELL": -1, "S": -1, "A": -1, "UNKNOWN": 0, "N": 0, "": 0}
_NOT_SET = "", "0", "0.0", "FALSE", "N", "NO", "NAN", "NONE", "NULL"
_HOUR_NS = 3600 * NANO


class TableReader(Reader):
    """The base of the readers of tables. It finds each row's time and book, and leaves the rest to `decode_block`."""

    scan_columns: tuple[str, ...] = ()  # the columns that `scan_block` needs
    vendor = ""

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table.inputs, str(table))
        self._table, self.layout = table, layout
        self._parse_time = TimeParser(config, blocks=lambda: self._blocks(("time", "date", "symbol")))
        self._parse_exchange_time = TimeParser(config.model_copy(update={"columns": ColumnsConfig()}), "exchange_time")
        self.is_in_receive_order = layout.time_name == "localtimestamp"
        self.cache_key = repr(layout.vendor)  # which may come from the names of folders
        self.fixed_point = bool(config.data.fixed_point)

    @property
    def format(self) -> str:
        return f"{self.vendor or self.layout.vendor.vendor} {self._table.container} {self.schema}".lstrip()

    def scan(self) -> Iterator[Rows]:
        for block in self._blocks([*_TIME_COLUMNS, *_NAME_COLUMNS, *self.scan_columns]):
            rows = self._times_and_books(block)
            yield rows | self.scan_block(block, rows["ts"])

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        for block in self._blocks(self.layout.columns):
            rows = self._times_and_books(block)
            if (kept := keep(rows)).any():
                rows, block = rows if kept.all() else take(rows, kept), block.where(kept)
                if "exchange_time" in block and self.kind != "bars":
                    with suppress(LeadlineError):  # nothing else needs that column, so it may be blank or malformed
                        self.count_delays((rows["ts"] - self._parse_exchange_time(block))[self.is_live(block)])
                yield rows | self.decode_block(block, size_decimals)

    def is_live(self, block: RowBlock) -> Mask:
        """Marks the rows that show the feed's delay, as a snapshot's rows do not."""
        return np.ones(len(block), dtype=bool)

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        """Returns the columns that `scan` yields besides `ts` and `book`."""
        return {}

    @abstractmethod
    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        """Returns the columns that `decode` yields besides `ts` and `book`."""

    def book_key(self, symbol: str, instrument_id: str, venue: str, day: int) -> BookKey:
        """Returns the book of the rows that have these cells on this UTC day. Any of the cells may be empty."""
        known = self.layout.vendor
        if name := symbol or instrument_id or known.symbol:
            return BookKey(name, instrument_id, venue or known.venue)
        return BookKey(self.inputs[0].symbol if self.inputs else "table", "", venue, guessed=True)

    def prices(self, block: RowBlock, name: str, *, required: bool = False) -> Ints:
        """Returns a column in units of 1e-9."""
        return block.numbers(name, 0 if self.fixed_point else DECIMALS, required=required)

    def _blocks(self, names: Iterable[str]) -> Iterator[RowBlock]:
        return self._table.blocks({name: self.layout.columns[name] for name in names if name in self.layout.columns})

    def _times_and_books(self, block: RowBlock) -> Rows:
        ts = self._parse_time(block)
        if "trading_day" in block:
            ts = ts - _night_session_lead_ns(block, ts)
        key = days = ts // DAY_NS
        zeros = np.zeros(len(block), np.int64)
        categories = [block.categories(name) if name in block else ([""], zeros) for name in _NAME_COLUMNS]
        for labels, codes in categories:
            if len(labels) > 1:
                key = np.unique(key, return_inverse=True)[1] * len(labels) + codes
        is_one_book = (key == key[0]).all()
        firsts, inverse = ([0], zeros) if is_one_book else np.unique(key, return_index=True, return_inverse=True)[1:]
        indices = []
        for first in firsts:
            root, suffix, *ids = (labels[codes[first]] for labels, codes in categories)
            instrument_id, publisher, exchange, *terms = (text.removesuffix(".0") for text in ids)  # saved as floats
            symbol = unicodedata.normalize("NFC", f"{root}.{suffix}" if suffix else root)
            if any(terms) and not instrument_id:  # a chain of options or futures under the underlying's symbol
                instrument_id = " ".join(filter(None, [symbol, *terms]))
            book = self.book_key(symbol, instrument_id, publisher or exchange.lower(), int(days[first]))
            indices.append(self.book_index(book))
        return {"ts": ts, "book": np.array(indices)[inverse]}


def _night_session_lead_ns(block: RowBlock, ts: Ints) -> Ints:
    """Returns by how much CTP's rows are dated ahead: a night session may carry the date of the next trading day.

    It opens on the weekday before, since none precedes a holiday. Zhengzhou, with symbols like SR405, dates it rightly.
    """
    day, clock_ns = np.divmod(ts + 8 * _HOUR_NS, DAY_NS)
    symbols, index = block.categories("symbol") if "symbol" in block else ([""], np.zeros(len(block), np.int64))
    is_zhengzhou = np.array([bool(re.fullmatch(r"[A-Z]+\d{3}", symbol)) for symbol in symbols])[index]
    has_trading_day = np.array(block.text("date")) == np.array(block.text("trading_day")) if "date" in block else False
    is_early, is_late = clock_ns < 6 * _HOUR_NS, clock_ns >= 18 * _HOUR_NS
    evening = np.busday_offset(day.astype("datetime64[D]"), -1, roll="forward").astype(np.int64)
    return np.where(has_trading_day & ~is_zhengzhou & (is_early | is_late), day - evening - is_early, 0) * DAY_NS


class LevelTableReader(TableReader):
    """Reads rows that each hold a whole book, with a column for each level or a list of them in a cell."""

    is_sortable = True

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self.scan_columns = ("bid_price 1", "bid_size 1", "ask_size 1")
        self._has_lists = self.has_sizes = False  # columns of sizes may be there, and all be empty or 0
        self.schema = "levels"

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        if not self.has_sizes:
            self._has_lists |= holds_lists(block, "bid_price 1")
            block = _unpack_lists(block) if self._has_lists else block
            sizes = (block.parse(name, DECIMALS) for name in ("bid_size 1", "ask_size 1") if name in block)
            self.has_sizes = any(bad_row >= 0 or (~np.isin(size, (0, MISSING))).any() for size, bad_row in sizes)
            depth = LEVELS if self._has_lists else self.layout.depth
            self.schema = f"{depth}-level book" + ("" if self.has_sizes else " without sizes")
        return {}

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        rows = {"update_id": block.identifiers("update_id")} if "update_id" in block else {}
        depth = LEVELS if self._has_lists else self.layout.depth
        levels = parse_levels(_unpack_lists(block) if self._has_lists else block, depth, self.prices, size_decimals)
        if not self.has_sizes:
            levels[:, SIZES] = (levels[:, PRICES] != 0) * 10**size_decimals
        return rows | {"levels": pad_levels(levels)}

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        def mark_ends(rows: Rows) -> Rows:
            return {"ends": last_of_run(rows["ts"]) | lead(rows["roll"], False)}

        if self.layout.vendor.blank_is_unchanged:
            chunks = _with_unchanged_sides(chunks, gap_ns)
        for rows in whole_updates(chunks, mark_ends, stats):
            ends = rows["ends"]
            levels = rows["levels"] if ends.all() else rows["levels"].compress(ends, axis=0)
            yield Updates(rows["ts"][ends], levels, any_in_update(rows["roll"], ends), Trades.none())


def _unpack_lists(block: RowBlock) -> RowBlock:
    """Returns the block with a column for each level's prices and sizes."""
    columns: dict[str, pa.Array] = {}
    for side, part in product(("bid", "ask"), ("price", "size")):
        if f"{side}_{part} 1" in block:
            for level, fields in enumerate(list_items(block, f"{side}_{part} 1", LEVELS), 1):
                parts = ("price", "size") if len(fields) == 2 else (part,)
                columns |= {f"{side}_{name} {level}": cells for name, cells in zip(parts, fields, strict=True)}
    return replace(block, columns=columns)


def _with_unchanged_sides(chunks: Iterable[Rows], gap_ns: int) -> Iterator[Rows]:
    """Fills each empty side with the last one given, unless a roll or a gap lies between."""
    last_ts, last_levels = 0, np.zeros((1, 4, LEVELS), np.int64)
    for rows in chunks:
        levels = np.concatenate([last_levels, rows["levels"]])
        is_first = np.r_[True, rows["roll"] | (np.diff(rows["ts"], prepend=last_ts) > gap_ns)]
        for side in levels[:, :2], levels[:, 2:]:
            side[:] = side[np.maximum.accumulate(np.arange(len(side)) * (is_first | (side[:, 1, 0] > 0)))]
        last_ts, last_levels = rows["ts"][-1], levels[-1:]
        yield rows | {"levels": levels[1:]}


class TradeTableReader(TableReader):
    kind = schema = "trades"
    is_sortable = True

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self.is_aggregated = "aggtradeid" in map(normalise_name, layout.header)

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        self.dropped.clear()
        for rows in super().decode(keep, size_decimals):
            off_book = rows.pop("off_book")
            self.dropped["off_book_trade"] += int(np.count_nonzero(off_book))
            if not off_book.all():
                yield take(rows, ~off_book) if off_book.any() else rows

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        side, off_book = np.zeros(len(block), np.int64), np.zeros(len(block), dtype=bool)
        if "side" in block:
            side = block.codes("side", _AGGRESSORS)
        elif "buyer_is_maker" in block:
            side = block.codes("buyer_is_maker", {"TRUE": -1, "FALSE": 1, "1": -1, "0": 1})
        if "off_book" in block:
            labels, index = block.categories("off_book")
            off_book = ~np.isin(np.char.upper(labels), _NOT_SET)[index]
        price, size = self.prices(block, "price"), block.sizes("size", size_decimals)
        return {"side": side.astype(np.int8), "price": price, "size": size, "off_book": off_book}


def parse_levels(block: RowBlock, depth: int, prices: Callable[[RowBlock, str], Ints], size_decimals: int) -> Ints:
    """Returns [rows, 4, depth] from columns named like "bid_price 1". `prices` parses a column of prices."""
    levels = np.zeros((4, depth, len(block)), np.int64)
    for (row, part), level in product(enumerate(LEVEL_PARTS), range(depth)):
        if (name := f"{part} {level + 1}") in block:
            levels[row, level] = prices(block, name) if "price" in part else block.sizes(name, size_decimals)
    return levels.transpose(2, 0, 1)


def pad_levels(levels: Ints) -> Ints:
    """Pads [rows, 4, depth] to ten levels, and zeroes those that lack a price or a size."""
    prices, sizes = levels[:, PRICES], levels[:, SIZES]
    present = (prices != MISSING) & (sizes > 0)
    out = np.zeros((len(levels), 4, LEVELS), np.int64)
    np.multiply(prices, present, out=out[:, PRICES, : levels.shape[2]])
    np.multiply(sizes, present, out=out[:, SIZES, : levels.shape[2]])
    return out
