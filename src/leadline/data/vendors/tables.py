"""What the readers of all tables share, whether in CSV, Parquet, Feather or memory, and the reader of trades."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from leadline.data.config import ColumnsConfig, ReadConfig
from leadline.data.io.row_block import ArrowTable, RowBlock
from leadline.data.io.text import CsvFile, normalise_name
from leadline.data.io.times import TimeParser
from leadline.data.market import (
    DAY_NS,
    DECIMALS,
    BookKey,
    Ints,
    Mask,
)
from leadline.data.vendors import ctp
from leadline.data.vendors.columns import Layout
from leadline.data.vendors.reader import Reader, RowFilter, Rows, take
from leadline.runtime.messages import LeadlineError

Table = CsvFile | ArrowTable

_NAME_COLUMNS = "symbol", "symbol_suffix", "instrument_id", "publisher_id", "exchange", "expiry", "strike", "right"
_TIME_COLUMNS = "time", "date", "time_offset", "trading_day"
_AGGRESSORS = {"BUY": 1, "B": 1, "SELL": -1, "S": -1, "A": -1, "UNKNOWN": 0, "N": 0, "": 0}
_NOT_SET = "", "0", "0.0", "FALSE", "N", "NO", "NAN", "NONE", "NULL"


class TableReader(Reader):
    """The base of the readers of tables. It finds each row's time and book, and leaves the rest to `decode_block`."""

    scan_columns: tuple[str, ...] = ()  # the columns that `scan_block` needs
    vendor = ""

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table.inputs, str(table))
        self._table, self.layout = table, layout
        self._parse_time = TimeParser(
            config, "time", lambda: self._blocks([*_TIME_COLUMNS, "symbol"]), layout.time_zone
        )
        self._parse_exchange_time = TimeParser(config.model_copy(update={"columns": ColumnsConfig()}), "exchange_time")
        self.is_in_receive_order = layout.time_name == "localtimestamp"
        self.has_receive_times = bool(re.match("tsrecv|localt(imestamp|s)|rec[ev]", layout.time_name))
        self.order_key = "the exchange's time" if "exchange_time" in layout.columns else ""
        self.cache_key = repr(layout.vendor)  # which may come from the names of folders
        self.rows_are_events = "segment" in layout.columns
        self.samples_at_trades = "at_trade" in layout.columns
        self.fixed_point = bool(config.data.fixed_point)

    @property
    def format(self) -> str:
        return f"{self.vendor or self.layout.vendor.vendor} {self._table.container} {self.schema}".lstrip()

    def scan(self) -> Iterator[Rows]:
        for block, rows in self._timed_blocks([*_TIME_COLUMNS, *_NAME_COLUMNS, *self.scan_columns]):
            yield rows | self.scan_block(block, rows["ts"])

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        for block, rows in self._timed_blocks(self.layout.columns):
            if (kept := keep(rows)).any():
                rows, block = rows if kept.all() else take(rows, kept), block.where(kept)
                if "exchange_time" in block and self.kind != "bars":
                    with suppress(LeadlineError):  # nothing else needs that column, so it may be blank or malformed
                        self.count_delays((rows["ts"] - self._parse_exchange_time(block))[self.is_live(block)])
                if "segment" in block:
                    rows["segment"] = block.numbers("segment")
                if self.gives_exchange_order:
                    rows["exchange_order"] = self._parse_exchange_time(block)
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
        return BookKey(self.inputs[0].symbol if self.inputs else "table", "", venue or known.venue, guessed=True)

    def prices(self, block: RowBlock, name: str, *, required: bool = False) -> Ints:
        """Returns a column in units of 1e-9."""
        return block.numbers(name, 0 if self.fixed_point else DECIMALS, required=required)

    def _blocks(self, names: Iterable[str]) -> Iterator[RowBlock]:
        blocks = self._table.blocks({name: self.layout.columns[name] for name in names if name in self.layout.columns})
        return map(ctp.with_dates, blocks)

    def _timed_blocks(self, names: Iterable[str]) -> Iterator[tuple[RowBlock, Rows]]:
        """Yields each block with its times and books. A long history of bars loses its rows before 1970."""
        early = 0
        for block in self._blocks(names):
            rows = self._times_and_books(block)
            if not (kept := rows["ts"] >= 0).all():
                self.dropped["before_1970"] = early = early + int(np.count_nonzero(~kept))
                block, rows = block.where(kept), take(rows, kept)
            if len(block):
                yield block, rows

    @cached_property
    def _dates_nights_ahead(self) -> bool:
        return ctp.has_night_before_its_day(map(self._parse_time, self._blocks(_TIME_COLUMNS)))

    def _times_and_books(self, block: RowBlock) -> Rows:
        ts = self._parse_time(block)
        if "trading_day" in block:
            ts = ts - ctp.night_session_lead_ns(block, ts, lambda: self._dates_nights_ahead)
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
            book = self.book_key(
                symbol, instrument_id, publisher or unicodedata.normalize("NFKC", exchange).lower(), int(days[first])
            )
            indices.append(self.book_index(book))
        return {"ts": ts, "book": np.array(indices)[inverse]}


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
        if (venue := self.layout.vendor.off_book_venue) and "exchange" in block:
            off_book |= np.array(block.text("exchange")) == venue
        price, size = self.prices(block, "price"), block.sizes("size", size_decimals)
        return {"side": side.astype(np.int8), "price": price, "size": size, "off_book": off_book}
