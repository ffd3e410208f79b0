"""A trained policy as a `Strategy`, and the greedy rollout that both backtests and validation use."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from leadline.agents.env.observations import ObservationBuilder, Observations
from leadline.agents.env.trading_env import NEEDS_A_LIMIT, PLACE_VALUES, EpisodeData, TradingEnv, reward_unit
from leadline.agents.networks.policy import Policy
from leadline.data.market import Ints, Market, from_nanos
from leadline.forecast.provenance import Provenance
from leadline.runtime.device import default_precision, matmul_precision
from leadline.runtime.errors import LeadlineError
from leadline.trading.simulator.accounts import Engine
from leadline.trading.simulator.replay import ReplayInputs, ReplayResult
from leadline.trading.simulator.structs import ParamsBuilder, Records, require_no_overflow
from leadline.trading.strategy import Simulation, StrategySetup
from leadline.training.capture import capture

NO_ACTION = -1  # between two decisions
_STEPS_PER_SYNC = 32


class PolicyRollout:
    """Lets a policy trade each span of the data once, with no exploration. It can run again with new weights."""

    def __init__(self, policy: Policy, data: EpisodeData, params: Records, spans: Sequence[range], unit: Ints) -> None:
        self._policy, self._env = policy, TradingEnv(data, params, spans, unit)
        self._state = policy.initial_state(len(params))
        self._codes = torch.full((len(data) + 1,), NO_ACTION, device=data.device)  # the last is written once finished
        self._place_values = torch.tensor(PLACE_VALUES, device=data.device)
        with matmul_precision(tf32=False):
            self._advance = capture(self._step, [*self._env.state().values(), *self._state, self._codes])

    def run(self) -> Records:
        """Returns the accounts at the end."""
        self._env.reset()
        self._codes.fill_(NO_ACTION)
        for tensor in self._state:
            tensor.zero_()
        while not self._env.env_field("finished").all():
            for _ in range(_STEPS_PER_SYNC):
                self._advance()
        return self._env.accounts()

    def actions(self) -> Ints:
        """Returns the first env's action at each row of the data in the last run, as the simulator's codes."""
        return np.array(self._codes[:-1].cpu().numpy())

    @torch.no_grad()
    def _step(self) -> None:
        actions, state = self._policy.greedy_actions(self._env.observation, self._state)
        for old, new in zip(self._state, state, strict=True):
            old.copy_(new)
        finished = self._env.env_field("finished")[:1] > 0
        row = self._env.env_field("row")[:1].masked_fill(finished, len(self._codes) - 1)
        self._codes.index_copy_(0, row, (actions[:1] * self._place_values).sum(1))
        self._env.step(actions)


@dataclass(frozen=True)
class PolicyStrategy:
    policy: Policy
    observer: ObservationBuilder
    provenance: tuple[Provenance]
    kelly: bool  # whether it trained under the Kelly cap, which scales the positions that it observes
    name: str = "agent"

    @property
    def device(self) -> torch.device:
        return next(self.policy.parameters()).device

    @default_precision()
    def prepare(self, setup: StrategySetup) -> "PolicySimulation":
        market = setup.market
        self.require_kind(market)
        return PolicySimulation(
            ReplayInputs(market),
            ParamsBuilder(self.name, setup.contract, decide_every=self.observer.decide_every),
            notices=self._grid_notices(market),
            strategy=self,
            observations=self.observer.build(market, self.provenance[0].tick_nanos_for(market)),
        )

    def require_kind(self, market: Market) -> None:
        if market.kind != self.observer.kind:
            raise LeadlineError(
                f"The agent learned on the kind of market {self.observer.kind!r}, and this one is of the kind "
                f"{market.kind!r}. Each kind has its own features, so train an agent on this one."
            )

    def _grid_notices(self, market: Market) -> list[str]:
        (run,), instrument = self.provenance, market.instrument
        grids = {
            "lot": (run.lot_nanos, instrument.lot_nanos),
            "tick": (run.tick_nanos, instrument.tick_nanos),
        }
        effects = {
            "lot": "Its sizes are shares of risk.position_limit, which counts lots, so scale that to match.",
            "tick": "Costs that count ticks, such as the spread on bars, change with it.",
        }
        return [
            f"The agent learned with a {name} of {from_nanos(then)}, and this data's is {from_nanos(now)}. "
            + effects[name]
            for name, (then, now) in grids.items()
            if then != now and market.symbol == run.symbol
        ]


@dataclass(frozen=True, kw_only=True)
class PolicySimulation(Simulation):
    """A policy observes its own account, so it trades in its environment, which has the simulator's rules."""

    strategy: PolicyStrategy
    observations: Observations

    def run(
        self, engine: Engine, segments: Sequence[range], params: Records, *, journal: bool = False, orders: bool = False
    ) -> ReplayResult:
        accounts, actions = self.roll_out(segments, params)
        if not journal:
            return ReplayResult(accounts, [])
        # The environment keeps no journal, so the fills come from replaying the same actions.
        scripted = Simulation(replace(self.inputs, targets=actions), self.params)
        return scripted.run(engine, segments, params, journal=True, orders=orders)

    @default_precision()
    def roll_out(self, segments: Sequence[range], params: Records) -> tuple[Records, Ints]:
        """Returns an account for each row of `params`, and the first one's action at each event of the market."""
        if not params["position_limit"].all():
            raise LeadlineError(NEEDS_A_LIMIT)
        data, unit = (
            EpisodeData(self.observations, segments, self.strategy.device),
            reward_unit(params, self.strategy.kelly),
        )
        rollout = PolicyRollout(self.strategy.policy, data, params, [range(len(data))] * len(params), unit)
        require_no_overflow(accounts := rollout.run())
        actions = np.full(len(self.inputs.market), NO_ACTION)
        actions[data.events] = rollout.actions()
        return accounts, actions
