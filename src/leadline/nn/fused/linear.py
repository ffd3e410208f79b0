"""A linear layer over many events. Its backward pass reads its inputs once for all three gradients.

It can also serve a skip connection, which takes the last columns of a matrix that is `SKIP` wide.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn import tiles
from leadline.nn.tiles import Launcher, dims, dot, gelu, last_columns, load, load_row, store, store_row

FORWARD, FORWARD_FP32, BACKWARD = Launcher(64, 4, 3, 4), Launcher(32, 4, 2, 2), Launcher(64, 8, 3)


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, skip_ptr: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr, SKIP: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    weight = load(weight_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(x_ptr.dtype.element_ty)
    bias = load_row(bias_ptr, OUT, OUT_PAD)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(x_ptr, row, rows, IN, ROWS, IN_PAD)
        if SKIP:
            places, mask = last_columns(skip_ptr, row, rows, IN, SKIP, x)
            tl.store(places, x, mask)
        out = dot(x, tl.trans(weight)) + bias
        if GELU:
            out, _ = gelu(out)
        store(out_ptr, row, rows, OUT, out)


@triton.jit
def backward_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, d_out_ptr: tl.tensor, side_weight_ptr: tl.tensor, d_side_ptr: tl.tensor,
    d_skip_ptr: tl.tensor, d_x_ptr: tl.tensor, partials_ptr: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr, SKIP: tl.constexpr,
    SIDE: tl.constexpr, SIDE_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    weight = load(weight_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(x_ptr.dtype.element_ty)
    d_weight, d_bias = tl.zeros([OUT_PAD, IN_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    if SIDE:
        side_weight = load(side_weight_ptr, 0, SIDE, IN, SIDE_PAD, IN_PAD).to(weight.dtype)
        d_side_weight, d_side_bias = tl.zeros([IN_PAD, SIDE_PAD], tl.float32), tl.zeros([SIDE_PAD], tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x, d_out = load(x_ptr, row, rows, IN, ROWS, IN_PAD), load(d_out_ptr, row, rows, OUT, ROWS, OUT_PAD)
        d_x = tl.dot(d_out, weight)
        d_weight = tl.dot(tl.trans(d_out), x, d_weight)
        d_bias += tl.sum(d_out.to(tl.float32), 0)
        if SIDE:
            d_side = load(d_side_ptr, row, rows, SIDE, ROWS, SIDE_PAD)
            d_x = tl.dot(d_side, side_weight, d_x)
            d_side_weight = tl.dot(tl.trans(x), d_side, d_side_weight)
            d_side_bias += tl.sum(d_side.to(tl.float32), 0)
        if SKIP:
            places, mask = last_columns(d_skip_ptr, row, rows, IN, SKIP, x)
            d_x += tl.load(places, mask, 0.0)
        store(d_x_ptr, row, rows, IN, d_x)
    partials_ptr += tl.program_id(0) * ((OUT + SIDE) * (IN + 1))
    store(partials_ptr, 0, OUT, IN, d_weight)
    store_row(partials_ptr + OUT * IN, OUT, d_bias)
    if SIDE:
        store(partials_ptr + OUT * (IN + 1), 0, SIDE, IN, tl.trans(d_side_weight))
        store_row(partials_ptr + OUT * (IN + 1) + SIDE * IN, SIDE, d_side_bias)


def forward(x: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype, skip: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(x), len(bias), dtype=dtype)
    launch = FORWARD_FP32 if x.dtype == torch.float32 else FORWARD
    sizes = dims(IN=x.shape[1], OUT=len(bias)) | {"SKIP": 0 if skip is None else skip.shape[1]}
    launch(forward_kernel, (launch.programs(x),), x, weight, bias, out, skip, len(x), GELU=False, **sizes)
    return out


def backward(
    x: Tensor,
    weight: Tensor,
    d_out: Tensor,
    side_weight: Tensor | None = None,
    d_side: Tensor | None = None,
    d_skip: Tensor | None = None,
) -> list[Tensor]:
    """Returns the gradients of `x`, the weight and the bias, then those of a narrow side layer that also reads `x`."""
    weights = [weight] if side_weight is None else [weight, side_weight]
    parameters = [like for matrix in weights for like in (matrix, matrix[:, 0])]  # a column has the bias's shape
    d_x, partials = torch.empty_like(x), tiles.empty_partials(BACKWARD.programs(x), *parameters)
    sizes = dims(IN=x.shape[1], OUT=len(weight), SIDE=0 if side_weight is None else len(side_weight))
    tensors = x, weight, d_out, side_weight, d_side, d_skip, d_x, partials
    BACKWARD(
        backward_kernel, (len(partials),), *tensors, len(x), SKIP=0 if d_skip is None else d_skip.shape[1], **sizes
    )
    return [d_x, *tiles.sum_partials(partials, *parameters)]
