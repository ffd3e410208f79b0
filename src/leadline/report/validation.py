"""A walk-forward validation's report, from its `metrics.json` and `charts.json`."""

from itertools import accumulate

import plotly.graph_objects as go
from markupsafe import Markup

from leadline.report.backtest import BASELINE_NAMES, cost_line
from leadline.report.numbers import moment, money, number
from leadline.report.page import BLUE, GREY, GUIDE, ORANGE, Table, chart, panels, render

_REGIMES = {"volatility": "volatility", "trend": "trend", "time_of_day": "time of day, UTC"}
_PARTS = {"learning": GREY, "embargo": ORANGE, "test": BLUE}


def validation_report(metrics: Table, drawn: Table) -> str:
    charts = {"equity": _equity(metrics, drawn), "folds": timeline(metrics["folds"]), "regimes": _regimes(metrics)}
    tables = {"rows": verdict_rows(metrics), "folds": fold_table(metrics), "regimes": _REGIMES}
    return render("validation.html", m=metrics, charts=charts, **tables)


def verdict_rows(metrics: Table) -> list[tuple[str, str]]:
    """For the report and the terminal alike."""
    m, interval, seeds = metrics, metrics["net_pnl_interval"], metrics["seeds"]
    net = money(m["net_pnl"]) + (f" (95%: {money(interval[0])} to {money(interval[1])})" if interval else "")
    sharpe = number(m["sharpe"], 4) + " a sample" * (m["sharpe"] is not None)
    if m["annual_sharpe"] is not None:
        sharpe = f"{number(m['annual_sharpe'], 2)} a year"
    luck = f"; the luckiest of {m['trials']:,} trials would have {m['luckiest_t_statistic']:.2f}" * (m["trials"] > 1)
    overfitting = "n/a: nothing was chosen among differing results"
    if m["overfitting"] is not None:
        overfitting = f"{m['overfitting']:.2f}, for choosing the best of the {m['overfitting_among']}"
    each = [("by seed", ", ".join(money(own["net_pnl"]) for own in seeds))] * (len(seeds) > 1)
    return [
        ("costs", cost_line(m)),
        ("net P&L" + f", mean of {len(seeds)} seeds" * (len(seeds) > 1), net),
        *each,
        (
            "baselines",
            ", ".join(f"{BASELINE_NAMES[key]} {money(own['net_pnl'])}" for key, own in m["baselines"].items()),
        ),
        ("fees paid, round trips", f"{money(m['fees'])}, {m['round_trips']:,.0f}"),
        ("max drawdown", money(m["max_drawdown"])),
        ("Sharpe", f"{sharpe}, over {m['samples']:,} samples, which count as {m['independent_samples']:,}"),
        ("t-statistic", f"{m['t_statistic']:.2f}{luck}"),
        (
            "deflated Sharpe probability",
            f"{number(m['deflated_sharpe'], 4)}, from {m['trials']:,} trial{'s' * (m['trials'] > 1)}",
        ),
        ("probability of overfitting", overfitting),
    ]


def fold_table(metrics: Table) -> list[list[str]]:
    """The first row names the columns."""
    folds, several = metrics["folds"], len(metrics["seeds"]) > 1
    horizon = next(iter(folds[0]["auc"] or ()), None)
    rows = [
        [
            "fold",
            "tested from (UTC)",
            "net P&L",
            *["worst seed", "best seed"] * several,
            "t",
            "trips",
            "buy and hold",
            "random",
        ]
    ]
    rows[0] += [f"AUC at {horizon}", "logistic"] * bool(horizon)
    for own in folds:
        ends = [money(pick(own["net_pnl_by_seed"])) for pick in (min, max)] * several
        beside = [money(own["baselines"][name]["net_pnl"]) for name in ("buy_and_hold", "random")]
        scores = [number(own[name].get(horizon)) for name in ("auc", "logistic_auc") if horizon]
        counts = f"{own['t_statistic']:.2f}", f"{own['round_trips']:,.0f}"
        rows.append(
            [str(own["fold"]), moment(own["test"]["start"]), money(own["net_pnl"]), *ends, *counts, *beside, *scores]
        )
    return rows


def timeline(folds: list[Table], final_test: Table | None = None) -> Markup:
    figure, rows = go.Figure(), {f"fold {number}": own for number, own in enumerate(folds, 1)}
    spans = {name: {label: own[name] for label, own in rows.items() if own[name]} for name in _PARTS}
    for name, colour in (_PARTS | {"final test": "#000"}).items():
        if own := spans.get(name, {"kept back": final_test} if final_test else {}):
            x = [time for span in own.values() for time in (span["start"][:23], span["end"][:23], None)]
            y = [label for label in own for _ in range(3)]
            figure.add_scatter(x=x, y=y, mode="lines", line={"color": colour, "width": 12}, name=name)
    figure.update_yaxes(autorange="reversed").update_xaxes(type="date", title="UTC")
    return chart("folds", figure.update_layout(height=150 + 26 * (len(folds) + bool(final_test))))


def _equity(metrics: Table, drawn: Table) -> Markup:
    figure, profits, folds = go.Figure(), drawn["profits"], metrics["folds"]
    for index, own in enumerate(profits if len(profits) > 1 else ()):
        line = {"line": {"color": "#9ecae1", "width": 1}, "name": "each seed", "legendgroup": "seeds"}
        figure.add_scatter(x=drawn["ms"], y=own, mode="lines", showlegend=not index, **line)
    mean = [sum(own) / len(own) for own in zip(*profits, strict=True)]
    name = "mean of the seeds" if len(profits) > 1 else "this strategy"
    figure.add_scatter(x=drawn["ms"], y=mean, mode="lines", line={"color": BLUE, "width": 2}, name=name)
    edges = [folds[0]["test"]["start"][:23], *(own["test"]["end"][:23] for own in folds)]
    for key, colour in ("buy_and_hold", ORANGE), ("random", GREY):
        sums = list(accumulate((own["baselines"][key]["net_pnl"] for own in folds), initial=0))
        figure.add_scatter(
            x=edges,
            y=sums,
            mode="lines+markers",
            line={"color": colour, "dash": "dash", "width": 1},
            name=BASELINE_NAMES[key],
        )
    for edge in edges[1:-1]:
        figure.add_vline(edge, line=GUIDE)
    figure.update_xaxes(type="date", title="UTC").update_yaxes(title="net P&L", tickformat=",.12~g")
    return chart("equity", figure.update_layout(height=420))


def _regimes(metrics: Table) -> Markup:
    figure, places = panels(list(_REGIMES.values()))
    for key, place in zip(_REGIMES, places, strict=True):
        names, nets = zip(
            *((own["regime"].partition(" to")[0], own["net_pnl"]) for own in metrics["regimes"][key]), strict=True
        )
        figure.add_bar(x=names, y=nets, marker_color=[BLUE if net > 0 else ORANGE for net in nets], name="", **place)
    figure.update_layout(showlegend=False).update_xaxes(type="category").update_yaxes(matches="y")
    return chart("regimes", figure.update_yaxes(title="net P&L", col=1))
