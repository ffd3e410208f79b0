from itertools import combinations

import numpy as np
import pytest
from planted import drifting_bars
from return_families import EDGE, NO_EDGE, edge_rate, profitable_rate

from leadline.research.statistics import (
    block_sums,
    deflate,
    deflated_sharpe,
    diluted_correlation,
    expected_max_sharpe,
    mean_correlation,
    overfitting_probability,
)
from leadline.research.walk_forward.verdict import by_regime, with_verdict


def test_deflated_sharpe_reproduces_the_papers_worked_example():
    """Bailey and López de Prado (2014): 2.5 a year over 1,250 days, after 100 trials with a yearly variance of 1/2."""
    sharpe, variance = 2.5 / 250**0.5, 0.5 / 250
    assert round(variance**0.5 * expected_max_sharpe(100), 4) == 0.1132
    assert round(deflated_sharpe(sharpe, 1250, -3, 10, 100, variance), 4) == 0.9004
    assert round(deflated_sharpe(sharpe, 1250, -3, 10, 46, variance), 4) == 0.9505
    assert round(deflated_sharpe(sharpe, 1250, 0, 3, 88, variance), 4) == 0.9505


@pytest.mark.parametrize("trials", [1, 10, 300])
def test_expected_max_sharpe_is_the_mean_of_simulated_maxima(trials):
    assert expected_max_sharpe(trials) == pytest.approx(
        np.random.default_rng(0).normal(size=(20_000, trials)).max(1).mean(), abs=0.05
    )


def test_expected_max_sharpe_of_correlated_trials_follows_from_their_measured_correlation():
    random = np.random.default_rng(0)
    draws = 0.6**0.5 * random.normal(size=5000) + 0.4**0.5 * random.normal(size=(40, 5000))
    assert (correlation := mean_correlation(draws, 40)) == pytest.approx(0.6, abs=0.02)
    assert expected_max_sharpe(40, correlation) == pytest.approx(draws.max(0).mean(), abs=0.05)
    assert mean_correlation([*draws, np.zeros(5000)], 80) == pytest.approx(
        diluted_correlation(correlation, 40, 40), abs=1e-4
    )
    assert expected_max_sharpe(41, diluted_correlation(1, 40, 1)) > expected_max_sharpe(40, 1) == 0


def test_best_of_many_worthless_trials_passes_only_if_they_are_not_counted():
    noise = np.random.default_rng(0).normal(size=(200, 50, 300))
    bests = [pnl[pnl.mean(1).argmax()] for pnl in noise]
    passed = {n: np.mean([deflate(pnl, n)["deflated_sharpe"] >= 0.95 for pnl in bests]) for n in (1, 50)}
    assert passed[1] > 0.8
    assert passed[50] < 0.05


def test_runs_of_gains_and_losses_do_not_pass_for_an_edge():
    noise = np.random.default_rng(0).normal(size=(300, 400)).repeat(10, 1)
    assert np.mean([pnl.mean() / pnl.std() * 4000**0.5 > 1.645 for pnl in noise]) > 0.25
    assert np.mean([deflate(pnl, 1)["deflated_sharpe"] >= 0.95 for pnl in noise]) < 0.08


@pytest.mark.parametrize("family", NO_EDGE)
def test_returns_with_no_mean_pass_at_most_six_times_in_a_hundred(family):
    """The sizes are pooled, since the rate at one is too noisy for a quick test. The benchmark has each."""
    runs = [NO_EDGE[family](np.random.default_rng(samples), (200, samples)) for samples in (100, 250, 1000)]
    assert np.mean(list(map(edge_rate, runs))) <= 0.06
    assert np.mean(list(map(profitable_rate, runs))) <= 0.06


@pytest.mark.parametrize(
    ("family", "samples"),
    [
        ("normal, t of 5", 100),
        ("Student's t(3), t of 5", 300),
        ("normal, Sharpe ratio 1 a sample", 300),
        ("gains 1, 2% lose 15", 1000),
        ("loses 1, 10% gain 20", 1000),
    ],
)
def test_steady_profit_passes_with_enough_samples(family, samples):
    runs = EDGE[family](np.random.default_rng(0), (200, samples))
    assert min(edge_rate(runs), profitable_rate(runs)) >= 0.9


