"""How a sweep is shown, in a backtest and in a validation: its rule, its choice and its surface."""

import plotly.graph_objects as go

from leadline.report.page import BLUE, ORANGE
from leadline.runs.schemas import HeatMap, SweepSummary

_OBJECTIVES = {"sharpe": "Sharpe ratio", "net_pnl": "net P&L", "calmar": "net P&L over drawdown"}


def sweep_rule(sweep: SweepSummary) -> str:
    least = sweep.get("min_round_trips")
    return _objective(sweep) + (
        f", among the {sweep['eligible']:,} with {least:,} or more round trips" if least else ""
    )


def chosen_line(sweep: SweepSummary) -> str:
    return ", ".join(f"{name.removeprefix('strategy.')} = {_label(value)}" for name, value in sweep["chosen"].items())


def sweep_chart(grid: HeatMap, sweep: SweepSummary) -> go.Figure:
    """A setting with too few round trips is left blank."""
    names, title, scores = list(grid["axes"]), _objective(sweep), grid.get("score") or grid["net_pnl"]
    labels = [[_label(value) for value in values] for values in grid["axes"].values()]
    x, y = labels if len(labels) == 2 else (labels[0], [title])
    limit = max(abs(score or 0) for row in scores for score in row) or 1
    scale = {"colorscale": [[0, ORANGE], [0.5, "#f5f5f5"], [1, BLUE]], "zmin": -limit, "zmax": limit}
    hover = {
        "customdata": grid["net_pnl"],
        "hovertemplate": "%{x}, %{y}: %{z:.4g}, net P&L %{customdata}<extra></extra>",
    }
    figure = go.Figure(go.Heatmap(x=x, y=y, z=scores, colorbar={"title": title}, **scale, **hover))
    best = [_label(sweep["chosen"][name]) for name in names] + y[:1]
    marker = {"symbol": "circle-open", "size": 14, "color": "#000", "line": {"width": 2}}
    figure.add_scatter(x=best[:1], y=best[1:2], mode="markers", marker=marker, name="chosen")
    figure.update_xaxes(title=names[0], type="category", showgrid=False)
    figure.update_yaxes(title="".join(names[1:]), type="category", showgrid=False)
    return figure.update_layout(height=440 if len(labels) == 2 else 240, showlegend=False)


def _objective(sweep: SweepSummary) -> str:
    return _OBJECTIVES[sweep.get("objective", "net_pnl")]


def _label(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
