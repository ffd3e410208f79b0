"""One instrument's events, in columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from leadline.runtime.errors import LeadlineError
from leadline.runtime.threads import chunks, thread_map

if TYPE_CHECKING:
    from leadline.data.config import ReadConfig

Ints = NDArray[np.int64]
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
SYNTHETIC_SYMBOL = "SYNTHETIC"
_ALL = slice(None)
_CHUNK = 1 << 18  # events


@dataclass(frozen=True)
class Instrument:
    symbol: str
    tick_nanos: int
    lot_nanos: int
    multiplier: float = 1.0
    origins: Mapping[str, str] = field(default_factory=dict)  # where each of the three came from
    publisher: str = ""

    @property
    def has_multiplier(self) -> bool:
        return self.origins.get("multiplier", "default") != "default"


@dataclass(frozen=True)
class Trades:
    """An event's trades happened before its book."""

    event: Ints
    price_nanos: Ints  # not ticks: a trade may print off the grid
    size: Ints  # lots
    side: NDArray[np.int8]  # the aggressor: +1 bought, -1 sold, 0 unknown or hidden

    @classmethod
    def none(cls) -> "Trades":
        nothing = np.zeros(0, np.int64)
        return cls(nothing, nothing, nothing, np.zeros(0, np.int8))

    def where(self, keep: Mask) -> "Trades":
        return Trades(*(column[keep] for column in vars(self).values()))


@dataclass(frozen=True)
class BookOutages:
    """Where the feed showed no usable book, from a time until the next event."""

    event: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # the one that ends it
    ts: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


Table = TypeVar("Table", Trades, BookOutages)


@dataclass(frozen=True)
class SourceFile:
    name: str
    format: str
    sha256: str
    first_ts: int  # of the whole file, which shows how its times were read


