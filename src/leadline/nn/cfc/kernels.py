"""The CfC in Triton. A program owns whole lanes and walks them through time, so none waits for another.

With TF32, sixteen lanes share each product on the tensor cores. In float32 a program has one lane. A cell of
up to `_TILE` channels keeps its matrix and its state on the chip; a wider one passes its state through
memory and reads the matrix a tile at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.fused.tiles import tanh
from leadline.runtime.device import uses_tf32

_TILE = 128  # a float32 tile takes 64 kB, which any card since Ampere has in shared memory
_WIDE_TILE = 64
# One stage: a pipelined load could run ahead of the store that it depends on.
LAUNCH = {"num_warps": 8, "num_stages": 1}


@triton.jit
def _product(x: tl.tensor, matrix: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    if LANES == 1:
        product = tl.sum(tl.trans(x) * matrix, 0, keep_dims=True)
    else:
        product = tl.dot(x, matrix, input_precision="tf32")
    return product


@triton.jit
def _load_tile(matrix: tl.tensor, row: int, column: int, width: int, TILE: tl.constexpr) -> tl.tensor:
    rows, columns = row + tl.arange(0, TILE)[:, None], column + tl.arange(0, TILE)[None, :]
    return tl.load(matrix + rows * width + columns, (rows < width) & (columns < width), 0.0)


@triton.jit
def _wide_product(
    x: tl.tensor, present: tl.tensor, matrix: tl.tensor, column: int, width: int,
    LANES: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One tile of columns of `x @ matrix`, where `x` points at each lane's row."""
    total = tl.zeros([LANES, TILE], tl.float32)
    for row in range(0, width, TILE):
        c = row + tl.arange(0, TILE)[None, :]
        part = tl.load(x + c, present & (c < width), 0.0)
        total += _product(part, _load_tile(matrix, row, column, width, TILE), LANES)
    return total


@triton.jit
def forward_kernel(
    drive: tl.tensor, transposed: tl.tensor, rates: tl.tensor, reset: tl.tensor, initial: tl.tensor,
    states: tl.tensor, befores: tl.tensor, targets: tl.tensor,
    lanes: int, steps: int, width: int, LANES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.int64)[:, None]
    c = tl.arange(0, TILE)[None, :]
    inside = (lane < lanes) & (c < width)
    matrix = _load_tile(transposed, 0, 0, width, TILE)
    rate = tl.load(rates + c, c < width, 0.0)
    h = tl.load(initial + lane * width + c, inside, 0.0)
    pushed = tl.load(drive + lane * steps * width + c, inside, 0.0)
    clear = tl.load(reset + lane * steps, lane < lanes, 0)
    for t in range(steps):
        at = (lane * steps + t) * width + c
        # Ask for the next step's inputs first, so that memory works while the product does.
        next_pushed = tl.load(drive + at + width, inside & (t + 1 < steps), 0.0)
        next_clear = tl.load(reset + lane * steps + t + 1, (lane < lanes) & (t + 1 < steps), 0)
        before = tl.where(clear == 0, h, 0.0)
        target = tanh(pushed + _product(before, matrix, LANES))
        h = before + rate * (target - before)
        tl.store(befores + at, before, inside)
        tl.store(targets + at, target, inside)
        tl.store(states + at, h, inside)
        pushed, clear = next_pushed, next_clear


@triton.jit
def backward_kernel(
    recurrent: tl.tensor, rates: tl.tensor, reset: tl.tensor, befores: tl.tensor, targets: tl.tensor,
    d_states: tl.tensor, d_drive: tl.tensor, d_rates: tl.tensor, d_initial: tl.tensor,
    lanes: int, steps: int, width: int, LANES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.int64)[:, None]
    c = tl.arange(0, TILE)[None, :]
    inside = (lane < lanes) & (c < width)
    matrix = _load_tile(recurrent, 0, 0, width, TILE)
    rate = tl.load(rates + c, c < width, 0.0)
    carry = tl.zeros([LANES, TILE], tl.float32)
    d_rate = tl.zeros([LANES, TILE], tl.float32)
    last = (lane * steps + steps - 1) * width + c
    d_state = tl.load(d_states + last, inside, 0.0)
    target = tl.load(targets + last, inside, 0.0)
    for done in range(steps):
        t = steps - 1 - done
        at = (lane * steps + t) * width + c
        next_d_state = tl.load(d_states + at - width, inside & (t > 0), 0.0)
        next_target = tl.load(targets + at - width, inside & (t > 0), 0.0)
        before = tl.load(befores + at, inside, 0.0)
        clear = tl.load(reset + lane * steps + t, lane < lanes, 0)
        grad = d_state + carry
        d_pushed = grad * rate * (1 - target * target)
        tl.store(d_drive + at, d_pushed, inside)
        carry = tl.where(clear == 0, grad - grad * rate + _product(d_pushed, matrix, LANES), 0.0)
        d_rate += grad * (target - before)
        d_state, target = next_d_state, next_target
    tl.store(d_rates + lane * width + c, d_rate, inside)
    tl.store(d_initial + lane * width + c, carry, inside)


