"""LOBSTER: a message file and an orderbook file with no headers, which match row for row."""

import datetime
import re
from collections.abc import Generator, Iterator, Sequence, Set
from pathlib import Path
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np

from leadline.data.config import DataConfig
from leadline.data.events import Tally, Updates
from leadline.data.market import ASK_PX, ASK_SZ, BID_PX, BID_SZ, DAY_NS, DECIMALS, LEVELS, MISSING, NANO, Mask, Trades
from leadline.data.readers.block import Block
from leadline.data.readers.compression import Decompressed
from leadline.data.readers.reader import (
    Book,
    Clock,
    Extent,
    Reader,
    Rows,
    any_in_update,
    following,
    take,
    ten_levels,
    update_of_row,
    whole_updates,
)  # fmt: skip
from leadline.data.readers.text import TextFile
from leadline.runtime.errors import LeadlineError, warn

_ADD, _EXECUTION, _HIDDEN, _CROSS, _HALT = 1, 4, 5, 6, 7
_KINDS = {"message": "orderbook", "orderbook": "message"}  # each with its partner
_SUFFIXES = r"(\.(csv|txt|gz|zst))*"
_MESSAGE = "time", "type", "order_id", "size", "price", "direction"
_PRICE_DECIMALS = DECIMALS - 4  # prices are dollars times 10,000
_PLACEHOLDER = 9_999_999_999 * 10**_PRICE_DECIMALS  # the price of an empty level, with either sign
_RESUME = 10**_PRICE_DECIMALS  # a halt message's price: -1 halts, 0 reopens quoting, 1 resumes trading


def open_half(path: Path, head: bytes, config: DataConfig) -> TextFile | None:
    return TextFile.open(path, head, lambda cells: _is_message(cells) or _is_book(cells), config, header=False)


def _is_message(cells: list[str]) -> bool:
    """Newer files add a seventh column, the market participant."""
    pattern = r"\d{1,5}([.,]\d+)? [1-7] -?\d+ \d+ -?\d+ (-?1|0)"
    return len(cells) in (6, 7) and re.fullmatch(pattern, " ".join(cells[:6])) is not None


def _is_book(cells: list[str]) -> bool:
    return len(cells) % 4 == 0 and re.fullmatch(r"(-?\d{3,10} \d{1,9} )+", " ".join(cells) + " ") is not None


def pair_up(halves: Sequence[TextFile], config: DataConfig) -> list["LobsterReader"]:
    """Match halves by name, looking beside each for its partner. One left over of each kind makes a pair too."""
    pairs: dict[Path, list[TextFile]] = {}
    alone = []
    for half in halves:
        if partner := _partner(half, halves, config):
            pair = sorted([half, partner], key=_kind)
            pairs[pair[0].path.resolve()] = pair
        else:
            alone.append(half)
    if sorted(map(_kind, alone)) == [*_KINDS]:
        pairs[alone[0].path] = sorted(alone, key=_kind)
    elif alone:
        own = _kind(alone[0])
        raise LeadlineError(
            f"{alone[0].path}: this looks like a LOBSTER {own} file, which is half of a pair. "
            f"Give its {_KINDS[own]} file too."
        )
    return [LobsterReader(messages, books, config) for messages, books in pairs.values()]


def _kind(half: TextFile) -> str:
    return "message" if _is_message(half.first_row) else "orderbook"


def _partner(half: TextFile, given: Sequence[TextFile], config: DataConfig) -> TextFile | None:
    own, stem = _kind(half), re.sub(f"{_SUFFIXES}$", "", half.path.name.lower())
    pattern = re.escape(stem.replace(own, _KINDS[own])) + _SUFFIXES
    near_first = sorted((file.path for file in given), key=lambda path: path.parent != half.path.parent)
    for path in [*near_first, *sorted(half.path.parent.iterdir())]:
        if own in stem and re.fullmatch(pattern, path.name.lower()):
            found = open_half(path, Decompressed(path).head(), config)
            if found and _kind(found) != own:
                return found
    return None


