"""`GatedHeads`. Their hidden layer, the widest of the network, never reaches memory: each pass works it out again.

The readout's rows alternate between an output's gate and its main part.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.nn.fused.tiles import Launch, dot, load, load_row, partial_sums, sizes, store, store_row, summed
from leadline.nn.heads import ForwardOptions, GatedHeads

FORWARD, EXACT, BACKWARD, WEIGHTS = Launch(64, 4, 2, 3), Launch(64, 4, 2, 2), Launch(128, 8, 2), Launch(64, 2, 2, 4)
CHUNK = 32  # hidden units at a time


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """And its slope. The normal distribution is from Abramowitz and Stegun, 26.2.17, which errs by under 1e-7."""
    t, density = 1 / (1 + 0.2316419 * tl.abs(x)), 0.3989422804 * tl.exp2(x * x * -0.7213475204)
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


@triton.jit
def _chunk(
    w1: tl.tensor, b1: tl.tensor, readout: tl.tensor, start: int, hidden: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr, CHUNK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Some hidden units' weights, biases and readout."""
    units, r = start + tl.arange(0, CHUNK)[None, :], tl.arange(0, 2 * OUT_PAD)[:, None]
    own_readout = tl.load(readout + r * hidden + units, (r < 2 * OUT) & (units < hidden), 0.0)
    return load(w1, start, hidden, IN, CHUNK, IN_PAD), tl.load(b1 + units, units < hidden, 0.0), own_readout


