"""One account's equity curve and metrics, from its fills. docs/backtest.md defines them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from leadline.data.market import DAY_NS, Ints, Market
from leadline.runs.schemas import ReturnMetrics, RoundTripMetrics, TradeMetrics
from leadline.trading.contract import Contract, Float64Array
from leadline.trading.simulator.structs import FILL, LIQUIDITY, REASONS, Records, fill_fees, traded_value
from leadline.trading.verdict import total_interval

_MIN_DAYS = 20  # with a sample, to annualise
_YEAR_NS = 365.25 * DAY_NS
_CHUNK_EVENTS = 1 << 18
CHART_POINTS = 2000


@dataclass(frozen=True)
class EquityCurve:
    """An account's P&L in money, sampled at the last event of each interval of the clock and of each segment."""

    ts: Ints
    profit: Float64Array
    position: Ints  # lots
    max_drawdown: float  # over every event
    max_drawdown_share: float  # of the peak equity
    chart: dict[str, list[float]]  # at most `CHART_POINTS` rows


def marked_chunks(
    market: Market, segments: Sequence[range], journal: Records, params: Records, contract: Contract
) -> Iterator[tuple[Ints, Ints, Ints, Float64Array, int | None]]:
    """Yields each event's time, mid, position and P&L in money, and the time of the next event of the same segment."""
    costs, signed = fill_fees(params, journal, contract) + journal["funding"], journal["side"] * journal["lots"]
    flows = signed, -signed * contract.lot_worth(journal["price"]), costs
    positions, cash, paid = (np.append(0, np.cumsum(flow)) for flow in flows)
    fill_events = np.ascontiguousarray(journal["event"])
    for segment in segments:
        for start in segment[::_CHUNK_EVENTS]:
            stop = min(start + _CHUNK_EVENTS, segment.stop)
            booked = np.searchsorted(fill_events, np.arange(start, stop), "right")
            ts, mid, position = market.ts[start:stop], market.mid_half_ticks(slice(start, stop)), positions[booked]
            profit = contract.money(cash[booked] + position * contract.lot_worth(mid.astype(np.float64)) - paid[booked])
            yield ts, mid, position, profit, int(market.ts[stop]) if stop < segment.stop else None


