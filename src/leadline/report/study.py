"""A study's report, from its `metrics.json`."""

from itertools import accumulate

import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.numbers import moment, money, number
from leadline.report.page import BLUE, GREEN, GREY, GUIDE, Table, chart, render
from leadline.report.validation import timeline

_SHOWN_FAILURES = 20


def study_report(metrics: Table) -> str:
    charts = {
        "history": _history(metrics),
        "importance": metrics["importance"] and _importance(metrics["importance"]),
        "folds": timeline(metrics["folds"], metrics["final_test"]),
    }
    failures = [own for own in metrics["history"] if own["failure"]][:_SHOWN_FAILURES]
    tables = {"rows": study_rows(metrics), "settings": settings_table(metrics), "failures": failures}
    return render("study.html", m=metrics, charts=charts, **tables)


def study_rows(metrics: Table) -> list[tuple[str, str]]:
    """For the report and the terminal alike."""
    m, best, test = metrics, metrics["best"], metrics["final_test"]
    luck = [
        ("by luck alone", f"the best of {m['trials']:,} would have a t-statistic of {m['luckiest_t_statistic']:.2f}")
    ]
    return [
        (
            "trials",
            f"{m['complete']:,} complete, {m['pruned']:,} pruned, {m['failed']:,} failed; sampler {m['sampler']}",
        ),
        ("best", f"trial {best['trial']}, with a net P&L of {money(best['net_pnl'])} from {best['fills']:,.0f} fills"),
        *luck * (m["objective"] == "sharpe"),
        ("probability of overfitting", number(m["overfitting"], 2)),
        ("kept back", f"{test['events']:,} events, {moment(test['start'])} to {moment(test['end'])} UTC"),
    ]


def settings_table(metrics: Table) -> list[list[str]]:
    """The first row names the columns, and the most important setting comes next."""
    shares, rows = metrics["importance"] or {}, [["setting", "best", "start", "searched", "importance"]]
    for name in sorted(metrics["space"], key=lambda name: -shares.get(name, 0)):
        own, values = (
            metrics["space"][name],
            (own["settings"][name] for own in (metrics["best"], metrics["history"][0])),
        )
        searched = (
            ", ".join(map(_short, own))
            if isinstance(own, list)
            else f"{own['low']:g} to {own['high']:g}" + " (log)" * own["log"]
        )
        rows.append([name, *map(_short, values), searched, number(shares.get(name), 2)])
    return rows


def _short(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)


def _history(metrics: Table) -> Markup:
    figure = go.Figure()
    for state, colour, symbol in ("pruned", GREY, "circle-open"), ("complete", BLUE, "circle"):
        rows = [own for own in metrics["history"] if own["state"] == state]
        x, y = [own["trial"] for own in rows], [own["value"] for own in rows]
        figure.add_scatter(x=x, y=y, mode="markers", marker={"color": colour, "symbol": symbol, "size": 8}, name=state)
    figure.add_scatter(
        x=x, y=list(accumulate(y, max)), mode="lines", line={"color": GREEN, "shape": "hv"}, name="best so far"
    )
    if metrics["objective"] == "sharpe":
        luck = [metrics["luckiest_t_statistic"]] * 2
        figure.add_scatter(
            x=[0, metrics["trials"] - 1], y=luck, mode="lines", line=GUIDE, name="the best by luck alone"
        )
    return chart("history", figure.update_xaxes(title="trial").update_yaxes(title=metrics["objective_name"]))


def _importance(shares: Table) -> Markup:
    figure = go.Figure(go.Bar(x=list(shares.values()), y=list(shares), orientation="h", marker_color=BLUE))
    figure.update_yaxes(autorange="reversed").update_xaxes(title="share")
    return chart("importance", figure.update_layout(height=130 + 24 * len(shares)))
