"""One training step: sample, forward, backward, update. It never asks the host anything, so it captures."""

import torch
from torch import Tensor
from torch.nn import functional

from leadline.data.labels import FLAT, UNKNOWN, UP
from leadline.forecast.config import TrainConfig
from leadline.forecast.dataset import Dataset
from leadline.forecast.lanes import Lanes
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan
from leadline.runtime.optimizer import AdamW

_WARM_UP_STEPS = 100


def loss_sums(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Summed cross-entropy, and the number of outcomes in each sum. Both are [horizons, 2]."""
    moved = labels.abs() == UP
    known = torch.stack([moved, labels != UNKNOWN], -1).float()
    happened = torch.stack([labels == UP, labels != FLAT], -1).float()
    losses = functional.binary_cross_entropy_with_logits(logits, happened, known, reduction="none")
    return losses.sum(1).sum(0), known.sum(1).sum(0)


def weighted_loss(sums: Tensor, counts: Tensor, horizon_weights: Tensor) -> Tensor:
    return ((sums / counts.clamp(min=1)).mean(1) * horizon_weights).sum()


class TrainStep:
    def __init__(self, model: Model, data: Dataset, plan: Plan, config: TrainConfig) -> None:
        self._model, self._config = model, config
        self.lanes = Lanes(data, plan, model.device)
        self._carried = model.initial_state(plan.lanes)
        self.horizon_weights = model.factors.new_tensor(config.weights(data.spans, data.split.train.stop))
        warm_up = min(_WARM_UP_STEPS, plan.steps // 10)
        self.optimizer = AdamW(model.parameter_groups(config), steps=plan.steps, warm_up_steps=warm_up)
        self.averaged_weights = self.optimizer.weights.clone()  # these are validated and kept
        self.loss_total = model.factors.new_zeros(())  # over the finite steps since it was last zeroed

    def state(self) -> dict[str, Tensor]:
        """Every tensor that a step changes."""
        return {
            **{f"optimizer.{name}": tensor for name, tensor in self.optimizer.state().items()},
            **{f"lanes.{name}": tensor for name, tensor in self._carried._asdict().items()},
            "lanes.starts": self.lanes.starts,
            "lanes.taken": self.lanes.taken,
            "averaged_weights": self.averaged_weights,
            "loss_total": self.loss_total,
        }

    def __call__(self) -> None:
        features, resets, labels = self.lanes.next()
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
