"""An agent's part in the training loop: its health metrics, its validation, and the trainer that uses both."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadline.agents.agent import PolicyRollout
from leadline.agents.algorithms.learner import Learner
from leadline.agents.env.factory import EnvFactory
from leadline.agents.env.trading_env import TradingEnv
from leadline.agents.networks.policy import Policy
from leadline.report.formatting import money
from leadline.runs.folder import RunFolder
from leadline.runtime.messages import note
from leadline.trading.simulator.structs import net_pnl
from leadline.training import loop
from leadline.training.capture import capture

_HEALTH_CHECKS = 50  # in a run
_EMA_RATE = 0.3  # of the health metrics' running means
_WARN_AFTER = 0.3  # the fraction of the run before which Q-values climb and actions are random
_MIN_WINDOWS, _MAX_WINDOWS = 8, 256  # of the validation part
_TARGET_DECISIONS, _MAX_DECISIONS = 200, 1000  # in a window


class Range(NamedTuple):
    min: float
    max: float
    warning: str


_STOPPED_TRADING = (
    "The agent has stopped trading. That is right where no edge covers the costs, but a short run may also have "
    "missed one."
)
HEALTH_RANGES = {
    "q_drift": Range(0, 1, "The values keep drifting, and may be diverging. Lower agent.learning_rate or dqn.tau."),
    "target_drift": Range(0, 1, "The target network is far from the online one. Lower agent.learning_rate."),
    "atoms_in_use": Range(1.5, math.inf, "The returns fall on hardly more than one atom. Narrow the atoms' range."),
    "edge_mass": Range(0, 0.1, "Many returns lie beyond the atoms, and are cut off. Widen the atoms' range."),
    "action_entropy": Range(0.02, 1.01, "The agent has stopped exploring. Raise dqn.epsilon or ppo.entropy."),
    "gradient_balance": Range(0, 10, "One branch's gradient drowns another's. Lower agent.learning_rate."),
    "expert_use": Range(0.1, math.inf, "An expert is hardly ever chosen. Lower components.experts."),
    "penalty_share": Range(0, 0.5, "The penalties outweigh the P&L in the reward. Lower the reward's weights."),
    "flat_share": Range(0, 0.999, _STOPPED_TRADING),
}


def update_health(means: dict[str, float], measured: Mapping[str, float]) -> dict[str, float]:
    """Updates the running `means`, and returns the health metrics among the measurements, rounded for the log."""
    values = {name: value for name, value in measured.items() if math.isfinite(value)}
    if {"q_level", "q_scale"} <= values.keys():
        values["q_drift"] = abs(values["q_level"] - means.get("q_level", values["q_level"])) / values["q_scale"]
    for name, value in values.items():
        means[name] = value if name == "flat_share" else value + (1 - _EMA_RATE) * (means.get(name, value) - value)
    return {name: float(f"{value:.4g}") for name, value in values.items() if name in HEALTH_RANGES}


def out_of_range(means: Mapping[str, float]) -> list[str]:
    return [name for name, (low, high, _) in HEALTH_RANGES.items() if name in means and not low <= means[name] <= high]


class ValidationScore(NamedTuple):
    net_pnl: float
    lower_bound: float  # the P&L less twice its standard error, so that a lucky bet does not beat staying flat
    flat_share: float  # of the windows, those with no fill


class ValidationRollout:
    """Trades windows of the validation part side by side, each with a new account."""

    def __init__(self, factory: EnvFactory, policy: Policy, device: torch.device) -> None:
        data, decide_every = factory.episode_data(factory.split.validation, device), factory.observer.decide_every
        count = int(np.clip(len(data) // (_TARGET_DECISIONS * decide_every), _MIN_WINDOWS, _MAX_WINDOWS))
        edges = np.linspace(0, len(data), count + 1).astype(np.int64).tolist()
        windows = [window[: _MAX_DECISIONS * decide_every] for window in map(range, edges[:-1], edges[1:])]
        self._env = TradingEnv(data, factory.params.repeat(count), windows, kelly=factory.config.risk.kelly)
        self.rollout = PolicyRollout(policy, self._env, measures="adaptive" in factory.config.enabled)
        self._contract = factory.contract

    def __call__(self) -> ValidationScore:
        accounts = self.rollout.run()
        nets = net_pnl(self._env.params, accounts, self._contract)
        lower_bound = nets.sum() - 2 * nets.std(ddof=1) * np.sqrt(len(nets))
        flat_share = (accounts["exchange"]["fills"] == 0).mean()
        return ValidationScore(float(nets.sum()), float(lower_bound), float(flat_share))


@dataclass
class AgentTrainerState(loop.TrainerState):
    steps_key: ClassVar[str] = "rounds"

    best_round: int = 0  # the step whose weights are kept
    best_score: float | None = None
    best_net_pnl: float = 0.0
    health: dict[str, float] = field(default_factory=dict)  # running means
    warned: list[str] = field(default_factory=list)


class AgentTrainer(loop.Trainer[AgentTrainerState]):
    def __init__(self, factory: EnvFactory, learner: Learner[Any], folder: RunFolder | None) -> None:
        config, device = factory.config.agent, learner.device
        self._learner = learner
        self._validation = ValidationRollout(factory, learner.policy, device)
        self._best = {name: tensor.clone() for name, tensor in learner.policy_tensors().items()}
        # Weights are kept only once no component biases them any longer.
        biased_until = max((component.biased_until for component in learner.components.values()), default=0)
        self._first_eligible_round = learner.num_rounds * biased_until
        options = loop.LoopOptions(
            total_steps=learner.num_rounds,
            validate_every=-(-learner.num_rounds // config.validations),
            rate_settings="agent.learning_rate",
            tensorboard=config.tensorboard,
            monitor_every=max(learner.num_rounds // _HEALTH_CHECKS, 5),
            updates_per_step=learner.updates_per_round,
        )
        super().__init__(AgentTrainerState(), options, learner.telemetry_buffer, device, folder)

    @contextmanager
    def captured_step(self) -> Iterator[Callable[[], None]]:
        if not self.state.steps:
            self._learner.prepare()
            if "imitation" in self._learner.components:
                self.validate_start()
        yield capture(self._learner, self._learner.state().values())

    def validate(self) -> dict[str, float]:
        state = self.state
        net_pnl, score, flat_share = self._validation()
        logged = {**self._check_health({"flat_share": flat_share}), "validation_net_pnl": net_pnl}
        self._learner.on_validation(self._validation.rollout.moments())
        is_unbiased = state.steps == 0 or state.steps >= self._first_eligible_round
        if is_unbiased and (state.best_score is None or score >= state.best_score):
            state.best_round, state.best_score, state.best_net_pnl = state.steps, score, net_pnl
            for name, tensor in self._learner.policy_tensors().items():
                self._best[name].copy_(tensor)
        return logged

    def monitor(self) -> dict[str, float]:
        return self._check_health({name: float(value) for name, value in self._learner.health().items()})

    def restore_best(self) -> None:
        for name, tensor in self._learner.policy_tensors().items():
            tensor.copy_(self._best[name])

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        return self._learner.state() | {f"best.{name}": tensor for name, tensor in self._best.items()}

    def status(self) -> str:
        if self.state.best_score is None:
            return "no weights kept yet"
        return f"kept validation P&L {money(self.state.best_net_pnl)}"

    def _check_health(self, measured: dict[str, float]) -> dict[str, float]:
        """Updates the running means, and warns once of each that leaves its range. Returns the values to log."""
        state, total = self.state, self.options.total_steps
        logged = update_health(state.health, measured)
        for name in out_of_range(state.health):
            if name not in state.warned and _WARN_AFTER * total < state.steps < total:
                state.warned.append(name)
                note(f"At update {self.updates:,}: {HEALTH_RANGES[name].warning}")
        return logged
