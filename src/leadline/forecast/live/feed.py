"""What both kinds of stream need to feed one instrument: its units, its native feed, and its history."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from leadline.data.market import DAY_NS, NANO, Floats, Market, Mask
from leadline.features.sets import trade_volumes
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.native import _core
from leadline.runtime.errors import LeadlineError, warn

STATUSES = (  # in the order of the statuses in native/data/feed.hpp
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
_WARNINGS = (  # in the order of the bits that the native feed's audit sets
    "got a price between its ticks, and uses it as it is. For another instrument, make it with that one's tick_size=.",
    "has had only prices on a coarser grid than its tick. Check their unit, or make it with the right tick_size=.",
    "gets books of another depth than the run learned from, which distorts its forecasts.",
    "has had no trade, and the run learned from trades. Give buy_volume, sell_volume and trade_count.",
    "gets times in the first months of 1970. `ts` counts nanoseconds.",
)
_CHUNK_EVENTS = 2048


@dataclass(frozen=True)
class StreamSpec:
    """A model, and the units of the instrument that it is to forecast."""

    model: ForecastModel
    provenance: Provenance
    tick_size: float | None  # None for the run's
    lot_size: float | None

    def __post_init__(self) -> None:
        for name, size in ("tick_size", self.tick_size), ("lot_size", self.lot_size):
            if size is not None and not (isinstance(size, int | float | np.number) and 0 < size < math.inf):
                raise LeadlineError(f"`{name}` must be a positive number, not {size!r}.")

    @property
    def units(self) -> tuple[float, float, int]:
        """The tick, the lot, and the silence in nanoseconds that starts a segment."""
        tick = self.tick_size or self.provenance.tick_nanos / NANO
        lot = self.lot_size or self.provenance.lot_nanos / NANO
        return float(tick), float(lot), self.provenance.gap_ns

    def new_feed(self) -> _core.Feed:
        run, inputs = self.provenance, len(self.model.predictor.feature_set)
        return _core.Feed(inputs, *self.units, run.depth, run.trading, run.first_ts > 365 * DAY_NS)

    def require_compatible(self, market: Market) -> None:
        self.model.require_kind(market)
        tick = (self.provenance.tick_nanos_for(market) or market.instrument.tick_nanos) / NANO
        if self.tick_size is None and market.kind == "book" and tick != self.units[0]:
            raise LeadlineError(
                f"{market.symbol} has the tick size {tick:g}, and the stream counts in the run's, {self.units[0]:g}. "
                "Give tick_size= when you make the stream."
            )


def replay_feed(feed: _core.Feed, market: Market, events: range | None = None) -> Iterator[tuple[Floats, Mask, Mask]]:
    """Resets the feed and passes it a segment, by default the last.

    Yields, in chunks, the inputs and the resets of the rows that it took as events, and a mask of those rows.
    """
    feed.reset()
    tick, lot = market.tick_size, market.lot_size
    events = events or range(market.segment_starts[-1], len(market))
    for start in events[::_CHUNK_EVENTS]:
        part = slice(start, min(start + _CHUNK_EVENTS, events.stop))
        if market.kind == "book":
            books = market.values[part] * np.array([[tick], [lot], [tick], [lot]])
            rows = np.hstack([books.reshape(len(books), -1), trade_volumes(market, part) * [lot, lot, 1]])
        else:
            rows = market.values[part] * np.array([tick] * 4 + [lot])
        inputs, status = np.empty((len(rows), feed.width), np.float32), np.empty(len(rows), np.uint8)
        feed.replay(market.ts[part], rows, inputs, status)
        is_event = (status == FIRST) | (status == NEW)
        yield inputs[is_event], status[is_event] == FIRST, is_event


def warn_of_feed(flags: int, subject: str = "The stream") -> None:
    for bit, text in enumerate(_WARNINGS):
        if flags >> bit & 1:
            warn(f"{subject} {text}")


def refuse_pickling(stream: object) -> NoReturn:
    raise TypeError("A stream cannot be copied or pickled. Make another, and use warm_up() or save_state().")