@dataclass(frozen=True, eq=False, repr=False)
class Market:
    """The events of one instrument, as `leadline.read` returns them.

    market = leadline.read("ESH4.mbp-10.dbn.zst")
    len(market), market.symbol, market.tick_size, market.ts[0], market.mid[0]
    """

    instrument: Instrument
    ts: Ints  # UTC nanoseconds at which the event could first be known; never decreasing
    # Ticks and lots, as int32 where all fit. A book's are [events, 4, LEVELS], where an absent level has price and
    # size 0. Bars' are [events, 5].
    values: NDArray[np.signedinteger]
    trades: Trades
    segment_starts: Ints  # the first event of each run without a break, starting with 0
    dropped: Mapping[str, int] = field(default_factory=dict)
    counts: Mapping[str, int] = field(default_factory=dict)  # what was read, and what was mended
    sources: tuple[SourceFile, ...] = ()
    gap_ns: int = BOOK_GAP_NS  # a longer silence starts a segment
    feed_delay_ns: int | None = None  # the median time from the exchange's stamp to receipt, where files have both
    bar_shift_ns: int = 0  # how far the files' times were moved, from each bar's open to its close
    outages: BookOutages = field(default_factory=BookOutages)
    # From the cache. Not an argument, so that a changed copy of a market cannot keep the original's.
    features: NDArray[np.float32] | None = field(default=None, init=False)
    read_with: "ReadConfig | None" = field(default=None, init=False)  # a run stores this, to read files alike

    def __len__(self) -> int:
        return len(self.ts)

    def __repr__(self) -> str:
        return f"<Market {self.symbol}: {len(self):,} events, {iso(self.ts[0])} to {iso(self.ts[-1])}>"

    @property
    def kind(self) -> MarketKind:
        return "book" if self.values.ndim == 3 else "bars"

    @property
    def symbol(self) -> str:
        return self.instrument.symbol

    @property
    def venue(self) -> str:
        """Whatever the files tell of where it trades."""
        return " ".join(dict.fromkeys([self.instrument.publisher, *(own.format for own in self.sources)])).strip()

    @property
    def tick_size(self) -> float:
        return self.instrument.tick_nanos / NANO

    @property
    def lot_size(self) -> float:
        return self.instrument.lot_nanos / NANO

    @property
    def synthetic(self) -> bool:
        return self.symbol == SYNTHETIC_SYMBOL

    @property
    def mid(self) -> NDArray[np.float64]:
        """In the instrument's own units. For bars this is the close."""
        mids, tick = np.empty(len(self)), float(self.instrument.tick_nanos)
        thread_map(
            lambda own: np.divide(self.mid_half_ticks(own) * tick, 2 * NANO, mids[own]), chunks(len(self), _CHUNK), 4
        )
        return mids

    def mid_half_ticks(self, events: slice | Ints = _ALL) -> Ints:
        values = self.values
        first, second = (
            [values[events, CLOSE]] * 2 if self.kind == "bars" else [values[events, row, 0] for row in (BID_PX, ASK_PX)]
        )
        mids = np.empty(len(first), np.int64)
        thread_map(lambda own: np.add(first[own], second[own], mids[own], dtype=np.int64), chunks(len(mids), _CHUNK))
        return mids

    def window(self, start: int, stop: int) -> "Market":
        """Some of the events, as a market of their own. Its features remember the events before them."""

        def within(table: Table) -> Table:
            rows = slice(*np.searchsorted(table.event, [start, stop]))
            columns: dict[str, Any] = {name: column[rows] for name, column in vars(table).items()}
            columns["event"] = columns["event"] - start
            return replace(table, **columns)

        starts = self.segment_starts[(self.segment_starts > start) & (self.segment_starts < stop)] - start
        part = replace(
            self,
            ts=self.ts[start:stop],
            values=self.values[start:stop],
            trades=within(self.trades),
            segment_starts=np.append(0, starts),
            outages=within(self.outages),
        )
        object.__setattr__(part, "features", None if self.features is None else self.features[start:stop])
        return part

    def has_volume(self) -> bool:
        return bool(self.values[:, VOLUME].any() if self.kind == "bars" else len(self.trades.event))

    def resets(self) -> Mask:
        """True at each segment's first event."""
        mask = np.zeros(len(self), dtype=bool)
        mask[self.segment_starts] = True
        return mask

    def depth(self, events: int) -> int:
        """How many levels the first events ever show. Bars have none."""
        shown = np.zeros(LEVELS, bool)
        for rows in chunks(min(events, len(self)), _CHUNK) if self.kind == "book" else ():
            if (shown := shown | self.values[rows].max(axis=0)[SIZES].any(axis=0)).all():
                break
        return int(shown.sum())

    def summary(self) -> dict[str, Any]:
        """What `leadline inspect --json` prints."""
        mids = self.mid_half_ticks()
        moved = mids[1:] != mids[:-1]
        return {
            "symbol": self.symbol,
            "kind": self.kind,
            "synthetic": self.synthetic,
            "events": len(self),
            "mid_changes": int(np.count_nonzero(moved & ~self.resets()[1:])),
            "trades": len(self.trades.event),
            "start": iso(self.ts[0]),
            "end": iso(self.ts[-1]),
            "levels": self.depth(len(self)),
            "tick_size": self.tick_size,
            "lot_size": self.lot_size,
            "multiplier": self.instrument.multiplier,
            "origins": dict(self.instrument.origins),
            "segments": len(self.segment_starts),
            "feed_delay_ns": self.feed_delay_ns,
            "counts": dict(self.counts),
            "dropped": dict(self.dropped),
            "files": [{"name": own.name, "format": own.format, "sha256": own.sha256} for own in self.sources],
        }


def require_market(market: object) -> None:
    if not isinstance(market, Market):
        raise LeadlineError(f"A market is needed, not a {type(market).__name__}. Get one from leadline.read(...).")


def iso(ts: int | np.int64) -> str:
    return f"{np.datetime64(int(ts), 'ns')}Z"


def to_nanos(value: Decimal) -> int:
    return int(value.scaleb(DECIMALS).to_integral_value())


def from_nanos(value: int | np.int64) -> str:
    return f"{Decimal(int(value)).scaleb(-DECIMALS).normalize():f}"


class BookKey(NamedTuple):
    """One venue's book of one instrument."""

    symbol: str
    instrument_id: str = ""
    publisher: str = ""
    guessed: bool = False  # the data names no instrument, so the symbol comes from the file's name


def bar_gap_ns(interval_ns: int) -> int:
    """A long weekend is no break, nor is one missing bar."""
    return max(4 * DAY_NS, 2 * interval_ns)
