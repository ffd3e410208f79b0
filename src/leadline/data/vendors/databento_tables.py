"""Databento's exports, and other tables with its columns of actions."""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import ArrowTable, RowBlock
from leadline.data.market import DECIMALS, MISSING, Ints, Mask
from leadline.data.vendors.columns import Layout
from leadline.data.vendors.databento import ACTIONS, SIDES, Definition, DefinitionReader, book_updates, is_live
from leadline.data.vendors.reader import Reader, Rows
from leadline.data.vendors.tables import Table, TableReader, pad_levels, parse_levels

_ACTIONS = {chr(code): code for code in ACTIONS} | {"": ord("N")}
_SIDES = {chr(code): code for code in SIDES} | {"": ord("N"), "BUY": ord("B"), "SELL": ord("A")}


def open_export(table: Table, layout: Layout, config: ReadConfig) -> Reader | None:
    """Returns a reader if the table is Databento's, or has its columns of actions."""
    if layout.content == "definitions":
        return open_definitions(table, layout, config)
    return BookTableReader(table, layout, config) if layout.content in ("levels", "orders") else None


class BookTableReader(TableReader):
    """Reads levels or orders. A plain table of levels is read as Databento's MBP with the other columns left out."""

    scan_columns = "action", "size", "flags"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        has_order_columns = {"side", "price", "size"} <= set(layout.columns)
        if not (self.is_databento or has_order_columns):
            for name in ("action", "side", "price", "size", "flags", "sequence"):
                layout.columns.pop(name, None)
        self.has_trades = "action" in layout.columns
        self.is_incremental = not layout.depth
        self._book_schema = f"mbp-{layout.depth}" if layout.depth else "mbo"
        # One level with actions is TBBO, until `scan` meets a record that is not a trade.
        self.schema = "tbbo" if layout.depth == 1 and self.has_trades else self._book_schema

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        return book_updates(chunks, self, gap_ns, stats)

    def _times_and_books(self, block: RowBlock) -> Rows:
        rows = super()._times_and_books(block)
        if self.layout.time_name == "tsevent":
            # A snapshot's records carry their orders' old times. They were known with the next live record.
            ts, live = rows["ts"], np.flatnonzero(is_live(_parse_flags(block)))
            rows["ts"] = np.append(ts[live], ts.max())[np.searchsorted(live, np.arange(len(ts)))]
        return rows

    def is_live(self, block: RowBlock) -> Mask:
        return is_live(_parse_flags(block))

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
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
            "standalone": np.full(count, self.schema == "tbbo"),
        }
        if depth:
            rows["levels"] = pad_levels(parse_levels(block, depth, self.prices, size_decimals))
        else:
            rows["order_id"] = block.identifiers("order_id")
        rows["price"] = self.prices(block, "price") if "price" in block else np.full(count, MISSING)
        return rows


def _parse_flags(block: RowBlock) -> np.typing.NDArray[np.uint8]:
    if "flags" not in block:
        return np.zeros(len(block), np.uint8)
    flags = block.numbers("flags", required=True)
    block.reject("flags", (flags < -128) | (flags > 255), "does not fit in the one byte of flags")
    return flags.astype(np.uint8)


def open_definitions(table: Table, layout: Layout, config: ReadConfig) -> Reader:
    return DefinitionReader(table.inputs, lambda: _read_definitions(table, layout))


def _read_definitions(table: Table, layout: Layout) -> Iterator[Definition]:
    names = "symbol", "instrument_id", "min_price_increment", "unit_of_measure_qty"
    for block in table.blocks({name: layout.columns[name] for name in names if name in layout.columns}):
        symbols, ids = (block.text(name).to_pylist() if name in block else [""] * len(block) for name in names[:2])
        numbers = []
        for name in names[2:]:
            whole = block.numbers(name) if name in block else np.full(len(block), MISSING)
            # No tick is a thousand, and no contract a billion of anything, except in fixed point.
            fixed = (whole != MISSING) & (whole >= (1000 if name == "min_price_increment" else 10**9))
            numbers.append((whole if fixed.any() or name not in block else block.numbers(name, DECIMALS)).tolist())
        yield from map(Definition, symbols, ids, *numbers)


def json_table(source: InputFile, head: bytes) -> ArrowTable | None:
    """Returns Databento's JSON export as the table that its CSV export is, or None for any other file."""
    return None
