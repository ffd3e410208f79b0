"""A market as orders meet it: what its books and trades offer, when it is closed, and which ends can be foreseen."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import DAY_NS, NANO, SIZES, VOLUME, BookOutages, Ints, Market, Trades
from leadline.runtime.threads import chunks
from leadline.trading.simulator.structs import NEVER, PRINT, Records

UNKNOWN_VOLUME = -1  # of a bar, which then limits no fill
UNKNOWN_DEPTH_LOTS = 2**30
_MAX_TRADE_DELAY_EVENTS = 1000
_MIN_CLOSURE_NS = 270 * NANO  # a US stock's volatility pause lasts five minutes
_MAX_CLOSURE_NS = 6 * 3600 * NANO  # further from a trade than that, the trades may only be missing
_MIN_HOLE_NS, _MIN_HOLE_SAMPLES = 60 * NANO, 20
_SAMPLED_WAITS = 1 << 16
_MIN_CLOSURE_WAITS = 100  # times the usual wait for a trade


def simulated_values(market: Market, events: slice | Ints) -> NDArray[np.signedinteger]:
    """Returns the events as [rows, 40 or 5]. A quote with no size fills any taker, and no trade clears its queue."""
    values = market.values[events]
    if not market.instrument.has_sizes:
        values = values.copy()
        values[:, SIZES] *= UNKNOWN_DEPTH_LOTS
    elif market.kind == "bars" and not market.has_volume:
        values = values.copy()
        values[:, VOLUME] = UNKNOWN_VOLUME
    return values.reshape(len(values), -1)


def trade_prints(trades: Trades, *, widens_locked: bool) -> Records:
    """Widening hides the queue at a locked price, so trades then stop just short of theirs, and fill nothing at it."""
    prints = np.zeros(len(trades.event), PRINT)
    for name, column in vars(trades).items():
        prints[name] = column
    if widens_locked:
        prints["price_nanos"] -= trades.side
    return prints


def simulated_prints(market: Market, start: int, stop: int) -> tuple[Records, Ints]:
    """Returns the trades and the funding that come before each of these events, in order, and the trades' matches."""
    ts, trades = market.ts, market.tape
    trades = trades.where(slice(*np.searchsorted(trades.event, [start, stop + _MAX_TRADE_DELAY_EVENTS])))
    prints = trade_prints(trades, widens_locked=market.instrument.widens_locked)
    trade_ts = ts[trades.event] - trades.lead_ns
    # A trade that was received after the book that shows it meets the orders of its own time.
    if (is_late := trade_ts < ts[np.maximum(trades.event - 1, 0)]).any():
        earliest = trades.event[is_late] - _MAX_TRADE_DELAY_EVENTS
        prints["event"][is_late] = np.searchsorted(ts, trade_ts[is_late], "right").clip(earliest, trades.event[is_late])
        prints["lead_ns"] = ts[prints["event"]] - trade_ts
    if len(market.funding.ts) or is_late.any():
        prints = np.append(prints, _funding_prints(market, start, stop))
        prints = prints[np.lexsort([-prints["lead_ns"], prints["event"]])]
    prints = prints[slice(*np.searchsorted(prints["event"], [start, stop]))]
    if not len(market.matches):
        return prints, market.matches
    has_matches = prints["match_start"] < prints["match_stop"]
    last = prints["match_stop"].max(initial=0, where=has_matches)
    first = prints["match_start"].min(initial=last, where=has_matches)
    for name in "match_start", "match_stop":
        prints[name] = (prints[name] - first) * has_matches
    return prints, market.matches[first:last]


def _funding_prints(market: Market, start: int, stop: int) -> Records:
    """Without a mark price, the last mid serves."""
    ts, funding = market.ts, market.funding
    due = slice(*np.searchsorted(funding.ts, [ts[max(start - 1, 0)], ts[stop - 1]], "right"))
    prints = np.zeros(len(due_ts := funding.ts[due]), PRINT)
    prints["event"], prints["funding_rate"] = np.searchsorted(ts, due_ts), funding.rate[due]
    prints["lead_ns"] = ts[prints["event"]] - due_ts
    mid_nanos = market.mid_half_ticks(np.searchsorted(ts, due_ts, "right") - 1) * market.instrument.tick_nanos // 2
    prints["price_nanos"] = np.where(funding.mark_nanos[due], funding.mark_nanos[due], mid_nanos)
    return prints


