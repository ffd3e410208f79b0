"""The reports of a walk-forward validation and of a study, from their `metrics.json` and `charts.json`."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import plotly.graph_objects as go

from leadline.report.backtest import BASELINE_NAMES, baseline_line, cost_line, payment_rows
from leadline.report.formatting import money, money_with_interval, number, period, rounded_down, timestamp
from leadline.report.page import BLUE, GREEN, GREY, GUIDE, ORANGE, pnl_bars, render
from leadline.report.portfolio import portfolio_report
from leadline.report.sweep import chosen_line, sweep_chart, sweep_rule
from leadline.runs.schemas import FoldMetrics, FoldSpans, Span, StudyMetrics, ValidationCharts, ValidationMetrics

_REGIMES = {"volatility": "volatility", "trend": "trend", "time_of_day": "time of day, UTC"}
_MAX_FAILURES_SHOWN = 20


def validation_report(metrics: ValidationMetrics, points: ValidationCharts) -> str:
    if parts := metrics.get("instruments"):
        rows = {symbol: verdict_rows(part) for symbol, part in parts.items()}
        total = points["ms"], [sum(by_seed) / len(by_seed) for by_seed in zip(*points["profits"], strict=True)]
        return portfolio_report(metrics, verdict_rows(metrics), rows, total, points["instruments"], {})
    by_regime = {
        title: [(row["regime"].partition(" to")[0], row["net_pnl"]) for row in metrics["regimes"][key]]
        for key, title in _REGIMES.items()
    }
    charts = {
        "equity": _equity_chart(metrics["folds"], points),
        "folds": _fold_chart(metrics["folds"]),
        "regimes": pnl_bars(by_regime),
    }
    tables = {"rows": verdict_rows(metrics), "folds": fold_table(metrics), "regimes": _REGIMES}
    sweep = next(iter(metrics["folds"][-1].get("sweeps", ())), None)
    if sweep and (grid := points.get("sweep")):
        charts["sweep"] = sweep_chart(grid, sweep)
    return render("validation.html", charts, m=metrics, sweep=sweep and sweep_rule(sweep), **tables)


def verdict_rows(m: ValidationMetrics) -> list[tuple[str, str]]:
    """Returns the labelled statistics that both the report and the terminal show."""
    net_pnl, seeds = money_with_interval(m["net_pnl"], m["net_pnl_interval"]), m["seeds"]
    pnl_rows = [("net P&L", net_pnl)]
    if len(seeds) > 1:
        by_seed = ", ".join(money(seed["net_pnl"]) for seed in seeds)
        pnl_rows = [(f"net P&L, mean of {len(seeds)} seeds", net_pnl), ("by seed", by_seed)]
    sharpe = "n/a" if m["sharpe"] is None else f"{m['sharpe']:.4f} per {m['sample']}"
    if m["annual_sharpe"] is not None:
        sharpe = f"{m['annual_sharpe']:.2f} a year"
    t_statistic, trials = f"{m['t_statistic']:.2f}", f"{m['trials']:,} trial"
    if m["trials"] > 1:
        trials += "s"
        t_statistic += f"; the expected maximum of {trials} with no edge is {m['luckiest_t_statistic']:.2f}"
    overfitting = "not computed: it needs `leadline tune`, or seeds whose results differ"
    if m["overfitting"] is not None:
        overfitting = f"{m['overfitting']:.2f}, for choosing the best of the {m['overfitting_among']}"
    return [
        ("costs", cost_line(m)),
        *pnl_rows,
        ("baselines", baseline_line(m)),
        *payment_rows(m),
        ("round trips", f"{m['round_trips']:,.0f}"),
        *[
            ("sweep", f"each fold took the best of {sweep['tried']:,}")
            for fold in m["folds"][:1]
            for sweep in fold.get("sweeps", [])[:1]
        ],
        ("max drawdown", money(m["max_drawdown"])),
        ("Sharpe", f"{sharpe}, over {m['samples']:,} periods; effective sample size {m['independent_samples']:,}"),
        ("t-statistic", t_statistic),
        ("deflated Sharpe probability", f"{rounded_down(m['deflated_sharpe'])}, from {trials}"),
        ("probability of overfitting", overfitting),
    ]


def fold_table(metrics: ValidationMetrics) -> list[list[str]]:
    """Returns a header row, and then a row for each fold."""
    horizon = next(iter(metrics["folds"][0]["auc"] or ()), None)
    rows = []
    for fold in metrics["folds"]:
        row = {"fold": str(fold["fold"]), "tested from (UTC)": timestamp(fold["test"]["start"])}
        row["net P&L"] = money(fold["net_pnl"])
        if len(metrics["seeds"]) > 1:
            row["worst seed"] = money(min(fold["net_pnl_by_seed"]))
            row["best seed"] = money(max(fold["net_pnl_by_seed"]))
        row["t-stat"] = f"{fold['t_statistic']:.2f}"
        row["trips"] = f"{fold['round_trips']:,.0f}"
        row["buy and hold"] = money(fold["baselines"]["buy_and_hold"]["net_pnl"])
        row["random trades"] = money(fold["baselines"]["random"]["net_pnl"])
        if horizon:
            row[f"AUC at {horizon}"] = number((fold["auc"] or {}).get(horizon))
            row["logistic AUC"] = number((fold["logistic_auc"] or {}).get(horizon))
        if sweeps := fold.get("sweeps"):
            row["chosen, by the first seed" if sweeps[1:] else "chosen"] = chosen_line(sweeps[0])
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _fold_chart(folds: Sequence[FoldSpans], final_test: Span | None = None) -> go.Figure:
    """Draws each fold's parts along the time axis, and a study's held-out part."""
    figure = go.Figure()
    labels = [f"fold {index + 1}" for index in range(len(folds))] + ["held out"]
    for name, colour, spans in (
        ("learning", GREY, [fold["learning"] for fold in folds]),
        ("embargo", ORANGE, [fold["embargo"] for fold in folds]),
        ("test", BLUE, [fold["test"] for fold in folds]),
        ("final test", "#000", [*(None for _ in folds), final_test]),
    ):
        if shown := {label: span for label, span in zip(labels, spans, strict=False) if span}:
            x = [time for span in shown.values() for time in (span["start"][:23], span["end"][:23], None)]
            y = [label for label in shown for _ in range(3)]
            figure.add_scatter(x=x, y=y, mode="lines", line={"color": colour, "width": 12}, name=name)
    figure.update_yaxes(autorange="reversed").update_xaxes(type="date", title="UTC")
    return figure.update_layout(height=150 + 26 * (len(folds) + bool(final_test)))


def _equity_chart(folds: Sequence[FoldMetrics], points: ValidationCharts) -> go.Figure:
    figure, profits = go.Figure(), points["profits"]
    for index, of_seed in enumerate(profits if len(profits) > 1 else ()):
        style = {"line": {"color": "#9ecae1", "width": 1}, "name": "each seed", "legendgroup": "seeds"}
        figure.add_scatter(x=points["ms"], y=of_seed, mode="lines", showlegend=not index, **style)
    mean = [sum(by_seed) / len(by_seed) for by_seed in zip(*profits, strict=True)]
    name = "mean of the seeds" if len(profits) > 1 else "this strategy"
    figure.add_scatter(x=points["ms"], y=mean, mode="lines", line={"color": BLUE, "width": 2}, name=name)
    edges = [folds[0]["test"]["start"][:23], *(fold["test"]["end"][:23] for fold in folds)]
    for key, colour in ("buy_and_hold", ORANGE), ("random", GREY):
        sums = list(accumulate((fold["baselines"][key]["net_pnl"] for fold in folds), initial=0))
        line = {"color": colour, "dash": "dash", "width": 1}
        figure.add_scatter(x=edges, y=sums, mode="lines+markers", line=line, name=BASELINE_NAMES[key])
    for edge in edges[1:-1]:
        figure.add_vline(edge, line=GUIDE)
    figure.update_xaxes(type="date", title="UTC").update_yaxes(title="net P&L", tickformat=",.12~g")
    return figure.update_layout(height=420)


def study_report(metrics: StudyMetrics) -> str:
    charts = {
        "history": _history_chart(metrics),
        "importance": _importance_chart(metrics["importance"]) if metrics["importance"] else None,
        "folds": _fold_chart(metrics["folds"], metrics["final_test"]),
    }
    failures = [trial for trial in metrics["history"] if trial["failure"]][:_MAX_FAILURES_SHOWN]
    tables = {"rows": study_rows(metrics), "settings": settings_table(metrics), "failures": failures}
    return render("study.html", charts, m=metrics, **tables)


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
    rows.append(("held out", f"{test['events']:,} events, {period(test)}"))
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


def _history_chart(metrics: StudyMetrics) -> go.Figure:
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
    return figure.update_xaxes(title="trial").update_yaxes(title=metrics["objective_name"])


def _importance_chart(shares: Mapping[str, float]) -> go.Figure:
    figure = go.Figure(go.Bar(x=list(shares.values()), y=list(shares), orientation="h", marker_color=BLUE))
    figure.update_yaxes(autorange="reversed").update_xaxes(title="share")
    return figure.update_layout(height=130 + 24 * len(shares))
