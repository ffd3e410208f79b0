"""Databento's CSV export: MBP-10, MBP-1, TBBO and MBO. A time column and levels are all that is needed."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from leadline.data.config import DataConfig
from leadline.data.events import Tally
from leadline.data.market import DECIMALS, LEVELS, MISSING, Ints, Mask
from leadline.data.readers.block import Block
from leadline.data.readers.databento import ACTIONS, SIDES, DatabentoReader
from leadline.data.readers.reader import Book, Extent, Rows
from leadline.data.readers.text import TextFile
from leadline.runtime.errors import LeadlineError

_TIMES = "ts_recv", "local_timestamp", "ts_event", "timestamp", "ts", "time"  # best first
_ORDERS = "action", "side", "price", "size", "order_id"
_IDENTITY = "symbol", "instrument_id", "publisher_id", "flags", "action"
_ACTIONS = {chr(code): code for code in ACTIONS} | {"": ord("N")}
_SIDES = {chr(code): code for code in SIDES} | {"": ord("N")}
_LEAST_FIXED_POINT = 10**6  # as fixed point this is a price of 0.001; as a decimal, a million


def is_header(cells: list[str]) -> bool:
    return bool(set(_TIMES) & set(cells)) and ("bid_px_00" in cells or set(_ORDERS) <= set(cells))


def _level(depth: int) -> list[str]:
    return [f"{name}_{depth:02}" for name in ("bid_px", "bid_sz", "ask_px", "ask_sz")]


class CsvReader(DatabentoReader):
    def __init__(self, file: TextFile, config: DataConfig) -> None:
        super().__init__()
        self.paths, self._file, self._header = (file.path,), file, file.first_row
        self._time = next(name for name in _TIMES if name in self._header)
        self._fixed_point = config.fixed_point
        self._unnamed = config.symbol or file.path.name.split(".")[0]
        depths = [int(name[-2:]) for name in self._header if re.fullmatch(r"(bid|ask)_(px|sz)_0\d", name)]
        self._levels = [_level(depth) for depth in range(min(max(depths, default=-1) + 1, LEVELS))]
        for name in (name for level in self._levels for name in level):
            if (count := self._header.count(name)) != 1:
                raise LeadlineError(f"{file.path}: the column {name} is {'there twice' if count else 'missing'}.")
        self._only_trades = len(self._levels) == 1 and "action" in self._header

    def survey(self) -> dict[Book, Extent]:
        extents = super().survey()
        self.schema = "tbbo" if self._only_trades else f"mbp-{len(self._levels)}" if self._levels else "mbo"
        self.format = f"Databento CSV {self.schema}"
        return extents

    def identities(self) -> Iterator[Rows]:
        for block in self._blocks(_IDENTITY, quiet=True):
            self._only_trades = self._only_trades and bool((block.codes("action", _ACTIONS) == ord("T")).all())
            yield {"ts": block.times(self._time), "book": self._book_numbers(block), "flags": _flags(block)}

    def records(self, wanted: Mask, tally: Tally) -> Iterator[Rows]:
        levels = [name for level in self._levels for name in level]
        for block in self._blocks([*_IDENTITY, *_ORDERS, "sequence", *levels], quiet=False):
            book = self._book_numbers(block)
            if (keep := wanted[book]).any():
                yield {"book": book[keep], **self._columns(block.where(keep))}

    def _blocks(self, names: Sequence[str], *, quiet: bool) -> Iterator[Block]:
        present = [name for name in dict.fromkeys([self._time, *names]) if name in self._header]
        # Of two columns with one name, take the first: pandas writes its index, the receive time, there.
        return self._file.blocks([self._header.index(name) for name in present], present, quiet=quiet)

    def _columns(self, block: Block) -> Rows:
        nothing = np.full(len(block), ord("N"), np.uint8)
        rows: Rows = {
            "ts": block.times(self._time),
            "flags": _flags(block),
            "action": block.codes("action", _ACTIONS) if "action" in block else nothing,
            "side": block.codes("side", _SIDES) if "side" in block else nothing,
            "size": block.sizes("size") if "size" in block else np.zeros(len(block), np.int64),
        }
        if self._levels:
            columns = [
                [self._prices(block, name) if "_px_" in name else block.sizes(name) for name in level]
                for level in self._levels
            ]
            rows["levels"] = np.array(columns).T
        else:
            rows["order_id"] = block.identifiers("order_id")
        rows["price"] = self._prices(block, "price") if "price" in block else np.full(len(block), MISSING)
        if "sequence" in block:
            rows["sequence"] = block.identifiers("sequence")
        if self.schema == "tbbo":
            rows["alone"] = np.ones(len(block), dtype=bool)
        return rows

    def _prices(self, block: Block, name: str) -> Ints:
        """The export writes decimals, or whole numbers of 1e-9. The first prices tell which."""
        if self._fixed_point is None:
            prices = block.numbers(name)
            if not len(defined := prices[(prices != MISSING) & (prices != 0)]):
                return block.numbers(name, DECIMALS)
            self._fixed_point = bool(np.median(np.abs(defined)) >= _LEAST_FIXED_POINT)
        return block.numbers(name, 0 if self._fixed_point else DECIMALS)

    def _book_numbers(self, block: Block) -> Ints:
        symbols, symbol = block.categories("symbol") if "symbol" in block else ([""], np.zeros(len(block), np.int64))
        ids, publishers = (
            block.numbers(name) if name in block else np.full(len(block), MISSING)
            for name in ("instrument_id", "publisher_id")
        )
        key = symbol
        for column in (ids, publishers):
            key = key * len(block) + np.unique(column, return_inverse=True)[1]
        _, firsts, inverse = np.unique(key, return_index=True, return_inverse=True)
        numbers = []
        for first in firsts:
            instrument_id, publisher = (None if c[first] == MISSING else int(c[first]) for c in (ids, publishers))
            name = symbols[symbol[first]] or (self._unnamed if instrument_id is None else str(instrument_id))
            numbers.append(self.number(Book(name, instrument_id, publisher)))
        return np.array(numbers)[inverse]


def _flags(block: Block) -> np.typing.NDArray[np.uint8]:
    if "flags" not in block:
        return np.zeros(len(block), np.uint8)
    flags = block.numbers("flags", required=True)
    block.refuse("flags", (flags < -128) | (flags > 255), "does not fit in the one byte of flags")
    return flags.astype(np.uint8)
