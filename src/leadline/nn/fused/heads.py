"""The fused `GatedHeads`. Their hidden layer, the network's widest, never reaches memory: each pass recomputes it.

The readout's rows alternate between an output's gate and its main value, which together are a pair.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn import tiles
from leadline.nn.layers import ForwardOptions, GatedHeads
from leadline.nn.tiles import Launcher, dims, dot, gelu, load, load_row, store, store_row

FORWARD, FORWARD_FP32 = Launcher(64, 4, 2, 3), Launcher(64, 4, 2, 2)
BACKWARD, WEIGHT_GRAD = Launcher(128, 8, 2), Launcher(64, 2, 2, 4)
CHUNK = 32  # hidden units at a time


@triton.jit
def _load_chunk(
    w1_ptr: tl.tensor, b1_ptr: tl.tensor, readout_ptr: tl.tensor, start: int, hidden: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the weights, biases and readout of `CHUNK` hidden units."""
    units, r = start + tl.arange(0, CHUNK)[None, :], tl.arange(0, 2 * OUT_PAD)[:, None]
    readout = tl.load(readout_ptr + r * hidden + units, (r < 2 * OUT) & (units < hidden), 0.0)
    return load(w1_ptr, start, hidden, IN, CHUNK, IN_PAD), tl.load(b1_ptr + units, units < hidden, 0.0), readout


