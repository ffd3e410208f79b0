"""Each component on a small task where it should matter, beside the plain agent."""

import runpy
from pathlib import Path

import pytest
import torch
from tasks import SMALL, Bandit, Task, greedy_action, learner_on_book, mean_return, trained
from torch.nn import functional

import leadline
from leadline import LeadlineError
from leadline.agents import component_registry as registry
from leadline.agents.components.encoders import input_group, load_balance_weight, token_columns
from leadline.agents.components.extra_losses import regime_label
from leadline.agents.env.vector import FrameStack
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features.sets import BARS, BOOK

slow = pytest.mark.slow


def random_signs(*shape):
    return 2.0 * torch.randint(2, shape) - 1


class Lock(Task):
    """Only one of the 3^8 ways through pays, and any wrong turn ends the episode."""

    branches, length, code = (3,), 8, torch.tensor([2, 0, 1, 1, 2, 0, 2, 1])

    def initial_obs(self):
        return functional.one_hot(torch.zeros(self.num_envs).long(), 9).float()

    def dynamics(self, actions):
        depth = self.observation.argmax(1)
        correct = actions[:, 0] == self.code[depth]
        return correct & (depth == 7), functional.one_hot((depth + 1) * correct, 9).float(), ~correct


@slow
def test_curiosity_opens_a_lock_that_the_plain_agent_never_does():
    settings = {"dqn.head": "mse", "components.curiosity": 0.2}
    assert [mean_return(trained(Lock, name, 800, settings)) for name in ("none", "curiosity")] == [0, 1]


class Bits(Task):
    """Each branch sets one bit. Only the desired pattern pays, which chance finds once in 4,096 steps."""

    branches, length, terminates = (2,) * 12, 4, False
    names = tuple(f"{prefix}bit{index}" for prefix in ("", "goal_") for index in range(12))

    def initial_obs(self):
        return random_signs(self.num_envs, 24)

    def dynamics(self, actions):
        bits, goal = 2.0 * actions - 1, self.observation[:, 12:]
        return (bits == goal).all(1), torch.cat([bits, goal], 1), False


@slow
def test_hindsight_finds_a_goal_that_the_plain_agent_never_does():
    settings = {"dqn.head": "mse", "agent.width": 128, "agent.discount": 0.5, "dqn.batch": 128}
    plain, with_her = (mean_return(trained(Bits, name, 1600, settings)) for name in ("none", "her"))
    assert plain < 0.1 and with_her > 3  # of 4


@pytest.mark.parametrize(("goal", "column"), [("inventory", "position"), ("return", "open_profit")])
def test_hindsight_pays_for_a_trading_goal_and_leaves_envs_without_one_alone(goal, column):
    torch.manual_seed(0)
    learner = learner_on_book({"agent.components": "her,ssm", "components.goal": goal})
    before = learner.replay.gather(torch.arange(64))
    after = learner.components["her"].transform(before)
    latest = learner.context.latest_input

    def goal_reward(batch):
        return ((latest(batch.later, column) - latest(batch.later, f"goal_{column}")).abs() <= 0.125).float()

    no_goal = latest(before.later, "has_goal") == 0
    assert no_goal.sum() == 48
    assert all(torch.equal(old[no_goal], new[no_goal]) for old, new in zip(before, after, strict=True))
    torch.testing.assert_close(after.returns - before.returns, goal_reward(after) - goal_reward(before))
    assert (after.later != before.later).any() and not after.observation[:8, : -learner.context.inputs].any()


class RareLoss(Bandit):
    """The bet makes 1, but once in ten it loses 6. Its mean is 0.3."""

    branches = (2,)

    def rewards(self, observation, bets):
        return bets * torch.where(torch.rand(self.num_envs) < 0.1, -6, 1)


def test_cvar_avoids_a_rare_large_loss_that_the_mean_accepts():
    settings = {"components.cvar": 0.25, "dqn.epsilon": 0.5, "dqn.priority": 0}
    assert [greedy_action(trained(RareLoss, name, 400, settings)) for name in ("none", "iqn")] == [[1], [0]]


class Cue(Task):
    """The first observation tells which choice pays at the sixth."""

    branches, length = (2,), 6

    def initial_obs(self):
        return torch.stack([random_signs(self.num_envs), torch.ones(self.num_envs)], 1)

    def dynamics(self, actions):
        self.cue = torch.where(self.age == 0, self.observation[:, 0], getattr(self, "cue", 0))
        next_obs = torch.stack([0 * self.age, 1.5 + self.age / 2], 1)
        return (self.age == 5) * self.cue * (2 * actions[:, 0] - 1), next_obs, False


