"""A forecaster's report, from its `metrics.json` and its telemetry; and the comparison of several forecasters."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from html import escape
from typing import Any, Literal

import numpy as np
import plotly.graph_objects as go

from leadline.report.formatting import duration, horizon_label, ic_cells, number, score_cells
from leadline.report.page import BLUE, BROWN, GREEN, GREY, GUIDE, ORANGE, colours, panels, render
from leadline.report.tables import instrument_scores, score_table
from leadline.report.tick_charts import decay_chart, decile_chart
from leadline.runs import schemas
from leadline.runs.schemas import RoutingMetrics
from leadline.runs.versions import Document

_COLOURS = {"model": BLUE, "logistic": ORANGE, "imbalance": GREY, "lightgbm": BROWN}
_MAX_POINTS, _MAX_FEATURES = 400, 20
_SCORE_COLUMNS = "rank IC", "test AUC", "95% interval", "with latency", "log loss"
COMPARISON_COLUMNS = "horizon", "run", "model", "validation AUC", *_SCORE_COLUMNS, "over logistic", "verdict"
_LOG_AXIS, _AXIS_FROM_ZERO = {"type": "log", "dtick": 1, "exponentformat": "power"}, {"rangemode": "tozero"}
_CONTROLLER_PANELS: dict[str, tuple[str, Mapping[str, object]]] = {  # by gauge: the title and the y axis
    "horizon_loss": ("smoothed loss", {}),
    "loss_weight": ("uncertainty weight", {}),
    "trunk_gain": ("balance gain", {}),
    "jitter": ("jitter", _LOG_AXIS),
    "smoothness": ("smoothness penalty", _LOG_AXIS),
    "damping": ("skip damping", {"range": [0, 1.05]}),
    "activity": ("bucket activity", _AXIS_FROM_ZERO),
    "bucket_size": ("bucket size", _AXIS_FROM_ZERO),
}


def forecast_report(metrics: schemas.ForecastMetrics, telemetry: Sequence[Document]) -> str:
    horizons, charts = list(map(str, metrics["horizons"])), _score_charts(metrics)
    if importance := metrics.get("importance"):
        charts["importance"] = _importance_chart(importance, metrics["extra_features"])
    if training := metrics["training"]:
        routing, taus = metrics["routing"], metrics["time_constants"]
        charts["learning"] = _loss_chart(telemetry, training["best_update"], routing)
        if training["controllers"]:
            charts["controllers"] = _controller_chart([row for row in telemetry if row["step"]], horizons, routing)
        charts["taus"] = _time_constant_chart(taus, routing) if taus else None
        charts["gate"] = _gate_chart(metrics["gate"]) if metrics["gate"] and not importance else None
    return _render("forecast.html", charts, metrics, instruments=instrument_scores(metrics.get("instruments", {})))


def scores_report(metrics: schemas.ForecastScores) -> str:
    return _render("scores.html", _score_charts(metrics), metrics)


def _render(
    template: str, charts: Mapping[str, go.Figure | None], metrics: schemas.ForecastScores, **more: object
) -> str:
    predictors, keys = {"model": metrics, **metrics["baselines"]}, list(map(str, metrics["horizons"]))
    return render(template, charts, m=metrics, predictors=predictors, keys=keys, scores=score_table(metrics), **more)


def _score_charts(metrics: schemas.ForecastScores) -> dict[str, go.Figure | None]:
    predictors, horizons = {"model": metrics, **metrics["baselines"]}, list(map(str, metrics["horizons"]))
    by_horizon = partial(_score_chart, predictors, _COLOURS, horizons, metrics["median_seconds"])
    return {
        "ic": by_horizon("ic") if "ic" in metrics else None,
        "deciles": decile_chart(metrics),
        "by_latency": decay_chart(metrics.get("by_latency", {}), "latency"),
        "by_day": decay_chart(metrics.get("by_day", {}), "day"),
        "auc": by_horizon("auc"),
        "days": _auc_by_day_chart(predictors, horizons),
        "calibration": _calibration_chart(predictors, horizons) if any(metrics["calibration"].values()) else None,
    }


def _score_chart(
    predictors: Mapping[str, Mapping[str, Any]],
    palette: Mapping[str, str],
    horizons: list[str],
    median_seconds: Mapping[str, float | None],
    score: Literal["ic", "auc"],
) -> go.Figure:
    """Draws each predictor's score by horizon, with its interval."""
    figure = go.Figure()
    spacing = min(0.12, 0.7 / len(predictors))
    for rank, (name, scores) in enumerate(predictors.items()):
        points = [(scores.get(score, {}).get(key), scores.get(f"{score}_interval", {}).get(key)) for key in horizons]
        below, above = (
            [abs(bounds[end] - value) if bounds and value is not None else None for value, bounds in points]
            for end in (0, 1)
        )
        figure.add_scatter(
            x=[index + spacing * (rank - (len(predictors) - 1) / 2) for index in range(len(horizons))],
            y=[value for value, _ in points],
            error_y={"arrayminus": below, "array": above, "thickness": 1.5},
            name=name,
            mode="markers",
            marker={"color": palette[name], "size": 10},
            hovertemplate="%{y:.3f}",
        )
    figure.add_hline(
        0.5 if score == "auc" else 0, line=GUIDE, annotation_text="chance", annotation_position="bottom left"
    )
    durations = {key: duration(seconds) for key, seconds in median_seconds.items() if key.isdecimal()}
    labels = [f"{horizon_label(key)}<br>{durations.get(key, '')}" for key in horizons]
    figure.update_xaxes(tickvals=list(range(len(labels))), ticktext=labels, range=[-0.5, len(labels) - 0.5])
    return figure.update_xaxes(showgrid=False, zeroline=False).update_yaxes(
        title="AUC" if score == "auc" else "rank IC"
    )


