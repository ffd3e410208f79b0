"""One training step: sample, forward, backward, update, control. It never waits for the host, so it captures."""

import torch
from torch import Tensor
from torch.nn import functional

from leadline.features.labels import FLAT, UNKNOWN, UP
from leadline.forecast.baselines import UP_OUTPUT, Baselines
from leadline.forecast.config import ForecastConfig
from leadline.forecast.controllers import make_controllers
from leadline.forecast.controllers.base import Batch, jitter
from leadline.forecast.dataset import Dataset
from leadline.forecast.models import Network
from leadline.forecast.predictor import State
from leadline.forecast.training.batches import BatchSampler
from leadline.forecast.training.plan import TrainingPlan, operand_type
from leadline.nn.heads import ForwardOptions
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import CLOSED_LOOP, OPEN_LOOP, Gauge, Telemetry, TelemetryBuffer

_WARM_UP_STEPS = 100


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


def horizon_losses(sums: Tensor, counts: Tensor) -> Tensor:
    return (sums / counts.clamp(min=1)).mean(1)


class TrainStep:
    """Trains the network's residual logits on one batch per call."""

    def __init__(
        self, network: Network, baselines: Baselines, data: Dataset, plan: TrainingPlan, config: ForecastConfig
    ) -> None:
        device, train = baselines.device, config.train
        self._network, self._baselines, self._config = network, baselines, train
        self.operands = operand_type(network, plan, config, device)
        self.sampler = BatchSampler(data, plan, device)
        self._recurrent_state = network.initial_state(plan.lanes)
        self._horizon_weights = baselines.bias.new_tensor(train.weights(data.spans, data.split.train.stop))
        warm_up = min(_WARM_UP_STEPS, plan.steps // 10)
        self.optimizer = AdamW(network.parameter_groups(train), steps=plan.steps, warm_up_steps=warm_up, clip_norm=1.0)
        self.averaged_weights = self.optimizer.weights.clone()  # these are validated and kept

        spans = list(data.spans.values())
        self.controllers = make_controllers(config.controllers, spans, network, self.optimizer, self.averaged_weights)
        self._measures_jitter = any(controller.reads_jitter for controller in self.controllers)
        gauges = [
            *(Gauge(name, "step") for name in ("train_loss", "gradient_norm", "learning_rate", "skipped_steps")),
            Gauge("lifetime_updates", "step", resets="never", logged=False),
            Gauge("horizon_loss", "step", (len(spans),), pace=OPEN_LOOP),
        ]
        if self._measures_jitter:
            gauges.append(Gauge("jitter", "step", (len(spans),), pace=CLOSED_LOOP))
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
        telemetry, optimizer = self.telemetry, self.optimizer
        values_before = telemetry.values.clone()
        snapshot = telemetry.named(values_before)  # the loss is made from this copy, since the gauges will change
        features, resets, labels = self.sampler.next()
        options = ForwardOptions(operands=self.operands)
        for controller in self.controllers:
            options = controller.adjust_forward(options, snapshot)
        residual_logits, state = self._network(features, resets, self._recurrent_state, options)
        logits = self._baselines(features) + residual_logits

        sums, counts = loss_sums(logits, labels)
        adjusted = losses = horizon_losses(sums, counts)
        batch = Batch(labels, resets, state, counts.amin(1) > 0)
        if self._measures_jitter:
            batch.jitter, has_pairs = jitter(logits[..., UP_OUTPUT].sigmoid(), batch.neighbours)
        for controller in self.controllers:
            adjusted = controller.adjust_losses(adjusted, snapshot, batch)
        objective = self.weighted(adjusted)
        if self._network.trunk.cfc:
            # Noisy labels can push every channel of the CfC to ±1, from where no gradient brings it back.
            objective = objective + self._config.saturation_penalty * state[-1].mul(0.99).atanh().square().mean()
        telemetry["learning_rate"].copy_(optimizer.schedule() * self._config.learning_rate)
        for controller in self.controllers:
            controller.before_optimizer_step(telemetry)
        finite = optimizer.minimize(objective)

        with torch.no_grad():
            self._carry_over(state, finite)
            self._measure(losses, batch.has_outcomes)
            if batch.jitter is not None:
                telemetry.observe("jitter", batch.jitter, has_pairs)
            for controller in self.controllers:
                controller.update(telemetry, batch, finite)
            torch.where(finite, telemetry.values, values_before, out=telemetry.values)
            self.telemetry_buffer.record()

    def _carry_over(self, state: State, finite: Tensor) -> None:
        # The average spans the last quarter of the updates, until that is `average_steps` of them.
        rate = (4 / (self.optimizer.updates + 3)).clamp(min=1 / self._config.average_steps)
        averaged = self.averaged_weights.lerp(self.optimizer.weights, rate)
        for old, new in (*zip(self._recurrent_state, state, strict=True), (self.averaged_weights, averaged)):
            torch.where(finite, new, old, out=old)

    def _measure(self, losses: Tensor, has_outcomes: Tensor) -> None:
        telemetry = self.telemetry
        telemetry["train_loss"].copy_(self.weighted(losses))
        telemetry["gradient_norm"].copy_(self.optimizer.gradient_norm)
        telemetry["skipped_steps"].copy_(self.optimizer.skipped)
        telemetry["lifetime_updates"].add_(1)
        telemetry.observe("horizon_loss", losses, has_outcomes)
