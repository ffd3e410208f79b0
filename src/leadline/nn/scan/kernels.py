"""The gated scan in Triton. A program owns some channels of one lane, and scans them a tile at a time."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _compose(decay_1: tl.tensor, sum_1: tl.tensor, decay_2: tl.tensor, sum_2: tl.tensor) -> tl.tensor:
    return decay_1 * decay_2, decay_2 * sum_1 + sum_2


@triton.jit
def _scan_tile(decay: tl.tensor, intake: tl.tensor, carry: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Every row's state, and the last row's alone."""
    decay, intake = tl.associative_scan((decay, intake), 0, _compose)
    states = decay * carry[None, :] + intake
    return states, tl.sum(tl.where(tl.arange(0, ROWS)[:, None] == ROWS - 1, states, 0.0), 0)


@triton.jit
def forward_kernel(
    z: tl.tensor, v: tl.tensor, reset: tl.tensor, initial: tl.tensor, states: tl.tensor,
    z_lane: int, z_step: int, z_channel: int, v_lane: int, v_step: int, v_channel: int,
    steps: int, width: int, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    c = channel[None, :]
    carry = tl.load(initial + lane * width + channel, channel < width, 0.0)
    for start in range(0, steps, ROWS):
        t = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (t < steps) & (c < width)
        gate = tl.load(z + lane * z_lane + t * z_step + c * z_channel, inside, 0.0)
        value = tl.load(v + lane * v_lane + t * v_step + c * v_channel, inside, 0.0)
        keep = tl.load(reset + lane * steps + t, t < steps, 0) == 0
        tile, carry = _scan_tile(tl.where(keep, tl.sigmoid(gate), 0.0), tl.sigmoid(-gate) * value, carry, ROWS)
        tl.store(states + (lane * steps + t) * width + c, tile, inside)


@triton.jit
def backward_kernel(
    z: tl.tensor, v: tl.tensor, reset: tl.tensor, initial: tl.tensor, states: tl.tensor,
    d_states: tl.tensor, d_z: tl.tensor, d_v: tl.tensor, d_initial: tl.tensor,
    d_step: int, z_lane: int, z_step: int, z_channel: int, v_lane: int, v_step: int, v_channel: int,
    steps: int, width: int, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    lane = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    c = channel[None, :]
    first = tl.load(initial + lane * width + c, c < width, 0.0)
    carry = tl.zeros([CHANNELS], tl.float32)
    for start in range(0, steps, ROWS):
        # The same scan with time reversed: a step's gradient is its own plus the next one's, decayed.
        t = (steps - 1 - start - tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (t >= 0) & (c < width)
        at = (lane * steps + t) * width + c
        gates = z + lane * z_lane + t * z_step + c * z_channel
        has_next = (t >= 0) & (t + 1 < steps)
        next_keeps = tl.load(reset + lane * steps + t + 1, has_next, 1) == 0
        next_decay = tl.where(next_keeps, tl.sigmoid(tl.load(gates + z_step, inside & has_next, 0.0)), 0.0)
        # Rows before the start pass the gradient on unchanged, so the carry ends as step 0's.
        grad, carry = _scan_tile(tl.where(t >= 0, next_decay, 1.0), tl.load(d_states + at, inside, 0.0), carry, ROWS)

        gate = tl.load(gates, inside, 0.0)
        value = tl.load(v + lane * v_lane + t * v_step + c * v_channel, inside, 0.0)
        keep = tl.load(reset + lane * steps + t, t >= 0, 0) == 0
        before = tl.where(t == 0, first, tl.load(states + at - width, inside & (t > 0), 0.0))
        d_value = grad * tl.sigmoid(-gate)
        to = (lane * steps + t) * d_step + c
        tl.store(d_v + to, d_value, inside)
        tl.store(d_z + to, d_value * tl.sigmoid(gate) * (tl.where(keep, before, 0.0) - value), inside)

    first_decay = tl.sigmoid(tl.load(z + lane * z_lane + channel * z_channel, channel < width, 0.0))
    first_decay = tl.where(tl.load(reset + lane * steps) == 0, first_decay, 0.0)
    tl.store(d_initial + lane * width + channel, carry * first_decay, channel < width)


def tiling(width: int) -> dict[str, int]:
    """Depends on the width alone, so a lane's sums are the same in any batch."""
    channels = min(triton.next_power_of_2(width), 32)
    return {"ROWS": min(1024 // channels, 256), "CHANNELS": channels}


def _launch(kernel: triton.JITFunction, z: Tensor, v: Tensor, *others: Tensor | int) -> None:
    lanes, steps, width = v.shape
    tile = tiling(width)
    grid = (lanes, triton.cdiv(width, tile["CHANNELS"]))
    kernel[grid](z, v, *others, *z.stride(), *v.stride(), steps, width, **tile)


def forward(*tensors: Tensor) -> None:
    _launch(forward_kernel, *tensors)


def backward(*tensors: Tensor) -> None:
    """`d_z` and `d_v` may be the two halves of wider rows."""
    _launch(backward_kernel, *tensors, tensors[-2].stride(1))
