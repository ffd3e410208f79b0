"""The temporal fusion transformer (Lim, Arik, Loeff and Pfister, 2021), with past inputs alone.

A market has no static or known future inputs, so there is no static encoder and no decoder.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.forecast.config import ModelConfig
from leadline.forecast.models.base import Trunk
from leadline.forecast.predictor import State
from leadline.nn.layers import AddAndNorm, GatedResidual, Recurrent, SlidingAttention, segment_ages

_HEADS = 4
_EMBEDDING = 8  # of one variable; at the full width, these would take most of the step


class _PerVariable(nn.Module):
    """A linear map of its own for each variable, on [variables, width, events]."""

    def __init__(self, variables: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(variables, outputs, inputs) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.randn(variables * outputs) / math.sqrt(inputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias.view(len(x), -1, 1), self.weight, x)


class _VariableSelection(nn.Module):
    def __init__(self, variables: int, width: int) -> None:
        super().__init__()
        self.embed = _PerVariable(variables, 1, _EMBEDDING)
        self.score = GatedResidual(variables * _EMBEDDING, width, variables)
        self.first, self.second = (_PerVariable(variables, _EMBEDDING, _EMBEDDING) for _ in range(2))
        self.gated = _PerVariable(variables, _EMBEDDING, 2 * _EMBEDDING)
        self.widen = nn.Linear(variables * _EMBEDDING, width)

    def embedded_and_weights(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [variables, embedding, events], and [events, variables] with a mean of 1."""
        embedded = self.embed(x.flatten(0, -2).T[:, None])
        return embedded, self.score(embedded.flatten(0, 1).T).softmax(-1) * x.shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        embedded, weights = self.embedded_and_weights(x)
        # A gated residual network for each variable. `widen` supplies its norm's scale and shift.
        hidden = embedded + functional.glu(self.gated(self.second(functional.elu(self.first(embedded)))), 1)
        hidden = hidden - hidden.mean(1, keepdim=True)
        hidden = hidden * ((hidden.square().mean(1, keepdim=True) + 1e-5).rsqrt() * weights.T[:, None])
        result: Tensor = self.widen(hidden.flatten(0, 1).T)
        return result.view(*x.shape[:-1], -1)


class TemporalFusion(Trunk):
    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        self.width = width = config.width
        self._context = config.context
        self.selection = _VariableSelection(inputs, width)
        self.recurrent = Recurrent(nn.LSTMCell, width, width)
        self.attention = SlidingAttention(width, _HEADS, config.context)
        self.enrich, self.positionwise = (GatedResidual(width, width, width) for _ in range(2))
        self.after_lstm, self.after_attention, self.after_all = (AddAndNorm(width, width) for _ in range(3))
        self.state_shapes = [(1,), self.attention.state_shape, *self.recurrent.state_shapes]
        self.floats_per_event = 14 * inputs * _EMBEDDING + 60 * width + 4 * _HEADS * (config.context + 64)

    def feature_weights(self, x: Tensor) -> Tensor:
        return self.selection.embedded_and_weights(x)[1].view_as(x)

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        age, count = segment_ages(reset, state[0], self._context)
        selected = self.selection(x)
        local, cell = self.recurrent(selected, reset, state[2:])
        local = self.after_lstm(local, selected)
        enriched = self.enrich(local)
        attended, history = self.attention(enriched, age, state[1])
        fused = self.positionwise(self.after_attention(attended, enriched))
        return self.after_all(fused, local), (count, history, *cell)
