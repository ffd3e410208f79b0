"""An agent's run: training it from the command line, resuming it, and using it again."""

import json
import shutil
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from planted import SETTINGS, planted_bars
from sample_data import cut, with_other_future
from simulating import backtest
from tasks import EVERYTHING

import leadline
from leadline import LeadlineError
from leadline.agents import trainer
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.trading.trained_models import backtest_config

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")

TINY = {
    "agent.lanes": 16,
    "agent.width": 16,
    "dqn.batch": 16,
    "dqn.capacity": 500,
    "ppo.rollout": 4,
    "agent.validations": 4,
}
FLAGS = [flag for name, value in TINY.items() for flag in ("--set", f"{name}={value}")]
LEARNERS = {
    "dqn": {},
    "lstm": {"agent.algo": "ppo", "ppo.policy": "lstm"},
    "everything": {"agent.components": EVERYTHING, "agent.history": 3},
    "iql": {"agent.algo": "iql", "offline.decisions": 2000, "offline.batch": 32},
    "transformer": {"agent.algo": "transformer", "offline.decisions": 2000, "offline.batch": 32, "agent.history": 2},
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    write_dbn(synthetic_market(12_000), path := tmp_path_factory.mktemp("data") / "market.dbn.zst")
    return path


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_command_trains_and_backtest_repeats_its_test_result_with_its_costs(cli, file, tmp_path, algo, device):
    run, costs = (
        tmp_path / "run",
        ("--taker-fee", "0.02", "--maker-fee", "0.01", "--latency", "5ms", "--multiplier", "2"),
    )
    status, text, _ = cli(
        "agent", "train", file, "-o", run, "--algo", algo, "--steps", 32, "--device", device, *costs, *FLAGS
    )
    metrics = json.loads((run / "metrics.json").read_text())
    assert status == 0 and "On synthetic data, the agent" in text and metrics["events"] == 3000
    assert list(metrics["baselines"]) == ["flat", "buy_and_hold", "random", "momentum", "mean_reversion", "vwap"]
    rows = [json.loads(line) for line in (run / "signals.jsonl").read_text().splitlines()]
    assert (
        rows[-1]["step"] == metrics["training"]["updates"] == 32
        and sum("validation_net_pnl" in row for row in rows) == 4
    )
    page = (run / "report.html").read_text()
    assert "<h2>Training</h2>" in page and cli("report", run)[0] == 0 and (run / "report.html").read_text() == page

    again = json.loads(cli("backtest", file, "-o", tmp_path / "again", "--run", run, "--device", device, "--json")[1])
    assert set(again.pop("notices")) <= set(metrics["notices"]) and again == {name: metrics[name] for name in again}
    assert "not a forecaster's" in cli("evaluate", run, file)[2]


@pytest.mark.parametrize(
    "learner", [pytest.param(name, marks=[pytest.mark.slow] * (name == "everything")) for name in LEARNERS]
)
def test_loaded_agent_acts_on_one_observation_as_its_backtest_did(tmp_path, learner):
    market = planted_bars(3000, 12)
    trained = leadline.train_agent(
        market,
        tmp_path,
        steps=480,
        device="cpu",
        settings=SETTINGS | TINY | LEARNERS[learner] | {"agent.learning_rate": 0.01},
    )
    agent = leadline.load(tmp_path, device="cpu")
    env = agent.gym_env(market)
    for _ in range(2):
        (observation, info), _ = env.reset(), agent.reset()
        while "net_pnl" not in info:
            observation, *_, info = env.step(agent.act(observation))
        assert info["net_pnl"] == trained.metrics["net_pnl"] and trained.metrics["fills"]
    for wrong in observation[1:], observation * np.nan, "up":
        with pytest.raises(LeadlineError, match="An observation is"):
            agent.act(wrong)


@pytest.mark.parametrize("learner", LEARNERS)
def test_run_killed_and_resumed_equals_one_left_alone(tmp_path, monkeypatch, learner, device):
    market, given = synthetic_market(6000), {"steps": 96, "device": device, "settings": TINY | LEARNERS[learner]}
    leadline.train_agent(market, tmp_path / "whole", **given)
    validate = trainer.AgentTrainer.validate

    def interrupting(self):
        if self.state.steps > self.options.total_steps / 2:
            raise KeyboardInterrupt
        return validate(self)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.AgentTrainer, "validate", interrupting)
        leadline.train_agent(market, tmp_path / "stopped", **given)
    with pytest.raises(LeadlineError, match="other data"):
        leadline.train_agent(cut(market, 0, 5000), tmp_path / "stopped", resume=True, device=device)
    with pytest.raises(LeadlineError, match=r"cannot resume with agent\.seed"):
        leadline.train_agent(market, tmp_path / "stopped", resume=True, seed=4, device=device)
    leadline.train_agent(market, tmp_path / "stopped", resume=True, device=device)
    for name in "model.safetensors", "signals.jsonl", "metrics.json":
        assert (tmp_path / "stopped" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_test_part_has_no_say_in_the_weights(tmp_path):
    market = synthetic_market(6000)
    for name, version in ("first", market), ("second", with_other_future(market, synthetic_market(6000, seed=3), 4500)):
        leadline.train_agent(version, tmp_path / name, steps=20, device="cpu", settings=TINY)
    assert (tmp_path / "first/model.safetensors").read_bytes() == (tmp_path / "second/model.safetensors").read_bytes()


def test_agent_trains_only_after_its_forecasters_training_part_and_outlives_that_run(file, tmp_path):
    market, forecaster = leadline.read(file), tmp_path / "forecaster"
    leadline.train(market, forecaster, model="logistic", horizons=[30], device="cpu")
    with pytest.raises(LeadlineError, match="only on data after its forecaster's training part"):
        leadline.train_agent(cut(market, 0, 7000), run=forecaster, device="cpu")
    agent = leadline.train_agent(market, tmp_path / "agent", run=forecaster, steps=8, device="cpu", settings=TINY)
    assert [part["events"] for part in agent.metrics["parts"].values()] == [2880, 720, 1200]
    assert {"lean_30", "p_move_30"} < set(agent.observation_names)
    leadline.train(market, tmp_path / "other", model="logistic", horizons=[20], device="cpu")
    with pytest.raises(LeadlineError, match="did not begin with the forecaster"):
        leadline.train_agent(market, tmp_path / "agent", run=tmp_path / "other", resume=True, device="cpu")
    shutil.rmtree(forecaster)
    assert backtest(market, tmp_path / "agent").metrics["net_pnl"] == agent.metrics["net_pnl"]


def test_run_for_another_kind_of_market_or_other_features_is_refused_by_name(file, tmp_path):
    leadline.train_agent(planted_bars(1000, 0), tmp_path / "bars", steps=4, device="cpu", settings=SETTINGS | TINY)
    with pytest.raises(LeadlineError, match="kind of market 'bars', and this one is of the kind 'book'"):
        backtest(leadline.read(file), tmp_path / "bars")
    with pytest.raises(LeadlineError, match="a strategy by itself"):
        backtest(planted_bars(1000, 0, seed=1), tmp_path / "bars", strategy="maker")
    manifest = json.loads((path := tmp_path / "bars/manifest.json").read_text())
    path.write_text(json.dumps(manifest | {"features": manifest["features"] | {"fingerprint": "0", "version": 0}}))
    with pytest.raises(LeadlineError, match=r"other features \(version 0\)"):
        leadline.load(tmp_path / "bars", device="cpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "dqn.capacity=100000000000"], "TB for dqn.capacity"),
        (["--set", "dqn.atoms=100000"], "for dqn.batch and dqn.atoms"),
        (["--algo", "ppo", "--set", "ppo.rollout=1000000000"], "for agent.lanes and ppo.rollout"),
        (["--algo", "ppo", "--set", "agent.lanes=7"], "multiple of ppo.minibatches"),
        (["--algo", "sac"], "'iql' or 'transformer'"),
        (["--max-events", "900"], "too few events"),
        (["--set", "risk.position_limit=off"], "cannot be off"),
        (["--multiplier", "1e6"], "too small for one lot"),
        (["--set", "dqn.explore=thompson", "--set", "dqn.head=mse"], "the mse head lacks"),
        (["--set", "backtest.include_seen=true"], "test part alone"),
        (["--with", "iqn,magic"], "Unknown component 'magic'"),
        (["--with", "iqn", "--with", "iqn"], "named twice"),
        (["--with", "none,iqn"], "none cannot go with"),
        (["--with", "cql", "--algo", "ppo"], "works on the DQN's loss or replay"),
        (["--with", "grn", "--algo", "transformer"], "a network of its own"),
        (["--with", "adaptive", "--set", "dqn.head=mse"], "since it steers the atoms"),
        (["--with", "her", "--set", "dqn.n_step=3"], "only for a single step"),
        (["--with", "ssm", "--set", "agent.history=1"], "nothing to look back on"),
        (["--with", "ssm", "--set", "agent.history=10000000"], "Training would need about"),
        (["--log", "some.parquet"], "DQN learns by acting"),
        (["--log", "some.parquet", "--algo", "iql"], "no such log"),
        (["--run", "nowhere"], "no run here"),
    ],
)
def test_bad_setting_is_refused_before_training_and_writes_nothing(cli, file, tmp_path, arguments, message):
    status, _, err = cli("agent", "train", file, "-o", tmp_path / "run", *arguments)
    assert status == 2 and message in err and not (tmp_path / "run").exists()


