"""Kinds of argument that the public functions share."""

import datetime
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from leadline.data.config import ReadConfig, reading_config
from leadline.data.market import Market, require_market
from leadline.runs.folder import RunFolder
from leadline.runs.settings import as_mapping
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
