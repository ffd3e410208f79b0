"""Layers that look back over a fixed number of events. Each carries those events as its state."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_QUERY_BLOCK = 64  # queries that share one matmul


def segment_ages(reset: Tensor, count: Tensor, max_age: int) -> tuple[Tensor, Tensor]:
    """Returns each event's age, capped, and the next `count`: the events so far in each segment, [batch, 1].

    `age` is [batch, seq_len]: how many events of its segment lie before each event. Nothing older is ever read.
    """
    position = torch.arange(reset.shape[1], dtype=count.dtype, device=count.device)
    age = position - torch.where(reset, position, -count).cummax(1).values
    return age.clamp(max=max_age), (age[:, -1:] + 1).clamp(max=max_age)


def lagged_inputs(x: Tensor, age: Tensor, history: Tensor) -> tuple[list[Tensor], Tensor]:
    """Returns `x` at each lag from 0 to the length of `history`, zero before the segment, and the next history."""
    seq_len, max_lag = x.shape[1], history.shape[1]
    joined = torch.cat([history, x], 1)
    age = age.view(*age.shape, *[1] * (x.dim() - 2))
    earlier = [joined[:, max_lag - lag : max_lag - lag + seq_len] * (age >= lag) for lag in range(1, max_lag + 1)]
    return [x, *earlier], joined[:, seq_len:]


class SlidingAttention(nn.Module):
    """Each event attends to itself and the `context - 1` before it. A learned bias for each lag tells their order.

    All heads read the same values and their weights are averaged: the temporal fusion transformer's form, which
    with one head is plain attention.
    """

    def __init__(self, d_model: int, heads: int, context: int) -> None:
        super().__init__()
        self._head_dim = max(d_model // heads, 1)
        self.query = nn.Linear(d_model, heads * self._head_dim)
        self.keys_and_value = nn.Linear(d_model, (heads + 1) * self._head_dim, bias=False)
        self.out = nn.Linear(self._head_dim, d_model)
        # Oldest first. Each head starts with a different range.
        slopes = 0.25 ** torch.arange(1, heads + 1)[:, None]
        self.lag_bias = nn.Parameter((-slopes * torch.arange(context - 1, -1, -1)).flatten())
        self.state_shape = context - 1, (heads + 1) * self._head_dim

    def forward(self, x: Tensor, age: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        seq_len, max_lag, head_dim = x.shape[1], history.shape[1], self._head_dim
        block = min(seq_len, _QUERY_BLOCK)
        padding = -seq_len % block
        span = block + max_lag
        joined = torch.cat([history, self.keys_and_value(x)], 1)
        # [batch, blocks, heads + 1, head_dim, span], and [batch, blocks, heads, block, head_dim]
        windows = functional.pad(joined, (0, 0, 0, padding)).unfold(1, span, block).unflatten(2, (-1, head_dim))
        queries = functional.pad(self.query(x) / math.sqrt(head_dim), (0, 0, 0, padding))
        queries = queries.unflatten(1, (-1, block)).unflatten(-1, (-1, head_dim)).transpose(2, 3)

        # Reading rows of length span + 1 as rows of length span shifts each one right by its index.
        bias = functional.pad(self.lag_bias.view(-1, 1, max_lag + 1).expand(-1, block, -1), (0, block), value=-math.inf)
        bias = bias.flatten(1)[:, : block * span].unflatten(1, (block, span))
        positions = torch.arange(span, device=x.device)
        lag = positions[:block, None] + max_lag - positions
        too_old = lag > functional.pad(age, (0, padding)).unflatten(1, (-1, block))[:, :, None, :, None]
        weights = (queries @ windows[:, :, :-1] + bias).masked_fill(too_old, -math.inf).softmax(-1).mean(2)
        mixed = (weights @ windows[:, :, -1].mT).flatten(1, 2)[:, :seq_len]
        return self.out(mixed), joined[:, seq_len:]
