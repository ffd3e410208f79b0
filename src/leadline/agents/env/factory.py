"""A market made ready for an agent: its split, its observations, and the environments on each part."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from leadline.agents.config import AgentConfig
from leadline.agents.env.actions import ACTION_SPACES
from leadline.agents.env.demonstration import Demonstration, held_lots, prepare_on_all_events
from leadline.agents.env.gym_env import GymEnv
from leadline.agents.env.trading_env import (
    EpisodeData,
    ObservationBuilder,
    Observations,
    RandomEpisodes,
    TradingEnv,
    reward_unit,
)
from leadline.data.grid import infer_tick_nanos
from leadline.data.market import Market, iso
from leadline.features.extra import Extra, fit_columns
from leadline.features.splits import Split, split_by_time
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.provenance import Provenance
from leadline.forecast.tables import has_forecasts
from leadline.runs.settings import override
from leadline.runtime.messages import LeadlineError, note
from leadline.trading.backtest import BacktestRequest
from leadline.trading.builtin_strategies import choose_strategy
from leadline.trading.config import NEEDS_A_LIMIT, reads_forecasts, with_default_equity
from leadline.trading.contract import Contract
from leadline.trading.simulator.replay import split_into_segments
from leadline.trading.simulator.structs import ParamsBuilder, Records
from leadline.trading.trained_models import contract_of

_EVENTS_A_DECISION = 10  # on a book that has every update
MIN_DECISIONS = 20  # in each part


@dataclass(frozen=True)
class EnvFactory:
    """Makes the environments of one market's training, validation and test parts."""

    market: Market
    config: AgentConfig
    contract: Contract
    split: Split
    observer: ObservationBuilder
    observations: Observations
    provenance: Provenance
    demonstration: Demonstration | None = None  # of the strategy to start from, over the training part

    @property
    def params(self) -> Records:
        """One row of account parameters."""
        return ParamsBuilder("agent", self.contract, decide_every=self.observer.decide_every).build(self.config.trading)

    def episode_data(self, part: slice, device: torch.device) -> EpisodeData:
        return EpisodeData(self.observations, split_into_segments(self.market, [part]), device)

    def training_env(
        self, num_envs: int, device: torch.device, *, auto_reset: bool = True, part: slice | None = None
    ) -> TradingEnv:
        config, agent = self.config, self.config.agent
        scripts = config.is_offline or (agent.algo == "dqn" and config.dqn.warm_start > 0)
        episodes = RandomEpisodes(agent.episode, agent.seed, agent.mirror, config.reward, scripts, auto_reset)
        data = self.episode_data(part or self.split.train, device)
        return TradingEnv(data, self.params.repeat(num_envs), episodes, kelly=config.risk.kelly)

    def imitated_actions(self) -> tuple[Tensor, Tensor]:
        """Returns the training events' inputs, the imitated strategy's position as the last, and its actions."""
        assert self.demonstration
        train, unit = self.split.train, reward_unit(self.params, kelly=self.config.risk.kelly)
        lots = held_lots(self.demonstration.journal, train.stop)[train]
        inputs = np.column_stack([self.observations.features[train], np.float32(2 * lots / (np.abs(lots) + unit))])
        return torch.from_numpy(inputs), torch.from_numpy(self.demonstration.actions(self.observer.actions)[train])

    def gym_env(self, part: str) -> GymEnv:
        """The training part gives random episodes, and each other part is one episode."""
        if part not in self.split.parts():
            raise LeadlineError(f"`part` is one of {', '.join(self.split.parts())}, not {part!r}.")
        device = torch.device("cpu")
        if part == "training":
            return GymEnv(self.training_env(1, device, auto_reset=False), self.contract)
        data = self.episode_data(self.split.parts()[part], device)
        return GymEnv(TradingEnv(data, self.params, kelly=self.config.risk.kelly), self.contract)


