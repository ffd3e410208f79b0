"""Reading files for a saved run, the way that the run read its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from leadline.data.market import Market
from leadline.data.readers import read_market
from leadline.forecast.config import ForecastConfig
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.runtime import settings
from leadline.runtime.errors import LeadlineError
from leadline.runtime.run_folder import RunFolder

_FIXED_BY_TRAINING = "model.", "train.", "split."


def load_and_read(
    folder: RunFolder, files: Sequence[Path], device: torch.device, given: Mapping[str, Any]
) -> tuple[Forecaster, Market]:
    """Of several instruments the run's own is taken. Its gap setting holds unless another is given."""
    folder.require_finished()
    stored = settings.read_toml(folder.config)
    before = settings.as_mapping(settings.build(ForecastConfig, stored))
    for name, value in settings.as_mapping(settings.build(ForecastConfig, stored, given)).items():
        if name.startswith(_FIXED_BY_TRAINING) and value != before[name]:
            raise LeadlineError(f"The setting {name} was fixed when {folder.path} was trained. Leave it out here.")
    model = load_forecaster(folder, device, given)
    config = settings.build(ForecastConfig, {"data.max_gap": before["data.max_gap"]}, given)
    return model, read_market(files, config.data, prefer=folder.read_manifest()["data"]["symbol"])
