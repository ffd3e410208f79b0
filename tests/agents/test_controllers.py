"""Each controller of `adaptive` on worked numbers, and a check that what it sets is used."""

import math

import pytest
import torch
from tasks import EVERYTHING, Bandit, Task, mean_return, on_a_book, trained

from leadline.agents import health
from leadline.agents.controllers import (
    bounds,
    folds,
    measures,
    noise,
    optimizer,
    polyak,
    quantiles,
    risk,
    shares,
    support,
    trading,
)
from leadline.runtime.device import seeded

CPU = torch.device("cpu")


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


WORKED = {
    "headroom": (lambda: support.steered_headroom(t(4, 4, 4, 2), t(0, 0.01, 0.5, 0)), [3.96, 4, 4.04, 2]),
    "half-width": (lambda: support.half_width(t(4, 4, 4), t(4, 4, 0), t(5, 30, 0)), [8, 30, 0.01]),
    "atom count": (lambda: support.atom_count(t(0.09, 0.1, 0.99, 1)), [64, 32, 32, 16]),
    "noise": (lambda: noise.steered_level(t(0.5, 0.5, 1), t(0, 1.4, 0), t(1, 1, 1) * math.e**2), [0.507, 0.5, 1]),
    "flatness": (lambda: shares.flatness(t(1, 9), t(2, 2)), [0.25, 1]),
    "shares when healthy": (lambda: shares.loss_shares(torch.tensor(1.0)), [1, 1, 1]),
    "shares when flat": (lambda: shares.loss_shares(torch.tensor(0.0)), [6 / 7, 3 / 7, 12 / 7]),
    "quantiles": (lambda: quantiles.shifted(t(0.05, 0.5, 0.95), t(-2, -2, 2)), [0.01, 0.4, 0.99]),
    "cvar": (lambda: quantiles.cvar_level(0.2, t(0, 0.5, 1)), [0.4, 0.3, 0.2]),
    "readiness": (lambda: measures.readiness(t(2, 1.9, 1), t(2, 2, 2)), [0, 0.5, 1]),
    "percentile": (lambda: measures.percentile_99(-torch.arange(1.0, 201)[None]), [198]),
    "adam": (
        lambda: optimizer.adam_constants(t(0, 1, -1), t(1, 1, 1e9), t(1e4, 1e4, 1)).flatten(),
        [0.9, 0.95, 0.8, 0.99, 0.99, 0.97, 1e-7, 1e-7, 1e-6],
    ),
    "decay and L1": (lambda: optimizer.decay_and_l1(t(0.05, 0.1, 1)).flatten(), [0, 0.05, 0.1, 0, 0.005, 0.01]),
    "winsorised norm": (lambda: optimizer.winsorised(t(9, 9, 9), t(0, 1, 4)), [9, 3, 9]),
    "bounds": (lambda: bounds.bound(t(0.1, 4), 10), [10, 40]),
    "drift": (lambda: polyak.relative_drift(t(0.5, 6), t(0, 4)), [0.5, 0.5]),
    "tau": (lambda: polyak.slowed(t(0.1, 0.1, 0.1), t(0, 1, 9)), [0.1, 0.05, 0.02]),
    "warm-up": (lambda: torch.cat(folds.shares_of_rate_and_clip(t(0, 1, 3), t(2, 2, 2))), [0.05, 0.5, 1, 0.1, 0.55, 1]),
    "epsilon": (lambda: trading.extra_epsilon(t(0, 0.005, 0.3), 0.1), [0.1, 0.05, 0]),
    "epsilon on strange data": (lambda: trading.extra_epsilon(t(0.3), 1), [0.05]),
    "discount": (lambda: trading.holding_discount(0.8, t(2, 8, 99)), [0.8, 0.875, 0.9]),
    "threshold": (lambda: trading.entry_threshold(t(0.3, 0.3, 0.9), t(1, 0, 1), 0), [0, 0.02, 0.02]),
    "push": (lambda: trading.push_from_flat(t(0, 0, 0.025, 0.5), t(0, 1, 1, 0)), [0.2, 0.1, 0.05, 0]),
    "first trades": (lambda: risk.pooled(t(0, 0, 0, 0), t(0), t(3, 1, 6, 4)), [0.75, 0.25, 1.5, 1]),
    "later trade": (lambda: risk.pooled(t(0.5, 0.5, 1, 1), t(999), t(1, 0, 3, 0)), [0.505, 0.495, 1.02, 0.99]),
    "no trade": (lambda: risk.pooled(t(0.5, 0.5, 1, 1), t(9), t(0, 0, 0, 0)), [0.5, 0.5, 1, 1]),
    "kelly": (lambda: risk.kelly_share(t(0.6, 0.4, 1.2, 0.4))[None], [0.4]),
}


