"""A backtest's report, from its `metrics.json` and `charts.json`. Both are bounded, so the page is too."""

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.subplots import make_subplots

from leadline.report.agent import training_charts
from leadline.report.numbers import money, number, percent
from leadline.report.page import BLUE, GREEN, GREY, GUIDE, ORANGE, Table, chart, panels, render

PART_NAMES = {"spread": "spread", "adverse_selection": "adverse selection", "holding": "holding", "fees": "fees"}
BASELINE_NAMES = {
    "flat": "staying flat",
    "buy_and_hold": "buy and hold",
    "random": "random trades",
    "momentum": "momentum",
    "mean_reversion": "mean reversion",
    "vwap": "VWAP",
}


def backtest_report(metrics: Table, drawn: Table) -> str:
    charts = {
        "equity": _equity(metrics, drawn["curves"]),
        "trades": _trades(drawn["curves"], drawn["fills"]),
        "parts": _parts(metrics),
        "costs": _what_ifs(metrics),
        "sweep": drawn["sweep"] and _heat_map(drawn["sweep"], metrics["sweep"]["chosen"]),
        **(training_charts(drawn["learning"], metrics["training"]) if "learning" in drawn else {}),
    }
    values = {
        "rows": metric_rows(metrics),
        "baselines": {key: BASELINE_NAMES[key] for key in metrics["baselines"]},
        "shown_fills": len(drawn["fills"]["ms"]),
    }
    return render("backtest.html", m=metrics, charts=charts, costs=cost_line(metrics), **values)


def cost_line(metrics: Table) -> str:
    costs = metrics["costs"]
    shares = {kind: costs[f"{kind}_rate"] for kind in ("maker", "taker")}
    rates = {kind: f" {'+' if own > 0 else '-'} {percent(abs(own))}" if own else "" for kind, own in shares.items()}
    fees = ", ".join(f"{kind} fee {costs[f'{kind}_fee']:g}{rate}" for kind, rate in rates.items())
    frictions = f"latency {costs['latency']}, {costs['queue']} queue"
    if metrics["kind"] == "bars":
        frictions = f"spread {costs['spread']} and slippage {costs['slippage']:g} in ticks"
    return f"{frictions}, {fees}, multiplier {costs['multiplier']:g}"


def metric_rows(metrics: Table) -> list[tuple[str, str]]:
    """For the report and the terminal alike."""
    m, interval = metrics, metrics["net_pnl_interval"]
    exits = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in m["forced_exits"].items() if count)
    ratios = f"{number(m['sharpe'])}, {number(m['sortino'])} a sample; the period is too short to annualise"
    if m["sharpe"] is None:
        ratios = "n/a"
    elif m["annualised"]:
        ratios = f"{number(m['annual_sharpe'], 2)}, {number(m['annual_sortino'], 2)} a year"
    return [
        (
            "net P&L",
            money(m["net_pnl"]) + (f" (95%: {money(interval[0])} to {money(interval[1])})" if interval else ""),
        ),
        ("gross P&L, fees paid", f"{money(m['gross_pnl'])}, {money(m['fees'])}"),
        ("Sharpe, Sortino", ratios),
        ("max drawdown", f"{money(m['max_drawdown'])} ({percent(m['max_drawdown_share'])} of peak equity)"),
        ("Calmar", number(m["calmar"], 2) + ("" if m["annualised"] else " (not annualised)")),
        ("5% CVaR", f"{money(m['cvar'])} a sample, over {m['samples']:,} samples"),
        ("round trips", f"{m['round_trips']:,}"),
        ("win rate, profit factor", f"{percent(m['win_rate'])}, {number(m['profit_factor'], 2)}"),
        ("orders", f"{m['orders']:,}, of which {m['rejected']:,} rejected; fill ratio {percent(m['fill_ratio'])}"),
        ("fills", f"{m['fills']:,}"),
        ("volume", f"{m['volume']['maker']:,.10g} as maker, {m['volume']['taker']:,.10g} as taker"),
        ("turnover", money(m["turnover"])),
        ("forced exits", exits or "none"),
        ("final position", f"{m['final_position']:,.10g}"),
    ]


def _over_time() -> go.Figure:
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.72, 0.28], vertical_spacing=0.04)
    return figure.update_layout(height=460).update_xaxes(type="date").update_xaxes(title="UTC", row=2)