@pytest.mark.parametrize(("components", "remembers"), [("none", 0), ("ssm", 1), ("attention", 1)])
def test_memory_solves_a_task_that_needs_it(components, remembers):
    assert mean_return(trained(Cue, components, 300)) == pytest.approx(remembers, abs=0.1)


def test_frame_stack_is_cleared_at_an_episodes_end_and_the_last_one_is_kept_for_bootstrapping():
    env = FrameStack(Cue(1), 3)
    for _ in range(6):
        transition = env.step(torch.zeros(1, 1).long())
    assert transition.next_obs.tolist() == [[0, 3, 0, 3.5, 0, 4]]
    assert env.observation.abs().tolist() == [[0, 0, 0, 0, 1, 1]]


def test_attention_has_a_token_for_each_band_of_levels_and_vsn_a_group_for_each_feature():
    assert [BOOK.names[i] for i in token_columns(BOOK.names)[3]] == ["imbalance_5", "order_flow_level_4_5"]
    assert len(token_columns(BARS.names)) == 8
    assert not [name for name in BOOK.names + BARS.names if input_group(name) == name]


class Regimes(Bandit):
    """The signal is to be followed while the spread is wide, and opposed while it is narrow."""

    branches, names = (2,), ("spread", "imbalance_1")

    def initial_obs(self):
        return random_signs(self.num_envs, 2) + 0.1 * torch.randn(self.num_envs, 2)

    def rewards(self, observation, side):
        return observation.sign().prod(1) * (2 * side - 1)


def test_experts_split_over_two_regimes():
    learner = trained(Regimes, "moe", 400, {"components.experts": 2, "agent.learning_rate": 0.01})
    wide, narrow = learner.components["moe"].gate_log_probs(torch.tensor([[1.0, 1], [-1, 1]])).exp()
    assert wide.max() > 0.9 and narrow.max() > 0.9 and wide.argmax() != narrow.argmax() and mean_return(learner) == 1
    assert load_balance_weight(torch.tensor([0, 0.5])).tolist() == pytest.approx([0.05, 0.55])


class Turns(Regimes):
    """The first branch counts while the spread is wide, and the second while it is narrow."""

    branches = 2, 2

    def rewards(self, observation, first, second):
        return observation[:, 1].sign() * (2 * torch.where(observation[:, 0] > 0, first, second) - 1)


def test_regime_gate_finds_the_branch_that_matters_and_gives_it_the_gradient():
    learner = trained(Turns, "regime-gate", 400, {"dqn.epsilon": 0.3, "agent.learning_rate": 0.01})
    gate, lesson = learner.components["regime-gate"], learner._sample_lesson()
    (weights,) = torch.autograd.grad(
        (lesson.td_errors * lesson.importance_weights[:, None]).mean() + gate.loss(lesson), lesson.td_errors
    )
    ratios, wide = weights[:, 0] / weights[:, 1], lesson.batch.observation[:, 0] > 0
    assert ratios[wide].min() > 2 and ratios[~wide].max() < 0.5 and mean_return(learner) == 1


class Gap(Bandit):
    """The data holds only the first two choices, which lose 1 and 2. The third would lose 9."""

    branches = (3,)

    def rewards(self, observation, action):
        return torch.tensor([-1.0, -2, -9])[action] + 0.1 * torch.randn(self.num_envs)

    def scripted_actions(self):
        return torch.randint(2, (self.num_envs, 1))


def test_cql_and_iql_do_not_chase_a_choice_that_their_data_lacks(monkeypatch):
    monkeypatch.setattr("leadline.agents.algorithms.dqn.DQN._select_actions", lambda self: self.env.scripted_actions())
    settings = {"dqn.head": "mse", "offline.noise": 0, "components.cql": 0.5}
    assert [greedy_action(trained(Gap, name, 300, settings)) for name in ("none", "cql")] == [[2], [0]]
    assert greedy_action(trained(Gap, "none", 300, settings | {"agent.algo": "iql"})) == [0]


def test_cql_eases_in_as_the_scripts_leave_the_replay():
    learner = learner_on_book({"agent.components": "cql", "components.cql": 2, "dqn.warm_start": 0.05})
    learner(), learner()  # with all envs scripted, and then half
    assert learner.telemetry["scripted_data"] == pytest.approx(0.75)
    assert learner.telemetry["cql_weight"] == pytest.approx(0.01 * 2 * 0.25)


def test_iql_heads_bracket_the_values_and_favour_the_errors_of_good_actions():
    learner = trained(Gap, "iql", 300, {"dqn.head": "mse", "dqn.epsilon": 1, "agent.learning_rate": 0.01})
    iql, lesson = learner.components["iql"], learner._sample_lesson()
    assert -9 < iql.low(lesson.features).mean() < -5 < -3 < iql.high(lesson.features).mean() < -1
    (extra,) = torch.autograd.grad(iql.loss(lesson), lesson.td_errors)
    assert extra[lesson.batch.actions == 0].min() > 0 > extra[lesson.batch.actions == 2].max()


