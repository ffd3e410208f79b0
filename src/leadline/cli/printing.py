"""Prints results on the terminal. Every command imports this, so it must import nothing heavy until it prints."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from leadline.report.formatting import duration, money, number, period, score_cells, timestamp
from leadline.runs import schemas
from leadline.runtime.files import as_json
from leadline.runtime.messages import format_bytes, print_lines, printable

if TYPE_CHECKING:
    from leadline.data.cache import CacheSummary
    from leadline.data.market import MarketSummary
    from leadline.research.registry import ModelListing


def print_json(value: Mapping[str, object]) -> None:
    print(as_json(value), end="")


def print_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in pairs)
    for name, value in pairs:
        print_lines(f"{name:<{width}}  {value}")


def print_market(summary: "MarketSummary") -> None:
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
    print_pairs([*rows, ("read", counts_text(summary["counts"])), ("dropped", counts_text(summary["dropped"]))])


def print_scores(metrics: schemas.ForecastScores) -> None:
    print_lines("", metrics["summary"], "")
    unseen = "" if metrics["tuned_until"] else "unseen "
    print_lines(f"{metrics['symbol']}: {metrics['events']:,} {unseen}events, {period(metrics)}")
    rows = [["horizon", "forecast", "AUC", "95% interval", f"{metrics['latency']} late", "log loss", "calib. error"]]
    for key in map(str, metrics["horizons"]):
        horizon = f"{key} ({duration(metrics['median_seconds'][key])})" if key.isdecimal() else key
        for name, scores in {"model": metrics, **metrics["baselines"]}.items():
            calibration_error = number(scores["calibration_error"][key])
            rows.append([horizon if name == "model" else "", name, *score_cells(scores, key), calibration_error])
    _print_table(rows)
    print_lines("")


def print_run(metrics: schemas.ForecastMetrics, report: Path) -> None:
    print_scores(metrics)
    off = [key for key, factor in metrics["factors"]["up"].items() if not factor]
    if off and metrics["model"] != "logistic":
        print_lines(
            f"At {', '.join(off)}, p_up is the logistic baseline's: validation found no gain from a network.", ""
        )
    if metrics["members"]:
        keys = list(map(str, metrics["horizons"]))
        weights = [(run["run"], *(number(run["weights"]["up"][key], 2) for key in keys)) for run in metrics["members"]]
        _print_table([("weight in p_up", *keys), *weights])
        print_lines("")
    if metrics["degraded"]:
        print_lines(f"Degraded horizons, whose channels went quiet in training: {', '.join(metrics['degraded'])}")
    print_lines(f"Report: {report}")


def print_backtest(metrics: schemas.BacktestMetrics, report: Path) -> None:
    from leadline.report.backtest import baseline_line, cost_line, is_agent_run, metric_rows, pnl_parts

    horizon = f", forecasts at horizon {metrics['horizon']}" if metrics["horizon"] else ""
    print_lines("", metrics["summary"], "")
    print_lines(f"{metrics['symbol']}: {metrics['events']:,} events, {period(metrics)}{horizon}")
    net, *others = metric_rows(metrics)
    parts = ", ".join(f"{name} {money(value)}" for name, value in pnl_parts(metrics).items())
    baselines = f"baselines, size {metrics['baselines']['random']['size']:,.10g}", baseline_line(metrics)
    rows = [("costs", cost_line(metrics)), net, baselines, ("made of", parts), *others]
    if sweep := metrics["sweep"]:
        chosen = ", ".join(f"{name} = {value}" for name, value in sweep["chosen"].items())
        rows.insert(0, ("sweep", f"{chosen}: best of {sweep['tried']:,} on validation, at {money(sweep['net_pnl'])}"))
    if is_agent_run(metrics):
        training = metrics["training"]
        kept = f"kept update {training['best_update']:,} of {training['updates']:,}"
        rows.insert(0, (training["algo"], f"{kept}, which made {money(training['validation_net_pnl'])} on validation"))
    print_pairs(rows)
    print_lines("", f"Report: {report}")


def print_validation(metrics: schemas.ValidationMetrics, report: Path) -> None:
    from leadline.report.research import fold_table, verdict_rows

    print_lines("", metrics["summary"], "")
    print_lines(f"{metrics['symbol']}: {metrics['events']:,} events out of sample, {period(metrics)}")
    print_pairs(verdict_rows(metrics))
    print_lines("")
    _print_table(fold_table(metrics))
    print_lines("", f"Report: {report}")


def print_study(metrics: schemas.StudyMetrics, report: Path, best: Path) -> None:
    from leadline.report.research import settings_table, study_rows

    print_lines("", metrics["summary"], "")
    print_pairs(study_rows(metrics))
    print_lines("")
    _print_table(settings_table(metrics))
    print_lines("", f"Report: {report}")
    print_lines(f"This is no verdict. For one: leadline validate FILE... -o DIR --config {best}")


def print_models(listing: "ModelListing") -> None:
    rows = [("name", "version", "aliases", "kind", "symbol", "registered (UTC)", "on its test part")]
    for version in listing["versions"]:
        scores = version["metrics"]
        if "net_pnl" in scores:
            result = f"net P&L {money(scores['net_pnl'])} (buy and hold {money(scores['buy_and_hold_net_pnl'])})"
        else:
            key = next(iter(scores["auc"]))
            result = f"AUC at {key} {number(scores['auc'][key])} (logistic {number(scores['logistic_auc'][key])})"
        identity = version["name"], str(version["version"]), ", ".join(version["aliases"])
        rows.append((*identity, version["kind"], version["symbol"], timestamp(version["created"]), result))
    count = len(listing["versions"])
    print_lines(f"{listing['registry']}: {count} version{'' if count == 1 else 's'}")
    if count:
        _print_table(rows)


def print_comparison(comparison: schemas.RunComparison) -> None:
    from leadline.report.forecast import COMPARISON_COLUMNS, comparison_rows

    _print_table([COMPARISON_COLUMNS, *comparison_rows(comparison)])
    synthetic = any(run["synthetic"] for run in comparison["runs"].values())
    caveat = "Scores on synthetic data say nothing about a real market. " if synthetic else ""
    print_lines("", f"{caveat}Choose by validation: the best of several test scores is biased upward.")


def print_cache(summary: "CacheSummary") -> None:
    print_lines(f"{summary['dir']}: {format_bytes(summary['bytes'])} of {format_bytes(summary['max_bytes'])}")
    rows = []
    for entry in summary["entries"]:
        files = ", ".join(entry["files"][:2]) + (f" and {len(entry['files']) - 2} more" if entry["files"][2:] else "")
        size = format_bytes(entry["bytes"])
        rows.append((entry["symbol"], f"{entry['events']:,}", size, timestamp(entry["last_used"]), files))
    if rows:
        _print_table([("symbol", "events", "size", "last used (UTC)", "files"), *rows])


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print_lines("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