def test_training_that_diverges_stops_with_a_message(file):
    with pytest.raises(LeadlineError, match="20 steps in a row"):
        leadline.train_agent(leadline.read(file), steps=99, device="cpu", settings=TINY | {"agent.learning_rate": 1e30})


@pytest.mark.parametrize(
    "name", ["databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst", "bars/6EH4.XCME_1min_bars_20240101_20240131.csv.gz"]
)
def test_agent_finds_no_free_money_in_real_data(real, name):
    agent = leadline.train_agent(
        leadline.read(real(name)), steps=100, device="cpu", settings=TINY | {"costs.multiplier": 50}
    )
    assert agent.metrics["verdict"] != "profitable"


def test_force_keeps_the_old_run_when_the_new_one_is_stopped(tmp_path, monkeypatch):
    market, given = planted_bars(1000, 0), {"steps": 4, "device": "cpu", "settings": SETTINGS | TINY}
    leadline.train_agent(market, tmp_path, **given)
    before = (tmp_path / "model.safetensors").read_bytes()
    monkeypatch.setattr(trainer.AgentTrainer, "validate", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        leadline.train_agent(market, tmp_path, force=True, seed=1, **given)
    assert (tmp_path / "model.safetensors").read_bytes() == before and leadline.load(tmp_path, device="cpu")


def test_backtest_keeps_the_agents_multiplier_and_warns_of_another_lot():
    market = planted_bars(1000, 0)
    agent = leadline.train_agent(market, steps=4, device="cpu", settings=SETTINGS | TINY | {"costs.multiplier": 7})
    other = replace(market, instrument=replace(market.instrument, multiplier=5, lot_nanos=10**6))
    other.instrument.origins["multiplier"] = "given"
    metrics = backtest(other, agent).metrics
    assert metrics["costs"]["multiplier"] == 7 and any("a lot of 1," in notice for notice in metrics["notices"])


def test_idle_settings_and_missing_fees_are_told_before_training(cli, file, tmp_path):
    err = cli("agent", "train", file, "-o", tmp_path, "--steps", 10, "--set", "ppo.policy=lstm", *FLAGS)[2]
    before, after = err.split("Training", 1)
    assert "ppo.policy" in before and "No fee was given" in before and "No fee was given" not in after


@pytest.mark.parametrize("fees", [{}, {"costs.taker_fee": 0}], ids=["forgotten", "on purpose"])
def test_loaded_agent_passes_on_which_fees_were_given(tmp_path, fees):
    settings = TINY | fees | {"costs.maker_fee": 1}
    trained = leadline.train_agent(synthetic_market(6000), tmp_path, steps=8, device="cpu", settings=settings)
    for agent in trained, leadline.load(tmp_path, device="cpu"):
        assert ("costs.taker_fee" in backtest_config([agent], {}).costs.fees_not_given) == (not fees)


def test_unhealthy_run_is_warned_of_in_plain_words_and_drawn(tmp_path):
    settings = SETTINGS | TINY | {"costs.taker_fee": 30, "costs.maker_fee": 30, "dqn.low": -0.5, "dqn.high": 0.5}
    settings |= {
        "dqn.priority": 0.5,
        "dqn.n_step": 2,
        "reward.inventory": 99,
        "agent.lanes": 256,
        "agent.learning_rate": 0.01,
    }
    agent = leadline.train_agent(planted_bars(3000, 0), tmp_path, steps=300, device="cpu", settings=settings)
    notices, page = " ".join(agent.metrics["notices"]), (tmp_path / "report.html").read_text()
    for words in "has stopped trading", "beyond the atoms", "penalties outweigh":
        assert words in notices and words in page
    assert "drifting" not in notices and "<h2>Health</h2>" in page and "gradient balance" in page
