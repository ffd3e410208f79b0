"""PyTorch's GRU and LSTM cells over a sequence in which any lane may reset at any step."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

States = tuple[Tensor, ...]

_LONGEST_RUN = 32_768  # cuDNN refuses sequences of 65,536 steps


class Recurrent(nn.Module):
    """The state is `h`, and for an LSTM `c` after it."""

    def __init__(self, kind: type[nn.GRUCell] | type[nn.LSTMCell], inputs: int, width: int) -> None:
        super().__init__()
        self.cell = kind(inputs, width)
        self._is_lstm = kind is nn.LSTMCell
        self.state_shapes = [(width,)] * (2 if self._is_lstm else 1)

    def forward(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        # Finding the resets makes the host wait, which the GPU's training step and live step must not.
        stepped = not x.is_cpu and (torch.is_grad_enabled() or x.shape[1] == 1)
        return self.in_steps(x, reset, state) if stepped else self.in_runs(x, reset, state)

    def in_steps(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        outputs = []
        for inputs, keep in zip(x.unbind(1), (~reset[..., None]).unbind(1), strict=True):
            state = tuple(part * keep for part in state)
            state = self.cell(inputs, state) if self._is_lstm else (self.cell(inputs, state[0]),)
            outputs.append(state[0])
        return torch.stack(outputs, 1), state

    def in_runs(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        """The library's whole-sequence kernel, from each step where some lane resets to the next."""
        cuts = sorted({*range(0, x.shape[1], _LONGEST_RUN), *reset.any(0).nonzero().flatten().tolist(), x.shape[1]})
        # With biases, one layer, no dropout, one direction, lanes first.
        options: tuple[Any, ...] = self._weights(), True, 1, 0.0, torch.is_grad_enabled(), False, True
        outputs = []
        for start, stop in pairwise(cuts):
            first, piece = [(part * ~reset[:, start, None])[None] for part in state], x[:, start:stop]
            output, *last = (
                torch.lstm(piece, first, *options) if self._is_lstm else torch.gru(piece, first[0], *options)
            )
            state = tuple(part[0] for part in last)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    def _weights(self) -> list[Tensor]:
        """On a GPU they are views of one block, as cuDNN wants them."""
        weights: list[Tensor] = list(self.cell.parameters())
        if weights[0].is_cpu:
            return weights
        block = torch.split(nn.utils.parameters_to_vector(weights), [own.numel() for own in weights])
        return [part.view_as(own) for part, own in zip(block, weights, strict=True)]
