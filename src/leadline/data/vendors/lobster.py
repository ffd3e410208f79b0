"""The reader of LOBSTER: a message file and an orderbook file with no headers, which match row for row."""

import datetime
import re
from collections.abc import Iterator, Sequence
from zoneinfo import ZoneInfo

import numpy as np

from leadline.data.config import DataConfig
from leadline.data.io.block import RowBlock
from leadline.data.io.inputs import InputFile
from leadline.data.io.text import TextFile
from leadline.data.market import ASK_PX, ASK_SZ, BID_PX, BID_SZ, DAY_NS, DECIMALS, LEVELS, MISSING, NANO, BookKey, Mask
from leadline.data.vendors.columns import MAX_LEVELS
from leadline.data.vendors.lobster_feed import ADD, HALT, PRICE_DECIMALS
from leadline.data.vendors.reader import Keep, Reader
from leadline.data.vendors.rows import Rows, length, take, ten_levels
from leadline.runtime.errors import LeadlineError

_KINDS = {"message": "orderbook", "orderbook": "message"}  # each with its partner
_SUFFIXES = r"(\.(csv|txt|gz|zst|bz2|xz|zip))*"
_MESSAGE = "time", "type", "order_id", "size", "price", "direction"
_PLACEHOLDER = 9_999_999_999 * 10**PRICE_DECIMALS  # the price of an empty level, with either sign


def open_half(source: InputFile, config: DataConfig) -> TextFile | None:
    return TextFile.open(source, source.head(), config, is_record=lambda cells: _shape(cells) is not None)


def _shape(cells: list[str]) -> tuple[str, int] | None:
    """Which half a row belongs to, and the column that it starts in, after any index."""
    while cells and not cells[-1]:
        cells = cells[:-1]
    for first in (0, 1):
        try:
            # Newer message files add a seventh column, the market participant.
            numbers = [
                float(cell.replace(",", "."))
                for cell in (cells[first:][:6] if len(cells) - first == 7 else cells[first:])
            ]
        except ValueError:
            continue
        if not all(number.is_integer() for number in numbers[1:]):
            continue
        if len(numbers) == 6 and 0 <= numbers[0] <= 86_400 and ADD <= numbers[1] <= HALT and abs(numbers[5]) <= 1:
            return "message", first
        if numbers and len(numbers) % 4 == 0 and all(100 <= abs(price) < 1e10 for price in numbers[::2]):
            return "orderbook", first
    return None


def _kind(half: TextFile) -> str:
    return (_shape(half.header) or ("",))[0]


def pair_up(halves: Sequence[TextFile], config: DataConfig) -> list["LobsterReader"]:
    """Match halves by name, looking beside each for its partner. One left over of each kind makes a pair too."""
    pairs: dict[object, list[TextFile]] = {}
    alone = []
    for half in halves:
        if partner := _partner(half, halves, config):
            pair = sorted([half, partner], key=_kind)
            pairs[pair[0].source.identity] = pair
        else:
            alone.append(half)
    if sorted(map(_kind, alone)) == [*_KINDS]:
        pairs[None] = sorted(alone, key=_kind)
    elif alone:
        own = _kind(alone[0])
        raise LeadlineError(
            f"{alone[0]}: this looks like a LOBSTER {own} file, half of a pair. Give its {_KINDS[own]} file too."
        )
    return [LobsterReader(messages, books, config) for messages, books in pairs.values()]


def _partner(half: TextFile, given: Sequence[TextFile], config: DataConfig) -> TextFile | None:
    own, stem = _kind(half), re.sub(f"{_SUFFIXES}$", "", half.source.name.lower())
    pattern = re.escape(stem.replace(own, _KINDS[own])) + _SUFFIXES
    near_first = sorted((file.source for file in given), key=lambda other: other.path.parent != half.source.path.parent)
    for source in [*near_first, *half.source.neighbours()]:
        if own in stem and re.fullmatch(pattern, source.name.lower()):
            found = open_half(source, config)
            if found and _kind(found) != own:
                return found
    return None