def simulated_outages(market: Market) -> BookOutages:
    """Returns the feed's outages, its holes, and one before each event that comes while the market seems closed."""
    closed = np.concatenate([np.zeros(0, np.int64), *(np.arange(*events) for events in _closures(market))])
    holes = _holes(market)
    if not len(closed) + len(holes):
        return market.outages
    events = np.concatenate([closed, market.outages.event, holes])
    ts = np.concatenate(
        [market.ts[closed - 1], market.outages.ts, market.ts[holes - 1] + max(market.sample_ns % DAY_NS, 1)]
    )
    events, first = np.unique(events, return_index=True)
    return BookOutages(events, ts[first])


def _holes(market: Market) -> Ints:
    """Returns the events that follow a silence too long for a book that merely stood still."""
    if 0 < market.sample_ns < DAY_NS:
        min_ns = max(_MIN_HOLE_NS, _MIN_HOLE_SAMPLES * market.sample_ns)
    elif market.kind == "book" and not len(market.tape.event):  # with trades, such a silence is a closure
        rows = np.arange(1, len(market), len(market) // _SAMPLED_WAITS + 1)
        min_ns = _min_closure_ns(market.ts[rows] - market.ts[rows - 1])
    else:
        return np.zeros(0, np.int64)
    found = [
        rows.start + 1 + np.flatnonzero(np.diff(market.ts[rows.start : rows.stop + 1]) > min_ns)
        for rows in chunks(len(market), 1 << 20)
    ]
    return np.setdiff1d(np.concatenate(found), market.segment_starts)


def _closures(market: Market) -> list[tuple[int, int]]:
    """Returns the ranges of events in which quotes went on for long with no trade, as in a halt or after a close."""
    ends, starts = market.tape.event, market.segment_starts
    # Each wait for a trade runs from the last one or, if a break came between, from the first event after that.
    begins = np.append(-1, ends[:-1])[: len(ends)]
    next_starts = np.append(starts, len(market))[np.searchsorted(starts, begins, "right")]
    begins = np.where(next_starts <= ends, next_starts, begins)
    waits_ns = market.ts[ends] - market.ts[begins]
    # After a segment's last trade, the wait runs to its last event.
    last_events = np.append(starts[1:], len(market)) - 1
    last_trades = np.append(-1, ends)[np.searchsorted(ends, last_events, "right")]
    last_trades, last_events = last_trades[last_trades >= starts], last_events[last_trades >= starts]
    tails_ns = market.ts[last_events] - market.ts[last_trades]
    if max(waits_ns.max(initial=0), tails_ns.max(initial=0)) < _MIN_CLOSURE_NS:
        return []
    min_ns = _min_closure_ns(waits_ns)
    is_long, is_long_tail = waits_ns >= min_ns, tails_ns >= min_ns
    ends, last_trades, last_events = ends[is_long], last_trades[is_long_tail], last_events[is_long_tail]
    firsts = np.maximum(begins[is_long], np.searchsorted(market.ts, market.ts[ends] - _MAX_CLOSURE_NS))
    lasts = np.minimum(last_events, np.searchsorted(market.ts, market.ts[last_trades] + _MAX_CLOSURE_NS))
    return list(zip((np.append(firsts, last_trades) + 1).tolist(), (np.append(ends, lasts) + 1).tolist(), strict=True))


def _min_closure_ns(waits_ns: Ints) -> int:
    """Returns how long a wait must be to stand out from these. Their longest hundredth may be closures themselves."""
    waits = np.sort(waits_ns[waits_ns > 0])
    usual = waits[: len(waits) * 99 // 100]
    return max(_MIN_CLOSURE_NS, int(_MIN_CLOSURE_WAITS * usual.mean())) if len(usual) else NEVER


def foreseen_ends(market: Market, segments: Sequence[range]) -> list[bool]:
    """Returns whether each segment's end could be known ahead: that of the hours, a contract or the period traded."""
    planned, starts = set(market.planned_breaks), {segment.start for segment in segments}
    return [segment.stop not in starts or int(market.ts[segment.stop]) in planned for segment in segments]


def day_starts(market: Market) -> Ints:
    """Returns the bars that follow a planned break. Trading starts afresh there, even where the segment goes on."""
    planned = market.planned_breaks if market.kind == "bars" else ()
    return np.flatnonzero(np.isin(market.ts, planned)) if len(planned) else np.zeros(0, np.int64)
