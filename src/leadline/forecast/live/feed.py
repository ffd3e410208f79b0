"""What both kinds of stream need to feed one instrument: its units, its native feed, and its history."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from leadline.data.market import DAY_NS, NANO, Market, Mask
from leadline.features.sets import trade_volumes
from leadline.forecast.inference import Floats
from leadline.forecast.model import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.suitability import require_kind
from leadline.native import _core
from leadline.runtime.errors import LeadlineError, warn

STATUSES = (  # `Status` in native/feed.hpp
    "waiting",
    "first",
    "new",
    "unchanged",
    "one_sided",
    "levels_out_of_order",
    "crossed",
    "inconsistent_bar",
    "bad_number",
    "time_backwards",
)
WAITING, FIRST, NEW, UNCHANGED = range(4)
_DOUBTS = (  # `Doubt` in native/audit.hpp
    "got a price between its ticks, and uses it as it is. For another instrument, make it with that one's tick_size=.",
    "has had only prices on a coarser grid than its tick. Check their unit, or make it with the right tick_size=.",
    "gets books of another depth than the run learned from, which distorts its forecasts.",
    "has had no trade, and the run learned from trades. Give buy_volume, sell_volume and trade_count.",
    "gets times in the first months of 1970. `ts` counts nanoseconds.",
)
_CHUNK_EVENTS = 2048


@dataclass(frozen=True)
class StreamSpec:
    """An instrument, as a stream sees it."""

    model: ForecastModel
    provenance: Provenance
    given_tick: float | None
    given_lot: float | None

    def __post_init__(self) -> None:
        for name, size in ("tick_size", self.given_tick), ("lot_size", self.given_lot):
            if size is not None and not (isinstance(size, int | float | np.number) and 0 < size < math.inf):
                raise LeadlineError(f"`{name}` must be a positive number, not {size!r}.")

    @property
    def units(self) -> tuple[float, float, int]:
        """The tick, the lot, and the silence in nanoseconds that starts a segment."""
        own = self.provenance
        tick, lot = self.given_tick or own.tick_nanos / NANO, self.given_lot or own.lot_nanos / NANO
        return float(tick), float(lot), own.gap_ns

    def new_feed(self) -> _core.Feed:
        own = self.provenance
        learned = own.depth, own.trading, own.first_ts > 365 * DAY_NS
        return _core.Feed(len(self.model.features), *self.units, *learned)

    def require_suits(self, market: Market) -> None:
        require_kind(self.model, market)
        tick = (self.provenance.tick_nanos_for(market) or market.instrument.tick_nanos) / NANO
        if self.given_tick is None and market.kind == "book" and tick != self.units[0]:
            raise LeadlineError(
                f"{market.symbol} has the tick size {tick:g}, and the stream counts in the run's, {self.units[0]:g}. "
                "Give tick_size= when you make the stream."
            )


def replayed(feed: _core.Feed, market: Market, events: range | None = None) -> Iterator[tuple[Floats, Mask, Mask]]:
    """Reset the feed and pass it a segment, by default the last. Yields, in chunks, the inputs and the resets of what
    it took as events, and which rows those were."""
    feed.reset()
    tick, lot, events = market.tick_size, market.lot_size, events or range(market.segment_starts[-1], len(market))
    for start in events[::_CHUNK_EVENTS]:
        part = slice(start, min(start + _CHUNK_EVENTS, events.stop))
        if market.kind == "book":
            books = market.values[part] * np.array([[tick], [lot], [tick], [lot]])
            rows = np.hstack([books.reshape(len(books), -1), trade_volumes(market, part) * [lot, lot, 1]])
        else:
            rows = market.values[part] * np.array([tick] * 4 + [lot])
        inputs, status = np.empty((len(rows), feed.width), np.float32), np.empty(len(rows), np.uint8)
        feed.replay(market.ts[part], rows, inputs, status)
        taken = (status == FIRST) | (status == NEW)
        yield inputs[taken], status[taken] == FIRST, taken


def warn_of(doubts: int, subject: str = "The stream") -> None:
    for bit, text in enumerate(_DOUBTS):
        if doubts >> bit & 1:
            warn(f"{subject} {text}")


def refuse_pickling(stream: object) -> NoReturn:
    raise TypeError("A stream cannot be copied or pickled. Make another, and use warm_up() or save_state().")
