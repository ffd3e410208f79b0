"""The fused `FeatureGate`. Its inputs are the features, so they get no gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn import tiles
from leadline.nn.layers import FeatureGate
from leadline.nn.tiles import Launcher, dims, dot, load, load_row, rounded, store, store_row

FORWARD, BACKWARD = Launcher(64, 4, 3, 2), Launcher(64, 4, 2, 2)


@triton.jit
def _linear_softmax(x: tl.tensor, weight: tl.tensor, bias: tl.tensor, IN: tl.constexpr) -> tl.tensor:
    scores = dot(x.to(weight.dtype), tl.trans(weight)) + bias
    scores = tl.where(tl.arange(0, x.shape[1])[None, :] < IN, scores, -float("inf"))
    exps = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    return exps * (1 / tl.sum(exps, 1, keep_dims=True))


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight = load(weight_ptr, 0, IN, IN, IN_PAD, IN_PAD).to(out_ptr.dtype.element_ty)
    bias = load_row(bias_ptr, IN, IN_PAD)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(x_ptr, row, rows, IN, ROWS, IN_PAD)
        store(out_ptr, row, rows, IN, x * _linear_softmax(x, weight, bias, IN) * IN)


@triton.jit
def backward_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, d_out_ptr: tl.tensor, partials_ptr: tl.tensor,
    rows: int, IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight = load(weight_ptr, 0, IN, IN, IN_PAD, IN_PAD).to(d_out_ptr.dtype.element_ty)
    bias = load_row(bias_ptr, IN, IN_PAD)
    d_weight, d_bias = tl.zeros([IN_PAD, IN_PAD], tl.float32), tl.zeros([IN_PAD], tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(x_ptr, row, rows, IN, ROWS, IN_PAD)
        p, d_p = _linear_softmax(x, weight, bias, IN), load(d_out_ptr, row, rows, IN, ROWS, IN_PAD) * x * IN
        d_scores = p * (d_p - tl.sum(rounded(p * d_p), 1, keep_dims=True))
        d_weight = tl.dot(tl.trans(d_scores.to(weight.dtype)), x.to(weight.dtype), d_weight)
        d_bias += tl.sum(d_scores, 0)
    partials_ptr += tl.program_id(0) * (IN * IN + IN)
    store(partials_ptr, 0, IN, IN, d_weight)
    store_row(partials_ptr + IN * IN, IN, d_bias)


class _FusedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, operands: torch.dtype) -> Tensor:
        out = torch.empty_like(x, dtype=operands)
        FORWARD(forward_kernel, (FORWARD.programs(x),), x, weight, bias, out, len(x), **dims(IN=len(bias)))
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        partials = tiles.empty_partials(BACKWARD.programs(x), weight, bias)
        tensors = x, weight, bias, d_out.contiguous(), partials
        BACKWARD(backward_kernel, (len(partials),), *tensors, len(x), **dims(IN=len(bias)))
        return None, *tiles.sum_partials(partials, weight, bias), None


def feature_gate(layer: FeatureGate, x: Tensor, operands: torch.dtype) -> Tensor:
    """Reweights float32 features, [events, features], and returns them in the operands' dtype."""
    out: Tensor = _FusedGate.apply(x.contiguous(), layer.score.weight, layer.score.bias, operands)
    return out
