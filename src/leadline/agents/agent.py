"""A trained agent, what its run stores, and loading it again."""

import copy
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from leadline.agents.algorithms import ALGORITHMS
from leadline.agents.component_registry import build_components
from leadline.agents.config import AgentConfig
from leadline.agents.env.gym_env import GymEnv
from leadline.agents.env.observations import ObservationBuilder
from leadline.agents.env.trading_env import EpisodeData, TradingEnv, reward_unit
from leadline.agents.networks.policy import Policy, make_policy
from leadline.agents.strategy import PolicyStrategy
from leadline.data.market import Market, require_market
from leadline.features.sets import FEATURE_SETS, feature_spec, stored_feature_set
from leadline.forecast.forecaster import load_forecaster
from leadline.forecast.provenance import Provenance
from leadline.runs import formats
from leadline.runs.folder import RunFolder
from leadline.runs.metrics import AgentMetrics
from leadline.runs.settings import build_config, read_toml
from leadline.runs.tensors import load_tensors
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing
from leadline.trading.simulator.replay import split_into_segments
from leadline.trading.strategy import StrategySetup
from leadline.trading.trained_models import choose_periods, contract_of


class TrainedPolicy:
    """All that a backtest needs of an agent. It meets the `TradingAgent` protocol."""

    def __init__(
        self, policy: Policy, observer: ObservationBuilder, config: AgentConfig, provenance: Provenance
    ) -> None:
        self.config, self.trading_config, self.provenance = config, config.trading, provenance
        self.strategy = PolicyStrategy(policy, observer, (provenance,), config.risk.kelly)


class Agent(TrainedPolicy):
    """A trained trading agent. `leadline.train_agent` returns one, as does `leadline.load` for an agent's run.

    Examples:
        >>> agent = leadline.load("runs/agent")
        >>> result = leadline.backtest(market, agent)
    """

    def __init__(
        self,
        policy: Policy,
        observer: ObservationBuilder,
        config: AgentConfig,
        provenance: Provenance,
        metrics: AgentMetrics,
    ) -> None:
        super().__init__(policy, observer, config, provenance)
        self._metrics, self._state = metrics, policy.initial_state(1)

    def __repr__(self) -> str:
        return f"<Agent ({self.config.agent.algo}) of {self.provenance.symbol}>"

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
            The choice on each of the four branches: direction, size, order type and urgency.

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
        data, params = (
            EpisodeData(simulation.observations, segments, torch.device("cpu")),
            simulation.params.build(config),
        )
        env = TradingEnv(data, params, [range(len(data))], reward_unit(params, config.risk.kelly))
        return GymEnv(env, params, contract)


def model_tensors(policy: Policy, observer: ObservationBuilder) -> dict[str, torch.Tensor]:
    """Returns what model.safetensors holds."""
    modules = {"policy": policy, "observer": observer}
    return {f"{part}.{name}": value for part, module in modules.items() for name, value in module.state_dict().items()}


def make_manifest(observer: ObservationBuilder, provenance: Provenance) -> dict[str, object]:
    return {
        "features": feature_spec(FEATURE_SETS[observer.kind]),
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
        observer = ObservationBuilder(features.kind, manifest["decide_every"], forecaster)
        if tuple(manifest["observation"]) != observer.names:
            raise LeadlineError(
                f"{folder.path}: the agent observed other features than this Leadline computes. Upgrade Leadline, or "
                "train again."
            )
    return observer


@default_precision()
def load_agent(folder: RunFolder, device: torch.device) -> Agent:
    folder.require_finished()
    observer, config = load_observer(folder, device), build_config(AgentConfig, read_toml(folder.config))
    with seeded(0, torch.device("cpu")):
        context, components = build_components(observer.names, TradingEnv.branches, config)
        policy = make_policy(
            ALGORITHMS[config.agent.algo].make_network(context, components), context, len(observer.names)
        )
    load_tensors(folder.model, formats.MODEL).copy_into(model_tensors(policy, observer))
    metrics = cast(AgentMetrics, folder.read_metrics())
    return Agent(policy.to(device).eval(), observer, config, Provenance.read(folder), metrics)
