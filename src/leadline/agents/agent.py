"""A trained agent: its greedy rollout, its `Strategy` for backtests, the public `Agent`, and what its run stores."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from leadline.agents.algorithms import ALGORITHMS
from leadline.agents.component_registry import build_components
from leadline.agents.config import AgentConfig
from leadline.agents.env.actions import POSITIONS, QUOTES
from leadline.agents.env.gym_env import GymEnv
from leadline.agents.env.trading_env import EpisodeData, ObservationBuilder, Observations, TradingEnv
from leadline.agents.live import LivePolicy
from leadline.agents.networks.policy import Policy, make_policy
from leadline.data.market import Ints, Market, from_nanos, require_market
from leadline.features.extra import extra_of, feature_manifest, stored_extra
from leadline.features.leaks import agent_leak_notices
from leadline.features.sets import stored_feature_set
from leadline.forecast.forecaster import load_forecaster
from leadline.forecast.provenance import Provenance
from leadline.report.backtest import backtest_rows
from leadline.report.notebook import table_html
from leadline.runs import versions
from leadline.runs.folder import RunFolder
from leadline.runs.schemas import AgentMetrics
from leadline.runs.settings import build_config, read_toml
from leadline.runs.tensors import load_tensors
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError, printable
from leadline.trading.config import NEEDS_A_LIMIT
from leadline.trading.simulator.accounts import Engine
from leadline.trading.simulator.replay import ReplayInputs, ReplayResult, split_into_segments
from leadline.trading.simulator.structs import ParamsBuilder, Records, require_no_overflow
from leadline.trading.strategy import Simulation, StrategySetup
from leadline.trading.trained_models import choose_periods, contract_of
from leadline.training.capture import capture

NO_ACTION = -1  # between two decisions
_STEPS_PER_SYNC = 32
_GRID_EFFECTS = {
    "lot": "Its sizes are shares of risk.position_limit, so give that in the instrument's units to keep them.",
    "tick": "Costs that count ticks, such as the spread on bars, change with it.",
}


class PolicyRollout:
    """Lets a policy trade each env's span of the data once, with no exploration. It can run again with new weights."""

    def __init__(self, policy: Policy, env: TradingEnv, *, measures: bool = False) -> None:
        self._policy, self._env, self._measures = policy, env, measures
        self._state = policy.initial_state(len(env.params))
        # An action for each row of the data, and a spare one that is written once the env has finished.
        self._codes = torch.full((len(env.data) + 1,), NO_ACTION, device=env.data.device)
        self._place_values = self._codes.new_tensor(env.data.actions.place_values)
        self._sums = env.observation.new_zeros(3, len(env.names))  # of the observations' powers 0, 1 and 2
        self._powers = self._sums.new_tensor([0, 1, 2])[:, None, None]
        with matmul_precision(tf32=False):
            self._advance = capture(self._step, [*self._env.state().values(), *self._state, self._codes, self._sums])

    def run(self) -> Records:
        """Returns the accounts at the end."""
        self._env.reset()
        self._codes.fill_(NO_ACTION)
        for tensor in *self._state, self._sums:
            tensor.zero_()
        while not self._env.env_field("finished").all():
            for _ in range(_STEPS_PER_SYNC):
                self._advance()
        return self._env.accounts()

    def actions(self) -> Ints:
        """Returns the first env's action at each row of the data in the last run, as the simulator's codes."""
        return np.array(self._codes[:-1].cpu().numpy())

    def moments(self) -> torch.Tensor:
        """Returns the mean and the mean square of each input over the last run, as [2, inputs]. It needs `measures`."""
        return self._sums[1:] / self._sums[0]

    @torch.no_grad()
    def _step(self) -> None:
        actions, state = self._policy.greedy_actions(self._env.observation, self._state)
        for old, new in zip(self._state, state, strict=True):
            old.copy_(new)
        finished = self._env.env_field("finished") > 0
        if self._measures:
            self._sums += (self._env.observation**self._powers * ~finished[:, None]).sum(1)
        row = self._env.env_field("row")[:1].masked_fill(finished[:1], len(self._codes) - 1)
        self._codes.index_copy_(0, row, self._env.data.actions.first_code + (actions[:1] * self._place_values).sum(1))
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
        params = ParamsBuilder(self.name, setup.contract, decide_every=self.observer.decide_every)
        notices = self._grid_notices(market)
        observations = self.observer.build(market, self.provenance[0].tick_nanos_for(market))
        notices += agent_leak_notices(market, [column.name for column in extra_of(self.observer.features)])
        return PolicySimulation(ReplayInputs(market), params, notices=notices, strategy=self, observations=observations)

    def require_kind(self, market: Market) -> None:
        if market.kind != self.observer.kind:
            raise LeadlineError(
                f"The agent learned on the kind of market {self.observer.kind!r}, and this one is of the kind "
                f"{market.kind!r}. Each kind has its own features, so train an agent on this one."
            )
        self.provenance[0].check_quotes_alike(market)

    def _grid_notices(self, market: Market) -> list[str]:
        (run,), instrument = self.provenance, market.instrument
        grids = {"lot": (run.lot_nanos, instrument.lot_nanos), "tick": (run.tick_nanos, instrument.tick_nanos)}
        return [
            f"The agent learned with a {name} of {from_nanos(then)}, and this data's is {from_nanos(now)}. "
            + _GRID_EFFECTS[name]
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
        result, actions = self.roll_out(segments, params)
        if not journal:
            return result
        # The environment keeps no journal, so the fills come from replaying the same actions.
        scripted = Simulation(replace(self.inputs, targets=actions), self.params)
        return scripted.run(engine, segments, params, journal=True, orders=orders)

    @default_precision()
    def roll_out(self, segments: Sequence[range], params: Records) -> tuple[ReplayResult, Ints]:
        """Returns an account for each row of `params`, and the first one's action at each event of the market."""
        if not params["position_limit"].all():
            raise LeadlineError(NEEDS_A_LIMIT)
        data = EpisodeData(self.observations, segments, self.strategy.device)
        rollout = PolicyRollout(self.strategy.policy, env := TradingEnv(data, params, kelly=self.strategy.kelly))
        require_no_overflow(accounts := rollout.run())
        actions = np.full(len(self.inputs.market), NO_ACTION)
        actions[data.events] = rollout.actions()
        return ReplayResult(accounts, [], env.performance()), actions


class TrainedPolicy:
    """All that a backtest needs of an agent. It meets the `TradingAgent` protocol."""

    def __init__(
        self, policy: Policy, observer: ObservationBuilder, config: AgentConfig, provenance: Provenance
    ) -> None:
        self.config, self.trading_config, self.provenance = config, config.trading, provenance
        self.strategy, self.kind = PolicyStrategy(policy, observer, (provenance,), config.risk.kelly), observer.kind

    def live(self) -> LivePolicy:
        return LivePolicy(self.strategy.policy, self.strategy.observer, self.provenance, kelly=self.strategy.kelly)


class Agent(TrainedPolicy):
    """A trained trading agent. `leadline.train_agent` returns one, as does `leadline.load` for an agent's run.

    Examples:
        >>> agent = leadline.load("runs/agent")
        >>> result = leadline.backtest(market, agent)
    """

    def __init__(self, trained: TrainedPolicy, metrics: AgentMetrics) -> None:
        super().__init__(trained.strategy.policy, trained.strategy.observer, trained.config, trained.provenance)
        self._metrics, self._state = metrics, self.strategy.policy.initial_state(1)

    def __repr__(self) -> str:
        return f"<Agent ({self.config.agent.algo}) of {printable(self.provenance.symbol)}>"

    def _repr_html_(self) -> str:
        return table_html(self._metrics["summary"], backtest_rows(self._metrics), notices=self._metrics["notices"])

    @property
    def metrics(self) -> AgentMetrics:
        """A copy of the run's `metrics.json`, as a dict: its backtest on the test part."""
        return copy.deepcopy(self._metrics)

    @property
    def observation_names(self) -> tuple[str, ...]:
        """The name of each number in an observation."""
        return self.strategy.observer.names

    def act(self, observation: ArrayLike) -> NDArray[np.int64]:
        """Chooses the best action, with no exploration. An agent with a memory remembers each call until `reset`.

        Args:
            observation: One observation from `gym_env`, in the order of `observation_names`.

        Returns:
            The choice on each of the four branches: direction, size, order type and urgency. An agent that quotes
            gives the distances of its bid and its ask, and then their sizes.

        Examples:
            >>> observation, info = agent.gym_env(market).reset()
            >>> direction, size, order_type, urgency = agent.act(observation)
        """
        try:
            values = np.array(observation, np.float32)
        except (TypeError, ValueError) as error:
            raise LeadlineError(f"An observation is a vector of numbers ({error}).") from error
        if values.shape != (count := len(self.observation_names),) or not np.isfinite(values).all():
            raise LeadlineError(f"An observation is {count} finite numbers, in the order of observation_names.")
        with default_precision(), torch.no_grad(), matmul_precision(tf32=False):
            obs = torch.from_numpy(values[None]).to(self.strategy.device)
            actions, self._state = self.strategy.policy.greedy_actions(obs, self._state)
        return np.array(actions[0].tolist())

    def reset(self) -> None:
        """Clears the agent's memory of earlier observations. Call it at the start of an episode.

        Examples:
            >>> agent.reset()
        """
        self._state = self.strategy.policy.initial_state(1)

    @default_precision()
    def gym_env(self, market: Market) -> GymEnv:
        """Makes a Gymnasium environment with this agent's own observations and costs.

        Args:
            market: The data to trade. The events that the agent learned from are left out.

        Returns:
            An environment with one episode, over all the other events.

        Examples:
            >>> env = agent.gym_env(market)
            >>> observation, info = env.reset()
            >>> observation, reward, terminated, truncated, info = env.step(agent.act(observation))
        """
        require_market(market)
        self.strategy.require_kind(market)
        config = self.trading_config
        contract, _ = contract_of(market, config, [self])
        segments = split_into_segments(market, choose_periods(market, [self], config, sweeps=False).traded)
        simulation = self.strategy.prepare(StrategySetup(market, contract, config))
        data = EpisodeData(simulation.observations, segments, torch.device("cpu"))
        return GymEnv(TradingEnv(data, simulation.params.build(config), kelly=config.risk.kelly), contract)


def model_tensors(policy: Policy, observer: ObservationBuilder) -> dict[str, torch.Tensor]:
    """Returns what model.safetensors holds."""
    return policy.state_dict(prefix="policy.") | observer.state_dict(prefix="observer.")


def make_manifest(observer: ObservationBuilder, provenance: Provenance) -> dict[str, object]:
    return {
        **feature_manifest(observer.features),
        "observation": observer.names,
        "decide_every": observer.decide_every,
        "forecaster": bool(observer.forecaster),
        "data": provenance.to_json(),
    }


def load_observer(folder: RunFolder, device: torch.device) -> ObservationBuilder:
    """Returns the run's observation builder, with its scaling still to be restored."""
    manifest = folder.read_manifest()
    with parsing(folder.manifest):
        forecaster = load_forecaster(RunFolder(folder.forecaster), device, {}) if manifest["forecaster"] else None
        features = stored_feature_set(manifest["features"], folder.path)
        names = tuple(manifest["observation"])
        actions = QUOTES if names[-1] == QUOTES.account_inputs[-1] else POSITIONS
        decide_every, extra = manifest["decide_every"], stored_extra(manifest)
        observer = ObservationBuilder(features.kind, decide_every, forecaster, extra, actions, names)
        if names != observer.names:
            raise LeadlineError(
                f"{folder.path}: the agent observed other features than this Leadline computes. Upgrade Leadline, or "
                "train again."
            )
    return observer


@default_precision()
def load_agent(folder: RunFolder, device: torch.device) -> Agent:
    folder.require_finished()
    # The strategy that it started from lives on in its weights, so a user's function is not needed.
    settings = {name: value for name, value in read_toml(folder.config).items() if not name.startswith("strategy.")}
    observer, config = load_observer(folder, device), build_config(AgentConfig, settings)
    with seeded(0, torch.device("cpu")):
        context, components = build_components(observer.names, observer.actions.branches, config)
        network = ALGORITHMS[config.agent.algo].network_class(context, components)
    policy = make_policy(network, context, len(observer.names))
    load_tensors(folder.model, versions.MODEL).load_weights(model_tensors(policy, observer))
    metrics = cast(AgentMetrics, folder.read_metrics())
    return Agent(TrainedPolicy(policy.to(device).eval(), observer, config, Provenance.read(folder)), metrics)
