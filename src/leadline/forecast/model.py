"""The forecaster's network, added to its linear path."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from leadline.data.features import FeatureSet
from leadline.data.labels import Horizon
from leadline.forecast.config import ModelConfig, TrainConfig
from leadline.forecast.linear import LinearPath
from leadline.nn.layers import AttentionPool, CfC, FeatureGate, GatedHeads, StateSpace
from leadline.runtime.optimizer import Group


class State(NamedTuple):
    """All that the model remembers, each part [lanes, channels]."""

    first: Tensor
    second: Tensor
    pool: Tensor
    cell: Tensor


class Model(nn.Module):
    """`(features, reset, state) -> (logits, state)`. Where a sequence is cut never changes its forecasts.

    `features` is [lanes, steps, features] and unscaled, `reset` marks each segment's first event, and the logits are
    [lanes, steps, horizons, 2].
    """

    factors: Tensor  # [horizons, 2]: how much of the network's term is used; 1 until training ends

    def __init__(self, config: ModelConfig, features: FeatureSet, spans: Mapping[Horizon, int]) -> None:
        """`spans` gives each horizon's length in events."""
        super().__init__()
        self.config, self.features, self.spans = config, features, dict(spans)
        self.linear = LinearPath(features, len(spans))
        self.gate = FeatureGate(len(features))
        self.first = StateSpace(len(features), config.width, config.state)
        self.first_norm = nn.LayerNorm(config.width)
        self.second = StateSpace(config.width, config.width, config.state)
        self.second_norm = nn.LayerNorm(config.width)
        self.pool = AttentionPool(config.width)
        self.cell = CfC(config.width, config.cell, longest_tau=2 * max(spans.values()))
        self.heads = GatedHeads(config.cell, config.head, len(spans), outputs=2)
        self.register_buffer("factors", torch.ones(len(spans), 2))

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        return tuple(self.spans)

    @property
    def device(self) -> torch.device:
        return self.factors.device

    def initial_state(self, lanes: int) -> State:
        sizes = self.config.state, self.config.state, self.config.width + 1, self.config.cell
        return State(*(self.factors.new_zeros(lanes, size) for size in sizes))

    def network(self, features: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        """The network's term of the logits."""
        x, first = self.first(self.gate(self.linear.scale(features)), reset, state.first)
        x, second = self.second(self.first_norm(x), reset, state.second)
        x = self.second_norm(x)
        pooled, pool = self.pool(x, reset, state.pool)
        h, cell = self.cell(x + pooled, reset, state.cell)
        return self.heads(h), State(first, second, pool, cell)

    def combine(self, features: Tensor, term: Tensor) -> Tensor:
        return torch.addcmul(self.linear(features), self.factors, term)

    def forward(self, features: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        term, state = self.network(features, reset, state)
        return self.combine(features, term), state

    def parameter_groups(self, config: TrainConfig) -> list[Group]:
        trunk = self.gate, self.first, self.first_norm, self.second, self.second_norm, self.pool
        top = [*self.cell.w.parameters(), self.cell.r, *self.heads.parameters()]
        return [
            Group(
                [p for layer in trunk for p in layer.parameters()], config.ssm_learning_rate, config.weight_decay, 1.0
            ),
            Group(top, config.learning_rate, config.weight_decay),
            Group([self.cell.log_tau], config.learning_rate / 10),
        ]
