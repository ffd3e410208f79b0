"""What the tests of live forecasts share."""

import numpy as np
import torch
from sample_data import with_noisy_weights

from leadline.features.sets import trade_volumes
from leadline.forecast.builtin_predictors import NetworkSum
from leadline.forecast.config import ForecastConfig, ModelConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.outputs import ExpectedMoveFit
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.provenance import Provenance
from leadline.forecast.run import ForecastRun
from leadline.runtime.device import seeded

SMALL = {"width": 6, "state": 3, "cell": 70, "head": 5, "context": 11, "embedding": 9}
SPANS = {3: 3, 10: 10}


def untrained(market, *names, device="cpu", sizes=SMALL):
    """Returns a forecaster with fitted baselines and random networks, each at full strength."""
    config = ForecastConfig(train={"horizons": (3, 10)})
    with seeded(0, torch.device("cpu")):
        predictor = NetworkSum([ModelConfig(name=name, **sizes) for name in names], market.kind, SPANS)
    model, data = ForecastModel(predictor, SPANS), prepare(market, config, predictor.feature_set)
    model.baselines.fit(data)
    for network in predictor.networks:
        network.scaler.fit(data)
    provenance, slopes = Provenance.of(market, data.split, data.tick_nanos), dict.fromkeys(map(str, SPANS), 1.0)
    model.expected_move = ExpectedMoveFit(slopes, slopes, dict.fromkeys(slopes, 0.5))
    return Forecaster(ForecastRun(with_noisy_weights(model).to(device), config, provenance, {}, {}))


def updates(market):
    """Yields the arguments of `step`, or of `step_bar`, for each event."""
    tick, lot = market.tick_size, market.lot_size
    for start in range(0, len(market), 10_000):
        part = slice(start, min(start + 10_000, len(market)))
        if market.kind == "bars":
            yield from zip(market.ts[part], *(market.values[part] * ([tick] * 4 + [lot])).T, strict=True)
        else:
            books = (market.values[part] * [[tick], [lot], [tick], [lot]]).transpose(1, 0, 2)
            yield from zip(market.ts[part], *books, *(trade_volumes(market, part) * [lot, lot, 1]).T, strict=True)


def streamed(live, market, resets=()):
    """Returns the stream's forecasts as [events, 3 * horizons], as `predicted` does."""
    step, resets = live.step if market.kind == "book" else live.step_bar, set(resets)
    out = np.empty((len(market), 3, len(live.horizons)), np.float32)
    for event, update in enumerate(updates(market)):
        if event in resets:
            live.reset()
        features = [market.extra[name].values[event] for name in live.extra_features] or None
        step(*update, out=out[event, 0], features=features)
        out[event, 1:] = live.p_move, live.expected_move
    return out.reshape(len(market), -1)


def predicted(model, market):
    return np.column_stack(
        [column.to_numpy() for column in model.predict(market).columns[2 : 2 + 3 * len(model.horizons)]]
    )


def assert_agree(got, want):
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)