@triton.jit
def wide_forward_kernel(
    drive: tl.tensor, transposed: tl.tensor, rates: tl.tensor, reset: tl.tensor, initial: tl.tensor,
    states: tl.tensor, befores: tl.tensor, targets: tl.tensor,
    lanes: int, steps: int, width: int, LANES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.int64)[:, None]
    for t in range(steps):
        row = (lane * steps + t) * width
        keep = tl.load(reset + lane * steps + t, lane < lanes, 1) == 0
        for column in range(0, width, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            inside = (lane < lanes) & (c < width)
            h = tl.load(initial + lane * width + c, inside & keep & (t == 0), 0.0)
            h += tl.load(states + row - width + c, inside & keep & (t > 0), 0.0)
            tl.store(befores + row + c, h, inside)
        tl.debug_barrier()
        for column in range(0, width, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            inside = (lane < lanes) & (c < width)
            mixed = _wide_product(befores + row, lane < lanes, transposed, column, width, LANES, TILE)
            target = tanh(tl.load(drive + row + c, inside, 0.0) + mixed)
            before = tl.load(befores + row + c, inside, 0.0)
            tl.store(targets + row + c, target, inside)
            tl.store(states + row + c, before + tl.load(rates + c, c < width, 0.0) * (target - before), inside)
        tl.debug_barrier()


@triton.jit
def wide_backward_kernel(
    recurrent: tl.tensor, rates: tl.tensor, reset: tl.tensor, befores: tl.tensor, targets: tl.tensor,
    d_states: tl.tensor, d_drive: tl.tensor, d_rates: tl.tensor, d_initial: tl.tensor,
    lanes: int, steps: int, width: int, LANES: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES)).to(tl.int64)[:, None]
    carries, sums = d_initial + lane * width, d_rates + lane * width
    for done in range(steps):
        t = steps - 1 - done
        row = (lane * steps + t) * width
        keep = tl.load(reset + lane * steps + t, lane < lanes, 1) == 0
        for column in range(0, width, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            inside = (lane < lanes) & (c < width)
            grad = tl.load(d_states + row + c, inside, 0.0) + tl.load(carries + c, inside & (done > 0), 0.0)
            target = tl.load(targets + row + c, inside, 0.0)
            rate = tl.load(rates + c, c < width, 0.0)
            d_rate = tl.load(sums + c, inside & (done > 0), 0.0)
            d_rate += grad * (target - tl.load(befores + row + c, inside, 0.0))
            tl.debug_barrier()  # several threads may hold one element: all read it before one writes it
            tl.store(sums + c, d_rate, inside)
            tl.store(carries + c, grad - grad * rate, inside)
            tl.store(d_drive + row + c, grad * rate * (1 - target * target), inside)
        tl.debug_barrier()
        for column in range(0, width, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            inside = (lane < lanes) & (c < width)
            carry = tl.load(carries + c, inside, 0.0)
            carry += _wide_product(d_drive + row, lane < lanes, recurrent, column, width, LANES, TILE)
            tl.debug_barrier()
            tl.store(carries + c, tl.where(keep, carry, 0.0), inside)
        tl.debug_barrier()


def tiling(width: int, tf32: bool) -> dict[str, int]:
    """Does not depend on the batch, so a lane's sums are the same in any."""
    tile = max(triton.next_power_of_2(width), 16) if width <= _TILE else _WIDE_TILE
    return {"LANES": 16 if tf32 else 1, "TILE": tile}


def _launch(narrow: triton.JITFunction, wide: triton.JITFunction, like: Tensor, *tensors: Tensor) -> None:
    lanes, steps, width = like.shape
    tile = tiling(width, uses_tf32())
    kernel = narrow if width <= _TILE else wide
    kernel[(triton.cdiv(lanes, tile["LANES"]),)](*tensors, lanes, steps, width, **tile, **LAUNCH)


def forward(drive: Tensor, *others: Tensor) -> None:
    _launch(forward_kernel, wide_forward_kernel, drive, drive, *others)


def backward(recurrent: Tensor, rate: Tensor, reset: Tensor, befores: Tensor, *others: Tensor) -> None:
    _launch(backward_kernel, wide_backward_kernel, befores, recurrent, rate, reset, befores, *others)
