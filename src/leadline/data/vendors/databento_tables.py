"""Databento's exports, and other tables with its columns of actions."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import find_columns
from leadline.data.market import DECIMALS, LEVELS, MISSING, BookKey, Ints, Mask
from leadline.data.order_counts import no_order_counts
from leadline.data.vendors.bars import BarTableReader
from leadline.data.vendors.columns import Layout
from leadline.data.vendors.databento import (
    ACTIONS,
    BAR_INTERVAL_NS,
    CONSOLIDATED,
    SCHEMA_OF_RTYPE,
    SIDES,
    Definition,
    DefinitionReader,
    book_updates,
    is_live,
)
from leadline.data.vendors.databento_scale import PriceScale, has_databento_names
from leadline.data.vendors.databento_symbols import book_of, find_symbology
from leadline.data.vendors.levels import LevelTableReader, pad_levels, parse_levels
from leadline.data.vendors.reader import Reader, Rows, UnusedFile
from leadline.data.vendors.tables import Table, TableReader, TradeTableReader

_ACTIONS = {chr(code): code for code in ACTIONS} | {"": ord("N")}
_SIDES = {chr(code): code for code in SIDES} | {"": ord("N"), "BUY": ord("B"), "SELL": ord("A")}
_TRADING = {"Y": ord("Y"), "TRUE": ord("Y"), "N": ord("N"), "FALSE": ord("N"), "~": ord("~"), "": ord("~")}
# The schemas that hold neither a book nor bars, by a column that only they have.
_MARKERS = {"status": ["istrading"], "statistics": ["stattype"], "imbalance": ["totalimbalanceqty"]}


def open_export(table: Table, layout: Layout, config: ReadConfig) -> Reader | None:
    """Returns a reader if the table is Databento's, has its names for times, or has its columns of actions."""
    roles, marked = set(layout.columns), find_columns(layout.header, _MARKERS)
    may_be_export = _may_be_export(layout)
    if layout.content == "definitions":
        return DefinitionReader(table.inputs, partial(_read_definitions, table, layout, config))
    if layout.content in ("databento", "trades") and "status" in marked:
        layout.columns["is_trading"] = marked["status"]
        return StatusExport(table, layout, config)
    if layout.content == "databento" or (layout.content == "trades" and marked):
        return UnusedFile(table.inputs, f"Databento {next(iter(marked), 'records of other kinds')}")
    has_actions = {"action", "side", "price", "size"} <= roles or (
        may_be_export and roles & {"action", "flags", "rtype"}
    )
    if layout.content == "orders" or ("bid_size 1" in roles and has_actions):
        return BookExport(table, layout, config)
    readers: dict[str, type[Export]] = {"levels": LevelExport, "bars": BarExport, "trades": TradeExport}
    return readers[layout.content](table, layout, config) if may_be_export and layout.content in readers else None


def _may_be_export(layout: Layout) -> bool:
    return has_databento_names(layout) or layout.time_name in ("tsrecv", "tsevent")


class Export(TableReader):
    """What all of Databento's tables share: ids that need a symbol, a record type, and the scale of the prices."""

    is_consolidated = False

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        self.vendor = "Databento" if has_databento_names(layout) else ""
        super().__init__(table, layout, config)
        self._rtype: str | None = None
        price_names = tuple(name for name in ("bid_price 1", "close", "price") if name in layout.columns)[:1]
        self._price_names = price_names if _may_be_export(layout) and config.data.fixed_point is None else ()
        self._scale = PriceScale(layout, self.name)
        self.scan_columns = *self.scan_columns, "rtype", *self._price_names
        needs_symbols = self.inputs and "instrument_id" in layout.columns and "symbol" not in layout.columns
        self._symbology = find_symbology(self.inputs[0]) if needs_symbols else None
        self.side_files = (self._symbology.source,) if self._symbology else ()

    def scan(self) -> Iterator[Rows]:
        yield from super().scan()
        if self._price_names:
            self.fixed_point = self._scale.is_fixed_point()

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        self._scale.observe(block, self._price_names)
        return super().scan_block(block, ts)

    def book_key(self, symbol: str, instrument_id: str, venue: str, day: int) -> BookKey:
        if not (instrument_id and self.vendor):
            return super().book_key(symbol, instrument_id, "" if self.is_consolidated else venue, day)
        symbol = symbol or (self._symbology.symbols.symbol(instrument_id, day) if self._symbology else "")
        return book_of(self, symbol, instrument_id, venue, is_consolidated=self.is_consolidated)

    def use_rtype(self, rtype: int) -> None:
        """Takes in the table's record type, before any of its rows."""

    def _times_and_books(self, block: RowBlock) -> Rows:
        if "rtype" in block:
            labels, index = block.categories("rtype")
            if self._rtype is None:
                self._rtype = labels[0]
                self.use_rtype(int(block.parse("rtype", 0)[0][0]))
            is_other = (np.array(labels) != self._rtype)[index]
            block.reject("rtype", is_other, f"is not the {self._rtype} of the rows above it. Give one schema a file")
        return super()._times_and_books(block)


class LevelExport(Export, LevelTableReader):
    """Reads what is left of a book's export without its actions and flags."""


class TradeExport(Export, TradeTableReader):
    """Reads the schema `trades`."""


class BarExport(Export, BarTableReader):
    def use_rtype(self, rtype: int) -> None:
        self.interval_ns = self.interval_ns or BAR_INTERVAL_NS.get(rtype, 0)


