"""Reading files for a saved run, the way that the run read its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from leadline.data.market import Book, Market
from leadline.data.reading import read_market
from leadline.forecast.config import ForecastConfig
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.forecast.stored import checked_manifest
from leadline.runs import settings
from leadline.runs.folder import RunFolder, reading
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_FIXED_BY_TRAINING = "model.", "train.", "controllers.", "split."
_FORM = "max_gap", "hours", "fixed_point", "decimal", "day_first", "time_unit", "timezone", "bar_stamp", "bar_interval"
READ_ALIKE = "columns.", *(f"data.{name}" for name in _FORM)


def load_and_read(
    folder: RunFolder, files: Sequence[Path], device: torch.device, given: Mapping[str, Any]
) -> tuple[Forecaster, Market]:
    """Of several instruments the run's own is taken."""
    folder.require_finished()
    checked_manifest(folder)
    stored = settings.read_toml(folder.config)
    before = settings.as_mapping(settings.build(ForecastConfig, stored))
    for name, value in settings.as_mapping(settings.build(ForecastConfig, stored, given)).items():
        if name.startswith(_FIXED_BY_TRAINING) and value != before[name]:
            raise LeadlineError(f"The setting {name} was fixed when {folder.path} was trained. Leave it out here.")
    model = load_forecaster(folder, device, given)
    return model, read_market(files, settings.build(ForecastConfig, read_alike(folder, given), given), book_of(folder))


def read_alike(folder: RunFolder, given: Mapping[str, Any]) -> dict[str, Any]:
    """What the run knew of the files' form, unless overridden."""
    stored = settings.read_toml(folder.config)
    inherited = {name: value for name, value in stored.items() if name.startswith(READ_ALIKE) and name not in given}
    if any(name.startswith("columns.") for name in given):
        inherited = {name: value for name, value in inherited.items() if not name.startswith("columns.")}
    if inherited:
        note(f"Reading as the run did, with its {', '.join(inherited)}.")
    return inherited


def book_of(folder: RunFolder) -> Book:
    """The run's own instrument and venue, to take from files that hold several."""
    with reading(folder.manifest):
        trained_on = folder.read_manifest()["data"]
        return Book(trained_on["symbol"], publisher=trained_on["publisher"])