class Novelty(Bandit):
    """Nothing pays. The second choice leads where no model can foresee."""

    branches = (2,)

    def dynamics(self, actions):
        return torch.zeros(self.num_envs), 1 + actions * torch.randn(self.num_envs, 1), False


def test_ppo_with_curiosity_seeks_surprise_and_with_aux_learns_the_move():
    ppo = {"agent.algo": "ppo", "ppo.rollout": 8}
    learner = trained(Novelty, "curiosity", 80, ppo)
    assert learner.network(torch.ones(1, 1, 1), None, ())[0].exp().flatten()[1] > 0.8
    assert trained(Haystack, "aux", 160, ppo | {"components.aux": 1}).telemetry["aux_losses"][0] < 2  # of 4


class Prize(Bandit):
    """Of eight choices, all pay 1 but one, which pays 2."""

    branches = (8,)

    def rewards(self, observation, action):
        return 1.0 + (action == 5)


@slow
def test_ensemble_tries_what_it_has_not_seen_where_a_greedy_agent_settles(monkeypatch):
    monkeypatch.setattr("leadline.agents.algorithms.dqn._EXPLORATION_FRACTION", 1e-9)
    monkeypatch.setattr("leadline.agents.algorithms.dqn._LEARNING_STARTS", 1)
    monkeypatch.setattr(Prize, "num_envs", 1)
    settings = {"dqn.head": "mse", "dqn.epsilon": 0, "components.optimism": 10}
    plain, ensemble = (
        sum(greedy_action(trained(Prize, name, 400, settings, seed)) == [5] for seed in range(4))
        for name in ("none", "ensemble")
    )
    assert plain <= 2 and ensemble == 4


class Sizes(Bandit):
    """Larger is a little better."""

    branches, names = (4, 3, 3, 3), ("position", "x")

    def initial_obs(self):
        return torch.tensor([0.0, 1]).repeat(self.num_envs, 1)

    def rewards(self, observation, direction, size, *_):
        return 0.2 * size


def test_ensemble_trades_small_where_its_heads_disagree():
    learner = trained(Sizes, "ensemble", 200, {"dqn.head": "mse", "components.shrink": 2})
    assert greedy_action(learner, 0, 1.0)[1] == 2 and greedy_action(learner, 9, 1.0)[1] == 0


class Haystack(Bandit):
    """One input of 101 tells the market's move. The reward is that of the side taken, in much noise."""

    branches = (2,)
    names = (
        "imbalance_1",
        *(f"{group}{i}" for group in ("order_flow", "volume", "spread", "return_") for i in range(25)),
    )

    def initial_obs(self):
        return torch.randn(self.num_envs, 101)

    def rewards(self, observation, side):
        self.move = 2 * observation[:, 0].sign()
        return observation[:, 0].sign() * (2 * side - 1) + 3 * torch.randn(self.num_envs)


@slow
def test_vsn_finds_the_group_that_matters():
    """It does so for about two seeds in three."""
    plain, with_vsn = ([trained(Haystack, name, 400, seed=seed) for seed in range(6)] for name in ("none", "vsn"))
    torch.manual_seed(0)
    inputs = torch.randn(500, 101)
    weights = torch.stack([learner.components["vsn"].input_weights(inputs).mean(0) for learner in with_vsn]).mean(0)
    gain = sum(
        mean_return(one, 20_000) - mean_return(other, 20_000) for one, other in zip(with_vsn, plain, strict=True)
    )
    assert weights[0] > 1.5 * weights[1:].max() and gain / 6 > 0.1


@slow
def test_aux_heads_learn_from_the_move_what_noisy_rewards_hide():
    plain, with_aux = (
        mean_return(trained(Haystack, name, 400, {"components.aux": 1}), 20_000) for name in ("none", "aux")
    )
    assert with_aux > plain + 0.1


def test_regime_label_follows_the_net_move_and_then_the_volatility():
    assert regime_label(torch.tensor([-2, 2, 0, 0.5, 0]), torch.tensor([2, 2, 0.1, 0.5, 3])).tolist() == [0, 1, 2, 3, 4]


def test_aux_targets_are_the_markets_moves_after_the_observation():
    learner = learner_on_book({"agent.components": "aux", "agent.mirror": False})
    env, market = learner.unwrapped_env, synthetic_market(3000)
    rows, scale = env.env_field("row").clone(), env.data.columns["volatility"]
    mids = torch.tensor(market.mid_half_ticks())
    transition = env.step(torch.ones(8, 4).long())
    torch.testing.assert_close(transition.move, (mids[env.env_field("row")] - mids[rows]) / scale[rows])
    assert transition.move.any() and learner.context.names == env.names