def _series_options(name: str, rank: int, colour: str, cell: Mapping[str, int]) -> dict[str, object]:
    """Returns the trace options for one panel's line of a series that every panel draws, with one legend entry."""
    legend = {"legendgroup": name, "legendrank": rank, "showlegend": cell["row"] == cell["col"] == 1}
    return {"name": name, "line": {"color": colour, "width": 1.5}, **legend, **cell}


def _calibration_chart(predictors: Mapping[str, schemas.ModelScores], horizons: list[str]) -> go.Figure:
    figure, cells = panels([horizon_label(key) for key in horizons])
    for key, cell in zip(horizons, cells, strict=True):
        figure.add_scatter(x=[0, 1], y=[0, 1], mode="lines", line=GUIDE, showlegend=False, hoverinfo="skip", **cell)
        for rank, (name, scores) in reversed(list(enumerate(predictors.items()))):  # the model on top
            bins = scores["calibration"][key]
            x, y = [row["forecast"] for row in bins], [row["observed"] for row in bins]
            figure.add_scatter(x=x, y=y, mode="lines+markers", **_series_options(name, rank, _COLOURS[name], cell))
    all_bins = [row for scores in predictors.values() for bins in scores["calibration"].values() for row in bins]
    radius = max((abs(p - 0.5) for row in all_bins for p in (row["forecast"], row["observed"])), default=0.5) + 0.02
    limits = [0.5 - radius, 0.5 + radius]
    figure.update_xaxes(range=limits, title={"text": "forecast", "standoff": 4}).update_yaxes(range=limits)
    return figure.update_yaxes(title="share that rose", col=1)


def _auc_by_day_chart(predictors: Mapping[str, schemas.ModelScores], horizons: list[str]) -> go.Figure | None:
    days = list(predictors["model"]["auc_by_day"][horizons[0]])
    if len(days) < 2:
        return None
    figure, cells = panels([horizon_label(key) for key in horizons])
    mode = "lines+markers" if len(days) < 40 else "lines"
    for key, cell in zip(horizons, cells, strict=True):
        for rank, (name, scores) in reversed(list(enumerate(predictors.items()))):
            aucs = list(scores["auc_by_day"][key].values())
            figure.add_scatter(x=days, y=aucs, mode=mode, **_series_options(name, rank, _COLOURS[name], cell))
        figure.add_hline(0.5, line=GUIDE, **cell)
    figure.update_xaxes(type="category" if len(days) <= 5 else "date").update_yaxes(matches="y")
    return figure.update_yaxes(title="AUC", col=1)


