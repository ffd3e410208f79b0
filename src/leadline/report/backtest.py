"""A backtest's report, with an agent's training curves. Its stored metrics are bounded in size, so it is too."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeGuard

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from leadline.report.formatting import money, money_with_interval, number, percent
from leadline.report.page import BLUE, GREEN, GREY, GUIDE, ORANGE, panels, pnl_bars, render
from leadline.report.portfolio import portfolio_report
from leadline.report.sweep import chosen_line, sweep_chart, sweep_rule
from leadline.runs import schemas
from leadline.runs.schemas import LearningCurve
from leadline.runs.versions import Document

BASELINE_NAMES = {
    "flat": "staying flat",
    "buy_and_hold": "buy and hold",
    "random": "random trades",
    "momentum": "momentum",
    "mean_reversion": "mean reversion",
    "vwap": "VWAP",
    "imitated": "the strategy that it started from",
}
_MAX_POINTS = 200
_TITLES = {
    "learning": {
        "validation_net_pnl": "validation net P&L",
        "profit_reward": "reward from profit",
        "exposure": "mean position size",
        "loss": "loss",
        "q_value": "mean Q value",
        "entropy": "entropy",
        "gradient_norm": "gradient norm",
        **{f"{name}_penalty": f"{name} penalty" for name in ("drawdown", "inventory", "tail")},
        "reward_scale": "reward scale",
        "disagreement": "heads' disagreement",
        "surprise": "surprise",
    },
    "health": {
        "flat_share": "share with no trade",
        "q_drift": "Q drift",
        "target_drift": "target drift",
        "atoms_in_use": "atoms in use",
        "edge_mass": "mass on the end atoms",
        "action_entropy": "action entropy",
        "gradient_balance": "gradient balance",
        "expert_use": "least used expert",
        "penalty_share": "penalties' share",
    },
}


def backtest_report(metrics: schemas.BacktestMetrics, points: schemas.BacktestCharts) -> str:
    if parts := metrics.get("instruments"):
        rows, total = {symbol: backtest_rows(part) for symbol, part in parts.items()}, points["curves"]
        charts = {"parts": _attribution_chart(metrics), "costs": _cost_sensitivity_chart(metrics)}
        return portfolio_report(
            metrics, backtest_rows(metrics), rows, (total["ms"], total["profit"]), points["instruments"], charts
        )
    charts = {
        "equity": _equity_chart(metrics["equity"], points["curves"]),
        "trades": _fills_chart(points["curves"], points["fills"]),
        "parts": _attribution_chart(metrics),
        "costs": _cost_sensitivity_chart(metrics),
    }
    if points["sweep"] and metrics["sweep"]:
        charts["sweep"] = sweep_chart(points["sweep"], metrics["sweep"])
    if quotes := points.get("quotes"):
        charts["quotes"] = _quotes_chart(quotes)
    if "learning" in points and is_agent_run(metrics):
        charts |= _training_charts(points["learning"], metrics["training"])
    baselines = {key: BASELINE_NAMES[key] for key in metrics["baselines"]}
    values = {"rows": metric_rows(metrics), "baselines": baselines, "shown_fills": len(points["fills"]["ms"])}
    values["sweep"] = metrics["sweep"] and sweep_rule(metrics["sweep"])
    return render("backtest.html", charts, m=metrics, costs=cost_line(metrics), **values)


def is_agent_run(metrics: schemas.BacktestMetrics) -> TypeGuard[schemas.AgentMetrics]:
    return "training" in metrics


def cost_line(metrics: schemas.TradedSpan) -> str:
    costs = metrics["costs"]
    parts = [f"latency {costs['latency']}, {costs['queue'] or 'their own'} queue"]
    if metrics["kind"] == "bars":
        parts = [f"spread {costs['spread']} and slippage {costs['slippage']:g} in ticks"]
    for side in "maker", "taker":
        fee, rate = (float(costs[f"{side}_{name}"] or 0) for name in ("fee", "rate"))
        amounts = [(fee, f"{abs(fee):g}")] * bool(fee or not rate) + [(rate, percent(abs(rate)))] * bool(rate)
        parts.append(f"{side} " + " and ".join(f"{'rebate' if x < 0 else 'fee'} {text}" for x, text in amounts))
    if costs["multiplier"] is None:
        return ", ".join([*parts, "their own multipliers"])
    if costs.get("contract") == "inverse":
        return ", ".join([*parts, f"an inverse contract of {costs['multiplier']:g}, with money in the coin"])
    return ", ".join([*parts, f"multiplier {costs['multiplier']:g}"])


def payments(metrics: schemas.BacktestMetrics | schemas.ValidationMetrics) -> dict[str, float]:
    """Returns what the fees and any funding took, each under the name that says which way it went."""
    fees, funding = metrics["fees"], metrics.get("funding")
    paid = {"net rebates earned" if fees < 0 else "fees paid": fees}
    return paid | ({"funding earned" if funding < 0 else "funding paid": funding} if funding else {})


def payment_rows(metrics: schemas.BacktestMetrics | schemas.ValidationMetrics) -> list[tuple[str, str]]:
    return [(name, money(abs(paid))) for name, paid in payments(metrics).items()]


def gross_parts(metrics: schemas.BacktestMetrics) -> dict[str, float]:
    parts = metrics["pnl_parts"].items()
    return {name.replace("_", " "): value for name, value in parts if name not in ("fees", "funding")}


def markout_rows(metrics: schemas.BacktestMetrics) -> list[tuple[str, str]]:
    return [
        (f"{kind} markouts, ticks", ", ".join(f"{number(ticks, 2)} at {lag}" for lag, ticks in by_lag.items()))
        for kind, by_lag in metrics["markouts"].items()
        if any(ticks is not None for ticks in by_lag.values())
    ]


def baseline_line(metrics: schemas.BacktestMetrics | schemas.ValidationMetrics) -> str:
    return ", ".join(f"{BASELINE_NAMES[key]} {money(row['net_pnl'])}" for key, row in metrics["baselines"].items())


def metric_rows(m: schemas.BacktestMetrics) -> list[tuple[str, str]]:
    """Returns the labelled metrics that both the report and the terminal show."""
    exits = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in m["forced_exits"].items() if count)
    ratios = f"{number(m['sharpe'])}, {number(m['sortino'])} per {m['sample']}; the test is too short to annualise"
    if m["sharpe"] is None:
        ratios = "n/a"
    elif m["annualised"]:
        ratios = f"{number(m['annual_sharpe'], 2)}, {number(m['annual_sortino'], 2)} a year"
    return [
        ("net P&L", money_with_interval(m["net_pnl"], m["net_pnl_interval"])),
        ("gross P&L", money(m["gross_pnl"])),
        *payment_rows(m),
        ("Sharpe, Sortino", ratios),
        ("max drawdown", f"{money(m['max_drawdown'])} ({percent(m['max_drawdown_share'])} of peak equity)"),
        ("Calmar", number(m["calmar"], 2) + ("" if m["annualised"] else " (not annualised)")),
        ("5% CVaR", f"{money(m['cvar'])} per {m['sample']}, over {m['samples']:,} periods"),
        ("round trips", f"{m['round_trips']:,}"),
        ("win rate, profit factor", f"{percent(m['win_rate'])}, {number(m['profit_factor'], 2)}"),
        ("orders", f"{m['orders']:,}, of which {m['rejected']:,} rejected; fill ratio {percent(m['fill_ratio'])}"),
        ("fills", f"{m['fills']:,}"),
        ("volume", f"{m['volume']['maker']:,.10g} as maker, {m['volume']['taker']:,.10g} as taker"),
        ("turnover", money(m["turnover"])),
        ("forced exits", exits or "none"),
        ("final position", f"{m['final_position']:,.10g}"),
    ]


def _time_series_figure() -> go.Figure:
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.72, 0.28], vertical_spacing=0.04)
    return figure.update_layout(height=460).update_xaxes(type="date").update_xaxes(title="UTC", row=2)


def _equity_chart(initial_equity: float, curves: Mapping[str, list[float]]) -> go.Figure:
    figure = _time_series_figure()
    equity = [initial_equity + profit for profit in curves["profit"]]
    figure.add_scatter(x=curves["ms"], y=equity, mode="lines", line={"color": BLUE, "width": 1.5}, name="equity")
    area = {"line": {"color": ORANGE, "width": 1}, "fill": "tozeroy", "name": "drawdown", "row": 2, "col": 1}
    figure.add_scatter(x=curves["ms"], y=curves["drawdown"], mode="lines", **area)
    figure.add_hline(initial_equity, line=GUIDE, row=1, col=1).update_layout(showlegend=False)
    return figure.update_yaxes(title="equity", tickformat=",.12~g", row=1).update_yaxes(title="drawdown", row=2)


def _add_fills(figure: go.Figure, fills: Mapping[str, list[float]]) -> None:
    for side, name, colour, symbol in (1, "buys", GREEN, "triangle-up"), (-1, "sells", ORANGE, "triangle-down"):
        x, y = ([v for v, s in zip(fills[key], fills["side"], strict=True) if s == side] for key in ("ms", "price"))
        marker = {"color": colour, "symbol": symbol, "size": 9 if len(fills["ms"]) < 400 else 5}
        figure.add_scatter(x=x, y=y, mode="markers", marker=marker, name=name)


def _quotes_chart(quotes: schemas.QuoteChart) -> go.Figure:
    figure, name = go.Figure(), "best bid and ask" if len(quotes["touch"]) > 1 else "close"
    for index, prices in enumerate(quotes["touch"]):
        style = {"line": {"color": GREY, "width": 1, "shape": "hv"}, "fillcolor": "rgba(122, 133, 144, 0.15)"}
        style |= {"fill": "tonexty" if index else "none", "showlegend": not index}  # type: ignore[dict-item]
        figure.add_scatter(x=quotes["ms"], y=prices, mode="lines", name=name, **style)
    for side, name, colour in (1, "resting bids", GREEN), (-1, "resting asks", ORANGE):
        orders = [order for order in quotes["orders"] if order[0] == side]
        x = [time for _, _, start, end in orders for time in (start, end, None)]
        y = [price for _, price, _, _ in orders for _ in range(3)]
        figure.add_scatter(x=x, y=y, mode="lines", line={"color": colour, "width": 2}, opacity=0.6, name=name)
    _add_fills(figure, quotes["fills"])
    figure.update_xaxes(type="date", title="UTC").update_yaxes(title="price", tickformat=",.12~g")
    return figure.update_layout(height=420)


def _fills_chart(curves: Mapping[str, list[float]], fills: Mapping[str, list[float]]) -> go.Figure:
    figure = _time_series_figure()
    figure.add_scatter(x=curves["ms"], y=curves["mid"], mode="lines", line={"color": GREY, "width": 1}, name="price")
    _add_fills(figure, fills)
    line = {"mode": "lines", "line": {"color": BLUE, "width": 0.7, "shape": "hv"}, "showlegend": False}
    for name, fill in ("most_position", None), ("least_position", "tonexty"):
        figure.add_scatter(x=curves["ms"], y=curves[name], fill=fill, name="position", row=2, col=1, **line)
    return figure.update_yaxes(title="price", tickformat=",.12~g", row=1).update_yaxes(title="position", row=2)


def _attribution_chart(metrics: schemas.BacktestMetrics) -> go.Figure:
    gross, paid = gross_parts(metrics), payments(metrics)
    parts = gross | {name: -amount for name, amount in paid.items()}
    values = [*parts.values(), metrics["net_pnl"]]
    colours = {"increasing": GREEN, "decreasing": ORANGE, "totals": BLUE}
    steps = go.Waterfall(
        x=[*parts, "net P&L"],
        y=values,
        measure=["relative"] * len(parts) + ["total"],
        text=list(map(money, [*gross.values(), *map(abs, paid.values()), metrics["net_pnl"]])),
        textposition="outside",
        cliponaxis=False,
        connector={"line": GUIDE},
        **{name: {"marker": {"color": colour}} for name, colour in colours.items()},
    )
    return go.Figure(steps).update_layout(height=340)


def _cost_sensitivity_chart(metrics: schemas.BacktestMetrics) -> go.Figure | None:
    groups, fees = {}, metrics["by_fees"]
    if metrics["by_latency"]:
        groups["latency"] = [(row["latency"], row["net_pnl"]) for row in metrics["by_latency"]]
    if "factor" in next(iter(fees), ()):
        groups["fees, as a multiple of yours"] = [(f"{row['factor']:g}", row["net_pnl"]) for row in fees]
    elif fees:
        groups["fee per contract"] = [(f"{row['fee']:g}", row["net_pnl"]) for row in fees]
    return pnl_bars(groups) if groups else None


def learning_curves(telemetry: Sequence[Document], ranges: Mapping[str, Sequence[float]]) -> dict[str, LearningCurve]:
    """Returns each logged metric, averaged down to a bounded number of points. Penalties that are off are left out."""
    curves = {}
    for name in (name for titles in _TITLES.values() for name in titles):
        pairs = np.array([(row["step"], row[name]) for row in telemetry if row.get(name) is not None]).reshape(-1, 2)
        if len(pairs) and (pairs[:, 1].any() or "penalty" not in name):
            steps, values = np.array([part.mean(0) for part in np.array_split(pairs, min(len(pairs), _MAX_POINTS))]).T
            limit = next((bound for bound in ranges.get(name, ()) if 0 < bound < math.inf), None)
            curves[name] = LearningCurve(step=steps.tolist(), value=values.tolist(), limit=limit)
    return curves


def _training_charts(curves: Mapping[str, LearningCurve], training: schemas.AgentTraining) -> dict[str, go.Figure]:
    charts = {}
    for kind, titles in _TITLES.items():
        shown = {title: curves[name] for name, title in titles.items() if name in curves}
        figure, cells = panels(list(shown))
        for curve, cell in zip(shown.values(), cells, strict=True):
            mode = "lines+markers" if len(curve["step"]) <= 20 else "lines"
            line = {"color": BLUE, "width": 1.5}
            figure.add_scatter(x=curve["step"], y=curve["value"], mode=mode, line=line, name="", **cell)
            if curve["limit"]:
                x, y = [0, training["updates"]], [curve["limit"]] * 2
                figure.add_scatter(x=x, y=y, mode="lines", line=GUIDE, name="limit", **cell)
        if kind == "learning":
            figure.add_vline(training["best_update"], line=GUIDE)
        else:
            figure.update_yaxes(rangemode="tozero")
        charts[kind] = figure.update_layout(showlegend=False).update_xaxes(title={"text": "update", "standoff": 4})
    return charts


def backtest_rows(metrics: schemas.BacktestMetrics) -> list[tuple[str, str]]:
    """Returns all that the terminal and a notebook show."""
    net, gross, *others = metric_rows(metrics)
    parts = ", ".join(
        f"{name} {money(value)}" + " (in your favour)" * (name == "adverse selection" and value > 0)
        for name, value in gross_parts(metrics).items()
    )
    baselines = f"baselines, size {metrics['baselines']['random']['size']:,.10g}", baseline_line(metrics)
    rows = [
        ("costs", cost_line(metrics)),
        net,
        baselines,
        (gross[0], f"{gross[1]}: {parts}"),
        *others,
        *markout_rows(metrics),
    ]
    if sweep := metrics["sweep"]:
        made = f"best of {sweep['tried']:,} by {sweep_rule(sweep)}, and made {money(sweep['net_pnl'])} on validation"
        rows.insert(0, ("sweep", f"{chosen_line(sweep)}: {made}"))
    if is_agent_run(metrics):
        training = metrics["training"]
        kept = f"kept update {training['best_update']:,} of {training['updates']:,}"
        rows.insert(0, (training["algo"], f"{kept}, which made {money(training['validation_net_pnl'])} on validation"))
    return rows
