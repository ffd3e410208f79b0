"""Readers of tables, whether in text, in Parquet or in memory. `columns.py` tells what a table holds."""

import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from leadline.data.config import ColumnsConfig, ReadConfig
from leadline.data.io.arrow import ArrowTable
from leadline.data.io.block import RowBlock
from leadline.data.io.inputs import InputFile
from leadline.data.io.lines import first_lines
from leadline.data.io.text import TextFile, normalise_name
from leadline.data.io.times import TimeReader
from leadline.data.market import DECIMALS, MISSING, BookKey, Ints
from leadline.data.vendors import columns
from leadline.data.vendors.bars import INTERVAL_NS, usual_interval_ns
from leadline.data.vendors.columns import BAR_PRICES, LEVEL_PARTS, Layout
from leadline.data.vendors.databento import ACTIONS, F_SNAPSHOT, SIDES
from leadline.data.vendors.definitions import Definition, Definitions
from leadline.data.vendors.reader import Keep, Reader
from leadline.data.vendors.rows import Rows, following, take, ten_levels
from leadline.runs.settings import duration_ns
from leadline.runtime.errors import LeadlineError

Table = TextFile | ArrowTable

_IDENTITY = "time", "date", "time_offset", "symbol", "instrument_id", "publisher_id", "exchange"
_ACTIONS = {chr(code): code for code in ACTIONS} | {"": ord("N")}
_SIDES = {chr(code): code for code in SIDES} | {"": ord("N"), "BUY": ord("B"), "SELL": ord("A")}
_AGGRESSORS = {"BUY": 1, "B": 1, "SELL": -1, "S": -1, "A": -1, "UNKNOWN": 0, "N": 0, "": 0}
_MIN_FIXED_POINT = 10**6  # as fixed point this is a price of 0.001; as a decimal, a million
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"


def find_text_table(source: InputFile, head: bytes, config: ReadConfig) -> TextFile | None:
    """A table with a header that Leadline knows, or else one that the user's mapping fits."""
    given = [
        (role, own)
        for role, value in config.columns
        if value and role != "time_offset_unit"
        for own in ([value] if isinstance(value, str) else value)
    ]
    names = {normalise_name(own) for _, own in given if not own.strip().isdecimal()}
    places = [(role, int(own) - 1) for role, own in given if own.strip().isdecimal()]

    def is_wide_enough(cells: list[str]) -> bool:
        return bool(given) and len(cells) > max([2, *(at for _, at in places)])

    def is_header(cells: list[str]) -> bool:
        return (
            is_wide_enough(cells) and names <= set(map(normalise_name, cells))
            if names
            else columns.looks_like_header(cells)
        )

    def is_record(cells: list[str]) -> bool:
        prices = [at for role, at in places if role.endswith("price") or role in BAR_PRICES]
        return not names and is_wide_enough(cells) and any(re.fullmatch(_NUMBER, cells[at]) for at in prices)

    return TextFile.open(source, head, config.data, is_header, is_record)


def any_text_table(source: InputFile, head: bytes, config: ReadConfig) -> TextFile | None:
    """Anything with cells, in order to say what is wrong with it."""

    def has_cells(cells: list[str]) -> bool:
        return len(cells) > 3 and " ".join(cells).replace("\0", "").isprintable() and "\ufffd" not in "".join(cells)

    top = first_lines(head, 1)[0]
    is_text_table = re.search("[,;\t|]", top) and not re.match(r"\s*[\[{]", top)
    return TextFile.open(source, head, config.data, has_cells) if is_text_table else None


def open_table(table: Table, config: ReadConfig) -> Reader:
    layout = columns.recognise(table.header, config.columns, table)
    if layout.holds == "definitions":
        return Definitions(table.inputs, lambda: _definitions(table, layout))
    kinds: dict[str, Callable[[Table, Layout, ReadConfig], Reader]] = {
        "changes": _Changes,
        "bars": _Bars,
        "trades": _Trades,
    }
    return kinds.get(layout.holds, _Records)(table, layout, config)


