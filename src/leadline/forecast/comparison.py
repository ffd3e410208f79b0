"""Finished runs side by side, from their stored scores. It needs neither their data nor PyTorch."""

from collections.abc import Sequence
from typing import Any

from leadline.runs.folder import RunFolder
from leadline.runtime.errors import LeadlineError, warn
from leadline.runtime.files import parsing

FORMAT_VERSION = 1
_SHOWN = "model", "symbol", "synthetic", "parameters", "horizons", "latency", "median_seconds", "degraded"
_CAUTIONS = "validation", "tuned_until"
_RESULTS = "result", "result_late"
_SCORES = "auc", "auc_interval", "auc_late", "log_loss"


def compare_runs(folders: Sequence[RunFolder]) -> dict[str, Any]:
    """What `leadline compare --json` prints."""
    runs: dict[str, Any] = {}
    tests = []
    for folder in folders:
        folder.require_finished()
        manifest, metrics = folder.read_manifest(), folder.read_metrics()
        if folder.kind != "forecaster":
            raise LeadlineError(f"{folder.path} is a run of the kind {folder.kind!r}, and compare takes forecasters.")
        if str(folder.path) in runs:
            raise LeadlineError(f"{folder.path} is named twice.")
        with parsing(folder.metrics):
            tests.append((manifest["data"]["events_sha256"], metrics["parts"]))
            runs[str(folder.path)] = {key: metrics[key] for key in (*_SHOWN, *_CAUTIONS, *_SCORES)} | {
                **{name: {key: row[name] for key, row in metrics["comparison"].items()} for name in _RESULTS},
                "auc_gain": {key: row["auc_gain"].get("logistic") for key, row in metrics["comparison"].items()},
                "baselines": {name: {key: own[key] for key in _SCORES} for name, own in metrics["baselines"].items()},
                "validation_losses": [
                    [row["step"], row["validation_loss"] - row["logistic_validation_loss"]]
                    for row in folder.read_telemetry()
                    if "validation_loss" in row
                ],
            }
    alike = all(test == tests[0] for test in tests)
    if not alike:
        warn("These runs differ in their data or its split, so compare each with its own baselines only.")
    for name in [name for name, run in runs.items() if run["validation"]["seen"]]:
        warn(f"{name} started from a run that was trained on some of its validation part, so that score is too high.")
    for name in [name for name, run in runs.items() if run["tuned_until"]]:
        warn(f"{name} has settings that were tuned on some of its test part, so its test scores are too high.")
    seconds = {key: own or 0 for run in reversed(runs.values()) for key, own in run["median_seconds"].items()}
    horizons = sorted(
        dict.fromkeys(str(own) for run in runs.values() for own in run["horizons"]), key=seconds.__getitem__
    )
    return {"format_version": FORMAT_VERSION, "same_data": alike, "horizons": horizons, "runs": runs}
