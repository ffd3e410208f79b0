"""A forecaster's run: what it holds, and saving and reading it. A run that only streams needs no PyTorch."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
import safetensors.numpy

from leadline.data.config import TunedConfig
from leadline.data.market import BookKey
from leadline.features.extra import feature_manifest, stored_extra, with_extra
from leadline.features.labels import Horizon
from leadline.features.sets import stored_feature_set
from leadline.forecast.config import FILE_FORMAT_SETTINGS, NETWORKS, ForecastConfig, ModelConfig
from leadline.forecast.outputs import SIZE_OUTPUT, ExpectedMoveFit
from leadline.forecast.own_models import is_network
from leadline.forecast.provenance import TELEMETRY_PREFIX, Provenance
from leadline.forecast.stages import chains
from leadline.forecast.tree_heaps import read_heaps
from leadline.runs import versions
from leadline.runs.checksum import read_checked
from leadline.runs.folder import ESTIMATORS_FILE, TREES_FILE, RunFolder
from leadline.runs.schemas import ForecastMetrics
from leadline.runs.settings import Settings, as_mapping, build_config, read_toml
from leadline.runtime.files import atomic_write, parsing, write_text
from leadline.runtime.messages import LeadlineError, note
from leadline.runtime.plugins import REGISTERED, file_of

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from leadline.forecast.predictor import ForecastModel


class StoredModel:
    """A run's weights as arrays. It streams by itself, and is loaded into PyTorch only when more is asked of it."""

    def __init__(
        self,
        folder: RunFolder,
        manifest: versions.Document,
        config: ForecastConfig,
        device: "Callable[[], torch.device]",
    ) -> None:
        self._folder, self._manifest, self._config, self._device = folder, manifest, config, device
        with parsing(folder.model):
            self._metadata = versions.MODEL.upgrade(read_checked(folder.model, versions.MODEL), folder.model)
            self._arrays = safetensors.numpy.load_file(folder.model)
            self.expected_move = ExpectedMoveFit(**self._metadata["expected_move"])
        digests = self._metadata.get("files", {})
        self._files = {name: _checked_bytes(folder.path / Path(name).name, digest) for name, digest in digests.items()}
        with parsing(folder.manifest):
            self.horizons: tuple[Horizon, ...] = tuple(manifest["horizons"])
            self.feature_set = with_extra(stored_feature_set(manifest["features"], folder.path), stored_extra(manifest))
            configs = [ModelConfig(**own) for own in manifest["blended"]] if "blended" in manifest else [config.model]
        self._networks = [own for own in configs if own.name not in ("logistic", "lightgbm")]

    @property
    def streams_natively(self) -> bool:
        return ESTIMATORS_FILE not in self._files and all(own.name in chains.NATIVE_NETWORKS for own in self._networks)

    def live_model(self) -> chains.LiveModel:
        """Returns the same as `ForecastModel.live_model`, for a model that streams natively."""
        weights = {name: array for name, array in self._arrays.items() if not name.startswith(TELEMETRY_PREFIX)}
        outputs, features = SIZE_OUTPUT + any(own.size_head for own in self._networks), self.feature_set
        with parsing(self._folder.model):
            if name := next((name for name, array in weights.items() if not np.isfinite(array).all()), None):
                raise ValueError(f"{name} is not finite")
            factors = chains.output_factors(weights["factors"], self.expected_move, self.horizons, outputs)
            files = [] if "shares" in weights else [self._files[TREES_FILE]]  # else the trees are only a baseline
            calls = [chains.baseline_chain(weights, features, is_added=not files)]
            calls += [chains.trees_chain(read_heaps(json.loads(text)), features, factors) for text in files]
            for index, config in enumerate(self._networks):
                if (shares := weights["shares"][index] * factors).any():
                    calls += chains.network_chains(
                        chains.under(f"networks.{index}.", weights), config, features, shares
                    )
        coefficients = self.expected_move.coefficients(self.horizons)
        return chains.LiveModel(calls, None, coefficients, outputs > SIZE_OUTPUT, chains.digest_of(weights, files))

    @cached_property
    def loaded(self) -> "tuple[ForecastModel, dict[str, Tensor]]":
        """The model on its device, and the telemetry that was stored with it."""
        import torch

        from leadline.forecast.builtin_predictors import stored_model
        from leadline.runs.tensors import TensorFile
        from leadline.runtime.device import default_precision, seeded

        tensors = {name: torch.from_numpy(array) for name, array in self._arrays.items()}
        with parsing(self._folder.manifest), default_precision(), seeded(0, torch.device("cpu")):
            model = stored_model(self._config, self._manifest, self._files)
        TensorFile(self._folder.model, tensors, self._metadata).load_weights(model.tensors())
        model.expected_move = self.expected_move
        names = [name for name in tensors if name.startswith(TELEMETRY_PREFIX)]
        return model.to(self._device()), {name.removeprefix(TELEMETRY_PREFIX): tensors[name] for name in names}


