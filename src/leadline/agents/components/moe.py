"""A mixture of experts, chosen by the market's regime."""

import math

from torch import Tensor, nn

from leadline.agents.components.base import Context, Encoder, ExtraLoss, Lesson
from leadline.training.telemetry import Gauge

_DECISIVENESS = 0.03  # a weight against each sample's entropy, without which all experts would share every regime


def balance_weight(deficit: Tensor) -> Tensor:
    return 0.05 + deficit


class Experts(Encoder, ExtraLoss):
    regime: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._count = context.config.components.experts
        self.register_buffer("regime", context.regime(), persistent=False)
        self.gate, self.experts = (
            nn.Linear(context.inputs, self._count),
            nn.Linear(context.width, self._count * context.width),
        )
        self.gauges = [Gauge("expert_shares", "moe", (self._count,))]

    def log_shares(self, observation: Tensor) -> Tensor:
        logits: Tensor = self.gate(observation * self.regime)
        return logits.log_softmax(-1)

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        each: Tensor = self.experts(features).unflatten(1, (self._count, -1)).relu()
        return (each * self.log_shares(window[:, -1]).exp()[..., None]).sum(1)

    def loss(self, lesson: Lesson) -> Tensor:
        """The deficit is the share by which the entropy of the experts' mean shares falls short of its most."""
        logs = self.log_shares(self.context.newest(lesson.batch.observation))
        shares = logs.exp()
        means = lesson.notes["expert_shares"] = shares.mean(0)
        deficit = 1 + (means * (means + 1e-9).log()).sum() / math.log(self._count)
        return balance_weight(deficit.detach()) * deficit - _DECISIVENESS * (shares * logs).sum(1).mean()

    def watch(self, lesson: Lesson) -> None:
        self.telemetry["expert_shares"].copy_(lesson.notes["expert_shares"])

    def health(self, lesson: Lesson) -> dict[str, Tensor]:
        return {"expert_use": self.telemetry["expert_shares"].min() * self._count}
