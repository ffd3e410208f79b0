"""A head for each horizon, all computed together."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class ForwardOptions(NamedTuple):
    """How training departs from a plain pass."""

    trunk_gain: Tensor | None = None  # [heads]: scales what each head sends back into its input
    skip_mask: Tensor | None = None  # [heads, inputs]: the inputs that each head's skip weights may read
    operands: torch.dtype | None = None  # if set, the fused kernels run, and multiply matrices of this type


DEFAULT_OPTIONS = ForwardOptions()


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor | None = None) -> Tensor:
    """A linear map with its outputs padded to a multiple of 8, which keeps it on the fast matrix kernels.

    `gain` splits the outputs into equal groups, and scales the gradient that each group sends to `x`.
    """
    outputs = len(weight)
    rows, extra = (0, 0, 0, -outputs % 8), (0, -outputs % 8)
    padded = functional.pad(weight, rows), functional.pad(bias, extra)
    if gain is None:
        return functional.linear(x, *padded)[..., :outputs]
    scaled = (weight.detach().unflatten(0, (len(gain), -1)) * gain[:, None, None]).flatten(0, 1)
    result: Tensor = _SteeredLinear.apply(x, *padded, functional.pad(scaled, rows))  # type: ignore[no-untyped-call]
    return result[..., :outputs]


class _SteeredLinear(torch.autograd.Function):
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

    def __init__(self, inputs: int, width: int, heads: int, outputs: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(inputs, heads * width)
        self.w2 = nn.Parameter(torch.randn(heads, width, width) / math.sqrt(width))
        # Outputs start near zero, so that training starts from whatever they are added to.
        self.gate = nn.Parameter(torch.randn(heads, outputs, width) / math.sqrt(width))
        self.main = nn.Parameter(torch.randn(heads, outputs, width) * 0.01 / math.sqrt(width))
        self.gate_bias = nn.Parameter(torch.zeros(heads * outputs))
        self.main_bias = nn.Parameter(torch.zeros(heads * outputs))
        self.skip = nn.Linear(inputs, heads * outputs)
        nn.init.zeros_(self.skip.weight)
        nn.init.zeros_(self.skip.bias)

    def folded(self) -> Tensor:
        """[2, heads, outputs, width]. z = W2·hidden is only read through `gate` and `main`, so W2 folds into them."""
        return torch.stack([self.gate, self.main]) @ self.w2

    def readout(self) -> Tensor:
        """From all heads' hidden units to the gates, and then to the main parts."""
        heads, outputs, width = self.main.shape
        own_head = torch.eye(heads, dtype=self.main.dtype, device=self.main.device)[:, None, :, None]
        return (self.folded()[:, :, :, None] * own_head).view(2 * heads * outputs, heads * width)

    def masked_skip(self, options: ForwardOptions) -> Tensor:
        if options.skip_mask is None:
            return self.skip.weight
        return (self.skip.weight.view(*self.main.shape[:2], -1) * options.skip_mask[:, None]).flatten(0, 1)

    def forward(self, h: Tensor, options: ForwardOptions = DEFAULT_OPTIONS) -> Tensor:
        """[..., inputs] to [..., heads, outputs]."""
        readout = self.readout()
        hidden = functional.gelu(padded_linear(h, self.w1.weight, self.w1.bias, options.trunk_gain))
        gate, main = padded_linear(hidden, readout, torch.cat([self.gate_bias, self.main_bias])).chunk(2, -1)
        direct = padded_linear(h, self.masked_skip(options), self.skip.bias, options.trunk_gain)
        return (direct + torch.sigmoid(gate) * main).view(*h.shape[:-1], *self.main.shape[:2])
