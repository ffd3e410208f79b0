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
from leadline.agents.env.observations import Observer
from leadline.agents.env.trading_env import NEEDS_A_LIMIT, Course, TradingEnv, reward_unit
from leadline.agents.networks.frame_stack import policy_of
from leadline.agents.networks.policy import Policy
from leadline.agents.rollout import NO_ACTION, Playthrough
from leadline.data.market import Ints, Market, require_market
from leadline.features.sets import FEATURE_SETS
from leadline.forecast.forecaster import load_forecaster
from leadline.forecast.suitability import tick_for
from leadline.runs import settings
from leadline.runs.folder import RunFolder, load_tensors, reading, restore
from leadline.runtime.device import float32, matmul_precision, seeded
from leadline.runtime.errors import LeadlineError
from leadline.trading.choices import contract_of
from leadline.trading.config import FEES
from leadline.trading.contract import Contract
from leadline.trading.periods import choose_parts
from leadline.trading.player import Player
from leadline.trading.simulator.accounts import Engine, Team
from leadline.trading.simulator.params import Setup, require_no_overflow
from leadline.trading.simulator.replay import Outcome, Tape, replay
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
        observer: Observer,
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
        with float32(), torch.no_grad(), matmul_precision(tf32=False):
            actions, self._memory = self._policy.best(torch.from_numpy(values[None]).to(self._device), self._memory)
        return np.array(actions[0].tolist())

    def reset(self) -> None:
        self._memory = self._policy.initial_state(1)

    @float32()
    def gym_env(self, market: Market) -> GymEnv:
        """One episode over the events that it did not learn from, with its own observations and costs."""
        config = self._config.trading
        self._require_suits(market)
        contract, _ = contract_of(market, config, [self])
        pieces = Tape(market).pieces(choose_parts(market, [self], config, sweeps=False).traded)
        sights, terms = (
            self._observer.look(market, tick_for(self._trained_on, market)),
            self._setup(contract).terms(config),
        )
        course = Course(market, sights, self._observer.signs, pieces, torch.device("cpu"))
        return GymEnv(
            TradingEnv(course, terms, [range(len(course))], self._unit(terms)), self._observer, terms, contract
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

    def _setup(self, contract: Contract) -> Setup:
        if contract.kind != self._observer.kind:
            raise LeadlineError(
                f"The agent learned on the kind of market {self._observer.kind!r}, and this one is of the kind "
                f"{contract.kind!r}. Each kind has its own features, so train an agent on this one."
            )
        return Setup("agent", contract, decide_every=self._observer.decide_every)

    def _require_suits(self, market: Market) -> None:
        require_market(market)
        self._setup(Contract.of(market, 1.0))

    @float32()
    def _playing(self, market: Market) -> Callable[..., Outcome]:
        sights = self._observer.look(market, tick_for(self._trained_on, market))

        @float32()
        def play(engine: Engine, tape: Tape, pieces: Sequence[range], terms: Records, team: Team) -> Outcome:
            """The policy trades in its environment. For the fills, its actions then go through the backtester."""
            if not terms["position_limit"].all():
                raise LeadlineError(NEEDS_A_LIMIT)
            course = Course(market, sights, self._observer.signs, pieces, self._device)
            playthrough = Playthrough(self._policy, course, terms, [range(len(course))] * len(terms), self._unit(terms))
            require_no_overflow(accounts := playthrough.run())
            if not team.journal:
                return Outcome(accounts, [])
            actions = np.full(len(market), NO_ACTION)
            actions[course.events] = playthrough.actions()
            return replace(replay(engine, Tape(market, targets=actions), pieces, terms, team), actions=actions)

        return play


def stored_tensors(policy: Policy, observer: Observer) -> dict[str, torch.Tensor]:
    modules = {"policy": policy, "observer": observer}
    return {f"{part}.{name}": own for part, module in modules.items() for name, own in module.state_dict().items()}


def make_manifest(observer: Observer, trained_on: Mapping[str, Any]) -> dict[str, Any]:
    own = FEATURE_SETS[observer.kind]
    features = {"kind": own.kind, "version": own.version, "fingerprint": own.fingerprint}
    seen = {
        "observation": observer.names,
        "decide_every": observer.decide_every,
        "forecaster": bool(observer.forecaster),
    }
    return {"kind": KIND, "features": features, **seen, "data": trained_on}


def stored_observer(folder: RunFolder, device: torch.device) -> tuple[Observer, dict[str, Any]]:
    """With its scaling still to be restored; and what the run was trained on."""
    manifest = folder.read_manifest()
    with reading(folder.manifest):
        forecaster = load_forecaster(RunFolder(folder.forecaster), device, {}) if manifest["forecaster"] else None
        features = manifest["features"]
        observer, current = (
            Observer(features["kind"], manifest["decide_every"], forecaster),
            FEATURE_SETS[features["kind"]],
        )
        if features["fingerprint"] != current.fingerprint or tuple(manifest["observation"]) != observer.names:
            raise LeadlineError(
                f"{folder.path}: the agent learned from other features (version {features['version']}) "
                f"than this Leadline computes (version {current.version}). Upgrade Leadline, or train again."
            )
        return observer, manifest["data"]


@float32()
def load_agent(folder: RunFolder, device: torch.device) -> Agent:
    folder.require_finished()
    observer, trained_on = stored_observer(folder, device)
    config = settings.build(AgentConfig, settings.read_toml(folder.config))
    with seeded(0, torch.device("cpu")):
        context, parts = assemble(observer.names, TradingEnv.branches, config)
        policy = policy_of(ALGORITHMS[config.agent.algo].make_network(context, parts), context, len(observer.names))
    restore(folder.model, stored_tensors(policy, observer), load_tensors(folder.model)[0])
    return Agent(policy.to(device).eval(), observer, config, trained_on, folder.read_metrics())
