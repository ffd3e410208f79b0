"""Bootstrapped heads (Osband and others, 2016 and 2018). Where they disagree, the agent explores, and trades small."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Context, ExtraLoss, Lesson
from leadline.agents.networks.q_network import chosen
from leadline.training.telemetry import Gauge

_MASKS = 1021  # a prime, so that a lane's rows do not all get the same


class Ensemble(ExtraLoss):
    masks: Tensor
    sizes: Tensor
    prior: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._config = context.config.components
        self._shape = *context.exists().shape, self._config.heads
        self.heads = nn.Linear(context.width, torch.Size(self._shape).numel())
        # A fixed random term, which a head can cancel only where it has data.
        self.register_buffer("prior", torch.randn(self.heads.out_features, context.inputs) * 0.3 / context.inputs**0.5)
        self.register_buffer("masks", 2.0 * torch.randint(2, (_MASKS, 1, self._config.heads)))
        self.register_buffer("sizes", torch.zeros(self._shape[:2]), persistent=False)
        if context.trades:
            self.sizes[1, :3] = torch.tensor([0, 0.5, 1])
        self.gauges = [Gauge("disagreement", "ensemble")]

    def values(self, features: Tensor, stacked: Tensor) -> Tensor:
        """[batch, branches, choices, heads]"""
        flat: Tensor = self.heads(features) + functional.linear(self.context.newest(stacked), self.prior)
        return torch.unflatten(flat, 1, self._shape)

    def advise(self, scores: Tensor, features: Tensor, stacked: Tensor, *, exploring: bool) -> Tensor:
        doubt = self.values(features, stacked).std(-1)
        if exploring:
            return scores + self._config.optimism * doubt
        return torch.addcmul(scores, doubt[:, :1].mean(2, keepdim=True), self.sizes, value=-self._config.shrink)

    def loss(self, lesson: Lesson) -> Tensor:
        """Each head learns from its own half of the replay, and from its own later values."""
        batch = lesson.batch
        with torch.no_grad():
            later = chosen(lesson.twins[self].values(lesson.later_features, batch.later), lesson.later_actions)
            goal = batch.returns[:, None, None] + batch.discounts[:, None, None] * later.mean(1, keepdim=True)
            weights = self.masks[batch.places % _MASKS] * lesson.weights[:, None, None]
        taken = lesson.notes["heads"] = chosen(self.values(lesson.features, batch.observation), batch.actions)
        return ((taken - goal).square() * weights).mean()

    def watch(self, lesson: Lesson) -> None:
        self.telemetry["disagreement"].copy_(lesson.notes["heads"].std(-1).mean())
