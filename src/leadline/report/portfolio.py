"""The report of a backtest or a validation on several instruments: the portfolio, and then each part."""

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from leadline.report.formatting import money, number
from leadline.report.page import GUIDE, colours, render
from leadline.report.sweep import chosen_line
from leadline.runs.schemas import BacktestMetrics, ValidationMetrics

Rows = Sequence[tuple[str, str]]


def instrument_table(metrics: BacktestMetrics | ValidationMetrics) -> list[list[str]]:
    """Returns a header row, and then a row for each instrument."""
    rows = []
    parts: Mapping[str, Any] = metrics["instruments"] or {}
    for symbol, part in parts.items():
        row = {"symbol": symbol, "net P&L": money(part["net_pnl"]), "max drawdown": money(part["max_drawdown"])}
        row |= {"Sharpe per period": number(part["sharpe"]), "trips": f"{part['round_trips']:,.0f}"}
        row |= {
            name.replace("_", " "): money(part["baselines"][name]["net_pnl"]) for name in ("buy_and_hold", "random")
        }
        row["verdict"] = part["verdict"]
        if sweep := part.get("sweep"):
            row["chosen"] = chosen_line(sweep)
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def portfolio_report(
    metrics: BacktestMetrics | ValidationMetrics,
    rows: Rows,
    part_rows: Mapping[str, Rows],
    total: tuple[Sequence[float], Sequence[float]],
    lines: Mapping[str, Mapping[str, list[float]]],
    charts: Mapping[str, go.Figure],
) -> str:
    """`total` is the portfolio's P&L over time, and `lines` each part's."""
    figure = go.Figure()
    for symbol, colour in colours(lines).items():
        line = {"color": colour, "width": 1, "shape": "hv"}
        figure.add_scatter(x=lines[symbol]["ms"], y=lines[symbol]["profit"], mode="lines", line=line, name=symbol)
    figure.add_scatter(
        x=total[0], y=total[1], mode="lines", line={"color": "#000", "width": 2, "shape": "hv"}, name="portfolio"
    )
    figure.add_hline(0, line=GUIDE).update_xaxes(type="date", title="UTC").update_yaxes(title="net P&L")
    values = {"rows": rows, "part_rows": part_rows, "table": instrument_table(metrics)}
    return render("portfolio.html", {"equity": figure.update_layout(height=440), **charts}, m=metrics, **values)
