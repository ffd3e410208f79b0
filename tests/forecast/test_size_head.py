"""The head for the size of the move that is left after the latency."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
from sample_data import TINY

import leadline
from leadline import LeadlineError
from leadline.features.labels import Labeller
from leadline.forecast.dataset import SIZE_STEPS, UNKNOWN_SIZE
from leadline.forecast.training.batches import BatchSampler, TrainingPlan


def test_target_is_the_move_from_an_orders_arrival_over_the_volatility_and_stops_at_the_cuts(three_horizons):
    data = replace(three_horizons, latency_ns=200_000_000)
    moves = Labeller(data.market, data.split.cuts).moves_or_nan(range(len(data.sizes)), 30, 200_000_000)
    volatility, known = np.exp(data.features[: len(moves), -1]) * 30**0.5, ~np.isnan(moves)
    assert ((data.sizes[:, 1] != UNKNOWN_SIZE) == known).all() and not known[data.split.train.stop - 30]
    np.testing.assert_allclose(
        data.sizes[known, 1] / SIZE_STEPS, (moves / volatility)[known].clip(-7.94, 7.94), atol=0.04
    )
    assert (data.sizes != three_horizons.sizes).mean() > 0.1


def test_mirror_image_has_the_opposite_sizes_and_the_same_unknown_ones(three_horizons, device):
    sampler = BatchSampler(three_horizons, TrainingPlan(2, 64, 1, 1), torch.device(device), with_sizes=True)
    sampler.starts.copy_(torch.tensor([1, 2]) * three_horizons.split.train.stop - 64)
    plain, mirrored = sampler.next()[3].int()
    assert (plain == UNKNOWN_SIZE).any() and (plain > 0).any()
    assert torch.equal(mirrored, torch.where(plain == UNKNOWN_SIZE, plain, -plain))


def test_expected_move_learns_a_size_that_the_probabilities_cannot_show(device):
    """Synthetic bars tend to go on as the last went, and every other stretch of 300 moves five times as far."""
    rng = np.random.default_rng(0)
    steps = np.cumprod(rng.choice([1, -1], 12_000, p=[0.75, 0.25])) * rng.integers(1, 6, 12_000)
    close = 10_000 + np.cumsum(steps * (1 + 4 * (np.arange(12_000) // 300 % 2)))
    before = np.r_[close[0], close[:-1]]
    bars = {"open": before, "high": np.maximum(before, close), "low": np.minimum(before, close), "close": close}
    ts = 10**18 + 60 * 10**9 * np.arange(12_000)
    market = leadline.read(pa.table({"ts": ts, **bars}), tick_size=1, settings={"data.bar_stamp": "close"})
    model = leadline.train(market, horizons=[1], steps=150, device=device, settings=TINY | {"train.lanes": 16})
    table, moves = model.predict(market)[9000:], market.labels([1], latency="1ms")["move_1"].to_numpy()[9000:]
    expected, known = table["expected_move_1"].to_numpy(), ~np.isnan(moves)
    signed = table["p_move_1"].to_numpy() * (2 * table["p_up_1"].to_numpy() - 1)
    by_head, by_slope = (np.corrcoef(own[known], moves[known])[0, 1] for own in (expected, signed))
    assert model.metrics["expected_move"]["size_weight"]["1"] > 0 and by_head > by_slope + 0.02
    assert np.polyfit(expected[known], moves[known], 1)[0] == pytest.approx(1, abs=0.3)


def test_size_head_needs_the_volatility_among_the_features(market):
    with pytest.raises(LeadlineError, match="size head needs feature_version 2"):
        leadline.train(market, settings={"model.feature_version": 1})
