"""The default trunk, and either half of it alone."""

import torch
from torch import Tensor, nn

from leadline.forecast.config import ModelConfig
from leadline.forecast.models.base import Trunk
from leadline.forecast.predictor import State
from leadline.nn.fused import MAX_STATES, MAX_WIDTH
from leadline.nn.layers import AttentionPool, CfC, Embedding, FeatureGate, Norm, StateSpace


class SsmCfc(Trunk):
    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        self.has_ssm, self._has_cfc = config.name != "cfc", config.name != "ssm"
        self.has_skip = config.skip and self._has_cfc  # the heads then read the cell's input too
        self.width, self.state_shapes, self.floats_per_event = config.embedding or inputs, [], 4 * config.embedding
        self.supports_fused = max(inputs, config.embedding) <= MAX_WIDTH
        self.gate = FeatureGate(inputs)
        self.embedding = Embedding(inputs, config.embedding) if config.embedding else None
        self.pool: AttentionPool | None = None
        if self.has_ssm:
            self.first = StateSpace(self.width, config.width, config.state)
            self.first_norm = Norm(config.width)
            self.second = StateSpace(config.width, config.width, config.state)
            self.second_norm = Norm(config.width)
            self.pool = AttentionPool(config.width) if config.pool else None
            self.width = config.width
            self.supports_fused &= config.width <= MAX_WIDTH and config.state <= MAX_STATES
            self.state_shapes += [(config.state,), (config.state,), *[(config.width + 1,)] * config.pool]
            self.floats_per_event += 12 * (config.width + config.state)
        if self._has_cfc:
            self.cell = CfC(self.width, config.cell, longest_tau=2 * longest_span)
            self.width = config.cell + self.has_skip * self.width
            self.supports_fused &= config.cell <= MAX_WIDTH
            self.state_shapes += [(config.cell,)]
            self.floats_per_event += 4 * config.cell + 2 * self.width

    @property
    def cfc(self) -> CfC | None:
        return self.cell if self._has_cfc else None

    def cell_parameters(self) -> list[nn.Parameter]:
        return [*self.cell.w.parameters(), self.cell.r] if self._has_cfc else []

    def feature_weights(self, x: Tensor) -> Tensor:
        return self.gate.weights(x)

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        x, next_state = self.gate(x), list(state)
        x = self.embedding(x) if self.embedding else x
        if self.has_ssm:
            x, next_state[0] = self.first(x, reset, state[0])
            x, next_state[1] = self.second(self.first_norm(x), reset, state[1])
            x = self.second_norm(x)
        if self.pool:
            pooled, next_state[2] = self.pool(x, reset, state[2])
            x = x + pooled
        if self._has_cfc:
            hidden, next_state[-1] = self.cell(x, reset, state[-1])
            x = torch.cat([hidden, x], -1) if self.has_skip else hidden
        return x, tuple(next_state)

    def fused(self, x: Tensor, reset: Tensor, state: State, fused_dtype: torch.dtype) -> tuple[Tensor, State]:
        """Runs the same pass by the kernels of `nn.fused`, if its sizes allow. The result is [batch * steps, width]."""
        from leadline.nn.fused import cell, embedding, gate, pool, state_space

        x, next_state = gate.feature_gate(self.gate, x.flatten(0, 1), fused_dtype), list(state)
        x = embedding.embed(self.embedding, x) if self.embedding else x
        if self.has_ssm:
            x, next_state[0] = state_space.state_space_with_norm(self.first, self.first_norm, x, reset, state[0])
            x, next_state[1] = state_space.state_space_with_norm(self.second, self.second_norm, x, reset, state[1])
        if self.pool:
            x, next_state[2] = pool.add_attention_pool(self.pool, x, reset, state[2])
        if self._has_cfc:
            x, next_state[-1] = cell.cfc_layer(self.cell, x, reset, state[-1], skips=self.has_skip)
        return x, tuple(next_state)
