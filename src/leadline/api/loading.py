"""Loading runs of either kind. Until there is one to load, PyTorch is not imported."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leadline.runs.folder import RunFolder
from leadline.runtime.errors import LeadlineError

if TYPE_CHECKING:
    import torch

    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster


def load_run(folder: RunFolder, device: "torch.device") -> "Forecaster | Agent":
    from leadline.agents.agent import load_agent
    from leadline.forecast.forecaster import load_forecaster

    return load_agent(folder, device) if folder.kind == "agent" else load_forecaster(folder, device, {})


def load_models(given: object, device: str) -> list["Forecaster | Agent"]:
    """From a forecaster, an agent, a run's folder, a list of those, or None."""
    if given is None:
        return []
    from leadline.agents.agent import Agent
    from leadline.forecast.forecaster import Forecaster
    from leadline.runtime.device import choose_device

    runs: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if odd := [run for run in runs if not isinstance(run, Forecaster | Agent | str | os.PathLike)]:
        raise LeadlineError(f"A forecaster, an agent or a run's folder is needed, not a {type(odd[0]).__name__}.")
    place = functools.cache(lambda: choose_device(device))
    return [
        run if isinstance(run, Forecaster | Agent) else load_run(RunFolder(Path(run).expanduser()), place())
        for run in runs
    ]
