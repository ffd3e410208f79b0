"""No look-ahead, no edge where there is none, and an edge where one was planted. All on synthetic data."""

import numpy as np
import pytest
import torch
from forecasting import REAL_BOOKS
from sample_data import TINY, mirrored, with_other_future
from streaming import predicted

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.forecast.models import ssm_cfc
from leadline.nn.layers import AttentionPool

SMALL = {"model.width": 32, "model.state": 8, "model.cell": 32, "model.head": 16}


class LeakyPool(AttentionPool):
    """Adds the mean of the window's next 30 positions: the mistake of pooling over a whole window, made plain."""

    def forward(self, x, reset, state):
        pooled, state = super().forward(x, reset, state)
        sums = torch.nn.functional.pad(x, (0, 0, 0, 30)).cumsum(1)
        return pooled + (sums[:, 30:] - sums[:, :-30]) / 6, state


@pytest.fixture(scope="module")
def random_walk():
    return synthetic_market(200_000, edge=0, seed=1)


def is_causal(model, market):
    model.run.model.factors.fill_(1)  # or a network that validation switched off would pass unseen
    before = predicted(model, market)
    for first in (1, 777, 2048, 3001):
        after = predicted(model, with_other_future(market, synthetic_market(len(market), seed=9), first))
        assert not np.array_equal(before[first:], after[first:])
        if not np.array_equal(before[:first], after[:first]):
            return False
    return True


def finds_nothing(model, market):
    """Both as shipped and with the network at full strength."""
    shipped = model.metrics["auc"]["30"]
    model.run.model.factors.fill_(1)
    return max(abs(shipped - 0.5), abs(model.evaluate(market)["auc"]["30"] - 0.5)) <= 0.03


@pytest.mark.parametrize("leaky", [False, True], ids=["ours passes both", "a leaky model fails both"])
def test_causality_and_chance_on_a_random_walk(random_walk, device, leaky, monkeypatch):
    if leaky:
        monkeypatch.setattr(ssm_cfc, "AttentionPool", LeakyPool)
    model = leadline.train(
        random_walk, steps=250, device=device, settings=SMALL | {"model.pool": True} if leaky else {}
    )
    assert ("model beats the" in model.metrics["summary"]) == leaky
    assert finds_nothing(model, random_walk) != leaky
    assert is_causal(model, synthetic_market(4000, seed=2)) != leaky


@pytest.mark.slow
def test_network_beats_the_logistic_baseline_on_a_planted_signal(device):
    metrics = leadline.train(synthetic_market(200_000, seed=7), device=device).metrics
    assert metrics["auc"]["30"] >= metrics["baselines"]["logistic"]["auc"]["30"] + 0.05
    assert metrics["summary"].startswith("On synthetic data, the model beats the baselines")


def test_test_part_has_no_say_in_the_model(market, tmp_path):
    changed = with_other_future(market, synthetic_market(len(market), seed=9), 15_000)
    for name, data in ("a", market), ("b", changed):
        leadline.train(data, tmp_path / name, steps=40, device="cpu", settings=TINY)
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_baselines_are_mirror_symmetric(run, market):
    scores, flipped = (leadline.load(run, device="cpu") for _ in range(2))
    for model in (scores, flipped):
        model.run.model.factors.zero_()
    plain, mirror = scores.predict(market), flipped.predict(mirrored(market))
    np.testing.assert_allclose(plain["p_up_30"], 1 - mirror["p_up_30"].to_numpy(), atol=1e-6)
    np.testing.assert_allclose(plain["p_move_30"], mirror["p_move_30"], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*no date in the name")
@pytest.mark.parametrize(
    ("name", "min_gain"),
    [(REAL_BOOKS[0], 0.015), *((name, -0.005) for name in REAL_BOOKS[1:])],
)
@pytest.mark.slow
def test_network_learns_from_real_books_with_no_settings(real, name, min_gain, device):
    """It leads by 0.03 on the first book. On the two short ones validation may switch it off, which gains 0."""
    market = leadline.read(real(name))
    model = leadline.train(market, device=device)
    metrics, baseline = model.metrics, model.metrics["baselines"]["logistic"]["auc"]["30"]
    assert metrics["auc"]["30"] >= baseline + min_gain
    # These two see the network at full strength, whatever validation chose.
    assert metrics["training"]["validation_loss"] < metrics["training"]["logistic_validation_loss"]
    model.run.model.factors.fill_(1)
    gain = model.evaluate(market)["auc"]["30"] - baseline
    assert gain != 0 and gain > -0.04
