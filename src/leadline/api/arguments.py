"""Kinds of argument that the public functions share."""

import datetime
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from leadline.runtime.errors import LeadlineError
from leadline.runtime.run_folder import RunFolder

if TYPE_CHECKING:
    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster

PathLike = str | os.PathLike[str]
Moment = str | datetime.date
Models: TypeAlias = "Forecaster | Agent | PathLike | Sequence[Forecaster | PathLike] | None"


def folder_of(name: str, path: PathLike | None) -> RunFolder | None:
    if not isinstance(path, str | os.PathLike | None):
        raise LeadlineError(f"`{name}` is a run's folder, not a {type(path).__name__}.")
    return None if path is None else RunFolder(Path(path).expanduser())
