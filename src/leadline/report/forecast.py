"""A forecaster's report, from its `metrics.json` and `signals.jsonl`."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup

from leadline.report.auc import auc_chart
from leadline.report.numbers import named
from leadline.report.page import BLUE, GREY, GUIDE, ORANGE, Table, chart, legend, panels, render
from leadline.report.training import training_charts

_COLOURS = {"model": BLUE, "logistic": ORANGE, "imbalance": GREY}


def forecast_report(metrics: Table, signals: Sequence[Table]) -> str:
    predictors = {"model": metrics, **metrics["baselines"]}
    keys = [str(horizon) for horizon in metrics["horizons"]]
    charts = {
        "auc": auc_chart(predictors, _COLOURS, keys, metrics["median_seconds"]),
        "days": _by_day(predictors, keys),
        "calibration": _calibration(predictors, keys),
        **(training_charts(metrics, signals, keys) if metrics["training"] else {}),
    }
    return render("forecast.html", m=metrics, predictors=predictors, keys=keys, charts=charts)


def _calibration(predictors: Mapping[str, Table], keys: list[str]) -> Markup:
    figure, places = panels([named(key) for key in keys])
    for index, (key, panel) in enumerate(zip(keys, places, strict=True)):
        figure.add_scatter(x=[0, 1], y=[0, 1], mode="lines", line=GUIDE, showlegend=False, hoverinfo="skip", **panel)
        for rank, (name, scores) in reversed(list(enumerate(predictors.items()))):  # the model on top
            bins = scores["calibration"][key]
            figure.add_scatter(
                x=[row["forecast"] for row in bins],
                y=[row["observed"] for row in bins],
                mode="lines+markers",
                line={"color": _COLOURS[name], "width": 1.5},
                **legend(name, rank, shown=index == 0),
                **panel,
            )
    every_bin = [row for scores in predictors.values() for bins in scores["calibration"].values() for row in bins]
    reach = max((abs(row[axis] - 0.5) for row in every_bin for axis in ("forecast", "observed")), default=0.5) + 0.02
    shown = [0.5 - reach, 0.5 + reach]
    figure.update_xaxes(range=shown, title={"text": "forecast", "standoff": 4}).update_yaxes(range=shown)
    return chart("calibration", figure.update_yaxes(title="share that rose", col=1))


def _by_day(predictors: Mapping[str, Table], keys: list[str]) -> Markup | None:
    days = list(predictors["model"]["auc_by_day"][keys[0]])
    if not days:
        return None
    figure, places = panels([named(key) for key in keys])
    for index, (key, panel) in enumerate(zip(keys, places, strict=True)):
        for rank, (name, scores) in reversed(list(enumerate(predictors.items()))):
            figure.add_scatter(
                x=days,
                y=list(scores["auc_by_day"][key].values()),
                mode="lines+markers" if len(days) < 40 else "lines",
                line={"color": _COLOURS[name], "width": 1.5},
                **legend(name, rank, shown=index == 0),
                **panel,
            )
        figure.add_hline(0.5, line=GUIDE, **panel)
    figure.update_xaxes(type="category" if len(days) <= 5 else "date").update_yaxes(matches="y")
    return chart("days", figure.update_yaxes(title="AUC", col=1))
