"""PyTorch's GRU and LSTM cells over a batch in which any sequence may reset at any step."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

States = tuple[Tensor, ...]

_MAX_CHUNK_STEPS = 32_768  # cuDNN refuses sequences of 65,536 steps


class Recurrent(nn.Module):
    """A GRU, whose state is `(h,)`, or an LSTM, whose state is `(h, c)`."""

    def __init__(self, cell_type: type[nn.GRUCell] | type[nn.LSTMCell], d_in: int, d_model: int) -> None:
        super().__init__()
        self.cell = cell_type(d_in, d_model)
        self._is_lstm = cell_type is nn.LSTMCell
        self.state_shapes = [(d_model,)] * (2 if self._is_lstm else 1)

    def forward(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        # Finding the resets makes the host wait, which the GPU's training step and live step must not.
        stepped = not x.is_cpu and (torch.is_grad_enabled() or x.shape[1] == 1)
        return self.step_by_step(x, reset, state) if stepped else self.chunk_by_chunk(x, reset, state)

    def step_by_step(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        outputs = []
        for inputs, keep in zip(x.unbind(1), (~reset[..., None]).unbind(1), strict=True):
            state = tuple(part * keep for part in state)
            state = self.cell(inputs, state) if self._is_lstm else (self.cell(inputs, state[0]),)
            outputs.append(state[0])
        return torch.stack(outputs, 1), state

    def chunk_by_chunk(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        """Runs PyTorch's whole-sequence kernel on each chunk between two steps at which some sequence resets."""
        cuts = sorted({*range(0, x.shape[1], _MAX_CHUNK_STEPS), *reset.any(0).nonzero().flatten().tolist(), x.shape[1]})
        # With biases, one layer, no dropout, one direction, batch first.
        options: tuple[Any, ...] = self._weights(), True, 1, 0.0, torch.is_grad_enabled(), False, True
        outputs = []
        for start, stop in pairwise(cuts):
            chunk = x[:, start:stop]
            hx = [(part * ~reset[:, start, None])[None] for part in state]
            output, *last = torch.lstm(chunk, hx, *options) if self._is_lstm else torch.gru(chunk, hx[0], *options)
            state = tuple(part[0] for part in last)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    def _weights(self) -> list[Tensor]:
        """Returns the cell's weights: on a GPU as views of one flat buffer, which cuDNN wants."""
        weights: list[Tensor] = list(self.cell.parameters())
        if weights[0].is_cpu:
            return weights
        parts = torch.split(nn.utils.parameters_to_vector(weights), [weight.numel() for weight in weights])
        return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
