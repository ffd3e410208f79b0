"""A forecaster's run: what it holds, and reading it from its folder."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from leadline.data.config import TunedConfig
from leadline.features.sets import feature_spec, stored_feature_set
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.expected_move import ExpectedMoveFit
from leadline.forecast.model import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.warm_start import WarmStart
from leadline.runs import formats
from leadline.runs.folder import RunFolder
from leadline.runs.formats import Document
from leadline.runs.settings import Settings, build_config, read_toml
from leadline.runs.tensors import load_tensors
from leadline.runtime.device import seeded
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing

TELEMETRY_PREFIX = "signals."  # before the gauges' names in model.safetensors


@dataclass(frozen=True)
class ForecastRun:
    model: ForecastModel
    config: ForecastConfig
    provenance: Provenance
    expected_move: ExpectedMoveFit
    metrics: dict[str, Any]
    telemetry: dict[str, Tensor]  # as it stood with the kept weights

    def tensors(self) -> dict[str, Tensor]:
        """Returns what model.safetensors holds."""
        return self.model.state_dict() | {TELEMETRY_PREFIX + name: value for name, value in self.telemetry.items()}

    def warm_start(self) -> WarmStart:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.tensors().items()}
        return WarmStart(arrays, self.model.horizons, self.provenance)


def make_manifest(model: ForecastModel, provenance: Provenance) -> dict[str, object]:
    return {
        "horizons": model.horizons,
        "spans": list(model.spans.values()),
        "features": feature_spec(model.features),
        "data": provenance.to_json(),
    }


def checked_manifest(folder: RunFolder) -> Document:
    """Returns the manifest, or raises unless it is a forecaster's whose features this Leadline computes."""
    manifest = folder.read_manifest()
    with parsing(folder.manifest):
        if manifest["kind"] != "forecaster":
            raise LeadlineError(f"{folder.path}: this is a run of the kind {manifest['kind']!r}, not a forecaster's.")
        stored_feature_set(manifest["features"], folder.path)
    return manifest


def read_run(folder: RunFolder, overrides: Settings | None = None) -> ForecastRun:
    """Returns a finished run, with its model on the CPU."""
    folder.require_finished()
    manifest = checked_manifest(folder)
    config = build_config(ForecastConfig, read_toml(folder.config), overrides or {})
    with parsing(folder.manifest), seeded(0, torch.device("cpu")):
        spans = dict(zip(manifest["horizons"], manifest["spans"], strict=True))
        configs = [ModelConfig(**fields) for fields in manifest["blended"]] if "blended" in manifest else [config.model]
        model = ForecastModel(configs, manifest["features"]["kind"], spans)
        provenance = Provenance.from_json(manifest["data"])
    metrics = folder.read_metrics()
    stored = load_tensors(folder.model, formats.MODEL)
    stored.copy_into(model.state_dict())
    with parsing(folder.model):
        expected_move = ExpectedMoveFit(**stored.metadata["expected_move"])
    telemetry = {
        name.removeprefix(TELEMETRY_PREFIX): value
        for name, value in stored.tensors.items()
        if name.startswith(TELEMETRY_PREFIX)
    }
    return ForecastRun(model, config, provenance, expected_move, metrics, telemetry)


def tuning_of(folder: RunFolder) -> TunedConfig:
    return build_config(ForecastConfig, read_toml(folder.config)).tuned
