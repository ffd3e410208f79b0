"""Training a forecaster: choosing its settings, then going from a market to a finished run."""

from pathlib import Path

import torch

from leadline.data.market import Market, require_market
from leadline.data.reading import with_read_settings
from leadline.forecast.builtin_predictors import StartPoint, new_predictor
from leadline.forecast.config import FILE_FORMAT_SETTINGS, PER_RUN_SETTINGS, ControllerConfig, ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.forecaster import Forecaster, checked_manifest, load_forecaster, make_manifest, save_run
from leadline.forecast.holdout import score_holdout
from leadline.forecast.models import TRUNKS, input_set
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance, WarmStart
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
    if config.model.name not in TRUNKS and (config.controllers != ControllerConfig() or config.train.tensorboard):
        raise LeadlineError("The model logistic trains no network, so it takes no controllers and no --tensorboard.")
    if config.train.tensorboard:
        require_tensorboard(output.folder)
    return config


def _kept_settings(stored: Settings, settings: Settings) -> Settings:
    """Returns what a run that starts afresh keeps of its stored settings. Another model or parent brings its own."""
    if settings.get("train.init", stored.get("train.init")) != stored.get("train.init"):
        return {name: value for name, value in stored.items() if name.startswith(("data.", "columns.", "split."))}
    if settings.get("model.name", stored.get("model.name")) != stored.get("model.name"):
        return {name: value for name, value in stored.items() if not name.startswith("model.")}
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
    market: Market, config: ForecastConfig, device: torch.device, output: RunOutput, warm_start: WarmStart | None = None
) -> Forecaster:
    """Trains, scores the test part and saves the run. Nothing is written until every check has passed.

    Training starts from `warm_start`, or from the run that `train.init` names.
    """
    require_market(market)
    config = with_read_settings(config, market)
    start = output.resume_from or warm_start
    if config.train.init and not output.resume_from:
        parent = load_forecaster(RunFolder(Path(config.train.init).expanduser()), torch.device("cpu"), {})
        parent.require_kind(market)
        start = parent.warm_start()
    data, provenance = _prepare_data(market, config, start)
    if finished := output.finished_run():
        return load_forecaster(finished, device, {})

    with seeded(config.train.seed, device):
        model = ForecastModel(new_predictor(config, data, device, start), data.spans)
        name = f"{market.symbol} (synthetic data)" if market.synthetic else market.symbol
        note(f"{name}: {len(market):,} events, horizons {', '.join(map(str, data.horizons))}.")
        model.baselines.fit(data)
        with output.writing(market.sources, make_manifest(model, provenance), as_toml(config, without=["cache"])):
            model.to(device)
            fit = model.predictor.fit(data.without_test(), model.baselines, output.folder)
            run = score_holdout(model, fit, market, data, config, provenance)
            if output.folder:
                save_run(output.folder, run)
    return Forecaster(run)


def _prepare_data(market: Market, config: ForecastConfig, start: StartPoint) -> tuple[Dataset, Provenance]:
    """Returns the features and labels, in the tick of the run that training goes on from, if there is one."""
    inputs = input_set(market.kind, config.model)
    if isinstance(start, RunFolder):
        checked_manifest(start)
        provenance = Provenance.read(start)
        provenance.require_same_events(market, start.path)
        return prepare(market, config, inputs, provenance.tick_nanos), provenance
    parent = start.provenance if start else None
    data = prepare(market, config, inputs, parent.tick_nanos_for(market) if parent else None)
    if start and parent:
        source = config.train.init or "the fold before"
        if data.horizons != start.horizons:
            raise LeadlineError(
                f"From short to long, the horizons are {list(start.horizons)} in {source} and "
                f"{list(data.horizons)} on this data, so its heads do not fit. Train without --init."
            )
        note(f"Starting from the run {source}.")
        parent.require_unseen_test(market, data.split)
    return data, Provenance.of(market, data.split, data.tick_nanos, parent)
