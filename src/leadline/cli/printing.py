"""Results on the terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from leadline.report.numbers import duration, interval, moment, number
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

    print_pairs(
        [
            *(("file", f"{file['name']} ({file['format']})") for file in summary["files"]),
            ("symbol", summary["symbol"] + (" (synthetic data)" if summary["synthetic"] else "")),
            ("time", _span(summary)),
            *(
                (name.replace("_", " "), f"{summary[name]:,}")
                for name in ("events", "mid_changes", "trades", "segments", "levels")
            ),
            *(
                (name.replace("_", " "), f"{summary[name]:.10g} ({origin})")
                for name, origin in summary["origins"].items()
            ),
            ("read", counted(summary["counts"])),
            ("dropped", counted(summary["dropped"])),
        ]
    )


def print_scores(metrics: Mapping[str, Any]) -> None:
    print(f"\n{metrics['summary']}\n")
    print(f"{metrics['symbol']}: {metrics['events']:,} unseen events, {_span(metrics)}")
    rows: list[tuple[str, ...]] = [
        ("horizon", "forecast", "AUC", "95% interval", f"{metrics['latency']} late", "log loss", "calib. error")
    ]
    for key in map(str, metrics["horizons"]):
        for name, scores in {"model": metrics, **metrics["baselines"]}.items():
            horizon = f"{key} ({duration(metrics['median_seconds'][key])})" if name == "model" else ""
            others = (number(scores[column][key]) for column in ("auc_late", "log_loss", "calibration_error"))
            rows.append((horizon, name, number(scores["auc"][key]), interval(scores["auc_interval"][key]), *others))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()
