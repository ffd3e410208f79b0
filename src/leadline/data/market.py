"""One instrument's events, in columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Literal, NamedTuple, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import ReadConfig
from leadline.runtime.messages import LeadlineError, printable
from leadline.runtime.threads import chunks, thread_map

Ints = NDArray[np.int64]
Float32Array = NDArray[np.float32]
Mask = NDArray[np.bool_]
MarketKind = Literal["book", "bars"]

LEVELS = 10
BID_PX, BID_SZ, ASK_PX, ASK_SZ = range(4)  # axis 1 of a book market's values
PRICES, SIZES = slice(0, 4, 2), slice(1, 4, 2)  # both sides at once, on the same axis
OPEN, HIGH, LOW, CLOSE, VOLUME = range(5)  # axis 1 of a bar market's values
DECIMALS = 9  # readers hand over prices as whole numbers of 1e-9
NANO = 1_000_000_000
MISSING = np.iinfo(np.int64).max
DAY_NS = 86_400 * NANO
BOOK_GAP_NS = 30 * 60 * NANO
LATEST_NS = 84_000 * DAY_NS  # about the year 2200, which leaves room to add a horizon
UNKNOWN_MULTIPLIER = "unknown, and this seems to be a future"
SYNTHETIC_SYMBOL = "SYNTHETIC"
# In a market's mirror image bids are asks and up is down. There a signed feature is negated, and an unsigned one kept.
SIGNED, UNSIGNED, UNDECLARED = -1, 1, 0
_ALL = slice(None)
_CHUNK_EVENTS = 1 << 18


class BookKey(NamedTuple):
    """One venue's book of one instrument."""

    symbol: str
    instrument_id: str = ""
    publisher: str = ""
    guessed: bool = False  # the data names no instrument, so the symbol comes from the file's name


@dataclass(frozen=True)
class Instrument:
    symbol: str
    tick_nanos: int
    lot_nanos: int
    multiplier: float = 1.0
    origins: Mapping[str, str] = field(default_factory=dict)  # where the tick, lot and multiplier came from
    publisher: str = ""
    # The least real spread. It is 0 if the prices lie on no grid, and over 1 if bars are held finer than they trade.
    spread_ticks: int = 1
    has_sizes: bool = True  # if not, every quoted level has the size of one lot
    widens_locked: bool = False  # books that rounding locked were kept, with each side a tick further out
    is_inverse: bool = False  # its multiplier is then its size in the quote currency, and it settles in the coin
    is_pro_rata: bool = False  # the venue shares at least part of each trade by size, and not by time

    @property
    def has_multiplier(self) -> bool:
        return self.origins.get("multiplier", "default") not in ("default", UNKNOWN_MULTIPLIER)


@dataclass(frozen=True)
class _EventTable:
    """Columns whose rows each belong to an event, in order."""

    event: Ints

    def where(self, keep: Mask | slice) -> Self:
        return type(self)(*(column[keep] for column in vars(self).values()))

    def window(self, start: int, stop: int) -> Self:
        rows = self.where(slice(*np.searchsorted(self.event, [start, stop])))
        return replace(rows, event=rows.event - start) if start else rows


@dataclass(frozen=True)
class Trades(_EventTable):
    """A table of trades. Each happened before the book of its event."""

    price_nanos: Ints  # not ticks: a trade may print off the grid
    size: Ints  # lots
    side: NDArray[np.int8]  # the aggressor: +1 bought, -1 sold, 0 unknown or hidden
    lead_ns: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # how long before its event; by default 0
    match_start: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # its rows of `Market.matches`, if any
    match_stop: Ints = field(default_factory=lambda: np.zeros(0, np.int64))

    def __post_init__(self) -> None:
        for name in "lead_ns", "match_start", "match_stop":
            if not len(getattr(self, name)):
                vars(self)[name] = np.zeros(len(self.event), np.int64)

    @classmethod
    def none(cls) -> "Trades":
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, np.zeros(0, np.int8))


@dataclass(frozen=True)
class BookOutages(_EventTable):
    """A table of the periods in which the feed showed no usable book, each from `ts` until the next event."""

    event: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # that ends the outage
    ts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass(frozen=True)
class Funding:
    """A perpetual's payments, in order. A long pays the rate on its value at the mark price, and a short gets it."""

    ts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    rate: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    mark_nanos: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # or 0 if unknown


class ExtraFeature(NamedTuple):
    values: NDArray[np.floating]  # one for each event, or NaN where none is known
    sign: int  # SIGNED, UNSIGNED or UNDECLARED


def no_matches() -> Ints:
    return np.zeros((0, 2), np.int64)


@dataclass(frozen=True)
class SourceFile:
    name: str
    format: str
    sha256: str
    first_ts: int  # of the whole file, which shows how its times were read


