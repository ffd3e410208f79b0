"""Scores per horizon, for the model and in the same way for each baseline."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import DAY_NS, NANO, Ints, Market, iso
from leadline.features.labels import Labeller
from leadline.forecast.baselines import MOVE, RISE
from leadline.forecast.bootstrap import Estimate, Outcomes, auc, auc_estimate, cuts, in_order, run_sums
from leadline.forecast.logits import PREDICTORS, Logits
from leadline.forecast.verdict import compare, late_caveat, sentence
from leadline.runs.settings import duration_ns
from leadline.runtime.transfers import to_device

FORMAT_VERSION = 1
_CALIBRATION_BINS = 10
_MIN_EVENTS_A_DAY = 100


def score(logits: Logits, market: Market, first: int, skipped: slice, latency: str) -> dict[str, Any]:
    """Score the events from `first` on, which `logits` covers, except for the range `skipped`."""
    market, model = market.window(first, len(market)), logits.model
    start, stop = (max(own - first, 0) for own in (skipped.start, skipped.stop))
    scored: Ints | slice = np.r_[:start, stop : len(market)] if start else slice(stop, None)
    events = range(len(market))[scored] if isinstance(scored, slice) else scored
    logits, labeller, keys = logits[scored], Labeller(market, (start, stop)), list(map(str, model.horizons))
    labels, late_labels = (
        to_device(labeller.labels(events, model.horizons, own), logits.top.device) for own in (0, duration_ns(latency))
    )
    durations = [labeller.median_duration_ns(events, horizon) for horizon in model.horizons]
    days, moves, comparison = _days(market.ts[scored]), {}, {}

    tables: dict[str, dict[str, dict[str, Any]]] = {name: defaultdict(dict) for name in PREDICTORS}
    for h, key in enumerate(keys):
        # One set of outcomes at a time, since each is as large as four logits.
        span = labeller.span(events, model.horizons[h])
        moves[key], estimates, rows = _rise_scores(logits, h, Outcomes(labels[:, h], RISE, span), days)
        late = _late_estimates(logits, h, Outcomes(late_labels[:, h], RISE, span))
        moved = _move_scores(logits, h, Outcomes(labels[:, h], MOVE, span))
        comparison[key] = compare(estimates, len(keys)) | {"result_late": compare(late, len(keys))["result"]}
        for name, own in late.items():
            for column, value in (rows[name] | {"auc_late": own.value if own else None} | moved[name]).items():
                tables[name][column][key] = value

    return {
        "format_version": FORMAT_VERSION,
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "summary": sentence(comparison, market.synthetic) + late_caveat(comparison, latency),
        "events": len(events),
        "start": iso(market.ts[events[0]]),
        "end": iso(market.ts[events[-1]]),
        "horizons": list(model.horizons),
        "latency": latency,
        "median_seconds": {key: None if ns is None else ns / NANO for key, ns in zip(keys, durations, strict=True)},
        "moves": moves,
        **tables.pop("model"),
        "baselines": {name: dict(table) for name, table in tables.items()},
        "comparison": comparison,
    }


def _rise_scores(
    logits: Logits, h: int, known: Outcomes, days: dict[str, list[int]]
) -> tuple[int, dict[str, Estimate | None], dict[str, dict[str, Any]]]:
    """How many events moved, and each predictor's AUC and columns."""
    estimates, rows = {}, {}
    for name in PREDICTORS:
        rise = logits.of(name, h, RISE)[known.events]
        estimates[name], rows[name] = _output_scores(rise, known)
        rows[name]["auc_by_day"] = _by_day(rise, known, days)
    return len(known.events), estimates, rows


def _late_estimates(logits: Logits, h: int, known: Outcomes) -> dict[str, Estimate | None]:
    return {
        name: auc_estimate(logits.of(name, h, RISE)[known.events], known.happened, known.block) for name in PREDICTORS
    }


def _move_scores(logits: Logits, h: int, known: Outcomes) -> dict[str, dict[str, Any]]:
    rows = {name: _output_scores(logits.of(name, h, MOVE)[known.events], known)[1] for name in PREDICTORS}
    return {name: {f"move_{column}": value for column, value in row.items()} for name, row in rows.items()}


def _days(ts: Ints) -> dict[str, list[int]]:
    """Where each UTC day that has enough events for a score starts and stops."""
    numbers = np.arange(ts[0] // DAY_NS, ts[-1] // DAY_NS + 2)
    bounds = np.searchsorted(ts, numbers * DAY_NS)
    enough = np.flatnonzero(np.diff(bounds) >= _MIN_EVENTS_A_DAY)
    return {str(np.datetime64(int(numbers[day]), "D")): bounds[day : day + 2].tolist() for day in enough}


def _by_day(logits: Tensor, known: Outcomes, days: dict[str, list[int]]) -> dict[str, float | None]:
    bounds = torch.searchsorted(known.events, known.events.new_tensor(list(days.values()))).tolist()
    return {day: auc(logits[a:b], known.happened[a:b]) for day, (a, b) in zip(days, bounds, strict=True)}


def _output_scores(logits: Tensor, known: Outcomes) -> tuple[Estimate | None, dict[str, Any]]:
    estimate = auc_estimate(logits, known.happened, known.block)
    interval = estimate.interval() if estimate else None
    bins = _calibration(logits, known.happened)
    misses = [row["events"] * abs(row["forecast"] - row["observed"]) for row in bins]
    return estimate, {
        "auc": estimate.value if estimate else None,
        "auc_interval": np.clip(interval, 0, 1).tolist() if interval else None,
        "log_loss": known.log_loss(logits) if bins else None,
        "calibration_error": sum(misses) / len(logits) if bins else None,
        "calibration": bins,
    }


def _calibration(logits: Tensor, happened: Tensor) -> list[dict[str, Any]]:
    """Mean forecast against the observed share, in bins of about equal size."""
    if not len(logits):
        return []
    ordered = in_order(logits)
    tops = torch.cat([cuts(ordered, _CALIBRATION_BINS), ordered[-1:]])
    sizes, hits = (
        torch.searchsorted(own, tops, right=True).diff(prepend=tops.new_zeros(1, dtype=torch.int64))
        for own in (ordered, in_order(logits[happened]))
    )
    totals = zip(sizes.tolist(), run_sums(ordered.sigmoid(), sizes).tolist(), hits.tolist(), strict=True)
    return [{"events": n, "forecast": p / n, "observed": seen / n} for n, p, seen in totals if n]
