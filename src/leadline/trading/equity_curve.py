"""One account over time, from its fills: sampled profit, drawdown, and a bounded number of points to draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leadline.data.market import Ints, Market
from leadline.trading.contract import Contract, Reals
from leadline.trading.simulator.structs import Records

_CHUNK_EVENTS = 1 << 18
_DRAWN_POINTS = 2000


@dataclass(frozen=True)
class EquityCurve:
    """In money. A sample is the last event of each interval of the clock that holds one, and of each segment."""

    ts: Ints
    profit: Reals
    position: Ints  # lots
    max_drawdown: float  # over every event
    max_drawdown_share: float  # of the peak equity
    drawn: dict[str, list[Any]]


def compute_equity_curve(
    market: Market,
    pieces: Sequence[range],
    fills: Records,
    fees: Reals,
    contract: Contract,
    equity: float,
    step_ns: int,
) -> EquityCurve:
    signed = fills["side"] * fills["lots"]
    positions, cash, paid = (np.append(0, np.cumsum(own)) for own in (signed, -signed * fills["price"], fees))
    fill_events, width = np.ascontiguousarray(fills["event"]), -(-sum(map(len, pieces)) // _DRAWN_POINTS)
    samples, points, peak, deepest, deepest_share, done = [], [], 0.0, 0.0, 0.0, 0
    for piece in pieces:
        for start in piece[::_CHUNK_EVENTS]:
            stop = min(start + _CHUNK_EVENTS, piece.stop)
            booked = np.searchsorted(fill_events, np.arange(start, stop), "right")
            ts, mid, position = market.ts[start:stop], market.mid_half_ticks(slice(start, stop)), positions[booked]
            profit = contract.money(cash[booked] + position * mid.astype(np.float64) - paid[booked])
            peaks = np.maximum(np.maximum.accumulate(profit), peak)
            fall, peak = peaks - profit, peaks[-1]
            deepest, deepest_share = max(deepest, fall.max()), max(deepest_share, (fall / (equity + peaks)).max())

            last = np.diff(ts // step_ns, append=market.ts[stop] // step_ns if stop < piece.stop else -1) != 0
            samples.append((ts[last], profit[last], position[last]))
            point = (done + np.arange(stop - start)) // width
            points.append(_thinned(point, ts, mid, profit, fall, position, position))
            done += stop - start

    _, ts, mid, profit, fall, most, least = _thinned(*map(np.concatenate, zip(*points, strict=True)))
    drawn = {"ms": ts // 10**6, "mid": contract.prices(mid), "profit": profit, "drawdown": -fall}
    drawn |= {"most_position": contract.quantities(most), "least_position": contract.quantities(least)}
    ts, profit, position = map(np.concatenate, zip(*samples, strict=True))
    lists = {name: column.tolist() for name, column in drawn.items()}
    return EquityCurve(ts, profit, position, round(float(deepest), 9), float(deepest_share), lists)


def _thinned(point: Ints, ts: Ints, mid: Ints, profit: Reals, fall: Reals, most: Ints, least: Ints) -> tuple[Any, ...]:
    """A row for each point: its last values, with its deepest drawdown and its extreme positions."""
    starts = np.flatnonzero(np.diff(point, prepend=-1))
    ends = np.append(starts[1:], len(point)) - 1
    extremes = np.maximum.reduceat(fall, starts), np.maximum.reduceat(most, starts), np.minimum.reduceat(least, starts)
    return point[ends], ts[ends], mid[ends], profit[ends], *extremes
