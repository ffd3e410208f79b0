"""A forecaster's report, from its `metrics.json` and `signals.jsonl`."""

from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup
from plotly.subplots import make_subplots

from leadline.report.numbers import duration
from leadline.report.page import BLUE, GREEN, GREY, ORANGE, chart, render

Table = Mapping[str, Any]

_COLOURS = {"model": BLUE, "logistic": ORANGE, "imbalance": GREY}
_GUIDE = {"color": GREY, "width": 1, "dash": "dot"}
_PANELS_A_ROW = 3


def forecast_report(metrics: Table, signals: Sequence[Table]) -> str:
    predictors = {"model": metrics, **metrics["baselines"]}
    keys = [str(horizon) for horizon in metrics["horizons"]]
    charts = {
        "auc": _auc(predictors, keys, metrics["median_seconds"]),
        "calibration": _calibration(predictors, keys),
        "learning": _learning(signals, metrics["training"]["best_update"]),
        "gate": _gate(metrics["gate"]),
    }
    return render("forecast.html", m=metrics, predictors=predictors, keys=keys, charts=charts)


def _named(horizon: str) -> str:
    return f"{horizon} events" if horizon.isdecimal() else horizon


def _auc(predictors: Mapping[str, Table], keys: list[str], seconds: Table) -> Markup:
    figure = go.Figure()
    for place, (name, scores) in enumerate(predictors.items()):
        values, bounds = [scores["auc"][key] for key in keys], [scores["auc_interval"][key] for key in keys]
        reach = [
            [abs(ends[end] - y) if ends else None for y, ends in zip(values, bounds, strict=True)] for end in (0, 1)
        ]
        figure.add_scatter(
            x=[index + 0.12 * (place - 1) for index in range(len(keys))],
            y=values,
            error_y={"arrayminus": reach[0], "array": reach[1], "thickness": 1.5},
            name=name,
            mode="markers",
            marker={"color": _COLOURS[name], "size": 10},
            hovertemplate="%{y:.3f}",
        )
    figure.add_hline(0.5, line=_GUIDE, annotation_text="chance", annotation_position="bottom left")
    ticks = [f"{_named(key)}<br>{duration(seconds[key]) if key.isdecimal() else ''}" for key in keys]
    figure.update_xaxes(
        tickvals=list(range(len(keys))), ticktext=ticks, range=[-0.5, len(keys) - 0.5], showgrid=False, zeroline=False
    )
    return chart("auc", figure.update_yaxes(title="AUC"))


def _calibration(predictors: Mapping[str, Table], keys: list[str]) -> Markup:
    columns, rows = min(len(keys), _PANELS_A_ROW), -(-len(keys) // _PANELS_A_ROW)
    figure = make_subplots(rows, columns, subplot_titles=[_named(key) for key in keys], vertical_spacing=0.32 / rows)
    for index, key in enumerate(keys):
        panel = {"row": index // columns + 1, "col": index % columns + 1}
        figure.add_scatter(x=[0, 1], y=[0, 1], mode="lines", line=_GUIDE, showlegend=False, hoverinfo="skip", **panel)
        for rank, (name, scores) in reversed(list(enumerate(predictors.items()))):  # the model on top
            bins = scores["calibration"][key]
            figure.add_scatter(
                x=[row["forecast"] for row in bins],
                y=[row["observed"] for row in bins],
                name=name,
                legendgroup=name,
                legendrank=rank,
                showlegend=index == 0,
                mode="lines+markers",
                line={"color": _COLOURS[name], "width": 1.5},
                **panel,
            )
    every_bin = [row for scores in predictors.values() for bins in scores["calibration"].values() for row in bins]
    reach = max((abs(row[axis] - 0.5) for row in every_bin for axis in ("forecast", "observed")), default=0.5) + 0.02
    shown = [0.5 - reach, 0.5 + reach]
    figure.update_xaxes(range=shown, title={"text": "forecast", "standoff": 4}).update_yaxes(range=shown)
    figure.update_yaxes(title="share that rose", col=1).update_annotations(font_size=13)
    return chart("calibration", figure, 40 + 300 * rows)


def _learning(signals: Sequence[Table], best_update: int) -> Markup:
    figure = go.Figure()
    curves = {
        "train_loss": ("training", GREEN),
        "validation_loss": ("validation", BLUE),
        "logistic_validation_loss": ("logistic baseline, validation", ORANGE),
    }
    for column, (name, colour) in curves.items():
        x, y = ([row[key] for row in signals] for key in ("step", column))
        figure.add_scatter(x=x, y=y, name=name, mode="lines+markers", line={"color": colour}, marker={"size": 4})
    figure.add_vline(best_update, line=_GUIDE, annotation_text="kept", annotation_position="top left")
    return chart("learning", figure.update_xaxes(title="update").update_yaxes(title="log loss"))


def _gate(weights: Mapping[str, float]) -> Markup:
    names = sorted(weights, key=weights.__getitem__)
    figure = go.Figure()
    figure.add_bar(
        y=names,
        x=[weights[name] - 1 for name in names],
        base=1,
        orientation="h",
        marker_color=[BLUE if weights[name] > 1 else GREY for name in names],
        hovertemplate="%{y}: %{x:.2f}<extra></extra>",
    )
    return chart("gate", figure.update_xaxes(title="mean weight").update_yaxes(dtick=1), 100 + 18 * len(names))
