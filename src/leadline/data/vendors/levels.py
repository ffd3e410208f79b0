"""The reader of tables in which each row holds a whole book."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update, update_of_row
from leadline.data.io.list_cells import holds_lists, list_items
from leadline.data.io.row_block import RowBlock
from leadline.data.market import (
    DECIMALS,
    LEVELS,
    MISSING,
    NANO,
    PRICES,
    SIZES,
    Ints,
    Trades,
    from_nanos,
)
from leadline.data.vendors.columns import LEVEL_PARTS, Layout
from leadline.data.vendors.reader import Rows, last_of_run, lead, whole_updates
from leadline.data.vendors.tables import Table, TableReader
from leadline.runtime.messages import LeadlineError

_MIN_LEAPS = 20


class LevelTableReader(TableReader):
    """Reads rows that each hold a whole book, with a column for each level or a list of them in a cell."""

    is_sortable = True

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self.scan_columns = ("bid_price 1", "bid_size 1", "ask_size 1")
        self._has_lists = self.has_sizes = False  # columns of sizes may be there, and all be empty or 0
        self._is_worst_first: dict[str, bool] = {}  # by side, once its lists have shown their order
        self.has_trades = {"trade_price", "trade_size"} <= set(layout.columns)
        self.schema = "levels"

    def scan(self) -> Iterator[Rows]:
        yield from super().scan()
        if not self.has_sizes and not self.layout.vendor.vendor:
            self.notes.append("No column of sizes was found. If there are some, map columns.bid_size and ask_size.")

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        if not self.has_sizes:
            self._has_lists |= holds_lists(block, "bid_price 1")
            block = self._unpack_lists(block) if self._has_lists else block
            sizes = (block.parse(name, DECIMALS) for name in ("bid_size 1", "ask_size 1") if name in block)
            self.has_sizes = any(bad_row >= 0 or (~np.isin(size, (0, MISSING))).any() for size, bad_row in sizes)
            depth = LEVELS if self._has_lists else self.layout.depth
            self.schema = f"{depth}-level book" + ("" if self.has_sizes else " without sizes")
        return {}

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        rows = {"update_id": block.identifiers("update_id")} if "update_id" in block else {}
        depth = LEVELS if self._has_lists else self.layout.depth
        if self.has_trades:
            rows |= {"price": self.prices(block, "trade_price"), "size": block.sizes("trade_size", size_decimals)}
        levels = parse_levels(
            self._unpack_lists(block) if self._has_lists else block, depth, self.prices, size_decimals
        )
        if not self.has_sizes:
            levels[:, SIZES] = (levels[:, PRICES] != 0) * 10**size_decimals
        return rows | {"levels": pad_levels(levels)}

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        def mark_ends(rows: Rows) -> Rows:
            return {"ends": last_of_run(rows["ts"]) | lead(rows["roll"], False) | self.rows_are_events}

        if self.layout.vendor.blank_is_unchanged:
            chunks = _with_unchanged_sides(chunks, gap_ns)
        for rows in whole_updates(chunks, mark_ends, stats):
            ends = rows["ends"]
            levels = rows["levels"] if ends.all() else rows["levels"].compress(ends, axis=0)
            if not {"symbol", "instrument_id"} & set(self.layout.columns):
                _require_one_instrument(rows, self.name)
            trades = Trades.none()
            if "price" in rows:
                trades = Trades(update_of_row(ends), rows["price"], rows["size"], np.zeros(len(ends), np.int8))
                trades = trades.where((rows["price"] != MISSING) & (rows["size"] > 0))
            breaks = any_in_update(rows["roll"], ends)
            order = rows["exchange_order"][ends] if self.gives_exchange_order else None
            quote_is_first = self.layout.vendor.quote_precedes_trade
            yield Updates(rows["ts"][ends], levels, breaks, trades, {}, quote_is_first, exchange_order=order)

    def _unpack_lists(self, block: RowBlock) -> RowBlock:
        """Returns the block with a column for each level's prices and sizes."""
        columns: dict[str, pa.Array] = {}
        for side, part in product(("bid", "ask"), ("price", "size")):
            if (name := f"{side}_{part} 1") not in block:
                continue
            if part == "price" and side not in self._is_worst_first:
                first, second = (replace(block, columns={name: item[0]}) for item in list_items(block, name, 2))
                prices = np.stack([first.numbers(name, DECIMALS), second.numbers(name, DECIMALS)])
                if rises := np.sign(prices[1] - prices[0])[((prices != MISSING) & (prices != 0)).all(axis=0)].sum():
                    self._is_worst_first[side] = (rises > 0) == (side == "bid")
            items = list_items(block, name, LEVELS, backwards=self._is_worst_first.get(side, False))
            for level, fields in enumerate(items, 1):
                parts = ("price", "size") if len(fields) == 2 else (part,)
                columns |= {f"{side}_{what} {level}": cells for what, cells in zip(parts, fields, strict=True)}
        return replace(block, columns=columns)


def _require_one_instrument(rows: Rows, where: str) -> None:
    """Refuses quotes that keep leaping by many spreads and over 1% within a minute, as those of two instruments do."""
    bid, ask = rows["levels"][:, PRICES, 0].T
    leap = np.abs(np.diff(bid))
    if np.count_nonzero(is_leap := leap > np.abs(bid[1:]) // 100) < _MIN_LEAPS:
        return
    spread = np.where((bid != 0) & (ask != 0), np.abs(ask - bid), MISSING // 100)
    is_leap &= (leap > 10 * (spread[1:] + spread[:-1])) & (np.diff(rows["ts"]) < 60 * NANO) & ~rows["roll"][1:]
    if np.count_nonzero(is_leap) >= max(_MIN_LEAPS, len(leap) / 20):
        at = int(is_leap.argmax())
        raise LeadlineError(
            f"{where}: the bid keeps leaping, as from {from_nanos(bid[at])} to {from_nanos(bid[at + 1])}, so the rows "
            "seem to be of several instruments. Name the column that tells them apart with columns.symbol."
        )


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
