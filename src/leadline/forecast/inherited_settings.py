"""Reading files as a stored run read its own."""

from collections.abc import Sequence
from pathlib import Path

import torch

from leadline.data.market import BookKey, Market
from leadline.features.cache import read_with_features
from leadline.forecast.config import FILE_FORMAT_SETTINGS, FIXED_BY_TRAINING, ForecastConfig
from leadline.forecast.forecaster import Forecaster, checked_manifest, load_forecaster
from leadline.forecast.provenance import Provenance
from leadline.runs.folder import RunFolder
from leadline.runs.settings import Settings, as_mapping, build_config, read_toml
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError


def load_and_read(
    folder: RunFolder, files: Sequence[Path], device: torch.device, overrides: Settings
) -> tuple[Forecaster, Market]:
    """Returns a run, and the files read as its own were. From files of several instruments it takes the run's."""
    folder.require_finished()
    checked_manifest(folder)
    stored = read_toml(folder.config)
    before = as_mapping(build_config(ForecastConfig, stored))
    for name, value in as_mapping(build_config(ForecastConfig, stored, overrides)).items():
        if name.startswith(FIXED_BY_TRAINING) and value != before[name]:
            raise LeadlineError(f"The setting {name} was fixed when {folder.path} was trained. Leave it out here.")
    model = load_forecaster(folder, device, overrides)
    config = build_config(ForecastConfig, inherited_read_settings(folder, overrides), overrides)
    return model, read_with_features(files, config, book_key_of(folder))


def inherited_read_settings(folder: RunFolder, overrides: Settings) -> dict[str, object]:
    """Returns the run's settings for the format of its files, less those that are overridden."""
    stored = read_toml(folder.config)
    inherited = {
        name: stored[name] for name in stored if name.startswith(FILE_FORMAT_SETTINGS) and name not in overrides
    }
    if any(name.startswith("columns.") for name in overrides):
        inherited = {name: value for name, value in inherited.items() if not name.startswith("columns.")}
    if inherited:
        note(f"Reading as the run did, with its {', '.join(inherited)}.")
    return inherited


def book_key_of(folder: RunFolder) -> BookKey:
    """Returns the run's instrument and venue, to take from files that hold several."""
    provenance = Provenance.read(folder)
    return BookKey(provenance.symbol, publisher=provenance.publisher)
