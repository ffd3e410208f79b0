"""One strategy on several instruments: an account for each, and the portfolio that is their sum."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from leadline.data.io.file_names import listed
from leadline.data.market import UNKNOWN_MULTIPLIER, Ints, Market, require_distinct
from leadline.runs.folder import RunOutput
from leadline.runs.schemas import BacktestCharts, BacktestMetrics, CostCase, TradedSpan, TradingMetrics
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import LeadlineError, note
from leadline.trading.backtest import (
    Backtest,
    BacktestRequest,
    backtest_of,
    finish_backtest,
    prepare_backtest,
    run_prepared,
)
from leadline.trading.config import BacktestConfig, CostConfig
from leadline.trading.contract import Float64Array
from leadline.trading.metrics import (
    CHART_POINTS,
    EquityCurve,
    marked_chunks,
    on_one_clock,
    return_metrics,
    round_trip_metrics,
    round_trip_profits,
)
from leadline.trading.order_tables import TableStrategy
from leadline.trading.trained_models import contract_of
from leadline.trading.verdict import break_even, verdict_of


def require_portfolio(markets: Sequence[Market], config: BacktestConfig, *, has_table: bool) -> None:
    """The parts' money is added up as it is, so it must be of one kind."""
    require_distinct(markets)
    if has_table:
        raise LeadlineError("A table of orders, positions or forecasts is of one instrument. Give it one market.")
    if len({market.kind for market in markets}) > 1:
        raise LeadlineError("A portfolio trades books or bars, and these markets have both.")
    unknown = [market.symbol for market in markets if market.instrument.origins.get("multiplier") == UNKNOWN_MULTIPLIER]
    if unknown and len(markets) > 1 and not (config.costs.multiplier or config.data.multiplier):
        raise LeadlineError(
            f"The multiplier of {listed(unknown)} is unknown, so its points cannot be added to the others' money. "
            "Read it with the setting data.multiplier, or with its definitions."
        )
    is_inverse = {market.symbol: contract_of(market, config, [])[0].is_inverse for market in markets}
    if len({inverse and re.split("USD|[-_/]", symbol)[0] for symbol, inverse in is_inverse.items()}) > 1:
        inverse = listed([symbol for symbol in is_inverse if is_inverse[symbol]])
        raise LeadlineError(f"The P&L of {inverse} is in each one's own coin, and cannot be added to P&L in another.")


def combined_span(parts: Sequence[TradedSpan]) -> TradedSpan:
    """A notice that every part has is told once, and any other once for the symbols that have it."""
    first, symbols_of = parts[0], defaultdict[str, list[str]](list)
    for part in parts:
        for text in part["notices"]:
            symbols_of[text].append(part["symbol"])
    notices = [text if len(its) == len(parts) else f"{', '.join(its)}: {text}" for text, its in symbols_of.items()]
    costs = {
        name: value if all(part["costs"][name] == value for part in parts) else None
        for name, value in first["costs"].items()
    }
    return {
        "symbol": ", ".join(part["symbol"] for part in parts),
        "kind": first["kind"],
        "synthetic": any(part["synthetic"] for part in parts),
        "strategy": first["strategy"],
        "strategy_sha256": first["strategy_sha256"],
        "strategy_params": first["strategy_params"]
        if all(part["strategy_params"] == first["strategy_params"] for part in parts)
        else None,
        "events": sum(part["events"] for part in parts),
        "start": min(part["start"] for part in parts),
        "end": max(part["end"] for part in parts),
        "costs": costs,
        "equity": sum(part["equity"] for part in parts),
        "sample": first["sample"],
        "notices": notices,
    }


def with_symbols(tables: Mapping[str, pa.Table]) -> pa.Table:
    parts = (table.add_column(0, "symbol", pa.repeat(symbol, len(table))) for symbol, table in tables.items())
    return pa.concat_tables(parts, promote_options="default")


@dataclass(frozen=True)
class _Part:
    """What the portfolio needs of an account once its forecasts and its journal are let go."""

    result: Backtest
    curve: EquityCurve
    steps: tuple[Ints, Float64Array]  # each change of its P&L
    trips: Float64Array
    ordered_qty: float
    first_ts: int
    was_tuned_on: bool


def run_portfolio(markets: Sequence[Market], request: BacktestRequest, output: RunOutput) -> Backtest:
    has_table = isinstance(request.strategy, TableStrategy) or request.forecasts is not None
    require_portfolio(markets, request.config, has_table=has_table)
    parts = {market.symbol: _trade(market, request) for market in markets}
    equity = sum(part.result.metrics["equity"] for part in parts.values())
    curve = _curve(list(parts.values()), equity, duration_ns(request.config.backtest.sample))
    metrics = _metrics(parts, curve, request.config.costs)
    lines = {symbol: {name: part.curve.chart[name] for name in ("ms", "profit")} for symbol, part in parts.items()}
    charts = BacktestCharts(curves=curve.chart, fills={}, sweep=None, instruments=lines)
    fills, orders = (
        with_symbols({s: getattr(part.result, name) for s, part in parts.items()}) for name in ("fills", "orders")
    )
    sweeps = with_symbols({symbol: part.result.sweep for symbol, part in parts.items()}) if request.axes else None
    tables = fills.sort_by("ts"), orders.sort_by("sent_ts"), pa.table({"ts": curve.ts, "equity": equity + curve.profit})
    return finish_backtest(Backtest(metrics, *tables, sweeps, charts), markets, request.config, output)


