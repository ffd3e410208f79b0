"""Runs side by side: the rows of the table, and the page."""

from collections.abc import Iterator

import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.auc import auc_chart
from leadline.report.numbers import interval, number
from leadline.report.page import GREY, GUIDE, ORANGE, Table, chart, colours, render

COLUMNS = (
    "horizon",
    "run",
    "model",
    "validation AUC",
    "test AUC",
    "95% interval",
    "late",
    "log loss",
    "over logistic",
    "verdict",
)


def comparison_rows(comparison: Table) -> Iterator[tuple[str, ...]]:
    """For each horizon, the runs in the order given. Baselines follow once, or after each run if they differ."""
    for key in comparison["horizons"]:
        runs, label = {name: run for name, run in comparison["runs"].items() if key in run["auc"]}, key
        for place, (name, run) in enumerate(runs.items(), 1):
            lost = run["result"][key] == "better" != run["result_late"][key]
            result = run["result"][key] + ", but not when late" * lost + " (degraded)" * (key in run["degraded"])
            validated = number(run["validation"]["auc"][key]) + " (seen)" * run["validation"]["seen"]
            gain = "n/a" if run["auc_gain"][key] is None else f"{run['auc_gain'][key]:+.3f}"
            yield label, name, run["model"], validated, *_scores(run, key), gain, result
            label = ""
            for baseline, scores in (
                run["baselines"].items() if place == len(runs) or not comparison["same_data"] else ()
            ):
                checked = run["validation"]["baselines"].get(baseline)
                yield (
                    "",
                    "(baseline)",
                    baseline,
                    number(checked["auc"][key]) if checked else "",
                    *_scores(scores, key),
                    "",
                    "",
                )


def _scores(scores: Table, key: str) -> tuple[str, ...]:
    auc, bounds, late, loss = (scores[name][key] for name in ("auc", "auc_interval", "auc_late", "log_loss"))
    return number(auc), interval(bounds), number(late), number(loss)


def comparison_report(comparison: Table) -> str:
    runs = comparison["runs"]
    first, own = next(iter(runs.values())), colours(runs)
    baselines = {f"{name} baseline": scores for name, scores in first["baselines"].items() if comparison["same_data"]}
    own |= {"logistic baseline": ORANGE, "imbalance baseline": GREY}
    seconds = first["median_seconds"] if comparison["same_data"] else {}
    charts = {"auc": auc_chart(runs | baselines, own, comparison["horizons"], seconds), "losses": _losses(runs, own)}
    return render("comparison.html", c=comparison, columns=COLUMNS, rows=comparison_rows(comparison), charts=charts)


def _losses(runs: Table, own: Table) -> Markup | None:
    figure = go.Figure()
    for name, run in runs.items():
        if run["validation_losses"]:
            x, y = zip(*run["validation_losses"], strict=True)
            figure.add_scatter(x=x, y=y, name=name, mode="lines+markers", line={"color": own[name]}, marker={"size": 4})
    figure.add_hline(0, line=GUIDE).update_layout(showlegend=True)
    figure.update_xaxes(title="update").update_yaxes(title="log loss over logistic")
    return chart("losses", figure) if figure.data else None
