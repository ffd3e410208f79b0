"""TLOB (Berti and Kasneci, 2025): bilinear normalisation, then attention over time and over levels by turns.

The paper normalises and mixes a whole window, for one forecast at its end. Here every event has a forecast, so
time is normalised by running means, and the levels attend to each other within one event.
"""

import math

import torch
from torch import Tensor, nn

from leadline.data.market import LEVELS
from leadline.forecast.config import ModelConfig
from leadline.forecast.models.base import Trunk, level_sides
from leadline.forecast.predictor import State
from leadline.nn.layers import SlidingAttention, segment_ages
from leadline.nn.scan import gated_scan

_BLOCKS = 4
_MIN_VARIANCE = 0.01  # a price that stood still for a while would otherwise be rounding noise, magnified


class _BilinearNorm(nn.Module):
    """A learned mix of each input's z-score over recent time and its z-score among the event's inputs."""

    def __init__(self, inputs: int, memory_events: int) -> None:
        super().__init__()
        self._decay_logit = math.log(memory_events)
        self.across = nn.LayerNorm(inputs)
        self.scale, self.shift = nn.Parameter(torch.ones(inputs)), nn.Parameter(torch.zeros(inputs))
        self.log_mix = nn.Parameter(torch.full((2,), math.log(0.5)))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        powers = torch.cat([x, x.square(), torch.ones_like(x[..., :1])], -1)
        sums = gated_scan(torch.full_like(powers, self._decay_logit), powers, reset, state)
        mean, square = (sums[..., :-1] / sums[..., -1:]).chunk(2, -1)
        along = (x - mean) * (square - mean.square() + _MIN_VARIANCE).rsqrt() * self.scale + self.shift
        mix = self.log_mix.exp()
        return mix[0] * along + mix[1] * self.across(x), sums[:, -1]


def _mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class _Block(nn.Module):
    def __init__(self, width: int, context: int) -> None:
        super().__init__()
        self.time_norm, self.time_mlp = nn.LayerNorm(LEVELS * width), _mlp(LEVELS * width)
        self.over_time = SlidingAttention(LEVELS * width, 1, context)
        self.level_norm, self.level_mlp = nn.LayerNorm(width), _mlp(width)
        self.over_levels = nn.Linear(width, 3 * width, bias=False)

    def forward(self, x: Tensor, age: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """`x` is [batch, steps, levels, width]. Over time, a token is a whole book."""
        books = x.flatten(2)
        attended, history = self.over_time(self.time_norm(books), age, history)
        books = books + attended
        x = (books + self.time_mlp(books)).view_as(x)
        query, key, value = self.over_levels(self.level_norm(x)).chunk(3, -1)
        x = x + (query @ key.mT / math.sqrt(x.shape[-1])).softmax(-1) @ value
        return x + self.level_mlp(x), history


class Tlob(Trunk):
    reads_levels = True

    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        self.width, self._context = LEVELS * config.width, config.context
        self.normalise = _BilinearNorm(inputs, config.context)
        self.embed = nn.Linear(inputs // LEVELS, config.width)
        self.level_position = nn.Parameter(0.1 * torch.randn(self.width))
        self.blocks = nn.ModuleList(_Block(config.width, config.context) for _ in range(_BLOCKS))
        self.norm = nn.LayerNorm(self.width)
        self.state_shapes = [(1,), (2 * inputs + 1,), *[(config.context - 1, 2 * self.width)] * _BLOCKS]
        self.floats_per_event = 20 * inputs + _BLOCKS * (40 * self.width + 3 * (config.context + 64 + LEVELS**2))

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        age, count = segment_ages(reset, state[0], self._context)
        x, sums = self.normalise(level_sides(x).flatten(2), reset, state[1])
        x = self.embed(x.unflatten(2, (LEVELS, -1))) + self.level_position.view(LEVELS, -1)
        next_state = [count, sums]
        for block, history in zip(self.blocks, state[2:], strict=True):
            x, history = block(x, age, history)
            next_state.append(history)
        return self.norm(x.flatten(2)), tuple(next_state)
