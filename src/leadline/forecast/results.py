"""From a trained model to a finished run: the last choices on validation, the scores, and the files."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import Market
from leadline.forecast.baselines import MOVE, RISE, thinned
from leadline.forecast.bootstrap import Outcomes, auc
from leadline.forecast.config import ForecastConfig
from leadline.forecast.controllers.dead_buckets import COPY
from leadline.forecast.controllers.routing import describe_routing
from leadline.forecast.dataset import Dataset
from leadline.forecast.expected_move import ExpectedMoveFit, fit_expected_moves
from leadline.forecast.factors import choose_factors
from leadline.forecast.inference import Floats
from leadline.forecast.logits import Logits, run_logits
from leadline.forecast.model import ForecastModel
from leadline.forecast.plan import TrainingPlan
from leadline.forecast.provenance import Provenance
from leadline.forecast.scores import score
from leadline.forecast.stored import ForecastRun
from leadline.forecast.trainer import ForecastTrainerState
from leadline.report.forecast import forecast_report
from leadline.runs import formats
from leadline.runs.folder import RunFolder
from leadline.runs.settings import duration_ns
from leadline.runs.tensors import save_tensors
from leadline.runtime.files import write_text
from leadline.runtime.transfers import to_device


def final_scores(
    model: ForecastModel,
    market: Market,
    data: Dataset,
    provenance: Provenance,
    latency: str,
    *,
    fit_factors: bool,
) -> tuple[dict[str, Any], ExpectedMoveFit]:
    """Choose the factors on the validation part. Only then look at the test part."""
    validation, test_start = data.split.validation, data.split.test.start
    logits = run_logits(model, data.features, data.resets, validation.start)
    early, labels = logits[: test_start - validation.start], to_device(data.labels[validation], logits.top.device)
    if fit_factors:
        model.factors.copy_(choose_factors(early.linear, early.terms, labels, data.spans.values()))
    on_validation = _brief_scores(early, "model", labels)
    on_validation["baselines"] = {"logistic": _brief_scores(early, "logistic", labels)}
    on_validation["seen"] = provenance.training_events(market).stop > validation.start
    expected = fit_expected_moves(market, data, early, duration_ns(latency))

    metrics = score(logits[test_start - validation.start :], market, test_start, slice(0, 0), latency) | {
        "validation": on_validation,
        "expected_move": asdict(expected),
        "factors": by_output(model.factors.cpu().numpy(), list(map(str, data.horizons))),
        "parameters": sum(own.numel() for own in model.parameters()) + _linear_parameters(model),
        "parts": data.split.described(market.ts),
    }
    return metrics, expected


def by_output(values: Floats, keys: list[str]) -> dict[str, dict[str, float]]:
    """[horizons, 2] as `metrics.json` holds it."""
    return {
        name: {key: round(float(values[h, output]), 3) for h, key in enumerate(keys)}
        for name, output in (("up", RISE), ("move", MOVE))
    }


def _linear_parameters(model: ForecastModel) -> int:
    """Each feature serves one output, and only the move has an intercept."""
    horizons, _, features = model.linear.weight.shape
    return horizons * (features + 1)


def _brief_scores(logits: Logits, predictor: str, labels: Tensor) -> dict[str, Any]:
    scores: dict[str, Any] = {"auc": {}, "log_loss": {}, "move_log_loss": {}}
    for h, (horizon, span) in enumerate(logits.model.spans.items()):
        for name, output in ("log_loss", RISE), ("move_log_loss", MOVE):
            known = Outcomes(labels[:, h], output, span)
            own = logits.of(predictor, h, output)[known.events]
            scores[name][str(horizon)] = known.log_loss(own)
            if output == RISE:
                scores["auc"][str(horizon)] = auc(own, known.happened)
    return scores


def describe_training(
    model: ForecastModel,
    data: Dataset,
    plan: TrainingPlan,
    config: ForecastConfig,
    history: ForecastTrainerState,
    signals: Mapping[str, Tensor],
) -> dict[str, Any]:
    """What `metrics.json` says of a trained network."""
    (network,), keys = model.networks, [str(horizon) for horizon in data.horizons]
    remedies = signals["remedies"].tolist() if "remedies" in signals else [0] * len(keys)
    facts: dict[str, Any] = {
        "training": {
            "device": model.device.type,
            "plan": asdict(plan),
            "controllers": [name for name, value in config.controllers if value is True],
            "updates": history.steps,
            "lifetime_updates": int(signals["lifetime_updates"]),
            "skipped_steps": history.skipped,
            "best_update": history.best_update,
            "validation_loss": history.best_loss,
            "logistic_validation_loss": history.logistic_loss,
        },
        "time_constants": network.trunk.cfc.log_tau.exp().tolist() if network.trunk.cfc else None,
        "routing": describe_routing(signals, keys),
        "degraded": [key for key, count in zip(keys, remedies, strict=True) if count == COPY],
    }
    sample = data.features[thinned(data.split.validation, 20_000)]
    with torch.no_grad():
        weights = network.trunk.feature_weights(network.scaler(torch.tensor(sample, device=model.device)))
    if weights is not None:
        means = weights.cpu().numpy().mean(axis=0, dtype=np.float64).tolist()
        facts["gate"] = dict(zip(data.feature_set.names, means, strict=True))
    return facts


def blank_facts() -> dict[str, Any]:
    """The keys that not every run has a value for."""
    return dict.fromkeys(["training", "time_constants", "routing", "gate", "init", "members"]) | {"degraded": []}


def save_run(folder: RunFolder, run: ForecastRun) -> None:
    folder.replace_earlier_run()
    if not folder.telemetry.exists():
        write_text(folder.telemetry, "")
    save_tensors(folder.model, formats.MODEL, run.tensors(), {"expected_move": asdict(run.expected_move)})
    folder.finish(forecast_report(run.metrics, folder.read_telemetry()), run.metrics)
