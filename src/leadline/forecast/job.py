"""Training a forecaster, from a market to a finished run."""

from pathlib import Path

import torch

from leadline.data.market import Market, require_market
from leadline.data.reading import with_read_settings
from leadline.forecast.builtin_predictors import check_model_settings, new_predictor
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.forecaster import (
    Forecaster,
    checked_manifest,
    load_forecaster,
    make_manifest,
    read_run,
    save_run,
)
from leadline.forecast.holdout import score_holdout
from leadline.forecast.inherited_settings import refresh_config
from leadline.forecast.models import input_set
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.warm_start import WarmStart, require_unseen_test
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.settings import Settings, as_toml, build_config
from leadline.runtime.console import note
from leadline.runtime.device import default_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.training.telemetry import require_tensorboard


def configure(settings: Settings, output: RunOutput) -> ForecastConfig:
    """Returns the checked configuration. A resumed run keeps its own."""
    if not (config := output.resumed_config(ForecastConfig, settings)):
        settings = {**_kept_settings(output.stored_settings(), settings), **settings}
        refreshes = settings.get("train.init")
        config = refresh_config(settings, output.folder) if refreshes else build_config(ForecastConfig, settings)
    check_model_settings(config)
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


@default_precision()
def train_forecaster(
    market: Market, config: ForecastConfig, device: torch.device, output: RunOutput, warm_start: WarmStart | None = None
) -> Forecaster:
    """Trains, scores the test part and saves the run. Nothing is written until every check has passed.

    Training starts from `warm_start`, or from the run that `train.init` names.
    """
    require_market(market)
    config = with_read_settings(config, market)
    if config.train.init and not output.resumed:
        warm_start = _warm_start_from(config.train.init, market)
    data, provenance = _prepare_data(market, config, output.resumed, warm_start)
    if finished := output.finished_run():
        return load_forecaster(finished, device, {})

    with seeded(config.train.seed, device):
        model = ForecastModel(new_predictor(config, data, device, output.resumed, warm_start), data.spans)
        _announce(market, data)
        model.baselines.fit(data)
        with output.writing(make_manifest(model, provenance), as_toml(config, without=["cache"])):
            model.to(device)
            fit = model.predictor.fit(data.without_test(), model.baselines, output.folder)
            run = score_holdout(model, fit, market, data, config, provenance, fit_factors=model.predictor.is_residual)
            if output.folder:
                save_run(output.folder, run)
    return Forecaster(run)


def _warm_start_from(init: str, market: Market) -> WarmStart:
    parent = read_run(RunFolder(Path(init).expanduser()))
    parent.model.require_kind(market)
    return parent.warm_start()


def _prepare_data(
    market: Market, config: ForecastConfig, resumed: RunFolder | None, warm_start: WarmStart | None
) -> tuple[Dataset, Provenance]:
    """Returns the features and labels, in the tick of the run that training goes on from, if there is one."""
    inputs = input_set(market.kind, config.model)
    if resumed:
        checked_manifest(resumed)
        provenance = Provenance.read(resumed)
        provenance.require_same_events(market, resumed.path)
        return prepare(market, config, inputs, provenance.tick_nanos), provenance
    if not (warm_start and (parent := warm_start.provenance)):
        data = prepare(market, config, inputs)
        return data, Provenance.of(market, data.split, data.tick_nanos)
    data = prepare(market, config, inputs, parent.tick_nanos_for(market))
    source = config.train.init or "the fold before"
    if data.horizons != warm_start.horizons:
        raise LeadlineError(
            f"From short to long, the horizons are {list(warm_start.horizons)} in {source} and "
            f"{list(data.horizons)} on this data, so its heads do not fit. Train without --init."
        )
    note(f"Starting from the run {source}.")
    require_unseen_test(parent, market, data.split)
    return data, Provenance.of(market, data.split, data.tick_nanos, parent)


def _announce(market: Market, data: Dataset) -> None:
    name = f"{market.symbol} (synthetic data)" if market.synthetic else market.symbol
    note(f"{name}: {len(market):,} events, horizons {', '.join(map(str, data.horizons))}.")
