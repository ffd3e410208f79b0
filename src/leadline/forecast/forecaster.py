"""The public `Forecaster`, and loading one. Only the methods that need PyTorch import it."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from leadline.data.io.file_names import listed
from leadline.data.market import Float32Array, Market
from leadline.features.extra import extra_of, require_extra_features, scaled_as
from leadline.features.labels import Horizon
from leadline.features.leaks import likely_leaks
from leadline.features.reading import read_with_features
from leadline.features.sets import FeatureSet, require_kind
from leadline.forecast.config import FIXED_BY_TRAINING, ForecastConfig
from leadline.forecast.live.stream import Stream, StreamSpec
from leadline.forecast.provenance import WarmStart
from leadline.forecast.run import ForecastRun, book_key_of, checked_manifest, inherited_read_settings, read_run
from leadline.forecast.tables import IN_SAMPLE, SEEN_UNTIL
from leadline.report.notebook import scores_html
from leadline.runs.folder import RunFolder
from leadline.runs.schemas import Evaluation, ForecastMetrics
from leadline.runs.settings import Settings, as_mapping, build_config, read_toml
from leadline.runtime.messages import LeadlineError, printable, warn

if TYPE_CHECKING:
    import torch

    from leadline.forecast.live.batch import BatchStream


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
        return self.run.source.feature_set

    @property
    def device(self) -> "torch.device":
        """Where `predict`, `evaluate` and `stream_batch` run."""
        return self.run.model.device

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """The horizons, shortest first: counts of events, or durations such as "500ms"."""
        return self.run.source.horizons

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
        from leadline.forecast.inference import predict_forecasts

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
        from leadline.forecast.inference import predict_logits
        from leadline.forecast.scoring.scores import add_leaks, score
        from leadline.runtime.device import default_precision

        features = self.compute_features(market)
        seen = self.provenance.leave_out_seen(market)
        if notice := self.provenance.look_ahead_notice(market):
            warn(notice)
        first = seen.stop if seen.start == 0 else 0
        with default_precision():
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
        return Stream(self.stream_spec(symbol, tick_size, lot_size))

    def stream_batch(
        self,
        instruments: int,
        *,
        symbol: str | Sequence[str] | None = None,
        tick_size: float | Sequence[float] | None = None,
        lot_size: float | Sequence[float] | None = None,
    ) -> "BatchStream":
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
        from leadline.forecast.live.batch import BatchStream, per_instrument

        given = {"symbol": symbol, "tick_size": tick_size, "lot_size": lot_size}
        columns = [per_instrument(name, value, instruments) for name, value in given.items()]
        return BatchStream(self.run.model, list(map(self.stream_spec, *columns)))

    def stream_spec(self, symbol: str | None, tick_size: float | None, lot_size: float | None) -> StreamSpec:
        # No feature depends on the lot, so a stream can do without it.
        return StreamSpec(self.run.source, self.provenance.for_live(symbol, tick_size, True), tick_size, lot_size)

    def for_live(self, symbol: str | None, tick_size: object, lot_size: object) -> "Forecaster":
        return Forecaster(replace(self.run, provenance=self.provenance.for_live(symbol, tick_size, lot_size)))

    def warm_start(self) -> WarmStart:
        arrays = {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.run.tensors().items()}
        return WarmStart(arrays, self.horizons, self.provenance, extra_of(self.feature_set))

    def require_kind(self, market: Market) -> None:
        require_kind(self.feature_set, market)
        self.provenance.check_quotes_alike(market)
        require_extra_features(market, extra_of(self.feature_set))

    def compute_features(self, market: Market) -> Float32Array:
        self.require_kind(market)
        own = self.provenance.extra_of(market.symbol)
        return scaled_as(self.feature_set, own).compute(market, self.provenance.tick_nanos_for(market))


def load_forecaster(folder: RunFolder, device: "torch.device", overrides: Settings) -> Forecaster:
    return Forecaster(read_run(folder, lambda: device, overrides))


def load_and_read(
    folder: RunFolder, files: Sequence[Path], device: "torch.device", overrides: Settings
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
