"""`FeatureGate`, whose inputs need no gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.fused.tiles import Launch, dot, load, load_row, partial_sums, rounded, sizes, store, store_row, summed
from leadline.nn.layers import FeatureGate

FORWARD, BACKWARD = Launch(64, 4, 3, 2), Launch(64, 4, 2, 2)


@triton.jit
def _shares(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, IN: tl.constexpr) -> tl.tensor:
    scores = dot(x.to(weight.dtype), tl.trans(weight)) + bias
    scores = tl.where(tl.arange(0, x.shape[1])[None, :] < IN, scores, -float("inf"))
    powers = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    return powers * (1 / tl.sum(powers, 1, keep_dims=True))


@triton.jit
def forward_kernel(
    xs: tl.tensor, weights: tl.tensor, biases: tl.tensor, outs: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight, bias = load(weights, 0, IN, IN, IN_PAD, IN_PAD).to(outs.dtype.element_ty), load_row(biases, IN, IN_PAD)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(xs, first, rows, IN, ROWS, IN_PAD)
        store(outs, first, rows, IN, x * _shares(x, weight, bias, IN) * IN)


@triton.jit
def backward_kernel(
    xs: tl.tensor, weights: tl.tensor, biases: tl.tensor, d_outs: tl.tensor, partial: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight, bias = load(weights, 0, IN, IN, IN_PAD, IN_PAD).to(d_outs.dtype.element_ty), load_row(biases, IN, IN_PAD)
    d_weight, d_bias = tl.zeros([IN_PAD, IN_PAD], tl.float32), tl.zeros([IN_PAD], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(xs, first, rows, IN, ROWS, IN_PAD)
        shares, d_shares = _shares(x, weight, bias, IN), load(d_outs, first, rows, IN, ROWS, IN_PAD) * x * IN
        d_scores = shares * (d_shares - tl.sum(rounded(shares * d_shares), 1, keep_dims=True))
        d_weight = tl.dot(tl.trans(d_scores.to(weight.dtype)), x.to(weight.dtype), d_weight)
        d_bias += tl.sum(d_scores, 0)
    partial += tl.program_id(0) * (IN * IN + IN)
    store(partial, 0, IN, IN, d_weight)
    store_row(partial + IN * IN, IN, d_bias)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, operands: torch.dtype) -> Tensor:
        out = torch.empty_like(x, dtype=operands)
        FORWARD(forward_kernel, (FORWARD.programs(x),), x, weight, bias, out, len(x), **sizes(IN=len(bias)))
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        partial = partial_sums(BACKWARD.programs(x), weight, bias)
        BACKWARD(
            backward_kernel,
            (len(partial),),
            x,
            weight,
            bias,
            d_out.contiguous(),
            partial,
            len(x),
            **sizes(IN=len(bias)),
        )
        return None, *summed(partial, weight, bias), None


def gated(layer: FeatureGate, x: Tensor, operands: torch.dtype) -> Tensor:
    """From float32 [events, inputs] to the operands' type."""
    out: Tensor = _Gate.apply(x.contiguous(), layer.score.weight, layer.score.bias, operands)
    return out
