"""The fused `Embedding`. Its backward pass computes the layer again, and so keeps nothing but the inputs."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn import tiles
from leadline.nn.fused.linear import forward_kernel
from leadline.nn.layers import Embedding
from leadline.nn.tiles import Launcher, dims, gelu, load, load_row, store, store_row

FORWARD, BACKWARD = Launcher(32, 4, 2, 4), Launcher(32, 4, 2, 2)


@triton.jit
def backward_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, d_out_ptr: tl.tensor, d_x_ptr: tl.tensor,
    partials_ptr: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight = load(weight_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(x_ptr.dtype.element_ty)
    bias = load_row(bias_ptr, OUT, OUT_PAD)
    d_weight, d_bias = tl.zeros([OUT_PAD, IN_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(x_ptr, row, rows, IN, ROWS, IN_PAD)
        _, slope = gelu(tl.dot(x, tl.trans(weight)) + bias)
        d_linear = load(d_out_ptr, row, rows, OUT, ROWS, OUT_PAD).to(tl.float32) * slope
        d_bias += tl.sum(d_linear, 0)
        d_weight = tl.dot(tl.trans(d_linear.to(x.dtype)), x, d_weight)
        store(d_x_ptr, row, rows, IN, tl.dot(d_linear.to(x.dtype), weight))
    partials_ptr += tl.program_id(0) * (OUT * (IN + 1))
    store(partials_ptr, 0, OUT, IN, d_weight)
    store_row(partials_ptr + OUT * IN, OUT, d_bias)


class _FusedEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out, ctx.sizes = x.new_empty(len(x), len(bias)), dims(IN=x.shape[1], OUT=len(bias))
        FORWARD(
            forward_kernel, (FORWARD.programs(x),), x, weight, bias, out, None, len(x), GELU=True, SKIP=0, **ctx.sizes
        )
        ctx.save_for_backward(x, weight, bias)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, ...]:
        x, weight, bias = ctx.saved_tensors
        d_x, partials = torch.empty_like(x), tiles.empty_partials(BACKWARD.programs(x), weight, bias)
        tensors = x, weight, bias, d_out.contiguous(), d_x, partials
        BACKWARD(backward_kernel, (len(partials),), *tensors, len(x), **ctx.sizes)
        return d_x, *tiles.sum_partials(partials, weight, bias)


def embed(layer: Embedding, x: Tensor) -> Tensor:
    """Returns `layer(x)` for `x`, [events, d_in], in the dtype of `x`."""
    out: Tensor = _FusedEmbedding.apply(x, layer.weight, layer.bias)
    return out
