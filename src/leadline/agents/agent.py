"""A trained agent, and loading one from its run."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from leadline.agents.algorithms.registry import ALGORITHMS
from leadline.agents.components.registry import assemble
from leadline.agents.config import AgentConfig
from leadline.agents.env.gym_env import GymEnv
from leadline.agents.env.observations import ObservationBuilder
from leadline.agents.env.trading_env import NEEDS_A_LIMIT, EpisodeData, TradingEnv, reward_unit
from leadline.agents.networks.frame_stack import policy_of
from leadline.agents.networks.policy import Policy
from leadline.agents.rollout import NO_ACTION, PolicyRollout
from leadline.data.market import Ints, Market, require_market
from leadline.features.sets import FEATURE_SETS
from leadline.forecast.forecaster import load_forecaster
from leadline.forecast.suitability import model_tick_nanos
from leadline.runs import settings
from leadline.runs.folder import RunFolder, load_tensors, parsing, restore_tensors
from leadline.runtime.device import default_precision, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.trading.choices import contract_of
from leadline.trading.config import FEES
from leadline.trading.contract import Contract
from leadline.trading.periods import choose_periods
from leadline.trading.player import Player
from leadline.trading.simulator.accounts import Engine, SimOptions
from leadline.trading.simulator.params import ParamsBuilder, require_no_overflow
from leadline.trading.simulator.replay import ReplayInputs, ReplayResult, replay
from leadline.trading.simulator.structs import Records

KIND = "agent"


class Agent(Player):
    """What `leadline.train_agent` returns, and `leadline.load` for an agent's run.

    agent = leadline.load("runs/agent")
    result = leadline.backtest(market, agent)
    direction, size, order_type, urgency = agent.act(observation)
    """

    def __init__(
        self,
        policy: Policy,
        observer: ObservationBuilder,
        config: AgentConfig,
        trained_on: Mapping[str, Any],
        metrics: dict[str, Any],
    ) -> None:
        self._policy, self._observer, self._config = policy, observer, config
        self._trained_on, self._metrics, self._memory = trained_on, metrics, policy.initial_state(1)

    def __repr__(self) -> str:
        return f"<Agent ({self._config.agent.algo}) of {self._trained_on['symbol']}>"

    @property
    def metrics(self) -> dict[str, Any]:
        """The run's `metrics.json`: its backtest on the test part."""
        return copy.deepcopy(self._metrics)

    @property
    def observation_names(self) -> tuple[str, ...]:
        return self._observer.names

    def act(self, observation: ArrayLike) -> NDArray[np.int64]:
        """The best action for one observation of `gym_env`'s. An agent with a memory remembers each, until `reset`."""
        try:
            values = np.array(observation, np.float32)
        except (TypeError, ValueError) as error:
            raise LeadlineError(f"An observation is a vector of numbers ({error}).") from error
        if values.shape != (count := len(self.observation_names),) or not np.isfinite(values).all():
            raise LeadlineError(f"An observation is {count} finite numbers, in the order of observation_names.")
        with default_precision(), torch.no_grad(), matmul_precision(tf32=False):
            actions, self._memory = self._policy.best(torch.from_numpy(values[None]).to(self._device), self._memory)
        return np.array(actions[0].tolist())

    def reset(self) -> None:
        self._memory = self._policy.initial_state(1)

    @default_precision()
    def gym_env(self, market: Market) -> GymEnv:
        """One episode over the events that it did not learn from, with its own observations and costs."""
        config = self._config.trading
        self._require_suits(market)
        contract, _ = contract_of(market, config, [self])
        pieces = ReplayInputs(market).pieces(choose_periods(market, [self], config, sweeps=False).traded)
        observations, terms = (
            self._observer.look(market, model_tick_nanos(self._trained_on, market)),
            self._setup(contract).terms(config),
        )
        episode_data = EpisodeData(market, observations, self._observer.signs, pieces, torch.device("cpu"))
        return GymEnv(
            TradingEnv(episode_data, terms, [range(len(episode_data))], self._unit(terms)),
            self._observer,
            terms,
            contract,
        )

    @property
    def _device(self) -> torch.device:
        return next(self._policy.parameters()).device

    def _unit(self, terms: Records) -> Ints:
        return reward_unit(terms, self._config.risk.kelly)

    def _given_multiplier(self, symbol: str) -> float | None:
        return self._config.costs.multiplier if symbol == self._trained_on["symbol"] else None

    def _costs(self) -> dict[str, Any]:
        own = settings.as_mapping(self._config.trading)
        usual = settings.as_mapping(AgentConfig().trading)
        fees = {f"costs.{name}" for name in FEES} - self._config.costs.fees_not_given
        del own["costs.multiplier"]
        return {name: value for name, value in own.items() if value != usual[name] or name in fees}

    def _setup(self, contract: Contract) -> ParamsBuilder:
        if contract.kind != self._observer.kind:
            raise LeadlineError(
                f"The agent learned on the kind of market {self._observer.kind!r}, and this one is of the kind "
                f"{contract.kind!r}. Each kind has its own features, so train an agent on this one."
            )
        return ParamsBuilder("agent", contract, decide_every=self._observer.decide_every)

    def _require_suits(self, market: Market) -> None:
        require_market(market)
        self._setup(Contract.of(market, 1.0))

    @default_precision()
    def _playing(self, market: Market) -> Callable[..., ReplayResult]:
        observations = self._observer.look(market, model_tick_nanos(self._trained_on, market))

        @default_precision()
        def play(
            engine: Engine, tape: ReplayInputs, pieces: Sequence[range], terms: Records, team: SimOptions
        ) -> ReplayResult:
            """The policy trades in its environment. For the fills, its actions then go through the backtester."""
            if not terms["position_limit"].all():
                raise LeadlineError(NEEDS_A_LIMIT)
            episode_data = EpisodeData(market, observations, self._observer.signs, pieces, self._device)
            playthrough = PolicyRollout(
                self._policy, episode_data, terms, [range(len(episode_data))] * len(terms), self._unit(terms)
            )
            require_no_overflow(accounts := playthrough.run())
            if not team.journal:
                return ReplayResult(accounts, [])
            actions = np.full(len(market), NO_ACTION)
            actions[episode_data.events] = playthrough.actions()
            return replace(replay(engine, ReplayInputs(market, targets=actions), pieces, terms, team), actions=actions)

        return play


