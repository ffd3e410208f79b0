"""The algorithms on CartPole and on a planted edge, and their captured rounds."""

import gymnasium
import pytest
import torch
from gym_vector import GymVector
from planted import SETTINGS, best_positions, planted_bars
from simulating import backtest
from tasks import EVERYTHING, SMALL, Bandit, learner_on_book, prepared_learner
from torch.utils._python_dispatch import TorchDispatchMode

import leadline
from leadline.agents.algorithms.ppo import gae
from leadline.agents.config import AgentConfig
from leadline.features.splits import split_by_time
from leadline.runs.settings import build_config, merge_settings
from leadline.runtime.device import matmul_precision, seeded
from leadline.training.capture import capture

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")

VARIANTS = {
    "epsilon": {},
    "noisy": {"dqn.explore": "noisy", "dqn.updates_per_step": 2},
    "thompson": {"dqn.explore": "thompson", "dqn.atoms": 7, "dqn.n_step": 1},
    "mse": {"dqn.head": "mse", "dqn.warm_start": 0},
    "mlp": {"agent.algo": "ppo"},
    "lstm": {"agent.algo": "ppo", "ppo.policy": "lstm"},
    "everything": {"agent.components": EVERYTHING},
    "everything, noisy": {"agent.components": EVERYTHING, "dqn.explore": "noisy", "dqn.updates_per_step": 2},
    "adaptive, thompson": {"agent.components": "adaptive", "dqn.explore": "thompson"},
    "encoders": {"agent.algo": "ppo", "agent.components": "vsn,grn,ssm,attention"},
    "iql": {"agent.algo": "iql", "agent.components": "ssm"},
    "transformer": {"agent.algo": "transformer"},
}
CARTPOLE = {
    "agent": {"discount": 0.99, "width": 64, "lanes": 16, "learning_rate": 3e-3},
    "dqn": {"low": 0, "high": 100, "n_step": 5, "batch": 128},
    "ppo": {"trace": 0.95, "epochs": 4},
}


def cartpole(num_envs, seed):
    return GymVector(lambda: gymnasium.make("CartPole-v1"), num_envs, seed)


@torch.no_grad()
def mean_return(policy, episodes, seed):
    env, alive, total = cartpole(episodes, seed), torch.ones(episodes), 0
    while alive.any():
        transition = env.step(policy.greedy_actions(env.observation, ())[0])
        total += (alive * transition.reward).mean().item()
        alive *= 1 - transition.terminated - transition.truncated
    return total


def test_advantages_bootstrap_at_a_truncation_and_not_at_a_terminal():
    rewards, values, next_values = (torch.tensor([row] * 3) for row in ([1.0, 2, 3], [4.0, 6, 8], [6.0, 8, 2]))
    terminal, done = torch.zeros(3, 3), torch.zeros(3, 3)
    terminal[2, 1] = done[1:, 1] = 1
    # The TD errors are 0, 0 (or -4 at the terminal) and -4, and each step back keeps 0.5 * 0.5 of the sum.
    assert gae(rewards, values, next_values, terminal, done, 0.5, 0.5).tolist() == [
        [-0.25, -1, -4],
        [0, 0, -4],
        [-1, -4, -4],
    ]


