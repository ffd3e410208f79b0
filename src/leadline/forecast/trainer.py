"""The training loop: replay the step, validate, stop early, and keep a checkpoint."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.model import ForecastModel
from leadline.forecast.plan import TrainingPlan
from leadline.forecast.step import TrainStep, horizon_losses
from leadline.forecast.validation import ValidationLoss
from leadline.runs.folder import RunFolder, restore_tensors, save_tensors
from leadline.runtime.console import progress
from leadline.runtime.device import random_state, set_random_state
from leadline.runtime.errors import LeadlineError, TrainingError
from leadline.training.capture import capture
from leadline.training.optimizer import BAD_STEPS, MAX_NONFINITE_STEPS
from leadline.training.resuming import CHECKPOINT_SECONDS, note_stop
from leadline.training.telemetry_log import TelemetryLog, TelemetryRow

_STEPS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 20}


@dataclass
class History:
    updates: int = 0
    skipped: int = 0
    best_update: int = 0
    best_loss: float | None = None
    logistic_loss: float | None = None
    stale_validations: int = 0
    routed: bool = False  # at the last validation
    log_bytes: int = 0


class Trainer:
    def __init__(
        self, model: ForecastModel, data: Dataset, plan: TrainingPlan, config: ForecastConfig, folder: RunFolder | None
    ) -> None:
        self._model, self._plan, self._config, self._folder = model, plan, config.train, folder
        self._step = TrainStep(model, data, plan, config)
        self._validation = ValidationLoss(data, plan, model.device, self._step.operands)
        self._best_weights, self._best_signals = (
            self._step.optimizer.weights.clone(),
            self._step.telemetry.values.clone(),
        )
        self._history = History()
        self._rows: list[TelemetryRow] = []  # not yet in the log
        self._log: TelemetryLog | None = None
        self._saved_at, self._checkpointed = time.monotonic(), 0

    def resume(self, folder: RunFolder, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        restore_tensors(folder.checkpoint, self._tensors(), tensors)
        self._history = History(**facts["history"])
        self._step.telemetry_buffer.drained = self._history.updates
        if facts["device"] == self._model.device.type:
            set_random_state(tensors["random"], self._model.device)

    def inherit(self, signals: Mapping[str, Tensor]) -> None:
        """Go on from an earlier run's weights. They are validated first, and kept unless training beats them."""
        self._step.telemetry.inherit(signals, "fold")
        self._rows.append({"step": 0})
        self._validate()

    def run(self) -> tuple[History, dict[str, Tensor]]:
        """Train, and leave the model with the weights that did best on validation. Returns their bus too."""
        captured = capture(self._step, self._step.state().values())
        try:
            with self._step.lanes.feeding(captured) as step:
                self._loop(step)
            self._save()
        except KeyboardInterrupt:
            note_stop(self._checkpointed)
            raise
        except LeadlineError:
            if self._folder and self._rows and not self._folder.holds_earlier_run:
                self._write_rows()  # they show how it went wrong
            raise
        finally:
            if self._log:
                self._log.close()
        self._step.optimizer.weights.copy_(self._best_weights)
        return self._history, self._step.telemetry.named(self._best_signals.cpu())

    def _loop(self, step: Callable[[], None]) -> None:
        history, plan, unseen = self._history, self._plan, 0  # steps that were queued after the last look
        with progress("Training", plan.steps, history.updates) as show:
            while history.updates < plan.steps and not self._stalled():
                due = min((history.updates // plan.validate_every + 1) * plan.validate_every, plan.steps)
                room = due - history.updates - unseen
                count = min(room, _STEPS_BETWEEN_LOOKS[self._model.device.type])
                for _ in range(count):
                    step()
                saving = time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
                unseen = 0 if saving or count == room else count
                self._look(wait=not unseen)
                if history.updates == due:
                    self._validate()
                    saving = saving or due <= plan.validate_every
                if saving:
                    self._save()
                elif history.updates == due:
                    self._write_rows()
                best = "" if history.best_loss is None else f"best validation loss {history.best_loss:.4f}"
                show(history.updates, best)

    def _stalled(self) -> bool:
        """A run that is still to be routed has another phase ahead of it."""
        waiting = "routed" in self._step.telemetry and not self._history.routed
        return 0 < self._config.patience <= self._history.stale_validations and not waiting

    def _look(self, *, wait: bool) -> None:
        if seen := self._step.telemetry_buffer.drain(wait=wait):
            rows, (self._history.skipped, longest_streak) = seen
            self._rows += rows
            self._history.updates = self._step.telemetry_buffer.drained
            if longest_streak >= MAX_NONFINITE_STEPS:
                raise self._diverged(BAD_STEPS)

    def _diverged(self, sign: str) -> TrainingError:
        return TrainingError(
            f"Training stopped at update {self._history.updates:,}: {sign}. "
            "Lower train.learning_rate and train.ssm_learning_rate, and start again with --force."
        )

    def _validate(self) -> None:
        history, step = self._history, self._step
        live_weights = step.optimizer.weights.clone()
        step.optimizer.weights.copy_(step.averaged_weights)
        *sums, counts = self._validation(self._model)
        step.optimizer.weights.copy_(live_weights)
        loss, history.logistic_loss = (float(step.weighted(horizon_losses(own, counts))) for own in sums)
        if not math.isfinite(loss):
            raise self._diverged("the validation loss is not finite")
        self._rows[-1] |= {"validation_loss": loss, "logistic_validation_loss": history.logistic_loss}

        if "routed" in step.telemetry and step.telemetry["routed"] and not history.routed:
            history.routed, history.best_loss = True, None  # early stopping starts again
        # The network often shows nothing for its first few hundred updates, so those do not count.
        history.stale_validations += history.updates > self._config.min_steps
        if history.best_loss is None or loss < history.best_loss:
            history.best_loss, history.best_update, history.stale_validations = loss, history.updates, 0
            self._best_weights.copy_(step.averaged_weights)
            self._best_signals.copy_(step.telemetry.values)
        if history.stale_validations and "routed" in step.telemetry:
            step.telemetry["validation_stalled"].fill_(1)

    def _tensors(self) -> dict[str, Tensor]:
        buffers = {f"model.{name}": buffer for name, buffer in self._model.named_buffers()}
        best = {f"best_signals.{name}": own for name, own in self._step.telemetry.named(self._best_signals).items()}
        return {**self._step.state(), **buffers, **best, "best_weights": self._best_weights}

    def _write_rows(self) -> None:
        rows, self._rows = self._rows, []
        if self._folder is not None:
            self._folder.take_over()
            self._log = self._log or TelemetryLog(
                self._folder,
                self._history.log_bytes,
                rows[0]["step"] if rows else self._history.updates + 1,
                [str(horizon) for horizon in self._model.horizons],
                self._config.tensorboard,
            )
            self._log.append(rows)
            self._history.log_bytes = self._log.size

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        self._write_rows()
        if self._folder is not None:
            device = self._model.device
            facts = {"plan": asdict(self._plan), "history": asdict(self._history), "device": device.type}
            save_tensors(self._folder.checkpoint, {**self._tensors(), "random": random_state(device)}, facts)
            self._checkpointed = self._history.updates
