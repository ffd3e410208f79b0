"""A forecaster's run on disk: what its manifest holds, and reading it back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from leadline.data.config import TunedConfig
from leadline.features.sets import BOOK_AND_LEVELS, FEATURE_SETS
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.model import ForecastModel
from leadline.runs import settings
from leadline.runs.folder import RunFolder, load_tensors, parsing, restore_tensors
from leadline.runs.settings import build_config, read_toml
from leadline.runtime.device import seeded
from leadline.runtime.errors import LeadlineError

KIND = "forecaster"
SIGNALS = "signals."  # before the names of the bus's slots in model.safetensors


@dataclass(frozen=True)
class StoredRun:
    model: ForecastModel  # on the CPU
    config: ForecastConfig
    trained_on: dict[str, Any]
    metrics: dict[str, Any]
    signals: dict[str, Tensor]  # the bus, as it stood with the kept weights


def make_manifest(model: ForecastModel, trained_on: Mapping[str, Any]) -> dict[str, Any]:
    features = {name: getattr(model.features, name) for name in ("kind", "version", "fingerprint")}
    return {
        "kind": KIND,
        "horizons": model.horizons,
        "spans": list(model.spans.values()),
        "features": features | {"levels": model.features == BOOK_AND_LEVELS},
        "data": trained_on,
    }


def checked_manifest(folder: RunFolder) -> dict[str, Any]:
    manifest = folder.read_manifest()
    with parsing(folder.manifest):
        if manifest["kind"] != KIND:
            raise LeadlineError(f"{folder.path}: this is a run of the kind {manifest['kind']!r}, not a forecaster's.")
        features = manifest["features"]
        current = BOOK_AND_LEVELS if features["levels"] else FEATURE_SETS[features["kind"]]
        if features["fingerprint"] != current.fingerprint:
            raise LeadlineError(
                f"{folder.path}: the run learned from other features (version {features['version']}) "
                f"than this Leadline computes (version {current.version}). Upgrade Leadline, or train again."
            )
    return manifest


def read_run(folder: RunFolder, overrides: Mapping[str, Any] | None = None) -> StoredRun:
    folder.require_finished()
    manifest = checked_manifest(folder)
    config = settings.build_config(ForecastConfig, settings.read_toml(folder.config), overrides or {})
    with parsing(folder.manifest), seeded(0, torch.device("cpu")):
        spans = dict(zip(manifest["horizons"], manifest["spans"], strict=True))
        configs = [ModelConfig(**own) for own in manifest["blended"]] if "blended" in manifest else [config.model]
        model = ForecastModel(configs, manifest["features"]["kind"], spans)
        trained_on = manifest["data"]
    tensors = load_tensors(folder.model)[0]
    restore_tensors(folder.model, model.state_dict(), tensors)
    signals = {name.removeprefix(SIGNALS): own for name, own in tensors.items() if name.startswith(SIGNALS)}
    return StoredRun(model, config, trained_on, folder.read_metrics(), signals)


def tuning_of(folder: RunFolder) -> TunedConfig:
    return build_config(ForecastConfig, read_toml(folder.config)).tuned