class LobsterReader(Reader):
    feed, schema, has_trades = "lobster", "LOBSTER", True

    def __init__(self, messages: TextFile, books: TextFile, config: DataConfig) -> None:
        super().__init__((messages.source, books.source), str(messages))
        self._messages, self._books = messages, books
        name = messages.source.name
        self.number(BookKey(name.split("_")[0] if "_" in name else config.symbol or name.split(".")[0]))
        self._midnight_ns = self._midnight(config)
        if len(books.header) > 4 * MAX_LEVELS + 1:
            raise LeadlineError(f"{books}: there are more levels than the limit of {MAX_LEVELS:,}.")

    @property
    def format(self) -> str:
        return "LOBSTER"

    def identities(self) -> Iterator[Rows]:
        return map(self._identify, _blocks(self._messages, _MESSAGE[:1]))

    def rows(self, keep: Keep, size_decimals: int) -> Iterator[Rows]:
        """Rows of both files side by side, up to the end of the shorter."""
        streams = self._message_rows(size_decimals), self._book_rows(size_decimals)
        held: list[Rows] = [{}, {}]
        adds = unexplained = 0
        while True:
            held = [rows if length(rows) else next(stream, {}) for rows, stream in zip(held, streams, strict=True)]
            if not (common := min(map(length, held))):
                break
            rows = take(held[0], slice(common)) | take(held[1], slice(common))
            held = [take(rows, slice(common, None)) for rows in held]
            shown = _adds_shown(rows)
            adds, unexplained = adds + len(shown), unexplained + int(np.count_nonzero(~shown))
            if (own := keep(rows)).any():
                yield take(rows, own) | {"levels": ten_levels(rows["levels"][own])}
        extra = max(length(rows) + sum(map(length, stream)) for rows, stream in zip(held, streams, strict=True))
        self._judge_pair(adds, unexplained, extra)

    def _judge_pair(self, adds: int, unexplained: int, extra: int) -> None:
        pair = " and ".join(own.name for own in self.inputs)
        if unexplained > adds / 20:
            mismatch = f"{unexplained:,} of {adds:,} new orders do not show in the book beside them"
            if extra:
                raise LeadlineError(f"{pair} are no pair: their lengths differ by {extra:,} rows, and {mismatch}.")
            self.warnings.append(f"{pair} may be no pair: {mismatch}.")
        elif extra:
            self.dropped["unpaired_row"] = extra
            self.warnings.append(f"{pair}: one is cut off {extra:,} rows before the other. The rows of both were read.")

    def _identify(self, block: RowBlock) -> Rows:
        since_midnight = block.numbers("time", DECIMALS, required=True)
        block.refuse("time", (since_midnight < 0) | (since_midnight > DAY_NS), "is not a second of the day")
        return {"ts": self._midnight_ns + since_midnight, "book": np.zeros(len(block), np.int64)}

    def _message_rows(self, size_decimals: int) -> Iterator[Rows]:
        for block in _blocks(self._messages, _MESSAGE):
            kind, direction = (block.numbers(name, required=True) for name in ("type", "direction"))
            block.refuse("type", (kind < ADD) | (kind > HALT), "is not a message type from 1 to 7")
            block.refuse("direction", np.abs(direction) > 1, "is not 1 or -1")
            price, size = block.numbers("price", PRICE_DECIMALS, required=True), block.sizes("size", size_decimals)
            yield self._identify(block) | {"type": kind, "price": price, "size": size, "direction": direction}

    def _book_rows(self, size_decimals: int) -> Iterator[Rows]:
        depth = min(len(self._books.header) // 4, LEVELS)
        order = {"ask price": ASK_PX, "ask size": ASK_SZ, "bid price": BID_PX, "bid size": BID_SZ}
        columns = {f"{name} {level + 1}": (row, level) for level in range(depth) for name, row in order.items()}
        for block in _blocks(self._books, list(columns)):
            levels = np.empty((len(block), 4, depth), np.int64)
            for name, (row, level) in columns.items():
                if row in (BID_SZ, ASK_SZ):
                    levels[:, row, level] = block.sizes(name, size_decimals)
                else:
                    prices = block.numbers(name, PRICE_DECIMALS)
                    levels[:, row, level] = np.where(np.abs(prices) == _PLACEHOLDER, MISSING, prices)
            yield {"levels": levels}

    def _midnight(self, config: DataConfig) -> int:
        name, date, advice = self._messages.source.name, config.date, "Give one with --set data.date=YYYY-MM-DD."
        if date is None and (match := re.search(r"\d{4}-\d\d-\d\d", name)):
            try:
                date = datetime.date.fromisoformat(match[0])
            except ValueError as error:
                raise LeadlineError(f"{self.name}: {match[0]} in its name is no date. {advice}") from error
        if date is None:
            date = datetime.date(1970, 1, 1)
            self.warnings.append(f"{name}: no date in the name, so 1970-01-01 is used. {advice}")
        if not 1970 <= date.year < 2200:
            raise LeadlineError(f"{self.name}: the date {date} is outside the years 1970 to 2200.")
        return int(datetime.datetime.combine(date, datetime.time(), ZoneInfo("America/New_York")).timestamp()) * NANO


def _blocks(half: TextFile, names: Sequence[str]) -> Iterator[RowBlock]:
    _, first = _shape(half.header) or ("", 0)
    return half.blocks({name: first + at for at, name in enumerate(names)})


def _adds_shown(rows: Rows) -> Mask:
    """For each new order that should be among the levels read, whether it is."""
    adds = take(rows, rows["type"] == ADD)
    buys, price = adds["direction"][:, None] > 0, adds["price"][:, None]
    side = np.where(buys, adds["levels"][:, BID_PX], adds["levels"][:, ASK_PX])
    deeper = (side[:, -1] != MISSING) & np.where(buys, price < side, price > side)[:, -1]
    shown: Mask = (side == price).any(axis=1)[~deeper]
    return shown