@triton.jit
def forward_kernel(
    hs: tl.tensor, w1: tl.tensor, b1: tl.tensor, readout: tl.tensor, readout_bias: tl.tensor, skips: tl.tensor,
    skip_bias: tl.tensor, pairs: tl.tensor, logits: tl.tensor, rows: int, hidden: int,
    IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    skip = load(skips, 0, OUT, IN, OUT_PAD, IN_PAD).to(hs.dtype.element_ty)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        h, pair = load(hs, first, rows, IN, ROWS, IN_PAD), tl.zeros([ROWS, 2 * OUT_PAD], tl.float32)
        for start in tl.range(0, hidden, CHUNK, num_stages=STAGES):
            weight, bias, own_readout = _chunk(w1, b1, readout, start, hidden, IN, IN_PAD, OUT, OUT_PAD, CHUNK)
            units, _ = _gelu(dot(h, tl.trans(weight)) + bias)
            pair = dot(units.to(h.dtype), tl.trans(own_readout), pair)
        pair += load_row(readout_bias, 2 * OUT, 2 * OUT_PAD)
        store(pairs, first, rows, 2 * OUT_PAD, pair)
        gate, main = tl.split(tl.reshape(pair, [ROWS, OUT_PAD, 2]))
        direct = dot(h, tl.trans(skip)) + load_row(skip_bias, OUT, OUT_PAD)
        store(logits, first, rows, OUT, direct + tl.sigmoid(gate) * main)


@triton.jit
def backward_kernel(
    hs: tl.tensor, w1: tl.tensor, b1: tl.tensor, readout: tl.tensor, skips: tl.tensor, gains: tl.tensor,
    pairs: tl.tensor, d_logits: tl.tensor, d_pairs: tl.tensor, d_hs: tl.tensor, partial: tl.tensor,
    rows: int, hidden: int, IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """`gains` scales what each output sends back. A hidden unit serves one head, so that is the head's gain."""
    skip, gain = load(skips, 0, OUT, IN, OUT_PAD, IN_PAD).to(hs.dtype.element_ty), load_row(gains, OUT, OUT_PAD)
    d_skip = tl.zeros([IN_PAD, OUT_PAD], tl.float32)
    d_readout_bias, d_skip_bias = tl.zeros([2 * OUT_PAD], tl.float32), tl.zeros([OUT_PAD], tl.float32)
    for first in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        h, d_logit = load(hs, first, rows, IN, ROWS, IN_PAD), load(d_logits, first, rows, OUT, ROWS, OUT_PAD)
        pair = load(pairs, first, rows, 2 * OUT_PAD, ROWS, 2 * OUT_PAD).to(tl.float32)
        gate, main = tl.split(tl.reshape(pair, [ROWS, OUT_PAD, 2]))
        d_main = d_logit * tl.sigmoid(gate)
        d_gate = d_main * tl.sigmoid(-gate) * main
        d_pair = tl.interleave(d_gate, d_main)
        store(d_pairs, first, rows, 2 * OUT_PAD, d_pair)
        d_readout_bias += tl.sum(d_pair, 0)
        d_skip_bias += tl.sum(d_logit, 0)
        d_skip = tl.dot(tl.trans(h), d_logit.to(h.dtype), d_skip)
        sent, d_h = tl.interleave(d_gate * gain, d_main * gain).to(h.dtype), tl.dot((d_logit * gain).to(h.dtype), skip)
        for start in tl.range(0, hidden, CHUNK, num_stages=STAGES):
            weight, bias, own_readout = _chunk(w1, b1, readout, start, hidden, IN, IN_PAD, OUT, OUT_PAD, CHUNK)
            _, slope = _gelu(tl.dot(h, tl.trans(weight)) + bias)
            d_h = tl.dot((tl.dot(sent, own_readout) * slope).to(h.dtype), weight, d_h)
        store(d_hs, first, rows, IN, d_h)
    partial += tl.program_id(0) * (OUT * (IN + 3))
    store_row(partial, 2 * OUT, d_readout_bias)
    store(partial + 2 * OUT, 0, OUT, IN, tl.trans(d_skip))
    store_row(partial + OUT * (IN + 2), OUT, d_skip_bias)


@triton.jit
def weights_kernel(
    hs: tl.tensor, w1: tl.tensor, b1: tl.tensor, readout: tl.tensor, d_pairs: tl.tensor, partial: tl.tensor,
    rows: int, hidden: int, IN: tl.constexpr, IN_PAD: tl.constexpr, OUT: tl.constexpr, OUT_PAD: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one chunk of units. Its tiles are [units, events], so each product takes the last as it lies."""
    start = tl.program_id(0) * CHUNK
    weight, bias, own_readout = _chunk(w1, b1, readout, start, hidden, IN, IN_PAD, OUT, OUT_PAD, CHUNK)
    d_weight, d_readout = tl.zeros([CHUNK, IN_PAD], tl.float32), tl.zeros([CHUNK, 2 * OUT_PAD], tl.float32)
    d_bias = tl.zeros([CHUNK], tl.float32)
    for first in tl.range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS, num_stages=STAGES):
        h, d_pair = load(hs, first, rows, IN, ROWS, IN_PAD), load(d_pairs, first, rows, 2 * OUT_PAD, ROWS, 2 * OUT_PAD)
        units, slope = _gelu(tl.dot(weight, tl.trans(h)) + tl.trans(bias))
        d_readout = tl.dot(units.to(h.dtype), d_pair, d_readout)
        d_units = tl.dot(tl.trans(own_readout), tl.trans(d_pair)) * slope
        d_weight = tl.dot(d_units.to(h.dtype), h, d_weight)
        d_bias += tl.sum(d_units, 1)
    partial += tl.program_id(1).to(tl.int64) * hidden * (IN + 1 + 2 * OUT)
    own, r = start + tl.arange(0, CHUNK), tl.arange(0, 2 * OUT_PAD)[None, :]
    store(partial, start, hidden, IN, d_weight)
    tl.store(partial + hidden * IN + own, d_bias, own < hidden)
    tl.store(partial + hidden * (IN + 1 + r) + own[:, None], d_readout, (own[:, None] < hidden) & (r < 2 * OUT))


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, gain: Tensor, w1: Tensor, b1: Tensor, readout: Tensor, *others: Tensor) -> Tensor:
        ctx.sizes = sizes(IN=h.shape[1], OUT=len(gain)) | {"CHUNK": CHUNK}
        inner = w1.to(h.dtype), b1, readout.to(h.dtype)
        pairs, logits = h.new_empty(len(h), 2 * ctx.sizes["OUT_PAD"]), gain.new_empty(len(h), len(gain))
        launch = EXACT if h.dtype == torch.float32 else FORWARD
        launch(forward_kernel, (launch.programs(h),), h, *inner, *others, pairs, logits, len(h), len(b1), **ctx.sizes)
        ctx.save_for_backward(h, gain, pairs, *inner, *others)
        return logits

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
        h, gain, pairs, *inner, readout_bias, skip, skip_bias = ctx.saved_tensors
        d_h, d_pairs, counts = torch.empty_like(h), torch.empty_like(pairs), (len(h), len(inner[1]))
        outer = partial_sums(BACKWARD.programs(h), readout_bias, skip, skip_bias)
        tensors = h, *inner, skip, gain, pairs, d_logits.contiguous(), d_pairs, d_h, outer
        BACKWARD(backward_kernel, (len(outer),), *tensors, *counts, **ctx.sizes)
        chunks = triton.cdiv(counts[1], CHUNK)
        partial = partial_sums(max(WEIGHTS.programs(h) // chunks, 1), *inner)
        WEIGHTS(weights_kernel, (chunks, len(partial)), h, *inner, d_pairs, partial, *counts, **ctx.sizes)
        return d_h, None, *summed(partial, *inner), *summed(outer, readout_bias, skip, skip_bias)


def head_logits(layer: GatedHeads, h: Tensor, options: ForwardOptions) -> Tensor:
    """From [events, inputs] in the operands' type to float32 [events, heads, outputs]."""
    heads, outputs, _ = layer.main.shape
    gain = layer.main.new_ones(heads) if options.trunk_gain is None else options.trunk_gain
    readout = layer.readout().unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
    weights = layer.w1.weight, layer.w1.bias, readout, torch.stack([layer.gate_bias, layer.main_bias], 1)
    each = gain[:, None].expand(heads, outputs).contiguous().view(-1)
    logits: Tensor = _Heads.apply(h, each, *weights, layer.masked_skip(options), layer.skip.bias)
    return logits.view(-1, heads, outputs)
