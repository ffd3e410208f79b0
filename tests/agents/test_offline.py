"""The offline learners, and the logs that they learn from."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from planted import SETTINGS, best_positions, planted_bars
from sample_data import with_other_future
from simulating import backtest
from tasks import Bandit, Task, mean_return, trained

import leadline
from leadline import LeadlineError
from leadline.agents.action_logs import logged_env, read_log
from leadline.agents.algorithms.offline import expectile_losses
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import make_env_factory
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.runs.settings import build_config, override

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
SMALL = {"agent.lanes": 32, "agent.width": 32, "offline.decisions": 8000, "agent.validations": 2}


class Dial(Task):
    """A choice pays its distance from a mark that the observation shows."""

    branches, length, terminates = (5,), 10, False

    def initial_obs(self):
        return torch.stack([torch.randint(2, (self.num_envs,)).float(), torch.ones(self.num_envs)], 1)

    def dynamics(self, actions):
        return (actions[:, 0] - 4 * self.observation[:, 0]).abs(), self.initial_obs(), False

    def scripted_actions(self):
        return torch.full((self.num_envs, 1), -1)


def test_transformer_follows_its_target_return():
    learner = trained(Dial, "none", 300, {"agent.algo": "transformer", "offline.horizon": 1, "agent.history": 3})
    assert learner.network.target == 4
    for target in range(5):
        learner.network.target.fill_(target)
        assert mean_return(learner, 200) == pytest.approx(10 * target, abs=0.5)


class Detour(Task):
    """Taking 1 at once ends it. Three right choices in a row pay 5, and any wrong one loses 2."""

    branches, length = (3,), 3

    def initial_obs(self):
        return torch.tensor([1.0, 0, 0]).repeat(self.num_envs, 1)

    def dynamics(self, actions):
        chosen, last = actions[:, 0], self.observation[:, 2]
        reward = torch.where(chosen == 1, 5 * last, torch.where((chosen == 0) & (self.age == 0), 1, -2))
        return reward, self.observation.roll(1, 1), chosen != 1

    def scripted_actions(self):
        return torch.full((self.num_envs, 1), -1)


def test_iql_joins_the_best_pieces_of_random_trajectories():
    learner = trained(Detour, "none", 600, {"agent.algo": "iql", "offline.expectile": 0.9, "agent.discount": 0.95})
    assert mean_return(learner) == 5 and learner.telemetry["value_spread"] > 1
    assert expectile_losses(torch.tensor([2.0, -2]), torch.tensor(0.75)).tolist() == [3, 1]


def test_task_with_no_behaviour_is_refused():
    with pytest.raises(LeadlineError, match="scripted or logged actions"):
        trained(type("Silent", (Bandit,), {"branches": (2,)}), "none", 1, {"agent.algo": "iql"})


@pytest.mark.parametrize("algo", ["iql", "transformer"])
def test_learner_takes_up_a_planted_edge_from_a_log(tmp_path, algo, device):
    market, log = planted_bars(8000, 6), tmp_path / "best.parquet"
    leadline.log_actions(market, out=log, positions=best_positions(market), device="cpu", settings=SETTINGS)
    settings = SETTINGS | SMALL | {"agent.learning_rate": 0.003, "agent.history": 2}
    agent = leadline.train_agent(market, algo=algo, logs=log, steps=250, device=device, settings=settings)
    targets = best_positions(market) * (np.arange(8000) >= 6000)
    assert agent.metrics["net_pnl"] > 0.8 * backtest(market, positions=targets, settings=SETTINGS).metrics["net_pnl"]


def test_following_a_log_earns_what_its_strategy_did_and_mirrors_with_the_env(tmp_path):
    market, log = planted_bars(2000, 6), tmp_path / "log.parquet"
    leadline.log_actions(market, out=log, positions=best_positions(market), device="cpu", settings=SETTINGS)
    factory = make_env_factory(market, build_config(AgentConfig, SETTINGS, {"offline.logs": [str(log)]}), None)
    env = logged_env(factory, 16, torch.device("cpu"))
    rows, mirrored = (env.env.env_field(name).numpy().copy() for name in ("row", "mirrored"))
    step = env.step(env.scripted_actions())
    held = env.env.accounts()["exchange"]["position"]
    assert 0 < mirrored.sum() < 16 and (held == best_positions(market)[rows]).all() and step.reward.mean() > 0


def test_agents_log_holds_its_own_actions(tmp_path):
    market = synthetic_market(4000)
    agent = leadline.train_agent(
        market, steps=2, device="cpu", settings={"dqn.capacity": 2000, "backtest.sample": "1s"}
    )
    leadline.log_actions(market, agent, out=tmp_path / "log.parquet", device="cpu")
    codes = read_log(tmp_path / "log.parquet", market, 3000)
    agent.trading_config = override(agent.trading_config, {"backtest.include_seen": True})
    env = agent.gym_env(market)
    observation = env.reset()[0]
    for event in range(0, 1000, 10):
        action = agent.act(observation)
        assert action @ [27, 9, 3, 1] == codes[event]
        observation = env.step(action)[0]
    with pytest.raises(LeadlineError, match="would pass on some of the test part"):
        read_log(tmp_path / "log.parquet", market, 2000)


@pytest.mark.parametrize("strategy", ["maker", "momentum", "random"])
def test_later_events_never_change_a_logs_earlier_rows(strategy):
    market = synthetic_market(16_000)
    logs = [
        leadline.log_actions(version, strategy=strategy, device="cpu").to_pylist()
        for version in (market, with_other_future(market, synthetic_market(16_000, seed=5), 8000))
    ]
    first, second = ([row for row in log if row["ts"] < market.ts[8000]] for log in logs)
    assert first == second and len(first) > 3 and logs[0] != logs[1]
    assert first[-1]["type"] == ("passive" if strategy == "maker" else "market")


def test_commands_log_and_train_and_the_run_outlives_its_logs(cli, tmp_path):
    write_dbn(synthetic_market(6000), file := tmp_path / "market.dbn.zst")
    logs = [tmp_path / f"{name}.parquet" for name in ("momentum", "vwap")]
    assert all(cli("agent", "log", file, "-o", path, "--strategy", path.stem)[0] == 0 for path in logs)
    assert "--force" in cli("agent", "log", file, "-o", logs[0], "--strategy", "random")[2]
    flags = "-o", tmp_path / "run", "--algo", "iql", "--with", "grn", "--steps", 5, "--set", "offline.decisions=1000"
    assert cli("agent", "train", file, *flags, "--log", logs[0], "--log", logs[1])[0] == 0
    logs[0].unlink()
    assert cli("backtest", file, "-o", tmp_path / "again", "--run", tmp_path / "run")[0] == 0


def test_log_warns_of_cut_sizes_and_of_nothing_to_learn():
    market = planted_bars(500, 0)
    for positions, words in (100 * best_positions(market), "cut the size"), (np.zeros(500), "never traded"):
        with pytest.warns(leadline.LeadlineWarning, match=words):
            leadline.log_actions(market, positions=positions, device="cpu", settings=SETTINGS)


def test_log_takes_costs_by_name():
    market = synthetic_market(6000)
    by_name, by_setting, default = (
        leadline.log_actions(market, strategy="maker", device="cpu", **costs)
        for costs in ({"latency": "2s"}, {"settings": {"costs.latency": "2s"}}, {})
    )
    assert by_name.equals(by_setting) and not by_name.equals(default)


ROW = {"ts": [0], "direction": ["long"], "size": ["full"], "type": ["market"], "urgency": ["high"]}


@pytest.mark.parametrize(
    ("changes", "facts", "message"),
    [
        ({"size": ["huge"]}, {}, "row 1: size is huge, not one of small, half, full"),
        ({"direction": [None]}, {}, "direction is None"),
        ({"direction": [[1]]}, {}, "direction"),
        ({"type": None}, {}, "needs the column type"),
        ({"ts": [1.5]}, {}, "ts must hold"),
        ({name: column * 2 for name, column in ROW.items()} | {"ts": [5, 4]}, {}, "row 2 is earlier"),
        ({}, {"symbol": "ESH4"}, "a log of ESH4"),
        ({}, {"format_version": 2}, "Upgrade Leadline"),
        ({}, {}, "only 0 events of the training part"),
    ],
)
def test_bad_log_is_refused(tmp_path, changes, facts, message):
    columns = {name: column for name, column in (ROW | changes).items() if column}
    pq.write_table(pa.table(columns, metadata={"leadline": json.dumps(facts)}), log := tmp_path / "log.parquet")
    with pytest.raises(LeadlineError, match=message):
        leadline.train_agent(planted_bars(900, 0), algo="iql", logs=log, device="cpu", settings=SETTINGS)
