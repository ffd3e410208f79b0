"""Reading files for a saved run, the way that the run read its own."""

from collections.abc import Sequence
from pathlib import Path

import torch

from leadline.data.market import BookKey, Market
from leadline.features.cache import read_with_features
from leadline.forecast.config import ForecastConfig
from leadline.forecast.forecaster import Forecaster, load_forecaster
from leadline.forecast.provenance import Provenance
from leadline.forecast.stored import checked_manifest
from leadline.runs import settings
from leadline.runs.folder import RunFolder
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_FIXED_BY_TRAINING = "model.", "train.", "controllers.", "split."
_FORM = "max_gap", "hours", "fixed_point", "decimal", "day_first", "time_unit", "timezone", "bar_stamp", "bar_interval"
INHERITED_READ_SETTINGS = "columns.", *(f"data.{name}" for name in _FORM)


def load_and_read(
    folder: RunFolder, files: Sequence[Path], device: torch.device, given: settings.Settings
) -> tuple[Forecaster, Market]:
    """Of several instruments the run's own is taken."""
    folder.require_finished()
    checked_manifest(folder)
    stored = settings.read_toml(folder.config)
    before = settings.as_mapping(settings.build_config(ForecastConfig, stored))
    for name, value in settings.as_mapping(settings.build_config(ForecastConfig, stored, given)).items():
        if name.startswith(_FIXED_BY_TRAINING) and value != before[name]:
            raise LeadlineError(f"The setting {name} was fixed when {folder.path} was trained. Leave it out here.")
    model = load_forecaster(folder, device, given)
    return model, read_with_features(
        files, settings.build_config(ForecastConfig, inherited_read_settings(folder, given), given), book_key_of(folder)
    )


def inherited_read_settings(folder: RunFolder, given: settings.Settings) -> dict[str, object]:
    """What the run knew of the files' form, unless overridden."""
    stored = settings.read_toml(folder.config)
    inherited = {
        name: value for name, value in stored.items() if name.startswith(INHERITED_READ_SETTINGS) and name not in given
    }
    if any(name.startswith("columns.") for name in given):
        inherited = {name: value for name, value in inherited.items() if not name.startswith("columns.")}
    if inherited:
        note(f"Reading as the run did, with its {', '.join(inherited)}.")
    return inherited


def book_key_of(folder: RunFolder) -> BookKey:
    """The run's own instrument and venue, to take from files that hold several."""
    provenance = Provenance.read(folder)
    return BookKey(provenance.symbol, publisher=provenance.publisher)
