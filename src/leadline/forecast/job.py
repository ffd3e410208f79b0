"""The whole training job, from a market to a finished run."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch

from leadline.data.market import Market, iso
from leadline.forecast import seen
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.factors import choose_factors
from leadline.forecast.forecaster import KIND, Forecaster, checked_manifest, load_forecaster, require_market
from leadline.forecast.inference import network_terms, per_event
from leadline.forecast.linear import MOVE, RISE, thinned
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan, make_plan
from leadline.forecast.scores import score
from leadline.forecast.trainer import History, Trainer
from leadline.report.forecast import forecast_report
from leadline.runtime import settings
from leadline.runtime.console import note
from leadline.runtime.device import float32, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import as_json, write_text
from leadline.runtime.run_folder import RunFolder, load_tensors, reading, save_tensors


def configure(folder: RunFolder | None, given: Mapping[str, Any], *, resume: bool, force: bool) -> ForecastConfig:
    """Check that the folder may be used, and settle the settings. A resumed run keeps its own."""
    if folder is None:
        if resume:
            raise LeadlineError("To resume a run, give its folder as `out`.")
        return settings.build(ForecastConfig, given)
    folder.require_free(resume=resume, force=force)
    if not (resume and (folder.config.exists() or _has_progress(folder))):
        return settings.build(ForecastConfig, given)

    stored = settings.read_toml(folder.config)
    config = settings.build(ForecastConfig, stored, given)
    before = settings.as_mapping(settings.build(ForecastConfig, stored))
    for name, value in settings.as_mapping(config).items():
        # Reading is checked by its result, the events.
        if value != before[name] and not name.startswith(("data.", "columns.", "cache.")) and _has_progress(folder):
            began = "the default" if before[name] is None else before[name]
            raise LeadlineError(
                f"{folder.path}: cannot resume with {name} = {value}, since the run began with {began}. "
                "Leave the setting out, or start again with --force."
            )
    return config


@float32()
def train_forecaster(
    market: Market, config: ForecastConfig, device: torch.device, folder: RunFolder | None, *, resume: bool, force: bool
) -> Forecaster:
    """Nothing is written until the market and the settings have passed every check."""
    require_market(market)
    data = prepare(market, config)
    trained_on = seen.describe(market, data.split.test.start, data.tick_nanos)
    checkpoint = None
    if folder and resume and _has_progress(folder):
        if checked_manifest(folder)["data"]["events_sha256"] != trained_on["events_sha256"]:
            raise LeadlineError(
                f"{folder.path}: cannot resume, since the run began on other data. Give it the same files."
            )
        if folder.metrics.exists():
            note(f"{folder.path} is already finished.")
            return load_forecaster(folder, device, {})
        checkpoint = load_tensors(folder.checkpoint)
        with reading(folder.checkpoint):
            plan = Plan(**checkpoint[1]["plan"])
            note(f"Resuming from update {checkpoint[1]['history']['updates']:,}.")
    else:
        plan = make_plan(data, config, device)
    note(
        f"{market.symbol}{' (synthetic data)' if market.synthetic else ''}: {len(market):,} events, horizons "
        f"{', '.join(map(str, data.horizons))}; up to {plan.steps:,} steps "
        f"of {plan.lanes} lanes by {plan.window} events."
    )

    with folder.locked() if folder else nullcontext(), seeded(config.train.seed, device):
        if folder:  # another process may have used the folder while the data was being read
            folder.require_free(resume=resume and _has_progress(folder) == bool(checkpoint), force=force)
        model = Model(config.model, data.feature_set, data.spans)
        if checkpoint is None:
            model.linear.fit(data)
        trainer = Trainer(model.to(device), data, plan, config.train, folder)
        if folder and checkpoint:
            trainer.resume(folder, *checkpoint)
        elif folder:
            features = {name: getattr(data.feature_set, name) for name in ("kind", "version", "fingerprint")}
            manifest = {"kind": KIND, "horizons": data.horizons, "spans": list(data.spans.values())}
            folder.start(
                manifest | {"features": features, "data": trained_on}, settings.as_toml(config, without=["cache"])
            )
        with matmul_precision(tf32=config.train.precision == "tf32"):
            history = trainer.run()
        del trainer  # frees the data on the device
        if history.updates < plan.steps:
            note(f"Stopped early at update {history.updates:,}; the best was {history.best_update:,}.")

        metrics = _finish(model, market, data, config) | {"training": _training(model, plan, history)}
        if folder:
            save_tensors(folder.model, model.state_dict(), {})
            write_text(folder.report, forecast_report(metrics, history.signals))
            write_text(folder.metrics, as_json(metrics))
    return Forecaster(model, config, trained_on, metrics)


def _has_progress(folder: RunFolder) -> bool:
    return folder.checkpoint.exists() or folder.metrics.exists()


def _finish(model: Model, market: Market, data: Dataset, config: ForecastConfig) -> dict[str, Any]:
    """Choose the factors on the validation part. Only then look at the test part."""
    validation, test_start = data.split.validation, data.split.test.start
    terms = network_terms(model, data.features, data.resets, validation.start)
    count = test_start - validation.start
    linear = per_event(model.linear, model.device, data.features[validation])
    factors = choose_factors(linear, terms[:count], data.labels[validation], data.spans.values())
    model.factors.copy_(torch.from_numpy(factors))
    del linear
    terms = terms[count:].copy()  # so that the validation part's memory is freed

    sample = data.features[thinned(validation, 100_000)]
    gate = per_event(lambda x: model.gate.weights(model.linear.scale(x)), model.device, sample).mean(
        axis=0, dtype=float
    )
    return score(model, market, data.features, terms, test_start, slice(0, test_start), config.score.latency) | {
        "factors": {
            name: {str(horizon): round(float(factors[h, output]), 2) for h, horizon in enumerate(data.horizons)}
            for name, output in (("up", RISE), ("move", MOVE))
        },
        "gate": dict(zip(data.feature_set.names, gate.tolist(), strict=True)),
        "parts": {
            name: {
                "events": part.stop - part.start,
                "start": iso(market.ts[part.start]),
                "end": iso(market.ts[part.stop - 1]),
            }
            for name, part in data.split.parts().items()
        },
    }


def _training(model: Model, plan: Plan, history: History) -> dict[str, Any]:
    return {
        "device": model.device.type,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "plan": asdict(plan),
        "updates": history.updates,
        "best_update": history.best_update,
        "skipped_steps": history.skipped,
    }
