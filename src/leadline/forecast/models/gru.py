"""One layer of gated recurrent units (Cho and others, 2014)."""

from torch import Tensor, nn

from leadline.forecast.config import ModelConfig
from leadline.forecast.models.base import State, Trunk
from leadline.nn.recurrent import Recurrent


class Gru(Trunk):
    def __init__(self, config: ModelConfig, inputs: int, longest_span: int) -> None:
        super().__init__(config, inputs, longest_span)
        self.recurrent = Recurrent(nn.GRUCell, inputs, config.cell)
        self.width, self.floats_per_event = config.cell, 20 * config.cell
        self.state_shapes = [*self.recurrent.state_shapes]

    def forward(self, x: Tensor, reset: Tensor, state: State) -> tuple[Tensor, State]:
        hidden, state = self.recurrent(x, reset, state)
        return hidden, state
