"""The forecaster's part in the training loop: its step, its validation loss, and early stopping."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import ClassVar

from torch import Tensor

from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.model import ForecastModel
from leadline.forecast.plan import TrainingPlan
from leadline.forecast.step import TrainStep, horizon_losses
from leadline.forecast.validation import ValidationLoss
from leadline.runs.folder import RunFolder
from leadline.training.capture import capture
from leadline.training.loop import LoopOptions, Trainer, TrainerState


@dataclass
class ForecastTrainerState(TrainerState):
    steps_key: ClassVar[str] = "updates"

    best_update: int = 0
    best_loss: float | None = None
    logistic_loss: float | None = None
    stale_validations: int = 0
    routed: bool = False  # at the last validation


class ForecastTrainer(Trainer[ForecastTrainerState]):
    def __init__(
        self, model: ForecastModel, data: Dataset, plan: TrainingPlan, config: ForecastConfig, folder: RunFolder | None
    ) -> None:
        self._model, self._plan, self._config = model, plan, config.train
        self._step = TrainStep(model, data, plan, config)
        self._validation = ValidationLoss(data, plan, model.device, self._step.operands)
        self._best_weights = self._step.optimizer.weights.clone()
        self._best_telemetry = self._step.telemetry.values.clone()
        options = LoopOptions(
            total_steps=plan.steps,
            validate_every=plan.validate_every,
            rate_settings="train.learning_rate and train.ssm_learning_rate",
            tensorboard=config.train.tensorboard,
            labels=[str(horizon) for horizon in model.horizons],
        )
        super().__init__(ForecastTrainerState(), options, self._step.telemetry_buffer, model.device, folder)

    @property
    def best_telemetry(self) -> dict[str, Tensor]:
        """The telemetry as it stood with the best weights."""
        return self._step.telemetry.named(self._best_telemetry.cpu())

    def warm_start(self, telemetry: Mapping[str, Tensor]) -> None:
        """Goes on from an earlier model's telemetry. Its weights are already in place."""
        self._step.telemetry.inherit(telemetry, "fold")
        self.validate_start()

    def captured_step(self) -> AbstractContextManager[Callable[[], None]]:
        return self._step.lanes.feeding(capture(self._step, self._step.state().values()))

    def validate(self) -> dict[str, float]:
        state, step = self.state, self._step
        live_weights = step.optimizer.weights.clone()
        step.optimizer.weights.copy_(step.averaged_weights)
        *sums, counts = self._validation(self._model)
        step.optimizer.weights.copy_(live_weights)
        loss, state.logistic_loss = (float(step.weighted(horizon_losses(total, counts))) for total in sums)
        if not math.isfinite(loss):
            raise self.diverged("the validation loss is not finite")
        if "routed" in step.telemetry and step.telemetry["routed"] and not state.routed:
            state.routed, state.best_loss = True, None  # early stopping starts again
        # The network often shows nothing for its first few hundred updates, so those do not count.
        state.stale_validations += state.steps > self._config.min_steps
        if state.best_loss is None or loss < state.best_loss:
            state.best_loss, state.best_update, state.stale_validations = loss, state.steps, 0
            self._best_weights.copy_(step.averaged_weights)
            self._best_telemetry.copy_(step.telemetry.values)
        if state.stale_validations and "routed" in step.telemetry:
            step.telemetry["validation_stalled"].fill_(1)
        return {"validation_loss": loss, "logistic_validation_loss": state.logistic_loss}

    def should_stop_early(self) -> bool:
        # A run that is still to be routed has another phase ahead of it.
        waiting = "routed" in self._step.telemetry and not self.state.routed
        return 0 < self._config.patience <= self.state.stale_validations and not waiting

    def restore_best(self) -> None:
        self._step.optimizer.weights.copy_(self._best_weights)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        buffers = {f"model.{name}": buffer for name, buffer in self._model.named_buffers()}
        gauges = self._step.telemetry.named(self._best_telemetry)
        best = {f"best_signals.{name}": value for name, value in gauges.items()}
        return {**self._step.state(), **buffers, **best, "best_weights": self._best_weights}

    def checkpoint_metadata(self) -> dict[str, object]:
        return {"plan": asdict(self._plan)}

    def status(self) -> str:
        return "" if self.state.best_loss is None else f"best validation loss {self.state.best_loss:.4f}"
