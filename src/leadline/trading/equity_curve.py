"""One account over time, from its fills: sampled profit, drawdown, and a bounded number of points to draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leadline.data.market import Ints, Market
from leadline.trading.contract import Contract, Reals
from leadline.trading.simulator.structs import Records

_CHUNK_EVENTS = 1 << 18
_CHART_POINTS = 2000


@dataclass(frozen=True)
class EquityCurve:
    """An account's P&L in money, sampled at the last event of each interval of the clock and of each segment."""

    ts: Ints
    profit: Reals
    position: Ints  # lots
    max_drawdown: float  # over every event
    max_drawdown_share: float  # of the peak equity
    chart: dict[str, list[float]]  # at most `_CHART_POINTS` rows


def compute_equity_curve(
    market: Market,
    segments: Sequence[range],
    fills: Records,
    fees: Reals,
    contract: Contract,
    equity: float,
    sample_ns: int,
) -> EquityCurve:
    signed = fills["side"] * fills["lots"]
    positions, cash, paid = (np.append(0, np.cumsum(change)) for change in (signed, -signed * fills["price"], fees))
    fill_events, width = np.ascontiguousarray(fills["event"]), -(-sum(map(len, segments)) // _CHART_POINTS)
    samples, points, peak, max_drawdown, max_share, done = [], [], 0.0, 0.0, 0.0, 0
    for segment in segments:
        for start in segment[::_CHUNK_EVENTS]:
            stop = min(start + _CHUNK_EVENTS, segment.stop)
            booked = np.searchsorted(fill_events, np.arange(start, stop), "right")
            ts, mid, position = market.ts[start:stop], market.mid_half_ticks(slice(start, stop)), positions[booked]
            profit = contract.money(cash[booked] + position * mid.astype(np.float64) - paid[booked])
            peaks = np.maximum(np.maximum.accumulate(profit), peak)
            drawdown, peak = peaks - profit, peaks[-1]
            max_drawdown, max_share = (
                max(max_drawdown, drawdown.max()),
                max(max_share, (drawdown / (equity + peaks)).max()),
            )

            last = np.diff(ts // sample_ns, append=market.ts[stop] // sample_ns if stop < segment.stop else -1) != 0
            samples.append((ts[last], profit[last], position[last]))
            point = (done + np.arange(stop - start)) // width
            points.append(_downsample(point, ts, mid, profit, drawdown, position, position))
            done += stop - start

    _, ts, mid, profit, drawdown, highest, lowest = _downsample(*map(np.concatenate, zip(*points, strict=True)))
    chart = {"ms": ts // 10**6, "mid": contract.prices(mid), "profit": profit, "drawdown": -drawdown}
    chart |= {"most_position": contract.quantities(highest), "least_position": contract.quantities(lowest)}
    ts, profit, position = map(np.concatenate, zip(*samples, strict=True))
    lists = {name: column.tolist() for name, column in chart.items()}
    return EquityCurve(ts, profit, position, round(float(max_drawdown), 9), float(max_share), lists)


def _downsample(
    point: Ints, ts: Ints, mid: Ints, profit: Reals, drawdown: Reals, highest: Ints, lowest: Ints
) -> tuple[Any, ...]:
    """Returns a row for each point: its last values, with its deepest drawdown and its extreme positions."""
    starts = np.flatnonzero(np.diff(point, prepend=-1))
    ends = np.append(starts[1:], len(point)) - 1
    extremes = (
        np.maximum.reduceat(drawdown, starts),
        np.maximum.reduceat(highest, starts),
        np.minimum.reduceat(lowest, starts),
    )
    return point[ends], ts[ends], mid[ends], profit[ends], *extremes
