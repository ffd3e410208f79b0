"""Triton kernels for a step's batch, scaling and loss, and for trees. Each caller has the plain form, for the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from leadline.features import labels as codes

_UP, _FLAT, _UNKNOWN = map(tl.constexpr, (codes.UP, codes.FLAT, codes.UNKNOWN))
_ROWS = 32  # events per program, in gathering and scaling
_TREE_ROWS = 128
_LOSS_BLOCK = 2048  # elements per program


@triton.jit
def gather_kernel(
    features: tl.tensor, resets: tl.tensor, labels: tl.tensor, rows: tl.tensor, mirrored: tl.tensor, signs: tl.tensor,
    out_features: tl.tensor, out_resets: tl.tensor, out_labels: tl.tensor, events: int,
    INPUTS: tl.constexpr, INPUTS_PAD: tl.constexpr, HORIZONS: tl.constexpr, HORIZONS_PAD: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    event = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    present, c, h = event < events, tl.arange(0, INPUTS_PAD)[None, :], tl.arange(0, HORIZONS_PAD)[None, :]
    row, flips = tl.load(rows + event, present, 0), tl.load(mirrored + event, present, 0) != 0
    x, sign = tl.load(features + row * INPUTS + c, present & (c < INPUTS)), tl.load(signs + c, c < INPUTS)
    tl.store(out_features + event * INPUTS + c, tl.where(flips, x * sign, x), present & (c < INPUTS))
    tl.store(out_resets + event, tl.load(resets + row, present), present)
    label = tl.load(labels + row * HORIZONS + h, present & (h < HORIZONS))
    label = tl.where(flips & (label != _UNKNOWN), -label, label)
    tl.store(out_labels + event * HORIZONS + h, label, present & (h < HORIZONS))


def gathered(columns: Sequence[Tensor], rows: Tensor, mirrored: Tensor, signs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns these rows of the features, resets and labels, mirrored where told, as `BatchSampler.next` does."""
    features, resets, labels = (column.new_empty(*rows.shape, *column.shape[1:]) for column in columns)
    inputs, horizons = len(signs), labels.shape[-1]
    sizes = inputs, triton.next_power_of_2(inputs), horizons, triton.next_power_of_2(horizons)
    tensors = *(column.contiguous() for column in columns), rows, mirrored, signs, features, resets, labels
    gather_kernel[(triton.cdiv(rows.numel(), _ROWS),)](*tensors, rows.numel(), *sizes, _ROWS)
    return features, resets, labels


@triton.jit
def scale_kernel(
    features: tl.tensor, centre: tl.tensor, inverse_scale: tl.tensor, outs: tl.tensor, events: int,
    FIRST: tl.constexpr, STRIDE: tl.constexpr, INPUTS: tl.constexpr, INPUTS_PAD: tl.constexpr, CLIP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    event, c = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, INPUTS_PAD)[None, :]
    inside = (event < events) & (c < INPUTS)
    x = tl.load(features + event * STRIDE + FIRST + c, inside)
    x = (x - tl.load(centre + c, c < INPUTS)) * tl.load(inverse_scale + c, c < INPUTS)
    tl.store(outs + event * INPUTS + c, tl.where(x > CLIP, CLIP, tl.where(x < -CLIP, -CLIP, x)), inside)  # NaN stays


def scaled(features: Tensor, first: int, centre: Tensor, inverse_scale: Tensor, clip: float) -> Tensor:
    """Returns what `Scaler` does, with no gradient."""
    events, width = features.shape[:-1].numel(), len(centre)
    out = features.new_empty(*features.shape[:-1], width)
    sizes = first, features.shape[-1], width, triton.next_power_of_2(width), clip, _ROWS
    scale_kernel[(triton.cdiv(events, _ROWS),)](features.contiguous(), centre, inverse_scale, out, events, *sizes)
    return out


@triton.jit
def loss_kernel(
    logits: tl.tensor, labels: tl.tensor, gradients: tl.tensor, partial: tl.tensor, events: int,
    OUTPUTS: tl.constexpr, OUTPUTS_PAD: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    event, c = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, OUTPUTS_PAD)
    at, inside = event * OUTPUTS + c[None, :], (event < events) & (c[None, :] < OUTPUTS)
    x, label = tl.load(logits + at, inside, 0.0), tl.load(labels + at // 2, inside, _UNKNOWN)
    is_up = c[None, :] % 2 == 0
    known = tl.where(is_up, (label == _UP) | (label == -_UP), label != _UNKNOWN).to(tl.float32)
    happened = tl.where(is_up, label == _UP, label != _FLAT).to(tl.float32)
    loss = known * (tl.maximum(x, 0.0) - x * happened + tl.log(1 + tl.exp(-tl.abs(x))))
    tl.store(gradients + at, known * (tl.sigmoid(x) - happened), inside)
    partial += tl.program_id(0).to(tl.int64) * 2 * OUTPUTS
    tl.store(partial + c, tl.sum(loss, 0), c < OUTPUTS)
    tl.store(partial + OUTPUTS + c, tl.sum(known, 0), c < OUTPUTS)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        events, outputs = labels.shape[:-1].numel(), 2 * labels.shape[-1]
        padded = triton.next_power_of_2(outputs)
        rows = max(_LOSS_BLOCK // padded, 1)
        gradients = torch.empty_like(logits)
        partial = logits.new_empty(triton.cdiv(events, rows), 2, *logits.shape[-2:])
        loss_kernel[(len(partial),)](logits, labels, gradients, partial, events, outputs, padded, rows)
        sums, counts = (total.clone() for total in partial.sum(0))
        ctx.save_for_backward(gradients)
        ctx.mark_non_differentiable(counts)
        return sums, counts

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * d_sums, None


def loss_sums(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    sums, counts = _Loss.apply(logits.contiguous(), labels.contiguous())
    return sums, counts


@triton.jit
def trees_kernel(
    rows: tl.tensor, features: tl.tensor, values: tl.tensor, starts: tl.tensor, logits: tl.tensor, events: int,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    event, output = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    row, total = rows + tl.minimum(event, events - 1) * INPUTS, tl.zeros([ROWS], tl.float32)
    tree, end = tl.load(starts + output), tl.load(starts + output + 1)
    while tree < end:
        node, first = tl.full([ROWS], 1, tl.int32), tree << DEPTH
        for _ in tl.static_range(DEPTH):
            x = tl.load(row + tl.load(features + first + node))
            node = 2 * node + (x > tl.load(values + 2 * first + node)).to(tl.int32)
        total += tl.load(values + 2 * first + node)
        tree += 1
    tl.store(logits + event * OUTPUTS + output, total, event < events)


def tree_logits(rows: Tensor, features: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """Returns what `Trees` does."""
    logits = rows.new_empty(len(rows), len(starts) - 1)
    sizes = rows.shape[1], logits.shape[1], features.shape[1].bit_length() - 1, _TREE_ROWS
    trees_kernel[triton.cdiv(len(rows), _TREE_ROWS), logits.shape[1]](
        rows, features, values, starts, logits, len(rows), *sizes
    )
    return logits
