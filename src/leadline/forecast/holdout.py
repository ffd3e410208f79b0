"""What follows fitting: calibration on the validation part, and only then the test part's scores."""

from collections.abc import Sequence
from dataclasses import asdict

from torch import Tensor

from leadline.features.extra import extra_of
from leadline.features.leaks import joint_leak, likely_leaks
from leadline.forecast.calibration import MAX_FITTED_EVENTS, ValidationSample, calibrate
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.inference import Logits, predict_logits
from leadline.forecast.outputs import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.pooling import Pool
from leadline.forecast.predictor import FitResult, ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.run import ForecastRun
from leadline.forecast.scoring import pooled
from leadline.forecast.scoring.importance import feature_importance
from leadline.forecast.scoring.scores import add_leaks, score, validation_scores
from leadline.runs.schemas import ByOutput, ForecastMetrics, ForecastScores, Span


def score_holdout(
    model: ForecastModel,
    fit: FitResult,
    data: Dataset,
    config: ForecastConfig,
    provenance: Provenance,
    *,
    is_fold: bool = False,
) -> ForecastRun:
    """Returns the finished run. One pass of the model serves both parts. A fold's run needs fewer scores."""
    validation = data.split.validation
    logits = predict_logits(model, data.features, data.resets, validation.start)
    calibrate(model, fit, sample := ValidationSample.of(logits, data, MAX_FITTED_EVENTS))
    scores = _test_scores(logits[validation.stop - validation.start :], data, config, is_fold=is_fold)
    is_seen = provenance.training_events(data.market).stop > validation.start
    metrics = _metrics(scores, fit, sample, data, config, data.split.described(data.market.ts), is_seen, is_fold)
    return ForecastRun(model, config, provenance, metrics, fit.telemetry)


def score_pool(
    model: ForecastModel,
    fit: FitResult,
    pool: Pool,
    config: ForecastConfig,
    provenance: Provenance,
    *,
    is_fold: bool = False,
) -> ForecastRun:
    """Like `score_holdout`, an instrument at a time. All share the factors and the expected move's coefficients."""
    count, validated, tested, instruments = len(pool.members), [], [], {}
    for data in map(pool.dataset_of, pool.members):
        known = data.without_test()
        logits = predict_logits(model, known.features, known.resets, data.split.validation.start)
        validated.append(ValidationSample.of(logits, data, -(-pooled.MAX_EVENTS // count)))
    calibrate(model, fit, sample := ValidationSample.joined(validated))
    for data in map(pool.dataset_of, pool.members):
        logits = predict_logits(model, data.features, data.resets, data.split.test.start)
        instruments[data.market.symbol] = _test_scores(logits, data, config, is_fold=is_fold)
        test_part = data.market.window(data.split.test.start, len(data.market))
        tested.append(pooled.ScoredSample.of(logits, test_part, data.latency_ns, -(-pooled.MAX_EVENTS // count)))
    described = [member.split.described(member.market.ts) for member in pool.members]
    parts = {name: _together([own[name] for own in described]) for name in described[0]}
    is_seen = any(provenance.training_events(member.market).stop > member.split.train.stop for member in pool.members)
    metrics = _metrics(pooled.pooled_scores(tested, instruments), fit, sample, pool, config, parts, is_seen, is_fold)
    metrics["instruments"] = instruments
    return ForecastRun(model, config, provenance, metrics, fit.telemetry)


def _together(spans: Sequence[Span]) -> Span:
    start, end = min(span["start"] for span in spans), max(span["end"] for span in spans)
    return {"events": sum(span["events"] for span in spans), "start": start, "end": end}


def _test_scores(logits: Logits, data: Dataset, config: ForecastConfig, *, is_fold: bool) -> ForecastScores:
    market, test = data.market, data.split.test
    scores = score(logits, market, test.start, slice(0, 0), config, with_ic=not is_fold)
    own, parts = [column.name for column in extra_of(data.feature_set)], (test, slice(0, test.start))
    leaks = {leak["feature"]: leak for part in parts for leak in likely_leaks(market, part, data.horizons, own)}
    add_leaks(scores, list(leaks.values()) or joint_leak(market, test, scores["auc"] if own else {}))
    return scores


def _metrics(
    scores: ForecastScores,
    fit: FitResult,
    sample: ValidationSample,
    data: Dataset,
    config: ForecastConfig,
    parts: dict[str, Span],
    validation_was_seen: bool,
    is_fold: bool,
) -> ForecastMetrics:
    logits, model = sample.logits, sample.logits.model
    baselines = [name for name in logits.baselines if name != "imbalance"]
    return {
        **scores,
        "validation": {
            **validation_scores(logits, "model", sample.labels),
            "baselines": {name: validation_scores(logits, name, sample.labels) for name in baselines},
            "seen": validation_was_seen,
        },
        "expected_move": asdict(model.expected_move),
        "factors": by_output(model.factors, list(map(str, data.horizons))),
        "parameters": fit.parameters + (model.baselines.parameter_count() if model.predictor.is_residual else 0),
        "parts": parts,
        "training": fit.details.get("training"),
        "time_constants": fit.details.get("time_constants"),
        "routing": fit.details.get("routing"),
        "gate": fit.details.get("gate"),
        "init": config.train.init,
        "members": fit.details.get("members"),
        "degraded": fit.details.get("degraded", []),
        "model": fit.name,
        "extra_features": [column.name for column in extra_of(data.feature_set)],
        "instruments": {},
        "importance": {} if is_fold else feature_importance(model, data),
    }


def by_output(values: Tensor, keys: list[str]) -> ByOutput:
    """Returns [horizons, 2] as metrics.json holds it."""
    up = {key: round(float(values[h, UP_OUTPUT]), 3) for h, key in enumerate(keys)}
    move = {key: round(float(values[h, MOVE_OUTPUT]), 3) for h, key in enumerate(keys)}
    return {"up": up, "move": move}