@pytest.mark.parametrize("name", WORKED)
def test_worked_numbers(name):
    compute, expected = WORKED[name]
    assert compute().tolist() == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def running():
    with seeded(0, CPU):
        learner = on_a_book(
            {
                "agent.components": "adaptive,iqn,ensemble",
                "agent.episode": 7,
                "dqn.epsilon": 0,
                "risk.atr_interval": "1ms",
            }
        )
        for _ in range(14):
            learner()
    return learner, {name: own.clone() for name, own in learner.state().items()}


def after_a_round(running, **signals):
    learner, saved = running
    for name, own in learner.state().items():
        own.copy_(saved[name])
    for name, value in signals.items():
        learner.telemetry[name].copy_(torch.as_tensor(value))
    with seeded(1, CPU):
        learner()
    return {name: own.clone() for name, own in learner.state().items()}


@pytest.mark.parametrize(
    ("signal", "value", "changes"),
    [
        ("reward_square", 100, "optimizer.weights"),
        ("atom_centre", 2, "optimizer.weights"),
        ("atom_half_width", 0.5, "optimizer.weights"),
        ("headroom", 20, "signals.atom_half_width"),
        ("noise_level", 1, "window"),
        ("loss_shares", [1, 3, 1], "optimizer.weights"),
        ("loss_shares", [1, 1, 3], "optimizer.weights"),
        ("skew", 3, "signals.return_quantiles"),
        ("iqn_readiness", 0.37, "buffer.parts.with_iqn.cvar_level"),
        ("relative_q_drift", 4, "target"),
        ("fast_norm", 0, "optimizer.weights"),
        ("percentiles", 50, "buffer.parts.with_adaptive_bounds.most"),
        ("conduct", [0, 0, 0, 0], "window"),
    ],
)
def test_signal_reaches_what_it_steers(running, signal, value, changes):
    usual, again, other = after_a_round(running), after_a_round(running), after_a_round(running, **{signal: value})
    assert torch.equal(usual[changes], again[changes]) and not torch.equal(usual[changes], other[changes])


@pytest.mark.parametrize(("half_width", "count"), [(0.05, 64), (0.5, 32), (5, 16)])
def test_masked_atoms_get_no_mass_and_the_target_is_projected_from_its_own_atoms(running, half_width, count):
    after_a_round(running, atom_half_width=half_width, atom_centre=1)
    learner = running[0]
    atoms = learner.network.returns
    mass = learner.network(learner.env.observation)[0].softmax(-1)
    assert ((mass > 0).sum(-1) == count).all() and atoms.support[0, [0, -1]].tolist() == pytest.approx(
        [1 - half_width, 1 + half_width]
    )
    atoms.trailing.copy_(1 + (atoms.support - 1) / 2 + half_width / 4)
    goal = atoms.goal(mass[:, :, 0].log(), torch.zeros(8), torch.ones(8))
    torch.testing.assert_close(
        (goal.sum(-1), (goal * atoms.support).sum(-1)),
        (torch.ones(8, 4), (mass[:, :, 0] * atoms.trailing).sum(-1)),
        atol=1e-4,
        rtol=0,
    )


def test_long_holds_raise_the_discount_of_direction_and_size_alone(running):
    after_a_round(running, conduct=[0.1, 0.5, 0.01, 0.5], atom_centre=0, atom_half_width=5)
    atoms = running[0].network.returns
    atoms.trailing.fill_(1)
    goal = atoms.goal(torch.zeros(1, 4, 64), t(0), t(0.8**2))
    assert (goal * atoms.support).sum(-1)[0].tolist() == pytest.approx([0.81, 0.81, 0.64, 0.64], abs=1e-4)


def test_threshold_holds_back_entries_and_the_push_and_epsilon_act_only_in_training(running):
    state = after_a_round(running, conduct=[0, 0, 0, 0], readiness=0)
    learner, long = running[0], torch.zeros(1, running[0].context.inputs)
    learner.context.column(long, "position").fill_(1)
    kept, exploring = (
        learner.parts["adaptive_trading"].advise(torch.zeros(1, 4, 4), None, long, exploring=own)
        for own in (False, True)
    )
    assert kept[0, 0].tolist() == pytest.approx([-0.02, 0, 0, 0]) and exploring[0, 0, 0] == pytest.approx(0.18)
    assert state["signals.epsilon"] == pytest.approx(0.1)


