"""Scores per horizon, for the model and in the same way for each baseline."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from leadline.data.labels import Labeller, Labels
from leadline.data.market import DAY_NS, NANO, Ints, Market, Mask, iso
from leadline.forecast.blocks import Estimate, auc, auc_estimate, block_of_event
from leadline.forecast.inference import Floats, per_event
from leadline.forecast.linear import MOVE, RISE, log_losses, outcomes
from leadline.forecast.model import Model
from leadline.forecast.verdict import compare, late_caveat, sentence
from leadline.runtime.settings import duration_ns

FORMAT_VERSION = 1
_CALIBRATION_BINS = 10
_LEAST_EVENTS_A_DAY = 100


def score(
    model: Model, market: Market, features: Floats, terms: Floats, first: int, skipped: slice, latency: str
) -> dict[str, Any]:
    """Score the events from `first` on, which `terms` covers, except for the range `skipped`."""
    events: Ints | range = range(max(skipped.stop, first), len(market))
    scored: Ints | slice = slice(events[0] - first, None) if events else slice(0)
    if first < skipped.start:
        events = np.r_[first : skipped.start, skipped.stop : len(market)]
        scored = events - first
    labeller = Labeller(market, (skipped.start, skipped.stop))
    predictors: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "model": model.combine,
        "logistic": lambda x, term: model.linear(x),
        "imbalance": lambda x, term: model.linear.imbalance(x),
    }
    keys = [str(horizon) for horizon in model.horizons]
    spans = [labeller.span(events, horizon) for horizon in model.horizons]
    labels = [labeller.labels(events, horizon) for horizon in model.horizons]
    late_labels = [labeller.labels(events, horizon, duration_ns(latency)) for horizon in model.horizons]
    durations = [labeller.median_duration_ns(events, horizon) for horizon in model.horizons]
    del labeller
    days = _days(market.ts[first:][scored])

    tables: dict[str, dict[str, dict[str, Any]]] = {}
    estimates: dict[str, dict[str, Estimate | None]] = defaultdict(dict)
    late_estimates: dict[str, dict[str, Estimate | None]] = defaultdict(dict)
    for name, predict in predictors.items():
        tables[name] = defaultdict(dict)
        for h, (key, span) in enumerate(zip(keys, spans, strict=True)):
            # One horizon at a time: on a month of events, all of them at once would not fit in memory.
            logits = per_event(partial(_one_horizon, predict, h), model.device, features[first:], terms)[scored]
            rise, move = logits[:, RISE], logits[:, MOVE]
            estimates[key][name], row = _output_scores(rise, *outcomes(labels[h], RISE), span)
            known, happened = outcomes(late_labels[h], RISE)
            late = late_estimates[key][name] = auc_estimate(rise[known], happened, block_of_event(known, span))
            row["auc_late"] = late.value if late else None
            row["auc_by_day"] = {day: rise_auc(rise[own], labels[h][own]) for day, own in days.items()}
            moves = _output_scores(move, *outcomes(labels[h], MOVE), span)[1]
            for column, value in (row | {f"move_{column}": value for column, value in moves.items()}).items():
                tables[name][column][key] = value

    comparison = {key: compare(estimates[key], len(keys)) for key in keys}
    for key in keys:
        comparison[key]["result_late"] = compare(late_estimates[key], len(keys))["result"]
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
        "moves": {key: int(outcomes(own, RISE)[0].sum()) for key, own in zip(keys, labels, strict=True)},
        **tables.pop("model"),
        "baselines": {name: dict(table) for name, table in tables.items()},
        "comparison": comparison,
    }


def rise_auc(logits: Floats, labels: Labels) -> float | None:
    known, happened = outcomes(labels, RISE)
    return auc(logits[known], happened)


def _days(ts: Ints) -> dict[str, slice]:
    """The events of each UTC day that has enough for a score."""
    numbers = np.arange(ts[0] // DAY_NS, ts[-1] // DAY_NS + 2)
    bounds = np.searchsorted(ts, numbers * DAY_NS)
    enough = np.flatnonzero(np.diff(bounds) >= _LEAST_EVENTS_A_DAY)
    return {str(np.datetime64(int(numbers[day]), "D")): slice(bounds[day], bounds[day + 1]) for day in enough}


def _one_horizon(predict: Callable[[Tensor, Tensor], Tensor], h: int, features: Tensor, term: Tensor) -> Tensor:
    return predict(features, term)[:, h]


def _output_scores(logits: Floats, known: Mask, happened: Mask, span: int) -> tuple[Estimate | None, dict[str, Any]]:
    logits = logits[known]
    estimate = auc_estimate(logits, happened, block_of_event(known, span))
    interval = estimate.interval() if estimate else None
    bins = _calibration(logits, happened)
    misses = [row["events"] * abs(row["forecast"] - row["observed"]) for row in bins]
    return estimate, {
        "auc": estimate.value if estimate else None,
        "auc_interval": np.clip(interval, 0, 1).tolist() if interval else None,
        "log_loss": float(log_losses(logits, happened).mean()) if bins else None,
        "calibration_error": sum(misses) / len(logits) if bins else None,
        "calibration": bins,
    }


def _calibration(logits: Floats, happened: Mask) -> list[dict[str, Any]]:
    """Mean forecast against the observed share, in bins of about equal size."""
    from scipy.special import expit

    if not len(logits):
        return []
    which = np.searchsorted(np.quantile(logits, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS), logits)
    totals = zip(*(np.bincount(which, weights) for weights in (None, expit(logits), happened)), strict=True)
    return [{"events": int(n), "forecast": float(p / n), "observed": float(hits / n)} for n, p, hits in totals if n]
