"""Each controller of `adaptive` on worked numbers, and a check that what it sets is used."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tasks import EVERYTHING, Bandit, Task, learner_on_book, mean_return, trained

import leadline
from leadline.agents import component_registry
from leadline.agents.components.extra_losses import tail_weights
from leadline.agents.controllers import acting, losses, optimization, returns, rewards
from leadline.runtime.device import seeded

CPU = torch.device("cpu")


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


WORKED = {
    "headroom": (lambda: returns.next_headroom(t(4, 4, 4, 2), t(0, 0.01, 0.5, 0)), [3.96, 4, 4.04, 2]),
    "half-width": (lambda: returns.support_half_width(t(4, 4, 4), t(4, 4, 0), t(5, 30, 0)), [8, 30, 0.01]),
    "atom count": (lambda: returns.wanted_atoms(t(0.49, 0.5, 4.99, 5)), [64, 32, 32, 16]),
    "rounded atoms": (lambda: returns.rounded_atoms(t(22, 23, 45, 46)), [16, 32, 32, 64]),
    "drift": (lambda: returns.relative_drift(t(0.5, 6), t(0, 4)), [0.5, 0.5]),
    "tau": (lambda: returns.damped_tau(t(0.1, 0.1, 0.1), t(0, 1, 9)), [0.1, 0.05, 0.02]),
    "flatness": (lambda: losses.flatness(t(1, 9), t(4, 4)), [0.25, 1]),
    "loss shares": (lambda: losses.loss_shares(t(1, 0)).T.flatten(), [1, 1, 1, 6 / 7, 3 / 7, 12 / 7]),
    "balance": (lambda: losses.balance_factors(t(1, 4, 0.02, 200)), [2, 0.5, 4, 0.25]),
    "targets' rate": (lambda: losses.target_rate(t(0, 0.5, 1)), [0.3, 0.155, 0.01]),
    "divergence": (lambda: rewards.state_divergence(t([0, 0], [0.99, 1]), t([1, 0], [1.99, 1]))[None], [0.25]),
    "percentile": (lambda: optimization.abs_percentile_99(-torch.arange(1.0, 201)[None]), [198]),
    "adam": (
        lambda: optimization.adam_hyperparameters(t(0, 1, -1), t(1, 1, 1e9), t(1e4, 1e4, 1)).flatten(),
        [0.9, 0.96, 0.84, 0.99, 0.996, 0.984, 1e-7, 1e-7, 1e-6],
    ),
    "decay": (lambda: optimization.weight_decay(t(0.05, -0.1, 9)), [0.05, 0.1, 1]),
    "winsorised norm": (lambda: optimization.winsorize(t(9, 9, 9), t(0, 1, 4)), [9, 3, 9]),
    "bounds": (lambda: optimization.outlier_bound(t(0.1, 4), 10), [10, 40]),
    "warm-up": (lambda: torch.cat(optimization.warm_up_factors(t(0, 1, 3), t(2, 2, 2))), [0.05, 0.5, 1, 0.1, 0.55, 1]),
    "noise": (
        lambda: acting.next_noise_level(t(0.5, 0.5, 1, 0.5), t(0, 1.4, 0, 0.7), t(math.e**2), t(0, 0, 0, 0.5)),
        [0.507, 0.5, 1, 0.5],
    ),
    "levels": (lambda: acting.skewed_levels(t(0.05, 0.5, 0.95, 0.5), t(-2, -2, 2, 9)), [0.01, 0.4, 0.99, 0.65]),
    "cvar": (lambda: acting.cvar_level(0.2, t(0, 0.14645, 1)), [1, 0.6, 0.2]),
    "tail": (lambda: tail_weights(t(0.5), t(0, 0.2, 0.6, 1)), [0.2, 0.2, -0.4]),
    "readiness": (lambda: losses.loss_readiness(t(2, 2, 2), t(3, 1.5, 0)), [0, 0.25, 1]),
    "its smoothing": (lambda: losses.smoothing_rate(t(0, -0.0025, 1)), [0.01, 0.2, 0.3]),
    "epsilon": (lambda: acting.extra_epsilon(t(0, 0.005, 0.3)), [0.1, 0.05, 0]),
    "discount": (lambda: acting.holding_discount(0.8, t(2, 8, 99)), [0.8, 0.875, 0.9]),
    "threshold": (lambda: acting.entry_threshold(t(0.3, 0.3, 0.9), t(0.14645, 0, 0.3)), [0.01, 0.02, 0.02]),
    "first trades": (lambda: acting.pool_trades(t(0, 0, 0, 0), t(0), t(3, 1, 6, 4)), [0.75, 0.25, 1.5, 1]),
    "later trade": (lambda: acting.pool_trades(t(0.5, 0.5, 1, 1), t(999), t(1, 0, 3, 0)), [0.505, 0.495, 1.02, 0.99]),
    "no trade": (lambda: acting.pool_trades(t(0.5, 0.5, 1, 1), t(9), t(0, 0, 0, 0)), [0.5, 0.5, 1, 1]),
    "kelly": (lambda: acting.kelly_fraction(t(0.6, 0.4, 1.2, 0.4))[None], [0.4]),
}


@pytest.mark.parametrize("name", WORKED)
def test_formula_gives_the_worked_numbers(name):
    compute, expected = WORKED[name]
    assert compute().tolist() == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def running():
    """A learner part-way through its run, and a copy of its state there."""
    settings = {"agent.episode": 7, "dqn.epsilon": 0, "risk.atr_interval": "1ms", "agent.steps": 50}
    settings |= {"components.cvar": 0.5, "agent.discount": 0.8}
    with seeded(0, CPU):
        learner = learner_on_book({"agent.components": "adaptive,iqn,ensemble,iql", **settings})
        for _ in range(14):
            learner()
    return learner, {name: tensor.clone() for name, tensor in learner.state().items()}


def after_a_round(running, **gauges):
    learner, saved = running
    for name, tensor in learner.state().items():
        tensor.copy_(saved[name])
    for name, value in gauges.items():
        learner.telemetry[name].copy_(torch.as_tensor(value))
    with seeded(1, CPU):
        learner()
    return {name: tensor.clone() for name, tensor in learner.state().items()}


def learned(running, rounds, gauge=None, value=None):
    """Returns the weights after some rounds, with one gauge held at a value."""
    after_a_round(running)
    learner = running[0]
    with seeded(2, CPU):
        for _ in range(rounds):
            if gauge:
                learner.telemetry[gauge].copy_(torch.as_tensor(value))
            learner()
    return learner.optimizer.weights.clone()


OUTPUTS = [  # the controller, one of its gauges, and another value for that
    ("scale", "reward_square", 100),
    ("polyak", "relative_q_drift", 4),
    ("readiness", "readiness_losses", [1, 0.5]),
    ("trading", "conduct", [0.1, 0.5, 0.5, 0.5]),
    ("support", "atom_centre", 2),
    ("support", "atom_half_width", 0.5),
    ("support", "headroom", 20),
    ("support", "smoothed_atoms", 16),
    ("noise", "noise_level", 1),
    ("levels", "skew", [3, 0, 0, 0]),
    ("warm_up", "fast_norm", 0),
    ("steps", "alignment", 1),
    ("steps", "usual_norm", 1e-6),
    ("risk", "trade_statistics", [0.9, 0.1, 8, 0.1]),
    ("shares", "loss_shares", [[1, 1, 1, 1], [3, 1, 1, 1], [1, 1, 1, 1]]),
    ("shares", "loss_shares", [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 3]]),
    ("balance", "branch_balance", [4, 1, 1, 1]),
    *(("homeostasis", f"{name}_target", 5) for name in ("mean_q", "atom_use", "q_spread", "feature_size")),
]


@pytest.mark.parametrize(("controller", "gauge", "value"), OUTPUTS)
def test_changing_a_controllers_output_changes_the_learning(running, controller, gauge, value):
    rounds = 14 if controller in ("noise", "risk", "readiness") else 3  # these act through new transitions
    assert not torch.equal(learned(running, rounds), learned(running, rounds, gauge, value))


def test_no_controller_is_left_out_of_that_and_the_rounds_repeat(running):
    tested_below = {"divergence", "spacing", "bounds"}
    assert {controller for controller, *_ in OUTPUTS} | tested_below == set(component_registry._CONTROLLERS)
    assert torch.equal(learned(running, 14), learned(running, 14))


def test_divergence_charges_for_staying_flat_and_pays_for_entering_until_it_fades(running):
    learner, shifted = running[0], {"validation_states": 9, "is_validated": 1}
    assert not torch.equal(*(after_a_round(running, **gauges)["optimizer.weights"] for gauges in ({}, shifted)))
    batch, column = learner.replay.gather(torch.arange(3)), learner.context.names.index("position")
    batch.observation[:, column], batch.later[:, column] = t(0, 0, 1), t(0, 1, 1)
    scale = learner.telemetry["divergence"].item() * (1 - 0.28 / 0.3)
    extra = learner.components["adaptive_divergence"].transform(batch).returns - batch.returns
    assert extra.tolist() == pytest.approx([-0.05 * scale, 0.1 * scale, 0], abs=1e-6) and scale > 0.03
    learner()
    assert learner.telemetry["entry_bonus"] == 0 < learner.telemetry["divergence"]


def test_atoms_learn_to_lie_closest_where_they_carry_most_of_the_q_value(running):
    spacing, head = returns.AtomSpacing(running[0].context), returns.AdaptiveSupport(running[0].context)
    spacing.attach(SimpleNamespace(components={"adaptive_support": head}))
    optimizer = torch.optim.Adam(spacing.parameters(), 0.05)
    for _ in range(100):
        atoms = 8 * spacing.places().detach() - 4
        normal = (-atoms.square() / 2).exp() * torch.gradient(atoms, dim=1)[0]
        optimizer.zero_grad()
        spacing.loss(SimpleNamespace(td_target=normal[None], intermediates={})).backward()
        optimizer.step()
    gaps = atoms[0].diff()
    assert 2 * gaps[(atoms[0] - 1).abs().argmin()] < min(gaps[0], gaps[31])  # than in the tail and at the centre


def test_pull_on_the_mean_q_moves_a_risky_choice_as_far_as_a_safe_one():
    support = torch.linspace(-6, 6, 61)[None]
    logits = (-support.square() / t(1, 4)[:, None, None]).requires_grad_()
    losses.even_mean(logits.softmax(-1), support).backward()
    natural_step = 1e-3 * logits.grad / logits.softmax(-1)  # what the cross-entropy lets such a gradient do
    safe, risky = ((logits + natural_step).softmax(-1) * support).sum(-1).flatten().tolist()
    assert risky == pytest.approx(safe, rel=0.01) and safe > 1e-4


def test_each_group_of_weights_has_its_own_hyperparameters():
    torch.manual_seed(0)
    learner = learner_on_book({"agent.components": EVERYTHING})
    for _ in range(5):
        learner()
    for name in "beta1", "beta2", "adam_epsilon", "weight_decay", "weight_bound", "moment_bound":
        assert len(learner.telemetry[name].unique()) == 9, name
    steps, head = learner.components["adaptive_steps"], learner.network.head
    assert learner.optimizer.part(steps._group, head.bias)[::64].tolist()[:7] == [1, 2, 2, 2, 2, 1, 2]


def test_iqn_acts_on_each_branchs_own_levels_and_thompson_draws_from_it(running):
    after_a_round(running, skew=[3, 0, 0, 0], readiness_losses=[1, 0])
    learner, iqn = running[0], running[0].components["iqn"]
    features = learner.network.trunk(learner.env.observation)
    expected = iqn.quantiles(features, iqn.levels) @ t(0.15, 0.225, 0, -0.225, -0.15)
    torch.testing.assert_close(iqn.adjust_scores(torch.zeros(8, 4, 4), features, None, exploring=False), expected)
    assert iqn.levels[:2, 2].tolist() == pytest.approx([0.65, 0.5])
    iqn.head.bias.data[2] += 1000
    assert learner._sample_returns(*learner.network(learner.env.observation))[:, 0, 2].min() > 400


SIGNALS = {  # each with its bounds
    "reward_scale": (0, math.inf),
    "relative_q_drift": (0, 4),
    "readiness": (0, 1),
    "divergence": (0, 1),
    "trade_rate": (0, 1),
    "gap_ratio": (1, math.e**2),
    "atom_count": (0, math.inf),
    "headroom": (2, 30),
    "noise_level": (0.001, 1),
    "skew": (-3, 3),
    "cvar_level": (0.99, 1),
    "rate_share": (0.05, 1),
    "beta1": (0.84, 0.96),
    "beta2": (0.984, 0.996),
    "weight_decay": (0, 1),
    "stop_distance": (0, math.inf),
    "feature_bound": (10, math.inf),
    "flatness": (0, 1),
    "branch_balance": (0.25, 4),
    "atom_use_target": (0, 1),
}


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_no_controllers_signal_is_constant_or_at_a_bound_throughout_on_a_real_book(real, tmp_path):
    market = leadline.read(real("databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst"))
    settings = {
        "agent.width": 16,
        "agent.lanes": 32,
        "dqn.batch": 32,
        "agent.learning_rate": 0.003,
        "agent.validations": 4,
    }
    given = {"steps": 240, "device": "cpu", "taker_fee": 1.25, "maker_fee": 1.25, "settings": settings}
    leadline.train_agent(market, tmp_path, components="adaptive,iqn", **given)
    rows = [json.loads(line) for line in (tmp_path / "signals.jsonl").read_text().splitlines()][20:]
    for name, (low, high) in SIGNALS.items():
        values = np.array([row[name] for row in rows]).reshape(len(rows), -1)[:, 0]
        assert np.ptp(values) > 0 and np.mean((low + 1e-6 < values) & (values < high - 1e-6)) > 0.1, name


@pytest.mark.parametrize(("half_width", "count"), [(0.05, 64), (0.5, 32), (5, 16)])
def test_masked_atoms_get_no_mass_and_the_target_is_projected_from_the_trailing_support(running, half_width, count):
    after_a_round(running, atom_half_width=half_width, atom_centre=1, smoothed_atoms=count)
    learner = running[0]
    head = learner.network.returns
    mass = learner.network(learner.env.observation)[0].softmax(-1)
    assert ((mass > 0).sum(-1) == count).all()
    assert head.support[0, [0, -1]].tolist() == pytest.approx([1 - half_width, 1 + half_width])
    head.trailing.copy_(1 + (head.support - 1) / 2 + half_width / 4)
    td_target = head.td_target(mass[:, :, 0].log(), torch.zeros(8), torch.ones(8))
    torch.testing.assert_close(
        (td_target.sum(-1), (td_target * head.support).sum(-1)),
        (torch.ones(8, 4), (mass[:, :, 0] * head.trailing).sum(-1).mean(1, keepdim=True).expand(8, 4)),
        atol=1e-4,
        rtol=0,
    )


def test_long_holds_raise_the_discount_of_direction_and_size_alone(running):
    after_a_round(running, conduct=[0.1, 0.5, 0.01, 0.5], atom_centre=0, atom_half_width=5)
    head = running[0].network.returns
    head.trailing.fill_(1)
    td_target = head.td_target(torch.zeros(1, 4, 64), t(0), t(0.8**2))
    assert (td_target * head.support).sum(-1)[0].tolist() == pytest.approx([0.81, 0.81, 0.64, 0.64], abs=1e-4)


def test_threshold_holds_back_entries_and_a_flat_agent_explores_more(running):
    state = after_a_round(running, conduct=[0, 0, 0, 0], readiness_losses=0)
    learner, long = running[0], torch.zeros(1, running[0].context.inputs)
    learner.context.latest_input(long, "position").fill_(1)
    scores = learner.components["adaptive_trading"].adjust_scores(torch.zeros(1, 4, 4), None, long, exploring=False)
    assert scores[0, 0].tolist() == pytest.approx([-0.02, 0, 0, 0])
    assert state["signals.epsilon"] == pytest.approx(0.1 + (1 - 0.28 / 0.3), abs=1e-4)


def test_bounds_clip_returns_and_features(running):
    after_a_round(running, percentiles=[20, 2])
    clipping, batch = running[0].components["adaptive_bounds"], running[0].replay.gather(torch.arange(2))
    assert clipping.transform(batch._replace(returns=t(-1e6, 3))).returns.tolist() == [-200, 3]
    assert clipping.encode(t(99, 1), None).tolist() == [20, 1]


def step_with(running, gradient, **gauges):
    """Returns the optimiser's next weights and moments, with the smoothed gauges held."""
    after_a_round(running)
    learner = running[0]
    for name, value in {"clip_share": 1, "rate_share": 1, **gauges}.items():
        learner.telemetry[name].copy_(torch.as_tensor(value))
    return learner.optimizer.rule(torch.full_like(learner.optimizer.weights, gradient), torch.tensor(False))


