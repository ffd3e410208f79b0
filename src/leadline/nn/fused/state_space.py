"""`StateSpace` and the LayerNorm after it. The block's wide output never reaches memory before it is normed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from leadline.nn.fused import linear
from leadline.nn.fused.tiles import Launch, dot, load, load_row, partial_sums, rounded, sizes, store, store_row, summed
from leadline.nn.layers import StateSpace
from leadline.nn.scan import kernels as scan

FORWARD, EXACT, BACKWARD = Launch(32, 4, 3, 4), Launch(32, 4, 2, 2), Launch(32, 4, 2, 2)
_EPSILON = tl.constexpr(1e-5)  # LayerNorm's default


@triton.jit
def _standardised(
    x: tl.tensor, state: tl.tensor, w_in: tl.tensor, bias: tl.tensor, w_c: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    """The block's output with a mean of 0 and a variance of 1, and what it was multiplied by."""
    y = dot(state, tl.trans(w_c), dot(x, tl.trans(w_in))) + bias
    y = tl.where(tl.arange(0, y.shape[1])[None, :] < OUT, y - tl.sum(y, 1, keep_dims=True) * (1 / OUT), 0.0)
    scale = tl.rsqrt(tl.sum(rounded(y * y), 1, keep_dims=True) * (1 / OUT) + _EPSILON)
    return y * scale, scale


@triton.jit
def forward_kernel(
    xs: tl.tensor, states: tl.tensor, w_ins: tl.tensor, biases: tl.tensor, w_cs: tl.tensor, gains: tl.tensor,
    shifts: tl.tensor, outs: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    STATE: tl.constexpr, STATE_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    w_in = load(w_ins, 0, OUT, IN, OUT_PAD, IN_PAD).to(xs.dtype.element_ty)
    w_c, bias = load(w_cs, 0, OUT, STATE, OUT_PAD, STATE_PAD).to(w_in.dtype), load_row(biases, OUT, OUT_PAD)
    gain, shift = load_row(gains, OUT, OUT_PAD), load_row(shifts, OUT, OUT_PAD)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x, state = load(xs, first, rows, IN, ROWS, IN_PAD), load(states, first, rows, STATE, ROWS, STATE_PAD)
        y, _ = _standardised(x, state.to(x.dtype), w_in, bias, w_c, OUT)
        store(outs, first, rows, OUT, y * gain + shift)


@triton.jit
def backward_kernel(
    xs: tl.tensor, states: tl.tensor, w_ins: tl.tensor, biases: tl.tensor, w_cs: tl.tensor, gains: tl.tensor,
    d_outs: tl.tensor, d_ys: tl.tensor, d_states: tl.tensor, partial: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    STATE: tl.constexpr, STATE_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    w_in = load(w_ins, 0, OUT, IN, OUT_PAD, IN_PAD).to(xs.dtype.element_ty)
    w_c = load(w_cs, 0, OUT, STATE, OUT_PAD, STATE_PAD).to(w_in.dtype)
    bias, gain = load_row(biases, OUT, OUT_PAD), load_row(gains, OUT, OUT_PAD)
    d_w_c = tl.zeros([OUT_PAD, STATE_PAD], tl.float32)
    d_gain, d_shift = tl.zeros([OUT_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(xs, first, rows, IN, ROWS, IN_PAD)
        state = load(states, first, rows, STATE, ROWS, STATE_PAD).to(x.dtype)
        y, scale = _standardised(x, state, w_in, bias, w_c, OUT)
        d = load(d_outs, first, rows, OUT, ROWS, OUT_PAD).to(tl.float32)
        d_gain += tl.sum(d * y, 0)
        d_shift += tl.sum(d, 0)
        d *= gain
        along = tl.sum(rounded(d), 1, keep_dims=True) + y * tl.sum(rounded(d * y), 1, keep_dims=True)
        d_y = ((d - along * (1 / OUT)) * scale).to(x.dtype)
        store(d_ys, first, rows, OUT, d_y)
        store(d_states, first, rows, STATE, tl.dot(d_y, w_c))
        d_w_c = tl.dot(tl.trans(d_y), state, d_w_c)
    partial += tl.program_id(0) * (OUT * (STATE + 2))
    store(partial, 0, OUT, STATE, d_w_c)
    store_row(partial + OUT * STATE, OUT, d_gain)
    store_row(partial + OUT * (STATE + 1), OUT, d_shift)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, reset: Tensor, initial: Tensor, w_gates: Tensor, gate_bias: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates = linear.forward(x, w_gates, gate_bias, torch.float32).view(*reset.shape, -1)
        states, out = initial.new_empty(*reset.shape, initial.shape[1]), x.new_empty(len(x), len(weights[0]))
        scan.forward(*gates.chunk(2, -1), reset, initial, states)
        ctx.sizes = sizes(IN=x.shape[1], OUT=out.shape[1], STATE=initial.shape[1])
        launch = EXACT if x.dtype == torch.float32 else FORWARD
        launch(forward_kernel, (launch.programs(x),), x, states, *weights, out, len(x), **ctx.sizes)
        ctx.save_for_backward(x, reset, initial, gates, states, w_gates, *weights)
        ctx.mark_non_differentiable(last := states[:, -1])
        ctx.set_materialize_grads(False)
        return out, last

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, reset, initial, gates, states, w_gates, w_in, bias, w_c, gain, shift = ctx.saved_tensors
        d_out, partial = d_out.contiguous(), partial_sums(BACKWARD.programs(x), w_c, gain, shift)
        d_y, d_states, d_gates = (
            torch.empty_like(d_out),
            torch.empty_like(states),
            torch.empty_like(gates, dtype=x.dtype),
        )
        BACKWARD(
            backward_kernel,
            (len(partial),),
            x,
            states,
            w_in,
            bias,
            w_c,
            gain,
            d_out,
            d_y,
            d_states,
            partial,
            len(x),
            **ctx.sizes,
        )
        d_z, d_v = d_gates.chunk(2, -1)
        scan.backward(*gates.chunk(2, -1), reset, initial, states, d_states, d_z, d_v, torch.empty_like(initial))
        d_x, d_w_in, d_bias, *of_gates = linear.backward(x, w_in, d_y, w_gates, d_gates)
        return d_x, None, None, *of_gates, d_w_in, d_bias, *summed(partial, w_c, gain, shift)


def normed_block(
    layer: StateSpace, norm: nn.LayerNorm, x: Tensor, reset: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """`x` is [lanes * steps, inputs]. The gates are linear in it, so they are worked out without the wide layer."""
    (w_gates, gate_bias), w_in, bias = layer.gates(), layer.w_in.weight, layer.w_in.bias
    folded = w_gates @ w_in, torch.addmv(gate_bias, w_gates, bias)
    out, last = _Block.apply(
        x, reset, state.contiguous(), *folded, w_in, bias, layer.w_c.weight, norm.weight, norm.bias
    )
    return out, last