def test_bounds_cut_returns_and_features(running):
    after_a_round(running, percentiles=[20, 2])
    part, batch = running[0].parts["adaptive_bounds"], running[0].replay.at(torch.arange(2))
    assert part.transform(batch._replace(returns=t(-1e6, 3))).returns.tolist() == [-200, 3]
    assert part.encode(t(99, 1), None).tolist() == [20, 1]


def step_with(running, gradient, **signals):
    """The optimiser's next weights and moments, with the smoothed signals held."""
    after_a_round(running)
    learner = running[0]
    for name, value in {"clip_share": 1, "rate_share": 1, **signals}.items():
        learner.telemetry[name].copy_(torch.as_tensor(value))
    return learner.optimizer.rule(torch.full_like(learner.optimizer.weights, gradient), torch.tensor(False))


def test_step_is_adams_with_the_steered_constants_clip_decay_and_bounds(running):
    state, roomy = after_a_round(running), {"usual_sizes": [1e9, 1e9, 1e9]}
    weights, mean, square = (state[f"optimizer.{name}"] for name in ("weights", "mean", "square"))
    head = running[0].optimizer.part(torch.arange(len(weights)), running[0].network.head.weight).flatten()
    for cosine, beta1, beta2 in (0, 0.9, 0.99), (1, 0.95, 0.99), (-1, 0.8, 0.97):
        found = step_with(running, 0.1, group_signals=[[0, 0, cosine], [0] * 3, [1] * 3], **roomy)
        torch.testing.assert_close(
            (found[1][head], found[2][head]),
            (mean[head] * beta1 + 0.1 * (1 - beta1), square[head] * beta2 + 0.01 * (1 - beta2)),
        )

    calm, outward = ({"group_signals": [[0] * 3, [own] * 3, [1] * 3]} for own in (0, 1))
    shrunk = (step_with(running, 0.1, **calm, **roomy)[0] - step_with(running, 0.1, **outward, **roomy)[0])[head]
    torch.testing.assert_close(
        shrunk,
        running[0].optimizer.schedule() * 1e-3 * (0.1 * weights + 0.01 * weights.sign())[head],
        atol=1e-7,
        rtol=0.01,
    )

    clipped = step_with(running, 100, usual_sizes=[2, 1e9, 1e9], clip_share=0.5, **calm)[1] - 0.9 * mean
    assert clipped.norm() == pytest.approx(0.1 * 3, rel=1e-3)
    bounded = step_with(running, 100, usual_sizes=[3e-6, 1e-3, 0], **calm)
    assert bounded[0][head].abs().max() == pytest.approx(0.02) and bounded[1].abs().max() == pytest.approx(1e-6)


def test_new_accounts_start_from_the_pooled_trades_and_range(running):
    after_a_round(running, trade_statistics=[0.8, 0.2, 8, 0.5], trades_closed=10**6)
    learner = running[0]
    learner.task.lane_field("decisions")[0] = 0
    learner.task.account_fields("range", "periods")[0] = 0
    learner.parts["adaptive_risk"].steer()
    account, telemetry = learner.task.accounts()[0], learner.telemetry
    assert (account["belief"]["wins"], account["belief"]["kelly"]) == pytest.approx((80, 0.75), rel=0.15)
    assert (
        account["range"]["periods"] == 1
        and account["range"]["mean"] == pytest.approx(telemetry["stop_distance"].item())
        and telemetry["stop_distance"] > 0
    )
    learner.task.step(torch.ones(8, 4).long())
    assert learner.task.lane_field("cap")[0] >= 2


def test_new_fold_keeps_the_weights_and_the_slow_signals_and_warms_up_again(running):
    earlier = after_a_round(running, trade_statistics=[0.8, 0.2, 8, 0.5])
    learner = on_a_book({"agent.components": "adaptive,iqn,ensemble"})
    learner.start_fold(earlier)
    assert torch.equal(learner.state()["target"], earlier["optimizer.weights"])
    for name in (
        "optimizer.weights",
        "signals.slow_norm",
        "signals.trade_statistics",
        "signals.reward_scale",
        "buffer.parts.with_adaptive_support.support",
    ):
        assert torch.equal(learner.state()[name], earlier[name]), name
    assert (
        earlier["signals.fast_norm"] > 0 and learner.telemetry["fast_norm"] == learner.telemetry["readiness_peak"] == 0
    )
    rates = [(learner(), learner.telemetry["rate_share"].item())[1] for _ in range(6)]
    assert rates[0] == pytest.approx(0.05) and rates == sorted(rates) and rates[-1] > 0.2