def test_step_is_adams_with_the_tuned_hyperparameters_clip_decay_and_bounds(running):
    def tuned(cosine=0, percentile=1e9, **gauges):
        return {
            "group_sizes": t(cosine, 3e-6, percentile, percentile / 1e5)[:, None],
            "usual_norm": 1e9,
            "alignment": 0,
        } | gauges

    state = after_a_round(running)
    weights, mean, square = (state[f"optimizer.{name}"] for name in ("weights", "mean", "square"))
    head = running[0].optimizer.part(torch.arange(len(weights)), running[0].network.head.weight).flatten()
    for cosine, beta1, beta2 in (0, 0.9, 0.99), (1, 0.96, 0.996), (-1, 0.84, 0.984):
        _, next_mean, next_square = step_with(running, 0.1, **tuned(cosine))
        torch.testing.assert_close(
            (next_mean[head], next_square[head]),
            (mean[head] * beta1 + 0.1 * (1 - beta1), square[head] * beta2 + 0.01 * (1 - beta2)),
        )

    shrunk = step_with(running, 0.1, **tuned())[0] - step_with(running, 0.1, **tuned(alignment=-0.5))[0]
    expected = running[0].optimizer.schedule() * 1e-3 * 0.5 * weights
    torch.testing.assert_close(shrunk[head], expected[head], atol=1e-7, rtol=0.01)

    clipped = step_with(running, 100, **tuned(usual_norm=2, clip_share=0.5))[1] - 0.9 * mean
    assert clipped.norm() == pytest.approx(0.1 * 3, rel=1e-3)
    bounded = step_with(running, 100, **tuned(percentile=1e-3))
    assert bounded[0][head].abs().max() == pytest.approx(0.02) and bounded[1].abs().max() == pytest.approx(1e-6)