@triton.jit
def forward_kernel(
    h_ptr: tl.tensor, w1_ptr: tl.tensor, b1_ptr: tl.tensor, readout_ptr: tl.tensor, readout_bias_ptr: tl.tensor,
    skip_ptr: tl.tensor, skip_bias_ptr: tl.tensor, pairs_ptr: tl.tensor, logits_ptr: tl.tensor, rows: int, hidden: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    skip = load(skip_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(h_ptr.dtype.element_ty)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        h = load(h_ptr, row, rows, IN, ROWS, IN_PAD)
        pair = tl.zeros([ROWS, 2 * OUT_PAD], tl.float32)
        for start in tl.range(0, hidden, CHUNK, num_stages=STAGES):
            w1, b1, readout = _load_chunk(w1_ptr, b1_ptr, readout_ptr, start, hidden, IN, IN_PAD, OUT, OUT_PAD, CHUNK)
            units, _ = gelu(dot(h, tl.trans(w1)) + b1)
            pair = dot(units.to(h.dtype), tl.trans(readout), pair)
        pair += load_row(readout_bias_ptr, 2 * OUT, 2 * OUT_PAD)
        store(pairs_ptr, row, rows, 2 * OUT_PAD, pair)
        gate, main = tl.split(tl.reshape(pair, [ROWS, OUT_PAD, 2]))
        direct = dot(h, tl.trans(skip)) + load_row(skip_bias_ptr, OUT, OUT_PAD)
        store(logits_ptr, row, rows, OUT, direct + tl.sigmoid(gate) * main)


@triton.jit
def backward_kernel(
    h_ptr: tl.tensor, w1_ptr: tl.tensor, b1_ptr: tl.tensor, readout_ptr: tl.tensor, skip_ptr: tl.tensor,
    gain_ptr: tl.tensor, pairs_ptr: tl.tensor, d_logits_ptr: tl.tensor, d_pairs_ptr: tl.tensor, d_h_ptr: tl.tensor,
    partials_ptr: tl.tensor, rows: int, hidden: int, IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr,
    OUT_PAD: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Scales the gradient that each output sends to `h` by its gain. A hidden unit serves one head, so one gain."""
    skip = load(skip_ptr, 0, OUT, IN, OUT_PAD, IN_PAD).to(h_ptr.dtype.element_ty)
    gain = load_row(gain_ptr, OUT, OUT_PAD)
    d_skip = tl.zeros([IN_PAD, OUT_PAD], tl.float32)
    d_readout_bias, d_skip_bias = tl.zeros([2 * OUT_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    for row in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        h, d_logit = load(h_ptr, row, rows, IN, ROWS, IN_PAD), load(d_logits_ptr, row, rows, OUT, ROWS, OUT_PAD)
        pair = load(pairs_ptr, row, rows, 2 * OUT_PAD, ROWS, 2 * OUT_PAD).to(tl.float32)
        gate, main = tl.split(tl.reshape(pair, [ROWS, OUT_PAD, 2]))
        d_main = d_logit * tl.sigmoid(gate)
        d_gate = d_main * tl.sigmoid(-gate) * main
        d_pair = tl.interleave(d_gate, d_main)
        store(d_pairs_ptr, row, rows, 2 * OUT_PAD, d_pair)
        d_readout_bias += tl.sum(d_pair, 0)
        d_skip_bias += tl.sum(d_logit, 0)
        d_skip = tl.dot(tl.trans(h), d_logit.to(h.dtype), d_skip)
        d_pair_scaled = tl.interleave(d_gate * gain, d_main * gain).to(h.dtype)
        d_h = tl.dot((d_logit * gain).to(h.dtype), skip)
        for start in tl.range(0, hidden, CHUNK, num_stages=STAGES):
            w1, b1, readout = _load_chunk(w1_ptr, b1_ptr, readout_ptr, start, hidden, IN, IN_PAD, OUT, OUT_PAD, CHUNK)
            _, slope = gelu(tl.dot(h, tl.trans(w1)) + b1)
            d_h = tl.dot((tl.dot(d_pair_scaled, readout) * slope).to(h.dtype), w1, d_h)
        store(d_h_ptr, row, rows, IN, d_h)
    partials_ptr += tl.program_id(0) * (OUT * (IN + 3))
    store_row(partials_ptr, 2 * OUT, d_readout_bias)
    store(partials_ptr + 2 * OUT, 0, OUT, IN, tl.trans(d_skip))
    store_row(partials_ptr + OUT * (IN + 2), OUT, d_skip_bias)


@triton.jit
def weight_grad_kernel(
    h_ptr: tl.tensor, w1_ptr: tl.tensor, b1_ptr: tl.tensor, readout_ptr: tl.tensor, d_pairs_ptr: tl.tensor,
    partials_ptr: tl.tensor, rows: int, hidden: int, IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr,
    OUT_PAD: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Takes one chunk of hidden units. Tiles are [units, events], so that no matmul's result needs transposing."""
    start = tl.program_id(0) * CHUNK
    w1, b1, readout = _load_chunk(w1_ptr, b1_ptr, readout_ptr, start, hidden, IN, IN_PAD, OUT, OUT_PAD, CHUNK)
    d_w1, d_readout = tl.zeros([CHUNK, IN_PAD], tl.float32), tl.zeros([CHUNK, 2 * OUT_PAD], tl.float32)
    d_b1 = tl.zeros([CHUNK], tl.float32)
    for row in tl.range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=STAGES):
        h = load(h_ptr, row, rows, IN, ROWS, IN_PAD)
        d_pair = load(d_pairs_ptr, row, rows, 2 * OUT_PAD, ROWS, 2 * OUT_PAD)
        units, slope = gelu(tl.dot(w1, tl.trans(h)) + tl.trans(b1))
        d_readout = tl.dot(units.to(h.dtype), d_pair, d_readout)
        d_units = tl.dot(tl.trans(readout), tl.trans(d_pair)) * slope
        d_w1 = tl.dot(d_units.to(h.dtype), h, d_w1)
        d_b1 += tl.sum(d_units, 1)
    partials_ptr += tl.program_id(1).to(tl.int64) * hidden * (IN + 1 + 2 * OUT)
    unit, r = start + tl.arange(0, CHUNK), tl.arange(0, 2 * OUT_PAD)[None, :]
    store(partials_ptr, start, hidden, IN, d_w1)
    tl.store(partials_ptr + hidden * IN + unit, d_b1, unit < hidden)
    tl.store(partials_ptr + hidden * (IN + 1 + r) + unit[:, None], d_readout, (unit[:, None] < hidden) & (r < 2 * OUT))


class _FusedHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, gain: Tensor, *parameters: Tensor) -> Tensor:
        w1, b1, readout, readout_bias, skip, skip_bias = parameters
        ctx.sizes = dims(IN=h.shape[1], OUT=len(gain)) | {"CHUNK": CHUNK}
        weights = w1.to(h.dtype), b1, readout.to(h.dtype), readout_bias, skip, skip_bias
        pairs, logits = h.new_empty(len(h), 2 * ctx.sizes["OUT_PAD"]), gain.new_empty(len(h), len(gain))
        launch = FORWARD_FP32 if h.dtype == torch.float32 else FORWARD
        launch(forward_kernel, (launch.programs(h),), h, *weights, pairs, logits, len(h), len(b1), **ctx.sizes)
        ctx.save_for_backward(h, gain, pairs, *weights)
        return logits

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        h, gain, pairs, w1, b1, readout, readout_bias, skip, skip_bias = ctx.saved_tensors
        d_h, d_pairs = torch.empty_like(h), torch.empty_like(pairs)
        output_partials = tiles.empty_partials(BACKWARD.programs(h), readout_bias, skip, skip_bias)
        tensors = h, w1, b1, readout, skip, gain, pairs, d_logits.contiguous(), d_pairs, d_h, output_partials
        BACKWARD(backward_kernel, (len(output_partials),), *tensors, len(h), len(b1), **ctx.sizes)
        chunks = triton.cdiv(len(b1), CHUNK)
        partials = tiles.empty_partials(max(WEIGHT_GRAD.programs(h) // chunks, 1), w1, b1, readout)
        grid = (chunks, len(partials))
        WEIGHT_GRAD(weight_grad_kernel, grid, h, w1, b1, readout, d_pairs, partials, len(h), len(b1), **ctx.sizes)
        d_hidden_layer = tiles.sum_partials(partials, w1, b1, readout)
        return d_h, None, *d_hidden_layer, *tiles.sum_partials(output_partials, readout_bias, skip, skip_bias)


def head_logits(layer: GatedHeads, h: Tensor, options: ForwardOptions) -> Tensor:
    """Maps [events, d_model] in the operands' dtype to float32 [events, heads, outputs]."""
    heads, outputs, _ = layer.main.shape
    gain = layer.main.new_ones(heads) if options.trunk_gain is None else options.trunk_gain
    readout = layer.readout().unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    weights = layer.w1.weight, layer.w1.bias, readout, torch.stack([layer.gate_bias, layer.main_bias], 1)
    output_gain = gain[:, None].expand(heads, outputs).contiguous().view(-1)
    logits: Tensor = _FusedHeads.apply(h, output_gain, *weights, layer.masked_skip_weight(options), layer.skip.bias)
    return logits.view(-1, heads, outputs)