@pytest.mark.parametrize("samples", [100, 100_000])
def test_gains_without_a_loss_are_no_evidence_at_any_size_and_in_any_unit(samples):
    gains = np.random.default_rng(0).normal(1, 0.1, samples)
    assert {deflate(unit * gains, 1)["deflated_sharpe"] for unit in (1e-6, 1, 1e6)} == {0.5}


def test_one_lucky_sample_is_no_edge():
    assert deflate(np.append(np.zeros(5000), 100), 1)["deflated_sharpe"] < 0.85
    assert deflate(np.zeros(5000), 1)["deflated_sharpe"] is None


def test_overfitting_equals_the_definition_on_raw_returns():
    returns = np.random.default_rng(1).normal(0.01, 1, (6, 16, 5))
    logits = []
    for half in combinations(range(16), 8):
        parts = returns[:, list(half)].reshape(6, -1), np.delete(returns, half, 1).reshape(6, -1)
        in_sample, out_of_sample = (pnl.mean(1) / pnl.std(1) for pnl in parts)
        rank = (out_of_sample <= out_of_sample[in_sample.argmax()]).sum() / 7
        logits.append(np.log(rank / (1 - rank)))
    assert overfitting_probability([block_sums(pnl.ravel()) for pnl in returns]) == pytest.approx(
        np.mean(np.array(logits) < 0)
    )


def test_overfitting_is_a_half_for_noise_and_nothing_for_a_real_lead():
    noise = np.random.default_rng(2).normal(size=(40, 3, 320))
    assert np.mean([overfitting_probability(list(map(block_sums, pnl))) for pnl in noise]) == pytest.approx(
        0.5, abs=0.1
    )
    assert overfitting_probability(list(map(block_sums, noise[0] + [[1], [0], [0]]))) == 0
    assert overfitting_probability([block_sums(noise[0, 0])]) is None
    assert overfitting_probability([block_sums(np.zeros(99))] * 3) is None


@pytest.mark.parametrize(
    ("samples", "net", "probability", "verdict"),
    [
        (99, 1, 0.99, "too little data"),
        (100, 1, 0.95, "edge"),
        (100, 1, 0.9499, "no edge"),
        (100, 0, None, "no edge"),
        (100, -1, 0.99, "no edge"),
    ],
)
def test_verdict_needs_samples_a_profit_and_confidence(samples, net, probability, verdict):
    metrics = {"samples": samples, "net_pnl": net, "deflated_sharpe": probability}
    judged = with_verdict(metrics | {"trials": 3, "fills": 9, "synthetic": True, "subject": "it"}, states_a_fee=True)
    assert judged["verdict"] == verdict
    assert "on synthetic data" in judged["summary"]
    assert ("0.950" in judged["summary"]) == (verdict == "edge")


def test_profit_with_too_few_losses_gets_no_verdict_and_says_why():
    metrics = {"samples": 500, "deflated_sharpe": 0.5, "trials": 1, "fills": 9, "synthetic": False, "subject": "it"}
    won, lost = (with_verdict(metrics | {"net_pnl": net}, states_a_fee=True, too_few_losses=True) for net in (1, -1))
    assert (won["verdict"], lost["verdict"]) == ("too little data", "no edge")
    assert "too few losses to judge the risk" in won["summary"]


def test_regimes_add_up_and_depend_only_on_earlier_samples():
    market, _ = drifting_bars(20_000, 0)
    moves = np.diff(market.mid, prepend=market.mid[0])
    regimes = by_regime(market, market.ts, moves)
    for rows in regimes.values():
        assert sum(row["samples"] for row in rows) == len(moves)
        assert sum(row["net_pnl"] for row in rows) == moves.sum()
        assert all(abs(row["t_statistic"]) < 3.5 for row in rows)
    before = by_regime(market, market.ts, np.append(0, moves[:-1]))["trend"]
    assert [row["regime"] for row in before] == ["falling", "sideways", "rising"]
    assert before[0]["t_statistic"] < -8
    assert before[2]["t_statistic"] > 8
    assert regimes["time_of_day"][1]["regime"] == "03:00 to 06:00"


def test_seeds_together_never_score_better_than_the_best_of_them():
    by_seed = np.random.default_rng(0).normal(0.02, 1, (9, 2500))
    assert deflate(by_seed.mean(0), 1)["deflated_sharpe"] > 0.95
    assert deflate(by_seed, 1)["deflated_sharpe"] < 0.95