def test_new_accounts_start_from_the_pooled_trades_and_atr(running):
    after_a_round(running, trade_statistics=[0.8, 0.2, 8, 0.5], trades_closed=10**6)
    learner = running[0]
    learner.unwrapped_env.env_field("decisions")[0] = 0
    learner.unwrapped_env.account_fields("atr", "periods")[0] = 0
    learner.components["adaptive_risk"].on_round_start(learner._view)
    account, telemetry = learner.unwrapped_env.accounts()[0], learner.telemetry
    assert (account["local"]["wins"], account["local"]["kelly"]) == pytest.approx((80, 0.75), rel=0.15)
    assert account["atr"]["periods"] == 1 and telemetry["stop_distance"] > 0
    assert account["atr"]["mean"] == pytest.approx(telemetry["stop_distance"].item())
    learner.unwrapped_env.step(torch.ones(8, 4).long())
    assert learner.unwrapped_env.env_field("cap")[0] >= 2


def test_new_fold_keeps_the_weights_and_the_slow_gauges_and_warms_up_again(running):
    previous = after_a_round(running, trade_statistics=[0.8, 0.2, 8, 0.5])
    torch.manual_seed(0)
    learner = learner_on_book({"agent.components": "adaptive,iqn,ensemble,iql"})
    learner.start_fold(previous)
    assert torch.equal(learner.state()["target"], previous["optimizer.weights"])
    for name in (
        "optimizer.weights",
        "signals.slow_norm",
        "signals.trade_statistics",
        "signals.reward_scale",
        "buffer.parts.with_adaptive_support.support",
    ):
        assert torch.equal(learner.state()[name], previous[name]), name
    for name in "fast_norm", "usual_norm":
        assert previous[f"signals.{name}"] > 0 and learner.telemetry[name] == 0
    rates = []
    for _ in range(6):
        learner()
        rates.append(learner.telemetry["rate_share"].item())
    assert rates[0] == pytest.approx(0.05) and rates == sorted(rates) and rates[-1] > 0.2