@dataclass(frozen=True)
class ForecastRun:
    source: "ForecastModel | StoredModel"
    config: ForecastConfig
    provenance: Provenance
    metrics: ForecastMetrics
    telemetry: "Mapping[str, Tensor]"  # as it stood with the kept weights. A `StoredModel` holds its own.

    @property
    def model(self) -> "ForecastModel":
        return self.source.loaded[0] if isinstance(self.source, StoredModel) else self.source

    @property
    def expected_move(self) -> ExpectedMoveFit:
        return self.source.expected_move

    def tensors(self) -> "dict[str, Tensor]":
        """Returns what model.safetensors holds."""
        telemetry = self.source.loaded[1] if isinstance(self.source, StoredModel) else self.telemetry
        return self.model.tensors() | {TELEMETRY_PREFIX + name: value for name, value in telemetry.items()}


def make_manifest(model: "ForecastModel", provenance: Provenance) -> dict[str, object]:
    networks = getattr(model.predictor, "networks", [])
    own = [network.config.name for network in networks if network.config.name not in NETWORKS]
    return {
        "horizons": model.horizons,
        "spans": list(model.spans.values()),
        **feature_manifest(model.predictor.feature_set),
        "plugins": {name: file_of(REGISTERED["model"][name]) for name in own},
        "data": provenance.to_json(),
    }


def save_run(folder: RunFolder, run: ForecastRun) -> None:
    from leadline.report.forecast import forecast_report
    from leadline.runs.tensors import save_tensors

    if not folder.telemetry.exists():
        write_text(folder.telemetry, "")
    digests = {}
    for name, content in run.model.files().items():
        with atomic_write(folder.path / name) as file:
            file.write(content)
        digests[name] = hashlib.sha256(content).hexdigest()
    metadata = {"expected_move": asdict(run.expected_move), "files": digests}
    save_tensors(folder.model, versions.MODEL, run.tensors(), metadata)
    folder.finish(forecast_report(run.metrics, folder.read_telemetry()), run.metrics)


def checked_manifest(folder: RunFolder) -> versions.Document:
    """Returns the manifest, or raises unless it is a forecaster's whose features this Leadline computes."""
    manifest = folder.read_manifest()
    with parsing(folder.manifest):
        if manifest["kind"] != "forecaster":
            raise LeadlineError(f"{folder.path}: this is a run of the kind {manifest['kind']!r}, not a forecaster's.")
        stored_feature_set(manifest["features"], folder.path)
    return manifest


def read_run(
    folder: RunFolder,
    device: "Callable[[], torch.device]",
    overrides: Settings | None = None,
    *,
    may_defer: bool = False,
) -> ForecastRun:
    """Returns a finished run. With `may_defer`, a model that streams natively is not yet loaded into PyTorch."""
    folder.require_finished()
    manifest = checked_manifest(folder)
    config = build_config(ForecastConfig, read_toml(folder.config), overrides or {})
    for name, file in manifest.get("plugins", {}).items():
        if not is_network(name):
            raise LeadlineError(
                f"{folder.path}: the run needs the model {name!r}, and opening a run imports no code. Call "
                f"leadline.register_model first, or give --plugin {file or 'FILE.py'}."
            )
    metrics = cast(ForecastMetrics, folder.read_metrics())
    stored = StoredModel(folder, manifest, config, device)
    with parsing(folder.manifest):
        provenance = Provenance.from_json(manifest["data"])
    if may_defer and stored.streams_natively:
        return ForecastRun(stored, config, provenance, metrics, {})
    return ForecastRun(stored.loaded[0], config, provenance, metrics, stored.loaded[1])


def _checked_bytes(path: Path, sha256: str) -> bytes:
    with parsing(path):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != sha256:
            raise ValueError("its checksum differs")
    return content


def tuning_of(folder: RunFolder) -> TunedConfig:
    return build_config(ForecastConfig, read_toml(folder.config)).tuned


def inherited_read_settings(folder: RunFolder, overrides: Settings) -> dict[str, object]:
    """Returns the run's settings for the format of its files, less those that are overridden."""
    stored, defaults = read_toml(folder.config), as_mapping(ForecastConfig())
    names = [name for name in stored if name.startswith(FILE_FORMAT_SETTINGS) and name not in overrides]
    names = [name for name in names if stored[name] != defaults.get(name)]
    if any(name.startswith("columns.") for name in overrides):
        names = [name for name in names if not name.startswith("columns.")]
    if names:
        note(f"Reading as the run did, with its {', '.join(names)}.")
    return {name: stored[name] for name in names}


def book_key_of(folder: RunFolder) -> BookKey | None:
    """Returns the run's instrument and venue, to take from files that hold several, if it has only one."""
    provenance = Provenance.read(folder)
    return None if provenance.peers else BookKey(provenance.symbol, publisher=provenance.publisher)
