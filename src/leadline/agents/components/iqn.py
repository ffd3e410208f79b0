"""An implicit quantile head (Dabney and others, 2018), so that the agent can act on CVaR."""

import math

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Context, ExtraLoss, Lesson
from leadline.agents.networks.q_network import chosen
from leadline.training.telemetry import Gauge

REPORTED = 0.05, 0.25, 0.5, 0.75, 0.95
_WAVES, _DRAWS, _GRID = 32, 16, 64


def pinball(guesses: Tensor, levels: Tensor, outcomes: Tensor) -> Tensor:
    """For each sample. `guesses` is [batch, branches, levels], and `outcomes` is [batch, draws]."""
    misses = outcomes[:, None, None] - guesses[..., None]
    return (misses * (levels[:, None] - (misses < 0).float())).mean((1, 2, 3))


class Quantiles(ExtraLoss):
    cvar_level: Tensor
    reported: Tensor
    waves: Tensor
    grid: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._shape = context.exists().shape
        self.embed, self.head = nn.Linear(_WAVES, context.width), nn.Linear(context.width, self._shape.numel())
        self.register_buffer("cvar_level", torch.tensor(context.config.components.cvar))
        self.register_buffer("reported", torch.tensor(REPORTED))
        self.register_buffer("waves", math.pi * torch.arange(_WAVES), persistent=False)
        self.register_buffer("grid", (torch.arange(_GRID) + 0.5) / _GRID, persistent=False)
        self.gauges = [Gauge("return_quantiles", "iqn", (len(REPORTED),))]

    def _embedded(self, levels: Tensor) -> Tensor:
        return torch.relu(self.embed((levels[..., None] * self.waves).cos()))

    def quantiles(self, features: Tensor, levels: Tensor) -> Tensor:
        """[batch, branches, choices, levels]"""
        flat: Tensor = self.head(features[:, None] * self._embedded(levels))
        return torch.unflatten(flat.mT, 1, self._shape)

    def advise(self, scores: Tensor, features: Tensor, stacked: Tensor, *, exploring: bool) -> Tensor:
        """Adds the CVaR less the mean. The head is linear, so a mean of quantiles needs only the mean embedding."""
        under, whole = self._embedded(torch.stack([self.grid * self.cvar_level, self.grid])).mean(1)
        return scores + torch.mm(features * (under - whole), self.head.weight.T).view_as(scores)

    def loss(self, lesson: Lesson) -> Tensor:
        batch, step = lesson.batch, _GRID // _DRAWS
        # One draw in each sixteenth, so that no batch misses a tail.
        levels, later_levels = (self.grid[::step] - self.grid[0]) + self.grid.new_empty(2, _DRAWS).uniform_() / _DRAWS
        with torch.no_grad():
            later = lesson.twins[self].quantiles(lesson.later_features, later_levels)
            outcomes = batch.returns[:, None] + batch.discounts[:, None] * chosen(later, lesson.later_actions).mean(1)
        guesses = chosen(self.quantiles(lesson.features, torch.cat([levels, self.reported])), batch.actions)
        lesson.notes["quantiles"], lesson.notes["outcomes"] = guesses[..., _DRAWS:], outcomes
        return (pinball(guesses[..., :_DRAWS], levels, outcomes) * lesson.weights).mean()

    def watch(self, lesson: Lesson) -> None:
        self.telemetry["return_quantiles"].copy_(lesson.notes["quantiles"].mean((0, 1)))