class StatusExport(Export):
    kind = schema = "status"

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        actions, bad_row = block.parse("action", 0) if "action" in block else (None, 0)
        if actions is None or bad_row >= 0:  # left out, or saved by name
            actions = np.zeros(len(block), np.int64)
        return {"action": actions, "is_trading": block.codes("is_trading", _TRADING)}


class BookExport(Export):
    """Reads levels or orders, by the rules of their DBN records."""

    scan_columns = "action", "size", "flags"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self.has_trades = "action" in layout.columns
        self.is_incremental, self._counts_orders = not layout.depth, config.data.order_counts
        self.forgets_at_gaps = not self.is_incremental
        levels = range(min(layout.depth, LEVELS) * self._counts_orders)
        self._count_names = [f"{side}ct{level:02}" for level in levels for side in ("bid", "ask")]
        layout.columns.update(find_columns(layout.header, {name: [name] for name in self._count_names}))
        self._set_schema(f"mbp-{layout.depth}" if layout.depth else "mbo")

    def use_rtype(self, rtype: int) -> None:
        schema = SCHEMA_OF_RTYPE.get(rtype, "")
        if self.layout.depth == 1 and ("bbo" in schema or schema in CONSOLIDATED):
            self.has_trades &= "bbo-" not in schema
            self._set_schema(schema)

    def _set_schema(self, schema: str) -> None:
        self.schema = self._book_schema = schema
        self.is_consolidated = schema in CONSOLIDATED or "bid_pb_00" in self.layout.header
        if schema == "mbp-1" and self.has_trades:
            self.schema = "tbbo"  # which has the same record type, until `scan` meets a record that is not a trade

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        return book_updates(chunks, self, gap_ns, stats, counts_orders=self._counts_orders)

    def _times_and_books(self, block: RowBlock) -> Rows:
        rows = super()._times_and_books(block)
        if self.layout.time_name == "tsevent":
            # A snapshot's records carry their orders' old times. They were known with the next live record.
            ts, live = rows["ts"], np.flatnonzero(is_live(_parse_flags(block)))
            rows["ts"] = np.append(ts[live], ts.max())[np.searchsorted(live, np.arange(len(ts)))]
        return rows

    def is_live(self, block: RowBlock) -> Mask:
        # A sampled quote carries its last trade's time.
        return is_live(_parse_flags(block)) & ("bbo-" not in self.schema)

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        super().scan_block(block, ts)
        if not (self.has_trades and "size" in block):
            return {}
        traded = block.codes("action", _ACTIONS) == ord("T")
        if not traded.all():
            self.schema = self._book_schema
        return {"volume": traded * block.sizes("size", 0)}

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        count, depth = len(block), self.layout.depth
        unset = np.full(count, ord("N"))
        rows: Rows = {
            "flags": _parse_flags(block),
            "action": (block.codes("action", _ACTIONS) if self.has_trades else unset).astype(np.uint8),
            "side": (block.codes("side", _SIDES) if self.has_trades and "side" in block else unset).astype(np.uint8),
            "size": block.sizes("size", size_decimals) if "size" in block else np.zeros(count, np.int64),
            "sequence": block.identifiers("sequence") if "sequence" in block else np.full(count, -1),
            "standalone": np.full(count, "bbo" in self.schema),
        }
        if depth:
            rows["levels"] = pad_levels(parse_levels(block, depth, self.prices, size_decimals))
            if self._counts_orders:
                rows["order_counts"] = self._parse_counts(block)
        else:
            rows["order_id"] = block.identifiers("order_id")
        rows["price"] = self.prices(block, "price") if "price" in block else np.full(count, MISSING)
        return rows

    def _parse_counts(self, block: RowBlock) -> Ints:
        if not all(name in block for name in self._count_names):
            raise no_order_counts(self.name)
        counts = np.zeros((len(block), 2 * LEVELS), np.int64)
        counts[:, : len(self._count_names)] = np.stack([block.sizes(name, 0) for name in self._count_names], 1)
        return counts.reshape(-1, LEVELS, 2)


def _parse_flags(block: RowBlock) -> np.typing.NDArray[np.uint8]:
    if "flags" not in block:
        return np.zeros(len(block), np.uint8)
    flags = block.numbers("flags", required=True)
    block.reject("flags", (flags < -128) | (flags > 255), "does not fit in the one byte of flags")
    return flags.astype(np.uint8)


def _read_definitions(table: Table, layout: Layout, config: ReadConfig) -> Iterator[Definition]:
    keys, amounts = ("symbol", "instrument_id"), ("min_price_increment", "unit_of_measure_qty")
    texts = "unit_of_measure", "currency", "settl_currency", "match_algorithm"
    columns = {name: layout.columns[name] for name in ("time", *keys, *amounts) if name in layout.columns}
    columns |= find_columns(layout.header, {name: [name.replace("_", "")] for name in texts})
    scale = PriceScale(layout, str(table))
    for block in table.blocks(columns):
        scale.observe(block, tuple(name for name in amounts if name in block))
    # The setting may be meant for the book's table, so it only settles a doubt.
    decimals = 0 if scale.is_fixed_point(config.data.fixed_point) else DECIMALS
    for block in table.blocks(columns):
        cells = {name: block.text(name).to_pylist() if name in block else [""] * len(block) for name in keys + texts}
        numbers = (
            block.numbers(name, decimals).tolist() if name in block else [MISSING] * len(block) for name in amounts
        )
        yield from map(Definition, *(cells[name] for name in keys), *numbers, *(cells[name] for name in texts))
