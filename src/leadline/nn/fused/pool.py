"""The fused `x + AttentionPool(x)`. All channels share one decay, so a tile of steps is one matmul.

An event's weight in every later mean is its attention weight, times (1 - decay) / decay^(step + 1), times a factor that
all events share. So the gradient of the decay follows from those of the weights.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn import tiles
from leadline.nn.layers import AttentionPool
from leadline.nn.tiles import Launcher, dims, dot, load, load_row, rounded, store, store_row, tanh

FORWARD, FORWARD_FP32, BACKWARD = Launcher(16, 2, 1), Launcher(32, 8, 2), Launcher(16, 2, 1)


@triton.jit
def _log_sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.minimum(x, 0.0) - tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def _decay_factors(reset_ptr: tl.tensor, row: int, seq_len: int, log_decay: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns a tile's decays: from step j to step i, as [i, j]; from its start to each step; from each step to its
    end; and across all of it. They are 0 across a reset, and steps beyond the sequence change nothing.
    """
    i = tl.arange(0, ROWS)
    segment = tl.cumsum(tl.load(reset_ptr + row + i, row + i < seq_len, 0).to(tl.int32), 0)
    lag, count = i[:, None] - i[None, :], tl.minimum(seq_len - row, ROWS)
    within = tl.where((lag >= 0) & (segment[:, None] == segment[None, :]), tl.exp(tl.abs(lag) * log_decay), 0.0)
    from_start = tl.where(segment == 0, tl.exp((i + 1) * log_decay), 0.0)
    to_end = tl.where((segment == tl.max(segment, 0)) & (i < count), tl.exp(tl.abs(count - 1 - i) * log_decay), 0.0)
    return within, from_start, to_end, tl.sum(tl.where(i == count - 1, from_start, 0.0), 0)


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor, reset_ptr: tl.tensor, initial_ptr: tl.tensor, query_ptr: tl.tensor, logit_ptr: tl.tensor,
    out_ptr: tl.tensor, pooled_ptr: tl.tensor, norm_ptr: tl.tensor, final_ptr: tl.tensor, seq_len: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    query = load_row(query_ptr, IN, IN_PAD)
    log_decay, rate = _log_sigmoid(tl.load(logit_ptr)), tl.sigmoid(-tl.load(logit_ptr))
    c = tl.arange(0, IN_PAD)
    total = tl.load(initial_ptr + b * (IN + 1) + c, c < IN, 0.0)
    norm = tl.load(initial_ptr + b * (IN + 1) + IN)
    for row in tl.range(0, seq_len, ROWS, num_stages=STAGES):
        x, t = load(x_ptr + b * seq_len * IN, row, seq_len, IN, ROWS, IN_PAD), row + tl.arange(0, ROWS)
        within, from_start, to_end, across = _decay_factors(reset_ptr + b * seq_len, row, seq_len, log_decay, ROWS)
        weight = rate * tl.exp(5 * tanh(tl.sum(rounded(x * query), 1)))
        within *= weight[None, :]
        step_norm = tl.sum(rounded(within), 1) + from_start * norm
        inv_norm = 1 / step_norm
        pooled = dot((within * inv_norm[:, None]).to(x.dtype), x, (from_start * inv_norm)[:, None] * total[None, :])
        store(out_ptr + b * seq_len * IN, row, seq_len, IN, x + pooled)
        store(pooled_ptr + b * seq_len * IN, row, seq_len, IN, pooled)
        tl.store(norm_ptr + b * seq_len + t, step_norm, t < seq_len)
        total = across * total + tl.sum((to_end * weight)[:, None] * x, 0)
        norm = across * norm + tl.sum(rounded(to_end * weight), 0)
    store_row(final_ptr + b * (IN + 1), IN, total)
    tl.store(final_ptr + b * (IN + 1) + IN, norm)


