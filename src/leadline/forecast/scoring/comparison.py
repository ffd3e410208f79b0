"""Finished runs side by side, from their stored scores. It needs neither their data nor PyTorch."""

from collections.abc import Mapping, Sequence
from typing import cast

from leadline.features.leaks import leak_notices
from leadline.runs.folder import RunFolder
from leadline.runs.schemas import ComparedRun, ForecastMetrics, ForecastScores, HeadlineScores, RunComparison
from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError, warn, warn_all

FORMAT_VERSION = 1


def compare_runs(folders: Sequence[RunFolder], tables: Mapping[str, ForecastScores] | None = None) -> RunComparison:
    """Returns the main scores of each run and table, and warns of those that cannot be fairly compared."""
    runs: dict[str, ComparedRun] = {}
    datasets, spans = [], set()
    for folder in folders:
        folder.require_finished()
        manifest, metrics = folder.read_manifest(), cast(ForecastMetrics, folder.read_metrics())
        if folder.kind != "forecaster":
            raise LeadlineError(
                f"{folder.path} is a run of the kind {folder.kind!r}. compare takes forecasters and tables of "
                "forecasts, or else agents and backtests."
            )
        if str(folder.path) in runs:
            raise LeadlineError(f"{folder.path} is named twice.")
        with parsing(folder.metrics):
            datasets.append((manifest["data"]["events_sha256"], metrics["parts"]))
            runs[str(folder.path)] = _compared_run(folder, metrics)
            spans.add((metrics["events"], metrics["start"], metrics["end"]))
    for name, scores in (tables or {}).items():
        runs[name] = _compared(scores)
        spans.add((scores["events"], scores["start"], scores["end"]))
    same_data = len(spans) == 1 and all(dataset == datasets[0] for dataset in datasets)
    if not same_data:
        warn("These runs differ in their data or its split, so compare each with its own baselines only.")
    for name in [name for name, run in runs.items() if run["validation"] and run["validation"]["seen"]]:
        warn(f"{name} started from a run that was trained on some of its validation part, so that score is too high.")
    for name in [name for name, run in runs.items() if run["tuned_until"]]:
        warn(f"{name} has settings that were tuned on some of its test part, so its test scores are too high.")
    warn_all(f"{name}: {notice}" for name, run in runs.items() for notice in leak_notices(run["leaks"]))
    seconds = {key: value or 0 for run in reversed(runs.values()) for key, value in run["median_seconds"].items()}
    keys = dict.fromkeys(str(horizon) for run in runs.values() for horizon in run["horizons"])
    horizons = sorted(keys, key=seconds.__getitem__)
    return {"format_version": FORMAT_VERSION, "same_data": same_data, "horizons": horizons, "runs": runs}


def _compared_run(folder: RunFolder, metrics: ForecastMetrics) -> ComparedRun:
    log = [row for row in folder.read_telemetry() if "validation_loss" in row]
    return {
        **_compared(metrics),
        "model": metrics["model"],
        "parameters": metrics["parameters"],
        "degraded": metrics["degraded"],
        "validation": metrics["validation"],
        "validation_losses": [[row["step"], row["validation_loss"] - row["logistic_validation_loss"]] for row in log],
    }


def _compared(metrics: ForecastScores) -> ComparedRun:
    """Returns the entry of a table of forecasts, to which a run's adds."""
    return {
        "model": "table",
        "symbol": metrics["symbol"],
        "synthetic": metrics["synthetic"],
        "parameters": 0,
        "horizons": metrics["horizons"],
        "latency": metrics["latency"],
        "median_seconds": metrics["median_seconds"],
        "degraded": [],
        "validation": None,
        "tuned_until": metrics["tuned_until"],
        **_headline(metrics),
        "result": {key: row["result"] for key, row in metrics["comparison"].items()},
        "result_late": {key: row["result_late"] for key, row in metrics["comparison"].items()},
        "auc_gain": {key: row["auc_gain"].get("logistic") for key, row in metrics["comparison"].items()},
        "baselines": {name: _headline(scores) for name, scores in metrics["baselines"].items()},
        "leaks": metrics.get("leaks", []),
        "validation_losses": [],
    }


def _headline(scores: HeadlineScores) -> HeadlineScores:
    return HeadlineScores(
        auc=scores["auc"],
        auc_interval=scores["auc_interval"],
        auc_late=scores["auc_late"],
        log_loss=scores["log_loss"],
        ic=scores.get("ic", {}),
        ic_interval=scores.get("ic_interval", {}),
        ic_late=scores.get("ic_late", {}),
    )
