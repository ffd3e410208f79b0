"""Prints results on the terminal. Every command imports this, so it must import nothing heavy until it prints."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from leadline.report.formatting import money, number, period, timestamp
from leadline.report.tables import importance_line, instrument_scores, market_rows, score_table, tick_tables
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
    print_pairs(market_rows(summary))


def print_scores(metrics: schemas.ForecastScores, *, is_table: bool = False) -> None:
    print_lines("", metrics["summary"], "")
    unseen = "" if metrics["tuned_until"] or is_table else "unseen "
    print_lines(f"{metrics['symbol']}: {metrics['events']:,} {unseen}events, {period(metrics)}")
    _print_table(score_table(metrics))
    print_lines(
        f"The columns for {metrics['latency']} latency give the IC and the AUC from the price that an order would meet."
    )
    for title, rows in tick_tables(metrics).items():
        print_lines("", f"{title}:")
        _print_table(rows)
    print_lines("")


def print_run(metrics: schemas.ForecastMetrics, report: Path) -> None:
    print_scores(metrics)
    if instruments := metrics.get("instruments"):
        _print_table(instrument_scores(instruments))
        print_lines("")
    off = [key for key, factor in metrics["factors"]["up"].items() if not factor]
    if off and metrics["model"] != "logistic":
        print_lines(
            f"At horizon {', '.join(off)} the neural network did not help on validation, so the regression is used.", ""
        )
    if importance := metrics.get("importance"):
        print_lines(f"Most important features: {importance_line(importance, metrics['extra_features'])}", "")
    if metrics["members"]:
        keys = list(map(str, metrics["horizons"]))
        weights = [(run["run"], *(number(run["weights"]["up"][key], 2) for key in keys)) for run in metrics["members"]]
        _print_table([("weight in p_up", *keys), *weights])
        print_lines("")
    if metrics["degraded"]:
        print_lines(f"Degraded horizons, whose channels went quiet in training: {', '.join(metrics['degraded'])}")
    print_lines(f"Report: {report}")


def print_backtest(metrics: schemas.BacktestMetrics, report: Path) -> None:
    from leadline.report.backtest import backtest_rows

    horizon = f", forecasts at horizon {metrics['horizon']}" if metrics["horizon"] else ""
    print_lines("", metrics["summary"], "")
    print_lines(f"{metrics['symbol']}: {metrics['events']:,} events, {period(metrics)}{horizon}")
    print_pairs(backtest_rows(metrics))
    if metrics.get("instruments"):
        from leadline.report.portfolio import instrument_table

        print_lines("")
        _print_table(instrument_table(metrics))
    print_lines("", f"Report: {report}")


def print_validation(metrics: schemas.ValidationMetrics, report: Path) -> None:
    from leadline.report.portfolio import instrument_table
    from leadline.report.research import fold_table, verdict_rows

    print_lines("", metrics["summary"], "")
    print_lines(f"{metrics['symbol']}: {metrics['events']:,} events out of sample, {period(metrics)}")
    print_pairs(verdict_rows(metrics))
    print_lines("")
    _print_table(instrument_table(metrics) if metrics.get("instruments") else fold_table(metrics))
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


def print_trading_comparison(comparison: schemas.TradingComparison) -> None:
    from leadline.report.trading_comparison import caveats, trading_rows

    _print_table(trading_rows(comparison))
    print_lines("", *caveats(comparison))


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
