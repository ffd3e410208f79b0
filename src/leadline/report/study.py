"""A study's report, from its `metrics.json`."""

from collections.abc import Mapping
from itertools import accumulate

import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.formatting import money, number, timestamp
from leadline.report.page import BLUE, GREEN, GREY, GUIDE, chart, render
from leadline.report.validation import fold_chart
from leadline.runs.metrics import StudyMetrics

_MAX_FAILURES_SHOWN = 20


def study_report(metrics: StudyMetrics) -> str:
    charts = {
        "history": _history_chart(metrics),
        "importance": metrics["importance"] and _importance_chart(metrics["importance"]),
        "folds": fold_chart(metrics["folds"], metrics["final_test"]),
    }
    failures = [trial for trial in metrics["history"] if trial["failure"]][:_MAX_FAILURES_SHOWN]
    tables = {"rows": study_rows(metrics), "settings": settings_table(metrics), "failures": failures}
    return render("study.html", m=metrics, charts=charts, **tables)


def study_rows(m: StudyMetrics) -> list[tuple[str, str]]:
    """Returns the labelled results that both the report and the terminal show."""
    best, test = m["best"], m["final_test"]
    counts = f"{m['complete']:,} complete, {m['pruned']:,} pruned, {m['failed']:,} failed"
    rows = [
        ("trials", f"{counts}; sampler {m['sampler']}"),
        ("best", f"trial {best['trial']}, with a net P&L of {money(best['net_pnl'])} from {best['fills']:,.0f} fills"),
    ]
    if m["objective"] == "sharpe":
        expected_max = m["luckiest_t_statistic"]
        rows.append(("with no edge", f"the best of {m['trials']:,} would have a t-statistic of {expected_max:.2f}"))
    rows.append(("probability of overfitting", number(m["overfitting"], 2)))
    rows.append(("held out", f"{test['events']:,} events, {timestamp(test['start'])} to {timestamp(test['end'])} UTC"))
    return rows


def settings_table(metrics: StudyMetrics) -> list[list[str]]:
    """Returns a header row, and then the searched settings from the most important down."""
    importance = metrics["importance"] or {}
    rows = [["setting", "best", "start", "searched", "importance"]]
    for name in sorted(metrics["space"], key=lambda name: -importance.get(name, 0)):
        domain = metrics["space"][name]
        if isinstance(domain, list):
            searched = ", ".join(map(_setting_text, domain))
        else:
            searched = f"{domain['low']:g} to {domain['high']:g}" + (" (log)" if domain["log"] else "")
        values = (_setting_text(trial["settings"][name]) for trial in (metrics["best"], metrics["history"][0]))
        rows.append([name, *values, searched, number(importance.get(name), 2)])
    return rows


def _setting_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _history_chart(metrics: StudyMetrics) -> Markup:
    figure = go.Figure()
    for state, colour, symbol in ("pruned", GREY, "circle-open"), ("complete", BLUE, "circle"):
        rows = [row for row in metrics["history"] if row["state"] == state]
        x, y = [row["trial"] for row in rows], [row["value"] for row in rows]
        figure.add_scatter(x=x, y=y, mode="markers", marker={"color": colour, "symbol": symbol, "size": 8}, name=state)
    best = list(accumulate((value for value in y if value is not None), max))  # of the complete trials
    figure.add_scatter(x=x, y=best, mode="lines", line={"color": GREEN, "shape": "hv"}, name="best so far")
    if metrics["objective"] == "sharpe":
        ends, level = [0, metrics["trials"] - 1], metrics["luckiest_t_statistic"]
        figure.add_scatter(x=ends, y=[level, level], mode="lines", line=GUIDE, name="expected maximum with no edge")
    return chart("history", figure.update_xaxes(title="trial").update_yaxes(title=metrics["objective_name"]))


def _importance_chart(shares: Mapping[str, float]) -> Markup:
    figure = go.Figure(go.Bar(x=list(shares.values()), y=list(shares), orientation="h", marker_color=BLUE))
    figure.update_yaxes(autorange="reversed").update_xaxes(title="share")
    return chart("importance", figure.update_layout(height=130 + 24 * len(shares)))
