"""`AttentionPool`, added to its input. All channels share one decay, so a tile of steps is one matrix product.

An event's weight in every later mean is its own, times (1 - decay) / decay^(step + 1), times what all events share.
So the gradient of the decay follows from those of the weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.fused.tiles import (
    Launch,
    dot,
    finer_like,
    load,
    load_row,
    partial_sums,
    rounded,
    sizes,
    store,
    store_row,
    summed,
    tanh,
)
from leadline.nn.layers import AttentionPool

FORWARD, EXACT, BACKWARD = Launch(16, 2, 1), Launch(32, 8, 2), Launch(16, 2, 1)


@triton.jit
def _log_sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.minimum(x, 0.0) - tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _reach(reset: tl.tensor, first: int, steps: int, log_decay: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """What is left of the step j at the step i, as [i, j]; of the state before the tile at each step; and of each step
    at the tile's end. Steps beyond the sequence change nothing.
    """
    i = tl.arange(0, ROWS)
    segment = tl.cumsum(tl.load(reset + first + i, first + i < steps, 0).to(tl.int32), 0)
    lag, count = i[:, None] - i[None, :], tl.minimum(steps - first, ROWS)
    within = tl.where((lag >= 0) & (segment[:, None] == segment[None, :]), tl.exp(tl.abs(lag) * log_decay), 0.0)
    from_before = tl.where(segment == 0, tl.exp((i + 1) * log_decay), 0.0)
    to_end = tl.where((segment == tl.max(segment, 0)) & (i < count), tl.exp(tl.abs(count - 1 - i) * log_decay), 0.0)
    return within, from_before, to_end, tl.sum(tl.where(i == count - 1, from_before, 0.0), 0)


@triton.jit
def forward_kernel(
    xs: tl.tensor, reset: tl.tensor, initial: tl.tensor, queries: tl.tensor, logit: tl.tensor,
    outs: tl.tensor, means: tl.tensor, masses: tl.tensor, last: tl.tensor, steps: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64)
    query, log_decay, intake = load_row(queries, IN, IN_PAD), _log_sigmoid(tl.load(logit)), tl.sigmoid(-tl.load(logit))
    c = tl.arange(0, IN_PAD)
    total, mass = tl.load(initial + lane * (IN + 1) + c, c < IN, 0.0), tl.load(initial + lane * (IN + 1) + IN)
    for first in tl.range(0, steps, ROWS, num_stages=STAGES):
        x, t = load(xs + lane * steps * IN, first, steps, IN, ROWS, IN_PAD), first + tl.arange(0, ROWS)
        within, from_before, to_end, across = _reach(reset + lane * steps, first, steps, log_decay, ROWS)
        weight = intake * tl.exp(5 * tanh(tl.sum(rounded(x * query), 1)))
        within *= weight[None, :]
        own_mass = tl.sum(rounded(within), 1) + from_before * mass
        inverse = 1 / own_mass
        pooled = dot((within * inverse[:, None]).to(x.dtype), x, (from_before * inverse)[:, None] * total[None, :])
        store(outs + lane * steps * IN, first, steps, IN, x + pooled)
        store(means + lane * steps * IN, first, steps, IN, pooled)
        tl.store(masses + lane * steps + t, own_mass, t < steps)
        total = across * total + tl.sum((to_end * weight)[:, None] * x, 0)
        mass = across * mass + tl.sum(rounded(to_end * weight), 0)
    store_row(last + lane * (IN + 1), IN, total)
    tl.store(last + lane * (IN + 1) + IN, mass)


@triton.jit
def backward_kernel(
    xs: tl.tensor, reset: tl.tensor, queries: tl.tensor, logit: tl.tensor, means: tl.tensor, masses: tl.tensor,
    d_outs: tl.tensor, d_xs: tl.tensor, partial: tl.tensor, steps: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64)
    query, log_decay, intake = load_row(queries, IN, IN_PAD), _log_sigmoid(tl.load(logit)), tl.sigmoid(-tl.load(logit))
    at, tiles = lane * steps * IN, tl.cdiv(steps, ROWS)
    d_total, d_mass = tl.zeros([IN_PAD], tl.float32), 0.0  # of the state after the tile
    d_query, d_logit = tl.zeros([IN_PAD], tl.float32), tl.zeros([ROWS], tl.float32)
    for done in tl.range(0, tiles, num_stages=STAGES):
        first = (tiles - 1 - done) * ROWS
        x, t = load(xs + at, first, steps, IN, ROWS, IN_PAD), first + tl.arange(0, ROWS)
        d_out = load(d_outs + at, first, steps, IN, ROWS, IN_PAD)
        pooled = load(means + at, first, steps, IN, ROWS, IN_PAD).to(tl.float32)
        within, from_before, to_end, across = _reach(reset + lane * steps, first, steps, log_decay, ROWS)
        inverse = 1 / tl.load(masses + lane * steps + t, t < steps, 1.0)
        along = tl.sum(rounded(d_out * pooled), 1)
        score = tanh(tl.sum(rounded(x * query), 1))
        weight = intake * tl.exp(5 * score)
        # Rounded as in the forward pass, so that each mean's terms cancel as they should.
        shares, onward = (within * weight[None, :] * inverse[:, None]).to(x.dtype), weight * to_end
        d_pooled = tl.dot(tl.trans(shares), d_out, onward[:, None] * d_total[None, :])
        d_log_weight = tl.sum(rounded(d_pooled * x), 1) - tl.sum(rounded(shares * along[:, None]), 0) + onward * d_mass
        d_score = (d_log_weight * 5 * (1 - score * score))[:, None]
        store(d_xs + at, first, steps, IN, d_out + d_pooled + d_score * query)
        d_query += tl.sum(d_score * x, 0)
        d_logit -= d_log_weight * (1 + intake * t)
        d_total = across * d_total + tl.sum((from_before * inverse)[:, None] * d_out, 0)
        d_mass = across * d_mass - tl.sum(rounded(from_before * inverse * along), 0)
    store_row(partial + lane * (IN + 1), IN, d_query)
    tl.store(partial + lane * (IN + 1) + IN, tl.sum(d_logit, 0))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, reset: Tensor, initial: Tensor, query: Tensor, logit: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, masses, last = torch.empty_like(x), initial.new_empty(reset.shape), torch.empty_like(initial)
        means = finer_like(x)  # the decay's gradient is a small difference of sums over them
        tensors = x, reset, initial, query, logit, out, means, masses, last
        launch = EXACT if x.dtype == torch.float32 else FORWARD
        launch(forward_kernel, (len(reset),), *tensors, reset.shape[1], **sizes(IN=len(query)))
        ctx.save_for_backward(x, reset, query, logit, means, masses)
        ctx.mark_non_differentiable(last)
        ctx.set_materialize_grads(False)
        return out, last

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, reset, query, logit, *_ = saved = ctx.saved_tensors
        d_x, partial = torch.empty_like(x), partial_sums(len(reset), query, logit)
        BACKWARD(
            backward_kernel,
            (len(reset),),
            *saved,
            d_out.contiguous(),
            d_x,
            partial,
            reset.shape[1],
            **sizes(IN=len(query)),
        )
        return d_x, None, None, *summed(partial, query, logit)


def with_pool(layer: AttentionPool, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`x` is [lanes * steps, width]."""
    out, last = _Pool.apply(x, reset, state.contiguous(), layer.query * x.shape[1] ** -0.5, layer.decay_logit)
    return out, last
