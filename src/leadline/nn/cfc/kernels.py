"""The CfC in Triton. A program steps `ROWS` whole sequences through time, so no program waits for another.

With TF32, sixteen sequences share each matmul on the tensor cores. In float32 a program has one sequence. A cell of up
to `_MAX_TILE` channels keeps its matrix and its state on the chip. A wider one passes its state through memory and
reads the matrix a tile at a time. The forward pass saves each step's `h_prev` and `target` (its tanh) for the backward.
"""

import triton
import triton.language as tl
from torch import Size, Tensor

from leadline.nn.tiles import tanh
from leadline.runtime.device import uses_tf32

_MAX_TILE = 128  # a float32 tile takes 64 kB, which any card since Ampere has in shared memory
_WIDE_TILE = 64


@triton.jit
def _matmul(x: tl.tensor, matrix: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    if ROWS == 1:
        product = tl.sum(tl.trans(x) * matrix, 0, keep_dims=True)
    else:
        product = tl.dot(x, matrix, input_precision="tf32")
    return product


@triton.jit
def _load_tile(matrix_ptr: tl.tensor, row: int, column: int, d_model: int, TILE: tl.constexpr) -> tl.tensor:
    rows, columns = row + tl.arange(0, TILE)[:, None], column + tl.arange(0, TILE)[None, :]
    return tl.load(matrix_ptr + rows * d_model + columns, (rows < d_model) & (columns < d_model), 0.0)


@triton.jit
def _wide_matmul(
    x_ptr: tl.tensor, row_mask: tl.tensor, matrix_ptr: tl.tensor, column: int, d_model: int,
    ROWS: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns one tile of the columns of `x @ matrix`, where `x_ptr` points at each sequence's row."""
    acc = tl.zeros([ROWS, TILE], tl.float32)
    for row in range(0, d_model, TILE):
        c = row + tl.arange(0, TILE)[None, :]
        x = tl.load(x_ptr + c, row_mask & (c < d_model), 0.0)
        acc += _matmul(x, _load_tile(matrix_ptr, row, column, d_model, TILE), ROWS)
    return acc


@triton.jit
def forward_kernel(
    drive_ptr: tl.tensor, recurrent_t_ptr: tl.tensor, rate_ptr: tl.tensor, reset_ptr: tl.tensor, initial_ptr: tl.tensor,
    states_ptr: tl.tensor, h_prev_ptr: tl.tensor, target_ptr: tl.tensor,
    batch: int, seq_len: int, d_model: int, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    b = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    c = tl.arange(0, TILE)[None, :]
    mask = (b < batch) & (c < d_model)
    matrix = _load_tile(recurrent_t_ptr, 0, 0, d_model, TILE)
    rate = tl.load(rate_ptr + c, c < d_model, 0.0)
    h = tl.load(initial_ptr + b * d_model + c, mask, 0.0)
    drive = tl.load(drive_ptr + b * seq_len * d_model + c, mask, 0.0)
    reset = tl.load(reset_ptr + b * seq_len, b < batch, 0)
    for t in range(seq_len):
        offs = (b * seq_len + t) * d_model + c
        # Prefetch the next step's inputs, so that the loads overlap with the matmul.
        next_drive = tl.load(drive_ptr + offs + d_model, mask & (t + 1 < seq_len), 0.0)
        next_reset = tl.load(reset_ptr + b * seq_len + t + 1, (b < batch) & (t + 1 < seq_len), 0)
        h_prev = tl.where(reset == 0, h, 0.0)
        target = tanh(drive + _matmul(h_prev, matrix, ROWS))
        h = h_prev + rate * (target - h_prev)
        tl.store(h_prev_ptr + offs, h_prev, mask)
        tl.store(target_ptr + offs, target, mask)
        tl.store(states_ptr + offs, h, mask)
        drive, reset = next_drive, next_reset


@triton.jit
def backward_kernel(
    recurrent_ptr: tl.tensor, rate_ptr: tl.tensor, reset_ptr: tl.tensor, h_prev_ptr: tl.tensor, target_ptr: tl.tensor,
    d_states_ptr: tl.tensor, d_drive_ptr: tl.tensor, d_rate_ptr: tl.tensor, d_initial_ptr: tl.tensor,
    batch: int, seq_len: int, d_model: int, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    b = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    c = tl.arange(0, TILE)[None, :]
    mask = (b < batch) & (c < d_model)
    matrix = _load_tile(recurrent_ptr, 0, 0, d_model, TILE)
    rate = tl.load(rate_ptr + c, c < d_model, 0.0)
    carry = tl.zeros([ROWS, TILE], tl.float32)
    d_rate = tl.zeros([ROWS, TILE], tl.float32)
    last = (b * seq_len + seq_len - 1) * d_model + c
    d_state = tl.load(d_states_ptr + last, mask, 0.0)
    target = tl.load(target_ptr + last, mask, 0.0)
    for i in range(seq_len):
        t = seq_len - 1 - i
        offs = (b * seq_len + t) * d_model + c
        next_d_state = tl.load(d_states_ptr + offs - d_model, mask & (t > 0), 0.0)
        next_target = tl.load(target_ptr + offs - d_model, mask & (t > 0), 0.0)
        h_prev = tl.load(h_prev_ptr + offs, mask, 0.0)
        reset = tl.load(reset_ptr + b * seq_len + t, b < batch, 0)
        d_h = d_state + carry
        d_drive = d_h * rate * (1 - target * target)
        tl.store(d_drive_ptr + offs, d_drive, mask)
        carry = tl.where(reset == 0, d_h - d_h * rate + _matmul(d_drive, matrix, ROWS), 0.0)
        d_rate += d_h * (target - h_prev)
        d_state, target = next_d_state, next_target
    tl.store(d_rate_ptr + b * d_model + c, d_rate, mask)
    tl.store(d_initial_ptr + b * d_model + c, carry, mask)


@triton.jit
def wide_forward_kernel(
    drive_ptr: tl.tensor, recurrent_t_ptr: tl.tensor, rate_ptr: tl.tensor, reset_ptr: tl.tensor, initial_ptr: tl.tensor,
    states_ptr: tl.tensor, h_prev_ptr: tl.tensor, target_ptr: tl.tensor,
    batch: int, seq_len: int, d_model: int, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    b = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    for t in range(seq_len):
        row = (b * seq_len + t) * d_model
        keep = tl.load(reset_ptr + b * seq_len + t, b < batch, 1) == 0
        for column in range(0, d_model, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            mask = (b < batch) & (c < d_model)
            h = tl.load(initial_ptr + b * d_model + c, mask & keep & (t == 0), 0.0)
            h += tl.load(states_ptr + row - d_model + c, mask & keep & (t > 0), 0.0)
            tl.store(h_prev_ptr + row + c, h, mask)
        tl.debug_barrier()
        for column in range(0, d_model, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            mask = (b < batch) & (c < d_model)
            feedback = _wide_matmul(h_prev_ptr + row, b < batch, recurrent_t_ptr, column, d_model, ROWS, TILE)
            target = tanh(tl.load(drive_ptr + row + c, mask, 0.0) + feedback)
            h_prev = tl.load(h_prev_ptr + row + c, mask, 0.0)
            tl.store(target_ptr + row + c, target, mask)
            tl.store(states_ptr + row + c, h_prev + tl.load(rate_ptr + c, c < d_model, 0.0) * (target - h_prev), mask)
        tl.debug_barrier()


@triton.jit
def wide_backward_kernel(
    recurrent_ptr: tl.tensor, rate_ptr: tl.tensor, reset_ptr: tl.tensor, h_prev_ptr: tl.tensor, target_ptr: tl.tensor,
    d_states_ptr: tl.tensor, d_drive_ptr: tl.tensor, d_rate_ptr: tl.tensor, d_initial_ptr: tl.tensor,
    batch: int, seq_len: int, d_model: int, ROWS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    b = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    carry_ptr, sum_ptr = d_initial_ptr + b * d_model, d_rate_ptr + b * d_model
    for i in range(seq_len):
        t = seq_len - 1 - i
        row = (b * seq_len + t) * d_model
        keep = tl.load(reset_ptr + b * seq_len + t, b < batch, 1) == 0
        for column in range(0, d_model, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            mask = (b < batch) & (c < d_model)
            d_h = tl.load(d_states_ptr + row + c, mask, 0.0) + tl.load(carry_ptr + c, mask & (i > 0), 0.0)
            target = tl.load(target_ptr + row + c, mask, 0.0)
            rate = tl.load(rate_ptr + c, c < d_model, 0.0)
            d_rate = tl.load(sum_ptr + c, mask & (i > 0), 0.0)
            d_rate += d_h * (target - tl.load(h_prev_ptr + row + c, mask, 0.0))
            tl.debug_barrier()  # several threads may hold one element: all read it before one writes it
            tl.store(sum_ptr + c, d_rate, mask)
            tl.store(carry_ptr + c, d_h - d_h * rate, mask)
            tl.store(d_drive_ptr + row + c, d_h * rate * (1 - target * target), mask)
        tl.debug_barrier()
        for column in range(0, d_model, TILE):
            c = column + tl.arange(0, TILE)[None, :]
            mask = (b < batch) & (c < d_model)
            carry = tl.load(carry_ptr + c, mask, 0.0)
            carry += _wide_matmul(d_drive_ptr + row, b < batch, recurrent_ptr, column, d_model, ROWS, TILE)
            tl.debug_barrier()
            tl.store(carry_ptr + c, tl.where(keep, carry, 0.0), mask)
        tl.debug_barrier()


def _launch(narrow: triton.JITFunction, wide: triton.JITFunction, shape: Size, *tensors: Tensor) -> None:
    """Tiles by `d_model` alone, so that a sequence's sums are the same in any batch."""
    batch, _, d_model = shape
    kernel, tile = (narrow, max(triton.next_power_of_2(d_model), 16)) if d_model <= _MAX_TILE else (wide, _WIDE_TILE)
    rows = 16 if uses_tf32() else 1
    # One stage: a pipelined load could run ahead of the store that it depends on.
    kernel[(triton.cdiv(batch, rows),)](*tensors, *shape, ROWS=rows, TILE=tile, num_warps=8, num_stages=1)


def forward(shape: Size, *tensors: Tensor) -> None:
    _launch(forward_kernel, wide_forward_kernel, shape, *tensors)


def backward(shape: Size, *tensors: Tensor) -> None:
    _launch(backward_kernel, wide_backward_kernel, shape, *tensors)
