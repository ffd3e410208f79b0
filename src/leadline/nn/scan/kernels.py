"""The gated scan in Triton. A program takes some channels of one sequence, and scans them `ROWS` steps at a time."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _combine(decay_1: tl.tensor, sum_1: tl.tensor, decay_2: tl.tensor, sum_2: tl.tensor) -> tl.tensor:
    return decay_1 * decay_2, decay_2 * sum_1 + sum_2


@triton.jit
def _scan_tile(decay: tl.tensor, update: tl.tensor, carry: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Returns the state at every row, and the last row's alone, which is the next tile's carry."""
    decay, update = tl.associative_scan((decay, update), 0, _combine)
    states = decay * carry[None, :] + update
    return states, tl.sum(tl.where(tl.arange(0, ROWS)[:, None] == ROWS - 1, states, 0.0), 0)


@triton.jit
def forward_kernel(
    z_ptr: tl.tensor, v_ptr: tl.tensor, reset_ptr: tl.tensor, initial_ptr: tl.tensor, states_ptr: tl.tensor,
    stride_zb: int, stride_zt: int, stride_zc: int, stride_vb: int, stride_vt: int, stride_vc: int,
    seq_len: int, d_state: int, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    c = channel[None, :]
    carry = tl.load(initial_ptr + b * d_state + channel, channel < d_state, 0.0)
    for start in range(0, seq_len, ROWS):
        t = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        mask = (t < seq_len) & (c < d_state)
        z = tl.load(z_ptr + b * stride_zb + t * stride_zt + c * stride_zc, mask, 0.0)
        v = tl.load(v_ptr + b * stride_vb + t * stride_vt + c * stride_vc, mask, 0.0)
        keep = tl.load(reset_ptr + b * seq_len + t, t < seq_len, 0) == 0
        states, carry = _scan_tile(tl.where(keep, tl.sigmoid(z), 0.0), tl.sigmoid(-z) * v, carry, ROWS)
        tl.store(states_ptr + (b * seq_len + t) * d_state + c, states, mask)


@triton.jit
def backward_kernel(
    z_ptr: tl.tensor, v_ptr: tl.tensor, reset_ptr: tl.tensor, initial_ptr: tl.tensor, states_ptr: tl.tensor,
    d_states_ptr: tl.tensor, d_z_ptr: tl.tensor, d_v_ptr: tl.tensor, d_initial_ptr: tl.tensor, stride_grad_t: int,
    stride_zb: int, stride_zt: int, stride_zc: int, stride_vb: int, stride_vt: int, stride_vc: int,
    seq_len: int, d_state: int, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    c = channel[None, :]
    initial = tl.load(initial_ptr + b * d_state + c, c < d_state, 0.0)
    carry = tl.zeros([CHANNELS], tl.float32)
    for start in range(0, seq_len, ROWS):
        # The same scan with time reversed: a step's gradient is its own plus the next one's, decayed.
        t = (seq_len - 1 - start - tl.arange(0, ROWS)).to(tl.int64)[:, None]
        mask = (t >= 0) & (c < d_state)
        offs = (b * seq_len + t) * d_state + c
        z_ptrs = z_ptr + b * stride_zb + t * stride_zt + c * stride_zc
        has_next = (t >= 0) & (t + 1 < seq_len)
        next_keep = tl.load(reset_ptr + b * seq_len + t + 1, has_next, 1) == 0
        next_decay = tl.where(next_keep, tl.sigmoid(tl.load(z_ptrs + stride_zt, mask & has_next, 0.0)), 0.0)
        # Rows before the start pass the gradient on unchanged, so the carry ends as step 0's.
        d_s, carry = _scan_tile(tl.where(t >= 0, next_decay, 1.0), tl.load(d_states_ptr + offs, mask, 0.0), carry, ROWS)

        z = tl.load(z_ptrs, mask, 0.0)
        v = tl.load(v_ptr + b * stride_vb + t * stride_vt + c * stride_vc, mask, 0.0)
        keep = tl.load(reset_ptr + b * seq_len + t, t >= 0, 0) == 0
        s_prev = tl.where(t == 0, initial, tl.load(states_ptr + offs - d_state, mask & (t > 0), 0.0))
        d_v = d_s * tl.sigmoid(-z)
        grad_offs = (b * seq_len + t) * stride_grad_t + c
        tl.store(d_v_ptr + grad_offs, d_v, mask)
        tl.store(d_z_ptr + grad_offs, d_v * tl.sigmoid(z) * (tl.where(keep, s_prev, 0.0) - v), mask)

    first_decay = tl.sigmoid(tl.load(z_ptr + b * stride_zb + channel * stride_zc, channel < d_state, 0.0))
    first_decay = tl.where(tl.load(reset_ptr + b * seq_len) == 0, first_decay, 0.0)
    tl.store(d_initial_ptr + b * d_state + channel, carry * first_decay, channel < d_state)


def _launch(kernel: triton.JITFunction, z: Tensor, v: Tensor, *others: Tensor | int) -> None:
    """Tiles by `d_state` alone, so that a sequence's sums are the same in any batch."""
    batch, seq_len, d_state = v.shape
    channels = min(triton.next_power_of_2(d_state), 32)
    rows = min(1024 // channels, 256)
    grid = (batch, triton.cdiv(d_state, channels))
    kernel[grid](z, v, *others, *z.stride(), *v.stride(), seq_len, d_state, ROWS=rows, CHANNELS=channels)


def forward(*tensors: Tensor) -> None:
    _launch(forward_kernel, *tensors)


def backward(*tensors: Tensor) -> None:
    """Passes on the time stride of `d_v` too, since `d_z` and `d_v` may be the two halves of wider rows."""
    _launch(backward_kernel, *tensors, tensors[-2].stride(1))
