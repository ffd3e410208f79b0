"""The whole training job, from a market to a finished run."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leadline.data.market import Market, require_market
from leadline.data.reading import with_read_settings
from leadline.forecast import provenance as seen
from leadline.forecast.config import ControllerConfig, ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.forecast.model import ForecastModel
from leadline.forecast.models import TRUNKS, input_set
from leadline.forecast.plan import TrainingPlan, make_plan
from leadline.forecast.refresh import refresh_config, require_unseen_test
from leadline.forecast.results import blank_facts, describe_training, final_scores, save_run
from leadline.forecast.stored import StoredRun, checked_manifest, make_manifest, read_run
from leadline.forecast.suitability import model_tick_nanos, require_kind
from leadline.forecast.trainer import Trainer
from leadline.forecast.verdict import with_tuning
from leadline.runs import settings
from leadline.runs.folder import RunFolder, load_tensors, parsing
from leadline.runtime.console import note
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.training.resuming import has_progress, note_fresh_start, resumed_config
from leadline.training.telemetry_log import require_tensorboard

Checkpoint = tuple[dict[str, Tensor], dict[str, Any]]


def configure(folder: RunFolder | None, given: Mapping[str, Any], *, resume: bool, force: bool) -> ForecastConfig:
    """Check that the folder may be used, and settle the settings. A resumed run keeps its own."""
    if folder:
        folder.require_free(resume=resume, force=force)
    elif resume:
        raise LeadlineError("To resume a run, give its folder as `out`.")
    if folder and resume and has_progress(folder):
        config = resumed_config(ForecastConfig, folder, given)
    else:
        if folder and resume and folder.config.exists():
            given = _kept_settings(folder, given) | dict(given)
        config = (
            refresh_config(given, folder) if given.get("train.init") else settings.build_config(ForecastConfig, given)
        )
    if config.model.name not in TRUNKS and (config.controllers != ControllerConfig() or config.train.tensorboard):
        raise LeadlineError("The model logistic trains no network, so it takes no controllers and no --tensorboard.")
    if config.train.tensorboard:
        require_tensorboard(folder)
    return config


def _kept_settings(folder: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """Of a run that starts afresh. Another model, or another run to start from, brings its own."""
    stored = settings.read_toml(folder.config)
    if given.get("train.init", stored.get("train.init")) != stored.get("train.init"):
        return {name: value for name, value in stored.items() if name.startswith(("data.", "columns.", "split."))}
    if given.get("model.name", stored.get("model.name")) != stored.get("model.name"):
        return {name: value for name, value in stored.items() if not name.startswith("model.")}
    return stored


@default_precision()
def train_forecaster(
    market: Market, config: ForecastConfig, device: torch.device, folder: RunFolder | None, *, resume: bool, force: bool
) -> Forecaster:
    """Nothing is written until the market and the settings have passed every check."""
    require_market(market)
    config = with_read_settings(config, market)
    resumed = folder if folder and resume and has_progress(folder) else None
    data, trained_on, parent = _data(market, config, resumed)
    if resumed and resumed.metrics.exists():
        note(f"{resumed.path} is already finished.")
        return load_forecaster(resumed, device, {})
    plan, checkpoint = None, None
    if resumed:
        checkpoint = load_tensors(resumed.checkpoint)
        with parsing(resumed.checkpoint):
            plan = TrainingPlan(**checkpoint[1]["plan"])
            note(f"Resuming from update {checkpoint[1]['history']['updates']:,}.")
    elif config.model.name in TRUNKS:
        plan = make_plan(data, config, device)
    steps = f"; up to {plan.steps:,} steps of {plan.lanes} lanes by {plan.window} events" if plan else ""
    note(
        f"{market.symbol}{' (synthetic data)' if market.synthetic else ''}: {len(market):,} events, horizons "
        f"{', '.join(map(str, data.horizons))}{steps}."
    )

    with folder.locked() if folder else nullcontext(), seeded(config.train.seed, device):
        if folder:  # another process may have used the folder while the data was being read
            folder.require_free(resume=resume and has_progress(folder) == bool(checkpoint), force=force)
        model = ForecastModel([config.model], market.kind, data.spans)
        if not checkpoint:
            model.fit_start(data)
            if parent:  # its network keeps the scaling that it learned with
                model.networks[0].load_state_dict(parent.model.networks[0].state_dict())
            if folder:
                if resume:
                    note_fresh_start(folder)
                folder.start(make_manifest(model, trained_on), settings.as_toml(config, without=["cache"]))
        model.to(device)
        facts, signals = _train(model, data, plan, config, folder, checkpoint, parent) if plan else ({}, {})
        metrics = final_scores(model, market, data, trained_on, config.score.latency, fit_factors=True)
        metrics = (
            with_tuning(metrics, config.tuned)
            | blank_facts()
            | {"model": config.model.name, "init": config.train.init}
            | facts
        )
        if folder:
            save_run(folder, model, signals, metrics)
    return Forecaster(model, config, trained_on, metrics)


def _data(
    market: Market, config: ForecastConfig, resumed: RunFolder | None
) -> tuple[Dataset, dict[str, Any], StoredRun | None]:
    """The dataset, its description, and the run to start from. A resumed run no longer needs that one."""
    inputs = input_set(market.kind, config.model)
    if resumed:
        trained_on = checked_manifest(resumed)["data"]
        seen.require_same_events(resumed.path, trained_on, market)
        return prepare(market, config, inputs, trained_on["tick_nanos"]), trained_on, None
    if not config.train.init:
        data = prepare(market, config, inputs)
        return data, seen.describe(market, data.split, data.tick_nanos), None

    parent = read_run(RunFolder(Path(config.train.init).expanduser()))
    require_kind(parent.model, market)
    data = prepare(market, config, inputs, model_tick_nanos(parent.trained_on, market))
    if data.horizons != parent.model.horizons:
        raise LeadlineError(
            f"From short to long, the horizons are {list(parent.model.horizons)} in {config.train.init} and "
            f"{list(data.horizons)} on this data, so its heads do not fit. Train without --init."
        )
    note(f"Starting from the run {config.train.init}.")
    require_unseen_test(parent.trained_on, market, data.split)
    return data, seen.describe(market, data.split, data.tick_nanos, seen.lineage(parent.trained_on)), parent


def _train(
    model: ForecastModel,
    data: Dataset,
    plan: TrainingPlan,
    config: ForecastConfig,
    folder: RunFolder | None,
    checkpoint: Checkpoint | None,
    parent: StoredRun | None,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    trainer = Trainer(model, data, plan, config, folder)
    with matmul_precision(tf32=config.train.precision != "float32"):
        if folder and checkpoint:
            trainer.resume(folder, *checkpoint)
        elif parent:
            trainer.inherit(parent.signals)
        history, signals = trainer.run()
    if history.updates < plan.steps:
        note(f"Stopped early at update {history.updates:,}; the best was {history.best_update:,}.")
    if not history.best_update:
        note("No update beat the starting weights on validation, so those are kept.")
    return describe_training(model, data, plan, config, history, signals), signals
