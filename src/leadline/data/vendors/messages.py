"""What a venue's module translates its recorded JSON into: messages, each of one stream."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, Literal, NamedTuple, NoReturn, Self

from leadline.data.clock import epoch_ns, parse_time_ns
from leadline.data.market import LATEST_NS, LEVELS, NANO, BookKey
from leadline.data.vendors.reader import FundingByBook, FundingRate

NO_IDS = 0, 0, 0  # each such message follows the one before it


Kind = Literal["diff", "snapshot", "restart", "trade"]  # a restart is a snapshot whose id may be lower


class Placeholder:
    """Stands for a value that differs among lines of one shape. A `Feed` may pass it on, but reading it raises."""

    def __init__(self, index: int) -> None:
        self.index = index  # among the line's values

    def _unknown(self, *others: object) -> NoReturn:
        raise TypeError("a placeholder has no value")

    __bool__ = __eq__ = __hash__ = __repr__ = _unknown


class Number(Placeholder):
    """A number over 0."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return True


class Levels(Placeholder):
    """One or more levels, each a price and a size."""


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
    kind: Kind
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
        ids: tuple[Any, Any, Any] = NO_IDS,
        order: Any = None,
    ) -> Self:
        """Return a message of levels, each a price and a size."""
        ids, order = (_id(ids[0], -1), _id(ids[1], -1), _id(ids[2], -1)), order and _id(order, 0)
        return cls(stream, time_ns(time), kind, _flatten(bids), _flatten(asks), ids, 0, order)

    @classmethod
    def trade(cls, stream: Stream, time: int | str | None, is_buy: bool, price: Any, size: Any) -> Self:
        """Return a trade. `is_buy` is of the taker."""
        return cls(stream, time_ns(time), "trade", (price, size) if is_buy else (), () if is_buy else (price, size))


class Feed(ABC):
    """Translates a venue's messages. Each pass over a file has its own, so it may remember earlier lines.

    `parse` also gets lines whose numbers are a `Placeholder`. It is many times faster on those whose numbers it only
    passes on to a `Message`. What it returns for them must not depend on what it remembers.
    """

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


def is_positive(number: Any) -> bool:
    return isinstance(number, Number) or float(number) > 0


def _id(value: Any, least: int) -> Any:
    if not isinstance(value, Number) and not least <= (value := int(value)) < 2**63:
        raise ValueError("an id is out of range")
    return value


def time_ns(time: Any) -> Any:
    """Parse ISO text, or a count since 1970 in any unit. Venues write 0 or the year 1 for a time that they lack."""
    if not time or isinstance(time, Number):
        return time or None
    text = str(time)
    if len(text) in (13, 16, 19) and text.isdigit():  # the usual counts, several times faster than by a Decimal
        return int(text.ljust(19, "0"))
    if "-" in text:
        return None if text.startswith(("0001", "1970")) else parse_time_ns(text)
    return epoch_ns(text)


def _flatten(levels: Sequence[list[Any]] | Levels) -> tuple[Any, ...]:
    """Return a side as one tuple: a block's million small lists would keep the garbage collector busy."""
    if isinstance(levels, Levels):
        return (levels,)
    if not levels:
        return ()
    cells = tuple(chain.from_iterable(levels))
    if len(cells) != 2 * len(levels) or set(map(type, levels)) - {list}:
        raise ValueError("a level is not a price and a size")
    return cells