def compute_equity_curve(
    market: Market, segments: Sequence[range], journal: Records, params: Records, contract: Contract, equity: float
) -> EquityCurve:
    sample_ns, width = int(params["sample_ns"][0]), -(-sum(map(len, segments)) // CHART_POINTS)
    samples, points, peak, max_drawdown, max_share, done = [], [], 0.0, 0.0, 0.0, 0
    for ts, mid, position, profit, next_ts in marked_chunks(market, segments, journal, params, contract):
        peaks = np.maximum(np.maximum.accumulate(profit), peak)
        drawdown, peak = peaks - profit, peaks[-1]
        max_drawdown = max(max_drawdown, drawdown.max())
        max_share = max(max_share, (drawdown / (equity + peaks)).max())

        last = np.diff(ts // sample_ns, append=-1 if next_ts is None else next_ts // sample_ns) != 0
        samples.append((ts[last], profit[last], position[last]))
        point = (done + np.arange(len(ts))) // width
        points.append(_downsample(point, ts, mid, profit, drawdown, position, position))
        done += len(ts)

    _, ts, mid, profit, drawdown, highest, lowest = _downsample(*map(np.concatenate, zip(*points, strict=True)))
    chart = {"ms": ts // 10**6, "mid": contract.prices(mid), "profit": profit, "drawdown": -drawdown}
    chart |= {"most_position": contract.quantities(highest), "least_position": contract.quantities(lowest)}
    ts, profit, position = map(np.concatenate, zip(*samples, strict=True))
    lists = {name: column.tolist() for name, column in chart.items()}
    return EquityCurve(ts, profit, position, round(float(max_drawdown), 9), float(max_share), lists)


def _downsample(
    point: Ints, ts: Ints, mid: Ints, profit: Float64Array, drawdown: Float64Array, highest: Ints, lowest: Ints
) -> tuple[Any, ...]:
    """Returns a row for each point: its last values, with its deepest drawdown and its extreme positions."""
    starts = np.flatnonzero(np.diff(point, prepend=-1))
    ends = np.append(starts[1:], len(point)) - 1
    deepest = np.maximum.reduceat(drawdown, starts)
    highest, lowest = np.maximum.reduceat(highest, starts), np.minimum.reduceat(lowest, starts)
    return point[ends], ts[ends], mid[ends], profit[ends], deepest, highest, lowest


def return_metrics(curve: EquityCurve, equity: float, first_ts: int) -> ReturnMetrics:
    changes = np.diff(curve.profit, prepend=0)
    count, mean, net = len(changes), changes.mean(), curve.profit[-1]
    sharpe = _ratio(mean, changes.std(ddof=1)) if count > 1 else None
    sortino = _ratio(mean, np.sqrt(np.mean(np.minimum(changes, 0) ** 2)))
    annualised = len(np.unique(curve.ts // DAY_NS)) >= _MIN_DAYS
    years = (curve.ts[-1] - first_ts) / _YEAR_NS if annualised else 1
    per_year = float(np.sqrt(count / years))
    calmar = _ratio(net / equity / years, curve.max_drawdown_share)
    return {
        "return": float(net / equity),
        "samples": count,
        "sharpe": sharpe,
        "sortino": sortino,
        "annualised": annualised,
        "annual_sharpe": sharpe * per_year if annualised and sharpe is not None else None,
        "annual_sortino": sortino * per_year if annualised and sortino is not None else None,
        "max_drawdown": curve.max_drawdown,
        "max_drawdown_share": curve.max_drawdown_share,
        "calmar": float(100 * np.sign(net) if calmar is None else np.clip(calmar, -100, 100)),
        "cvar": float(np.sort(changes)[: -(-count // 20)].mean()),
        "net_pnl_interval": total_interval(changes),
    }


def round_trip_profits(journal: Records, params: Records, contract: Contract) -> Float64Array:
    """Returns each round trip's net P&L, in the cash unit. A trip ends when the position reaches or passes 0."""
    signed, worth = journal["side"] * journal["lots"], contract.lot_worth(journal["price"])
    after, fees = np.cumsum(signed), fill_fees(params, journal, contract)
    closes = (after != signed) & (np.sign(after) != np.sign(after - signed))
    cash = np.cumsum(-signed * worth) + after * worth * closes
    paid = np.cumsum(fees + journal["funding"]) - fees * np.abs(after) / np.maximum(journal["lots"], 1)
    profits: Float64Array = np.diff(cash[closes], prepend=0) - np.diff(paid[closes], prepend=0)
    return profits


def trade_metrics(account: np.void, journal: Records, params: Records, contract: Contract) -> TradeMetrics:
    trips, fills = contract.money(round_trip_profits(journal, params, contract)), journal[journal["kind"] == FILL]
    totals, counts = account["exchange"], account["counts"]
    exits = {name: len(np.unique(fills["order"][fills["reason"] == code])) for code, name in enumerate(REASONS) if code}
    return {
        "fills": len(fills),
        "orders": int(counts["orders"]),
        "rejected": int(counts["rejected"]),
        "fill_ratio": _ratio(totals["lots"].sum(), counts["ordered_lots"]),
        "volume": dict(zip(LIQUIDITY, contract.quantities(totals["lots"]).tolist(), strict=True)),
        "turnover": float(contract.money(traded_value(np.asarray(account), contract).sum())),
        **round_trip_metrics(trips),
        "forced_exits": exits,
    }


def round_trip_metrics(profits: Float64Array) -> RoundTripMetrics:
    return {
        "round_trips": len(profits),
        "win_rate": _ratio((profits > 0).sum(), len(profits)),
        "profit_factor": _ratio(profits[profits > 0].sum(), -profits[profits < 0].sum()),
    }


def on_one_clock(parts: Sequence[tuple[Ints, Float64Array]], sample_ns: int) -> tuple[Ints, Float64Array]:
    """Adds up several accounts' samples, given as times and [..., samples] of P&L, by their interval of the clock."""
    ts, pnl = np.concatenate([times for times, _ in parts]), np.concatenate([changes for _, changes in parts], -1)
    order = ts.argsort(kind="stable")
    starts = np.flatnonzero(np.diff(ts[order] // sample_ns, prepend=-1))
    return np.maximum.reduceat(ts[order], starts), np.add.reduceat(pnl[..., order], starts, -1)


def _ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator > 0 else None
