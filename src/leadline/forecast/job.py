"""Training a forecaster: choosing its settings, then going from a market to a finished run."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import cast

import torch

from leadline.data.config import DataConfig
from leadline.data.io.file_names import listed
from leadline.data.market import Market
from leadline.data.reading import with_read_settings
from leadline.features.extra import extra_digest
from leadline.forecast.builtin_predictors import LightGbm, new_predictor
from leadline.forecast.config import (
    FILE_FORMAT_SETTINGS,
    PER_RUN_SETTINGS,
    ControllerConfig,
    ForecastConfig,
    LightGbmConfig,
)
from leadline.forecast.estimators import Estimators
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.forecast.holdout import score_holdout, score_pool
from leadline.forecast.own_models import is_network, require_known_model
from leadline.forecast.pooling import Pool, require_poolable
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.preparation import prepare_one, prepare_several
from leadline.forecast.provenance import WarmStart
from leadline.forecast.run import checked_manifest, make_manifest, save_run
from leadline.forecast.trees import fitting_baseline
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.settings import Settings, as_toml, build_config, read_toml
from leadline.runs.versions import Document
from leadline.runtime.device import default_precision, seeded
from leadline.runtime.messages import LeadlineError, note
from leadline.training.telemetry import require_tensorboard


def forecast_config(settings: Settings, output: RunOutput) -> ForecastConfig:
    """Returns the checked configuration. A resumed run keeps its own."""
    if not (config := output.resumed_config(ForecastConfig, settings)):
        settings = {**_kept_settings(output.stored_settings(), settings), **settings}
        warm_starts = settings.get("train.init")
        config = _warm_start_config(settings, output) if warm_starts else build_config(ForecastConfig, settings)
    require_known_model(name := config.model.name)
    if not is_network(name) and (config.controllers != ControllerConfig() or config.train.tensorboard):
        raise LeadlineError(f"The model {name} trains no network, so it takes no controllers and no --tensorboard.")
    if name != "lightgbm" and config.lightgbm != LightGbmConfig():
        raise LeadlineError(f"The lightgbm settings are for --model lightgbm, not {name}. The baseline's are fixed.")
    if config.train.tensorboard:
        require_tensorboard(output.folder)
    return config


def _kept_settings(stored: Settings, settings: Settings) -> Settings:
    """Returns what a run that starts afresh keeps of its stored settings. Another model or parent brings its own."""
    if settings.get("train.init", stored.get("train.init")) != stored.get("train.init"):
        return {name: value for name, value in stored.items() if name.startswith(("data.", "columns.", "split."))}
    if settings.get("model.name", stored.get("model.name")) != stored.get("model.name"):
        return {name: value for name, value in stored.items() if not name.startswith(("model.", "lightgbm."))}
    return stored


def _warm_start_config(overrides: Settings, output: RunOutput) -> ForecastConfig:
    """Returns the settings of the run that `train.init` names, under the user's. Its model and horizons are fixed."""
    parent = _parent_folder(str(overrides["train.init"]), output.destination)
    horizons, metrics = checked_manifest(parent)["horizons"], parent.read_metrics()
    if not metrics.get("training"):
        model = metrics.get("model")
        advice = "Refresh its members and blend them again." if metrics.get("members") else "Train it without --init."
        raise LeadlineError(f"{parent.path}: this {model} run has no network of its own to start from. {advice}")
    inherited: Document = {
        name: value
        for name, value in read_toml(parent.config).items()
        if name.startswith(("model.", "controllers.", "train.", "score.", "tuned.", *FILE_FORMAT_SETTINGS))
        and name.split(".")[1] not in PER_RUN_SETTINGS
    }
    inherited.setdefault("train.horizons", horizons)
    if len(inherited.get("train.horizon_weights") or horizons) != len(inherited["train.horizons"]):
        del inherited["train.horizon_weights"]  # they were for the default horizons, of which some did not fit
    before, config = build_config(ForecastConfig, inherited), build_config(ForecastConfig, inherited, overrides)
    changed = [f"model.{key}" for key, value in config.model if value != getattr(before.model, key)]
    if set(config.train.horizons or ()) != set(before.train.horizons or ()):
        changed.append("train.horizons")
    if changed:
        raise LeadlineError(
            f"A run started with --init keeps the model and the horizons of {parent.path}. Leave out {changed[0]}."
        )
    return config


