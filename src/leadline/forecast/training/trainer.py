"""A network's part in the training loop: its step, its validation loss, early stopping, and what it reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from leadline.features.labels import FLAT, UNKNOWN, UP
from leadline.forecast.baselines import Baselines, subsample
from leadline.forecast.config import ForecastConfig
from leadline.forecast.controllers import Balance, Batch, Controller, Smoothness, Uncertainty, jitter
from leadline.forecast.controllers.routing import Routing
from leadline.forecast.dataset import SIZE_STEPS, UNKNOWN_SIZE, Dataset
from leadline.forecast.models import Network
from leadline.forecast.outputs import SIZE_OUTPUT, UP_OUTPUT
from leadline.forecast.predictor import State
from leadline.forecast.training.auxiliary import auxiliary_labels, auxiliary_lags
from leadline.forecast.training.batches import BatchSampler, TrainingPlan, validation_chunks
from leadline.nn.layers import ForwardOptions
from leadline.runs.folder import RunFolder
from leadline.runs.schemas import FitDetails, ForecastTraining
from leadline.training.capture import SideBranch, capture
from leadline.training.loop import LoopOptions, Trainer, TrainerState
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import FAST_SMOOTHING, SLOW_SMOOTHING, Gauge, Telemetry, TelemetryBuffer

_LR_WARMUP_STEPS = 100
_MIN_FUSED_EVENTS = 1 << 15  # per step; smaller runs are over before the kernels would be compiled
_GATE_SAMPLE_EVENTS = 20_000
_SIZE_LOSS_WEIGHT = 0.3
_HUBER_DELTA = 3.0  # nearly the squared error, whose minimum is the mean. At 1 the correlation with the move is lower.


def loss_sums(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the summed cross-entropy, and the number of outcomes in each sum. Both are [horizons, 2]."""
    if logits.is_cuda:
        from leadline.forecast import kernels

        return kernels.loss_sums(logits, labels)
    moved = labels.abs() == UP
    known = torch.stack([moved, labels != UNKNOWN], -1).float()
    happened = torch.stack([labels == UP, labels != FLAT], -1).float()
    losses = functional.binary_cross_entropy_with_logits(logits, happened, known, reduction="none")
    return losses.sum(1).sum(0), known.sum(1).sum(0)


