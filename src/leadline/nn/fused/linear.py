"""A linear map over many events. Its backward pass gives all three gradients in one reading."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.fused.tiles import Launch, dot, load, load_row, partial_sums, sizes, store, store_row, summed

FORWARD, EXACT, BACKWARD = Launch(64, 4, 3, 4), Launch(32, 4, 2, 2), Launch(64, 8, 3)


@triton.jit
def forward_kernel(
    xs: tl.tensor, weights: tl.tensor, biases: tl.tensor, outs: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight, bias = load(weights, 0, OUT, IN, OUT_PAD, IN_PAD).to(xs.dtype.element_ty), load_row(biases, OUT, OUT_PAD)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        store(outs, first, rows, OUT, dot(load(xs, first, rows, IN, ROWS, IN_PAD), tl.trans(weight)) + bias)


@triton.jit
def backward_kernel(
    xs: tl.tensor, weights: tl.tensor, d_outs: tl.tensor, side_weights: tl.tensor, d_sides: tl.tensor,
    d_xs: tl.tensor, partial: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    SIDE: tl.constexpr, SIDE_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight = load(weights, 0, OUT, IN, OUT_PAD, IN_PAD).to(xs.dtype.element_ty)
    d_weight, d_bias = tl.zeros([OUT_PAD, IN_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    if SIDE:
        side_weight = load(side_weights, 0, SIDE, IN, SIDE_PAD, IN_PAD).to(weight.dtype)
        d_side_weight, d_side_bias = tl.zeros([IN_PAD, SIDE_PAD], tl.float32), tl.zeros([SIDE_PAD], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x, d_out = load(xs, first, rows, IN, ROWS, IN_PAD), load(d_outs, first, rows, OUT, ROWS, OUT_PAD)
        d_x = tl.dot(d_out, weight)
        d_weight = tl.dot(tl.trans(d_out), x, d_weight)
        d_bias += tl.sum(d_out.to(tl.float32), 0)
        if SIDE:
            d_side = load(d_sides, first, rows, SIDE, ROWS, SIDE_PAD)
            d_x = tl.dot(d_side, side_weight, d_x)
            d_side_weight = tl.dot(tl.trans(x), d_side, d_side_weight)
            d_side_bias += tl.sum(d_side.to(tl.float32), 0)
        store(d_xs, first, rows, IN, d_x)
    partial += tl.program_id(0) * ((OUT + SIDE) * (IN + 1))
    store(partial, 0, OUT, IN, d_weight)
    store_row(partial + OUT * IN, OUT, d_bias)
    if SIDE:
        store(partial + OUT * (IN + 1), 0, SIDE, IN, tl.trans(d_side_weight))
        store_row(partial + OUT * (IN + 1) + SIDE * IN, SIDE, d_side_bias)


def forward(x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    out, shape = x.new_empty(len(x), len(bias), dtype=dtype), sizes(IN=x.shape[1], OUT=len(bias))
    launch = EXACT if x.dtype == torch.float32 else FORWARD
    launch(forward_kernel, (launch.programs(x),), x, weight, bias, out, len(x), **shape)
    return out


def backward(
    x: Tensor, weight: Tensor, d_out: Tensor, side_weight: Tensor | None = None, d_side: Tensor | None = None
) -> list[Tensor]:
    """The gradients of `x`, of the weight and of the bias; then those of a second, narrow map that reads `x` too."""
    maps = [weight] if side_weight is None else [weight, side_weight]
    likes = [own for matrix in maps for own in (matrix, matrix[:, 0])]
    d_x, partial = torch.empty_like(x), partial_sums(BACKWARD.programs(x), *likes)
    shape = sizes(IN=x.shape[1], OUT=len(weight), SIDE=sum(map(len, maps[1:])))
    BACKWARD(backward_kernel, (len(partial),), x, weight, d_out, side_weight, d_side, d_x, partial, len(x), **shape)
    return [d_x, *summed(partial, *likes)]
