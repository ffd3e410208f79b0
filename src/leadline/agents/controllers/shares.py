"""The shares of C51, IQN and the ensemble in the loss."""

import torch
from torch import Tensor

from leadline.agents.components.base import Context, ExtraLoss, Lesson
from leadline.training.telemetry import OPEN_LOOP, Gauge

_LOSSES = "Q", "iqn", "ensemble"


def flatness(variance: Tensor, noise: Tensor) -> Tensor:
    return (variance / noise.square().clamp(min=1e-12)).clamp(0, 1)


def loss_shares(flat: Tensor) -> Tensor:
    """All 1 while the choices' values stand out of the noise. Until then, doubt counts for more than tails."""
    shares = torch.stack([torch.ones_like(flat), (1 + flat) / 2, 2 - flat])
    return shares / shares.mean()


class LossShares(ExtraLoss):
    rank = 1
    exists: Tensor

    @classmethod
    def applies(cls, context: Context) -> bool:
        return bool(set(_LOSSES) & set(context.config.agent.components))

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("exists", context.exists() / context.exists().sum(1, keepdim=True), persistent=False)
        self.gauges = [Gauge("flatness", "shares", pace=OPEN_LOOP), Gauge("loss_shares", "shares", (3,), initial=1)]

    def loss(self, lesson: Lesson) -> Tensor:
        extras = zip(_LOSSES, self.telemetry["loss_shares"] - 1, strict=True)
        return torch.stack([extra * lesson.losses[name] for name, extra in extras if name in lesson.losses]).sum()

    def watch(self, lesson: Lesson) -> None:
        centred = lesson.values - (lesson.values * self.exists).sum(-1, keepdim=True)
        variances = (centred.square() * self.exists).sum(-1).mean(0)
        self.telemetry.observe("flatness", flatness(variances, self.telemetry["noise_scale"]).mean(), lesson.finite)
        self.telemetry["loss_shares"].copy_(loss_shares(self.telemetry["flatness"]))
