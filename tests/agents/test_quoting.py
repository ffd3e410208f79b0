"""Agents that quote, and agents that start from a strategy."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from planted import SETTINGS, planted_bars
from sample_data import mirrored
from simulating import NO_RULES, rough_market, rough_settings
from tasks import SMALL

import leadline
from leadline import LeadlineError
from leadline.agents.components import imitation
from leadline.agents.config import AgentConfig
from leadline.agents.env.actions import POSITIONS, QUOTES
from leadline.agents.env.factory import make_env_factory
from leadline.agents.env.trading_env import EpisodeData, ObservationBuilder, TradingEnv
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator import structs
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, replay, split_into_segments

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
OFF, INSIDE, TOUCH = range(3)
LIMIT = NO_RULES | {"risk.position_limit": "4 lots"}


def quoting_env(market, *settings, every=1, device="cpu"):
    observations = ObservationBuilder(market.kind, every, None, actions=QUOTES).build(market, None)
    data = EpisodeData(observations, split_into_segments(market, [slice(0, len(market))]), torch.device(device))
    builder = structs.ParamsBuilder("agent", Contract.of(market, 1.0), decide_every=every)
    return TradingEnv(data, builder.build(*(build_config(BacktestConfig, own) for own in settings)), kelly=False)


def replayed(market, codes, params):
    segments = split_into_segments(market, [slice(0, len(market))])
    return replay(
        CpuEngine(),
        ReplayInputs(market, targets=codes),
        segments,
        params,
        SimOptions(journal=True, records_orders=True),
    )


@pytest.mark.parametrize("space", [POSITIONS, QUOTES])
def test_every_action_has_a_code_of_its_own(space):
    codes = space.first_code + np.arange(np.prod(space.branches))
    assert (space.encode(space.decode(codes)) == codes).all() and (codes >= 108).all() == (space == QUOTES)


@pytest.mark.parametrize(
    ("action", "spread", "orders"),
    [
        ((TOUCH, 5, 0, 2), 1, [(1, 0, 1), (-1, 4, 4)]),
        ((3, 4, 1, 1), 1, [(1, 1, 2), (-1, 2, 2)]),
        ((INSIDE, OFF, 0, 0), 2, [(1, -1, 1)]),
        ((INSIDE, INSIDE, 0, 0), 2, [(1, 0, 1), (-1, 0, 1)]),
        ((INSIDE, INSIDE, 0, 0), 3, [(1, -1, 1), (-1, -1, 1)]),
        ((OFF, OFF, 2, 2), 1, []),
    ],
)
def test_quotes_stand_at_their_distance_and_size(action, spread, orders):
    market = synthetic_market(100).window(0, 1)
    market.values[0, 2] += spread - (market.values[0, 2, 0] - market.values[0, 0, 0])
    (journal,) = replayed(market, QUOTES.encode(np.array([action])), quoting_env(market, LIMIT).params).journals
    touch = {1: market.values[0, 0, 0], -1: market.values[0, 2, 0]}
    sent = journal[journal["kind"] == structs.SENT]
    assert [(o["side"], o["side"] * (touch[o["side"]] - o["price"] // 2), o["lots"]) for o in sent] == orders


def test_quoting_at_the_touch_is_the_built_in_maker():
    market = synthetic_market(5000)
    codes = np.where(np.arange(5000) % 10, -1, QUOTES.encode(np.array([TOUCH, TOUCH, 0, 0])))
    (account,) = replayed(market, codes, quoting_env(market, LIMIT, every=10).params).accounts
    maker = leadline.backtest(market, strategy="maker", device="cpu", settings=LIMIT | {"strategy.inventory_skew": 0})
    assert (
        account["exchange"]["fills"] == maker.metrics["fills"] > 10
        and account["counts"]["orders"] == maker.metrics["orders"]
    )


@pytest.mark.parametrize(("kind", "every"), [("book", 1), ("book", 7), ("bars", 2)])
def test_random_quotes_replayed_through_the_backtester_give_the_environments_accounts(kind, every, device):
    market, random = rough_market(2, kind, 400), np.random.default_rng(0)
    env = quoting_env(market, *map(rough_settings, range(20)), every=every, device=device)
    codes = np.full((20, len(market)), -1)
    while not (finished := env.env_field("finished").cpu().numpy() > 0).all():
        actions = random.integers(0, QUOTES.branches, (20, 4))
        codes[~finished, env.env_field("row").cpu().numpy()[~finished]] = QUOTES.encode(actions)[~finished]
        env.step(torch.from_numpy(actions).to(device))
    accounts = env.accounts()
    for index in np.flatnonzero(accounts["risk"]["stopped_ts"] == 0):
        (account,) = replayed(market, codes[index], env.params[index : index + 1]).accounts
        assert account["exchange"] == accounts["exchange"][index]
    assert accounts["exchange"]["lots"][:, 0].sum() > 20


def test_mirrored_env_sees_and_earns_what_the_mirrored_market_gives():
    market, random = synthetic_market(600), np.random.default_rng(0)
    image = mirrored(market)
    image = replace(
        image, tape=replace(image.tape, price_nanos=10**6 * market.instrument.tick_nanos - market.tape.price_nanos)
    )
    flipped, plain = quoting_env(market, LIMIT, every=5), quoting_env(image, LIMIT, every=5)
    flipped.env_field("mirrored").fill_(1)
    seen = torch.zeros(9)
    for _ in range(100):
        actions = torch.from_numpy(random.integers(0, QUOTES.branches, (1, 4)))
        assert flipped.step(actions).reward == pytest.approx(plain.step(actions).reward)
        torch.testing.assert_close(flipped.observation[0, -9:], plain.observation[0, -9:])
        seen += plain.observation[0, -9:].abs()
    assert seen.all()


@pytest.mark.parametrize("algo", ["dqn", "ppo", "iql"])
def test_quoting_agent_trains_loads_and_repeats_its_result(tmp_path, algo, device):
    market = synthetic_market(4000)
    trained = leadline.train_agent(
        market, tmp_path, algo=algo, actions="quotes", steps=8, device=device, settings=SMALL
    )
    agent = leadline.load(tmp_path, device=device)
    assert leadline.backtest(market, agent, device=device).metrics["net_pnl"] == trained.metrics["net_pnl"]
    assert agent.gym_env(market).action_space.nvec.tolist() == [6, 6, 3, 3] and "bid_queue" in agent.observation_names
    log = leadline.log_actions(market, agent, out=tmp_path / "log.parquet", device=device)
    assert log.column_names == ["ts", "bid", "ask", "bid_size", "ask_size"]
    given = {"algo": "iql", "logs": tmp_path / "log.parquet", "steps": 2, "device": device, "settings": SMALL}
    assert leadline.train_agent(market, actions="quotes", **given).metrics["training"]["updates"] == 2
    with pytest.raises(LeadlineError, match="needs the column direction"):
        leadline.train_agent(market, **given)


@pytest.fixture
def brief_imitation(monkeypatch):
    monkeypatch.setattr(imitation, "_UPDATES", 200)


def test_makers_quotes_are_read_from_its_orders():
    settings = {
        "strategy.name": "maker",
        "strategy.half_spread": 0.5,
        "strategy.inventory_skew": 0,
        "strategy.size": "2 lots",
    }
    factory = make_env_factory(
        synthetic_market(20_000), build_config(AgentConfig, LIMIT, {"risk.position_limit": "2 lots"}, settings), None
    )
    inputs, actions = factory.imitated_actions()
    flat = actions[inputs[:, -1] == 0]
    assert factory.config.agent.actions == "quotes" and flat.mode(0).values.tolist() == [TOUCH, TOUCH, 2, 2]
    assert (actions[inputs[:, -1] == 1, 0] == OFF).float().mean() > 0.9  # no bid at the limit


@leadline.strategy(features=["body"])
def follow(ctx, params, state):
    wanted = (4 if ctx.features[0] > 0 else -4) - ctx.position - ctx.pending_qty
    if wanted:
        ctx.market(1 if wanted > 0 else -1, abs(wanted))


@pytest.mark.usefixtures("brief_imitation")
@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_agent_starts_as_good_as_a_users_strategy_and_loads_without_it(tmp_path, algo, device):
    market = planted_bars(6000, 6)
    given = {"algo": algo, "steps": 8, "device": device, "settings": SETTINGS | SMALL}
    metrics = leadline.train_agent(market, tmp_path, strategy=follow, **given).metrics
    assert metrics["net_pnl"] > 0.9 * metrics["baselines"]["imitated"]["net_pnl"] > 10_000
    assert json.loads((tmp_path / "signals.jsonl").read_text().splitlines()[0])["step"] == 0
    assert leadline.backtest(market, tmp_path, device=device).metrics["net_pnl"] == metrics["net_pnl"]


@pytest.mark.usefixtures("brief_imitation")
@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_agent_improves_on_a_strategy_that_is_too_slow(algo):
    settings = SETTINGS | {
        "agent.width": 16,
        "agent.lanes": 64,
        "dqn.batch": 64,
        "ppo.rollout": 8,
        "agent.learning_rate": 0.01,
    }
    settings |= {"strategy.lookback": 50, "agent.validations": 2}
    agent = leadline.train_agent(
        planted_bars(6000, 6), algo=algo, strategy="momentum", steps=400, device="cpu", settings=settings
    )
    assert agent.metrics["net_pnl"] > 3 * abs(agent.metrics["baselines"]["imitated"]["net_pnl"]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--strategy", "taker"], "trades on forecasts"),
        (["--strategy", "momentum", "--set", "strategy.band=1e6"], "sends no order in the training part"),
        (["--strategy", "momentum", "--algo", "iql"], "starts from a strategy's log"),
        (["--with", "imitation"], "Give one with --strategy"),
        (["--actions", "both"], "'positions' or 'quotes'"),
        (["--with", "adaptive", "--set", "components.without=support"], "components.without takes scale"),
    ],
)
def test_bad_start_is_refused_and_writes_nothing(cli, tmp_path, arguments, message):
    write_dbn(synthetic_market(3000), file := tmp_path / "market.dbn.zst")
    status, _, err = cli("agent", "train", file, "-o", tmp_path / "run", *arguments)
    assert status == 2 and message in err and not (tmp_path / "run").exists()
