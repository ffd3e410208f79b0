"""The validation loss that training watches.

To be quick it runs many stretches side by side, each after a run-up that warms the state. The scores in a
run's metrics do not come from here: they run every segment from its start.
"""

import numpy as np
import torch
from torch import Tensor

from leadline.features.labels import UNKNOWN
from leadline.forecast.dataset import Dataset
from leadline.forecast.model import ForecastModel
from leadline.forecast.plan import RUN_UP_EVENTS, STRETCH_EVENTS, TrainingPlan, stretch_count
from leadline.forecast.step import loss_sums
from leadline.nn.heads import ForwardOptions


class ValidationLoss:
    def __init__(self, data: Dataset, plan: TrainingPlan, device: torch.device, operands: torch.dtype | None) -> None:
        self._options = ForwardOptions(operands=operands)
        part, stretches = data.split.validation, stretch_count(data, device)
        length = part.stop - part.start
        offsets = np.arange(-min(RUN_UP_EVENTS, part.start), min(length // stretches, STRETCH_EVENTS))
        events = part.start + np.arange(stretches)[:, None] * length // stretches + offsets
        labels = np.where(offsets[:, None] < 0, np.int8(UNKNOWN), data.labels[events])
        columns = (torch.from_numpy(own).to(device) for own in (data.features[events], data.resets[events], labels))
        # No larger than a training step, which is known to fit.
        steps = max(plan.lanes * plan.window // stretches, 1)
        self._stretches, self._pieces = (
            stretches,
            list(zip(*(torch.split(own, steps, 1) for own in columns), strict=True)),
        )

    @torch.no_grad()
    def __call__(self, model: ForecastModel) -> tuple[Tensor, Tensor, Tensor]:
        """Summed losses of the model and of its linear path alone, and the counts. Each is [horizons, 2]."""
        state = model.initial_state(self._stretches)
        totals = model.factors.new_zeros(3, *model.factors.shape)
        for features, resets, labels in self._pieces:
            features = features.contiguous()
            logits, state = model(features, resets, state, self._options)
            totals += torch.stack([loss_sums(logits, labels)[0], *loss_sums(model.linear(features), labels)])
        return totals[0], totals[1], totals[2]
