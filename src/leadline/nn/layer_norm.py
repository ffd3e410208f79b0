"""LayerNorm in Triton, with no gradient. PyTorch's kernel gives a short row a whole block, which is far slower."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from leadline.nn.tiles import dims, load, load_row, rounded, store

_ROWS = 16


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor, w_ptr: tl.tensor, b_ptr: tl.tensor, out_ptr: tl.tensor, rows: int, eps: float,
    IN: tl.constexpr, IN_PAD: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    x = load(x_ptr, tl.program_id(0) * ROWS, rows, IN, ROWS, IN_PAD)
    x = tl.where(tl.arange(0, IN_PAD)[None, :] < IN, x - tl.sum(x, 1, keep_dims=True) / IN, 0.0)
    x *= tl.rsqrt(tl.sum(rounded(x * x), 1, keep_dims=True) / IN + eps)
    store(out_ptr, tl.program_id(0) * ROWS, rows, IN, x * load_row(w_ptr, IN, IN_PAD) + load_row(b_ptr, IN, IN_PAD))


def layer_norm(layer: nn.LayerNorm, x: Tensor) -> Tensor:
    x = x.contiguous()
    out, rows = torch.empty_like(x), x.shape[:-1].numel()
    grid = (triton.cdiv(rows, _ROWS),)
    forward_kernel[grid](x, layer.weight, layer.bias, out, rows, layer.eps, **dims(IN=x.shape[-1]), ROWS=_ROWS)
    return out
