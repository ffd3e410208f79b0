"""An agent on paper, beside other runs, and with a forecaster in a validation."""

import copy
import json
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from planted import SETTINGS, planted_bars
from sample_data import cut
from simulating import rough_market
from tasks import SMALL

import leadline
from leadline import LeadlineError
from leadline.agents import job
from leadline.data.synthetic import synthetic_market

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
FEES = {"costs.maker_fee": 0.001, "costs.taker_fee": 0.002, "costs.multiplier": 1}


def restless(market, **given):
    """Returns an agent with large random weights, so that its actions depend on every input."""
    settings = SMALL | FEES | given.pop("settings", {})
    agent = leadline.train_agent(market, steps=1, device="cpu", settings=settings, **given)
    torch.manual_seed(0)
    for name, weight in agent.strategy.policy.named_parameters():
        weight.data.normal_(0, 0.01 if "bias" in name else 0.5)
    return agent


def with_own_feature(market):
    return leadline.Market.of(market).with_features({"own": np.sin(np.arange(len(market)) / 9)})


def fills_of(result):
    return [tuple(row.values()) for row in result.fills.select(["ts", "side", "price", "qty"]).to_pylist()]


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    run = tmp_path_factory.mktemp("forecaster")
    leadline.train(synthetic_market(6000), run, model="logistic", horizons=[10, 30], device="cpu")
    return run


CASES = {
    "book": lambda run: (synthetic_market, {"settings": {"agent.decide_every": 3}}),
    "quotes": lambda run: (synthetic_market, {"actions": "quotes", "components": "ssm"}),
    "forecaster": lambda run: (synthetic_market, {"run": run, "algo": "ppo", "settings": {"ppo.policy": "lstm"}}),
    "own feature": lambda run: (lambda *a, **k: with_own_feature(synthetic_market(*a, **k)), {"components": "her"}),
    "bars": lambda run: (lambda count, seed=0: planted_bars(count, 3, seed), {"settings": SETTINGS}),
}


@pytest.mark.parametrize("case", CASES)
def test_paper_account_makes_the_backtests_fills_and_goes_on_from_a_saved_state(case, forecaster):
    make, given = CASES[case](forecaster)
    agent, market = restless(make(6000), **given), make(1500, seed=5)
    backtest = leadline.backtest(market, agent, include_seen=True, device="cpu")
    first, second = leadline.paper(agent), leadline.paper(agent)
    steps = [first.replay(market.window(0, 703))]
    second.restore_state(first.save_state())
    steps += [second.replay(market.window(703, 1500)), second.end_segment()]
    assert [fill[:4] for step in steps for fill in step.fills] == fills_of(backtest) != []
    sent = [order.ts for step in steps for order in step.orders if order.action == "new"]
    assert len(sent) == backtest.metrics["orders"] > 10


def test_paper_account_follows_breaks_and_refuses_another_agents_state():
    market = rough_market(2, "book", 2500)
    agent = restless(market, settings={"agent.decide_every": 2, "risk.equity": 1e9})
    account = leadline.paper(agent, settings={"data.max_gap": "1d"})
    fills = account.replay(market).fills + account.end_segment().fills
    assert [fill[:4] for fill in fills] == fills_of(leadline.backtest(market, agent, include_seen=True, device="cpu"))
    next(agent.strategy.policy.parameters()).data += 1
    with pytest.raises(LeadlineError, match="with another agent"):
        leadline.paper(agent, settings={"data.max_gap": "1d"}).restore_state(account.save_state())
    with pytest.raises(LeadlineError, match="a strategy by itself"):
        leadline.paper(agent, "maker")


def test_warm_up_gives_an_agent_the_inputs_that_it_would_have_had():
    agent, market = restless(synthetic_market(6000), settings={"agent.decide_every": 1}), synthetic_market(500, seed=5)
    account, seen = leadline.paper(agent), []
    account.warm_up(cut(market, 0, 499))
    agent.strategy.policy.trunk.first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten()))
    account.replay(cut(market, 499, 500))
    np.testing.assert_allclose(seen[0][:-9], agent.strategy.observer.build(market, None).features[-1], atol=1e-4)


def test_agents_and_backtests_are_compared_and_forecasters_apart(cli, tmp_path, forecaster):
    market, names = synthetic_market(6000), [tmp_path / "<b>agent", tmp_path / "taker"]
    agent = leadline.train_agent(market, names[0], steps=8, device="cpu", settings=SMALL | FEES)
    leadline.backtest(market, forecaster, out=names[1], device="cpu", settings=FEES)
    status, text, _ = cli("compare", *names, "-o", page := tmp_path / "compare.html")
    assert status == 0 and "net P&L on validation" in text and "synthetic" in text and "different" not in text
    assert "&lt;b&gt;agent" in page.read_text()
    assert json.loads(cli("compare", *names, "--json")[1])["runs"][str(names[0])] == agent.metrics
    leadline.backtest(market, strategy="momentum", out=tmp_path / "all", taker_fee=1, device="cpu")
    text = cli("compare", names[0], tmp_path / "all", "-o", page)[1]
    assert "different events" in text and "different costs" in text
    assert "or else agents and backtests" in cli("compare", forecaster, names[0])[2]


@pytest.mark.parametrize("warm", [False, True])
def test_each_fold_trains_a_forecaster_that_its_agent_sees_only_out_of_sample(warm):
    market, settings = synthetic_market(12_000), SMALL | FEES | {"train.horizons": [10], "walk.warm": warm}
    with mock.patch.object(job, "_make_learner", wraps=job._make_learner) as make:
        metrics = leadline.validate(
            market, algo="dqn", model="logistic", folds=2, seeds=1, steps=4, device="cpu", settings=settings
        )
    assert "DQN agent on logistic forecasts" in metrics["summary"] and metrics["folds"][0]["auc"]["10"] > 0.6
    for call, fold in zip(make.call_args_list, metrics["folds"], strict=True):
        factory = call.args[0]
        learned, split = factory.observer.forecaster.provenance, factory.split
        assert "expected_move_10" in factory.observer.names
        assert learned.training_events(factory.market).stop == split.train.start > 2000
        assert learned.seen_events(factory.market).stop == split.test.start == fold["learning"]["events"]


def test_validation_of_an_agent_that_starts_from_a_strategy(monkeypatch):
    monkeypatch.setattr("leadline.agents.components.imitation._UPDATES", 100)
    given = {"folds": 2, "seeds": 1, "steps": 4, "device": "cpu", "settings": SMALL | FEES | {"strategy.levels": 2}}
    metrics = leadline.validate(synthetic_market(8000), algo="dqn", strategy="maker", model="logistic", **given)
    assert metrics["fills"] > 5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_copy_of_a_gymnasium_environment_goes_on_by_itself(duplicate):
    env, actions = leadline.gym_env(synthetic_market(3000)), np.random.default_rng(0).integers(0, 3, (20, 4))
    env.reset(seed=0)
    env.step(actions[0])
    runs = [[own.step(action) for action in actions] + [own.reset()] for own in (duplicate(env), env)]
    np.testing.assert_equal(*runs)
    assert any(step[1] for step in runs[0][:-1])