def test_step_that_is_not_finite_spoils_no_signal_for_good():
    learner = on_a_book({"agent.components": EVERYTHING})
    learner(), learner()
    weights, rows = learner.optimizer.weights.clone(), learner.replay.rows.clone()
    learner.replay.returns.fill_(math.nan)
    learner()
    assert learner.optimizer.skipped == 1 and torch.equal(learner.optimizer.weights, weights)
    learner.replay.rows.copy_(rows)
    learner(), learner()
    assert learner.optimizer.skipped == 1 and all(own.isfinite().all() for own in learner.state().values())


class Patience(Task):
    """Following the signal pays 1 in noise. Giving up 1 at the first step earns 4 at the second."""

    branches, length = (2, 2), 2

    def begin(self):
        return torch.stack(
            [2.0 * torch.randint(2, (self.lanes,)) - 1, torch.zeros(self.lanes), torch.zeros(self.lanes)], 1
        )

    def answer(self, actions):
        (signal, _, saved), (side, saves), later = self.observation.T, actions.T, self.begin()
        later[:, 1], later[:, 2] = 1, saves
        return signal * (2 * side - 1) - saves + 4 * saved + 2 * torch.randn(self.lanes), later, False


@pytest.mark.parametrize("scale", [0.01, 100])
def test_same_settings_learn_whatever_the_rewards_scale(monkeypatch, scale):
    monkeypatch.setattr(Patience, "scale", scale)
    assert mean_return(trained(Patience, "adaptive", 400), 20_000) > 4.8  # of 5


class Jackpot(Bandit):
    branches = (2,)

    def pay(self, observation, bets):
        return torch.where(bets > 0, torch.where(torch.rand(self.lanes) < 0.3, 900, -100), 50)


def test_fixed_atoms_cut_off_large_rewards_and_moving_ones_do_not():
    assert [mean_return(trained(Jackpot, own, 300), 20_000) > 150 for own in ("none", "adaptive")] == [False, True]


class Pennies(Bandit):
    """The bet's mean is -0.02, for a loss that is rarer than the clip rate."""

    branches, lanes = (2,), 128

    def pay(self, observation, bets):
        return bets * torch.where(torch.rand(self.lanes) < 0.005, -8, 0.02)


def test_moving_atoms_keep_a_rare_loss_in_sight():
    learner = trained(Pennies, "adaptive", 400, {"dqn.capacity": 50_000})
    atoms, loss = learner.network.returns, -8 / learner.telemetry["reward_scale"][None]
    assert (atoms.goal(torch.zeros(1, 1, 64), loss, t(0)) * atoms.support).sum() == pytest.approx(loss.item(), rel=0.1)


def test_one_lane_and_one_sample_still_give_a_spread_and_an_entropy():
    learner = trained(lambda: Patience(1), "adaptive", 150, {"dqn.batch": 1, "dqn.epsilon": 1})
    assert learner.telemetry["atom_half_width"].min() > 1 and learner.telemetry["noise_level"].max() < 0.05


def test_health_warns_only_once_a_running_mean_is_out_of_range():
    means = {}
    for level in 1, 1, 3.5:
        found = health.follow(means, {"q_level": level, "q_scale": 1, "edge_mass": math.nan})
    assert found == {"q_drift": 2.5} and not health.out_of_range(means)
    health.follow(means, {"q_level": 9, "q_scale": 1})
    assert health.out_of_range(means) == ["q_drift"]


def test_health_signals_follow_what_they_name():
    learner = on_a_book({"agent.components": "moe"})
    learner()
    assert not health.out_of_range({name: own.item() for name, own in learner.health().items()})
    learner.parts["moe"].gate.bias.data[0] = -30
    learner.replay.rows[:, 2 * learner.context.inputs :][:, :4] = 0
    learner.state()["target"].zero_()
    learner.network.head.bias.data.view(17, 51)[:, -5] = 30
    learner()
    learner.replay.priorities[72:] = 0
    found = {name: own.item() for name, own in learner.health().items()}
    assert found["target_drift"] > 0.5 and {"expert_use", "action_entropy"} <= set(health.out_of_range(found))
