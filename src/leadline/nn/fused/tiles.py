"""What the fused kernels share: tiles of row-major matrices, and programs that take turns at them."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_OLDER_PRODUCTS = "DISABLE_MMA_V3"  # Triton reads it as it compiles


@triton.jit
def load(
    base: tl.tensor, first: int, rows: int, COLUMNS: tl.constexpr, ROWS: tl.constexpr, WIDE: tl.constexpr
) -> tl.tensor:
    """[ROWS, WIDE] of a matrix of [rows, COLUMNS], from the row `first` on. It is zero beyond the matrix."""
    r, c = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDE)[None, :]
    return tl.load(
        base + tl.cast(first, tl.int64) * COLUMNS + (r * COLUMNS + c), (first + r < rows) & (c < COLUMNS), 0.0
    )


@triton.jit
def rounded(products: tl.tensor) -> tl.tensor:
    """For a sum across threads. A product that is fused into the sum is rounded for other threads but not for its own,
    so their copies of the sum differ in the last bit, and race. The compiler must keep this addition, and fuses that.
    """
    return products + 0.0


@triton.jit
def store(base: tl.tensor, first: int, rows: int, COLUMNS: tl.constexpr, tile: tl.tensor) -> None:
    r, c = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(base + tl.cast(first, tl.int64) * COLUMNS + (r * COLUMNS + c), tile, (first + r < rows) & (c < COLUMNS))


@triton.jit
def load_row(base: tl.tensor, COLUMNS: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    return tl.load(base + tl.arange(0, WIDE), tl.arange(0, WIDE) < COLUMNS, 0.0)[None, :]


@triton.jit
def store_row(base: tl.tensor, COLUMNS: tl.constexpr, row: tl.tensor) -> None:
    tl.store(base + tl.arange(0, row.shape[0]), row, tl.arange(0, row.shape[0]) < COLUMNS)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """Float32 operands are split into two float16 halves each, which keeps 22 bits and uses the tensor cores."""
    if a.dtype == tl.float32:
        a_high, b_high = a.to(tl.float16), b.to(tl.float16)
        small = tl.dot((a - a_high).to(tl.float16), b_high, tl.dot(a_high, (b - b_high).to(tl.float16)))
        product = tl.dot(a_high, b_high, small)
        if total is not None:
            product += total  # apart, since tensor cores round their sums towards zero
    else:
        product = tl.dot(a, b, total)
    return product


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


def padded(size: int) -> int:
    """The side of a tile that holds it."""
    return max(int(triton.next_power_of_2(size)), 16)


def sizes(**given: int) -> dict[str, int]:
    """Each size as a kernel's constant, and as `<name>_PAD` its tile's side."""
    return {key: own for name, size in given.items() for key, own in ((name, size), (f"{name}_PAD", padded(size)))}


@dataclass(frozen=True)
class Launch:
    """Each kernel's is about the fastest of five or six that were timed on an H100, on the default model."""

    rows: int  # of a tile
    warps: int
    stages: int  # tiles that are being loaded at once
    waves: int = 1  # programs to a multiprocessor

    def __call__(self, kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: Any, **sizes: int) -> None:
        """Hopper gets Ampere's matrix instructions. Given its own, the assembler in Triton 3.6 and 3.7 (ptxas 12.8)
        is known to make wrong code for some tile shapes, and one tiling of these kernels faulted on an H100.
        """
        before, os.environ[_OLDER_PRODUCTS] = os.environ.get(_OLDER_PRODUCTS), "1"
        try:
            kernel[grid](*arguments, **sizes, ROWS=self.rows, STAGES=self.stages, num_warps=self.warps)
        finally:
            if before is None:
                del os.environ[_OLDER_PRODUCTS]
            else:
                os.environ[_OLDER_PRODUCTS] = before

    def programs(self, x: Tensor) -> int:
        """For a matrix of events. Program p takes the tiles p, p + programs, and so on."""
        processors = torch.cuda.get_device_properties(x.device).multi_processor_count if x.is_cuda else 2
        return int(min(triton.cdiv(len(x), self.rows), self.waves * processors))


def finer_like(x: Tensor) -> Tensor:
    """For values of moderate size: float16 has three more bits of mantissa than bf16, in as many bytes."""
    return torch.empty_like(x, dtype=torch.float16 if x.dtype == torch.bfloat16 else torch.float32)


def partial_sums(programs: int, *likes: Tensor) -> Tensor:
    """A row for each program's share of the gradients of these, end to end."""
    return likes[0].new_empty(programs, sum(own.numel() for own in likes), dtype=torch.float32)


def summed(partial: Tensor, *likes: Tensor) -> list[Tensor]:
    parts = partial.sum(0).split_with_sizes([own.numel() for own in likes])
    return [own.view(like.shape) for own, like in zip(parts, likes, strict=True)]