def output_loss_sums(logits: Tensor, outputs: Tensor, labels: Tensor, sizes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns `loss_sums`, and as a third column the size head's Huber loss, if `sizes` holds its targets."""
    sums, counts = loss_sums(logits, labels)
    for steps in sizes:
        known = steps != UNKNOWN_SIZE
        errors = functional.huber_loss(outputs[..., SIZE_OUTPUT], steps / SIZE_STEPS, "none", _HUBER_DELTA) * known
        sums = torch.cat([sums, errors.sum(1).sum(0)[:, None]], 1)
        counts = torch.cat([counts, known.sum(1, dtype=counts.dtype).sum(0)[:, None]], 1)
    return sums, counts


def horizon_losses(sums: Tensor, counts: Tensor) -> Tensor:
    means = sums / counts.clamp(min=1)
    losses = means[:, :SIZE_OUTPUT].mean(1)
    return losses + _SIZE_LOSS_WEIGHT * means[:, SIZE_OUTPUT] if means.shape[1] > SIZE_OUTPUT else losses


class TrainStep:
    """Trains the network on one batch per call. It never waits for the host, as a CUDA graph needs."""

    def __init__(
        self, network: Network, baselines: Baselines, data: Dataset, plan: TrainingPlan, config: ForecastConfig
    ) -> None:
        device, train = baselines.device, config.train
        self.network, self.baselines = network, baselines
        self.data, self.plan, self.config = data, plan, config
        precision = train.precision or ("bf16" if plan.lanes * plan.window >= _MIN_FUSED_EVENTS else "tf32")
        fused = device.type == "cuda" and precision == "bf16" and network.supports_fused
        self.fused_dtype = torch.bfloat16 if fused else None  # the type that the fused kernels multiply in
        self.sampler = BatchSampler(data, plan, device, with_sizes=network.config.size_head)
        self._recurrent_state = network.initial_state(plan.lanes)
        self._side_stream = SideBranch(device)
        self._horizon_weights = baselines.bias.new_tensor(train.weights(data.spans, data.wanted, data.split.train.stop))
        warm_up = min(_LR_WARMUP_STEPS, plan.steps // 10)
        self.optimizer = AdamW(network.parameter_groups(train), steps=plan.steps, warm_up_steps=warm_up, clip_norm=1.0)
        self.averaged_weights = self.optimizer.weights.clone()  # these are validated and kept

        spans, chosen = list(data.spans.values()), config.controllers
        self.controllers: list[Controller] = []  # in the order in which they act and their gauges are stored
        if chosen.uncertainty:
            self.controllers.append(Uncertainty(len(spans)))
        if chosen.balance:
            self.controllers.append(Balance(len(spans)))
        if chosen.smoothness:
            self.controllers.append(Smoothness(spans, chosen.smoothness_amplitude, device))
        if chosen.routing:
            self.controllers.append(Routing(network, self.optimizer, self.averaged_weights, chosen.route_at))

        self._measures_jitter = any(controller.reads_jitter for controller in self.controllers)
        gauges = [
            *(Gauge(name, "step") for name in ("train_loss", "gradient_norm", "learning_rate", "skipped_steps")),
            Gauge("lifetime_updates", "step", resets="never", logged=False),
            Gauge("horizon_loss", "step", (len(spans),), smoothing=SLOW_SMOOTHING),
        ]
        if self._measures_jitter:
            gauges.append(Gauge("jitter", "step", (len(spans),), smoothing=FAST_SMOOTHING))
        gauges += [gauge for controller in self.controllers for gauge in controller.gauges]
        self.telemetry = Telemetry(gauges, device)
        counters = [self.optimizer.skipped, self.optimizer.longest_streak]
        self.telemetry_buffer = TelemetryBuffer(self.telemetry, self.optimizer.updates, counters)

    def state(self) -> dict[str, Tensor]:
        """Returns every tensor that a step changes and a later step reads, by its name in a checkpoint."""
        return {
            **{f"optimizer.{name}": tensor for name, tensor in self.optimizer.state().items()},
            **{f"lanes.state.{index}": tensor for index, tensor in enumerate(self._recurrent_state)},
            "lanes.starts": self.sampler.starts,
            "lanes.taken": self.sampler.batches_taken,
            "averaged_weights": self.averaged_weights,
            **{f"signals.{name}": tensor for name, tensor in self.telemetry.named(self.telemetry.values).items()},
        }

    def weighted(self, losses: Tensor) -> Tensor:
        """Returns the weighted sum of the horizons' losses."""
        return (losses * self._horizon_weights).sum()

    def __call__(self) -> None:
        telemetry, optimizer, train = self.telemetry, self.optimizer, self.config.train
        values_before = telemetry.values.clone()
        snapshot = telemetry.named(values_before)  # the loss is made from this copy, since the gauges will change
        features, resets, labels, *sizes = self.sampler.next()
        options = ForwardOptions(fused_dtype=self.fused_dtype, with_auxiliary=True)
        for controller in self.controllers:
            options = controller.adjust_forward(options, snapshot)
        with self._side_stream.fork():
            logistic = self.baselines(features)
        outputs, state = self.network(features, resets, self._recurrent_state, options)
        outputs, auxiliary = outputs.tensor_split([len(self.data.spans)], -2)
        self._side_stream.join()
        logits = logistic + outputs[..., :SIZE_OUTPUT]

        sums, counts = output_loss_sums(logits, outputs, labels, sizes)
        adjusted = losses = horizon_losses(sums, counts)
        batch = Batch(labels, resets, state, counts.amin(1) > 0)
        if self._measures_jitter:
            batch.jitter, has_pairs = jitter(logits[..., UP_OUTPUT].sigmoid(), batch.neighbours)
        for controller in self.controllers:
            adjusted = controller.adjust_losses(adjusted, snapshot, batch)
        objective = self.weighted(adjusted)
        if self.network.auxiliary:  # they add to the shortest horizon's logistic logits, and each has its weight
            objective = objective + self._horizon_weights[0] * self._auxiliary_loss(
                logistic[..., :1, :] + auxiliary[..., :SIZE_OUTPUT], features, resets
            )
        if self.network.trunk.cfc:
            # Noisy labels can push every channel of the CfC to ±1, from where no gradient brings it back.
            objective = objective + train.saturation_penalty * state[-1].mul(0.99).atanh().square().mean()
        telemetry["learning_rate"].copy_(optimizer.schedule() * train.learning_rate)
        for controller in self.controllers:
            controller.before_optimizer_step(telemetry)
        finite = optimizer.minimize(objective)

        with torch.no_grad():
            self._update_state_and_average(state, finite)
            telemetry["train_loss"].copy_(self.weighted(losses))
            telemetry["gradient_norm"].copy_(optimizer.gradient_norm)
            telemetry["skipped_steps"].copy_(optimizer.skipped)
            telemetry["lifetime_updates"].add_(1)
            telemetry.observe("horizon_loss", losses, batch.has_outcomes)
            if batch.jitter is not None:
                telemetry.observe("jitter", batch.jitter, has_pairs)
            for controller in self.controllers:
                controller.update(telemetry, batch, finite)
            torch.where(finite, telemetry.values, values_before, out=telemetry.values)
            self.telemetry_buffer.record()

    def _auxiliary_loss(self, logits: Tensor, features: Tensor, resets: Tensor) -> Tensor:
        mid_changes = features[..., self.data.feature_set.names.index("mid_change")]
        lags = auxiliary_lags(min(self.data.spans.values()), self.plan.window)
        return horizon_losses(*loss_sums(logits, auxiliary_labels(mid_changes, resets, lags))).sum()

    def _update_state_and_average(self, state: State, finite: Tensor) -> None:
        # The average spans the last quarter of the updates, until that is `average_steps` of them.
        rate = (4 / (self.optimizer.updates + 3)).clamp(min=1 / self.config.train.average_steps)
        averaged = self.averaged_weights.lerp(self.optimizer.weights, rate)
        for old, new in (*zip(self._recurrent_state, state, strict=True), (self.averaged_weights, averaged)):
            torch.where(finite, new, old, out=old)


@dataclass
class ForecastTrainerState(TrainerState):
    steps_key: ClassVar[str] = "updates"

    best_update: int = 0
    best_loss: float | None = None
    logistic_loss: float | None = None
    stale_validations: int = 0
    routed: bool = False  # the stored name for: a controller's second phase had begun at the last validation


class ForecastTrainer(Trainer[ForecastTrainerState]):
    def __init__(self, step: TrainStep, folder: RunFolder | None) -> None:
        self._step = step
        with_sizes = step.network.config.size_head
        self._validation_chunks = validation_chunks(step.data, step.plan, step.baselines.device, with_sizes=with_sizes)
        self._best_weights = step.optimizer.weights.clone()
        self._best_telemetry = step.telemetry.values.clone()
        options = LoopOptions(
            total_steps=step.plan.steps,
            validate_every=step.plan.validate_every,
            rate_settings="train.learning_rate and train.ssm_learning_rate",
            tensorboard=step.config.train.tensorboard,
            labels=[str(horizon) for horizon in step.data.horizons],
        )
        super().__init__(ForecastTrainerState(), options, step.telemetry_buffer, step.baselines.device, folder)

    @property
    def best_telemetry(self) -> dict[str, Tensor]:
        """The telemetry as it stood with the best weights."""
        return self._step.telemetry.named(self._best_telemetry.cpu())

    def warm_start(self, telemetry: Mapping[str, Tensor]) -> None:
        """Goes on from an earlier model's telemetry. Its weights are already in place."""
        self._step.telemetry.inherit(telemetry, "fold")
        self.validate_start()

    def captured_step(self) -> AbstractContextManager[Callable[[], None]]:
        step = self._step
        return step.sampler.feeding(capture(step, step.state().values()) if step.network.trunk.is_capturable else step)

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
        if state.steps > step.config.train.min_steps:  # a network often shows nothing for its first few hundred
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
        """Returns the loss with the network, and that of the logistic baseline alone, which expects no size."""
        step = self._step
        state = step.network.initial_forecast_state(batch_size=len(self._validation_chunks[0][0]))
        totals = torch.zeros(3, len(step.data.horizons), step.network.outputs, device=self.device)
        options = ForwardOptions(fused_dtype=step.fused_dtype)
        for features, resets, labels, *sizes in self._validation_chunks:
            features = features.contiguous()
            outputs, state = step.network.forecast(features, resets, state, options)
            logistic = step.baselines(features)
            sums, _ = output_loss_sums(logistic + outputs[..., :SIZE_OUTPUT], outputs, labels, sizes)
            totals += torch.stack([sums, *output_loss_sums(logistic, torch.zeros_like(outputs), labels, sizes)])
        loss, logistic_loss = (float(step.weighted(horizon_losses(sums, totals[2]))) for sums in totals[:2])
        return loss, logistic_loss

    def should_stop_early(self) -> bool:
        if not self.state.routed and any(controller.has_second_phase for controller in self._step.controllers):
            return False
        return 0 < self._step.config.train.patience <= self.state.stale_validations

    def restore_best(self) -> None:
        self._step.optimizer.weights.copy_(self._best_weights)

    def checkpoint_tensors(self) -> dict[str, Tensor]:
        step = self._step
        ones = torch.ones_like(step.baselines.bias)  # the format needs shares and factors, both 1 while training
        return {
            **step.state(),
            "model.shares": ones[None],
            "model.factors": ones,
            **dict(step.baselines.named_buffers("model.linear")),
            **dict(step.network.scaler.named_buffers("model.networks.0.scaler")),
            **dict(step.network.trunk.named_buffers("model.networks.0.trunk")),
            **{f"best_signals.{name}": value for name, value in step.telemetry.named(self._best_telemetry).items()},
            "best_weights": self._best_weights,
        }

    def checkpoint_metadata(self) -> dict[str, object]:
        return {"plan": asdict(self._step.plan)}

    def status(self) -> str:
        return "" if self.state.best_loss is None else f"best validation loss {self.state.best_loss:.4f}"

    @torch.no_grad()
    def describe(self) -> FitDetails:
        """Returns what metrics.json says of the trained network."""
        network, data, telemetry = self._step.network, self._step.data, self.best_telemetry
        details = FitDetails()
        details["training"] = ForecastTraining(
            device=self.device.type,
            plan=asdict(self._step.plan),
            controllers=[name for name, value in self._step.config.controllers if value is True],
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
