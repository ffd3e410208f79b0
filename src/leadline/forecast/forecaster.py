"""A trained forecaster, and loading one from its run."""

import copy
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa
import torch

from leadline.data.market import Market
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet
from leadline.forecast.baselines import MOVE, RISE
from leadline.forecast.inference import Floats, probabilities
from leadline.forecast.live.batch import BatchStream, per_instrument
from leadline.forecast.live.feed import StreamSpec
from leadline.forecast.live.stream import Stream
from leadline.forecast.logits import run_logits
from leadline.forecast.scores import score
from leadline.forecast.stored import ForecastRun, read_run
from leadline.forecast.suitability import require_kind
from leadline.forecast.verdict import with_tuning
from leadline.forecast.warm_start import WarmStart
from leadline.runs.folder import RunFolder
from leadline.runs.settings import Settings
from leadline.runtime.device import default_precision
from leadline.runtime.errors import warn


class Forecaster:
    """What `leadline.train` and `leadline.load` return.

    model = leadline.load("runs/es")
    table = model.predict(market)
    scores = model.evaluate(market)
    """

    def __init__(self, run: ForecastRun) -> None:
        self.run = run
        self.provenance = run.provenance

    def __repr__(self) -> str:
        return f"<Forecaster of {self.provenance.symbol} at horizons {list(self.horizons)}>"

    @property
    def feature_set(self) -> FeatureSet:
        return self.run.model.features

    @property
    def device(self) -> torch.device:
        return self.run.model.device

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """Shortest first: counts of events, or durations such as "500ms"."""
        return self.run.model.horizons

    @property
    def metrics(self) -> dict[str, Any]:
        """The run's `metrics.json`: its scores on the test part."""
        return copy.deepcopy(self.run.metrics)

    @default_precision()
    def predict(self, market: Market) -> pa.Table:
        """One row per event: `ts`, `mid`, and `p_up_<h>` and `p_move_<h>` for each horizon.

        `p_up` is the chance of a rise given that the mid moves, and `p_move` the chance that it moves.

            table = model.predict(market)
            lean = table["p_move_30"].to_numpy() * (2 * table["p_up_30"].to_numpy() - 1)
        """
        with ThreadPoolExecutor(1) as thread:
            mid = thread.submit(lambda: market.mid)
            found = probabilities(self.run.model, self.compute_features(market), market.resets())
        columns = {"ts": pa.array(market.ts), "mid": pa.array(mid.result())}
        for name, output in ("p_up", RISE), ("p_move", MOVE):
            columns |= {f"{name}_{horizon}": pa.array(found[h, output]) for h, horizon in enumerate(self.horizons)}
        return pa.table(columns, metadata={"symbol": market.symbol, "synthetic": str(market.synthetic).lower()})

    @default_precision()
    def evaluate(self, market: Market) -> dict[str, Any]:
        """Scores beside the baselines', on every event that the run did not learn from.

        scores = model.evaluate(leadline.read("next-day.dbn.zst"))
        scores["auc"]["30"], scores["baselines"]["logistic"]["auc"]["30"]
        """
        features = self.compute_features(market)
        seen = self.provenance.leave_out_seen(market)
        if notice := self.provenance.look_ahead_notice(market):
            warn(notice)
        first = seen.stop if seen.start == 0 else 0
        logits = run_logits(self.run.model, features, market.resets(), first)
        scores = score(logits, market, first, seen, self.run.config.score.latency)
        return with_tuning(scores, self.run.config.tuned) | {"seen_events": seen.stop - seen.start}

    def stream(self, *, tick_size: float | None = None, lot_size: float | None = None) -> Stream:
        """A live forecaster on the CPU, which gives `predict`'s probabilities one update at a time.

        For another instrument than the run's, give its tick size and lot size.

            live = model.stream()
            p_up = live.step(ts, bid_px, bid_sz, ask_px, ask_sz)
        """
        return Stream(StreamSpec(self.run.model, self.provenance, tick_size, lot_size))

    def stream_batch(
        self,
        instruments: int,
        *,
        tick_size: float | Sequence[float] | None = None,
        lot_size: float | Sequence[float] | None = None,
    ) -> BatchStream:
        """A live forecaster for many instruments at once, whose results stay on the model's device.

        live = model.stream_batch(2, tick_size=[0.25, 0.01])
        p_up = live.step(ts, bid_px, bid_sz, ask_px, ask_sz)  # a tensor of [2, horizons]
        """
        ticks, lots = (
            per_instrument("tick_size", tick_size, instruments),
            per_instrument("lot_size", lot_size, instruments),
        )
        return BatchStream(
            [StreamSpec(self.run.model, self.provenance, *sizes) for sizes in zip(ticks, lots, strict=True)]
        )

    def warm_start(self) -> WarmStart:
        return self.run.warm_start()

    def require_kind(self, market: Market) -> None:
        require_kind(self.run.model, market)

    def compute_features(self, market: Market) -> Floats:
        require_kind(self.run.model, market)
        return self.run.model.features.compute(market, self.provenance.tick_nanos_for(market))


@default_precision()
def load_forecaster(folder: RunFolder, device: torch.device, overrides: Settings) -> Forecaster:
    run = read_run(folder, overrides)
    run.model.to(device)
    return Forecaster(run)
