"""The agents' training loop: replay the round, validate, keep the best weights, and keep a checkpoint."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from leadline.agents import health
from leadline.agents.algorithms.learner import Learner
from leadline.agents.env.factory import EnvFactory
from leadline.agents.validation import ValidationRollout
from leadline.report.numbers import money
from leadline.runs.folder import RunFolder, restore_tensors, save_tensors
from leadline.runtime.console import note, progress
from leadline.runtime.device import random_state, set_random_state
from leadline.runtime.errors import TrainingError
from leadline.training.capture import capture
from leadline.training.optimizer import BAD_STEPS, MAX_NONFINITE_STEPS
from leadline.training.resuming import CHECKPOINT_SECONDS, note_stop
from leadline.training.telemetry_log import TelemetryLog, TelemetryRow

_ROUNDS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 20}
_HEALTH_CHECKS = 50


@dataclass
class History:
    rounds: int = 0
    skipped: int = 0
    best_round: int = 0
    best_score: float | None = None
    best_net_pnl: float = 0.0
    log_bytes: int = 0
    health: dict[str, float] = field(default_factory=dict)  # running means
    warned: list[str] = field(default_factory=list)


class Trainer:
    def __init__(self, factory: EnvFactory, learner: Learner[Any], folder: RunFolder | None) -> None:
        self._learner, self._folder, self._config = learner, folder, factory.config.agent
        self._device = learner.rounds.device
        self._validation = ValidationRollout(factory, learner.policy, self._device)
        self._best, self._history = {name: own.clone() for name, own in learner.learned().items()}, History()
        self._rows: list[TelemetryRow] = []  # not yet in the log
        self._log: TelemetryLog | None = None
        self._saved_at, self._checkpointed = time.monotonic(), 0

    def resume(self, folder: RunFolder, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        restore_tensors(folder.checkpoint, self._tensors(), tensors)
        self._history = History(**facts["history"])
        self._learner.telemetry_buffer.drained = self._history.rounds
        if facts["device"] == self._device.type:
            set_random_state(tensors["random"], self._device)

    def run(self) -> History:
        """Train, and leave the policy with the weights that did best on validation."""
        learner = self._learner
        if not self._history.rounds:
            learner.prepare()
        try:
            self._loop(capture(learner, learner.state().values()))
        except KeyboardInterrupt:
            note_stop(self._checkpointed)
            raise
        except TrainingError:
            if self._folder and self._rows and not self._folder.holds_earlier_run:
                self._write_rows(self._folder)  # they show how it went wrong
            raise
        finally:
            if self._log:
                self._log.close()
        for name, own in learner.learned().items():
            own.copy_(self._best[name])
        return self._history

    def _loop(self, play_round: Callable[[], None]) -> None:
        history, last, each = self._history, self._learner.last_round, self._learner.updates_a_round
        every, queued = -(-last // self._config.validations), history.rounds
        checking = max(last // _HEALTH_CHECKS, 5)
        with progress("Training", last * each, queued * each) as show:
            while queued < last:
                due = min(*((queued // own + 1) * own for own in (every, checking)), last)
                for _ in range(min(due - queued, _ROUNDS_BETWEEN_LOOKS[self._device.type])):
                    play_round()
                    queued += 1
                saving = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS or queued == every
                self._look(wait=saving or queued == due)
                if queued % checking == 0:
                    self._check({name: float(own) for name, own in self._learner.health().items()})
                if queued % every == 0 or queued == last:
                    self._validate()
                if saving or queued == last:
                    self._save()
                best = (
                    "no weights kept yet"
                    if history.best_score is None
                    else f"kept validation P&L {money(history.best_net_pnl)}"
                )
                show(history.rounds * each, best)

    def _look(self, *, wait: bool) -> None:
        learner = self._learner
        if seen := learner.telemetry_buffer.drain(wait=wait):
            rows, (self._history.skipped, longest_streak) = seen
            self._rows += [row | {"step": row["step"] * learner.updates_a_round} for row in rows]
            self._history.rounds = learner.telemetry_buffer.drained
            if longest_streak >= MAX_NONFINITE_STEPS:
                raise TrainingError(
                    f"Training stopped at update {self._history.rounds * learner.updates_a_round:,}: {BAD_STEPS}. "
                    "Lower agent.learning_rate, and start again with --force."
                )

    def _check(self, measured: dict[str, float]) -> None:
        history, learner = self._history, self._learner
        self._rows[-1] |= health.follow(history.health, measured)
        for name in health.out_of_range(history.health):
            if (
                name not in history.warned
                and health.SETTLED_AFTER * learner.last_round < history.rounds < learner.last_round
            ):
                history.warned.append(name)
                note(f"At update {history.rounds * learner.updates_a_round:,}: {health.RANGES[name].warning}")

    def _validate(self) -> None:
        history, (net, score, flat_share) = self._history, self._validation()
        self._check({"flat_share": flat_share})
        self._rows[-1] |= {"validation_net_pnl": net}
        counts = history.rounds >= self._learner.first_kept_round
        if counts and (history.best_score is None or score >= history.best_score):
            history.best_round, history.best_score, history.best_net_pnl = history.rounds, score, net
            for name, own in self._learner.learned().items():
                self._best[name].copy_(own)

    def _tensors(self) -> dict[str, Tensor]:
        return self._learner.state() | {f"best.{name}": own for name, own in self._best.items()}

    def _write_rows(self, folder: RunFolder) -> None:
        rows, history = self._rows, self._history
        folder.take_over()
        self._log = self._log or TelemetryLog(folder, history.log_bytes, rows[0]["step"], (), self._config.tensorboard)
        self._log.append(rows)
        history.log_bytes = self._log.size

    def _save(self) -> None:
        folder, history, self._saved_at = self._folder, self._history, time.monotonic()
        if folder:
            self._write_rows(folder)
            folder.record_kernels()
            facts = {"history": asdict(history), "device": self._device.type}
            save_tensors(folder.checkpoint, {**self._tensors(), "random": random_state(self._device)}, facts)
            self._checkpointed = history.rounds * self._learner.updates_a_round
        self._rows = []
