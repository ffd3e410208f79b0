"""What follows fitting: the last choices on the validation part, and only then the scores on the test part."""

from collections.abc import Iterable
from dataclasses import asdict

import torch
from torch import Tensor

from leadline.data.market import Market
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.expected_move import fit_expected_moves
from leadline.forecast.forecaster import ForecastRun
from leadline.forecast.inference import predict_logits
from leadline.forecast.predictor import FitResult, ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.scoring.bootstrap import Outcomes, auc, standard_error
from leadline.forecast.scoring.scores import score, validation_scores
from leadline.runs.metrics import ByOutput, ForecastMetrics
from leadline.runs.settings import duration_ns
from leadline.runtime.transfers import to_device

_CANDIDATE_FACTORS = [tenths / 10 for tenths in range(11)]


def score_holdout(
    model: ForecastModel,
    fit: FitResult,
    market: Market,
    data: Dataset,
    config: ForecastConfig,
    provenance: Provenance,
    *,
    fit_factors: bool,
) -> ForecastRun:
    """Returns the finished run. One pass of the model serves both the validation and the test part."""
    validation = data.split.validation
    logits = predict_logits(model, data.features, data.resets, validation.start)
    validation_events = validation.stop - validation.start
    on_validation, on_test = logits[:validation_events], logits[validation_events:]
    labels = to_device(data.labels[validation], logits.outputs.device)
    if fit_factors:
        model.factors.copy_(choose_factors(on_validation.logistic, on_validation.outputs, labels, data.spans.values()))
    expected_move = fit_expected_moves(market, data, on_validation, duration_ns(config.score.latency))

    metrics: ForecastMetrics = {
        **score(on_test, market, data.split.test.start, slice(0, 0), config),
        "validation": {
            **validation_scores(on_validation, "model", labels),
            "baselines": {"logistic": validation_scores(on_validation, "logistic", labels)},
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
    }
    return ForecastRun(model, config, provenance, expected_move, metrics, fit.telemetry)


def by_output(values: Tensor, keys: list[str]) -> ByOutput:
    """Returns [horizons, 2] as metrics.json holds it."""
    up, move = (
        {key: round(value, 3) for key, value in zip(keys, values[:, output].tolist(), strict=True)}
        for output in (UP_OUTPUT, MOVE_OUTPUT)
    )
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
