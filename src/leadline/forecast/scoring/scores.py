"""Scores per horizon, for the model and in the same way for each baseline."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import DAY_NS, NANO, Ints, Market, iso
from leadline.features.labels import Labeller
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.config import ForecastConfig
from leadline.forecast.inference import Logits
from leadline.forecast.scoring.bootstrap import (
    Estimate,
    Outcomes,
    auc,
    auc_estimate,
    bin_edges,
    group_sums,
    sort_values,
)
from leadline.forecast.scoring.verdict import compare, late_caveat, mark_in_sample, sentence
from leadline.runs.metrics import ByHorizon, CalibrationBin, ForecastScores, ModelScores, ValidationScores
from leadline.runs.settings import duration_ns
from leadline.runtime.transfers import to_device

FORMAT_VERSION = 1
BASELINES = "logistic", "imbalance"
_SCORED = "model", *BASELINES
_CALIBRATION_BINS = 10
_MIN_EVENTS_PER_DAY = 100


class _OutputScores(NamedTuple):
    """The scores of one output at one horizon."""

    events: int  # that have an outcome
    auc: Estimate | None
    auc_interval: list[float] | None
    log_loss: float | None
    calibration_error: float | None
    calibration: list[CalibrationBin]
    auc_by_day: dict[str, float | None]


def score(logits: Logits, market: Market, first: int, skipped: slice, config: ForecastConfig) -> ForecastScores:
    """Scores the events from `first` on, which `logits` covers, except for the range `skipped`."""
    market, horizons, latency = market.window(first, len(market)), logits.model.horizons, config.score.latency
    start, stop = max(skipped.start - first, 0), max(skipped.stop - first, 0)
    scored: Ints | slice = np.r_[:start, stop : len(market)] if start else slice(stop, None)
    events = range(len(market))[scored] if isinstance(scored, slice) else scored
    logits, labeller = logits[scored], Labeller(market, (start, stop))
    labels = to_device(labeller.labels(events, horizons), logits.outputs.device)
    late_labels = to_device(labeller.labels(events, horizons, duration_ns(latency)), logits.outputs.device)
    days = _day_bounds(market.ts[scored])

    up, late, move, comparison, seconds = {}, {}, {}, {}, {}
    for h, horizon in enumerate(horizons):
        # One set of outcomes at a time, since each is as large as four logits.
        key, span = str(horizon), labeller.span(events, horizon)
        up[key] = _score_output(logits, h, Outcomes(labels[:, h], UP_OUTPUT, span), days)
        late[key] = _auc_estimates(logits, h, Outcomes(late_labels[:, h], UP_OUTPUT, span))
        move[key] = _score_output(logits, h, Outcomes(labels[:, h], MOVE_OUTPUT, span), {})
        comparison[key] = compare({name: scores.auc for name, scores in up[key].items()}, late[key], len(horizons))
        median_ns = labeller.median_duration_ns(events, horizon)
        seconds[key] = None if median_ns is None else median_ns / NANO

    scores: ForecastScores = {
        "format_version": FORMAT_VERSION,
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "summary": sentence(comparison, market.synthetic) + late_caveat(comparison, latency),
        "events": len(events),
        "start": iso(market.ts[events[0]]),
        "end": iso(market.ts[events[-1]]),
        "horizons": list(horizons),
        "latency": latency,
        "median_seconds": seconds,
        "moves": {key: up[key]["model"].events for key in up},
        **_tabulate("model", up, late, move),
        "baselines": {name: _tabulate(name, up, late, move) for name in BASELINES},
        "comparison": comparison,
        "tuned_until": None,
    }
    mark_in_sample(scores, config.tuned)
    return scores


def validation_scores(logits: Logits, name: str, labels: Tensor) -> ValidationScores:
    """Returns the main scores of the model or a baseline, with no intervals."""
    scores: ValidationScores = {"auc": {}, "log_loss": {}, "move_log_loss": {}}
    for h, (horizon, span) in enumerate(logits.model.spans.items()):
        for losses, output in (scores["log_loss"], UP_OUTPUT), (scores["move_log_loss"], MOVE_OUTPUT):
            outcomes = Outcomes(labels[:, h], output, span)
            known = logits.of(name, h, output)[outcomes.events]
            losses[str(horizon)] = outcomes.log_loss(known)
            if output == UP_OUTPUT:
                scores["auc"][str(horizon)] = auc(known, outcomes.happened)
    return scores


def _tabulate(
    name: str,
    up: ByHorizon[dict[str, _OutputScores]],
    late: ByHorizon[dict[str, Estimate | None]],
    move: ByHorizon[dict[str, _OutputScores]],
) -> ModelScores:
    """Returns the scores of the model or a baseline, keyed first by score and then by horizon."""
    return {
        "auc": {key: _value(up[key][name].auc) for key in up},
        "auc_interval": {key: up[key][name].auc_interval for key in up},
        "log_loss": {key: up[key][name].log_loss for key in up},
        "calibration_error": {key: up[key][name].calibration_error for key in up},
        "calibration": {key: up[key][name].calibration for key in up},
        "auc_by_day": {key: up[key][name].auc_by_day for key in up},
        "auc_late": {key: _value(late[key][name]) for key in late},
        "move_auc": {key: _value(move[key][name].auc) for key in move},
        "move_auc_interval": {key: move[key][name].auc_interval for key in move},
        "move_log_loss": {key: move[key][name].log_loss for key in move},
        "move_calibration_error": {key: move[key][name].calibration_error for key in move},
        "move_calibration": {key: move[key][name].calibration for key in move},
    }


def _value(estimate: Estimate | None) -> float | None:
    return estimate.value if estimate else None


def _auc_estimates(logits: Logits, h: int, outcomes: Outcomes) -> dict[str, Estimate | None]:
    return {
        name: auc_estimate(logits.of(name, h, outcomes.output)[outcomes.events], outcomes.happened, outcomes.block)
        for name in _SCORED
    }


def _score_output(logits: Logits, h: int, outcomes: Outcomes, days: dict[str, list[int]]) -> dict[str, _OutputScores]:
    day_bounds = torch.searchsorted(outcomes.events, outcomes.events.new_tensor(list(days.values()))).tolist()
    scores = {}
    for name in _SCORED:
        known, happened = logits.of(name, h, outcomes.output)[outcomes.events], outcomes.happened
        estimate = auc_estimate(known, happened, outcomes.block)
        interval = estimate.interval() if estimate else None
        bins = _calibration(known, happened)
        errors = [row["events"] * abs(row["forecast"] - row["observed"]) for row in bins]
        scores[name] = _OutputScores(
            events=len(known),
            auc=estimate,
            auc_interval=np.clip(interval, 0, 1).tolist() if interval else None,
            log_loss=outcomes.log_loss(known) if bins else None,
            calibration_error=sum(errors) / len(known) if bins else None,
            calibration=bins,
            auc_by_day={day: auc(known[a:b], happened[a:b]) for day, (a, b) in zip(days, day_bounds, strict=True)},
        )
    return scores


def _day_bounds(ts: Ints) -> dict[str, list[int]]:
    """Returns where each UTC day that has enough events for a score starts and stops."""
    numbers = np.arange(ts[0] // DAY_NS, ts[-1] // DAY_NS + 2)
    bounds = np.searchsorted(ts, numbers * DAY_NS)
    enough = np.flatnonzero(np.diff(bounds) >= _MIN_EVENTS_PER_DAY)
    return {str(np.datetime64(int(numbers[day]), "D")): bounds[day : day + 2].tolist() for day in enough}


def _calibration(logits: Tensor, happened: Tensor) -> list[CalibrationBin]:
    """Returns the mean forecast and the observed frequency, in bins of about equal size."""
    if not len(logits):
        return []
    ordered = sort_values(logits)
    edges = torch.cat([bin_edges(ordered, _CALIBRATION_BINS), ordered[-1:]])
    sizes, positives = (
        torch.searchsorted(values, edges, right=True).diff(prepend=edges.new_zeros(1, dtype=torch.int64))
        for values in (ordered, sort_values(logits[happened]))
    )
    totals = zip(sizes.tolist(), group_sums(ordered.sigmoid(), sizes).tolist(), positives.tolist(), strict=True)
    return [{"events": n, "forecast": forecast / n, "observed": hits / n} for n, forecast, hits in totals if n]