def test_step_that_is_not_finite_leaves_no_nan_in_the_state():
    torch.manual_seed(0)
    learner = learner_on_book({"agent.components": EVERYTHING})
    learner(), learner()
    weights, rows = learner.optimizer.weights.clone(), learner.replay.rows.clone()
    learner.replay.returns.fill_(math.nan)
    learner()
    assert learner.optimizer.skipped == 1 and torch.equal(learner.optimizer.weights, weights)
    learner.replay.rows.copy_(rows)
    learner(), learner()
    assert learner.optimizer.skipped == 1 and all(tensor.isfinite().all() for tensor in learner.state().values())


class Patience(Task):
    """Following the signal pays 1 in noise. Giving up 1 at the first step earns 4 at the second."""

    branches, length = (2, 2), 2

    def initial_obs(self):
        return torch.stack(
            [2.0 * torch.randint(2, (self.num_envs,)) - 1, torch.zeros(self.num_envs), torch.zeros(self.num_envs)], 1
        )

    def dynamics(self, actions):
        signal, _, saved = self.observation.T
        side, saves = actions.T
        next_obs = self.initial_obs()
        next_obs[:, 1], next_obs[:, 2] = 1, saves
        return signal * (2 * side - 1) - saves + 4 * saved + 2 * torch.randn(self.num_envs), next_obs, False