def stored_tensors(policy: Policy, observer: ObservationBuilder) -> dict[str, torch.Tensor]:
    modules = {"policy": policy, "observer": observer}
    return {f"{part}.{name}": own for part, module in modules.items() for name, own in module.state_dict().items()}


def make_manifest(observer: ObservationBuilder, trained_on: Mapping[str, Any]) -> dict[str, Any]:
    own = FEATURE_SETS[observer.kind]
    features = {"kind": own.kind, "version": own.version, "fingerprint": own.fingerprint}
    seen = {
        "observation": observer.names,
        "decide_every": observer.decide_every,
        "forecaster": bool(observer.forecaster),
    }
    return {"kind": KIND, "features": features, **seen, "data": trained_on}


def stored_observer(folder: RunFolder, device: torch.device) -> tuple[ObservationBuilder, dict[str, Any]]:
    """With its scaling still to be restored; and what the run was trained on."""
    manifest = folder.read_manifest()
    with parsing(folder.manifest):
        forecaster = load_forecaster(RunFolder(folder.forecaster), device, {}) if manifest["forecaster"] else None
        features = manifest["features"]
        observer, current = (
            ObservationBuilder(features["kind"], manifest["decide_every"], forecaster),
            FEATURE_SETS[features["kind"]],
        )
        if features["fingerprint"] != current.fingerprint or tuple(manifest["observation"]) != observer.names:
            raise LeadlineError(
                f"{folder.path}: the agent learned from other features (version {features['version']}) "
                f"than this Leadline computes (version {current.version}). Upgrade Leadline, or train again."
            )
        return observer, manifest["data"]


@default_precision()
def load_agent(folder: RunFolder, device: torch.device) -> Agent:
    folder.require_finished()
    observer, trained_on = stored_observer(folder, device)
    config = settings.build_config(AgentConfig, settings.read_toml(folder.config))
    with seeded(0, torch.device("cpu")):
        context, parts = assemble(observer.names, TradingEnv.branches, config)
        policy = policy_of(ALGORITHMS[config.agent.algo].make_network(context, parts), context, len(observer.names))
    restore_tensors(folder.model, stored_tensors(policy, observer), load_tensors(folder.model)[0])
    return Agent(policy.to(device).eval(), observer, config, trained_on, folder.read_metrics())
