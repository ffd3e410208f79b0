"""A reward for surprise: the error of a model that predicts the later observation."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, ExtraLoss, Lesson, ReplayTransform
from leadline.agents.replay import Batch
from leadline.training.telemetry import Gauge

_MAX_SURPRISE = 10  # times the batch's mean


class Curiosity(ReplayTransform, ExtraLoss):
    """The reward is worked out at each draw, so it fades from a transition as that becomes known."""

    fades_by = 0.7
    choices: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        inputs, width = context.inputs + context.exists().numel(), context.width
        self.model = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, context.inputs))
        self.register_buffer("choices", torch.arange(max(context.branches)), persistent=False)
        self.gauges = [Gauge("surprise", "curiosity")]

    def errors(self, batch: Batch) -> Tensor:
        newest, taken = self.context.newest, (batch.actions[..., None] == self.choices).flatten(1)
        guess: Tensor = self.model(torch.cat([newest(batch.observation), taken], 1))
        return (guess - newest(batch.later)).square().mean(1)

    def transform(self, batch: Batch) -> Batch:
        errors = self.errors(batch)
        weight = self.context.config.components.curiosity * (1 - self.telemetry["progress"] / self.fades_by).clamp(
            min=0
        )
        surprise = (errors / (errors.mean() + 1e-12)).clamp_(max=_MAX_SURPRISE)
        return batch._replace(returns=torch.addcmul(batch.returns, surprise, weight))

    def loss(self, lesson: Lesson) -> Tensor:
        return self.errors(lesson.batch).mean()

    def watch(self, lesson: Lesson) -> None:
        self.telemetry["surprise"].copy_(lesson.losses["curiosity"])
