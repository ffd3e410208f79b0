"""How much each branch matters, learned from the market's regime. The branches' errors are weighted by it."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, ExtraLoss, Lesson
from leadline.training.telemetry import Gauge

_FLOOR = 0.25  # of a branch's usual weight, so that it can find out when it starts to matter


class RegimeGate(ExtraLoss):
    """A branch matters by the range of its choices' values. Trained on the weighted errors, a gate would only
    favour the easiest branch.
    """

    regime: Tensor
    absent: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gate = nn.Linear(context.inputs, len(context.branches))
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)
        self.register_buffer("regime", context.regime(), persistent=False)
        self.register_buffer("absent", context.exists().log(), persistent=False)
        self.gauges = [Gauge("branch_importance", "regime-gate", (len(context.branches),))]

    def log_importance(self, stacked: Tensor) -> Tensor:
        logits: Tensor = self.gate(self.context.newest(stacked) * self.regime)
        return logits.log_softmax(-1)

    def loss(self, lesson: Lesson) -> Tensor:
        logs, values = self.log_importance(lesson.batch.observation), lesson.values.detach()
        with torch.no_grad():
            stakes = (values + self.absent).amax(-1) - (values - self.absent).amin(-1) + 1e-9
            importance = lesson.notes["importance"] = logs.exp()
            extra = (1 - _FLOOR) * (importance * logs.shape[1] - 1) * lesson.weights[:, None]
        return (extra * lesson.errors).mean() - (stakes / stakes.sum(1, keepdim=True) * logs).sum(1).mean()

    def watch(self, lesson: Lesson) -> None:
        self.telemetry["branch_importance"].copy_(lesson.notes["importance"].mean(0))
