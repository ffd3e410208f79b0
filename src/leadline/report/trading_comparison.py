"""The table and the page that set agents and backtests side by side."""

from collections.abc import Mapping

import plotly.graph_objects as go

from leadline.report.backtest import is_agent_run
from leadline.report.formatting import money, money_with_interval, number
from leadline.report.page import GUIDE, colours, render
from leadline.runs.schemas import BacktestCharts, BacktestMetrics, TradingComparison


def _column(metrics: BacktestMetrics) -> dict[str, str]:
    trader, validation_pnl = metrics["strategy"], metrics["sweep"]["net_pnl"] if metrics["sweep"] else None
    if is_agent_run(metrics):
        trader = ", ".join([metrics["training"]["algo"], *metrics["training"]["components"]])
        validation_pnl = metrics["training"]["validation_net_pnl"]
    return {
        "strategy": trader,
        "events": f"{metrics['events']:,} of {metrics['symbol']}",
        "verdict": metrics["verdict"],
        "net P&L": money_with_interval(metrics["net_pnl"], metrics["net_pnl_interval"]),
        "buy and hold": money(metrics["baselines"]["buy_and_hold"]["net_pnl"]),
        "random trades": money(metrics["baselines"]["random"]["net_pnl"]),
        "largest position": f"{metrics['baselines']['random']['size']:,.10g}" if metrics["fills"] else "0",
        "Sharpe per period": number(metrics["sharpe"]),
        "max drawdown": money(metrics["max_drawdown"]),
        "round trips": f"{metrics['round_trips']:,}",
        "net P&L on validation": "n/a" if validation_pnl is None else money(validation_pnl),
    }


def trading_rows(comparison: TradingComparison) -> list[tuple[str, ...]]:
    """Returns a header of the runs' names, and a row for each result."""
    columns = list(map(_column, comparison["runs"].values()))
    return [("", *comparison["runs"]), *((name, *(column[name] for column in columns)) for name in columns[0])]


def caveats(comparison: TradingComparison) -> list[str]:
    said = {
        "Results on synthetic data say nothing about a real market.": any(
            run["synthetic"] for run in comparison["runs"].values()
        ),
        "These runs traded different events, so compare each with its own baselines only.": not comparison["same_data"],
        "These runs paid different costs.": not comparison["same_costs"],
    }
    return [*filter(said.get, said), "Choose by validation: the best of several test results is biased upward."]


def trading_comparison_report(comparison: TradingComparison, charts: Mapping[str, BacktestCharts]) -> str:
    figure = go.Figure().update_xaxes(type="date", title="UTC").update_yaxes(title="net P&L").add_hline(0, line=GUIDE)
    for name, colour in colours(charts).items():
        curves = charts[name]["curves"]
        figure.add_scatter(
            x=curves["ms"], y=curves["profit"], mode="lines", name=name, line_color=colour, showlegend=True
        )
    return render(
        "trading_comparison.html", {"pnl": figure}, rows=trading_rows(comparison), caveats=caveats(comparison)
    )
