"""The rows of text that the terminal, a notebook and a report all show. It imports nothing heavy."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from leadline.report.formatting import duration, ic_cells, number, period, score_cells
from leadline.runs import schemas

if TYPE_CHECKING:
    from leadline.data.market import MarketSummary

Rows = list[Sequence[str]]
_MAX_DAYS_SHOWN = 7


def market_rows(summary: "MarketSummary") -> list[tuple[str, str]]:
    def counts_text(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()) or "nothing"

    rows = [("file", f"{file['name']} ({file['format']})") for file in summary["files"]]
    rows.append(("symbol", summary["symbol"] + (" (synthetic data)" if summary["synthetic"] else "")))
    rows += [("kind", summary["kind"]), ("time", period(summary))]
    by_name: Mapping[str, object] = summary
    for name in "events", "mid_changes", "trades", "segments", "levels":
        if summary["kind"] == "book" or name not in ("trades", "levels"):
            rows.append((name.replace("_", " "), f"{by_name[name]:,}"))
    if summary["sampled"]:
        rows.append(("book", "sampled: an order that takes meets the next sample"))
    if summary["order_level"]:
        rows.append(("queues", "order-level: an order's place is known exactly"))
    if summary["contract"] == "inverse":
        rows.append(("contract", "inverse: the multiplier is its size in the quote currency, and money is in the coin"))
    if summary["funding_payments"]:
        rows.append(("funding payments", f"{summary['funding_payments']:,}"))
    if not summary["has_sizes"]:
        rows.append(("sizes", "none: the quotes have prices only"))
    for name, origin in summary["origins"].items():
        unknown = name == "tick_size" and not summary["spread_ticks"]
        rows.append((name.replace("_", " "), origin if unknown else f"{by_name[name]:.10g} ({origin})"))
    if summary["feed_delay_ns"] is not None:
        rows.append(("feed delay", f"{duration(summary['feed_delay_ns'] / 1e9)} (median; a latency must include it)"))
    return [*rows, ("read", counts_text(summary["counts"])), ("dropped", counts_text(summary["dropped"]))]


def score_table(metrics: schemas.ForecastScores) -> Rows:
    late = f"{metrics['latency']} latency"
    rows: Rows = [("horizon", "forecast", "rank IC", "95% interval", late, "AUC", "95% interval", late, "log loss")]
    for key in map(str, metrics["horizons"]):
        horizon = f"{key} ({duration(metrics['median_seconds'][key])})" if key.isdecimal() else key
        for name, scores in {"model": metrics, **metrics["baselines"]}.items():
            rows.append((horizon if name == "model" else "", name, *ic_cells(scores, key), *score_cells(scores, key)))
    return rows


def instrument_scores(instruments: Mapping[str, schemas.ForecastScores]) -> Rows:
    """Returns each instrument's scores beside those of its best baseline."""
    rows: Rows = [
        (
            "instrument",
            "horizon",
            "rank IC",
            "with latency",
            "AUC",
            "with latency",
            "best baseline",
            "its AUC",
            "result",
        )
    ]
    for symbol, scores in instruments.items():
        for index, key in enumerate(map(str, scores["horizons"])):
            aucs = {name: baseline["auc"][key] or 0 for name, baseline in scores["baselines"].items()}
            best, (ic, _, late_ic), (auc, _, late_auc, _) = (
                max(aucs, key=aucs.__getitem__),
                ic_cells(scores, key),
                score_cells(scores, key),
            )
            rival = best, number(scores["baselines"][best]["auc"][key])
            rows.append(
                ("" if index else symbol, key, ic, late_ic, auc, late_auc, *rival, scores["comparison"][key]["result"])
            )
    return rows


def tick_tables(metrics: schemas.ForecastScores) -> dict[str, Rows]:
    """Returns the tables that have something to show, by their titles."""
    deciles: Rows = [("horizon", "entry", "lowest", *map(str, range(2, 10)), "highest", "spread")]
    for key, rows in metrics.get("deciles", {}).items():
        if rows:
            spread = number((rows[0]["spread"] + rows[-1]["spread"]) / 2, 2)
            deciles.append((key, "no latency", *(_ticks(row["move"]) for row in rows), spread))
            if metrics["kind"] == "book":
                deciles.append(("", f"{metrics['latency']} latency", *(_ticks(row["move_late"]) for row in rows), ""))
    tables = {"Mean move by decile of forecast, and the spread that a round trip pays, in ticks": deciles}
    for what, by_horizon in ("latency", metrics.get("by_latency", {})), ("day", metrics.get("by_day", {})):
        labels = list(next(iter(by_horizon.values()), ()))
        labels = labels[:: len(labels) // (_MAX_DAYS_SHOWN + 1) + 1]
        if len(labels) > 1:
            cells = ([key, *(_decay(row[label]) for label in labels)] for key, row in by_horizon.items())
            tables[f"Rank IC, and the top and bottom deciles' mean move in ticks, by {what}"] = [
                ["horizon", *labels],
                *cells,
            ]
    return {title: rows for title, rows in tables.items() if rows[1:]}


def importance_line(importance: Mapping[str, float], own: Sequence[str]) -> str:
    """Names the first features, and the first of the user's own."""
    names = dict.fromkeys([*list(importance)[:5], *[name for name in importance if name in own][:3]])
    return ", ".join(f"{name} {importance[name]:.0%}" for name in names)


def _ticks(move: float | None) -> str:
    return "n/a" if move is None else f"{move:+.2f}"


def _decay(row: schemas.Decay) -> str:
    return f"{number(row['ic'])} {_ticks(row['outer_move'])}"
