"""LOBSTER: a message file and an orderbook file with no headers, which match row for row."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from leadline.data.config import DataConfig, ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update, forward_fill, update_of_row, with_matches
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import CsvFile
from leadline.data.market import DAY_NS, DECIMALS, LEVELS, MISSING, NANO, PRICES, SIZES, BookKey, Ints, Mask, Trades
from leadline.data.vendors.columns import MAX_LEVELS
from leadline.data.vendors.levels import pad_levels, parse_levels
from leadline.data.vendors.lobster_pairing import ADD, CROSS, EXECUTION, HALT, HIDDEN, PairCheck
from leadline.data.vendors.reader import Reader, RowFilter, Rows, last_of_run, row_count, take, whole_updates
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

PRICE_DECIMALS = 5  # prices are dollars times 10,000, so this many more make units of 1e-9
_RESUME = 10**PRICE_DECIMALS  # a halt message's price: -1 halts, 0 reopens quoting, 1 resumes trading
_PARTNER = {"message": "orderbook", "orderbook": "message"}
_SUFFIXES = r"(\.(csv|txt|gz|zst|bz2|xz|zip))*"
_OWN_NAME = r"(.+)_\d{4}-\d\d-\d\d_\d+_\d+_message_\d+"  # the ticker, date, first and last millisecond, and depth
_MESSAGE_COLUMNS = "time", "type", "order_id", "size", "price", "direction"
_LEVEL_COLUMNS = "ask_price", "ask_size", "bid_price", "bid_size"
_EMPTY_PRICE = 9_999_999_999 * 10**PRICE_DECIMALS  # the price of an empty level, with either sign


class Half(NamedTuple):
    """One file of a pair."""

    kind: str  # message or orderbook
    first_column: int  # 1 if an index column comes first
    table: CsvFile

    def blocks(self, names: Sequence[str]) -> Iterator[RowBlock]:
        return self.table.blocks({name: self.first_column + index for index, name in enumerate(names)})


def open_half(source: InputFile, head: bytes, config: ReadConfig) -> Half | None:
    table = CsvFile.open(source, head, config.data.decimal, is_record=lambda cells: _classify(cells) is not None)
    return Half(*shape, table) if table and (shape := _classify(table.header)) else None


def open_named_half(source: InputFile, head: bytes, config: ReadConfig) -> Half | None:
    """Opens a half whose partner lies beside it. With a header added, it would pass for a table of its own."""
    half = open_half(source, head, config) if re.search("message|orderbook", source.name.lower()) else None
    has_header = half and half.table.skipped_lines
    return half if half and has_header and _find_partner(half, [], config) else None


def _classify(cells: list[str]) -> tuple[str, int] | None:
    """Return the kind of half that a row belongs to, and its first column."""
    while cells and not cells[-1]:
        cells = cells[:-1]
    for first in (0, 1):
        # Newer message files add a seventh column, the market participant.
        numeric = cells[first:-1] if len(cells) - first == 7 else cells[first:]
        try:
            numbers = [float(cell.replace(",", ".")) for cell in numeric]
        except ValueError:
            continue
        if not all(number.is_integer() for number in numbers[1:]):
            continue
        if len(numbers) == 6 and 0 <= numbers[0] <= 86_400 and ADD <= numbers[1] <= HALT and abs(numbers[5]) <= 1:
            return "message", first
        if numbers and len(numbers) % 4 == 0 and all(100 <= abs(price) < 1e10 for price in numbers[::2]):
            return "orderbook", first
    return None


def pair_up(halves: Sequence[Half], config: ReadConfig) -> list["LobsterReader"]:
    """Match halves by name, looking beside each for its partner. One left over of each kind makes a pair too."""
    pairs: dict[object, dict[str, Half]] = {}
    unpaired = []
    for half in halves:
        if partner := _find_partner(half, halves, config):
            pair = {half.kind: half, partner.kind: partner}
            pairs[pair["message"].table.source.identity] = pair
        else:
            unpaired.append(half)
    if sorted(half.kind for half in unpaired) == ["message", "orderbook"]:
        pairs[None] = {half.kind: half for half in unpaired}
    elif unpaired:
        kind, _, table = unpaired[0]
        raise LeadlineError(
            f"{table}: this looks like a LOBSTER {kind} file, half of a pair. Give its {_PARTNER[kind]} file too."
        )
    return [LobsterReader(pair["message"], pair["orderbook"], config.data) for pair in pairs.values()]


def _find_partner(half: Half, halves: Sequence[Half], config: ReadConfig) -> Half | None:
    file = half.table.source
    stem = re.sub(f"{_SUFFIXES}$", "", file.name.lower())
    pattern = re.escape(stem.replace(half.kind, _PARTNER[half.kind])) + _SUFFIXES

    def first_partner(files: Iterable[InputFile], *, beside: bool) -> Half | None:
        for other in files:
            is_named = half.kind in stem and re.fullmatch(pattern, other.name.lower())
            if is_named and beside == (PurePath(str(other)).parent == PurePath(str(file)).parent):
                partner = open_half(other, other.head(), config)
                if partner and partner.kind != half.kind:
                    return partner
        return None

    given = [other.table.source for other in halves]
    return (
        first_partner(given, beside=True)
        or first_partner(file.siblings(), beside=True)
        or first_partner(given, beside=False)
    )


class LobsterReader(Reader):
    schema = "LOBSTER"
    has_trades = True

    def __init__(self, messages: Half, books: Half, config: DataConfig) -> None:
        super().__init__((messages.table.source, books.table.source), str(messages.table))
        self._messages, self._books = messages, books
        self._depth = min(len(books.table.header) // 4, LEVELS)
        self._midnight_ns = self._find_midnight_ns(config.date)
        if len(books.table.header) > 4 * MAX_LEVELS + 1:
            raise LeadlineError(f"{books.table}: there are more levels than the limit of {MAX_LEVELS:,}.")

    def scan(self) -> Iterator[Rows]:
        file = self.inputs[0]
        named = re.match(_OWN_NAME, file.name)
        guess = re.sub(r"(?i)[-_ ]messages?(?![a-z]).*", "", file.symbol)
        self.book_index(BookKey(named[1]) if named else BookKey(guess, guessed=True))
        return map(self._times_and_books, self._messages.blocks(["time"]))

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        """Yield the rows of both files side by side, up to the end of the shorter."""
        streams = self._message_rows(size_decimals), self._book_rows(size_decimals)
        pending: list[Rows] = [{}, {}]
        check = PairCheck(f"{self.name} and {self.inputs[1].name}", self._depth)
        while True:
            pending = [rows if row_count(rows) else next(rest, {}) for rows, rest in zip(pending, streams, strict=True)]
            if not (common := min(map(row_count, pending))):
                break
            rows = take(pending[0], slice(common)) | take(pending[1], slice(common))
            pending = [take(rows, slice(common, None)) for rows in pending]
            check.add(rows, rows.pop("message_line"), rows.pop("book_line"))
            if (kept := keep(rows)).any():
                yield take(rows, kept) if not kept.all() else rows
        extra = max(row_count(rows) + sum(map(row_count, rest)) for rows, rest in zip(pending, streams, strict=True))
        check.finish(extra)
        if extra:
            self.dropped["unpaired_row"] = extra
            pair = " and ".join(file.name for file in self.inputs)
            self.warnings.append(f"{pair}: one is cut off {extra:,} rows before the other. The rows of both were read.")

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        was_halted, orders = False, _core.OrderTimes()
        for rows in whole_updates(chunks, lambda rows: {"ends": last_of_run(rows["ts"])}, stats):
            ends, kind = rows["ends"], rows["type"]
            traded = np.isin(kind, (EXECUTION, HIDDEN, CROSS))
            # A halt lasts until the resume message. An execution also shows that trading is back.
            is_halt = kind == HALT
            halted = forward_fill(is_halt & (rows["price"] != _RESUME), traded | is_halt, was_halted)
            was_halted = halted[-1]
            # `direction` is the resting order's side. It says nothing dependable for hidden orders and crosses.
            side = np.where(kind == EXECUTION, -rows["direction"], 0).astype(np.int8)
            trades = Trades(update_of_row(ends), rows["price"], rows["size"], side).where(traded & (rows["size"] > 0))
            change = rows["size"] * np.select([kind == ADD, kind <= EXECUTION], [1, -1], 0) * (rows["order_id"] > 0)
            orders.replay(rows["ts"], rows["order_id"], change, priority_ts := np.empty(len(kind), np.int64))
            is_matched = (kind == EXECUTION) & (change < 0)
            trades = with_matches(trades, is_matched.astype(np.int64), traded & (rows["size"] > 0))
            matches = np.column_stack([rows["size"], priority_ts])[is_matched]
            breaks = any_in_update(is_halt, ends)
            levels = rows["levels"].compress(ends, axis=0)
            yield Updates(rows["ts"][ends], levels, breaks, trades, {"halted": halted[ends]}, matches=matches)

    def _times_and_books(self, block: RowBlock) -> Rows:
        since_midnight = block.numbers("time", DECIMALS, required=True)
        block.reject("time", (since_midnight < 0) | (since_midnight > DAY_NS), "is not a second of the day")
        return {"ts": self._midnight_ns + since_midnight, "book": np.zeros(len(block), np.int64)}

    def _message_rows(self, size_decimals: int) -> Iterator[Rows]:
        for block in self._messages.blocks(_MESSAGE_COLUMNS):
            kind, direction = (block.numbers(name, required=True) for name in ("type", "direction"))
            block.reject("type", (kind < ADD) | (kind > HALT), "is not a message type from 1 to 7")
            block.reject("direction", np.abs(direction) > 1, "is not 1 or -1")
            price, size = block.numbers("price", PRICE_DECIMALS, required=True), block.sizes("size", size_decimals)
            _require_cells(block, "size", size == 0)
            rows = {"type": kind, "price": price, "size": size, "direction": direction, "message_line": block.lines}
            yield self._times_and_books(block) | rows | {"order_id": _order_ids(block)}

    def _book_rows(self, size_decimals: int) -> Iterator[Rows]:
        names = [f"{part} {level + 1}" for level in range(self._depth) for part in _LEVEL_COLUMNS]
        for block in self._books.blocks(names):
            levels = parse_levels(block, self._depth, _parse_prices, size_decimals)
            # A level that is not there may be left blank, but not half of one.
            is_half = (levels[:, PRICES] == MISSING) != (levels[:, SIZES] == 0)
            for side, level in np.argwhere(is_half.any(axis=0)):
                for part in "price", "size":
                    _require_cells(block, f"{('bid', 'ask')[side]}_{part} {level + 1}", is_half[:, side, level])
            yield {"levels": pad_levels(levels), "book_line": block.lines}

    def _find_midnight_ns(self, date: datetime.date | None) -> int:
        name = self.inputs[0].name
        advice = "Give one with --set data.date=YYYY-MM-DD."
        if date is None and (match := re.search(r"\d{4}-\d\d-\d\d", name)):
            try:
                date = datetime.date.fromisoformat(match[0])
            except ValueError as error:
                raise LeadlineError(f"{self.name}: {match[0]} in its name is not a date. {advice}") from error
        if date is None:
            date = datetime.date(1970, 1, 1)
            self.warnings.append(f"{name}: no date in the name, so 1970-01-01 is used. {advice}")
        if not 1970 <= date.year < 2200:
            raise LeadlineError(f"{self.name}: the date {date} is outside the years 1970 to 2200.")
        return int(datetime.datetime.combine(date, datetime.time(), ZoneInfo("America/New_York")).timestamp()) * NANO


def _order_ids(block: RowBlock) -> Ints:
    """Returns the ids, or 0 where they are missing or a spreadsheet has rounded them. Only queues need them."""
    ids, bad_row = block.parse("order_id", 0)
    is_rounded = "E+" in block.text("order_id")[0].as_py().upper()
    return np.where((ids == MISSING) | (bad_row >= 0 or is_rounded), 0, ids)


def _parse_prices(block: RowBlock, name: str) -> Ints:
    prices = block.numbers(name, PRICE_DECIMALS)
    return np.where(np.abs(prices) == _EMPTY_PRICE, MISSING, prices)


def _require_cells(block: RowBlock, name: str, needed: Mask) -> None:
    if needed.any():
        block.where(needed).numbers(name, required=True)