class Parity(Bandit):
    branches = (2,)

    def initial_obs(self):
        return random_signs(self.num_envs, 8)

    def rewards(self, observation, side):
        return observation.prod(1) * (2 * side - 1)


@slow
def test_gated_trunk_learns_a_long_product_better_than_a_plain_one_of_its_width():
    plain, gated = (
        mean_return(trained(Parity, name, 800, {"agent.width": 8, "dqn.head": "mse", "agent.learning_rate": 0.01}))
        for name in ("none", "grn")
    )
    assert gated > plain + 0.1


def test_order_of_the_names_changes_nothing_and_a_plain_run_has_no_component():
    first, second = (
        learner_on_book({"agent.components": names}) for names in ("adaptive,grn,her,ssm", "ssm,her,grn,adaptive")
    )
    assert (
        list(first.components) == list(second.components)
        and not learner_on_book({"agent.components": "none"}).components
    )


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_users_own_components_take_part_and_their_run_needs_them_to_load(monkeypatch, tmp_path):
    class Shifted(leadline.Encoder):
        def encode(self, features, window):
            return features + window[:, -1, :1]

    class Pull(leadline.ExtraLoss):
        def __init__(self, context):
            super().__init__(context)
            self.guess, self.unused = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))

        def loss(self, lesson):
            return (self.guess - lesson.batch.returns.mean()).square()

    class Generous(leadline.ReplayTransform):
        def transform(self, batch):
            return batch._replace(returns=torch.full_like(batch.returns, 5))

    monkeypatch.setattr(registry, "_REGISTERED", {})
    for name, cls in ("shifted", Shifted), ("keys", Pull), ("generous", Generous):
        leadline.register_component(name, cls)
    torch.manual_seed(0)
    learner = learner_on_book({"agent.components": "shifted,keys,generous"})
    learner(), learner()
    assert learner.components["keys"].guess > 0 and learner.telemetry["loss"] > 25
    trunk, obs = learner.network.trunk, torch.ones(1, learner.context.inputs)
    torch.testing.assert_close(trunk(obs), trunk.second(trunk.first(obs).relu()).relu() + 1)

    leadline.train_agent(
        synthetic_market(3000), tmp_path, components="shifted", steps=2, device="cpu", settings={"dqn.capacity": 2000}
    )
    assert leadline.load(tmp_path, device="cpu").metrics["training"]["components"] == ["shifted"]
    registry._REGISTERED.clear()
    with pytest.raises(LeadlineError, match=r"needs leadline\.register_component"):
        leadline.load(tmp_path, device="cpu")
    for name, cls, message in (
        ("iqn", Pull, "Leadline's own"),
        ("a,b", Pull, "lower-case letters"),
        ("mine", torch.nn.Linear, "a subclass of"),
        ("mine", leadline.ExtraLoss, "must define loss"),
    ):
        with pytest.raises(LeadlineError, match=message):
            leadline.register_component(name, cls)


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_example_of_a_component_runs(monkeypatch, tmp_path, capsys):
    write_dbn(synthetic_market(3000), path := tmp_path / "market.dbn.zst")
    monkeypatch.setattr(registry, "_REGISTERED", {})
    monkeypatch.setattr("sys.argv", ["own_component.py", str(path), "5"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/own_component.py"))
    assert "On synthetic data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("base", "method", "body", "message"),
    [
        (leadline.Encoder, "encode", lambda self, features, window: features[:, :3], r"\[8, 16\], not \[8, 3\]"),
        (leadline.ExtraLoss, "loss", lambda self, lesson: lesson.batch.returns, r"shape \[\], not \[16\]"),
        (leadline.ReplayTransform, "transform", lambda self, batch: None, "not a NoneType"),
        (leadline.ReplayTransform, "transform", lambda self, batch: batch._replace(returns=1), "the batch's returns"),
    ],
)
def test_mistake_in_a_users_component_is_reported_under_its_name(monkeypatch, base, method, body, message):
    monkeypatch.setattr(registry, "_REGISTERED", {})
    leadline.register_component("mine", type("Mine", (base,), {method: body}))
    with pytest.raises(LeadlineError, match=f"component mine: .*{message}"):
        learner_on_book({"agent.components": "mine"})()


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
def test_no_weights_are_kept_while_curiosity_pays_and_no_module_is_in_training_mode(monkeypatch):
    scores = iter(range(0, -99, -1))
    monkeypatch.setattr("leadline.agents.trainer.ValidationRollout.__call__", lambda self: (0, next(scores), 0))
    agent = leadline.train_agent(synthetic_market(3000), components="curiosity", device="cpu", settings=SMALL)
    assert agent.metrics["training"]["best_update"] == 28
    assert not any(module.training for module in agent.strategy.policy.modules())
