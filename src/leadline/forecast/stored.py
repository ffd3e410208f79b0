"""A forecaster's run: what it holds, and writing it to its folder and reading it back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import cast

import torch
from torch import Tensor

from leadline.data.config import TunedConfig
from leadline.features.sets import feature_spec, stored_feature_set
from leadline.forecast.builtin_predictors import stored_predictor
from leadline.forecast.config import ForecastConfig
from leadline.forecast.expected_move import ExpectedMoveFit
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.warm_start import TELEMETRY_PREFIX, WarmStart
from leadline.report.forecast import forecast_report
from leadline.runs import formats
from leadline.runs.folder import RunFolder
from leadline.runs.metrics.forecast import ForecastMetrics
from leadline.runs.settings import Settings, build_config, read_toml
from leadline.runs.tensors import load_tensors, save_tensors
from leadline.runtime.device import seeded
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing, write_text


@dataclass(frozen=True)
class ForecastRun:
    model: ForecastModel
    config: ForecastConfig
    provenance: Provenance
    expected_move: ExpectedMoveFit
    metrics: ForecastMetrics
    telemetry: Mapping[str, Tensor]  # as it stood with the kept weights

    def tensors(self) -> dict[str, Tensor]:
        """Returns what model.safetensors holds."""
        return self.model.tensors() | {TELEMETRY_PREFIX + name: value for name, value in self.telemetry.items()}

    def warm_start(self) -> WarmStart:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.tensors().items()}
        return WarmStart(arrays, self.model.horizons, self.provenance)


def make_manifest(model: ForecastModel, provenance: Provenance) -> dict[str, object]:
    return {
        "horizons": model.horizons,
        "spans": list(model.spans.values()),
        "features": feature_spec(model.predictor.feature_set),
        "data": provenance.to_json(),
    }


def save_run(folder: RunFolder, run: ForecastRun) -> None:
    folder.replace_earlier_run()
    if not folder.telemetry.exists():
        write_text(folder.telemetry, "")
    save_tensors(folder.model, formats.MODEL, run.tensors(), {"expected_move": asdict(run.expected_move)})
    folder.finish(forecast_report(run.metrics, folder.read_telemetry()), run.metrics)


def checked_manifest(folder: RunFolder) -> formats.Document:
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
        model = ForecastModel(stored_predictor(config, manifest, spans), spans)
        provenance = Provenance.from_json(manifest["data"])
    metrics = cast(ForecastMetrics, folder.read_metrics())
    stored = load_tensors(folder.model, formats.MODEL)
    stored.copy_into(model.tensors())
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