class _TableReader(Reader):
    surveyed: tuple[str, ...] = ()  # the columns that the survey needs, besides those that identify a row

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table.inputs, str(table))
        self._table, self._layout, self._config, self._times = table, layout, config.data, TimeReader(config)
        self._sent = TimeReader(config.model_copy(update={"columns": ColumnsConfig()}), "sent")
        self._is_databento = layout.time_name in ("tsrecv", "tsevent") or "rtype" in layout.columns
        self._is_tardis = layout.time_name == "localtimestamp" and "exchange" in layout.columns
        # Only Databento's export writes prices in fixed point unasked.
        self._fixed_point = config.data.fixed_point if self._is_databento else bool(config.data.fixed_point)
        self._unnamed = table.inputs[0].likely_symbol() if table.inputs else "table"

    @property
    def format(self) -> str:
        vendor = "Databento " if self._is_databento else "Tardis " if self._is_tardis else ""
        return f"{vendor}{self._table.container} {self.schema}"

    def identities(self) -> Iterator[Rows]:
        for block in self._blocks([*_IDENTITY, *self.surveyed]):
            rows = self._identify(block)
            yield rows | self._survey(block, rows["ts"])

    def rows(self, keep: Keep, size_decimals: int) -> Iterator[Rows]:
        for block in self._blocks(self._layout.columns):
            rows = self._identify(block)
            if (own := keep(rows)).any():
                rows, block = take(rows, own), block.where(own)
                if "sent" in block and self.feed != "bars":
                    with suppress(LeadlineError):  # nothing else needs that column, so it may be blank or odd
                        self.count_delays((rows["ts"] - self._sent(block))[_flags(block) & F_SNAPSHOT == 0])
                yield rows | self._convert(block, size_decimals)

    def _survey(self, block: RowBlock, ts: Ints) -> Rows:
        return {}

    @abstractmethod
    def _convert(self, block: RowBlock, size_decimals: int) -> Rows: ...

    def _blocks(self, names: Iterable[str]) -> Iterator[RowBlock]:
        return self._table.blocks({name: self._layout.columns[name] for name in names if name in self._layout.columns})

    def _identify(self, block: RowBlock) -> Rows:
        blank = [""], np.zeros(len(block), np.int64)
        texts = [
            block.categories(name) if name in block else blank
            for name in ("symbol", "instrument_id", "publisher_id", "exchange")
        ]
        key = blank[1]
        for own, index in texts:
            key = key * len(own) + index
        _, firsts, inverse = np.unique(key, return_index=True, return_inverse=True)
        numbers = []
        for first in firsts:
            symbol, instrument_id, publisher, exchange = (
                own[index[first]].removesuffix(".0") if n else own[index[first]] for n, (own, index) in enumerate(texts)
            )
            # Outside Tardis, a column of exchanges says where the best quote came from, within one book.
            venue = publisher or (exchange.lower() if self._is_tardis else "")
            name = unicodedata.normalize("NFC", symbol) or instrument_id
            numbers.append(self.number(BookKey(name or self._unnamed, instrument_id, venue, guessed=not name)))
        return {"ts": self._times(block), "book": np.array(numbers)[inverse]}

    def _prices(self, block: RowBlock, name: str, *, required: bool = False) -> Ints:
        if self._fixed_point is None:
            prices = block.numbers(name)
            if len(defined := prices[(prices != MISSING) & (prices != 0)]):
                self._fixed_point = bool(np.median(np.abs(defined)) >= _MIN_FIXED_POINT)
                if self._fixed_point and not {"rtype", "publisher_id"} & set(self._layout.columns):
                    self.notes.append(
                        "The prices are taken as units of 1e-9. If not, add --set data.fixed_point=false."
                    )
        return block.numbers(name, 0 if self._fixed_point else DECIMALS, required=required)


class _Records(_TableReader):
    """Levels or orders. A plain table of levels is Databento's MBP with everything but the levels left out."""

    feed = "records"
    surveyed = "action", "size", "flags"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        if not self._is_databento and layout.holds == "levels" and not {"side", "price", "size"} <= set(layout.columns):
            for name in ("action", "side", "price", "size", "flags", "sequence"):
                layout.columns.pop(name, None)
        self.has_trades = "action" in layout.columns
        self.schema = "tbbo" if layout.depth == 1 and self.has_trades else self._untraded_schema

    @property
    def _untraded_schema(self) -> str:
        return f"mbp-{self._layout.depth}" if self._layout.depth else "mbo"

    def _identify(self, block: RowBlock) -> Rows:
        rows = super()._identify(block)
        if self._layout.time_name == "tsevent":
            # A snapshot's records carry their orders' old times. They were known with the next live record.
            ts, live = rows["ts"], np.flatnonzero(_flags(block) & F_SNAPSHOT == 0)
            rows["ts"] = np.append(ts[live], ts.max())[np.searchsorted(live, np.arange(len(ts)))]
        return rows

    def _survey(self, block: RowBlock, ts: Ints) -> Rows:
        if not (self.has_trades and "size" in block):
            return {}
        traded = block.codes("action", _ACTIONS) == ord("T")
        if not traded.all():
            self.schema = self._untraded_schema
        return {"volume": traded * block.sizes("size", 0)}

    def _convert(self, block: RowBlock, size_decimals: int) -> Rows:
        count, depth = len(block), self._layout.depth
        nothing = np.full(count, ord("N"))
        rows: Rows = {
            "flags": _flags(block),
            "action": (block.codes("action", _ACTIONS) if self.has_trades else nothing).astype(np.uint8),
            "side": (block.codes("side", _SIDES) if self.has_trades and "side" in block else nothing).astype(np.uint8),
            "size": block.sizes("size", size_decimals) if "size" in block else np.zeros(count, np.int64),
            "sequence": block.identifiers("sequence") if "sequence" in block else np.full(count, -1),
            "alone": np.full(count, self.schema == "tbbo"),
        }
        if depth:
            levels = np.empty((4, depth, count), np.int64)
            for row, part in enumerate(LEVEL_PARTS):
                for level in range(depth):
                    name = f"{part} {level + 1}"
                    levels[row, level] = (
                        self._prices(block, name) if "price" in part else block.sizes(name, size_decimals)
                    )
            rows["levels"] = ten_levels(levels.transpose(2, 0, 1))
        else:
            rows["order_id"] = block.identifiers("order_id")
        rows["price"] = self._prices(block, "price") if "price" in block else np.full(count, MISSING)
        return rows


