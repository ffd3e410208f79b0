import numpy as np
import pytest
import torch
from forecasting import fixed_factors
from overlapping_labels import SCORES, coverage
from sample_data import TINY
from sklearn.metrics import log_loss, roc_auc_score

import leadline
from leadline.forecast import inference
from leadline.forecast.calibration import choose_factors
from leadline.forecast.scoring.scores import (
    Estimate,
    auc,
    auc_estimate,
    block_of_event,
    compare,
    late_caveat,
    sentence,
    standard_error,
)


def test_auc_equals_scikit_learns_with_ties(device):
    rng = np.random.default_rng(0)
    scores, happened = rng.integers(9, size=500).astype(np.float32), rng.random(500) < 0.3
    there = torch.tensor(scores, device=device), torch.tensor(happened, device=device)
    assert auc(*there) == pytest.approx(roc_auc_score(happened, scores))
    assert auc(there[0], there[1] & False) is None


def test_standard_error_is_that_of_the_blocks_means(device):
    values = torch.randn(600, dtype=torch.float64, device=device) + 5
    block = block_of_event(torch.arange(600, device=device), 600, 10)
    assert standard_error(values, block) == pytest.approx(float(values.view(20, 30).mean(1).std()) / 20**0.5)
    assert block_of_event(torch.tensor([0, 1, 599]), 600, 10).tolist() == [0, 0, 1]


@pytest.mark.gpu
@pytest.mark.parametrize("room", [1 << 40, 0], ids=["on the card", "too large for it"])
def test_scores_on_a_gpu_equal_the_cpus(run, market, monkeypatch, room):
    def numbers(value):
        if isinstance(value, dict | list):
            parts = value.values() if isinstance(value, dict) else value
            return [number for part in parts for number in numbers(part)]
        return [value]

    monkeypatch.setattr(inference, "usable_bytes", lambda device: room)
    there, again, here = (numbers(leadline.load(run, device=name).evaluate(market)) for name in ("cuda", "cuda", "cpu"))
    assert there == again and there == pytest.approx(here, abs=1e-3, rel=5e-3)


def test_scores_can_be_recomputed_from_the_forecasts(market):
    with fixed_factors(0.5):  # or the logistic baseline's scores could pass for the model's
        model = leadline.train(market, steps=40, device="cpu", settings=TINY)
    table = model.predict(market).slice(15_000)
    mid = table["mid"].to_numpy()
    change = mid[30:] - mid[:-30]
    up, move = (table[f"p_{name}_30"].to_numpy()[:-30].astype(float) for name in ("up", "move"))
    rose, up = change[change != 0] > 0, up[change != 0]
    metrics = model.metrics
    assert metrics["moves"]["30"] == len(rose) == sum(row["events"] for row in metrics["calibration"]["30"])
    assert abs(metrics["log_loss"]["30"] - metrics["baselines"]["logistic"]["log_loss"]["30"]) > 2e-5
    assert metrics["auc"]["30"] == pytest.approx(roc_auc_score(rose, up), abs=1e-5)
    assert metrics["log_loss"]["30"] == pytest.approx(log_loss(rose, up), abs=1e-5)
    assert metrics["move_log_loss"]["30"] == pytest.approx(log_loss(change != 0, move), abs=1e-5)


@pytest.mark.parametrize("kind", SCORES)
def test_intervals_of_an_auc_and_of_a_gain_cover_the_truth_although_labels_overlap(kind):
    assert coverage(kind, events=1000, horizon=10, runs=1000) == pytest.approx([0.95, 0.95], abs=0.02)


def test_resamples_leave_out_each_block_and_each_pair_of_neighbours(device):
    rng, block = np.random.default_rng(0), np.arange(600) // 100
    scores, happened = rng.integers(50, size=600).astype(np.float32), rng.random(600) < 0.4
    estimate = auc_estimate(*(torch.tensor(column, device=device) for column in (scores, happened, block)))
    for left_out, resamples in zip((1, 2), estimate.resamples, strict=True):
        kept = [(block - first) % 6 >= left_out for first in range(6)]
        shifts = np.array([roc_auc_score(happened[rows], scores[rows]) for rows in kept]) - estimate.value
        assert resamples - estimate.value == pytest.approx(shifts * (6 / left_out - 1) ** 0.5)
    assert estimate.bias == pytest.approx(2 * shifts.mean())


def test_too_few_blocks_give_no_interval():
    events = torch.arange(100)
    assert auc_estimate(events.float(), events % 2 == 0, block_of_event(events, 100, 10)).interval() is None


def test_factor_is_zero_for_noise_and_undoes_overconfidence():
    rng = np.random.default_rng(0)
    truth, noise = rng.normal(size=(2, 20_000)).astype(np.float32)
    labels = np.where(rng.random(20_000) < 1 / (1 + np.exp(-truth)), 1, -1).astype(np.int8)
    residuals = torch.tensor(np.stack([truth, 2 * truth, noise]))[:, None] * torch.tensor([[1], [0]])
    labels = torch.tensor(np.stack([labels] * 3, 1))
    factors = choose_factors(torch.zeros_like(residuals), residuals, labels, labels, (1, 2, 3))
    assert factors[:, 0].tolist() == [1, 0.5, 0]


@pytest.mark.parametrize(("span", "survives", "is_kept"), [(10, True, True), (10, False, False), (20, True, False)])
def test_gain_of_under_two_standard_errors_needs_many_outcomes_and_must_survive_the_latency(span, survives, is_kept):
    wins = 27 + 6 * (np.arange(100) % 2) + (np.arange(100) < 90)  # of 60 in each block, so t is about 1.5
    labels = torch.tensor(np.where(np.arange(60) < wins[:, None], 1, -1).reshape(-1, 1)[:5999], dtype=torch.int8)
    direction = torch.tensor([1, -1], dtype=torch.int8).repeat(3000)[:5999, None]
    residuals = 0.06 * direction.T * torch.tensor([[[1], [0]]])
    now, late = labels * direction, labels * direction * (1 if survives else -1)
    assert bool(choose_factors(torch.zeros_like(residuals), residuals, now, late, [span])[0, 0]) == is_kept


@pytest.mark.parametrize(
    ("model", "logistic", "imbalance", "blocks", "result"),
    [
        (0.7, 0.6, 0.6, 50, "better"),
        (0.7, 0.69, 0.6, 50, "no clear difference"),
        (0.5, 0.4, 0.4, 50, "no clear difference"),
        (0.7, 0.6, 0.8, 50, "worse"),
        (0.9, 0.6, 0.6, 3, "too little data"),
    ],
)
def test_verdict_needs_a_clear_lead_over_both_baselines_and_over_chance(model, logistic, imbalance, blocks, result):
    rng, values = np.random.default_rng(0), {"model": model, "logistic": logistic, "imbalance": imbalance}
    aucs = {name: Estimate(value, rng.normal(value, 0.01, 500), blocks) for name, value in values.items()}
    assert compare(aucs, aucs, 2)["result"] == result


def test_sentence_gives_losses_like_wins():
    results = {"30": "better", "100": "no clear difference", "300": "worse", "1000": "worse"}
    assert sentence({key: {"result": result} for key, result in results.items()}, synthetic=False) == (
        "The model beats the baselines at horizon 30, but not clearly at horizon 100; "
        "a baseline beats it at horizons 300 and 1000."
    )


def test_lead_that_latency_removes_is_flagged():
    wins = {
        "30": {"result": "better", "result_late": "no clear difference"},
        "100": {"result": "better", "result_late": "better"},
    }
    assert late_caveat(wins, "1ms") == " With 1ms of latency, it has no clear lead at horizon 30."
