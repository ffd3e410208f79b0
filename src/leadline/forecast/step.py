"""One training step: sample, forward, backward, update. It never asks the host anything, so it captures."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from leadline.data.features import MIRROR_SIGNS
from leadline.data.labels import FLAT, UNKNOWN, UP
from leadline.forecast.config import TrainConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan
from leadline.runtime.optimizer import AdamW

_WARM_UP_STEPS = 100


@dataclass(frozen=True)
class DeviceData:
    """The training and validation parts, held on the device. The test part never gets there."""

    features: Tensor
    resets: Tensor
    labels: Tensor
    train_events: int

    @classmethod
    def of(cls, data: Dataset, device: torch.device) -> "DeviceData":
        columns = (column[: len(data.labels)] for column in (data.features, data.resets, data.labels))
        features, resets, labels = (torch.from_numpy(column).to(device) for column in columns)
        return cls(features, resets, labels, data.split.train.stop)


def loss_sums(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Summed cross-entropy, and the number of outcomes in each sum. Both are [horizons, 2]."""
    moved = labels.abs() == UP
    known = torch.stack([moved, labels != UNKNOWN], -1).float()
    happened = torch.stack([labels == UP, labels != FLAT], -1).float()
    losses = functional.binary_cross_entropy_with_logits(logits, happened, known, reduction="none")
    return losses.sum(1).sum(0), known.sum(1).sum(0)


def weighted_loss(sums: Tensor, counts: Tensor, horizon_weights: Tensor) -> Tensor:
    return ((sums / counts.clamp(min=1)).mean(1) * horizon_weights).sum()


class Lanes:
    """Cursors that run round the training part and then round its mirror image, a window at a time."""

    def __init__(self, data: DeviceData, lanes: int, window: int) -> None:
        device = data.features.device
        self._data, self._ring = data, 2 * data.train_events
        self._offsets = torch.arange(window, device=device)
        self._signs = torch.from_numpy(MIRROR_SIGNS).to(device)
        # One cursor somewhere in each equal share of the data, and its twin in the mirror image. With both
        # in one batch, whatever the price happened to drift cancels out of the gradient.
        pairs = (lanes + 1) // 2
        starts = ((torch.arange(pairs) + torch.rand(pairs, dtype=torch.float64)) * data.train_events / pairs).long()
        self.cursors = torch.cat([starts, starts + data.train_events])[:lanes].to(device)

    def next(self) -> tuple[Tensor, Tensor, Tensor]:
        """The features, resets and labels of each lane's next window."""
        positions = (self.cursors[:, None] + self._offsets) % self._ring
        self.cursors.add_(len(self._offsets)).remainder_(self._ring)
        events, mirrored = (positions % self._data.train_events, (positions >= self._data.train_events)[..., None])
        features, labels = self._data.features[events], self._data.labels[events]
        return (
            torch.where(mirrored, features * self._signs, features),
            self._data.resets[events],  # event 0 starts a segment, so state never crosses the ring's seams
            torch.where(mirrored & (labels != UNKNOWN), -labels, labels),
        )


class TrainStep:
    def __init__(self, model: Model, data: DeviceData, plan: Plan, config: TrainConfig) -> None:
        self._model, self._config = model, config
        self._lanes = Lanes(data, plan.lanes, plan.window)
        self._carried = model.initial_state(plan.lanes)
        self.horizon_weights = model.factors.new_tensor(config.weights(model.horizons, data.train_events))
        warm_up = min(_WARM_UP_STEPS, plan.steps // 10)
        self.optimizer = AdamW(model.parameter_groups(config), steps=plan.steps, warm_up_steps=warm_up)
        self.averaged_weights = self.optimizer.weights.clone()  # these are validated and kept
        self.loss_total = model.factors.new_zeros(())  # over the finite steps since it was last zeroed

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes."""
        return {
            **{f"optimizer.{name}": tensor for name, tensor in self.optimizer.state().items()},
            **{f"lanes.{name}": tensor for name, tensor in self._carried._asdict().items()},
            "lanes.cursors": self._lanes.cursors,
            "averaged_weights": self.averaged_weights,
            "loss_total": self.loss_total,
        }

    def __call__(self) -> None:
        features, resets, labels = self._lanes.next()
        logits, state = self._model(features, resets, self._carried)
        loss = weighted_loss(*loss_sums(logits, labels), self.horizon_weights)
        # Noisy labels can push every channel of the CfC to ±1, from where no gradient brings it back.
        saturation = state.cell.mul(0.99).atanh().square().mean()
        finite = self.optimizer.minimize(loss + self._config.saturation_penalty * saturation)
        with torch.no_grad():
            # The average spans the last quarter of the updates, until that is `average_steps` of them.
            pace = (4 / (self.optimizer.updates + 3)).clamp(min=1 / self._config.average_steps)
            averaged = self.averaged_weights.lerp(self.optimizer.weights, pace)
            changes = (self.averaged_weights, averaged), (self.loss_total, self.loss_total + loss)
            for old, new in (*zip(self._carried, state, strict=True), *changes):
                torch.where(finite, new, old, out=old)
