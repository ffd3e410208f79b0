"""A network's part in the training loop: its step, its validation loss, early stopping, and what it reports."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from leadline.features.labels import UNKNOWN
from leadline.forecast.baselines import Baselines, subsample
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.models import Network
from leadline.forecast.training.plan import BURN_IN_EVENTS, VALIDATION_EVENTS, TrainingPlan, validation_batch_size
from leadline.forecast.training.step import TrainStep, horizon_losses, loss_sums
from leadline.nn.heads import ForwardOptions
from leadline.runs.folder import RunFolder
from leadline.runs.metrics import FitDetails, ForecastTraining
from leadline.training.capture import capture
from leadline.training.loop import LoopOptions, Trainer, TrainerState

_GATE_SAMPLE_EVENTS = 20_000


@dataclass
class ForecastTrainerState(TrainerState):
    steps_key: ClassVar[str] = "updates"

    best_update: int = 0
    best_loss: float | None = None
    logistic_loss: float | None = None
    stale_validations: int = 0
    routed: bool = False  # the stored name for: a controller's second phase had begun at the last validation


class ForecastTrainer(Trainer[ForecastTrainerState]):
    def __init__(
        self,
        network: Network,
        baselines: Baselines,
        data: Dataset,
        plan: TrainingPlan,
        config: ForecastConfig,
        folder: RunFolder | None,
    ) -> None:
        self._network, self._baselines = network, baselines
        self._data, self._plan, self._config = data, plan, config
        self._step = TrainStep(network, baselines, data, plan, config)
        self._validation_chunks = _validation_chunks(data, plan, baselines.device)
        self._best_weights = self._step.optimizer.weights.clone()
        self._best_telemetry = self._step.telemetry.values.clone()
        options = LoopOptions(
            total_steps=plan.steps,
            validate_every=plan.validate_every,
            rate_settings="train.learning_rate and train.ssm_learning_rate",
            tensorboard=config.train.tensorboard,
            labels=[str(horizon) for horizon in data.horizons],
        )
        super().__init__(ForecastTrainerState(), options, self._step.telemetry_buffer, baselines.device, folder)

    @property
    def best_telemetry(self) -> dict[str, Tensor]:
        """The telemetry as it stood with the best weights."""
        return self._step.telemetry.named(self._best_telemetry.cpu())

    def warm_start(self, telemetry: Mapping[str, Tensor]) -> None:
        """Goes on from an earlier model's telemetry. Its weights are already in place."""
        self._step.telemetry.inherit(telemetry, "fold")
        self.validate_start()

    def captured_step(self) -> AbstractContextManager[Callable[[], None]]:
        return self._step.sampler.feeding(capture(self._step, self._step.state().values()))

    def validate(self) -> dict[str, float]:
        state, step = self.state, self._step
        live_weights = step.optimizer.weights.clone()
        step.optimizer.weights.copy_(step.averaged_weights)
        loss, state.logistic_loss = self._validation_losses()
        step.optimizer.weights.copy_(live_weights)
        if not math.isfinite(loss):
            raise self.diverged("the validation loss is not finite")
        if not state.routed and any(controller.in_second_phase(step.telemetry) for controller in step.controllers):
            state.routed = True
            state.best_loss = None  # early stopping starts again
        if state.steps > self._config.train.min_steps:  # a network often shows nothing for its first few hundred
            state.stale_validations += 1
        if state.best_loss is None or loss < state.best_loss:
            state.best_loss, state.best_update, state.stale_validations = loss, state.steps, 0
            self._best_weights.copy_(step.averaged_weights)
            self._best_telemetry.copy_(step.telemetry.values)
        if state.stale_validations:
            for controller in step.controllers:
                controller.on_plateau(step.telemetry)
        return {"validation_loss": loss, "logistic_validation_loss": state.logistic_loss}

    @torch.no_grad()
    def _validation_losses(self) -> tuple[float, float]:
        """Returns the loss with the network, and that of the logistic baseline alone."""
        state = self._network.initial_state(validation_batch_size(self._data, self.device))
        options = ForwardOptions(operands=self._step.operands)
        totals = torch.zeros(3, len(self._data.horizons), 2, device=self.device)
        for features, resets, labels in self._validation_chunks:
            features = features.contiguous()
            residual_logits, state = self._network(features, resets, state, options)
            logistic = self._baselines(features)
            totals += torch.stack([loss_sums(logistic + residual_logits, labels)[0], *loss_sums(logistic, labels)])
        loss, logistic_loss = (float(self._step.weighted(horizon_losses(sums, totals[2]))) for sums in totals[:2])
        return loss, logistic_loss

    def should_stop_early(self) -> bool:
        if not self.state.routed and any(controller.has_second_phase for controller in self._step.controllers):
            return False
        return 0 < self._config.train.patience <= self.state.stale_validations

    def restore_best(self) -> None:
        self._step.optimizer.weights.copy_(self._best_weights)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        ones = torch.ones_like(self._baselines.bias)  # the format holds the shares and factors, which training leaves
        return {
            **self._step.state(),
            "model.shares": ones[None],
            "model.factors": ones,
            **dict(self._baselines.named_buffers("model.linear")),
            **dict(self._network.named_buffers("model.networks.0")),
            **{
                f"best_signals.{name}": value
                for name, value in self._step.telemetry.named(self._best_telemetry).items()
            },
            "best_weights": self._best_weights,
        }

    def checkpoint_metadata(self) -> dict[str, object]:
        return {"plan": asdict(self._plan)}

    def status(self) -> str:
        return "" if self.state.best_loss is None else f"best validation loss {self.state.best_loss:.4f}"

    @torch.no_grad()
    def describe(self) -> FitDetails:
        """Returns what metrics.json says of the trained network."""
        network, data, telemetry = self._network, self._data, self.best_telemetry
        details = FitDetails()
        details["training"] = ForecastTraining(
            device=self.device.type,
            plan=asdict(self._plan),
            controllers=[name for name, value in self._config.controllers if value is True],
            updates=self.state.steps,
            lifetime_updates=int(telemetry["lifetime_updates"]),
            skipped_steps=self.state.skipped,
            best_update=self.state.best_update,
            validation_loss=self.state.best_loss,
            logistic_validation_loss=self.state.logistic_loss,
        )
        if network.trunk.cfc:
            details["time_constants"] = network.trunk.cfc.log_tau.exp().tolist()
        sample = torch.tensor(data.features[subsample(data.split.validation, _GATE_SAMPLE_EVENTS)], device=self.device)
        if (weights := network.trunk.feature_weights(network.scaler(sample))) is not None:
            means = weights.cpu().numpy().mean(axis=0, dtype=np.float64).tolist()
            details["gate"] = dict(zip(data.feature_set.names, means, strict=True))
        for controller in self._step.controllers:
            details |= controller.describe(telemetry, self.options.labels)
        return details


def _validation_chunks(data: Dataset, plan: TrainingPlan, device: torch.device) -> list[tuple[Tensor, ...]]:
    """Returns the features, resets and labels that training validates on, in chunks of steps.

    For speed, many sequences run side by side, each after a burn-in that warms its state. The scores in a run's
    metrics do not come from here: they run every segment from its start.
    """
    part, batch_size = data.split.validation, validation_batch_size(data, device)
    length = part.stop - part.start
    offsets = np.arange(-min(BURN_IN_EVENTS, part.start), min(length // batch_size, VALIDATION_EVENTS))
    events = part.start + np.arange(batch_size)[:, None] * length // batch_size + offsets
    labels = np.where(offsets[:, None] < 0, np.int8(UNKNOWN), data.labels[events])
    columns = [torch.from_numpy(array).to(device) for array in (data.features[events], data.resets[events], labels)]
    steps = max(plan.lanes * plan.window // batch_size, 1)  # no larger than a training step, which is known to fit
    return list(zip(*(torch.split(column, steps, 1) for column in columns), strict=True))