class MarketSummary(TypedDict):
    """What `Market.summary` returns. Times are ISO text in UTC, and each file has `name`, `format` and `sha256`.

    `spread_ticks` is the least real spread: 1, or 0 if the tick is unknown, or more if bars are held on a finer grid.
    `order_level` says whether the data shows an order's place in the queue, and `contract` is `linear` or `inverse`.
    """

    symbol: str
    kind: MarketKind
    synthetic: bool
    events: int
    mid_changes: int
    trades: int
    start: str
    end: str
    levels: int
    has_sizes: bool
    tick_size: float
    spread_ticks: int
    lot_size: float
    multiplier: float
    origins: dict[str, str]
    segments: int
    feed_delay_ns: int | None
    sampled: bool
    order_level: bool
    contract: str
    funding_payments: int
    counts: dict[str, int]
    dropped: dict[str, int]
    files: list[dict[str, str]]


@dataclass(frozen=True, eq=False, repr=False)
class Market:
    """The events of one instrument. `ts` is when each could first be known. Users get the subclass in api/market.py."""

    instrument: Instrument
    ts: Ints
    # Ticks and lots, as int32 where all fit. A book's are [events, 4, LEVELS], where an absent level has price and
    # size 0. Bars' are [events, 5].
    values: NDArray[np.signedinteger]
    tape: Trades
    segment_starts: Ints  # the index of each segment's first event, starting with 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # what was read, and what was repaired
    sources: tuple[SourceFile, ...] = ()
    gap_ns: int = BOOK_GAP_NS  # a longer silence starts a segment
    feed_delay_ns: int | None = None  # the median time from the exchange's stamp to receipt, where files have both
    bar_shift_ns: int = 0  # how far the files' times were moved, from each bar's open to its close
    outages: BookOutages = field(default_factory=BookOutages)
    # Where the book is only sampled, a new sample follows within this time, unless nothing has changed. Else it is 0.
    sample_ns: int = 0
    planned_breaks: Sequence[int] = ()  # the times of the events that follow a roll or the end of `data.hours`
    rolls: Sequence[int] = ()  # those that follow a roll
    # From order-level data: each resting order's lots in a trade, and since when it had its place, as [matches, 2].
    matches: Ints = field(default_factory=no_matches)
    funding: Funding = field(default_factory=Funding)
    extra: Mapping[str, ExtraFeature] = field(default_factory=dict)  # a user's own features, by name
    first_rows: Sequence[int] = ()  # its first event's row in each market that it was cut from, or frame read from
    # Only `with_cached` sets these two, so that `dataclasses.replace` cannot pair new events with stale features.
    cached_features: Float32Array | None = field(default=None, init=False)
    read_with: ReadConfig | None = field(default=None, init=False)  # a run stores this, to read files alike

    def __len__(self) -> int:
        return len(self.ts)

    def __repr__(self) -> str:
        return f"<Market {printable(self.symbol)}: {len(self):,} events, {iso(self.ts[0])} to {iso(self.ts[-1])}>"

    @property
    def kind(self) -> MarketKind:
        """`book` for an order book, or `bars` for OHLCV bars."""
        return "book" if self.values.ndim == 3 else "bars"

    @property
    def symbol(self) -> str:
        """The instrument's symbol."""
        return self.instrument.symbol

    @property
    def venue(self) -> str:
        """The publisher and the files' formats, which are all that is known of where it trades."""
        return " ".join(dict.fromkeys([self.instrument.publisher, *(file.format for file in self.sources)])).strip()

    @property
    def tick_size(self) -> float:
        """The price increment, in the instrument's units."""
        return self.instrument.tick_nanos / NANO

    @property
    def lot_size(self) -> float:
        """The size increment, in the instrument's units."""
        return self.instrument.lot_nanos / NANO

    @property
    def synthetic(self) -> bool:
        """Whether the events come from Leadline's synthetic market."""
        return self.symbol == SYNTHETIC_SYMBOL

    @property
    def mid(self) -> NDArray[np.float64]:
        """Each event's mid price, in the instrument's units. For bars this is the close."""
        mids, tick = np.empty(len(self)), float(self.instrument.tick_nanos)
        slices = chunks(len(self), _CHUNK_EVENTS)
        thread_map(lambda rows: np.divide(self.mid_half_ticks(rows) * tick, 2 * NANO, mids[rows]), slices, 4)
        return mids

    def mid_half_ticks(self, events: slice | Ints = _ALL) -> Ints:
        if self.kind == "bars":
            bid = ask = self.values[events, CLOSE]
        else:
            bid, ask = self.values[events, BID_PX, 0], self.values[events, ASK_PX, 0]
        mids = np.empty(len(bid), np.int64)
        slices = chunks(len(bid), _CHUNK_EVENTS)
        thread_map(lambda rows: np.add(bid[rows], ask[rows], mids[rows], dtype=np.int64), slices)
        return mids

    def window(self, start: int, stop: int) -> Self:
        """Returns a range of events as a market. Its cached features still reflect the events before them."""
        starts = self.segment_starts[(self.segment_starts > start) & (self.segment_starts < stop)] - start
        part = replace(
            self,
            ts=self.ts[start:stop],
            values=self.values[start:stop],
            tape=self.tape.window(start, stop),
            segment_starts=np.append(0, starts),
            outages=self.outages.window(start, stop),
            first_rows=(start, *(row + start for row in self.first_rows)),
            extra={name: ExtraFeature(values[start:stop], sign) for name, (values, sign) in self.extra.items()},
        )
        cached = self.cached_features
        return part.with_cached(None if cached is None else cached[start:stop], self.read_with)

    def with_cached(self, values: Float32Array | None, read_with: ReadConfig | None = None) -> Self:
        """Returns a copy that holds the values of its standard features, and the settings that it was read with."""
        market = replace(self)
        vars(market).update(cached_features=values, read_with=read_with)
        return market

    def with_extra(self, extra: Mapping[str, ExtraFeature]) -> Self:
        return replace(self, extra={**self.extra, **extra}).with_cached(self.cached_features, self.read_with)

    @cached_property
    def has_volume(self) -> bool:
        return bool(self.values[:, VOLUME].any() if self.kind == "bars" else len(self.tape.event))

    def resets(self) -> Mask:
        """Returns a mask that is true at each segment's first event."""
        mask = np.zeros(len(self), dtype=bool)
        mask[self.segment_starts] = True
        return mask

    def depth(self, events: int) -> int:
        """Returns how many levels the first events ever show. Bars have none."""
        shown = np.zeros(LEVELS, bool)
        for rows in chunks(min(events, len(self)), _CHUNK_EVENTS) if self.kind == "book" else ():
            shown |= self.values[rows].max(axis=0)[SIZES].any(axis=0)
            if shown.all():
                break
        return int(shown.sum())

    def summary(self) -> MarketSummary:
        """Describes the instrument, the events, and what reading dropped.

        Returns:
            What `leadline inspect --json` prints, as a dict.

        Examples:
            >>> market.summary()["dropped"]
        """
        mids = self.mid_half_ticks()
        moved = mids[1:] != mids[:-1]
        return {
            "symbol": self.symbol,
            "kind": self.kind,
            "synthetic": self.synthetic,
            "events": len(self),
            "mid_changes": int(np.count_nonzero(moved & ~self.resets()[1:])),
            "trades": len(self.tape.event),
            "start": iso(self.ts[0]),
            "end": iso(self.ts[-1]),
            "levels": self.depth(len(self)),
            "has_sizes": self.instrument.has_sizes,
            "tick_size": self.tick_size,
            "spread_ticks": self.instrument.spread_ticks,
            "lot_size": self.lot_size,
            "multiplier": self.instrument.multiplier,
            "origins": dict(self.instrument.origins),
            "segments": len(self.segment_starts),
            "feed_delay_ns": self.feed_delay_ns,
            "sampled": bool(self.sample_ns),
            "order_level": bool(len(self.matches)),
            "contract": "inverse" if self.instrument.is_inverse else "linear",
            "funding_payments": int(
                np.count_nonzero((self.funding.ts > self.ts[0]) & (self.funding.ts <= self.ts[-1]))
            ),
            "counts": dict(self.counts),
            "dropped": dict(self.dropped),
            "files": [{"name": file.name, "format": file.format, "sha256": file.sha256} for file in self.sources],
        }


def require_market(market: object) -> None:
    if not isinstance(market, Market):
        raise LeadlineError(f"A market is needed, not a {type(market).__name__}. Get one from leadline.read(...).")


def require_distinct(markets: Sequence[Market]) -> None:
    """Raises unless these are one or more markets, each with a symbol of its own."""
    if not markets:
        raise LeadlineError("The list of markets is empty.")
    for market in markets:
        require_market(market)
    symbol, count = Counter(market.symbol for market in markets).most_common(1)[0]
    if count > 1:
        raise LeadlineError(
            f"{count} of the markets are {symbol}. Read one instrument's files together, or give each market a name of "
            "its own with default_symbol=."
        )


def iso(ts: int | np.int64) -> str:
    return f"{np.datetime64(int(ts), 'ns')}Z"


def to_nanos(value: Decimal) -> int:
    return int(value.scaleb(DECIMALS).to_integral_value())


def from_nanos(value: int | np.int64) -> str:
    return f"{Decimal(int(value)).scaleb(-DECIMALS).normalize():f}"


def bar_gap_ns(interval_ns: int) -> int:
    """Returns the longest silence within a segment of bars: a long weekend is no break, nor is one missing bar."""
    return max(4 * DAY_NS, 2 * interval_ns)
