"""What the Triton kernels share: tiles of row-major matrices, launch configurations, and sums in a fixed order."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_DISABLE_WGMMA = "DISABLE_MMA_V3"  # an environment variable that Triton reads as it compiles


@triton.jit
def load(ptr: tl.tensor, row: int, rows: int, COLS: tl.constexpr, ROWS: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    """Loads the [ROWS, PAD] tile that starts at `row` of a [rows, COLS] matrix, with zeros beyond the matrix."""
    r, c = tl.arange(0, ROWS)[:, None], tl.arange(0, PAD)[None, :]
    return tl.load(ptr + tl.cast(row, tl.int64) * COLS + (r * COLS + c), (row + r < rows) & (c < COLS), 0.0)


@triton.jit
def store(ptr: tl.tensor, row: int, rows: int, COLS: tl.constexpr, tile: tl.tensor) -> None:
    r, c = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(ptr + tl.cast(row, tl.int64) * COLS + (r * COLS + c), tile, (row + r < rows) & (c < COLS))


@triton.jit
def last_columns(
    ptr: tl.tensor, row: int, rows: int, COLS: tl.constexpr, WIDTH: tl.constexpr, tile: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the addresses and the mask of a tile like this one, in the last `COLS` of a [rows, WIDTH] matrix."""
    r, c = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    return ptr + tl.cast(row, tl.int64) * WIDTH + (r * WIDTH + c + (WIDTH - COLS)), (row + r < rows) & (c < COLS)


@triton.jit
def load_row(ptr: tl.tensor, COLS: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + tl.arange(0, PAD), tl.arange(0, PAD) < COLS, 0.0)[None, :]


@triton.jit
def store_row(ptr: tl.tensor, COLS: tl.constexpr, row: tl.tensor) -> None:
    tl.store(ptr + tl.arange(0, row.shape[0]), row, tl.arange(0, row.shape[0]) < COLS)


@triton.jit
def rounded(products: tl.tensor) -> tl.tensor:
    """Rounds products before threads sum them. A product fused into the sum is rounded for every thread but its own,
    so the copies of the sum differ in the last bit, and race. The compiler must keep this addition, and fuses that.
    """
    return products + 0.0


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Returns `a @ b + acc` from the tensor cores. A float32 operand becomes two float16 halves, keeping 22 bits."""
    if a.dtype == tl.float32:
        a_high, b_high = a.to(tl.float16), b.to(tl.float16)
        low = tl.dot((a - a_high).to(tl.float16), b_high, tl.dot(a_high, (b - b_high).to(tl.float16)))
        product = tl.dot(a_high, b_high, low)
        if acc is not None:
            product += acc  # added apart, since tensor cores round their sums towards zero
    else:
        product = tl.dot(a, b, acc)
    return product


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    """Returns GELU and its slope. The normal CDF is Abramowitz and Stegun's 26.2.17, which errs by under 1e-7."""
    t, pdf = 1 / (1 + 0.2316419 * tl.abs(x)), 0.3989422804 * tl.exp2(x * x * -0.7213475204)
    tail = pdf * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    cdf = tl.where(x < 0, tail, 1 - tail)
    return x * cdf, cdf + x * pdf


def dims(**sizes: int) -> dict[str, int]:
    """Returns a kernel's constants: each size, and as `<name>_PAD` the side of the tile that holds it."""
    return sizes | {f"{name}_PAD": max(int(triton.next_power_of_2(size)), 16) for name, size in sizes.items()}


@dataclass(frozen=True)
class Launcher:
    """Launches a kernel. Each one's numbers were about the fastest of five or six on an H100, on the default model."""

    rows: int  # of a tile
    num_warps: int
    num_stages: int
    programs_per_sm: int = 1

    def __call__(self, kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **constants: int) -> None:
        # Hopper gets Ampere's matmul instructions. With wgmma, the assembler in Triton 3.6 and 3.7 (ptxas 12.8) is
        # known to make wrong code for some tile shapes, and one tiling of these kernels faulted on an H100.
        previous = os.environ.get(_DISABLE_WGMMA)
        os.environ[_DISABLE_WGMMA] = "1"
        try:
            kernel[grid](*arguments, **constants, ROWS=self.rows, STAGES=self.num_stages, num_warps=self.num_warps)
        finally:
            if previous is None:
                del os.environ[_DISABLE_WGMMA]
            else:
                os.environ[_DISABLE_WGMMA] = previous

    def programs(self, x: Tensor) -> int:
        """Returns how many programs share the rows of `x`. Program p takes the tiles p, p + programs, and so on."""
        sms = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        return int(min(triton.cdiv(len(x), self.rows), self.programs_per_sm * sms))


def empty_precise_like(x: Tensor) -> Tensor:
    """Returns a buffer for values of moderate size. It has float16 for bf16: three more bits in as many bytes."""
    return torch.empty_like(x, dtype=torch.float16 if x.dtype == torch.bfloat16 else torch.float32)


def empty_partials(programs: int, *parameters: Tensor) -> Tensor:
    """Returns a row for each program's partial sums of these parameters' gradients, laid end to end."""
    return parameters[0].new_empty(programs, sum(map(Tensor.numel, parameters)), dtype=torch.float32)


def sum_partials(partials: Tensor, *parameters: Tensor) -> list[Tensor]:
    gradients = partials.sum(0).split_with_sizes([parameter.numel() for parameter in parameters])
    return [gradient.view(parameter.shape) for gradient, parameter in zip(gradients, parameters, strict=True)]