class _Changes(_TableReader):
    """Tardis's incremental L2: each row sets the size at one price."""

    feed, schema = "diffs", "incremental L2"

    def _survey(self, block: RowBlock, ts: Ints) -> Rows:
        return {"ends": following(ts, -1) != ts}

    def _convert(self, block: RowBlock, size_decimals: int) -> Rows:
        return {
            "snapshot": block.codes("is_snapshot", {"TRUE": 1, "FALSE": 0, "1": 1, "0": 0}) == 1,
            "side": block.codes("side", {"BID": 1, "BUY": 1, "ASK": -1, "SELL": -1}).astype(np.int8),
            "price": self._prices(block, "price", required=True),
            "size": block.sizes("size", size_decimals),
        }


class _Trades(_TableReader):
    feed, schema = "trades", "trades"

    def _convert(self, block: RowBlock, size_decimals: int) -> Rows:
        side = block.codes("side", _AGGRESSORS).astype(np.int8)
        return {"side": side, "price": self._prices(block, "price"), "size": block.sizes("size", size_decimals)}


class _Bars(_TableReader):
    feed, schema = "bars", "bars"
    surveyed = "volume", "rtype"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self._interval_ns = duration_ns(config.data.bar_interval) if config.data.bar_interval else 0
        self._stamps_close = config.data.bar_stamp == "close" if config.data.bar_stamp else "close" in layout.time_name
        if "volume" not in layout.columns:
            self.notes.append("The bars have no column of volume that Leadline knows. columns.volume can name one.")
        if not (config.data.bar_stamp or self._is_databento or re.match("open|start|close", layout.time_name)):
            self.notes.append(
                "Each bar's time is taken as its open, and moved to its close. "
                "If the times are closes already, add --set data.bar_stamp=close."
            )

    def _survey(self, block: RowBlock, ts: Ints) -> Rows:
        if not self._interval_ns and "rtype" in block:
            self._interval_ns = INTERVAL_NS.get(int(block.parse("rtype", 0)[0][0]), 0)
        if not self._interval_ns and len(steps := np.diff(np.unique(ts)).astype(np.int64)):
            self._interval_ns = usual_interval_ns(steps, self.name, uneven_ok=self._stamps_close)
        return {"volume": block.sizes("volume", 0)} if "volume" in block else {}

    def _convert(self, block: RowBlock, size_decimals: int) -> Rows:
        if not (self._interval_ns or self._stamps_close):
            raise LeadlineError(
                f"{self.name}: one bar does not show how long bars are. Add --set data.bar_interval=1min."
            )
        volume = block.sizes("volume", size_decimals) if "volume" in block else np.zeros(len(block), np.int64)
        return {
            "bars": np.stack([*(self._prices(block, name) for name in BAR_PRICES), volume], axis=1),
            "interval": np.full(len(block), self._interval_ns),
            "stamps_close": np.full(len(block), self._stamps_close),
        }


def _flags(block: RowBlock) -> np.typing.NDArray[np.uint8]:
    if "flags" not in block:
        return np.zeros(len(block), np.uint8)
    flags = block.numbers("flags", required=True)
    block.refuse("flags", (flags < -128) | (flags > 255), "does not fit in the one byte of flags")
    return flags.astype(np.uint8)


def _definitions(table: Table, layout: Layout) -> Iterator[Definition]:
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