def make_env_factory(
    market: Market,
    config: AgentConfig,
    forecaster: Forecaster | None,
    scaling: Mapping[str, Tensor] | None = None,
    extra: Extra = (),
    resumed: ObservationBuilder | None = None,
) -> EnvFactory:
    """Checks and splits the market, and computes its observations. `scaling` and `extra` are an earlier fold's."""
    contract, _ = contract_of(market, config.trading, [forecaster] if forecaster else [])
    if not config.risk.position_limit:
        raise LeadlineError(NEEDS_A_LIMIT)
    if config.backtest.include_seen:
        raise LeadlineError("An agent's own result is of its test part alone. Leave out backtest.include_seen.")
    first = _first_out_of_sample(market, forecaster) if forecaster else 0
    cuts = [first + cut for cut in split_by_time(market.ts[first:], config.split).cuts]
    split = Split(slice(first, cuts[0]), slice(*cuts), slice(cuts[1], len(market)))
    usual_pace = 1 if market.kind == "bars" or market.sample_ns else _EVENTS_A_DECISION
    decide_every = resumed.decide_every if resumed else config.agent.decide_every or usual_pace
    for name, part in split.parts().items():
        if (events := part.stop - part.start) < MIN_DECISIONS * decide_every:
            raise LeadlineError(
                f"{market.symbol}: too few events to train an agent on. The {name} part has {events:,}, and "
                f"{MIN_DECISIONS} decisions take {MIN_DECISIONS * decide_every:,}. Give more data."
            )
    if forecaster and forecaster.provenance.seen_events(market).stop > split.test.start:
        raise LeadlineError("The forecaster was tuned on some of the agent's test part. Start that part later.")
    first_mid = int(market.mid_half_ticks(np.array([first]))[0])
    config = with_default_equity(config, contract, first_mid)
    contract.require_margin(config.risk.equity, config.risk.margin, first_mid)

    demonstration = None
    if config.strategy.name:
        request = imitated_request(market, config, forecaster, split.train)
        demonstration = Demonstration.of(prepare_on_all_events(market.window(0, split.train.stop), request).account)
        if not len(demonstration.journal):
            raise LeadlineError(
                f"The strategy {config.strategy.name} sends no order in the training part, so there is nothing to "
                "start from. Change its settings, or leave it out."
            )
    actions = config.agent.actions or ("quotes" if demonstration and demonstration.quotes else "positions")
    config = override(config, {"agent.actions": actions, **config.defaults_on(market.kind)})
    extra, only = extra or fit_columns(market, split.train), resumed.names if resumed else None
    observer = ObservationBuilder(market.kind, decide_every, forecaster, extra, ACTION_SPACES[actions], only)
    tick_nanos = infer_tick_nanos(market, split.train.stop)
    if scaling:
        observer.load_state_dict(scaling)
    observations = observer.build(market, tick_nanos, fit_on=None if scaling else split.train)
    provenance = Provenance.of(market, split, tick_nanos, forecaster.provenance if forecaster else None)
    if config.costs.multiplier or not provenance.multiplier:
        multiplier = contract.multiplier if contract.multiplier != 1 else config.costs.multiplier
        provenance = replace(provenance, multiplier=multiplier, is_inverse=contract.is_inverse)
    return EnvFactory(market, config, contract, split, observer, observations, provenance, demonstration)


def imitated_request(
    market: Market, config: AgentConfig, forecaster: Forecaster | None, part: slice
) -> BacktestRequest:
    """Asks for a backtest of the strategy that the agent starts from, under the agent's costs and risk rules."""
    trading = config.trading.model_copy(update={"strategy": config.strategy})
    models = [forecaster] if forecaster and reads_forecasts(config.strategy.name or "") else []
    strategy = choose_strategy(trading, models, has_table=has_forecasts(market) and not models)
    return BacktestRequest(trading, strategy, models, events=part)


def _first_out_of_sample(market: Market, forecaster: Forecaster) -> int:
    """Returns where the forecaster's training part ends. Before that it is too good, and an agent would trust it."""
    forecaster.require_kind(market)
    first = forecaster.provenance.training_events(market).stop
    until = max(run.validation_from_ts for run in forecaster.provenance.lineage)
    if not first and not market.synthetic:
        first = int(np.searchsorted(market.ts, until))
    if first == len(market):
        start = iso(until)
        raise LeadlineError(f"An agent trains only on data after its forecaster's training part, so from {start} on.")
    if first:
        note(f"Leaving out {first:,} events that are no later than the forecaster's training part.")
    return int(first)
