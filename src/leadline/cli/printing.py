"""Results on the terminal."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from leadline.report.numbers import duration, interval, moment, money, number
from leadline.runtime.console import format_bytes
from leadline.runtime.files import as_json


def print_json(value: Mapping[str, Any]) -> None:
    sys.stdout.write(as_json(value))


def print_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    width = max(len(name) for name, _ in pairs)
    for name, value in pairs:
        print(f"{name:<{width}}  {value}")


def _span(facts: Mapping[str, Any]) -> str:
    return f"{moment(facts['start'])} to {moment(facts['end'])} UTC"


def print_market(summary: Mapping[str, Any]) -> None:
    def counted(counts: Mapping[str, int]) -> str:
        return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()) or "nothing"

    delay = summary["feed_delay_ns"]
    print_pairs(
        [
            *(("file", f"{file['name']} ({file['format']})") for file in summary["files"]),
            ("symbol", summary["symbol"] + (" (synthetic data)" if summary["synthetic"] else "")),
            ("kind", summary["kind"]),
            ("time", _span(summary)),
            *(
                (name.replace("_", " "), f"{summary[name]:,}")
                for name in ("events", "mid_changes", "trades", "segments", "levels")
                if summary["kind"] == "book" or name not in ("trades", "levels")
            ),
            *(
                (name.replace("_", " "), f"{summary[name]:.10g} ({origin})")
                for name, origin in summary["origins"].items()
            ),
            *(
                []
                if delay is None
                else [("feed delay", f"{duration(delay / 1e9)} (median; a latency must include it)")]
            ),
            ("read", counted(summary["counts"])),
            ("dropped", counted(summary["dropped"])),
        ]
    )


def print_scores(metrics: Mapping[str, Any]) -> None:
    print(f"\n{metrics['summary']}\n")
    unseen = "" if metrics["tuned_until"] else "unseen "
    print(f"{metrics['symbol']}: {metrics['events']:,} {unseen}events, {_span(metrics)}")
    rows: list[tuple[str, ...]] = [
        ("horizon", "forecast", "AUC", "95% interval", f"{metrics['latency']} late", "log loss", "calib. error")
    ]
    for key in map(str, metrics["horizons"]):
        for name, scores in {"model": metrics, **metrics["baselines"]}.items():
            lasts = f" ({duration(metrics['median_seconds'][key])})" if key.isdecimal() else ""
            horizon = key + lasts if name == "model" else ""
            others = (number(scores[column][key]) for column in ("auc_late", "log_loss", "calibration_error"))
            rows.append((horizon, name, number(scores["auc"][key]), interval(scores["auc_interval"][key]), *others))
    _print_table(rows)
    print()


def print_run(metrics: Mapping[str, Any], report: Path) -> None:
    print_scores(metrics)
    off = [key for key, factor in metrics["factors"]["up"].items() if not factor]
    if off and metrics["model"] != "logistic":
        print(f"At {', '.join(off)}, p_up is the logistic baseline's: validation found no gain from a network.\n")
    if metrics["members"]:
        keys = list(map(str, metrics["horizons"]))
        weights = [(own["run"], *(number(own["weights"]["up"][key], 2) for key in keys)) for own in metrics["members"]]
        _print_table([("weight in p_up", *keys), *weights])
        print()
    if metrics["degraded"]:
        print(f"Degraded horizons, whose channels went quiet in training: {', '.join(metrics['degraded'])}")
    print(f"Report: {report}")


def print_backtest(metrics: Mapping[str, Any], report: Path) -> None:
    from leadline.report.backtest import BASELINE_NAMES, PART_NAMES, cost_line, metric_rows

    horizon = f", forecasts at horizon {metrics['horizon']}" if metrics["horizon"] else ""
    print(f"\n{metrics['summary']}\n\n{metrics['symbol']}: {metrics['events']:,} events, {_span(metrics)}{horizon}")
    net, *others = metric_rows(metrics)
    beside = ", ".join(f"{BASELINE_NAMES[key]} {money(own['net_pnl'])}" for key, own in metrics["baselines"].items())
    parts = ", ".join(f"{name} {money(metrics['pnl_parts'][key])}" for key, name in PART_NAMES.items())
    rows = [
        ("costs", cost_line(metrics)),
        net,
        (f"baselines, size {metrics['baselines']['random']['size']:,.10g}", beside),
        ("made of", parts),
        *others,
    ]
    if sweep := metrics["sweep"]:
        chosen = ", ".join(f"{name} = {value}" for name, value in sweep["chosen"].items())
        rows.insert(0, ("sweep", f"{chosen}: best of {sweep['tried']:,} on validation, at {money(sweep['net_pnl'])}"))
    if training := metrics.get("training"):
        kept = f"kept update {training['best_update']:,} of {training['updates']:,}"
        rows.insert(0, (training["algo"], f"{kept}, which made {money(training['validation_net_pnl'])} on validation"))
    print_pairs(rows)
    print(f"\nReport: {report}")


def print_validation(metrics: Mapping[str, Any], report: Path) -> None:
    from leadline.report.validation import fold_table, verdict_rows

    print(
        f"\n{metrics['summary']}\n\n{metrics['symbol']}: {metrics['events']:,} events out of sample, {_span(metrics)}"
    )
    print_pairs(verdict_rows(metrics))
    print()
    _print_table(fold_table(metrics))
    print(f"\nReport: {report}")


def print_study(metrics: Mapping[str, Any], report: Path, best: Path) -> None:
    from leadline.report.study import settings_table, study_rows

    print(f"\n{metrics['summary']}\n")
    print_pairs(study_rows(metrics))
    print()
    _print_table(settings_table(metrics))
    print(f"\nReport: {report}\nThis is no verdict. For one: leadline validate FILE... -o DIR --config {best}")


def print_models(listing: Mapping[str, Any]) -> None:
    def score(own: Mapping[str, Any]) -> str:
        if "net_pnl" in own:
            return f"net P&L {money(own['net_pnl'])} (buy and hold {money(own['buy_and_hold_net_pnl'])})"
        key = next(iter(own["auc"]))
        return f"AUC at {key} {number(own['auc'][key])} (logistic {number(own['logistic_auc'][key])})"

    rows = [
        (
            own["name"],
            str(own["version"]),
            ", ".join(own["aliases"]),
            own["kind"],
            own["symbol"],
            moment(own["created"]),
            score(own["metrics"]),
        )
        for own in listing["versions"]
    ]
    print(f"{listing['registry']}: {len(rows)} version{'s' * (len(rows) != 1)}")
    if rows:
        _print_table([("name", "version", "aliases", "kind", "symbol", "registered (UTC)", "on its test part"), *rows])


def print_comparison(comparison: Mapping[str, Any]) -> None:
    from leadline.report.comparison import COLUMNS, comparison_rows

    _print_table([COLUMNS, *comparison_rows(comparison)])
    synthetic = any(run["synthetic"] for run in comparison["runs"].values())
    print(f"\n{'Scores on synthetic data say nothing about a real market. ' if synthetic else ''}", end="")
    print("Choose by validation: the best of several test scores is too high by luck.")


def print_cache(summary: Mapping[str, Any]) -> None:
    print(f"{summary['dir']}: {format_bytes(summary['bytes'])} of {format_bytes(summary['max_bytes'])}")
    rows: list[tuple[str, ...]] = [("symbol", "events", "size", "last used (UTC)", "files")]
    for entry in summary["entries"]:
        files = ", ".join(entry["files"][:2]) + (f" and {len(entry['files']) - 2} more" if entry["files"][2:] else "")
        rows.append(
            (entry["symbol"], f"{entry['events']:,}", format_bytes(entry["bytes"]), moment(entry["last_used"]), files)
        )
    if summary["entries"]:
        _print_table(rows)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
