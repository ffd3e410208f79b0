"""A market as orders meet it: what its books and trades offer, when it is closed, and which ends can be foreseen."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import NANO, SIZES, VOLUME, BookOutages, Ints, Market

UNKNOWN_VOLUME = -1  # of a bar, which then limits no fill
_UNKNOWN_DEPTH_LOTS = 2**30
_MIN_CLOSURE_NS = 270 * NANO  # a US stock's volatility pause lasts five minutes
_MAX_CLOSURE_NS = 6 * 3600 * NANO  # earlier than that, the trades may only be missing
_MIN_CLOSURE_WAITS = 100  # times the usual wait for a trade


def simulated_values(market: Market, events: slice | Ints) -> NDArray[np.signedinteger]:
    """Returns the events as [rows, 40 or 5]. A quote with no size fills any taker, and no trade clears its queue."""
    values = market.values[events]
    if not market.instrument.has_sizes:
        values = values.copy()
        values[:, SIZES] *= _UNKNOWN_DEPTH_LOTS
    elif market.kind == "bars" and not market.has_volume:
        values = values.copy()
        values[:, VOLUME] = UNKNOWN_VOLUME
    return values.reshape(len(values), -1)


def simulated_trade_prices(price_nanos: Ints, side: NDArray[np.signedinteger], *, widens_locked: bool) -> Ints:
    """Widening hides the queue at a locked price, so trades then stop just short of theirs, and fill nothing at it."""
    return price_nanos - side if widens_locked else price_nanos


def simulated_outages(market: Market) -> BookOutages:
    """Returns the feed's outages, and one before each event that comes while the market seems closed."""
    closed = np.concatenate([np.zeros(0, np.int64), *(np.arange(*events) for events in _closures(market))])
    if not len(closed):
        return market.outages
    events, ts = np.append(closed, market.outages.event), np.append(market.ts[closed - 1], market.outages.ts)
    events, first = np.unique(events, return_index=True)
    return BookOutages(events, ts[first])


def _closures(market: Market) -> list[tuple[int, int]]:
    """Returns the ranges of events in which quotes went on for long with no trade, as before an open or in a halt."""
    ends, starts = market.trades.event, market.segment_starts
    # Each wait for a trade runs from the last one or, if a break came between, from the first event after that.
    begins = np.append(-1, ends[:-1])[: len(ends)]
    next_starts = np.append(starts, len(market))[np.searchsorted(starts, begins, "right")]
    begins = np.where(next_starts <= ends, next_starts, begins)
    waits_ns = market.ts[ends] - market.ts[begins]
    is_long = waits_ns >= _MIN_CLOSURE_NS
    if not (is_long.any() and (waits := np.sort(waits_ns[waits_ns > 0]))[:-1].any()):
        return []
    is_long &= waits_ns >= _MIN_CLOSURE_WAITS * waits[: len(waits) * 99 // 100].mean()  # without the closures
    firsts = np.maximum(begins[is_long], np.searchsorted(market.ts, market.ts[ends[is_long]] - _MAX_CLOSURE_NS))
    return list(zip((firsts + 1).tolist(), (ends[is_long] + 1).tolist(), strict=True))


def foreseen_ends(market: Market, segments: Sequence[range]) -> list[bool]:
    """Returns whether each segment's end could be known ahead: that of the hours, a contract or the period traded."""
    planned, starts = set(market.planned_breaks), {segment.start for segment in segments}
    return [segment.stop not in starts or int(market.ts[segment.stop]) in planned for segment in segments]
