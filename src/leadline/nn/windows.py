"""Layers that look back over a fixed number of events. Each carries those events as its state.

`age` is [lanes, steps]: how many events of its segment lie before each one. Nothing older is ever read.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_BLOCK = 64  # queries that share one matrix product


def ages(reset: Tensor, count: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each event's age, up to `most`, and the next `count`: the events so far in each lane's segment, [lanes, 1]."""
    place = torch.arange(reset.shape[1], dtype=count.dtype, device=count.device)
    age = place - torch.where(reset, place, -count).cummax(1).values
    return age.clamp(max=most), (age[:, -1:] + 1).clamp(max=most)


def lagged(x: Tensor, age: Tensor, history: Tensor) -> tuple[list[Tensor], Tensor]:
    """`x` at each lag from 0 to the length of `history`, with zeros before the segment; and the next history."""
    steps, reach = x.shape[1], history.shape[1]
    joined, age = torch.cat([history, x], 1), age.view(*age.shape, *[1] * (x.dim() - 2))
    earlier = [joined[:, reach - lag : reach - lag + steps] * (age >= lag) for lag in range(1, reach + 1)]
    return [x, *earlier], joined[:, steps:]


class SlidingAttention(nn.Module):
    """Each event attends to itself and the `context - 1` before it. A learned bias for each lag tells their order.

    All heads read the same values and their weights are averaged: the temporal fusion transformer's form, which
    with one head is plain attention.
    """

    def __init__(self, width: int, heads: int, context: int) -> None:
        super().__init__()
        self._size = max(width // heads, 1)
        self.query = nn.Linear(width, heads * self._size)
        self.keys_and_value = nn.Linear(width, (heads + 1) * self._size, bias=False)
        self.out = nn.Linear(self._size, width)
        # Oldest first. Each head starts with a different reach.
        slopes = 0.25 ** torch.arange(1, heads + 1)[:, None]
        self.lag_bias = nn.Parameter((-slopes * torch.arange(context - 1, -1, -1)).flatten())
        self.state_shape = context - 1, (heads + 1) * self._size

    def forward(self, x: Tensor, age: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        steps, reach, size = x.shape[1], history.shape[1], self._size
        block = min(steps, _BLOCK)
        extra, span = -steps % block, block + reach
        joined = torch.cat([history, self.keys_and_value(x)], 1)
        # [lanes, blocks, heads + 1, size, span], and [lanes, blocks, heads, block, size]
        windows = functional.pad(joined, (0, 0, 0, extra)).unfold(1, span, block).unflatten(2, (-1, size))
        queries = functional.pad(self.query(x) / math.sqrt(size), (0, 0, 0, extra))
        queries = queries.unflatten(1, (-1, block)).unflatten(-1, (-1, size)).transpose(2, 3)

        # Reading rows of length span + 1 as rows of length span shifts each one right by its number.
        bias = functional.pad(self.lag_bias.view(-1, 1, reach + 1).expand(-1, block, -1), (0, block), value=-math.inf)
        bias = bias.flatten(1)[:, : block * span].unflatten(1, (block, span))
        places = torch.arange(span, device=x.device)
        lag = places[:block, None] + reach - places
        too_old = lag > functional.pad(age, (0, extra)).unflatten(1, (-1, block))[:, :, None, :, None]
        weights = (queries @ windows[:, :, :-1] + bias).masked_fill(too_old, -math.inf).softmax(-1).mean(2)
        mixed = (weights @ windows[:, :, -1].mT).flatten(1, 2)[:, :steps]
        return self.out(mixed), joined[:, steps:]
