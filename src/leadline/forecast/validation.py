"""The validation loss that training watches.

To be quick it runs many stretches side by side, each after a run-up that warms the state. The scores in a
run's metrics do not come from here: they run every segment from its start.
"""

import torch
from torch import Tensor

from leadline.data.labels import UNKNOWN
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan
from leadline.forecast.step import DeviceData, loss_sums

_RUN_UP_EVENTS, _STRETCH_EVENTS = 1024, 7168
_MOST_STRETCHES = {"cpu": 16, "cuda": 256}


class Validation:
    def __init__(self, data: DeviceData, plan: Plan) -> None:
        self._data = data
        device = data.features.device
        events = len(data.labels) - data.train_events
        stretches = min(-(-events // _STRETCH_EVENTS), _MOST_STRETCHES[device.type])
        self._starts = data.train_events + torch.arange(stretches, device=device)[:, None] * events // stretches
        length = min(events // stretches, _STRETCH_EVENTS)
        offsets = torch.arange(-min(_RUN_UP_EVENTS, data.train_events), length, device=device)
        # No larger than a training step, which is known to fit.
        self._pieces = torch.split(offsets, max(plan.lanes * plan.window // stretches, 1))

    @torch.no_grad()
    def __call__(self, model: Model) -> tuple[Tensor, Tensor, Tensor]:
        """Summed losses of the model and of its linear path alone, and the counts. Each is [horizons, 2]."""
        state = model.initial_state(len(self._starts))
        totals = model.factors.new_zeros(3, *model.factors.shape)
        for offsets in self._pieces:
            events = self._starts + offsets
            features = self._data.features[events]
            labels = self._data.labels[events].masked_fill(offsets[:, None] < 0, UNKNOWN)
            logits, state = model(features, self._data.resets[events], state)
            totals += torch.stack([loss_sums(logits, labels)[0], *loss_sums(model.linear(features), labels)])
        return totals[0], totals[1], totals[2]
