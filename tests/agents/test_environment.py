"""The environment is the backtester, a decision at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from planted import SETTINGS, planted_bars
from sample_data import mirrored, with_other_future
from simulating import NO_RULES, SELL, bids_market, book_market, rough_market, rough_settings

import leadline
from leadline import LeadlineError
from leadline.agents.config import RewardConfig
from leadline.agents.env.actions import POSITIONS
from leadline.agents.env.trading_env import EpisodeData, ObservationBuilder, RandomEpisodes, TradingEnv
from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, replay, split_into_segments
from leadline.trading.simulator.structs import ParamsBuilder, net_pnl

SHORT, HOLD, LONG, FLAT = range(4)
MARKET, IOC, PASSIVE = range(3)
ACCOUNT_INPUTS = POSITIONS.account_inputs


class World:
    def __init__(self, market, *settings, every=1, mode=(), device="cpu", unit=1):
        self.market, self.observer = market, ObservationBuilder(market.kind, every, None)
        self.observations = self.observer.build(market, None)
        self.segments = split_into_segments(market, [slice(0, len(market))])
        self.setup = ParamsBuilder("agent", Contract.of(market, 1.0), decide_every=every)
        self.params = self.setup.build(*(build_config(BacktestConfig, values) for values in settings))
        episode_data = EpisodeData(self.observations, self.segments, torch.device(device))
        self.env = TradingEnv(episode_data, self.params, mode, kelly=False)
        self.env.env_field("unit").view(torch.float64).fill_(unit)
        self.env.reset()

    def step(self, *action):
        return self.env.step(torch.tensor([action], device=self.env.observation.device).expand(len(self.params), -1))

    def sees(self, name):
        return self.env.observation[0, ACCOUNT_INPUTS.index(name) - len(ACCOUNT_INPUTS)].item()

    @property
    def position(self):
        return self.env.accounts()["exchange"]["position"][0]


def random_actions(num_envs, generator):
    return torch.from_numpy(generator.integers(0, (4, 3, 3, 3), (num_envs, 4)))


@pytest.mark.parametrize(("kind", "every"), [("book", 1), ("book", 7), ("bars", 1), ("bars", 3)])
def test_actions_replayed_through_the_backtester_give_the_environments_pnl_exactly(kind, every, device):
    market, random = rough_market(2, kind, 600), np.random.default_rng(0)
    world = World(market, *map(rough_settings, range(40)), every=every, device=device)
    codes, earned = np.full((40, len(market)), -1), np.zeros(40)
    while not (finished := world.env.env_field("finished").cpu().numpy() > 0).all():
        rows, actions = world.env.env_field("row").cpu().numpy().copy(), random_actions(40, random)
        codes[~finished, rows[~finished]] = (actions.numpy() @ [27, 9, 3, 1])[~finished]
        earned += world.env.step(actions.to(device)).reward.cpu().numpy() * world.observations.volatility[rows]
    accounts = world.env.accounts()
    nets = net_pnl(world.params, accounts, world.setup.contract)
    assert accounts["exchange"]["lots"].sum(0).all() and (every > 1 or accounts["risk"]["stopped_ts"].any())
    np.testing.assert_allclose(earned * world.setup.contract.cash_unit, nets, atol=0.01)
    for env_index in range(40):
        replayed = replay(
            CpuEngine(),
            ReplayInputs(market, targets=codes[env_index]),
            world.segments,
            world.params[env_index : env_index + 1],
            SimOptions(),
        ).accounts
        assert replayed["exchange"][0] == accounts["exchange"][env_index]
        assert net_pnl(world.params[env_index : env_index + 1], replayed, world.setup.contract) == nets[env_index]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["book", "bars"])
def test_gpu_equals_cpu_to_the_bit(kind):
    mode = RandomEpisodes(9, 1, True, RewardConfig(drawdown=1, inventory=0.1, tail=0.5), scripts=True)
    worlds = [
        World(rough_market(4, kind), *map(rough_settings, range(99)), every=3, mode=mode, device=device)
        for device in ("cpu", "cuda")
    ]
    random = np.random.default_rng(0)
    for _ in range(60):
        actions = random_actions(99, random)
        worlds[0].env.step(actions), worlds[1].env.step(actions.cuda())
        for name in "accounts", "lanes", "observation", "last_observation", "outcome", "scripted":
            assert torch.equal(worlds[0].env.state()[name], worlds[1].env.state()[name].cpu()), name


ROOMY = NO_RULES | {"risk.position_limit": 8}


@pytest.mark.parametrize(
    ("action", "position"),
    [
        ((LONG, 0, MARKET, 2), 2),
        ((SHORT, 1, MARKET, 2), -4),
        ((LONG, 2, MARKET, 0), 1),
        ((LONG, 2, MARKET, 1), 3),
        ((LONG, 2, MARKET, 2), 8),
        ((LONG, 2, IOC, 2), 1),
        ((HOLD, 2, MARKET, 2), 0),
    ],
)
def test_size_and_urgency_of_a_taking_order(action, position):
    book = {100: 9}, {101 + level: 1 for level in range(10)}
    world = World(book_market(*((ms, *book) for ms in range(0, 50, 10))), ROOMY)
    world.step(*action), world.step(HOLD, 0, 0, 0)
    assert world.position == position


@pytest.mark.parametrize(("urgency", "decisions"), [(0, 4), (1, 2), (2, 1)])
def test_passive_order_keeps_its_place_and_crosses_when_its_time_is_up(urgency, decisions):
    world, positions = World(bids_market([100] * 40), ROOMY, every=3), []
    for _ in range(decisions + 1):
        world.step(LONG, 0, PASSIVE, urgency)
        positions.append(world.position)
    assert positions == [0] * decisions + [2] and world.env.accounts()["counts"]["orders"][0] == 2


def test_agent_sees_its_queue_and_a_fill_only_once_its_report_has_arrived():
    quiet = {100: 8}, {101: 8}
    events = (0, *quiet), (10, *quiet, (SELL, 100, 6)), (20, *quiet, (SELL, 100, 9)), (200, *quiet), (210, *quiet)
    world = World(book_market(*events), ROOMY | {"costs.response_latency": "100ms"}, unit=2)
    world.step(LONG, 0, PASSIVE, 0)
    assert (world.sees("resting"), world.sees("queue_ahead"), world.sees("open_orders")) == (1, 0.25, 1)
    world.step(HOLD, 0, 0, 0)
    assert (world.position, world.sees("position")) == (2, 0)
    world.step(HOLD, 0, 0, 0)
    assert (world.sees("position"), world.sees("resting")) == (1, 0)


def test_circuit_breaker_is_terminal_and_an_episodes_end_is_a_truncation():
    world = World(bids_market([100, 100, 50, 50, 50, 50]), ROOMY | {"risk.breaker": 0.25, "risk.equity": 300})
    assert [world.step(LONG, 0, MARKET, 2).terminated.item() for _ in range(3)] == [0, 0, 1]

    world = World(bids_market([100] * 9000, size=10**4), ROOMY, mode=RandomEpisodes(3, 0, False, RewardConfig()))
    steps = [[tensor.clone() for tensor in world.step(LONG, 0, MARKET, 2)] for _ in range(3)]
    assert [(step[1].item(), step[2].item()) for step in steps] == [(0, 0), (0, 0), (0, 1)]
    assert steps[-1][3][0, -len(ACCOUNT_INPUTS)] > 0 and world.sees("position") == 0  # where it ended, and the restart


def test_penalties_are_logged_apart():
    market = bids_market([100] * 9000, size=10**4)
    world = World(market, ROOMY, mode=RandomEpisodes(9, 0, False, RewardConfig(drawdown=0.5, inventory=0.25, tail=0.1)))
    step = world.step(LONG, 0, MARKET, 2)  # two lots pay half a tick each, which is also the least volatility
    np.testing.assert_allclose(world.env.reward_parts[0], [-2, -1, -1, -0.3])
    assert step.reward.item() == pytest.approx(-4.3)


def test_mirrored_env_is_the_mirrored_market():
    market, random = synthetic_market(3000), np.random.default_rng(0)
    flipped = mirrored(market)
    flipped = replace(
        flipped,
        tape=replace(flipped.tape, price_nanos=10**6 * market.instrument.tick_nanos - market.tape.price_nanos),
    )
    plain, other = (World(version, NO_RULES | {"risk.position_limit": 4}, every=5) for version in (market, flipped))
    plain.env.env_field("mirrored").fill_(1)
    for _ in range(300):
        actions = random_actions(1, random)
        torch.testing.assert_close(plain.env.step(actions), other.env.step(actions), atol=1e-5, rtol=0)


def test_later_events_never_change_what_is_seen():
    market = synthetic_market(2000)
    other = with_other_future(market, synthetic_market(2000, seed=5), 1000)
    first, second = (
        ObservationBuilder("book", 10, None).build(version, None, slice(0, 600)) for version in (market, other)
    )
    assert np.array_equal(first.features[:1000], second.features[:1000]) and (first.features != second.features).any()
    assert np.array_equal(first.volatility[:1000], second.volatility[:1000])


@pytest.mark.parametrize("part", ["training", "test"])
@pytest.mark.parametrize("kind", ["book", "bars"])
def test_gymnasium_environment_passes_its_checker(kind, part):
    env = leadline.gym_env(synthetic_market(3000) if kind == "book" else planted_bars(500, 0), part, settings=SETTINGS)
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    with pytest.raises(LeadlineError, match="four whole numbers"):
        env.step([4, 0, 0, 0])
    while not (result := env.step([LONG, 2, MARKET, 2]))[3]:
        assert "net_pnl" not in result[4]
    assert result[4]["net_pnl"]
    with pytest.raises(LeadlineError, match="Call reset"):
        env.step([0, 0, 0, 0])


def test_agent_that_was_stopped_out_must_ask_for_another_side_first():
    rules = ROOMY | {"risk.trailing_stop": 1, "risk.atr_interval": "1ms"}
    world = World(bids_market([100] * 30 + [90] * 30, size=99), rules)
    for _ in range(45):
        world.step(LONG, 0, MARKET, 2)
    assert (world.position, world.sees("barred")) == (0, 1)
    world.step(FLAT, 0, MARKET, 2), world.step(LONG, 0, MARKET, 2)
    assert (world.position, world.sees("barred")) == (2, 0)


def test_span_that_ends_inside_a_segment_pays_to_close():
    world = World(bids_market([100] * 20), ROOMY | {"risk.flat_at_end": True}, mode=[range(5)])
    assert sum(world.step(LONG, 0, MARKET, 2).reward.item() for _ in range(5)) == -4 and world.position == 0


def test_asking_again_never_puts_off_a_passive_orders_crossing():
    world = World(bids_market([100] * 40), ROOMY | {"costs.response_latency": "25ms"})
    for _ in range(8):
        world.step(LONG, 0, PASSIVE, 2)
    assert world.position == 2


def test_volatility_is_seen_in_the_runs_tick():
    market = planted_bars(500, 0)
    finer = replace(
        market,
        instrument=replace(market.instrument, tick_nanos=market.instrument.tick_nanos // 100),
        values=market.values * [100, 100, 100, 100, 1],
    )
    first, second = (
        ObservationBuilder("bars", 1, None).build(version, 10**9).features[:, -1] for version in (market, finer)
    )
    np.testing.assert_allclose(first, second, atol=1e-5)
