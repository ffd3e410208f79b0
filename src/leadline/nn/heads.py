"""The output heads, one for each horizon, computed together."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class ForwardOptions(NamedTuple):
    """How a training step or a long forecast departs from the plain forward pass."""

    trunk_gain: Tensor | None = None  # [heads]: scales the gradient that each head sends to the trunk
    skip_mask: Tensor | None = None  # [heads, d_model]: the inputs that each head's skip weights may read
    fused_dtype: torch.dtype | None = None  # if set, the fused kernels run, and their matmuls take this dtype


DEFAULT_OPTIONS = ForwardOptions()


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor | None = None) -> Tensor:
    """Applies a linear layer with its outputs padded to a multiple of 8, which keeps it on the fast matmul kernels.

    `gain` splits the outputs into equal groups, and scales the gradient that each group sends to `x`.
    """
    outputs = len(weight)
    pad_rows = (0, 0, 0, -outputs % 8)
    padded = functional.pad(weight, pad_rows), functional.pad(bias, pad_rows[2:])
    if gain is None:
        return functional.linear(x, *padded)[..., :outputs]
    scaled = (weight.detach().unflatten(0, (len(gain), -1)) * gain[:, None, None]).flatten(0, 1)
    result: Tensor = _GradScaledLinear.apply(x, *padded, functional.pad(scaled, pad_rows))  # type: ignore[no-untyped-call]
    return result[..., :outputs]


class _GradScaledLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, backward_weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, backward_weight)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, backward_weight = ctx.saved_tensors
        rows = d_out.flatten(0, -2)
        return d_out @ backward_weight, rows.T @ x.flatten(0, -2), rows.sum(0), None


class GatedHeads(nn.Module):
    """Independent gated residual networks, computed together: `skip·h + sigmoid(gate·z)·(main·z)`."""

    def __init__(self, d_model: int, d_hidden: int, heads: int, outputs: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(d_model, heads * d_hidden)
        self.w2 = nn.Parameter(torch.randn(heads, d_hidden, d_hidden) / math.sqrt(d_hidden))
        # Outputs start near zero, so that training starts from whatever they are added to.
        self.gate = nn.Parameter(torch.randn(heads, outputs, d_hidden) / math.sqrt(d_hidden))
        self.main = nn.Parameter(torch.randn(heads, outputs, d_hidden) * 0.01 / math.sqrt(d_hidden))
        self.gate_bias = nn.Parameter(torch.zeros(heads * outputs))
        self.main_bias = nn.Parameter(torch.zeros(heads * outputs))
        self.skip = nn.Linear(d_model, heads * outputs)
        nn.init.zeros_(self.skip.weight)
        nn.init.zeros_(self.skip.bias)

    def folded_weights(self) -> Tensor:
        """Returns `gate` and `main` times W2, [2, heads, outputs, d_hidden]. Nothing else reads z = W2·hidden."""
        return torch.stack([self.gate, self.main]) @ self.w2

    def readout(self) -> Tensor:
        """Returns the block-diagonal matrix from all heads' hidden units to their gates, then their main values."""
        heads, outputs, d_hidden = self.main.shape
        diagonal = torch.eye(heads, dtype=self.main.dtype, device=self.main.device)[:, None, :, None]
        return (self.folded_weights()[:, :, :, None] * diagonal).view(2 * heads * outputs, heads * d_hidden)

    def masked_skip_weight(self, options: ForwardOptions) -> Tensor:
        if options.skip_mask is None:
            return self.skip.weight
        return (self.skip.weight.view(*self.main.shape[:2], -1) * options.skip_mask[:, None]).flatten(0, 1)

    def forward(self, h: Tensor, options: ForwardOptions = DEFAULT_OPTIONS) -> Tensor:
        """Maps [..., d_model] to [..., heads, outputs]."""
        readout = self.readout()
        hidden = functional.gelu(padded_linear(h, self.w1.weight, self.w1.bias, options.trunk_gain))
        gate, main = padded_linear(hidden, readout, torch.cat([self.gate_bias, self.main_bias])).chunk(2, -1)
        direct = padded_linear(h, self.masked_skip_weight(options), self.skip.bias, options.trunk_gain)
        return (direct + torch.sigmoid(gate) * main).view(*h.shape[:-1], *self.main.shape[:2])