def _parent_folder(init: str, out: RunFolder | None) -> RunFolder:
    if init.startswith("models:/"):
        raise LeadlineError(
            "--init takes a run's folder. Copy the registered run into one with `leadline models pull`."
        )
    parent = RunFolder(Path(init).expanduser())
    if not parent.manifest.is_file():
        raise LeadlineError(f"{parent.path}: no run here to start from. It was named by --init, or by train.init.")
    parent.require_finished()
    if out and out.path.resolve() == parent.path.resolve():
        raise LeadlineError(
            f"{parent.path}: a run started with --init needs a folder of its own, so that this one is kept."
        )
    return parent


@default_precision()
def train_forecaster(
    market: Market | Sequence[Market],
    config: ForecastConfig,
    device: torch.device,
    output: RunOutput,
    warm_start: WarmStart | None = None,
    *,
    is_fold: bool = False,
) -> Forecaster:
    """Trains, scores the test part and saves the run. Nothing is written until every check has passed.

    Training starts from `warm_start`, or from the run that `train.init` names. A fold gets no LightGBM baseline.
    Several markets train one model together.
    """
    markets = cast(Sequence[Market], market if isinstance(market, list | tuple) else [market])
    require_poolable(markets)
    config = _with_shared_read_settings(config, markets)
    start = output.resume_from or warm_start
    if config.train.init and not output.resume_from:
        parent = load_forecaster(RunFolder(Path(config.train.init).expanduser()), torch.device("cpu"), {})
        parent.require_kind(markets[0])
        start = parent.warm_start()
    if isinstance(market, Market):
        data, provenance = prepare_one(market, config, start)
    else:
        data, provenance = prepare_several(markets, config, start)
    if finished := output.finished_run():
        return load_forecaster(finished, device, {})

    with seeded(config.train.seed, device), ExitStack() as stack:
        model = ForecastModel(predictor := new_predictor(config, data, device, start), data.spans)
        if output.folder and isinstance(predictor, Estimators):
            predictor.require_storable()
        name = listed(provenance.symbols) + " (synthetic data)" * any(own.synthetic for own in markets)
        note(f"{name}: {sum(map(len, markets)):,} events, horizons {', '.join(map(str, data.horizons))}.")
        model.baselines.fit(data)
        digest, sources = extra_digest(*markets) if output.folder else None, [f for m in markets for f in m.sources]
        manifest = make_manifest(model, provenance) | {"extra_sha256": digest}
        with output.writing(sources, manifest, as_toml(config, without=["cache"])):
            model.to(device)
            baseline = None
            if not (is_fold or isinstance(predictor, LightGbm)):
                baseline = stack.enter_context(fitting_baseline(data.without_test(), config.train.seed))
                if isinstance(predictor, Estimators):
                    # It may hold LightGBM, whose thread count is the whole process's: two counts at once crash it.
                    baseline.result()
            fit = predictor.fit(data.without_test(), model.baselines, output.folder)
            model.trees = baseline.result().to(device) if baseline else getattr(predictor, "trees", None)
            if isinstance(data, Pool):
                run = score_pool(model, fit, data, config, provenance, is_fold=is_fold)
            else:
                run = score_holdout(model, fit, data, config, provenance, is_fold=is_fold)
            if output.folder:
                save_run(output.folder, run)
    return Forecaster(run)


def _with_shared_read_settings(config: ForecastConfig, markets: Sequence[Market]) -> ForecastConfig:
    """Takes on the settings that the markets were read with, less those in which they differ, such as the symbol."""
    first, *others = (with_read_settings(config, market) for market in markets)
    defaults = DataConfig()
    differing = [name for name, value in first.data if any(getattr(other.data, name) != value for other in others)]
    data = first.data.model_copy(update={name: getattr(defaults, name) for name in differing})
    return first.model_copy(update={"data": data})
