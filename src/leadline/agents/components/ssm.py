"""A state-space memory over the last decisions."""

import math

import torch
from torch import Tensor

from leadline.agents.components.base import Context, Encoder
from leadline.nn.layers import StateSpace

_STATE = 16


class Memory(Encoder):
    """It starts afresh on each window, so a replayed state is never stale."""

    stage = "time"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.layer = StateSpace(context.width, context.width, _STATE)
        self.layer.w_a.bias.data = torch.linspace(0, math.log(context.history), _STATE)
        # The state is a running mean, in which one decision would otherwise start out too faint to be found.
        self.layer.w_b.weight.data *= context.history

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        never = torch.zeros_like(features[..., 0], dtype=torch.bool)
        remembered: Tensor = self.layer(features, never, features.new_zeros(len(features), _STATE))[0]
        return features + remembered