@pytest.mark.parametrize("scale", [0.01, 100])
def test_same_settings_learn_whatever_the_rewards_scale(monkeypatch, scale):
    monkeypatch.setattr(Patience, "scale", scale)
    assert mean_return(trained(Patience, "adaptive", 800), 20_000) > 4.8  # of 5


class Jackpot(Bandit):
    branches = (2,)

    def rewards(self, observation, bets):
        return torch.where(bets > 0, torch.where(torch.rand(self.num_envs) < 0.3, 900, -100), 50)


def test_fixed_support_clips_large_rewards_and_an_adaptive_one_does_not():
    assert [mean_return(trained(Jackpot, name, 300), 20_000) > 150 for name in ("none", "adaptive")] == [False, True]


class Pennies(Bandit):
    """The bet's mean is -0.02, for a loss that is rarer than the clip rate."""

    branches, num_envs = (2,), 128

    def rewards(self, observation, bets):
        return bets * torch.where(torch.rand(self.num_envs) < 0.005, -8, 0.02)


def test_adaptive_support_covers_a_rare_loss():
    learner = trained(Pennies, "adaptive", 400, {"dqn.capacity": 50_000})
    head, loss = learner.network.returns, -8 / learner.telemetry["reward_scale"][None]
    assert (head.td_target(torch.zeros(1, 1, 64), loss, t(0)) * head.support).sum() == pytest.approx(
        loss.item(), rel=0.1
    )


def test_one_env_and_one_sample_still_give_a_variance_and_an_entropy():
    learner = trained(lambda: Patience(1), "adaptive", 150, {"dqn.batch": 1, "dqn.epsilon": 1})
    assert learner.telemetry["atom_half_width"].min() > 1 and learner.telemetry["noise_level"].max() < 0.05
