"""Kinds of argument that the public functions share."""

import datetime
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from leadline.data.config import ReadConfig
from leadline.data.market import Market, require_market
from leadline.runs.folder import RunFolder
from leadline.runs.settings import (
    READ_PREFIXES,
    Settings,
    TunedName,
    as_mapping,
    build_config,
    merge_settings,
)
from leadline.runtime.errors import LeadlineError, warn

if TYPE_CHECKING:
    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster

PathLike = str | os.PathLike[str]
Moment = str | datetime.date | int
Models: TypeAlias = "Forecaster | Agent | PathLike | Sequence[Forecaster | PathLike] | None"


def folder_of(name: str, path: PathLike | None) -> RunFolder | None:
    if not isinstance(path, str | os.PathLike | None):
        raise LeadlineError(f"`{name}` is a run's folder, not a {type(path).__name__}.")
    return None if path is None else RunFolder(Path(path).expanduser())


def warn_of_reading(market: Market, given: Mapping[str, Any], *, trading: bool = False) -> None:
    """A market has been read already, so settings for reading come too late."""
    require_market(market)
    used, wanted = as_mapping(market.read_with or ReadConfig()), as_mapping(reading_config(given))
    still_used = ["data.workers", *["data.multiplier"] * trading]
    names = (name for name in given if name.startswith(("data.", "columns.")) and name not in still_used)
    if idle := [name for name in names if wanted[name] != used[name]]:
        warn(f"The market was read without {', '.join(idle)}, so that has no effect here. Give it to leadline.read.")


def user_settings(config: PathLike | None, *layers: Settings | None) -> dict[str, object]:
    """Merges a TOML file and the layers over it. A tuned setting of a section that no command has stays an error."""
    settings = merge_settings(config, *layers)
    return {
        name if isinstance(name, TunedName) and _is_known_section(name) else str(name): value
        for name, value in settings.items()
    }


def reading_config(settings: Settings) -> ReadConfig:
    """Takes the settings for reading from those of any command, so that one file serves them all."""
    names = [name for name in settings if name.startswith(READ_PREFIXES) or not _is_known_section(name, "space")]
    return build_config(ReadConfig, {name: settings[name] for name in names})


def _is_known_section(name: str, *others: str) -> bool:
    from leadline.research.experiment import SECTIONS

    return name.split(".")[0] in {*SECTIONS, *others}
