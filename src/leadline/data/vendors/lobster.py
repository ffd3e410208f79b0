"""LOBSTER: a message file and an orderbook file with no headers, which match row for row."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from leadline.data.config import DataConfig, ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update, forward_fill, update_of_row
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import CsvFile
from leadline.data.market import ASK_PX, BID_PX, DAY_NS, DECIMALS, LEVELS, MISSING, NANO, BookKey, Ints, Mask, Trades
from leadline.data.vendors.columns import MAX_LEVELS
from leadline.data.vendors.reader import Reader, RowFilter, Rows, last_of_run, row_count, take, whole_updates
from leadline.data.vendors.tables import pad_levels, parse_levels
from leadline.runtime.messages import LeadlineError

ADD, EXECUTION, HIDDEN, CROSS, HALT = 1, 4, 5, 6, 7
PRICE_DECIMALS = 5  # prices are dollars times 10,000, so this many more make units of 1e-9
_RESUME = 10**PRICE_DECIMALS  # a halt message's price: -1 halts, 0 reopens quoting, 1 resumes trading
_PARTNER = {"message": "orderbook", "orderbook": "message"}
_SUFFIXES = r"(\.(csv|txt|gz|zst|bz2|xz|zip))*"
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
    files = sorted((other.table.source for other in halves), key=lambda other: other.path.parent != file.path.parent)
    for candidate in [*files, *file.siblings()]:
        if half.kind in stem and re.fullmatch(pattern, candidate.name.lower()):
            partner = open_half(candidate, candidate.head(), config)
            if partner and partner.kind != half.kind:
                return partner
    return None


class LobsterReader(Reader):
    schema = "LOBSTER"
    has_trades = True

    def __init__(self, messages: Half, books: Half, config: DataConfig) -> None:
        super().__init__((messages.table.source, books.table.source), str(messages.table))
        self._messages, self._books = messages, books
        name = self.inputs[0].name
        self.book_index(BookKey(name.split("_")[0] if "_" in name else config.symbol or name.split(".")[0]))
        self._midnight_ns = self._find_midnight_ns(config.date)
        if len(books.table.header) > 4 * MAX_LEVELS + 1:
            raise LeadlineError(f"{books.table}: there are more levels than the limit of {MAX_LEVELS:,}.")

    def scan(self) -> Iterator[Rows]:
        return map(self._times_and_books, self._messages.blocks(["time"]))

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        """Yield the rows of both files side by side, up to the end of the shorter."""
        streams = self._message_rows(size_decimals), self._book_rows(size_decimals)
        pending: list[Rows] = [{}, {}]
        adds = missing_adds = 0
        while True:
            pending = [rows if row_count(rows) else next(rest, {}) for rows, rest in zip(pending, streams, strict=True)]
            if not (common := min(map(row_count, pending))):
                break
            rows = take(pending[0], slice(common)) | take(pending[1], slice(common))
            pending = [take(rows, slice(common, None)) for rows in pending]
            in_book = _adds_in_book(rows)
            adds += len(in_book)
            missing_adds += int(np.count_nonzero(~in_book))
            if (kept := keep(rows)).any():
                yield take(rows, kept) | {"levels": pad_levels(rows["levels"][kept])}
        extra = max(row_count(rows) + sum(map(row_count, rest)) for rows, rest in zip(pending, streams, strict=True))
        self._check_pair(adds, missing_adds, extra)

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        was_halted = False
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
            breaks = any_in_update(is_halt, ends)
            yield Updates(rows["ts"][ends], rows["levels"][ends], breaks, trades, {"halted": halted[ends]})

    def _check_pair(self, adds: int, missing_adds: int, extra: int) -> None:
        pair = " and ".join(file.name for file in self.inputs)
        if missing_adds > adds / 20:
            mismatch = f"{missing_adds:,} of {adds:,} new orders do not show in the book beside them"
            if extra:
                raise LeadlineError(f"{pair} are not a pair: their lengths differ by {extra:,} rows, and {mismatch}.")
            self.warnings.append(f"{pair} may not be a pair: {mismatch}.")
        elif extra:
            self.dropped["unpaired_row"] = extra
            self.warnings.append(f"{pair}: one is cut off {extra:,} rows before the other. The rows of both were read.")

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
            yield self._times_and_books(block) | {"type": kind, "price": price, "size": size, "direction": direction}

    def _book_rows(self, size_decimals: int) -> Iterator[Rows]:
        depth = min(len(self._books.table.header) // 4, LEVELS)
        names = [f"{part} {level + 1}" for level in range(depth) for part in _LEVEL_COLUMNS]
        for block in self._books.blocks(names):
            yield {"levels": parse_levels(block, depth, _parse_prices, size_decimals)}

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


def _parse_prices(block: RowBlock, name: str) -> Ints:
    prices = block.numbers(name, PRICE_DECIMALS)
    return np.where(np.abs(prices) == _EMPTY_PRICE, MISSING, prices)


def _adds_in_book(rows: Rows) -> Mask:
    """Return whether each new order shows in the book, leaving out those deeper than the levels read."""
    adds = take(rows, rows["type"] == ADD)
    buys, price = adds["direction"][:, None] > 0, adds["price"][:, None]
    side = np.where(buys, adds["levels"][:, BID_PX], adds["levels"][:, ASK_PX])
    deeper = (side[:, -1] != MISSING) & np.where(buys, price < side, price > side)[:, -1]
    return np.asarray((side == price).any(axis=1)[~deeper])
