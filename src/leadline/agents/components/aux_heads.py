"""Auxiliary heads, which predict the market's next return and regime from the trunk's features."""

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, ExtraLoss, Lesson
from leadline.training.telemetry import Gauge

REGIMES = "falling", "rising", "quiet", "ordinary", "choppy"
_LARGEST_MOVE = 5


def regime_of(net: Tensor, energy: Tensor) -> Tensor:
    """From the net move and the mean squared move of a step, each as a multiple of what is usual."""
    sideways = 2 + (energy > 0.25).long() + (energy > 1).long()
    return torch.where(net.abs() > 1, (net > 0).long(), sideways)


class AuxHeads(ExtraLoss):
    """The targets lie beside the observations in the replay, and are never among them."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.head = nn.Linear(context.width, 1 + len(REGIMES))
        self.gauges = [Gauge("aux_losses", "aux", (2,))]

    def loss(self, lesson: Lesson) -> Tensor:
        config, (moves, squares) = self.context.config, lesson.batch.moves.T
        net = (moves * config.dqn.n_step**-0.5).clamp(-_LARGEST_MOVE, _LARGEST_MOVE)
        guess, logits = torch.split(self.head(lesson.features), [1, len(REGIMES)], 1)
        likelihood = logits.log_softmax(1).gather(1, regime_of(net, squares / config.dqn.n_step)[:, None])
        losses = lesson.notes["aux"] = torch.cat([(guess - net[:, None]).square(), -likelihood], 1).mean(0)
        return config.components.aux * losses.sum()

    def watch(self, lesson: Lesson) -> None:
        self.telemetry["aux_losses"].copy_(lesson.notes["aux"])
