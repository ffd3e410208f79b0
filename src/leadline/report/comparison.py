"""Forecasters side by side: the table that `leadline compare` prints, and its page."""

from collections.abc import Iterator, Mapping

import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.forecast import auc_chart
from leadline.report.formatting import interval, number
from leadline.report.page import GREY, GUIDE, ORANGE, chart, colours, render
from leadline.runs.metrics import ComparedRun, HeadlineScores, RunComparison

_SCORE_COLUMNS = "test AUC", "95% interval", "late", "log loss"
COLUMNS = "horizon", "run", "model", "validation AUC", *_SCORE_COLUMNS, "over logistic", "verdict"


def comparison_rows(comparison: RunComparison) -> Iterator[tuple[str, ...]]:
    """Yields the runs for each horizon, in their order. Baselines follow once, or after each run if the data differ."""
    for key in comparison["horizons"]:
        runs = {name: run for name, run in comparison["runs"].items() if key in run["auc"]}
        for index, (name, run) in enumerate(runs.items()):
            verdict: str = run["result"][key]
            if verdict == "better" and run["result_late"][key] != "better":
                verdict += ", but not when late"
            if key in run["degraded"]:
                verdict += " (degraded)"
            validation = run["validation"]
            validation_auc = number(validation["auc"][key]) + (" (seen)" if validation["seen"] else "")
            gain = "n/a" if run["auc_gain"][key] is None else f"{run['auc_gain'][key]:+.3f}"
            yield "" if index else key, name, run["model"], validation_auc, *_score_cells(run, key), gain, verdict
            if index == len(runs) - 1 or not comparison["same_data"]:
                for baseline, scores in run["baselines"].items():
                    validated = validation["baselines"].get(baseline)
                    validation_auc = number(validated["auc"][key]) if validated else ""
                    yield "", "(baseline)", baseline, validation_auc, *_score_cells(scores, key), "", ""


def _score_cells(scores: HeadlineScores, key: str) -> tuple[str, ...]:
    auc = number(scores["auc"][key]), interval(scores["auc_interval"][key])
    return *auc, number(scores["auc_late"][key]), number(scores["log_loss"][key])


def comparison_report(comparison: RunComparison) -> str:
    runs = comparison["runs"]
    first = next(iter(runs.values()))
    palette = colours(runs) | {"logistic baseline": ORANGE, "imbalance baseline": GREY}
    baselines = {f"{name} baseline": scores for name, scores in first["baselines"].items() if comparison["same_data"]}
    seconds = first["median_seconds"] if comparison["same_data"] else {}
    auc = auc_chart({**runs, **baselines}, palette, comparison["horizons"], seconds)
    charts = {"auc": auc, "losses": _loss_chart(runs, palette)}
    return render("comparison.html", c=comparison, columns=COLUMNS, rows=comparison_rows(comparison), charts=charts)


def _loss_chart(runs: Mapping[str, ComparedRun], palette: Mapping[str, str]) -> Markup | None:
    figure = go.Figure()
    for name, run in runs.items():
        if run["validation_losses"]:
            x, y = zip(*run["validation_losses"], strict=True)
            line = {"color": palette[name]}
            figure.add_scatter(x=x, y=y, name=name, mode="lines+markers", line=line, marker={"size": 4})
    figure.add_hline(0, line=GUIDE).update_layout(showlegend=True)
    figure.update_xaxes(title="update").update_yaxes(title="log loss over logistic")
    return chart("losses", figure) if figure.data else None
