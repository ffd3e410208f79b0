"""Turns the arguments that the public functions and the commands share into settings, run folders and models."""

import datetime
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from leadline.data.config import ReadConfig
from leadline.data.io.row_block import is_table
from leadline.data.market import Market, require_market
from leadline.research.registry import fetching
from leadline.runs.folder import RunFolder
from leadline.runs.settings import READ_PREFIXES, Settings, TunedName, as_mapping, build_config, merge_settings
from leadline.runtime.messages import LeadlineError, warn
from leadline.trading.config import FEES

if TYPE_CHECKING:
    import torch

    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster

PathLike = str | os.PathLike[str]
Timestamp = str | datetime.date | int
Models: TypeAlias = "Forecaster | Agent | PathLike | Sequence[Forecaster | PathLike] | None"


def user_settings(config: PathLike | None, *layers: Settings | None) -> dict[str, object]:
    """Merges a TOML file and the layers over it. A tuned setting of a section that no command has stays an error."""
    settings = merge_settings(config, *layers)
    return {
        name if isinstance(name, TunedName) and _is_known_section(name) else str(name): value
        for name, value in settings.items()
    }


def cost_settings(arguments: Mapping[str, object]) -> Settings:
    """Returns the cost keywords, which every function that trades takes, from that function's `locals()`."""
    return {f"costs.{name}": arguments[name] for name in ("latency", "queue", "multiplier", "contract", *FEES)}


def reading_config(settings: Settings) -> ReadConfig:
    """Takes the settings for reading from those of any command, so that one file serves them all."""
    names = [name for name in settings if name.startswith(READ_PREFIXES) or not _is_known_section(name, "space")]
    return build_config(ReadConfig, {name: settings[name] for name in names})


def _is_known_section(name: str, *others: str) -> bool:
    from leadline.research.experiment import SECTIONS

    return name.split(".")[0] in {*SECTIONS, *others}


def warn_of_unused_read_settings(
    market: Market | Sequence[Market], settings: Settings, *, trading: bool = False, several: bool = False
) -> None:
    """Warns of settings for reading that have no effect, since the market has been read already."""
    if (trading or several) and isinstance(market, list | tuple):
        for each in market[:1]:
            warn_of_unused_read_settings(each, settings, trading=trading)
        return
    require_market(market)
    assert isinstance(market, Market)
    used, wanted = as_mapping(market.read_with or ReadConfig()), as_mapping(reading_config(settings))
    still_apply = ["data.workers", "data.multiplier"] if trading else ["data.workers"]
    names = (name for name in settings if name.startswith(("data.", "columns.")) and name not in still_apply)
    if ignored := ", ".join(name for name in names if wanted[name] != used[name]):
        warn(f"The market was read without {ignored}, so that has no effect here. Give it to leadline.read.")


def folder_of(argument: str, path: PathLike | None) -> RunFolder | None:
    if not isinstance(path, str | os.PathLike | None):
        raise LeadlineError(f"`{argument}` is a run's folder, not a {type(path).__name__}.")
    return None if path is None else RunFolder(Path(path).expanduser())


def is_table_of_forecasts(source: object) -> bool:
    """Tells a table, or its file, from a run."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        return path.is_file() or (not path.exists() and path.suffix.lower() in (".parquet", ".pq", ".csv"))
    return is_table(source) or isinstance(source, Mapping)


def files_of_runs(runs: object) -> list[Path]:
    """Returns the files of the folders in a `Models` argument."""
    listed = runs if isinstance(runs, list | tuple) else [runs]
    folders = [RunFolder(Path(run).expanduser()) for run in listed if isinstance(run, str | os.PathLike)]
    return [file for folder in folders for file in folder.files("agent")]  # which include all of a forecaster's


def load_models(runs: object, device: str) -> list["Forecaster | Agent"]:
    """Returns the models of a `Models` argument, loading stored runs.

    In a process that has no PyTorch yet, a forecaster that streams natively imports it only once it needs to.
    """
    if runs is None:
        return []
    from leadline.forecast.forecaster import Forecaster
    from leadline.forecast.run import read_run
    from leadline.trading.trained_models import TradingAgent

    listed = runs if isinstance(runs, list | tuple) else [runs]
    if wrong := [run for run in listed if not isinstance(run, Forecaster | TradingAgent | str | os.PathLike)]:
        advice = " A backtest takes a table as forecasts=." if is_table(wrong[0]) else ""
        if callable(wrong[0]):
            advice = " Give a strategy as strategy=."
        raise LeadlineError(
            f"A forecaster, an agent or a run's folder is needed, not a {type(wrong[0]).__name__}.{advice}"
        )
    target, may_defer = _DeviceChoice(device), device in ("auto", "cpu") and "torch" not in sys.modules

    def load(path: PathLike) -> "Forecaster | Agent":
        if (folder := RunFolder(Path(path).expanduser())).kind != "agent":
            return Forecaster(read_run(folder, target, may_defer=may_defer))
        from leadline.agents.agent import load_agent

        return load_agent(folder, target())

    with fetching(listed) as fetched:
        return [load(run) if isinstance(run, str | os.PathLike) else run for run in fetched]


class _DeviceChoice:
    """Chooses when it is first called, and only once, since `auto` prints its choice."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._device: torch.device | None = None

    def __call__(self) -> "torch.device":
        from leadline.runtime.device import choose_device

        self._device = self._device or choose_device(self._name)
        return self._device
