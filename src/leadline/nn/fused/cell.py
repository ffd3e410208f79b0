"""`CfC`. A program walks some lanes through time with its matrix on the chip, and loads several steps ahead."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.cfc import cfc_scan
from leadline.nn.fused import linear
from leadline.nn.fused.tiles import Launch, finer_like, load, load_row, partial_sums, sizes, store, summed, tanh
from leadline.nn.layers import CfC

FORWARD, BACKWARD, PRODUCTS = Launch(8, 8, 4), Launch(8, 4, 4), Launch(32, 4, 3, 2)


@triton.jit
def forward_kernel(
    drives: tl.tensor, recurrent: tl.tensor, rates: tl.tensor, reset: tl.tensor, initial: tl.tensor,
    states: tl.tensor, befores: tl.tensor, targets: tl.tensor, last: tl.tensor, lanes: int, steps: int,
    OUT: tl.constexpr, OUT_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * ROWS
    lane, c = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, OUT_PAD)[None, :]
    inside, starts = (lane < lanes) & (c < OUT), lane * steps * OUT + c
    matrix = tl.trans(load(recurrent, 0, OUT, OUT, OUT_PAD, OUT_PAD).to(drives.dtype.element_ty))
    rate, h = load_row(rates, OUT, OUT_PAD), load(initial, first, lanes, OUT, ROWS, OUT_PAD)
    clear = tl.load(reset + lane * steps, lane < lanes, 0)
    for t in tl.range(0, steps, num_stages=STAGES):
        at = starts + t * OUT
        next_clear = tl.load(reset + lane * steps + t + 1, (lane < lanes) & (t + 1 < steps), 0)
        before = tl.where(clear == 0, h, 0.0)
        operand = before.to(matrix.dtype)
        target = tanh(tl.dot(operand, matrix) + tl.load(drives + at, inside, 0.0))
        h, clear = before + rate * (target - before), next_clear
        tl.store(befores + at, operand, inside)
        tl.store(targets + at, target, inside)
        tl.store(states + at, h, inside)
    store(last, first, lanes, OUT, h)


@triton.jit
def backward_kernel(
    recurrent: tl.tensor, rates: tl.tensor, reset: tl.tensor, befores: tl.tensor, targets: tl.tensor,
    d_states: tl.tensor, d_last: tl.tensor, d_drives: tl.tensor, d_rates: tl.tensor, lanes: int, steps: int,
    OUT: tl.constexpr, OUT_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * ROWS
    lane, c = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.arange(0, OUT_PAD)[None, :]
    inside, starts = (lane < lanes) & (c < OUT), lane * steps * OUT + c
    matrix = load(recurrent, 0, OUT, OUT, OUT_PAD, OUT_PAD).to(befores.dtype.element_ty)
    rate, carry = load_row(rates, OUT, OUT_PAD), load(d_last, first, lanes, OUT, ROWS, OUT_PAD)
    d_rate = tl.zeros([ROWS, OUT_PAD], tl.float32)
    for done in tl.range(0, steps, num_stages=STAGES):
        t = steps - 1 - done
        at = starts + t * OUT
        clear = tl.load(reset + lane * steps + t, lane < lanes, 0)
        grad, target = carry + tl.load(d_states + at, inside, 0.0), tl.load(targets + at, inside, 0.0).to(tl.float32)
        d_drive = (grad * rate * (1 - target * target)).to(matrix.dtype)
        carry = tl.where(clear == 0, tl.dot(d_drive, matrix, grad - grad * rate), 0.0)
        d_rate += grad * (target - tl.load(befores + at, inside, 0.0))
        tl.store(d_drives + at, d_drive, inside)
    store(d_rates, first, lanes, OUT, d_rate)


@triton.jit
def products_kernel(
    d_drives: tl.tensor, befores: tl.tensor, partial: tl.tensor, rows: int,
    OUT: tl.constexpr, OUT_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    total = tl.zeros([OUT_PAD, OUT_PAD], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        d_drive = load(d_drives, first, rows, OUT, ROWS, OUT_PAD)
        total = tl.dot(tl.trans(d_drive), load(befores, first, rows, OUT, ROWS, OUT_PAD), total)
    store(partial + tl.program_id(0) * OUT * OUT, 0, OUT, OUT, total)


class _Cell(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        reset: Tensor,
        initial: Tensor,
        weight: Tensor,
        bias: Tensor,
        recurrent: Tensor,
        rate: Tensor,
    ) -> tuple[Tensor, Tensor]:
        drive = linear.forward(x, weight, bias, x.dtype)
        states, befores, last = torch.empty_like(drive), torch.empty_like(drive), torch.empty_like(initial)
        targets = finer_like(drive)  # near ±1, bf16 would round their slopes to 0
        tensors = drive, recurrent, rate, reset, initial, states, befores, targets, last
        FORWARD(
            forward_kernel, (triton.cdiv(len(reset), FORWARD.rows),), *tensors, *reset.shape, **sizes(OUT=len(rate))
        )
        ctx.save_for_backward(x, weight, recurrent, rate, reset, befores, targets)
        return states, last

    @staticmethod
    def backward(ctx: Any, d_states: Tensor, d_last: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, recurrent, rate, reset, befores, targets = ctx.saved_tensors
        d_drive, d_rate, shape = torch.empty_like(befores), partial_sums(len(reset), rate), sizes(OUT=len(rate))
        tensors = recurrent, rate, reset, befores, targets, d_states.contiguous(), d_last.contiguous(), d_drive, d_rate
        BACKWARD(backward_kernel, (triton.cdiv(len(reset), BACKWARD.rows),), *tensors, *reset.shape, **shape)
        partial = partial_sums(PRODUCTS.programs(x), recurrent)
        PRODUCTS(products_kernel, (len(partial),), d_drive, befores, partial, len(x), **shape)
        d_x, d_weight, d_bias = linear.backward(x, weight, d_drive)
        return d_x, None, None, d_weight, d_bias, *summed(partial, recurrent), d_rate.sum(0)


def cell_states(layer: CfC, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """`x` is [lanes * steps, inputs]. The last state is float32, and has a gradient."""
    if x.dtype == torch.float32 and not torch.is_grad_enabled():
        drive = linear.forward(x, layer.w.weight, layer.w.bias, x.dtype).unflatten(0, reset.shape)
        states = cfc_scan(drive, layer.r, layer.rate(), reset, state)
        return states.flatten(0, 1), states[:, -1]
    states, last = _Cell.apply(x, reset, state.contiguous(), layer.w.weight, layer.w.bias, layer.r, layer.rate())
    return states, last
