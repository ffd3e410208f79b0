"""The trunk, which is the part of a network between its scaler and its heads: the base class, and the GRU."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from leadline.forecast.config import ModelConfig
from leadline.forecast.predictor import State
from leadline.nn.layers import CfC, Embedding, Recurrent


class Trunk(nn.Module):
    """`(x, reset, state) -> (hidden, state)`. `x` is [batch, steps, inputs], scaled, and a fresh state is all zeros."""

    reads_levels: ClassVar[bool] = False  # the book's levels, in place of the features
    is_capturable: ClassVar[bool] = True  # in a CUDA graph, which needs a pass that never waits for the host
    width: int  # of `hidden`
    state_shapes: list[tuple[int, ...]]  # of one sequence's state
    floats_per_event: int  # activations and their gradients, at the peak of a training step

    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__()

    @property
    def cfc(self) -> CfC | None:
        """The cell that gives `hidden`, or its first channels, if it is a CfC. Its state is then the last part."""
        return None

    def cell_parameters(self) -> list[nn.Parameter]:
        """Returns the recurrent cell's weights, which learn at the heads' rate."""
        return [weight for layer in self.modules() if isinstance(layer, Recurrent) for weight in layer.parameters()]

    def feature_weights(self, x: Tensor) -> Tensor | None:
        """Returns the weight that variable selection gives each input, with a mean of 1, if the trunk has any."""
        return None


class Gru(Trunk):
    """The simplest trunk: the embedding, and one layer of gated recurrent units (Cho and others, 2014)."""

    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        self.embedding = Embedding(inputs, config.embedding) if config.embedding else None
        inputs, self.has_skip = config.embedding or inputs, config.skip
        self.recurrent = Recurrent(nn.GRUCell, inputs, config.cell)
        self.width, self.floats_per_event = config.cell + config.skip * inputs, 20 * config.cell + 6 * config.embedding
        self.state_shapes = [*self.recurrent.state_shapes]

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        x = self.embedding(x) if self.embedding else x
        hidden, state = self.recurrent(x, reset, state)
        return torch.cat([hidden, x], -1) if self.has_skip else hidden, state


def level_sides(x: Tensor) -> Tensor:
    """Returns the level inputs as [..., levels, 4]: the ask's price and size, then the bid's."""
    skew, total = x.view(*x.shape[:-1], -1, 4).chunk(2, -1)
    return torch.cat([total + skew, total - skew], -1) * math.sqrt(0.5)
