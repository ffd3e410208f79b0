"""LayerNorm with no gradient. PyTorch's kernel gives a short row a whole block, which is far slower."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from leadline.nn.fused.tiles import load, load_row, rounded, sizes, store

_ROWS = 16


@triton.jit
def forward_kernel(
    xs: tl.tensor, gains: tl.tensor, shifts: tl.tensor, outs: tl.tensor, rows: int, epsilon: float,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    x = load(xs, tl.program_id(0) * ROWS, rows, IN, ROWS, IN_PAD)
    x = tl.where(tl.arange(0, IN_PAD)[None, :] < IN, x - tl.sum(x, 1, keep_dims=True) / IN, 0.0)
    x *= tl.rsqrt(tl.sum(rounded(x * x), 1, keep_dims=True) / IN + epsilon)
    store(outs, tl.program_id(0) * ROWS, rows, IN, x * load_row(gains, IN, IN_PAD) + load_row(shifts, IN, IN_PAD))


def normed(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    out, rows = torch.empty_like(x := x.contiguous()), x.shape[:-1].numel()
    forward_kernel[(triton.cdiv(rows, _ROWS),)](
        x, layer.weight, layer.bias, out, rows, layer.eps, **sizes(IN=x.shape[-1]), ROWS=_ROWS
    )
    return out
