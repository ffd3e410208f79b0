"""A trained forecaster, and loading one from its run."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import torch

from leadline.data.market import Floats, Market
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet
from leadline.forecast.baselines import MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.inference import predict_logits, predict_probabilities
from leadline.forecast.live.batch import BatchStream, per_instrument
from leadline.forecast.live.feed import StreamSpec
from leadline.forecast.live.stream import Stream
from leadline.forecast.scoring.scores import score
from leadline.forecast.stored import ForecastRun, read_run
from leadline.forecast.warm_start import WarmStart
from leadline.runs.folder import RunFolder
from leadline.runs.metrics.forecast import Evaluation, ForecastMetrics
from leadline.runs.settings import Settings
from leadline.runtime.device import default_precision
from leadline.runtime.errors import warn


class Forecaster:
    """A trained model of where the mid goes next. `leadline.train`, `leadline.blend` and `leadline.load` return one.

    Example:
        ```python
        model = leadline.load("runs/es")
        print(model.horizons, model.metrics["summary"])
        ```
    """

    def __init__(self, run: ForecastRun) -> None:
        self.run = run
        self.provenance = run.provenance

    def __repr__(self) -> str:
        return f"<Forecaster of {self.provenance.symbol} at horizons {list(self.horizons)}>"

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
            and `p_up_<h>`, the probability that it rises given that it moves.

        Example:
            ```python
            table = model.predict(market)
            p_up = table[f"p_up_{model.horizons[0]}"].to_numpy()
            ```
        """
        with ThreadPoolExecutor(1) as thread:
            mid = thread.submit(lambda: market.mid)
            probabilities = predict_probabilities(self.run.model, self.compute_features(market), market.resets())
        columns = {"ts": pa.array(market.ts), "mid": pa.array(mid.result())}
        for name, output in ("p_up", UP_OUTPUT), ("p_move", MOVE_OUTPUT):
            for h, horizon in enumerate(self.horizons):
                columns[f"{name}_{horizon}"] = pa.array(probabilities[h, output])
        return pa.table(columns, metadata={"symbol": market.symbol, "synthetic": str(market.synthetic).lower()})

    @default_precision()
    def evaluate(self, market: Market) -> Evaluation:
        """Scores the model beside the baselines, on every event that the run did not learn from.

        Args:
            market: A book or bars, whichever the run learned from.

        Returns:
            The scores by the keys of `metrics.json`, and `seen_events`, the number of events left out.

        Example:
            ```python
            scores = model.evaluate(market)
            print(scores["auc"], scores["baselines"]["logistic"]["auc"])
            ```
        """
        features = self.compute_features(market)
        seen = self.provenance.leave_out_seen(market)
        if notice := self.provenance.look_ahead_notice(market):
            warn(notice)
        first = seen.stop if seen.start == 0 else 0
        logits = predict_logits(self.run.model, features, market.resets(), first)
        return {**score(logits, market, first, seen, self.run.config), "seen_events": seen.stop - seen.start}

    def stream(self, *, tick_size: float | None = None, lot_size: float | None = None) -> Stream:
        """Opens a live forecaster on the CPU, which gives `predict`'s probabilities one update at a time.

        Args:
            tick_size: The instrument's price step, if it is not the run's.
            lot_size: The instrument's size step, if it is not the run's.

        Returns:
            A stream that has seen no update.

        Example:
            ```python
            p_up = model.stream().step(ts, bid_px, bid_sz, ask_px, ask_sz)
            ```
        """
        return Stream(StreamSpec(self.run.model, self.provenance, tick_size, lot_size))

    def stream_batch(
        self,
        instruments: int,
        *,
        tick_size: float | Sequence[float] | None = None,
        lot_size: float | Sequence[float] | None = None,
    ) -> BatchStream:
        """Opens a live forecaster for many instruments at once, whose results stay on the model's device.

        Args:
            instruments: How many there are.
            tick_size: One price step for all, or one for each. By default the run's.
            lot_size: One size step for all, or one for each. By default the run's.

        Returns:
            A batch of streams that have seen no update.

        Example:
            ```python
            batch = model.stream_batch(2, tick_size=[0.25, 0.01])
            ```
        """
        ticks = per_instrument("tick_size", tick_size, instruments)
        lots = per_instrument("lot_size", lot_size, instruments)
        specs = [StreamSpec(self.run.model, self.provenance, tick, lot) for tick, lot in zip(ticks, lots, strict=True)]
        return BatchStream(specs)

    def warm_start(self) -> WarmStart:
        return self.run.warm_start()

    def require_kind(self, market: Market) -> None:
        self.run.model.require_kind(market)

    def compute_features(self, market: Market) -> Floats:
        self.require_kind(market)
        return self.feature_set.compute(market, self.provenance.tick_nanos_for(market))


@default_precision()
def load_forecaster(folder: RunFolder, device: torch.device, overrides: Settings) -> Forecaster:
    run = read_run(folder, overrides)
    run.model.to(device)
    return Forecaster(run)
