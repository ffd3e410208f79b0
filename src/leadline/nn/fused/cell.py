"""The fused `CfC`. A program steps `ROWS` sequences through time, keeps its matrix on the chip and prefetches."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn import tiles
from leadline.nn.cfc import cfc_scan
from leadline.nn.fused import linear
from leadline.nn.layers import CfC
from leadline.nn.tiles import Launcher, dims, load, load_row, store, tanh

FORWARD, BACKWARD, RECURRENT_GRAD = Launcher(8, 8, 4), Launcher(8, 4, 4), Launcher(32, 4, 3, 2)


@triton.jit
def forward_kernel(
    drive_ptr: tl.tensor, recurrent_ptr: tl.tensor, rate_ptr: tl.tensor, reset_ptr: tl.tensor, initial_ptr: tl.tensor,
    states_ptr: tl.tensor, h_prev_ptr: tl.tensor, target_ptr: tl.tensor, final_ptr: tl.tensor, batch: int, seq_len: int,
    OUT: tl.constexpr, OUT_PAD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS
    b, c = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, OUT_PAD)[None, :]
    mask, starts = (b < batch) & (c < OUT), b * seq_len * OUT + c
    matrix = tl.trans(load(recurrent_ptr, 0, OUT, OUT, OUT_PAD, OUT_PAD).to(drive_ptr.dtype.element_ty))
    rate = load_row(rate_ptr, OUT, OUT_PAD)
    h = load(initial_ptr, row, batch, OUT, ROWS, OUT_PAD)
    reset = tl.load(reset_ptr + b * seq_len, b < batch, 0)
    for t in tl.range(0, seq_len, num_stages=STAGES):
        offs = starts + t * OUT
        next_reset = tl.load(reset_ptr + b * seq_len + t + 1, (b < batch) & (t + 1 < seq_len), 0)
        h_prev = tl.where(reset == 0, h, 0.0)
        operand = h_prev.to(matrix.dtype)
        target = tanh(tl.dot(operand, matrix) + tl.load(drive_ptr + offs, mask, 0.0))
        h = h_prev + rate * (target - h_prev)
        reset = next_reset
        tl.store(h_prev_ptr + offs, operand, mask)
        tl.store(target_ptr + offs, target, mask)
        tl.store(states_ptr + b * seq_len * WIDTH + c + t * WIDTH, h, mask)
    store(final_ptr, row, batch, OUT, h)


@triton.jit
def backward_kernel(
    recurrent_ptr: tl.tensor, rate_ptr: tl.tensor, reset_ptr: tl.tensor, h_prev_ptr: tl.tensor, target_ptr: tl.tensor,
    d_states_ptr: tl.tensor, d_final_ptr: tl.tensor, d_drive_ptr: tl.tensor, d_rate_ptr: tl.tensor,
    batch: int, seq_len: int,
    OUT: tl.constexpr, OUT_PAD: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS
    b, c = (row + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, OUT_PAD)[None, :]
    mask, starts = (b < batch) & (c < OUT), b * seq_len * OUT + c
    matrix = load(recurrent_ptr, 0, OUT, OUT, OUT_PAD, OUT_PAD).to(h_prev_ptr.dtype.element_ty)
    rate = load_row(rate_ptr, OUT, OUT_PAD)
    carry = load(d_final_ptr, row, batch, OUT, ROWS, OUT_PAD)
    d_rate = tl.zeros([ROWS, OUT_PAD], tl.float32)
    for i in tl.range(0, seq_len, num_stages=STAGES):
        t = seq_len - 1 - i
        offs = starts + t * OUT
        reset = tl.load(reset_ptr + b * seq_len + t, b < batch, 0)
        d_h = carry + tl.load(d_states_ptr + b * seq_len * WIDTH + c + t * WIDTH, mask, 0.0)
        target = tl.load(target_ptr + offs, mask, 0.0).to(tl.float32)
        d_drive = (d_h * rate * (1 - target * target)).to(matrix.dtype)
        carry = tl.where(reset == 0, tl.dot(d_drive, matrix, d_h - d_h * rate), 0.0)
        d_rate += d_h * (target - tl.load(h_prev_ptr + offs, mask, 0.0))
        tl.store(d_drive_ptr + offs, d_drive, mask)
    store(d_rate_ptr, row, batch, OUT, d_rate)


@triton.jit
def recurrent_grad_kernel(
    d_drive_ptr: tl.tensor, h_prev_ptr: tl.tensor, partials_ptr: tl.tensor, rows: int,
    OUT: tl.constexpr, OUT_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    acc = tl.zeros([OUT_PAD, OUT_PAD], tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        d_drive = load(d_drive_ptr, row, rows, OUT, ROWS, OUT_PAD)
        acc = tl.dot(tl.trans(d_drive), load(h_prev_ptr, row, rows, OUT, ROWS, OUT_PAD), acc)
    store(partials_ptr + tl.program_id(0) * OUT * OUT, 0, OUT, OUT, acc)


class _FusedCfC(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, reset: Tensor, initial: Tensor, skips: bool, *parameters: Tensor
    ) -> tuple[Tensor, Tensor]:
        weight, bias, recurrent, rate = parameters
        states = x.new_empty(len(x), len(rate) + skips * x.shape[1])
        drive = linear.forward(x, weight, bias, x.dtype, states if skips else None)
        h_prev, final = torch.empty_like(drive), torch.empty_like(initial)
        ctx.sizes = dims(OUT=len(rate)) | {"WIDTH": states.shape[1]}
        target = tiles.empty_precise_like(drive)  # near ±1, bf16 would round the slope of tanh to 0
        tensors = drive, recurrent, rate, reset, initial, states, h_prev, target, final
        FORWARD(forward_kernel, (triton.cdiv(len(reset), FORWARD.rows),), *tensors, *reset.shape, **ctx.sizes)
        ctx.save_for_backward(x, weight, recurrent, rate, reset, h_prev, target)
        return states, final

    @staticmethod
    def backward(ctx: Any, d_states: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, recurrent, rate, reset, h_prev, target = ctx.saved_tensors
        sizes, d_states = dims(OUT=len(rate)), d_states.contiguous()
        d_drive, d_rate = torch.empty_like(h_prev), tiles.empty_partials(len(reset), rate)
        tensors = recurrent, rate, reset, h_prev, target, d_states, d_final.contiguous(), d_drive, d_rate
        BACKWARD(backward_kernel, (triton.cdiv(len(reset), BACKWARD.rows),), *tensors, *reset.shape, **ctx.sizes)
        partials = tiles.empty_partials(RECURRENT_GRAD.programs(x), recurrent)
        RECURRENT_GRAD(recurrent_grad_kernel, (len(partials),), d_drive, h_prev, partials, len(x), **sizes)
        d_skip = d_states if d_states.shape[1] > len(rate) else None
        d_x, d_weight, d_bias = linear.backward(x, weight, d_drive, d_skip=d_skip)
        return d_x, None, None, None, d_weight, d_bias, *tiles.sum_partials(partials, recurrent), d_rate.sum(0)


def cfc_layer(layer: CfC, x: Tensor, reset: Tensor, state: Tensor, *, skips: bool) -> tuple[Tensor, Tensor]:
    """Returns all states for `x`, [batch * seq_len, d_in], and the final one, which is float32 and has a gradient.

    If it `skips`, each state is followed by its input.
    """
    if x.dtype == torch.float32 and not torch.is_grad_enabled():
        drive = linear.forward(x, layer.w.weight, layer.w.bias, x.dtype).unflatten(0, reset.shape)
        states = cfc_scan(drive, layer.r, layer.rate(), reset, state)
        return torch.cat([states.flatten(0, 1), x], 1) if skips else states.flatten(0, 1), states[:, -1]
    parameters = layer.w.weight, layer.w.bias, layer.r, layer.rate()
    states, final = _FusedCfC.apply(x, reset, state.contiguous(), skips, *parameters)
    return states, final
