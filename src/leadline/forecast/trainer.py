"""The training loop: replay the step, validate, stop early, and keep a checkpoint."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from leadline.forecast.config import TrainConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan
from leadline.forecast.step import TrainStep, weighted_loss
from leadline.forecast.validation import Validation
from leadline.runtime.capture import capture
from leadline.runtime.console import progress
from leadline.runtime.device import random_state, set_random_state
from leadline.runtime.errors import LeadlineError
from leadline.runtime.run_folder import RunFolder, restore, save_tensors

_MOST_BAD_STEPS = 20  # in a row
_CHECKPOINT_SECONDS = 30
_STEPS_BETWEEN_LOOKS = {"cpu": 1, "cuda": 20}  # each look at the counters makes the host wait for the GPU


@dataclass
class History:
    updates: int = 0
    skipped: int = 0
    best_update: int = 0
    best_loss: float | None = None
    stale_validations: int = 0
    signals: list[dict[str, Any]] = field(default_factory=list)  # a row a validation


class Trainer:
    def __init__(self, model: Model, data: Dataset, plan: Plan, config: TrainConfig, folder: RunFolder | None) -> None:
        self._model, self._plan, self._config, self._folder = model, plan, config, folder
        self._step = TrainStep(model, data, plan, config)
        self._validation = Validation(data, plan, model.device)
        self._best_weights = self._step.optimizer.weights.clone()
        self._history = History()
        self._saved_at = time.monotonic()

    def resume(self, folder: RunFolder, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        restore(folder.checkpoint, self._tensors(), tensors)
        self._history = History(**facts["history"])
        if facts["device"] == self._model.device.type:
            set_random_state(tensors["random"], self._model.device)

    def run(self) -> History:
        """Train, and leave the model with the weights that did best on validation."""
        history, plan = self._history, self._plan
        captured = capture(self._step, self._step.state().values())
        with self._step.lanes.feeding(captured) as step, progress("Training", plan.steps, history.updates) as show:
            while history.updates < plan.steps and not self._stalled():
                due = min((history.updates // plan.validate_every + 1) * plan.validate_every, plan.steps)
                for _ in range(min(due - history.updates, _STEPS_BETWEEN_LOOKS[self._model.device.type])):
                    step()
                self._look()
                first = history.updates == due and not history.signals
                if history.updates == due:
                    self._validate()
                if first or time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS:
                    self._save()
                show(
                    history.updates,
                    "" if history.best_loss is None else f"best validation loss {history.best_loss:.4f}",
                )
        self._save()
        self._step.optimizer.weights.copy_(self._best_weights)
        return history

    def _stalled(self) -> bool:
        return 0 < self._config.patience <= self._history.stale_validations

    def _look(self) -> None:
        optimizer = self._step.optimizer
        self._history.updates, self._history.skipped = int(optimizer.updates), int(optimizer.skipped)
        if optimizer.longest_streak >= _MOST_BAD_STEPS:
            raise self._diverged(f"{_MOST_BAD_STEPS} steps in a row had a loss or gradient that was not finite")

    def _diverged(self, sign: str) -> LeadlineError:
        return LeadlineError(
            f"Training stopped at update {self._history.updates:,}: {sign}. "
            "Lower train.learning_rate and train.ssm_learning_rate, and start again with --force."
        )

    def _validate(self) -> None:
        history, step = self._history, self._step
        live_weights = step.optimizer.weights.clone()
        step.optimizer.weights.copy_(step.averaged_weights)
        sums, linear_sums, counts = self._validation(self._model)
        step.optimizer.weights.copy_(live_weights)
        loss, linear_loss = (float(weighted_loss(own, counts, step.horizon_weights)) for own in (sums, linear_sums))
        if not math.isfinite(loss):
            raise self._diverged("the validation loss is not finite")
        since = history.updates - (history.signals[-1]["step"] if history.signals else 0)
        history.signals.append(
            {
                "step": history.updates,
                "train_loss": float(step.loss_total) / since,
                "validation_loss": loss,
                "logistic_validation_loss": linear_loss,
                "gradient_norm": float(step.optimizer.gradient_norm),
                "learning_rate": float(step.optimizer.schedule()) * self._config.learning_rate,
                "skipped_steps": history.skipped,
            }
        )
        step.loss_total.zero_()
        # The network often shows nothing for its first few hundred updates, so those do not count.
        history.stale_validations += history.updates > self._config.min_steps
        if history.best_loss is None or loss < history.best_loss:
            history.best_loss, history.best_update, history.stale_validations = loss, history.updates, 0
            self._best_weights.copy_(step.averaged_weights)

    def _tensors(self) -> dict[str, Tensor]:
        buffers = {f"model.{name}": buffer for name, buffer in self._model.named_buffers()}
        return {**self._step.state(), **buffers, "best_weights": self._best_weights}

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self._folder is not None:
            self._folder.take_over()
            device = self._model.device
            facts = {"plan": asdict(self._plan), "history": asdict(self._history), "device": device.type}
            save_tensors(self._folder.checkpoint, {**self._tensors(), "random": random_state(device)}, facts)
            self._folder.write_signals(self._history.signals)
