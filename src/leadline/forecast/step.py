"""One training step: sample, forward, backward, update, control. It never asks the host anything, so it captures."""

import torch
from torch import Tensor
from torch.nn import functional

from leadline.features.labels import FLAT, UNKNOWN, UP
from leadline.forecast.baselines import RISE
from leadline.forecast.batches import BatchSampler
from leadline.forecast.config import ForecastConfig
from leadline.forecast.controllers.horizons import Balance, Smoothness, Uncertainty, jitter
from leadline.forecast.controllers.routing import Routing
from leadline.forecast.dataset import Dataset
from leadline.forecast.model import ForecastModel
from leadline.forecast.models.base import State
from leadline.forecast.plan import TrainingPlan, operand_type
from leadline.nn.heads import ForwardOptions
from leadline.training.optimizer import AdamW
from leadline.training.telemetry import CLOSED_LOOP, OPEN_LOOP, Gauge, Telemetry
from leadline.training.telemetry_log import TelemetryBuffer

_WARM_UP_STEPS = 100


def loss_sums(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Summed cross-entropy, and the number of outcomes in each sum. Both are [horizons, 2]."""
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
    """The controllers act on what the earlier steps measured, and then take in this one."""

    def __init__(self, model: ForecastModel, data: Dataset, plan: TrainingPlan, config: ForecastConfig) -> None:
        (network,), train, chosen = model.networks, config.train, config.controllers
        self._model, self._config, self._has_cfc = model, train, network.trunk.cfc is not None
        self.operands = operand_type(network, plan, config, model.device)
        self.lanes = BatchSampler(data, plan, model.device)
        self._carried = model.initial_state(plan.lanes)
        self._horizon_weights = model.factors.new_tensor(train.weights(data.spans, data.split.train.stop))
        warm_up = min(_WARM_UP_STEPS, plan.steps // 10)
        self.optimizer = optimizer = AdamW(
            network.parameter_groups(train), steps=plan.steps, warm_up_steps=warm_up, clip_norm=1.0
        )
        self.averaged_weights = optimizer.weights.clone()  # these are validated and kept

        spans = list(data.spans.values())
        self._controllers: list[Uncertainty | Balance | Smoothness] = [
            *([Uncertainty(len(spans))] if chosen.uncertainty else []),
            *([Balance(len(spans))] if chosen.balance else []),
            *([Smoothness(spans, chosen.smoothness_amplitude, model.device)] if chosen.smoothness else []),
        ]
        self._routing = Routing(network, optimizer, self.averaged_weights, chosen.route_at) if chosen.routing else None
        gauges = [
            *(Gauge(name, "step") for name in ("train_loss", "gradient_norm", "learning_rate", "skipped_steps")),
            Gauge("lifetime_updates", "step", resets="never", logged=False),
            Gauge("horizon_loss", "step", (len(spans),), pace=OPEN_LOOP),
            *(
                [Gauge("jitter", "step", (len(spans),), pace=CLOSED_LOOP)]
                if chosen.smoothness or chosen.routing
                else []
            ),
            *(gauge for own in (*self._controllers, self._routing) if own for gauge in own.gauges),
        ]
        self.telemetry = Telemetry(gauges, model.device)
        self.telemetry_buffer = TelemetryBuffer(
            self.telemetry, optimizer.updates, [optimizer.skipped, optimizer.longest_streak]
        )

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes and a later step reads."""
        return {
            **{f"optimizer.{name}": tensor for name, tensor in self.optimizer.state().items()},
            **{f"lanes.state.{index}": tensor for index, tensor in enumerate(self._carried)},
            "lanes.starts": self.lanes.starts,
            "lanes.taken": self.lanes.taken,
            "averaged_weights": self.averaged_weights,
            **{f"signals.{name}": tensor for name, tensor in self.telemetry.named(self.telemetry.values).items()},
        }

    def weighted(self, losses: Tensor) -> Tensor:
        """One loss from the horizons' own."""
        return (losses * self._horizon_weights).sum()

    def __call__(self) -> None:
        telemetry, routing, optimizer = self.telemetry, self._routing, self.optimizer
        bus_before = telemetry.values.clone()
        settled = telemetry.named(bus_before)  # the loss is made from these, since the bus itself is about to change
        features, resets, labels = self.lanes.next()
        options = ForwardOptions(
            settled.get("trunk_gain"), routing.skip_mask(telemetry) if routing else None, self.operands
        )
        logits, state = self._model(features, resets, self._carried, options)

        sums, counts = loss_sums(logits, labels)
        terms = losses = horizon_losses(sums, counts)
        if "loss_weight" in telemetry:
            terms = terms * settled["loss_weight"]
        if "jitter" in telemetry:
            joined = ~resets[:, 1:, None]
            jumps, any_pairs = jitter(logits[..., RISE].sigmoid(), joined)
            terms = terms + settled["smoothness"] * jumps if "smoothness" in telemetry else terms
        objective = self.weighted(terms)
        if self._has_cfc:
            # Noisy labels can push every channel of the CfC to ±1, from where no gradient brings it back.
            objective = objective + self._config.saturation_penalty * state[-1].mul(0.99).atanh().square().mean()
        telemetry["learning_rate"].copy_(optimizer.schedule() * self._config.learning_rate)
        taus_before = routing.before_update(telemetry) if routing else None
        finite = optimizer.minimize(objective)

        with torch.no_grad():
            self._carry(state, finite)
            present = counts.amin(1) > 0
            self._measure(losses, present)
            if "jitter" in telemetry:
                telemetry.observe("jitter", jumps, any_pairs)
            for controller in self._controllers:
                controller.update(telemetry, present)
            if routing and taus_before:
                routing.update(telemetry, taus_before, state[-1], labels, joined, finite)
            torch.where(finite, telemetry.values, bus_before, out=telemetry.values)
            self.telemetry_buffer.record()

    def _carry(self, state: State, finite: Tensor) -> None:
        # The average spans the last quarter of the updates, until that is `average_steps` of them.
        pace = (4 / (self.optimizer.updates + 3)).clamp(min=1 / self._config.average_steps)
        averaged = self.averaged_weights.lerp(self.optimizer.weights, pace)
        for old, new in (*zip(self._carried, state, strict=True), (self.averaged_weights, averaged)):
            torch.where(finite, new, old, out=old)

    def _measure(self, losses: Tensor, present: Tensor) -> None:
        telemetry = self.telemetry
        telemetry["train_loss"].copy_(self.weighted(losses))
        telemetry["gradient_norm"].copy_(self.optimizer.gradient_norm)
        telemetry["skipped_steps"].copy_(self.optimizer.skipped)
        telemetry["lifetime_updates"].add_(1)
        telemetry.observe("horizon_loss", losses, present)
