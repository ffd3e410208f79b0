"""The settings that a command inherits from a stored run: to read files as it did, or to refresh it with `--init`."""

from collections.abc import Sequence
from pathlib import Path

import torch

from leadline.data.market import BookKey, Market
from leadline.features.cache import read_with_features
from leadline.forecast.config import PER_RUN_SETTINGS, ForecastConfig
from leadline.forecast.forecaster import Forecaster, checked_manifest, load_forecaster
from leadline.forecast.provenance import Provenance
from leadline.runs.folder import RunFolder
from leadline.runs.formats import Document
from leadline.runs.settings import Settings, as_mapping, build_config, read_toml
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_FIXED_BY_TRAINING = "model.", "train.", "controllers.", "split."
_FORM = "max_gap", "hours", "fixed_point", "decimal", "day_first", "time_unit", "timezone", "bar_stamp", "bar_interval"
_READ_SETTINGS = "columns.", *(f"data.{name}" for name in _FORM)


def load_and_read(
    folder: RunFolder, files: Sequence[Path], device: torch.device, overrides: Settings
) -> tuple[Forecaster, Market]:
    """Returns a run, and the files read as its own were. From files of several instruments it takes the run's."""
    folder.require_finished()
    checked_manifest(folder)
    stored = read_toml(folder.config)
    before = as_mapping(build_config(ForecastConfig, stored))
    for name, value in as_mapping(build_config(ForecastConfig, stored, overrides)).items():
        if name.startswith(_FIXED_BY_TRAINING) and value != before[name]:
            raise LeadlineError(f"The setting {name} was fixed when {folder.path} was trained. Leave it out here.")
    model = load_forecaster(folder, device, overrides)
    config = build_config(ForecastConfig, inherited_read_settings(folder, overrides), overrides)
    return model, read_with_features(files, config, book_key_of(folder))


def inherited_read_settings(folder: RunFolder, overrides: Settings) -> dict[str, object]:
    """Returns the run's settings for the format of its files, less those that are overridden."""
    stored = read_toml(folder.config)
    inherited = {name: stored[name] for name in stored if name.startswith(_READ_SETTINGS) and name not in overrides}
    if any(name.startswith("columns.") for name in overrides):
        inherited = {name: value for name, value in inherited.items() if not name.startswith("columns.")}
    if inherited:
        note(f"Reading as the run did, with its {', '.join(inherited)}.")
    return inherited


def book_key_of(folder: RunFolder) -> BookKey:
    """Returns the run's instrument and venue, to take from files that hold several."""
    provenance = Provenance.read(folder)
    return BookKey(provenance.symbol, publisher=provenance.publisher)


def refresh_config(overrides: Settings, out: RunFolder | None) -> ForecastConfig:
    """Returns the settings of the run that `train.init` names, under the user's. Its model and horizons are fixed."""
    parent = _parent_folder(str(overrides["train.init"]), out)
    horizons, metrics = checked_manifest(parent)["horizons"], parent.read_metrics()
    if not metrics.get("training"):
        model = metrics.get("model")
        advice = "Refresh its members and blend them again." if metrics.get("members") else "Train it without --init."
        raise LeadlineError(f"{parent.path}: this {model} run has no network of its own to go on from. {advice}")
    inherited: Document = {
        name: value
        for name, value in read_toml(parent.config).items()
        if name.startswith(("model.", "controllers.", "train.", "score.", "tuned.", *_READ_SETTINGS))
        and name.split(".")[1] not in PER_RUN_SETTINGS
    }
    inherited.setdefault("train.horizons", horizons)
    if len(inherited.get("train.horizon_weights") or horizons) != len(inherited["train.horizons"]):
        del inherited["train.horizon_weights"]  # they were for the default horizons, of which some did not fit
    before, config = build_config(ForecastConfig, inherited), build_config(ForecastConfig, inherited, overrides)
    changed = [f"model.{key}" for key, value in config.model if value != getattr(before.model, key)]
    if set(config.train.horizons or ()) != set(before.train.horizons or ()):
        changed.append("train.horizons")
    if changed:
        raise LeadlineError(
            f"A refreshed run keeps the model and the horizons of {parent.path}. Leave out {changed[0]}."
        )
    return config


def _parent_folder(init: str, out: RunFolder | None) -> RunFolder:
    if init.startswith("models:/"):
        raise LeadlineError(
            "--init takes a run's folder. Copy the registered run into one with `leadline models pull`."
        )
    parent = RunFolder(Path(init).expanduser())
    if not parent.manifest.is_file():
        raise LeadlineError(f"{parent.path}: no run here to start from. It was named by --init, or by train.init.")
    parent.require_finished()
    if out and out.path.resolve() == parent.path.resolve():
        raise LeadlineError(f"{parent.path}: a refreshed run needs a folder of its own, so that this one is kept.")
    return parent
