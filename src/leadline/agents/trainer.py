"""An agent's part in the training loop: its step, its validation P&L, and its health checks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from leadline.agents import health
from leadline.agents.algorithms.learner import Learner
from leadline.agents.env.factory import EnvFactory
from leadline.agents.validation import ValidationRollout
from leadline.report.numbers import money
from leadline.runs.folder import RunFolder
from leadline.runtime.console import note
from leadline.training import loop
from leadline.training.capture import capture

_HEALTH_CHECKS = 50  # in a run


@dataclass
class AgentTrainerState(loop.TrainerState):
    steps_key: ClassVar[str] = "rounds"

    best_round: int = 0  # the step whose weights are kept
    best_score: float | None = None
    best_net_pnl: float = 0.0
    health: dict[str, float] = field(default_factory=dict)  # running means
    warned: list[str] = field(default_factory=list)


class Trainer(loop.Trainer[AgentTrainerState]):
    def __init__(self, factory: EnvFactory, learner: Learner[Any], folder: RunFolder | None) -> None:
        config, device = factory.config.agent, learner.rounds.device
        self._learner = learner
        self._validation = ValidationRollout(factory, learner.policy, device)
        self._best = {name: tensor.clone() for name, tensor in learner.learned().items()}
        options = loop.LoopOptions(
            total_steps=learner.last_round,
            validate_every=-(-learner.last_round // config.validations),
            rate_settings="agent.learning_rate",
            tensorboard=config.tensorboard,
            monitor_every=max(learner.last_round // _HEALTH_CHECKS, 5),
            updates_per_step=learner.updates_a_round,
        )
        super().__init__(AgentTrainerState(), options, learner.telemetry_buffer, device, folder)

    @contextmanager
    def captured_step(self) -> Iterator[Callable[[], None]]:
        if not self.state.steps:
            self._learner.prepare()
        yield capture(self._learner, self._learner.state().values())

    def validate(self) -> dict[str, float | None]:
        state = self.state
        net_pnl, score, flat_share = self._validation()
        logged = {**self._check_health({"flat_share": flat_share}), "validation_net_pnl": net_pnl}
        if state.steps >= self._learner.first_kept_round and (state.best_score is None or score >= state.best_score):
            state.best_round, state.best_score, state.best_net_pnl = state.steps, score, net_pnl
            for name, tensor in self._learner.learned().items():
                self._best[name].copy_(tensor)
        return logged

    def monitor(self) -> dict[str, float | None]:
        return self._check_health({name: float(value) for name, value in self._learner.health().items()})

    def restore_best(self) -> None:
        for name, tensor in self._learner.learned().items():
            tensor.copy_(self._best[name])

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        return self._learner.state() | {f"best.{name}": tensor for name, tensor in self._best.items()}

    def status(self) -> str:
        if self.state.best_score is None:
            return "no weights kept yet"
        return f"kept validation P&L {money(self.state.best_net_pnl)}"

    def _check_health(self, measured: dict[str, float]) -> dict[str, float | None]:
        """Updates the running means, and warns once of each that leaves its range. Returns the values to log."""
        state, total = self.state, self.options.total_steps
        logged = health.follow(state.health, measured)
        for name in health.out_of_range(state.health):
            if name not in state.warned and health.SETTLED_AFTER * total < state.steps < total:
                state.warned.append(name)
                note(f"At update {self.updates:,}: {health.RANGES[name].warning}")
        return dict(logged)
