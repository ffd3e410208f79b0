"""Training a forecaster: choosing its settings, then going from a market to a finished run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch

from leadline.data.config import DataConfig
from leadline.data.grid import infer_tick_nanos
from leadline.data.io.file_names import listed
from leadline.data.market import Market
from leadline.data.reading import with_read_settings
from leadline.features.extra import Extra, extra_digest, fit_columns, require_same_extra, scaled_as, stored_extra
from leadline.features.splits import Split, split_by_time
from leadline.forecast.builtin_predictors import LightGbm, StartPoint, new_predictor
from leadline.forecast.config import (
    FILE_FORMAT_SETTINGS,
    PER_RUN_SETTINGS,
    ControllerConfig,
    ForecastConfig,
    LightGbmConfig,
)
from leadline.forecast.dataset import Dataset, prepare
from leadline.forecast.estimators import Estimators
from leadline.forecast.forecaster import Forecaster, checked_manifest, load_forecaster, make_manifest, save_run
from leadline.forecast.holdout import score_holdout, score_pool
from leadline.forecast.models import input_set
from leadline.forecast.own_models import is_network, require_known_model
from leadline.forecast.pooling import Member, Pool, common_splits, prepare_pool, require_poolable, typical_extra
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance, WarmStart
from leadline.forecast.trees import fitting_baseline
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.settings import Settings, as_toml, build_config, read_toml
from leadline.runs.versions import Document
from leadline.runtime.device import default_precision, seeded
from leadline.runtime.messages import LeadlineError, note, warn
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
    data, provenance = (
        _prepare_data(market, config, start) if isinstance(market, Market) else _prepare_pool(markets, config, start)
    )
    if finished := output.finished_run():
        return load_forecaster(finished, device, {})

    with seeded(config.train.seed, device), ExitStack() as stack:
        model = ForecastModel(predictor := new_predictor(config, data, device, start), data.spans)
        if output.folder and isinstance(predictor, Estimators):
            predictor.require_storable()
        name = listed(provenance.symbols) + " (synthetic data)" * any(own.synthetic for own in markets)
        note(f"{name}: {sum(map(len, markets)):,} events, horizons {', '.join(map(str, data.horizons))}.")
        model.baselines.fit(data)
        manifest = make_manifest(model, provenance) | {
            "extra_sha256": extra_digest(*markets) if output.folder else None
        }
        with output.writing(
            [file for own in markets for file in own.sources], manifest, as_toml(config, without=["cache"])
        ):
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


def _prepare_data(market: Market, config: ForecastConfig, start: StartPoint) -> tuple[Dataset, Provenance]:
    """Returns the features and labels, in the tick of the run that training goes on from, if there is one."""
    if isinstance(start, RunFolder):
        extra, provenance = _resumed(start, [market])
        return prepare(
            market, config, input_set(market.kind, config.model, extra=extra), provenance.tick_nanos
        ), provenance
    parent, extra = (
        start.provenance if start else None,
        _extra_for(market, split_by_time(market.ts, config.split), start),
    )
    inputs = input_set(market.kind, config.model, extra=extra)
    data = prepare(market, config, inputs, parent.tick_nanos_for(market) if parent else None)
    _check_warm_start(start, config, data, [(market, data.split)])
    return data, Provenance.of(market, data.split, data.tick_nanos, parent)


def _prepare_pool(markets: Sequence[Market], config: ForecastConfig, start: StartPoint) -> tuple[Pool, Provenance]:
    """Like `_prepare_data`, for several instruments."""
    parts = list(zip(markets, common_splits(markets, config.split), strict=True))
    if isinstance(start, RunFolder):
        extra, provenance = _resumed(start, markets)
    else:
        parent, runs = start.provenance if start else None, []
        for market, split in parts:
            tick_nanos = (parent and parent.tick_nanos_for(market)) or infer_tick_nanos(market, split.train.stop)
            runs.append(replace(Provenance.of(market, split, tick_nanos), extra=_extra_for(market, split, start)))
        extra = typical_extra([run.extra for run in runs])
        runs = [
            replace(run, extra=tuple(sorted(run.extra, key=lambda own: _names(extra).index(own.name)))) for run in runs
        ]
        provenance = replace(runs[0], peers=tuple(runs[1:]), earlier=parent.lineage if parent else ())
    inputs = input_set(markets[0].kind, config.model, extra=extra)
    members = [
        Member(market, split, scaled_as(inputs, run.extra), run.tick_nanos)
        for (market, split), run in zip(parts, provenance.instruments, strict=True)
    ]
    pool = prepare_pool(members, config, inputs)
    _check_warm_start(None if isinstance(start, RunFolder) else start, config, pool, parts)
    return pool, provenance


def _names(extra: Extra) -> list[str]:
    return [column.name for column in extra]


def _resumed(run: RunFolder, markets: Sequence[Market]) -> tuple[Extra, Provenance]:
    manifest, provenance = checked_manifest(run), Provenance.read(run)
    require_same_extra(manifest, run.path, *markets)
    provenance.require_same_events(markets, run.path)
    return stored_extra(manifest), provenance


def _extra_for(market: Market, split: Split, start: WarmStart | None) -> Extra:
    """Scales the market's extra features on its training part, or as the run to start from did."""
    if not start:
        return fit_columns(market, split.train)
    if unused := [name for name in market.extra if name not in _names(start.extra)]:
        warn(f"The run to start from has no inputs for these features, so they are not used: {listed(unused)}.")
    is_known = start.provenance and market.symbol in start.provenance.symbols
    return (is_known and start.provenance and start.provenance.of_symbol(market.symbol).extra) or start.extra


def _check_warm_start(
    start: WarmStart | None, config: ForecastConfig, data: Dataset, parts: Sequence[tuple[Market, Split]]
) -> None:
    if not (start and start.provenance):
        return
    source = config.train.init or "the fold before"
    if data.horizons != start.horizons:
        raise LeadlineError(
            f"From short to long, the horizons are {list(start.horizons)} in {source} and "
            f"{list(data.horizons)} on this data, so its heads do not fit. Train without --init."
        )
    note(f"Starting from the run {source}.")
    for market, split in parts:
        start.provenance.require_unseen_test(market, split)
