"""A market made ready for an agent: its parts, what is seen there, and the terms of trading."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from leadline.agents.action_logs import Following, read_log
from leadline.agents.config import AgentConfig
from leadline.agents.env.gym_env import GymEnv
from leadline.agents.env.observations import ObservationBuilder, Observations
from leadline.agents.env.trading_env import NEEDS_A_LIMIT, EpisodeData, Episodes, TradingEnv, reward_unit
from leadline.data.grid import infer_tick_nanos
from leadline.data.market import Ints, Market, iso
from leadline.features.splits import Split, split_by_time
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.provenance import Provenance
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.trading.simulator.params import ParamsBuilder
from leadline.trading.simulator.replay import split_into_segments
from leadline.trading.simulator.structs import Records
from leadline.trading.trained_models import contract_of

_DECIDE_EVERY = {"book": 10, "bars": 1}
_MIN_DECISIONS = 20  # in each part


@dataclass(frozen=True)
class EnvFactory:
    market: Market
    config: AgentConfig
    split: Split
    observer: ObservationBuilder
    observations: Observations
    setup: ParamsBuilder
    provenance: Provenance

    @property
    def terms(self) -> Records:
        return self.setup.build(self.config.trading)

    @property
    def unit(self) -> Ints:
        return reward_unit(self.terms, self.config.risk.kelly)

    def episode_data(self, part: slice, device: torch.device) -> EpisodeData:
        return EpisodeData(
            self.market, self.observations, self.observer.signs, split_into_segments(self.market, [part]), device
        )

    @property
    def divergence(self) -> float:
        """Of the training and the validation part's features: their normals' mean symmetric KL divergence."""
        first, second = (
            self.observations.features[own][:: 1 + (own.stop - own.start) // 10**5]
            for own in (self.split.train, self.split.validation)
        )
        gaps, (wide, other) = np.square(first.mean(0) - second.mean(0)), (own.var(0) + 0.01 for own in (first, second))
        return float(((wide + gaps) / other + (other + gaps) / wide).mean() / 2 - 1)

    def training_env(
        self, lanes: int, device: torch.device, *, restarts: bool = True, part: slice | None = None
    ) -> TradingEnv:
        own = self.config.agent
        scripts = self.config.is_offline or (own.algo == "dqn" and self.config.dqn.warm_start > 0)
        episodes = Episodes(own.episode, own.seed, own.mirror, self.config.reward, scripts, restarts)
        return TradingEnv(
            self.episode_data(part or self.split.train, device), self.terms.repeat(lanes), episodes, self.unit
        )

    def logged_env(self, lanes: int, device: torch.device) -> Following:
        """On the training events that all the logs cover."""
        paths, train = self.config.offline.logs, self.split.train
        logs = [read_log(Path(own).expanduser(), self.market, self.split.test.start) for own in paths]
        covered = train.start + np.flatnonzero(np.all([own[train] >= 0 for own in logs], 0))
        if len(covered) < _MIN_DECISIONS * self.setup.decide_every:
            raise LeadlineError(
                f"{', '.join(paths)}: only {len(covered):,} events of the training part, which runs from "
                f"{iso(self.market.ts[train.start])} to {iso(self.market.ts[train.stop - 1])}, are logged."
            )
        if len(logs) > lanes:
            raise LeadlineError(f"Each of the {len(logs)} logs needs a lane. Raise agent.lanes.")
        note(f"The logs cover {len(covered):,} of the training part's {train.stop - train.start:,} events.")
        return Following(self.training_env(lanes, device, part=slice(covered[0], covered[-1] + 1)), logs)

    def gym_env(self, part: str) -> GymEnv:
        """The training part gives random episodes, and each other part is one episode."""
        if part not in self.split.parts():
            raise LeadlineError(f"`part` is one of {', '.join(self.split.parts())}, not {part!r}.")
        device = torch.device("cpu")
        if part == "training":
            lanes = self.training_env(1, device, restarts=False)
        else:
            episode_data = self.episode_data(self.split.parts()[part], device)
            lanes = TradingEnv(episode_data, self.terms, [range(len(episode_data))], self.unit)
        return GymEnv(lanes, self.observer, self.terms, self.setup.contract)


def make_env_factory(
    market: Market,
    config: AgentConfig,
    forecaster: Forecaster | None,
    scaling: Mapping[str, torch.Tensor] | None = None,
) -> EnvFactory:
    """`scaling` is the state of an earlier observer, to keep instead of fitting one."""
    contract, _ = contract_of(market, config.trading, [forecaster] if forecaster else [])
    if not config.risk.position_limit:
        raise LeadlineError(NEEDS_A_LIMIT)
    if config.backtest.include_seen:
        raise LeadlineError("An agent's own result is of its test part alone. Leave out backtest.include_seen.")
    first = _first_usable(market, forecaster) if forecaster else 0
    cuts = [first + cut for cut in split_by_time(market.ts[first:], config.split).cuts]
    split = Split(slice(first, cuts[0]), slice(*cuts), slice(cuts[1], len(market)))
    every = config.agent.decide_every or _DECIDE_EVERY[market.kind]
    for name, part in split.parts().items():
        if (events := part.stop - part.start) < _MIN_DECISIONS * every:
            raise LeadlineError(
                f"{market.symbol}: too few events to train an agent on. The {name} part has {events:,}, and "
                f"{_MIN_DECISIONS} decisions take {_MIN_DECISIONS * every:,}. Give more data."
            )
    if forecaster and forecaster.provenance.seen_events(market).stop > split.test.start:
        raise LeadlineError("The forecaster was tuned on some of the agent's test part. Start that part later.")
    contract.require_margin(config.risk.equity, config.risk.margin, int(market.mid_half_ticks(np.array([first]))[0]))

    observer, tick_nanos = (
        ObservationBuilder(market.kind, every, forecaster),
        infer_tick_nanos(market, split.train.stop),
    )
    if scaling:
        observer.load_state_dict(scaling)
    observations = observer.build(market, tick_nanos, fit_on=None if scaling else split.train)
    provenance = Provenance.of(market, split, tick_nanos, forecaster.provenance if forecaster else None)
    if config.costs.multiplier or not provenance.multiplier:
        multiplier = contract.multiplier if contract.multiplier != 1 else config.costs.multiplier
        provenance = replace(provenance, multiplier=multiplier)
    return EnvFactory(
        market, config, split, observer, observations, ParamsBuilder("agent", contract, decide_every=every), provenance
    )


def _first_usable(market: Market, forecaster: Forecaster) -> int:
    """On its own training part a forecaster is too good, and an agent would learn to trust it."""
    forecaster.require_kind(market)
    first = forecaster.provenance.training_events(market).stop
    until = max(run.validation_from_ts for run in forecaster.provenance.lineage)
    if not first and not market.synthetic:
        first = int(np.searchsorted(market.ts, until))
    if first == len(market):
        raise LeadlineError(
            f"An agent trains only on data after its forecaster's training part, so from {iso(until)} on."
        )
    if first:
        note(f"Leaving out {first:,} events that are no later than the forecaster's training part.")
    return int(first)
