"""Reading market data, and training, blending and loading forecasters."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from leadline.api import arguments
from leadline.api.arguments import PathLike, Timestamp, folder_of, user_settings, warn_of_unused_read_settings
from leadline.api.market import Market
from leadline.data.row_numbers import numbered_like
from leadline.features.reading import read_with_features
from leadline.forecast.config import FIXED_BY_TRAINING, ForecastConfig
from leadline.forecast.own_models import naming
from leadline.research.registry import fetching, is_address
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runs.schemas import Evaluation
from leadline.runs.settings import Settings, build_config, override
from leadline.runtime.messages import LeadlineError

if TYPE_CHECKING:
    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster


def read(
    source: object,
    *,
    symbol: str | None = None,
    default_symbol: str | None = None,
    format: str | None = None,
    tick_size: float | None = None,
    lot_size: float | None = None,
    max_events: int | None = None,
    start: Timestamp | None = None,
    end: Timestamp | None = None,
    hours: str | None = None,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> Market:
    """Reads one instrument's order book or bars. Files are converted once, and then come from the cache.

    Args:
        source: A file, a glob, a folder, a pandas, Polars or Arrow table, or a list of those. Trades, best quotes and
            funding rates go with their book.
        symbol: The instrument's name or id, or a futures root such as `ES`. It chooses among several.
        default_symbol: The symbol for files and tables that name no instrument. They are then read as one.
        format: Insists on `dbn`, `json`, `csv`, `parquet`, `feather`, `tardis`, `lobster`, `binance`, `bybit`, `okx`,
            `coinbase`, `kraken` or `hftbacktest`. Otherwise the content decides.
        tick_size: The price step. By default it comes from a definition file, or is inferred from the prices.
        lot_size: The size step. By default it is inferred from the sizes.
        max_events: Stop after this many events.
        start: Read from this time on: ISO text (UTC, unless it has an offset or `@Zone`), a date, or UTC nanoseconds.
        end: Read up to this time, which is itself left out.
        hours: Keep these hours of each day, as in `09:30-16:00@America/New_York`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The instrument's events, in time order.

    Examples:
        >>> market = leadline.read("ESH4.mbp-10.dbn.zst", tick_size=0.25, settings={"data.max_gap": "5min"})
    """
    instrument = {"symbol": symbol, "default_symbol": default_symbol, "tick_size": tick_size, "lot_size": lot_size}
    period = {"start": start, "end": end, "hours": hours, "max_events": max_events}
    settings = user_settings(config, settings, {"data": {"format": format, **instrument, **period}})
    return Market.of(numbered_like(read_with_features(source, arguments.reading_config(settings)), source))


def train(
    market: Market | Sequence[Market],
    out: PathLike | None = None,
    *,
    model: object = None,
    init: PathLike | None = None,
    horizons: Sequence[int | str] | None = None,
    test_from: Timestamp | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> "Forecaster":
    """Trains a forecaster, and scores it beside the baselines on the test part.

    Args:
        market: What `read` returned. By default its first 60% trains, the next 15% validates and the last 25% tests.
            A list of markets trains one model for them all, split at the same times.
        out: The folder to save the run in. Without one, nothing is saved.
        model: `ssm-cfc` (the default), `ssm`, `cfc`, `logistic`, `lightgbm`, `gru`, `tft`, `deeplob` or `tlob`; a name
            from `register_model`; or a scikit-learn regressor or classifier, which is cloned for each horizon.
        init: The folder of a run to start from, with its weights and settings.
        horizons: Counts of events, or durations such as `500ms`. By default up to five, which suit the market's pace.
        test_from: Start the test part at this time, written as for `read`.
        steps: The maximum number of optimiser updates. By default 48 passes over the training part, and at least 400.
        seed: The random seed, 0 by default.
        device: `auto`, `cpu` or `cuda`.
        resume: Continue from the checkpoint in `out`.
        force: Replace a run that is already in `out`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The forecaster, with its test scores in `metrics`. For a list, `metrics["instruments"]` has each one's.

    Examples:
        >>> model = leadline.train(market, out="runs/es", horizons=[30, 100], settings={"model.width": 32})
        >>> print(model.metrics["summary"])
    """
    from leadline.forecast.job import forecast_config, train_forecaster
    from leadline.runtime.device import choose_device

    folder = folder_of("out", out)
    if not isinstance(init, str | os.PathLike | None):
        raise LeadlineError(f"`init` is the folder of a run, not a {type(init).__name__}.")
    named = {"horizons": horizons, "steps": steps, "seed": seed, "init": init and os.fspath(init)}
    with naming(model) as name:
        settings = user_settings(config, settings, {"train": named, "model.name": name, "split.test_from": test_from})
        output = RunOutput("forecaster", folder, resume, force, [config])
        checked = forecast_config(settings, output)
        warn_of_unused_read_settings(market, settings, several=True)
        return train_forecaster(market, checked, choose_device(device), output)


def evaluate(
    market: Market,
    forecasts: object,
    *,
    test_from: Timestamp | None = None,
    latency: str | None = None,
    device: str = "auto",
    config: PathLike | None = None,
    settings: Settings | None = None,
) -> Evaluation:
    """Scores a table of forecasts beside baselines that learn from the events before it.

    Args:
        market: What `read` returned.
        forecasts: A table or a file of `ts` (or a row for each event), and for each horizon `expected_move_<h>` in
            ticks, `p_up_<h>` or both. A forecaster or a run's folder may stand here too.
        test_from: Score a table from this time on. By default that is the first forecast, or the last quarter of the
            events if the forecasts leave the baselines too few to learn from.
        latency: The delay of the late scores, `1ms` by default.
        device: `auto`, `cpu` or `cuda`.
        config: The path of a TOML file of settings.
        settings: Values by `section.key`, which win over `config`. Named arguments win over both.

    Returns:
        The scores, as from `Forecaster.evaluate`.

    Examples:
        >>> scores = leadline.evaluate(market, model.predict(market))
        >>> print(scores["ic"], scores["baselines"]["lightgbm"]["ic"])
    """
    from leadline.forecast.forecaster import Forecaster
    from leadline.forecast.table_scores import evaluate_table
    from leadline.runtime.device import choose_device

    settings = user_settings(config, settings, {"split.test_from": test_from, "score.latency": latency})
    warn_of_unused_read_settings(market, settings)
    if arguments.is_table_of_forecasts(forecasts):
        return evaluate_table(market, forecasts, build_config(ForecastConfig, settings), choose_device(device))
    models = arguments.load_models(forecasts, device)
    if len(models) != 1 or not isinstance(model := models[0], Forecaster):
        raise LeadlineError("`forecasts` is a table of forecasts, or one forecaster.")
    if fixed := [name for name in settings if name.startswith(FIXED_BY_TRAINING)]:
        raise LeadlineError(f"The setting {fixed[0]} was fixed when the run was trained. Leave it out here.")
    scoring = override(model.run.config, {name: value for name, value in settings.items() if name == "score.latency"})
    return Forecaster(replace(model.run, config=scoring)).evaluate(market)


def load(run: PathLike, *, device: str = "auto", registry: PathLike | None = None) -> "Forecaster | Agent":
    """Loads a finished run, from its folder or from the model registry.

    Args:
        run: The run's folder, or an address: `models:/NAME@ALIAS`, `models:/NAME/VERSION` or `models:/NAME/latest`.
        device: `auto`, `cpu` or `cuda`.
        registry: With an address, a SQLite file or a PostgreSQL URL. By default `LEADLINE_REGISTRY`, or your own file.

    Returns:
        The forecaster or the agent that the run trained.

    Examples:
        >>> model = leadline.load("runs/es", device="cpu")
    """
    if registry is not None and not is_address(run):
        raise LeadlineError("`registry` goes with an address such as models:/NAME@ALIAS, and not with a folder.")
    with fetching(run, registry) as folder:
        return arguments.load_models(Path(folder), device)[0]


def blend(
    market: Market, runs: Sequence[PathLike], out: PathLike | None = None, *, device: str = "auto", force: bool = False
) -> "Forecaster":
    """Blends finished runs into one forecaster: a mean of their logits, with weights fitted on the validation part.

    Args:
        market: The market that all of the runs were trained on.
        runs: The folders of two or more forecasters, which share their split and horizons.
        out: The folder to save the blend in. Without one, nothing is saved.
        device: `auto`, `cpu` or `cuda`.
        force: Replace a run that is already in `out`.

    Returns:
        The blend, with each run's weights in `metrics["members"]`.

    Examples:
        >>> leadline.train(market, "runs/es-gru", model="gru")
        >>> model = leadline.blend(market, ["runs/es", "runs/es-gru"], out="runs/es-blend")
    """
    from leadline.forecast.blend import blend_runs, read_members
    from leadline.runtime.device import choose_device

    if not isinstance(runs, list | tuple) or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise LeadlineError("`runs` is a list of the folders of finished runs.")
    folders = [RunFolder(Path(run).expanduser()) for run in runs]
    folder = folder_of("out", out)
    members = read_members(folders, folder)
    return blend_runs(folders, members, market, choose_device(device), RunOutput("forecaster", folder, force=force))
