"""`StateSpace` fused with the LayerNorm after it, so that the block's wide output reaches memory only once normed."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from leadline.nn import tiles
from leadline.nn.fused import linear
from leadline.nn.layers import StateSpace
from leadline.nn.scan import kernels as scan
from leadline.nn.tiles import Launcher, dims, dot, load, load_row, rounded, store, store_row

FORWARD, FORWARD_FP32, BACKWARD = Launcher(32, 4, 3, 4), Launcher(32, 4, 2, 2), Launcher(32, 4, 2, 2)
_EPSILON = tl.constexpr(1e-5)  # LayerNorm's default


@triton.jit
def _normalized(
    x: tl.tensor, state: tl.tensor, w_in: tl.tensor, bias: tl.tensor, w_c: tl.tensor, OUT: tl.constexpr
) -> tl.tensor:
    """Returns the block's output with a mean of 0 and a variance of 1, and the reciprocal of its standard deviation."""
    y = dot(state, tl.trans(w_c), dot(x, tl.trans(w_in))) + bias
    y = tl.where(tl.arange(0, y.shape[1])[None, :] < OUT, y - tl.sum(y, 1, keep_dims=True) * (1 / OUT), 0.0)
    rstd = tl.rsqrt(tl.sum(rounded(y * y), 1, keep_dims=True) * (1 / OUT) + _EPSILON)
    return y * rstd, rstd


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor, states_ptr: tl.tensor, w_in_ptr: tl.tensor, bias_ptr: tl.tensor, w_c_ptr: tl.tensor,
    gamma_ptr: tl.tensor, beta_ptr: tl.tensor, out_ptr: tl.tensor, rows: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    STATE: tl.constexpr, STATE_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    w_in = load(w_in_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(x_ptr.dtype.element_ty)
    w_c = load(w_c_ptr, 0, OUT, STATE, OUT_PAD, STATE_PAD).to(w_in.dtype)
    bias = load_row(bias_ptr, OUT, OUT_PAD)
    gamma, beta = load_row(gamma_ptr, OUT, OUT_PAD), load_row(beta_ptr, OUT, OUT_PAD)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x, state = load(x_ptr, row, rows, IN, ROWS, IN_PAD), load(states_ptr, row, rows, STATE, ROWS, STATE_PAD)
        y, _ = _normalized(x, state.to(x.dtype), w_in, bias, w_c, OUT)
        store(out_ptr, row, rows, OUT, y * gamma + beta)


@triton.jit
def backward_kernel(
    x_ptr: tl.tensor, states_ptr: tl.tensor, w_in_ptr: tl.tensor, bias_ptr: tl.tensor, w_c_ptr: tl.tensor,
    gamma_ptr: tl.tensor, d_out_ptr: tl.tensor, d_y_ptr: tl.tensor, d_states_ptr: tl.tensor, partials_ptr: tl.tensor,
    rows: int, IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    STATE: tl.constexpr, STATE_PAD: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    w_in = load(w_in_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(x_ptr.dtype.element_ty)
    w_c = load(w_c_ptr, 0, OUT, STATE, OUT_PAD, STATE_PAD).to(w_in.dtype)
    bias, gamma = load_row(bias_ptr, OUT, OUT_PAD), load_row(gamma_ptr, OUT, OUT_PAD)
    d_w_c = tl.zeros([OUT_PAD, STATE_PAD], tl.float32)
    d_gamma, d_beta = tl.zeros([OUT_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        x = load(x_ptr, row, rows, IN, ROWS, IN_PAD)
        state = load(states_ptr, row, rows, STATE, ROWS, STATE_PAD).to(x.dtype)
        y, rstd = _normalized(x, state, w_in, bias, w_c, OUT)
        d_norm = load(d_out_ptr, row, rows, OUT, ROWS, OUT_PAD).to(tl.float32)
        d_gamma += tl.sum(d_norm * y, 0)
        d_beta += tl.sum(d_norm, 0)
        d_norm *= gamma
        correction = tl.sum(rounded(d_norm), 1, keep_dims=True) + y * tl.sum(rounded(d_norm * y), 1, keep_dims=True)
        d_y = ((d_norm - correction * (1 / OUT)) * rstd).to(x.dtype)
        store(d_y_ptr, row, rows, OUT, d_y)
        store(d_states_ptr, row, rows, STATE, tl.dot(d_y, w_c))
        d_w_c = tl.dot(tl.trans(d_y), state, d_w_c)
    partials_ptr += tl.program_id(0) * (OUT * (STATE + 2))
    store(partials_ptr, 0, OUT, STATE, d_w_c)
    store_row(partials_ptr + OUT * STATE, OUT, d_gamma)
    store_row(partials_ptr + OUT * (STATE + 1), OUT, d_beta)


class _FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, reset: Tensor, initial: Tensor, w_gates: Tensor, gate_bias: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        gates = linear.forward(x, w_gates, gate_bias, torch.float32).view(*reset.shape, -1)
        states, out = initial.new_empty(*reset.shape, initial.shape[1]), x.new_empty(len(x), len(weights[0]))
        scan.forward(*gates.chunk(2, -1), reset, initial, states)
        ctx.sizes = dims(IN=x.shape[1], OUT=out.shape[1], STATE=initial.shape[1])
        launch = FORWARD_FP32 if x.dtype == torch.float32 else FORWARD
        launch(forward_kernel, (launch.programs(x),), x, states, *weights, out, len(x), **ctx.sizes)
        ctx.save_for_backward(x, reset, initial, gates, states, w_gates, *weights)
        final = states[:, -1]
        ctx.mark_non_differentiable(final)
        ctx.set_materialize_grads(False)
        return out, final

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, reset, initial, gates, states, w_gates, w_in, bias, w_c, gamma, beta = ctx.saved_tensors
        d_out = d_out.contiguous()
        partials = tiles.empty_partials(BACKWARD.programs(x), w_c, gamma, beta)
        d_y, d_states = torch.empty_like(d_out), torch.empty_like(states)
        d_gates = torch.empty_like(gates, dtype=x.dtype)
        tensors = x, states, w_in, bias, w_c, gamma, d_out, d_y, d_states, partials
        BACKWARD(backward_kernel, (len(partials),), *tensors, len(x), **ctx.sizes)
        d_z, d_v = d_gates.chunk(2, -1)
        scan.backward(*gates.chunk(2, -1), reset, initial, states, d_states, d_z, d_v, torch.empty_like(initial))
        d_x, d_w_in, d_bias, *d_gate_parameters = linear.backward(x, w_in, d_y, w_gates, d_gates)
        return d_x, None, None, *d_gate_parameters, d_w_in, d_bias, *tiles.sum_partials(partials, w_c, gamma, beta)


def state_space_with_norm(
    layer: StateSpace, norm: nn.LayerNorm, x: Tensor, reset: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns `norm(layer(x))` for `x`, [batch * seq_len, d_in], and the final state."""
    w_gates, gate_bias = layer.gates()
    w_in, bias = layer.w_in.weight, layer.w_in.bias
    # The gates are linear in x, so they can skip the wide layer.
    folded_weights = w_gates @ w_in, torch.addmv(gate_bias, w_gates, bias)
    weights = w_in, bias, layer.w_c.weight, norm.weight, norm.bias
    out, final = _FusedBlock.apply(x, reset, state.contiguous(), *folded_weights, *weights)
    return out, final