@triton.jit
def backward_kernel(
    x_ptr: tl.tensor, reset_ptr: tl.tensor, query_ptr: tl.tensor, logit_ptr: tl.tensor, pooled_ptr: tl.tensor,
    norm_ptr: tl.tensor, d_out_ptr: tl.tensor, d_x_ptr: tl.tensor, partials_ptr: tl.tensor, seq_len: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    query = load_row(query_ptr, IN, IN_PAD)
    log_decay, rate = _log_sigmoid(tl.load(logit_ptr)), tl.sigmoid(-tl.load(logit_ptr))
    offs, num_tiles = b * seq_len * IN, tl.cdiv(seq_len, ROWS)
    d_total, d_norm = tl.zeros([IN_PAD], tl.float32), 0.0  # of the state after the tile
    d_query, d_logit = tl.zeros([IN_PAD], tl.float32), tl.zeros([ROWS], tl.float32)
    for i in tl.range(0, num_tiles, num_stages=STAGES):
        row = (num_tiles - 1 - i) * ROWS
        x, t = load(x_ptr + offs, row, seq_len, IN, ROWS, IN_PAD), row + tl.arange(0, ROWS)
        d_out = load(d_out_ptr + offs, row, seq_len, IN, ROWS, IN_PAD)
        pooled = load(pooled_ptr + offs, row, seq_len, IN, ROWS, IN_PAD).to(tl.float32)
        within, from_start, to_end, across = _decay_factors(reset_ptr + b * seq_len, row, seq_len, log_decay, ROWS)
        inv_norm = 1 / tl.load(norm_ptr + b * seq_len + t, t < seq_len, 1.0)
        delta = tl.sum(rounded(d_out * pooled), 1)
        score = tanh(tl.sum(rounded(x * query), 1))
        weight = rate * tl.exp(5 * score)
        # Rounded as in the forward pass, so that each mean's terms cancel as they should.
        attention = (within * weight[None, :] * inv_norm[:, None]).to(x.dtype)
        end_weight = weight * to_end
        d_pooled = tl.dot(tl.trans(attention), d_out, end_weight[:, None] * d_total[None, :])
        d_log_weight = tl.sum(rounded(d_pooled * x), 1) - tl.sum(rounded(attention * delta[:, None]), 0)
        d_log_weight += end_weight * d_norm
        d_score = (d_log_weight * 5 * (1 - score * score))[:, None]
        store(d_x_ptr + offs, row, seq_len, IN, d_out + d_pooled + d_score * query)
        d_query += tl.sum(d_score * x, 0)
        d_logit -= d_log_weight * (1 + rate * t)
        d_total = across * d_total + tl.sum((from_start * inv_norm)[:, None] * d_out, 0)
        d_norm = across * d_norm - tl.sum(rounded(from_start * inv_norm * delta), 0)
    store_row(partials_ptr + b * (IN + 1), IN, d_query)
    tl.store(partials_ptr + b * (IN + 1) + IN, tl.sum(d_logit, 0))


class _FusedPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, reset: Tensor, state: Tensor, query: Tensor, logit: Tensor) -> tuple[Tensor, ...]:
        out, norms, final = torch.empty_like(x), state.new_empty(reset.shape), torch.empty_like(state)
        pooled = tiles.empty_precise_like(x)  # the decay's gradient is a small difference of sums over them
        tensors = x, reset, state, query, logit, out, pooled, norms, final
        launch = FORWARD_FP32 if x.dtype == torch.float32 else FORWARD
        launch(forward_kernel, (len(reset),), *tensors, reset.shape[1], **dims(IN=len(query)))
        ctx.save_for_backward(x, reset, query, logit, pooled, norms)
        ctx.mark_non_differentiable(final)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, reset, query, logit, pooled, norms = ctx.saved_tensors
        d_x, partials = torch.empty_like(x), tiles.empty_partials(len(reset), query, logit)
        tensors = x, reset, query, logit, pooled, norms, d_out.contiguous(), d_x, partials
        BACKWARD(backward_kernel, (len(reset),), *tensors, reset.shape[1], **dims(IN=len(query)))
        return d_x, None, None, *tiles.sum_partials(partials, query, logit)


def add_attention_pool(layer: AttentionPool, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x + layer(x)` for `x`, [batch * seq_len, d_model], and the final state."""
    out, final = _FusedPool.apply(x, reset, state.contiguous(), layer.query * x.shape[1] ** -0.5, layer.decay_logit)
    return out, final