class LobsterReader(Reader):
    format = schema = "LOBSTER"

    def __init__(self, messages: TextFile, books: TextFile, config: DataConfig) -> None:
        self.paths, self._messages, self._books = (messages.path, books.path), messages, books
        name = messages.path.name
        self._symbol = name.split("_")[0] if "_" in name else config.symbol or name.split(".")[0]
        self._midnight_ns = _midnight_ns(messages.path, config)

    def survey(self) -> dict[Book, Extent]:
        extent = None
        for block in self._messages.blocks([0], ["time"], quiet=True):
            ts = self._times(block)
            part = Extent(len(ts), int(ts[0]), int(ts[-1]))
            extent = part if extent is None else extent + part
        return {Book(self._symbol): extent} if extent else {}

    @classmethod
    def updates(cls, readers: Sequence[Self], books: Set[Book], tally: Tally) -> Generator[Updates]:
        clock = Clock(tally)
        for reader in readers:
            for rows in whole_updates(reader._stamped(clock, tally), _mark, tally):
                yield _updates(rows)

    def _stamped(self, clock: Clock, tally: Tally) -> Iterator[Rows]:
        halted = False
        for rows in self._joined(tally):
            tally.counts["records"] += len(rows["ts"])
            rows["ts"] = clock.advance(self.paths[0], rows["ts"])
            rows["halted"] = _halted(rows, halted)
            halted = rows["halted"][-1]
            yield rows

    def _joined(self, tally: Tally) -> Iterator[Rows]:
        """Rows of both files side by side, up to the end of the shorter."""
        streams = self._message_rows(), self._book_rows()
        held: list[Rows] = [{}, {}]
        adds = unexplained = 0
        while True:
            held = [rows if _length(rows) else next(stream, {}) for rows, stream in zip(held, streams, strict=True)]
            if not (common := min(map(_length, held))):
                break
            rows = take(held[0], slice(common)) | take(held[1], slice(common))
            held = [take(rows, slice(common, None)) for rows in held]
            shown = _adds_shown(rows)
            adds, unexplained = adds + len(shown), unexplained + int(np.count_nonzero(~shown))
            yield rows

        extra = [_length(rows) + sum(map(_length, stream)) for rows, stream in zip(held, streams, strict=True)]
        pair = f"{self.paths[0]} and {self.paths[1].name}"
        if unexplained > adds / 20:
            mismatch = f"{unexplained:,} of {adds:,} new orders do not show in the book beside them"
            if any(extra):
                raise LeadlineError(f"{pair} are no pair: their lengths differ by {max(extra):,} rows, and {mismatch}.")
            warn(f"{pair} may be no pair: {mismatch}.")
        elif any(extra):
            tally.dropped["unpaired_row"] += max(extra)
            warn(f"{pair}: one is cut off {max(extra):,} rows before the other. The rows that both have were read.")

    def _times(self, block: Block) -> np.typing.NDArray[np.int64]:
        since_midnight = block.numbers("time", DECIMALS, required=True)
        block.refuse("time", (since_midnight < 0) | (since_midnight > DAY_NS), "is not a second of the day")
        return self._midnight_ns + since_midnight

    def _message_rows(self) -> Iterator[Rows]:
        for block in self._messages.blocks(range(len(_MESSAGE)), _MESSAGE):
            kind, direction = (block.numbers(name, required=True) for name in ("type", "direction"))
            block.refuse("type", (kind < _ADD) | (kind > _HALT), "is not a message type from 1 to 7")
            block.refuse("direction", np.abs(direction) > 1, "is not 1 or -1")
            price, size = block.numbers("price", _PRICE_DECIMALS, required=True), block.sizes("size")
            yield {"ts": self._times(block), "type": kind, "price": price, "size": size, "direction": direction}

    def _book_rows(self) -> Iterator[Rows]:
        depth = min(len(self._books.first_row) // 4, LEVELS)
        order = {"ask price": ASK_PX, "ask size": ASK_SZ, "bid price": BID_PX, "bid size": BID_SZ}
        columns = {f"{name} {level + 1}": (row, level) for level in range(depth) for name, row in order.items()}
        for block in self._books.blocks(range(len(columns)), list(columns)):
            levels = np.empty((len(block), 4, depth), np.int64)
            for name, (row, level) in columns.items():
                if row in (BID_SZ, ASK_SZ):
                    levels[:, row, level] = block.sizes(name)
                else:
                    prices = block.numbers(name, _PRICE_DECIMALS)
                    levels[:, row, level] = np.where(np.abs(prices) == _PLACEHOLDER, MISSING, prices)
            yield {"levels": levels}


def _length(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def _midnight_ns(path: Path, config: DataConfig) -> int:
    date = config.date
    if date is None and (match := re.search(r"\d{4}-\d\d-\d\d", path.name)):
        try:
            date = datetime.date.fromisoformat(match[0])
        except ValueError as error:
            raise LeadlineError(
                f"{path}: {match[0]} in its name is no date. Use --set data.date=YYYY-MM-DD."
            ) from error
    if date is None:
        date = datetime.date(1970, 1, 1)
        warn(f"{path}: no date in the name, so 1970-01-01 is used. Give one with --set data.date=YYYY-MM-DD.")
    if not 1970 <= date.year <= 2200:
        raise LeadlineError(f"{path}: the date {date} is outside the years 1970 to 2200.")
    return int(datetime.datetime.combine(date, datetime.time(), ZoneInfo("America/New_York")).timestamp()) * NANO


def _adds_shown(rows: Rows) -> Mask:
    """For each new order that should be among the levels read, whether it is."""
    adds = take(rows, rows["type"] == _ADD)
    buys, price = adds["direction"][:, None] > 0, adds["price"][:, None]
    side = np.where(buys, adds["levels"][:, BID_PX], adds["levels"][:, ASK_PX])
    deeper = (side[:, -1] != MISSING) & np.where(buys, price < side, price > side)[:, -1]
    shown: Mask = (side == price).any(axis=1)[~deeper]
    return shown


def _halted(rows: Rows, before: bool) -> Mask:
    """From a halt message up to the resume message. An execution also shows that trading is back."""
    stops = (rows["type"] == _HALT) & (rows["price"] != _RESUME)
    tells = np.isin(rows["type"], (_EXECUTION, _HIDDEN, _CROSS, _HALT))
    latest = np.maximum.accumulate(np.where(tells, np.arange(len(tells)), -1))
    return np.where(latest < 0, before, stops[latest])


def _mark(rows: Rows) -> Rows:
    return {"ends": following(rows["ts"], -1) != rows["ts"]}


def _updates(rows: Rows) -> Updates:
    ends, kind = rows["ends"], rows["type"]
    traded = np.isin(kind, (_EXECUTION, _HIDDEN, _CROSS)) & (rows["size"] > 0)
    # `direction` is the resting order's side. It says nothing dependable for hidden orders and crosses.
    side = np.where(kind == _EXECUTION, -rows["direction"], 0).astype(np.int8)
    trades = Trades(update_of_row(ends)[traded], rows["price"][traded], rows["size"][traded], side[traded])
    breaks = any_in_update(kind == _HALT, ends)
    return Updates(rows["ts"][ends], ten_levels(rows["levels"][ends]), breaks, trades, {"halted": rows["halted"][ends]})
