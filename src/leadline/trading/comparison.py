"""Finished agents and backtests side by side, from their stored results."""

import json
from collections.abc import Sequence
from typing import cast

from leadline.runs.folder import RunFolder
from leadline.runs.schemas import BacktestCharts, BacktestMetrics, TradingComparison
from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError

FORMAT_VERSION = 1


def compare_trading(folders: Sequence[RunFolder]) -> tuple[TradingComparison, dict[str, BacktestCharts]]:
    """Returns the comparison, and each run's curves."""
    runs, charts, spans, costs = dict[str, BacktestMetrics](), {}, set(), []
    for folder in folders:
        folder.require_finished()
        if (name := str(folder.path)) in runs:
            raise LeadlineError(f"{name} is named twice.")
        with parsing(folder.metrics):
            metrics = runs[name] = cast(BacktestMetrics, folder.read_metrics())
            spans.add((metrics["symbol"], metrics["events"], metrics["start"], metrics["end"]))
            costs.append(metrics["costs"])
        with parsing(folder.charts):
            charts[name] = json.loads(folder.charts.read_bytes())
    same_costs = all(own == costs[0] for own in costs)
    return {
        "format_version": FORMAT_VERSION,
        "same_data": len(spans) == 1,
        "same_costs": same_costs,
        "runs": runs,
    }, charts