def _equity(metrics: Table, curves: Table) -> Markup:
    figure, equity = _over_time(), [metrics["equity"] + profit for profit in curves["profit"]]
    figure.add_scatter(x=curves["ms"], y=equity, mode="lines", line={"color": BLUE, "width": 1.5}, name="equity")
    fall = {"line": {"color": ORANGE, "width": 1}, "fill": "tozeroy", "name": "drawdown", "row": 2, "col": 1}
    figure.add_scatter(x=curves["ms"], y=curves["drawdown"], mode="lines", **fall)
    figure.add_hline(metrics["equity"], line=GUIDE, row=1, col=1).update_layout(showlegend=False)
    figure.update_yaxes(title="equity", tickformat=",.12~g", row=1).update_yaxes(title="drawdown", row=2)
    return chart("equity", figure)


def _trades(curves: Table, fills: Table) -> Markup:
    figure = _over_time()
    figure.add_scatter(x=curves["ms"], y=curves["mid"], mode="lines", line={"color": GREY, "width": 1}, name="price")
    for side, name, colour, symbol in (1, "buys", GREEN, "triangle-up"), (-1, "sells", ORANGE, "triangle-down"):
        own = {key: [v for v, s in zip(fills[key], fills["side"], strict=True) if s == side] for key in ("ms", "price")}
        marker = {"color": colour, "symbol": symbol, "size": 8 if len(fills["ms"]) < 400 else 5}
        figure.add_scatter(x=own["ms"], y=own["price"], mode="markers", marker=marker, name=name)
    line = {"mode": "lines", "line": {"color": BLUE, "width": 0.7, "shape": "hv"}, "showlegend": False}
    for name, fill in ("most_position", None), ("least_position", "tonexty"):
        figure.add_scatter(x=curves["ms"], y=curves[name], fill=fill, name="position", row=2, col=1, **line)
    figure.update_yaxes(title="price", tickformat=",.12~g", row=1).update_yaxes(title="position", row=2)
    return chart("trades", figure)


def _parts(metrics: Table) -> Markup:
    values = [*(metrics["pnl_parts"][name] for name in PART_NAMES), metrics["net_pnl"]]
    colours = {"increasing": GREEN, "decreasing": ORANGE, "totals": BLUE}
    steps = go.Waterfall(
        x=[*PART_NAMES.values(), "net P&L"],
        y=values,
        measure=["relative"] * len(PART_NAMES) + ["total"],
        text=list(map(money, values)),
        textposition="outside",
        cliponaxis=False,
        connector={"line": GUIDE},
        **{name: {"marker": {"color": colour}} for name, colour in colours.items()},
    )
    return chart("parts", go.Figure(steps).update_layout(height=340))


def _what_ifs(metrics: Table) -> Markup:
    fees = metrics["by_fees"]
    series = {"latency": [(row["latency"], row["net_pnl"]) for row in metrics["by_latency"]]}
    if "factor" in fees[0]:
        series["fees, as a multiple of yours"] = [(f"{row['factor']:g}", row["net_pnl"]) for row in fees]
    else:
        series["fee per contract"] = [(f"{row['fee']:g}", row["net_pnl"]) for row in fees]
    series = {title: points for title, points in series.items() if points}
    figure, places = panels(list(series))
    for points, panel in zip(series.values(), places, strict=True):
        labels, nets = zip(*points, strict=True)
        figure.add_bar(x=labels, y=nets, marker_color=[BLUE if net > 0 else ORANGE for net in nets], name="", **panel)
    figure.update_layout(showlegend=False).update_xaxes(type="category").update_yaxes(matches="y")
    return chart("costs", figure.update_yaxes(title="net P&L", col=1))


def _heat_map(drawn: Table, chosen: Table) -> Markup:
    names = list(drawn["axes"])
    labels = [[_label(value) for value in values] for values in drawn["axes"].values()]
    x, y = labels if len(labels) == 2 else (labels[0], ["net P&L"])
    reach = max(abs(net) for row in drawn["net_pnl"] for net in row) or 1
    scale = {"colorscale": [[0, ORANGE], [0.5, "#f5f5f5"], [1, BLUE]], "zmin": -reach, "zmax": reach}
    figure = go.Figure(go.Heatmap(x=x, y=y, z=drawn["net_pnl"], colorbar={"title": "net P&L"}, **scale))
    best = [_label(chosen[name]) for name in names] + y[:1]
    marker = {"symbol": "circle-open", "size": 14, "color": "#000", "line": {"width": 2}}
    figure.add_scatter(x=best[:1], y=best[1:2], mode="markers", marker=marker, name="chosen")
    figure.update_xaxes(title=names[0], type="category").update_yaxes(title="".join(names[1:]), type="category")
    return chart("sweep", figure.update_layout(height=440 if len(labels) == 2 else 240, showlegend=False))


def _label(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