@pytest.mark.parametrize("algo", [pytest.param("dqn", marks=pytest.mark.slow), "ppo"])
def test_cartpole_reaches_475(algo):
    """Training stops once fifty episodes all run to the time limit, and a hundred others are then scored."""
    with seeded(0, torch.device("cpu")):
        config = build_config(AgentConfig, merge_settings(None, CARTPOLE), {"agent.algo": algo, "agent.steps": 8000})
        learner = prepared_learner(cartpole(16, 0), config)
        for done in range(1, learner.num_rounds + 1):
            learner()
            if done % (learner.num_rounds // 20) == 0 and mean_return(learner.policy, 50, seed=100) > 499:
                break
    assert mean_return(learner.policy, 100, seed=1000) >= 475


@pytest.mark.slow
@pytest.mark.parametrize("edge", [3, 0])
@pytest.mark.parametrize(("algo", "steps"), [("dqn", 1500), ("ppo", 600)])
def test_learns_a_planted_edge_and_stays_flat_without_one(algo, steps, edge, device):
    market = planted_bars(100_000, edge)
    agent = leadline.train_agent(market, algo=algo, steps=steps, device=device, settings=SETTINGS)
    test = split_by_time(market.ts, AgentConfig().split).test
    if edge:
        targets = best_positions(market)
        targets[: test.start] = 0
        best_pnl = backtest(market, positions=targets, settings=SETTINGS).metrics["net_pnl"]
        assert agent.metrics["net_pnl"] >= 0.8 * best_pnl
    else:
        assert abs(backtest(market, agent).equity["position"].to_numpy()).mean() < 0.2  # of a limit of 4


@pytest.mark.parametrize("variant", VARIANTS)
def test_state_holds_all_that_a_round_depends_on(variant):
    with seeded(0, torch.device("cpu")):
        first, second = learner_on_book(VARIANTS[variant]), learner_on_book(VARIANTS[variant])
        for _ in range(3):
            first()
    for name, tensor in second.state().items():
        tensor.copy_(first.state()[name])
    before = first.optimizer.weights.clone()
    for learner in first, second:
        with seeded(1, torch.device("cpu")):
            learner(), learner()
    torch.testing.assert_close(first.state(), second.state(), atol=0, rtol=0)
    assert first.optimizer.updates == 5 * first.updates_per_round and not torch.equal(before, first.optimizer.weights)


@pytest.mark.parametrize("variant", VARIANTS)
def test_round_makes_no_transfer_between_host_and_device(variant):
    class RecordOps(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            ops.add(function.__name__.split(".")[0])
            return function(*args, **(kwargs or {}))

    learner, ops = learner_on_book(VARIANTS[variant]), set()
    with RecordOps():
        learner()
    assert "addmm" in ops and not ops & {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "equal"}


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_graph_replay_equals_the_eager_round(variant):
    """Capturing also shows that a round never waits for the host."""
    states = []
    for graphed in False, True:
        with seeded(0, torch.device("cuda", 0)), matmul_precision(tf32=True):
            learner = learner_on_book(VARIANTS[variant], "cuda")
            run_round = capture(learner, learner.state().values()) if graphed else learner
            for _ in range(5):
                run_round()
        states.append(learner.state())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_warm_start_mixes_the_scripts_and_fades_as_tau_anneals():
    learner = learner_on_book({"agent.steps": 20, "dqn.warm_start": 0.5, "agent.decide_every": 20})
    assert learner.env.env_field("script")[:5].tolist() == [3, 4, 3, 5, 6]  # random twice, and each of the others
    learner.env.scripted_actions = lambda: torch.tensor([[3, -1, -1, -1]]).expand(8, -1)
    rows = []
    for _ in range(20):
        learner()
        num_flat = (learner.n_step_buffer.latest_actions[:, 0] == 3).sum().item()
        rows.append((learner.telemetry["scripted_share"].item(), learner.telemetry["tau"].item(), num_flat))
    assert rows[0] == pytest.approx((1, 0.05, 8)) and rows[5][0] == 0.5 and rows[10][:2] == pytest.approx((0, 0.03))


def test_target_network_trails_the_online_network_by_tau():
    learner = learner_on_book({"dqn.tau": 0.25, "dqn.final_tau": 0.25})
    before = learner.state()["target"].clone()
    learner()
    torch.testing.assert_close(learner.state()["target"], before.lerp(learner.optimizer.weights, 0.25))
    target_bias = learner.optimizer.part(learner.state()["target"], learner.network.head.bias)
    assert torch.equal(learner._target_network.head.bias, target_bias)


class TwoChoices(Bandit):
    branches, terminates = (2,), False

    def rewards(self, obs, actions):
        return torch.ones(self.num_envs)


def test_target_network_evaluates_the_action_that_the_online_network_selects():
    learner = prepared_learner(TwoChoices(), build_config(AgentConfig, SMALL, {"dqn.head": "mse", "dqn.n_step": 1}))
    # The head's outputs are the value and the two advantages, so Q is [1, -1] online and [7, 13] in the target.
    for network, outputs in (learner.network, [0.0, 1, -1]), (learner._target_network, [10.0, -3, 3]):
        network.head.weight.data.zero_()
        network.head.bias.data.copy_(torch.tensor(outputs))
    assert learner._sample_lesson().td_target.flatten().tolist() == pytest.approx([1 + 0.8 * 7] * 16)
