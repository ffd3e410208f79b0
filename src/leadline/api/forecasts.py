"""Reading data, and training and loading forecasters."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leadline.api.arguments import Moment, PathLike, folder_of, reading_config, user_settings, warn_of_reading
from leadline.data.market import Market
from leadline.features.cache import read_with_features
from leadline.research.addresses import fetched, is_address
from leadline.runs.folder import RunFolder, RunOutput
from leadline.runtime.errors import LeadlineError

if TYPE_CHECKING:
    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster


def read(
    source: object,
    *,
    symbol: str | None = None,
    format: str | None = None,
    tick_size: float | None = None,
    lot_size: float | None = None,
    max_events: int | None = None,
    start: Moment | None = None,
    end: Moment | None = None,
    hours: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Market:
    """Read one instrument from a file, a glob, a folder, a list of them, or a pandas, Polars or Arrow table.

    `config` is a TOML file, and `settings` maps `section.key` to a value. Named arguments win over both.

        market = leadline.read("dbeq-basic-20240703.mbp-10.dbn.zst", symbol="RIOT")
    """
    named = {"symbol": symbol, "format": format, "tick_size": tick_size, "lot_size": lot_size, "max_events": max_events}
    period = {"start": start, "end": end, "hours": hours}
    return read_with_features(
        source, reading_config(user_settings(config, settings, {"data": named}, {"data": period}))
    )


def train(
    market: Market,
    out: PathLike | None = None,
    *,
    model: str | None = None,
    init: PathLike | None = None,
    horizons: Sequence[int | str] | None = None,
    test_from: Moment | None = None,
    steps: int | None = None,
    seed: int | None = None,
    device: str = "auto",
    resume: bool = False,
    force: bool = False,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Forecaster":
    """Train a forecaster, score it on the test part, and save the run in the folder `out`, if one is given.

    model = leadline.train(market, out="runs/es", horizons=[30, 100], settings={"model.width": 64})
    print(model.metrics["summary"])
    """
    from leadline.forecast.job import configure, train_forecaster
    from leadline.runtime.device import choose_device

    folder = folder_of("out", out)
    if not isinstance(init, str | os.PathLike | None):
        raise LeadlineError(f"`init` is the folder of a run, not a {type(init).__name__}.")
    named = {"horizons": horizons, "steps": steps, "seed": seed, "init": init and os.fspath(init)}
    given = user_settings(config, settings, {"train": named, "model.name": model, "split.test_from": test_from})
    output = RunOutput("forecaster", folder, resume, force)
    chosen = configure(given, output)
    warn_of_reading(market, given)
    return train_forecaster(market, chosen, choose_device(device), output)


def load(run: PathLike, *, device: str = "auto", registry: PathLike | None = None) -> "Forecaster | Agent":
    """Load a forecaster's or an agent's finished run, from its folder or from the model registry.

    model = leadline.load("runs/es", device="cpu")
    model = leadline.load("models:/es@champion")
    """
    from leadline.api.loading import load_run
    from leadline.runtime.device import choose_device

    if registry is not None and not is_address(run):
        raise LeadlineError("`registry` goes with an address such as models:/NAME@ALIAS, and not with a folder.")
    return load_run(RunFolder(Path(fetched(run, registry)).expanduser()), choose_device(device))


def blend(
    market: Market, runs: Sequence[PathLike], out: PathLike | None = None, *, device: str = "auto", force: bool = False
) -> "Forecaster":
    """Blend finished runs into one forecaster, with weights from their validation part. All were trained on `market`.

    model = leadline.blend(market, ["runs/es", "runs/es-gru"], out="runs/es-blend")
    """
    from leadline.forecast.blend import blend_runs, read_members
    from leadline.runtime.device import choose_device

    if not isinstance(runs, list | tuple) or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise LeadlineError("`runs` is a list of the folders of finished runs.")
    folders = [RunFolder(Path(run).expanduser()) for run in runs]
    folder = folder_of("out", out)
    members = read_members(folders, folder)
    return blend_runs(folders, members, market, choose_device(device), RunOutput("forecaster", folder, force=force))
