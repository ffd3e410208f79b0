"""A trained forecaster: its run on disk, the public `Forecaster`, and reading files as the run read its own."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

import pyarrow as pa
import torch
from torch import Tensor

from leadline.data.config import TunedConfig
from leadline.data.io.file_names import listed
from leadline.data.market import BookKey, Float32Array, Market
from leadline.features.extra import extra_of, feature_manifest, require_extra_features, scaled_as
from leadline.features.labels import Horizon
from leadline.features.leaks import likely_leaks
from leadline.features.reading import read_with_features
from leadline.features.sets import FeatureSet, stored_feature_set
from leadline.forecast.builtin_predictors import NetworkSum, stored_model
from leadline.forecast.config import FILE_FORMAT_SETTINGS, FIXED_BY_TRAINING, NETWORKS, ForecastConfig
from leadline.forecast.expected_move import ExpectedMoveFit
from leadline.forecast.inference import predict_forecasts, predict_logits
from leadline.forecast.live.batch import BatchStream, per_instrument
from leadline.forecast.live.stream import Stream, StreamSpec
from leadline.forecast.own_models import is_network
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import TELEMETRY_PREFIX, Provenance, WarmStart
from leadline.forecast.scoring.scores import add_leaks, score
from leadline.forecast.tables import IN_SAMPLE, SEEN_UNTIL
from leadline.report.forecast import forecast_report
from leadline.report.notebook import scores_html
from leadline.runs import versions
from leadline.runs.folder import RunFolder
from leadline.runs.schemas import Evaluation, ForecastMetrics
from leadline.runs.settings import Settings, as_mapping, build_config, read_toml
from leadline.runs.tensors import load_tensors, save_tensors
from leadline.runtime.device import default_precision, seeded
from leadline.runtime.files import atomic_write, parsing, write_text
from leadline.runtime.messages import LeadlineError, note, printable, warn
from leadline.runtime.plugins import REGISTERED, file_of


@dataclass(frozen=True)
class ForecastRun:
    model: ForecastModel
    config: ForecastConfig
    provenance: Provenance
    metrics: ForecastMetrics
    telemetry: Mapping[str, Tensor]  # as it stood with the kept weights

    @property
    def expected_move(self) -> ExpectedMoveFit:
        return self.model.expected_move

    def tensors(self) -> dict[str, Tensor]:
        """Returns what model.safetensors holds."""
        return self.model.tensors() | {TELEMETRY_PREFIX + name: value for name, value in self.telemetry.items()}


def make_manifest(model: ForecastModel, provenance: Provenance) -> dict[str, object]:
    networks = model.predictor.networks if isinstance(model.predictor, NetworkSum) else []
    own = [network.config.name for network in networks if network.config.name not in NETWORKS]
    return {
        "horizons": model.horizons,
        "spans": list(model.spans.values()),
        **feature_manifest(model.predictor.feature_set),
        "plugins": {name: file_of(REGISTERED["model"][name]) for name in own},
        "data": provenance.to_json(),
    }


def save_run(folder: RunFolder, run: ForecastRun) -> None:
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


def read_run(folder: RunFolder, overrides: Settings | None = None) -> ForecastRun:
    """Returns a finished run, with its model on the CPU."""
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
    stored = load_tensors(folder.model, versions.MODEL)
    files = {
        name: _checked_bytes(folder.path / Path(name).name, digest)
        for name, digest in stored.metadata.get("files", {}).items()
    }
    with parsing(folder.manifest), seeded(0, torch.device("cpu")):
        model, provenance = stored_model(config, manifest, files), Provenance.from_json(manifest["data"])
    stored.load_weights(model.tensors())
    with parsing(folder.model):
        model.expected_move = ExpectedMoveFit(**stored.metadata["expected_move"])
    names = [name for name in stored.tensors if name.startswith(TELEMETRY_PREFIX)]
    telemetry = {name.removeprefix(TELEMETRY_PREFIX): stored.tensors[name] for name in names}
    return ForecastRun(model, config, provenance, metrics, telemetry)


def _checked_bytes(path: Path, sha256: str) -> bytes:
    with parsing(path):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != sha256:
            raise ValueError("its checksum differs")
    return content


def tuning_of(folder: RunFolder) -> TunedConfig:
    return build_config(ForecastConfig, read_toml(folder.config)).tuned


class Forecaster:
    """A trained model of where the mid goes next. `leadline.train`, `leadline.blend` and `leadline.load` return one.

    Examples:
        >>> model = leadline.load("runs/es")
        >>> print(model.horizons, model.metrics["summary"])
    """

    def __init__(self, run: ForecastRun) -> None:
        self.run = run
        self.provenance = run.provenance

    def __repr__(self) -> str:
        return f"<Forecaster of {printable(listed(self.symbols))} at horizons {list(self.horizons)}>"

    def _repr_html_(self) -> str:
        return scores_html(self.run.metrics)

    @property
    def feature_set(self) -> FeatureSet:
        """The features that the model reads."""
        return self.run.model.predictor.feature_set

    @property
    def device(self) -> torch.device:
        """Where `predict`, `evaluate` and `stream_batch` run."""
        return self.run.model.device

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """The horizons, shortest first: counts of events, or durations such as "500ms"."""
        return self.run.model.horizons

    @property
    def symbols(self) -> tuple[str, ...]:
        """The instruments that the run learned from."""
        return tuple(self.provenance.symbols)

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The names of your own features that the run learned from. Any market that it is given must have them."""
        return tuple(column.name for column in extra_of(self.feature_set))

    @property
    def metrics(self) -> ForecastMetrics:
        """The run's `metrics.json`, with its scores on the test part."""
        return copy.deepcopy(self.run.metrics)

    @default_precision()
    def predict(self, market: Market) -> pa.Table:
        """Forecasts every event, each from the events up to it.

        Args:
            market: A book or bars, whichever the run learned from.

        Returns:
            One row per event: `ts`, `mid`, and for each horizon `p_move_<h>`, the probability that the mid moves,
            `p_up_<h>`, the probability that it rises given that it moves, and `expected_move_<h>`, the ticks that
            are left to gain after the latency. `in_sample` marks the rows up to the last that the run learned from.

        Examples:
            >>> table = model.predict(market)
            >>> p_up = table[f"p_up_{model.horizons[0]}"].to_numpy()
        """
        features, keys = self.compute_features(market), list(map(str, self.horizons))
        ticks = (self.provenance.tick_nanos_for(market) or market.instrument.tick_nanos) / market.instrument.tick_nanos
        with ThreadPoolExecutor(2) as threads:
            mid, seen = threads.submit(lambda: market.mid), threads.submit(self.provenance.seen_events, market)
            forecasts = predict_forecasts(self.run.model, features, market.resets(), ticks)
        columns = {"ts": pa.array(market.ts), "mid": pa.array(mid.result())}
        for name, by_horizon in zip(("p_up", "p_move", "expected_move"), forecasts, strict=True):
            columns |= {f"{name}_{key}": pa.array(column) for key, column in zip(keys, by_horizon, strict=True)}
        metadata = {"symbol": market.symbol, "synthetic": str(market.synthetic).lower()}
        if last_seen := seen.result().stop:  # so that the table, too, is scored and traded only after that
            goes_on = last_seen == len(market)  # and may be joined to the tables of later parts
            metadata[SEEN_UNTIL] = str(max(market.ts[last_seen - 1], goes_on * (self.provenance.learned_until_ts - 1)))
        columns[IN_SAMPLE] = pa.array(market.ts <= int(metadata.get(SEEN_UNTIL, -1)))
        return pa.table(columns, metadata=metadata)

    @default_precision()
    def evaluate(self, market: Market) -> Evaluation:
        """Scores the model beside the baselines, on every event that the run did not learn from.

        Args:
            market: A book or bars, whichever the run learned from.

        Returns:
            The scores by the keys of `metrics.json`, and `seen_events`, the number of events left out.

        Examples:
            >>> scores = model.evaluate(market)
            >>> print(scores["auc"], scores["baselines"]["logistic"]["auc"])
        """
        features = self.compute_features(market)
        seen = self.provenance.leave_out_seen(market)
        if notice := self.provenance.look_ahead_notice(market):
            warn(notice)
        first = seen.stop if seen.start == 0 else 0
        logits = predict_logits(self.run.model, features, market.resets(), first)
        scores = score(logits, market, first, seen, self.run.config)
        add_leaks(scores, likely_leaks(market, slice(first, len(market)), self.horizons, self.extra_features))
        return {**scores, "seen_events": seen.stop - seen.start}

    def stream(
        self, *, symbol: str | None = None, tick_size: float | None = None, lot_size: float | None = None
    ) -> Stream:
        """Opens a live forecaster on the CPU, which gives `predict`'s forecasts one update at a time.

        Args:
            symbol: Which instrument it is, for a run that learned from several.
            tick_size: The instrument's price step, if it is not the run's.
            lot_size: The instrument's size step, if it is not the run's.

        Returns:
            A stream that has seen no update.

        Examples:
            >>> p_up = model.stream().step(ts, bid_px, bid_sz, ask_px, ask_sz)
        """
        return Stream(self._stream_spec(symbol, tick_size, lot_size))

    def stream_batch(
        self,
        instruments: int,
        *,
        symbol: str | Sequence[str] | None = None,
        tick_size: float | Sequence[float] | None = None,
        lot_size: float | Sequence[float] | None = None,
    ) -> BatchStream:
        """Opens a live forecaster for many instruments at once, whose results stay on the model's device.

        Args:
            instruments: How many there are.
            symbol: For a run that learned from several instruments, which each one is.
            tick_size: One price step for all, or one for each. By default the run's.
            lot_size: One size step for all, or one for each. By default the run's.

        Returns:
            A batch of streams that have seen no update.

        Examples:
            >>> batch = model.stream_batch(2, tick_size=[0.25, 0.01])
        """
        given = {"symbol": symbol, "tick_size": tick_size, "lot_size": lot_size}
        columns = [per_instrument(name, value, instruments) for name, value in given.items()]
        return BatchStream(list(map(self._stream_spec, *columns)))

    def _stream_spec(self, symbol: str | None, tick_size: float | None, lot_size: float | None) -> StreamSpec:
        # No feature depends on the lot, so a stream can do without it.
        return StreamSpec(self.run.model, self.provenance.for_live(symbol, tick_size, True), tick_size, lot_size)

    def for_live(self, symbol: str | None, tick_size: object, lot_size: object) -> "Forecaster":
        return Forecaster(replace(self.run, provenance=self.provenance.for_live(symbol, tick_size, lot_size)))

    def warm_start(self) -> WarmStart:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.run.tensors().items()}
        return WarmStart(arrays, self.horizons, self.provenance, extra_of(self.feature_set))

    def require_kind(self, market: Market) -> None:
        self.run.model.require_kind(market)
        self.provenance.check_quotes_alike(market)
        require_extra_features(market, extra_of(self.feature_set))

    def compute_features(self, market: Market) -> Float32Array:
        self.require_kind(market)
        own = self.provenance.extra_of(market.symbol)
        return scaled_as(self.feature_set, own).compute(market, self.provenance.tick_nanos_for(market))


@default_precision()
def load_forecaster(folder: RunFolder, device: torch.device, overrides: Settings) -> Forecaster:
    run = read_run(folder, overrides)
    run.model.to(device)
    return Forecaster(run)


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
