"""What follows fitting: factors and expected moves from the validation part, and only then the test part's scores."""

from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Market
from leadline.features.extra import extra_of
from leadline.features.labels import Labeller
from leadline.features.leaks import joint_leak, likely_leaks
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT, signed_probability_of, subsample
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.forecaster import ExpectedMoveFit, ForecastRun
from leadline.forecast.inference import Logits, predict_logits
from leadline.forecast.predictor import FitResult, ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.scoring.importance import feature_importance
from leadline.forecast.scoring.scores import (
    Outcomes,
    add_leaks,
    auc,
    score,
    shrunk_slope,
    standard_error,
    validation_scores,
)
from leadline.runs.schemas import ByOutput, ForecastMetrics
from leadline.runs.settings import duration_ns
from leadline.runtime.transfers import to_device

_CANDIDATE_FACTORS = [tenths / 10 for tenths in range(11)]
_MAX_FITTED_EVENTS = 500_000


def score_holdout(
    model: ForecastModel,
    fit: FitResult,
    market: Market,
    data: Dataset,
    config: ForecastConfig,
    provenance: Provenance,
    *,
    is_fold: bool = False,
) -> ForecastRun:
    """Returns the finished run. One pass of the model serves both parts. A fold's run needs fewer scores."""
    validation = data.split.validation
    logits = predict_logits(model, data.features, data.resets, validation.start)
    validation_events = validation.stop - validation.start
    on_validation, on_test = logits[:validation_events], logits[validation_events:]
    labels = to_device(data.labels[validation], logits.outputs.device)
    if fit.factors is not None:
        model.factors.copy_(fit.factors)
    elif model.predictor.is_residual:
        model.factors.copy_(choose_factors(on_validation.logistic, on_validation.outputs, labels, data.spans.values()))
    expected_move = fit_expected_moves(market, data, on_validation, duration_ns(config.score.latency))

    metrics: ForecastMetrics = {
        **score(on_test, market, data.split.test.start, slice(0, 0), config, with_ic=not is_fold),
        "validation": {
            **validation_scores(on_validation, "model", labels),
            "baselines": {
                name: validation_scores(on_validation, name, labels) for name in logits.baselines if name != "imbalance"
            },
            "seen": provenance.training_events(market).stop > validation.start,
        },
        "expected_move": asdict(expected_move),
        "factors": by_output(model.factors, list(map(str, data.horizons))),
        "parameters": fit.parameters + (model.baselines.parameter_count() if model.predictor.is_residual else 0),
        "parts": data.split.described(market.ts),
        "training": fit.details.get("training"),
        "time_constants": fit.details.get("time_constants"),
        "routing": fit.details.get("routing"),
        "gate": fit.details.get("gate"),
        "init": config.train.init,
        "members": fit.details.get("members"),
        "degraded": fit.details.get("degraded", []),
        "model": fit.name,
        "extra_features": [column.name for column in extra_of(data.feature_set)],
        "importance": {} if is_fold else feature_importance(model, data),
    }
    own, parts = metrics["extra_features"], (data.split.test, slice(0, data.split.test.start))
    leaks = {leak["feature"]: leak for part in parts for leak in likely_leaks(market, part, data.horizons, own)}
    add_leaks(metrics, list(leaks.values()) or joint_leak(market, data.split.test, metrics["auc"] if own else {}))
    return ForecastRun(model, config, provenance, expected_move, metrics, fit.telemetry)


def by_output(values: Tensor, keys: list[str]) -> ByOutput:
    """Returns [horizons, 2] as metrics.json holds it."""
    up = {key: round(float(values[h, UP_OUTPUT]), 3) for h, key in enumerate(keys)}
    move = {key: round(float(values[h, MOVE_OUTPUT]), 3) for h, key in enumerate(keys)}
    return {"up": up, "move": move}


def choose_factors(baseline: Tensor, residuals: Tensor, labels: Tensor, spans: Iterable[int]) -> Tensor:
    """Returns how much of each residual logit to use, since early stopping alone does not protect long horizons.

    The logits are [horizons, 2, events], the labels [events, horizons], and the result [horizons, 2].
    """
    factors = torch.zeros(baseline.shape[:2])
    for h, span in enumerate(spans):
        for output in (UP_OUTPUT, MOVE_OUTPUT):
            outcomes = Outcomes(labels[:, h], output, span)
            known = h, output, outcomes.events
            factors[h, output] = _best_factor(baseline[known], residuals[known], outcomes)
    return factors


def _best_factor(baseline: Tensor, residual: Tensor, outcomes: Outcomes) -> float:
    """Returns the factor with the lowest validation loss, or zero unless its gain exceeds its standard error.

    A factor that lowers the AUC is passed over: it would buy calibration with a worse ranking.
    """
    by_loss = sorted(_CANDIDATE_FACTORS, key=lambda factor: outcomes.log_loss(baseline + factor * residual))
    min_auc = auc(baseline, outcomes.happened) or 0
    keeps_auc = (factor for factor in by_loss if (auc(baseline + factor * residual, outcomes.happened) or 0) >= min_auc)
    best = next(keeps_auc, 0.0)
    gains = outcomes.losses(baseline) - outcomes.losses(baseline + best * residual)
    return best if gains.mean(dtype=torch.float64) > standard_error(gains, outcomes.block) else 0.0


def fit_expected_moves(market: Market, data: Dataset, logits: Logits, latency_ns: int) -> ExpectedMoveFit:
    """Fits the move that is left once an order has arrived, by least squares on the validation part's logits."""
    market = market.window(*data.split.cuts)
    rows, labeller = subsample(slice(0, len(market)), _MAX_FITTED_EVENTS), Labeller(market)
    events, logits = range(len(market))[rows], logits[rows]
    fit = ExpectedMoveFit({}, {})
    for h, (horizon, span) in enumerate(data.spans.items()):
        probabilities = torch.stack([logits.of("model", h, output) for output in (UP_OUTPUT, MOVE_OUTPUT)], 1).sigmoid()
        moves, known = labeller.moves(events, horizon, latency_ns)
        moves = moves * (market.instrument.tick_nanos / data.tick_nanos)
        signed = signed_probability_of(probabilities).cpu().numpy()[known].astype(np.float64)
        slope = shrunk_slope(signed, moves, known, -(-span // rows.step))
        fit.ticks_per_lean[str(horizon)] = slope
        fit.typical_ticks[str(horizon)] = slope * float(np.mean(signed * signed)) ** 0.5 if slope else 0.0
    return fit
