"""The charts of what a forecast is worth in ticks."""

from collections.abc import Mapping

import plotly.graph_objects as go

from leadline.report.formatting import horizon_label
from leadline.report.page import BLUE, GUIDE, ORANGE, colours, panels
from leadline.runs import schemas


def decile_chart(metrics: schemas.ForecastScores) -> go.Figure | None:
    if not (by_horizon := {key: rows for key, rows in metrics.get("deciles", {}).items() if rows}):
        return None
    figure, cells = panels([horizon_label(key) for key in by_horizon])
    for rows, cell in zip(by_horizon.values(), cells, strict=True):
        common = {"x": list(range(1, len(rows) + 1)), "showlegend": cell is cells[0], **cell}
        figure.add_bar(y=[row["move"] for row in rows], name="no latency", marker_color="#a6cbe3", **common)
        if metrics["kind"] == "book":
            late = [row["move_late"] for row in rows]
            figure.add_bar(y=late, name=f"{metrics['latency']} latency", marker_color=BLUE, **common)
        for sign in 1, -1:
            spreads, line = [sign * row["spread"] for row in rows], {"color": ORANGE, "width": 1.5, "dash": "dash"}
            figure.add_scatter(y=spreads, name="spread", mode="lines", line=line, **common)
            common["showlegend"] = False
    figure.update_xaxes(dtick=1, title={"text": "decile of forecast", "standoff": 4})
    return figure.update_yaxes(title="mean later move, in ticks", col=1)


def decay_chart(by_horizon: Mapping[str, Mapping[str, schemas.Decay]], axis: str) -> go.Figure | None:
    if len(labels := list(next(iter(by_horizon.values()), ()))) < 2:
        return None
    figure, (ic_cell, move_cell) = panels(["rank IC", "the outer deciles' mean move, in ticks"])
    for key, colour in colours(by_horizon).items():
        rows = by_horizon[key].values()
        style = {"x": labels, "name": horizon_label(key), "legendgroup": key, "line": {"color": colour}}
        figure.add_scatter(y=[row["ic"] for row in rows], **style, **ic_cell)
        figure.add_scatter(y=[row["outer_move"] for row in rows], showlegend=False, **style, **move_cell)
    is_dated = axis == "day" and len(labels) > 5
    return figure.add_hline(0, line=GUIDE).update_xaxes(type="date" if is_dated else "category", title=axis)