def _trade(market: Market, request: BacktestRequest) -> _Part:
    note(f"{market.symbol}: trading.")
    prepared = prepare_backtest(market, request)
    account, (result, metrics) = prepared.account, run_prepared(prepared, request)
    params, contract, journal = (
        account.simulation.params.build(account.config),
        account.contract,
        result.log.fills_and_funding,
    )
    times, changes, last = [], [], 0.0
    for ts, _, _, profit, _ in marked_chunks(account.market, account.segments, journal, params, contract):
        change, last = np.diff(profit, prepend=last), profit[-1]
        times.append(ts[change != 0])
        changes.append(change[change != 0])
    return _Part(
        backtest_of(prepared, result, metrics),
        result.curve,
        (np.concatenate(times), np.concatenate(changes)),
        contract.money(round_trip_profits(journal, params, contract)),
        float(contract.quantities(result.account["counts"]["ordered_lots"])),
        account.first_ts,
        prepared.was_tuned_on,
    )


def _curve(parts: Sequence[_Part], equity: float, sample_ns: int) -> EquityCurve:
    """The drawdown is over every event of every part."""
    ts, pnl = on_one_clock([(part.curve.ts, np.diff(part.curve.profit, prepend=0)) for part in parts], sample_ns)
    start = np.array([min(part.first_ts for part in parts)]), np.zeros(1)
    times, steps = on_one_clock([start, *(part.steps for part in parts), (ts[-1:], np.zeros(1))], 1)
    profit = np.cumsum(steps)
    peaks = np.maximum.accumulate(np.maximum(profit, 0))
    drawdown, firsts = peaks - profit, np.arange(0, len(times), -(-len(times) // CHART_POINTS))
    lasts = np.append(firsts[1:], len(times)) - 1
    chart = {"ms": times[lasts] // 10**6, "profit": profit[lasts], "drawdown": -np.maximum.reduceat(drawdown, firsts)}
    lists = {name: column.round(9).tolist() for name, column in chart.items()}
    deepest, share = round(float(drawdown.max()), 9), float((drawdown / (equity + peaks)).max())
    return EquityCurve(ts, np.cumsum(pnl).round(14), np.zeros(0, np.int64), deepest, share, lists)


def _metrics(parts: Mapping[str, _Part], curve: EquityCurve, costs: CostConfig) -> BacktestMetrics:
    """Markouts count ticks, and positions their own units, so only the parts have those."""
    by_symbol = {symbol: part.result.metrics for symbol, part in parts.items()}
    each: list[Any] = list(by_symbol.values())

    def total(name: str) -> Any:
        return _sum(part[name] for part in each)

    def totals(of: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
        return {key: _sum(of(part).get(key, 0) for part in each) for part in each for key in of(part)}

    span, volume = combined_span(each), totals(lambda part: part["volume"])
    ordered_qty, traded_qty = sum(part.ordered_qty for part in parts.values()), sum(volume.values())
    traded: TradingMetrics = {
        **span,
        "contract": each[0]["contract"],
        "horizon": each[0]["horizon"],
        "seen_events_left_out": total("seen_events_left_out"),
        "seen_events_traded": total("seen_events_traded"),
        "net_pnl": total("net_pnl"),
        "gross_pnl": total("gross_pnl"),
        "fees": total("fees"),
        "funding": total("funding"),
        "final_position": _sum(abs(part["final_position"]) for part in each),
        **return_metrics(curve, span["equity"], min(part.first_ts for part in parts.values())),
        "fills": total("fills"),
        "orders": total("orders"),
        "rejected": total("rejected"),
        "fill_ratio": traded_qty / ordered_qty if ordered_qty else None,
        "volume": volume,
        "turnover": total("turnover"),
        **round_trip_metrics(np.concatenate([part.trips for part in parts.values()])),
        "forced_exits": totals(lambda part: part["forced_exits"]),
        "break_even": break_even(total("net_pnl") + total("fees"), traded_qty, total("turnover")),
        "markouts": {},
        "markouts_by": {},
        "pnl_parts": totals(lambda part: part["pnl_parts"]),
        "adverse_selection_at": each[0]["adverse_selection_at"],
        "stopped_at": min(filter(None, (part["stopped_at"] for part in each)), default=None),
    }
    tuned_on_it = any(part.was_tuned_on for part in parts.values())
    verdict, summary = verdict_of(traded, costs, tuned_on_it=tuned_on_it)
    names = [name for name in each[0]["baselines"] if all(name in part["baselines"] for part in each)]
    return {
        "verdict": verdict,
        "summary": f"Over {len(parts):,} instrument{'s' * (len(parts) > 1)}, {summary[0].lower()}{summary[1:]}",
        **traded,
        "baselines": {
            name: {
                "net_pnl": _sum(part["baselines"][name]["net_pnl"] for part in each),
                "size": _sum(part["baselines"][name]["size"] for part in each),
            }
            for name in names
        },
        "by_latency": _summed_cases([part["by_latency"] for part in each]),
        "by_fees": _summed_cases([part["by_fees"] for part in each]),
        "sweep": None,
        "instruments": by_symbol,
    }


def _sum(values: Iterable[float]) -> Any:
    return float(f"{total:.15g}") if isinstance(total := sum(values), float) else total


def _summed_cases(parts: Sequence[Sequence[CostCase]]) -> list[CostCase]:
    """Returns the cases that every part tried. Trial fees follow each instrument's tick, so few of those are shared."""
    by_case = [{str(case | {"net_pnl": 0}): case for case in cases} for cases in parts]
    shared = [key for key in by_case[0] if all(key in cases for cases in by_case)]
    return [by_case[0][key] | {"net_pnl": _sum(cases[key]["net_pnl"] for cases in by_case)} for key in shared]