def _loss_chart(telemetry: Sequence[Document], best_update: int, routing: RoutingMetrics | None) -> go.Figure:
    """Draws the losses at each validation. The training loss is the mean since the previous one."""
    validations, losses = [], []
    for row in telemetry:
        if row["step"]:
            losses.append(row["train_loss"])
        if "validation_loss" in row:
            validations.append({**row, "train_loss": np.mean(losses) if losses else None})
            losses = []
    figure = go.Figure()
    for column, name, colour in (
        ("train_loss", "training", GREEN),
        ("validation_loss", "validation", BLUE),
        ("logistic_validation_loss", "logistic baseline, validation", ORANGE),
    ):
        x, y = [row["step"] for row in validations], [row[column] for row in validations]
        figure.add_scatter(x=x, y=y, name=name, mode="lines+markers", line={"color": colour}, marker={"size": 4})
    figure.add_vline(best_update, line=GUIDE, annotation_text="kept", annotation_position="top left")
    if routing and routing["update"]:
        figure.add_vline(routing["update"], line=GUIDE, annotation_text="routed", annotation_position="bottom left")
    return figure.update_xaxes(title="update").update_yaxes(title="log loss")


def _controller_chart(telemetry: Sequence[Document], horizons: list[str], routing: RoutingMetrics | None) -> go.Figure:
    gauges = [gauge for gauge in _CONTROLLER_PANELS if gauge in telemetry[0]]
    sampled = telemetry[:: len(telemetry) // _MAX_POINTS + 1]
    figure, cells = panels([_CONTROLLER_PANELS[gauge][0] for gauge in gauges])
    for gauge, cell in zip(gauges, cells, strict=True):
        rows = [row for row in sampled if any(row[gauge])]  # a gauge is zero until it is first observed
        for rank, (key, colour) in enumerate(colours(horizons).items()):
            x, y = [row["step"] for row in rows], [row[gauge][rank] for row in rows]
            figure.add_scatter(x=x, y=y, mode="lines", **_series_options(horizon_label(key), rank, colour, cell))
        figure.update_yaxes(**_CONTROLLER_PANELS[gauge][1], **cell)
    if routing and routing["update"]:
        figure.add_vline(routing["update"], line=GUIDE)
    return figure.update_xaxes(title={"text": "update", "standoff": 4}, range=[0, telemetry[-1]["step"]])


def _time_constant_chart(taus: Sequence[float], routing: RoutingMetrics | None) -> go.Figure:
    figure, start = go.Figure(), 0
    for key, colour in colours(routing["buckets"] if routing else ["all"]).items():
        y = sorted([taus[channel] for channel in routing["buckets"][key]["channels"]] if routing else taus)
        x = list(range(start, start + len(y)))
        figure.add_scatter(x=x, y=y, mode="markers", marker={"color": colour}, name=horizon_label(key))
        if routing:
            low, high = routing["buckets"][key]["tau_bounds"]
            band = {"x0": start - 0.5, "x1": start + len(y) - 0.5, "y0": low, "y1": high}
            figure.add_shape(type="rect", fillcolor=colour, opacity=0.12, line_width=0, **band)
        start += len(y)
    figure.update_yaxes(type="log", dtick=1, title="time constant, in events")
    return figure.update_xaxes(title="channel, in order", zeroline=False)


def _importance_chart(shares: Mapping[str, float], own: Sequence[str]) -> go.Figure:
    names = list(
        dict.fromkeys([*list(shares)[:_MAX_FEATURES], *[name for name in shares if name in own][:_MAX_FEATURES]])
    )[::-1]
    figure = go.Figure().add_bar(
        x=[shares[name] for name in names],
        y=list(map(escape, names)),
        orientation="h",
        marker_color=[GREEN if name in own else BLUE for name in names],
        hovertemplate="%{y}: %{x:.1%}<extra></extra>",
    )
    figure.update_xaxes(title="share", tickformat=".0%").update_yaxes(dtick=1, type="category")
    return figure.update_layout(height=100 + 18 * len(names))


def _gate_chart(weights: Mapping[str, float]) -> go.Figure:
    names = sorted(weights, key=weights.__getitem__)
    excess = [weights[name] - 1 for name in names]  # over a uniform share
    colour = [BLUE if value > 0 else GREY for value in excess]
    hover = "%{y}: %{x:.2f}<extra></extra>"
    figure = go.Figure().add_bar(x=excess, y=names, base=1, orientation="h", marker_color=colour, hovertemplate=hover)
    figure.update_xaxes(title="mean weight").update_yaxes(dtick=1)
    return figure.update_layout(height=100 + 18 * len(names))


def comparison_rows(comparison: schemas.RunComparison) -> Iterator[tuple[str, ...]]:
    """Yields the runs for each horizon, in their order. Baselines follow once, or after each run if the data differ."""
    for key in comparison["horizons"]:
        runs = {name: run for name, run in comparison["runs"].items() if key in run["auc"]}
        for index, (name, run) in enumerate(runs.items()):
            verdict: str = run["result"][key]
            if verdict == "better" and run["result_late"][key] != "better":
                verdict += ", but not with latency"
            if key in run["degraded"]:
                verdict += " (degraded)"
            if run["leaks"]:
                verdict += " (a likely leak)"
            validation = run["validation"]
            validation_auc = number(validation["auc"][key]) + " (seen)" * validation["seen"] if validation else ""
            gain = "n/a" if run["auc_gain"][key] is None else f"{run['auc_gain'][key]:+.3f}"
            yield (
                "" if index else key,
                name,
                run["model"],
                validation_auc,
                ic_cells(run, key)[0],
                *score_cells(run, key),
                gain,
                verdict,
            )
            if index == len(runs) - 1 or not comparison["same_data"] or not _share_baselines(runs):
                for baseline, scores in run["baselines"].items():
                    validated = validation["baselines"].get(baseline) if validation else None
                    validation_auc = number(validated["auc"][key]) if validated else ""
                    yield (
                        "",
                        "(baseline)",
                        baseline,
                        validation_auc,
                        ic_cells(scores, key)[0],
                        *score_cells(scores, key),
                        "",
                        "",
                    )


def _share_baselines(runs: Mapping[str, schemas.ComparedRun]) -> bool:
    """Baselines see a run's extra features too, so they may differ on the same events."""
    aucs = [run["baselines"]["logistic"]["auc"] for run in runs.values()]
    return all(number(auc[key]) == number(aucs[0][key]) for auc in aucs for key in auc.keys() & aucs[0].keys())


def comparison_report(comparison: schemas.RunComparison) -> str:
    runs = comparison["runs"]
    first = next(iter(runs.values()))
    palette = colours(runs) | {"logistic baseline": ORANGE, "imbalance baseline": GREY, "lightgbm baseline": BROWN}
    baselines = {
        f"{name} baseline": scores
        for name, scores in first["baselines"].items()
        if comparison["same_data"] and _share_baselines(runs)
    }
    seconds = first["median_seconds"] if comparison["same_data"] else {}
    auc = _score_chart({**runs, **baselines}, palette, comparison["horizons"], seconds, "auc")
    charts = {"auc": auc, "losses": _validation_loss_chart(runs, palette)}
    return render("comparison.html", charts, c=comparison, columns=COMPARISON_COLUMNS, rows=comparison_rows(comparison))


def _validation_loss_chart(runs: Mapping[str, schemas.ComparedRun], palette: Mapping[str, str]) -> go.Figure | None:
    figure = go.Figure()
    for name, run in runs.items():
        if run["validation_losses"]:
            x, y = zip(*run["validation_losses"], strict=True)
            line = {"color": palette[name]}
            figure.add_scatter(x=x, y=y, name=name, mode="lines+markers", line=line, marker={"size": 4})
    figure.add_hline(0, line=GUIDE).update_layout(showlegend=True)
    figure.update_xaxes(title="update").update_yaxes(title="log loss over logistic")
    return figure if figure.data else None
