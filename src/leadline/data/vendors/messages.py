"""What a venue's module translates its recorded JSON into: messages, each of one stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, Self

from leadline.data.clock import epoch_ns, parse_time_ns
from leadline.data.market import LATEST_NS, LEVELS, NANO, BookKey
from leadline.data.vendors.reader import FundingByBook, FundingRate

NO_IDS = 0, 0, 0  # each such message follows the one before it


class Stream(NamedTuple):
    """One subscription to one instrument.

    `content` is `diffs` (with any snapshots that start them), `books` (each is whole), `snapshots` (fetched apart, to
    start another stream's diffs), `trades`, or `aggregates` (of trades).
    """

    symbol: str  # empty if the messages name none
    publisher: str
    channel: str  # the venue's name for it
    content: Literal["diffs", "books", "snapshots", "trades", "aggregates"]
    depth: int = LEVELS  # levels a side; any more count the same
    publisher_is_sure: bool = True  # if not, the instrument's other streams may show otherwise

    @property
    def is_trades(self) -> bool:
        return self.content in ("trades", "aggregates")


class Message(NamedTuple):
    stream: Stream
    exchange_ns: int | None
    kind: Literal["diff", "snapshot", "restart", "trade"]  # a restart is a snapshot whose id may be lower
    bids: tuple[Any, ...]  # price, size, price, size. A buyer's trade is its one bid, and a seller's its one ask.
    asks: tuple[Any, ...]
    ids: tuple[int, int, int] = NO_IDS  # the first and last that it covers, and the previous message's last, or -1
    max_depth: int = 0  # from this snapshot on, levels past so many are dropped with no message
    order: int | None = None  # a number that all of the book's streams share. Without one, the time serves.

    @classmethod
    def depth(
        cls,
        stream: Stream,
        time: int | str | None,
        kind: Literal["diff", "snapshot", "restart"],
        bids: Sequence[list[Any]],
        asks: Sequence[list[Any]],
        ids: tuple[int, int, int] = NO_IDS,
        order: int | None = None,
    ) -> Self:
        """Return a message of levels, each a price and a size."""
        if not (-1 <= min(ids) <= max(ids) < 2**63 and 0 <= (order or 0) < 2**63):
            raise ValueError("an id is out of range")
        return cls(stream, time_ns(time), kind, _flatten(bids), _flatten(asks), ids, 0, order)

    @classmethod
    def trade(cls, stream: Stream, time: int | str | None, is_buy: bool, price: Any, size: Any) -> Self:
        """Return a trade. `is_buy` is of the taker."""
        return cls(stream, time_ns(time), "trade", (price, size) if is_buy else (), () if is_buy else (price, size))


class Feed(ABC):
    """Translates a venue's messages. Each pass over a file has its own, so it may remember earlier lines."""

    venue: str
    signature: str  # a pattern that only this venue's messages match
    quote_mark = depth_mark = "\n"  # text near the start of a line, which shows it to be best quotes, or depth

    def __init__(self) -> None:
        self.warning: str | None = None
        self.funding: FundingByBook = {}

    @abstractmethod
    def parse(self, line: Any) -> list[Message]:
        """Return the messages in one line's JSON, or none if it is of no use."""

    def note_funding(self, book: BookKey, time: int | str, due: int | str, rate: str, mark_price: str = "0") -> None:
        """Records what the next funding will be. Dated futures leave the rate and its time empty."""
        if rate and (due_ts := time_ns(due)) and (ts := time_ns(time)):
            if not (abs(float(rate)) < 1 and 0 <= float(mark_price) < 1e9 and due_ts <= LATEST_NS):
                raise ValueError("the funding rate, its time or the mark price is out of range")
            FundingRate(ts, due_ts, float(rate), round(float(mark_price) * NANO)).add_to(
                self.funding.setdefault(book, {})
            )


def time_ns(time: int | str | None) -> int | None:
    """Parse ISO text, or a count since 1970 in any unit. Venues write 0 or the year 1 for a time that they lack."""
    if not time:
        return None
    text = str(time)
    if len(text) in (13, 16, 19) and text.isdigit():  # the usual counts, several times faster than by a Decimal
        return int(text.ljust(19, "0"))
    if "-" in text:
        return None if text.startswith(("0001", "1970")) else parse_time_ns(text)
    return epoch_ns(text)


def _flatten(levels: Sequence[list[Any]]) -> tuple[Any, ...]:
    """Return a side as one tuple: a block's million small lists would keep the garbage collector busy."""
    if not levels:
        return ()
    cells = tuple(chain.from_iterable(levels))
    if len(cells) != 2 * len(levels) or set(map(type, levels)) - {list}:
        raise ValueError("a level is not a price and a size")
    return cells
