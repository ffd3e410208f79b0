"""The networks' building blocks. Sequences are [batch, seq_len, d_model], and `reset` is bool [batch, seq_len].

A recurrent layer takes its state and returns the next one, so a sequence may be cut anywhere.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.nn.cfc import cfc_scan
from leadline.nn.scan import gated_scan

_MAX_NORM_KERNEL_WIDTH = 128
_MAX_CHUNK_STEPS = 32_768  # cuDNN refuses sequences of 65,536 steps
_QUERY_BLOCK = 64  # queries that share one matmul

States = tuple[Tensor, ...]


class Norm(nn.LayerNorm):
    """LayerNorm, with a faster kernel for inference on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.shape[-1] <= _MAX_NORM_KERNEL_WIDTH and not torch.is_grad_enabled():
            from leadline.nn.layer_norm import layer_norm

            return layer_norm(self, x)
        return super().forward(x)


class FeatureGate(nn.Module):
    """Variable selection: reweights each event's features, keeping their mean weight at 1."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.score = nn.Linear(features, features)
        # Start by favouring nothing, so that what the report shows was learned.
        nn.init.zeros_(self.score.weight)
        nn.init.zeros_(self.score.bias)

    def weights(self, x: Tensor) -> Tensor:
        return torch.softmax(self.score(x), -1) * x.shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weights(x)


class Embedding(nn.Linear):
    """A nonlinear layer on each event's inputs, so that what follows sees how they interact."""

    def forward(self, input: Tensor) -> Tensor:
        return functional.gelu(super().forward(input))


class AddAndNorm(nn.Module):
    """Computes `LayerNorm(residual + GLU(x))`."""

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__()
        self.gated = nn.Linear(d_in, 2 * d_out)
        self.norm = nn.LayerNorm(d_out)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        result: Tensor = self.norm(residual + functional.glu(self.gated(x)))
        return result


class GatedResidual(nn.Module):
    """The gated residual network (GRN) of the temporal fusion transformer."""

    def __init__(self, d_in: int, d_hidden: int, d_out: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(d_in, d_hidden), nn.ELU(), nn.Linear(d_hidden, d_hidden))
        self.skip = nn.Identity() if d_in == d_out else nn.Linear(d_in, d_out)
        self.add = AddAndNorm(d_hidden, d_out)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.add(self.layers(x), self.skip(x))
        return result


class StateSpace(nn.Module):
    """A small selective state-space block: the input decides how much of each state channel to replace."""

    def __init__(self, d_in: int, d_model: int, d_state: int) -> None:
        super().__init__()
        self.w_in = nn.Linear(d_in, d_model)
        self.w_a = nn.Linear(d_model, d_state)
        self.w_b = nn.Linear(d_model, d_state, bias=False)
        self.w_c = nn.Linear(d_state, d_model, bias=False)
        with torch.no_grad():
            # A bias of log(n) gives a memory of about n events. Small weights let that spread show at first.
            self.w_a.bias.copy_(torch.linspace(math.log(2), math.log(2000), d_state))
            self.w_a.weight.mul_(0.1)

    def gates(self) -> tuple[Tensor, Tensor]:
        """Returns the weight and bias of one linear layer that gives the decay logits, then the values."""
        return torch.cat([self.w_a.weight, self.w_b.weight]), functional.pad(self.w_a.bias, (0, self.w_b.out_features))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        u = self.w_in(x)
        z, v = functional.linear(u, *self.gates()).chunk(2, -1)
        states = gated_scan(z, v, reset, state)
        output = torch.addmm(u.flatten(0, 1), states.flatten(0, 1), self.w_c.weight.T)
        return output.view_as(u), states[:, -1]


class AttentionPool(nn.Module):
    """A weighted mean of the inputs up to now, with one learned query. Its state is [batch, d_model + 1].

    Pooling over a whole window instead would show early positions the later prices.
    """

    def __init__(self, d_model: int, memory_events: float = 100) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(d_model))
        self.decay_logit = nn.Parameter(torch.tensor([math.log(memory_events)]))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # The tanh bounds each weight to [e^-5, e^5], so the sums need no running maximum.
        weight = torch.exp(5 * torch.tanh(x @ (self.query / math.sqrt(x.shape[-1]))))[..., None]
        total = gated_scan(self.decay_logit.expand_as(x), weight * x, reset, state[:, :-1])
        normalizer = gated_scan(self.decay_logit.expand_as(weight), weight, reset, state[:, -1:])
        return total * normalizer.reciprocal(), torch.cat([total[:, -1], normalizer[:, -1]], -1)


class CfC(nn.Module):
    """A closed-form continuous-time cell, stepped once per event, with a learned time constant per channel."""

    def __init__(self, d_in: int, d_model: int, longest_tau: float) -> None:
        super().__init__()
        self.w = nn.Linear(d_in, d_model)
        # A spectral radius near 0.5: the memory should come from tau, not from a loop close to instability.
        self.r = nn.Parameter(torch.randn(d_model, d_model) * 0.5 / math.sqrt(d_model))
        self.log_tau = nn.Parameter(torch.linspace(math.log(0.5), math.log(longest_tau), d_model))

    def rate(self) -> Tensor:
        """Returns the fraction of each channel that one event replaces."""
        return -torch.expm1(-torch.exp(-self.log_tau))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = cfc_scan(self.w(x), self.r, self.rate(), reset, state)
        return states, states[:, -1]


class Recurrent(nn.Module):
    """A GRU, whose state is `(h,)`, or an LSTM, whose state is `(h, c)`."""

    def __init__(self, cell_type: type[nn.GRUCell] | type[nn.LSTMCell], d_in: int, d_model: int) -> None:
        super().__init__()
        self.cell = cell_type(d_in, d_model)
        self._is_lstm = cell_type is nn.LSTMCell
        self.state_shapes = [(d_model,)] * (2 if self._is_lstm else 1)

    def forward(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        # Finding the resets makes the host wait, which the GPU's training step and live step must not.
        stepped = not x.is_cpu and (torch.is_grad_enabled() or x.shape[1] == 1)
        return self.step_by_step(x, reset, state) if stepped else self.chunk_by_chunk(x, reset, state)

    def step_by_step(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        outputs = []
        for inputs, keep in zip(x.unbind(1), (~reset[..., None]).unbind(1), strict=True):
            state = tuple(part * keep for part in state)
            state = self.cell(inputs, state) if self._is_lstm else (self.cell(inputs, state[0]),)
            outputs.append(state[0])
        return torch.stack(outputs, 1), state

    def chunk_by_chunk(self, x: Tensor, reset: Tensor, state: States) -> tuple[Tensor, States]:
        """Runs PyTorch's whole-sequence kernel on each chunk between two steps at which some sequence resets."""
        cuts = sorted({*range(0, x.shape[1], _MAX_CHUNK_STEPS), *reset.any(0).nonzero().flatten().tolist(), x.shape[1]})
        # With biases, one layer, no dropout, one direction, batch first.
        options: tuple[Any, ...] = self._weights(), True, 1, 0.0, torch.is_grad_enabled(), False, True
        outputs = []
        for start, stop in pairwise(cuts):
            chunk = x[:, start:stop]
            hx = [(part * ~reset[:, start, None])[None] for part in state]
            output, *last = torch.lstm(chunk, hx, *options) if self._is_lstm else torch.gru(chunk, hx[0], *options)
            state = tuple(part[0] for part in last)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    def _weights(self) -> list[Tensor]:
        """Returns the cell's weights: on a GPU as views of one flat buffer, which cuDNN wants."""
        weights: list[Tensor] = list(self.cell.parameters())
        if weights[0].is_cpu:
            return weights
        parts = torch.split(nn.utils.parameters_to_vector(weights), [weight.numel() for weight in weights])
        return [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]


def segment_ages(reset: Tensor, count: Tensor, max_age: int) -> tuple[Tensor, Tensor]:
    """Returns each event's age, capped, and the next `count`: the events so far in each segment, [batch, 1].

    `age` is [batch, seq_len]: how many events of its segment lie before each event. Nothing older is ever read.
    """
    position = torch.arange(reset.shape[1], dtype=count.dtype, device=count.device)
    age = position - torch.where(reset, position, -count).cummax(1).values
    return age.clamp(max=max_age), (age[:, -1:] + 1).clamp(max=max_age)


def lagged_inputs(x: Tensor, age: Tensor, history: Tensor) -> tuple[list[Tensor], Tensor]:
    """Returns `x` at each lag from 0 to the length of `history`, zero before the segment, and the next history."""
    seq_len, max_lag = x.shape[1], history.shape[1]
    joined = torch.cat([history, x], 1)
    age = age.view(*age.shape, *[1] * (x.dim() - 2))
    earlier = [joined[:, max_lag - lag : max_lag - lag + seq_len] * (age >= lag) for lag in range(1, max_lag + 1)]
    return [x, *earlier], joined[:, seq_len:]


class SlidingAttention(nn.Module):
    """Each event attends to itself and the `context - 1` before it. A learned bias for each lag tells their order.

    All heads read the same values and their weights are averaged: the temporal fusion transformer's form, which
    with one head is plain attention.
    """

    def __init__(self, d_model: int, heads: int, context: int) -> None:
        super().__init__()
        self._head_dim = max(d_model // heads, 1)
        self.query = nn.Linear(d_model, heads * self._head_dim)
        self.keys_and_value = nn.Linear(d_model, (heads + 1) * self._head_dim, bias=False)
        self.out = nn.Linear(self._head_dim, d_model)
        # Oldest first. Each head starts with a different range.
        slopes = 0.25 ** torch.arange(1, heads + 1)[:, None]
        self.lag_bias = nn.Parameter((-slopes * torch.arange(context - 1, -1, -1)).flatten())
        self.state_shape = context - 1, (heads + 1) * self._head_dim

    def forward(self, x: Tensor, age: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        seq_len, max_lag, head_dim = x.shape[1], history.shape[1], self._head_dim
        block = min(seq_len, _QUERY_BLOCK)
        padding = -seq_len % block
        span = block + max_lag
        joined = torch.cat([history, self.keys_and_value(x)], 1)
        # [batch, blocks, heads + 1, head_dim, span], and [batch, blocks, heads, block, head_dim]
        windows = functional.pad(joined, (0, 0, 0, padding)).unfold(1, span, block).unflatten(2, (-1, head_dim))
        queries = functional.pad(self.query(x) / math.sqrt(head_dim), (0, 0, 0, padding))
        queries = queries.unflatten(1, (-1, block)).unflatten(-1, (-1, head_dim)).transpose(2, 3)

        # Reading rows of length span + 1 as rows of length span shifts each one right by its index.
        bias = functional.pad(self.lag_bias.view(-1, 1, max_lag + 1).expand(-1, block, -1), (0, block), value=-math.inf)
        bias = bias.flatten(1)[:, : block * span].unflatten(1, (block, span))
        positions = torch.arange(span, device=x.device)
        lag = positions[:block, None] + max_lag - positions
        too_old = lag > functional.pad(age, (0, padding)).unflatten(1, (-1, block))[:, :, None, :, None]
        weights = (queries @ windows[:, :, :-1] + bias).masked_fill(too_old, -math.inf).softmax(-1).mean(2)
        mixed = (weights @ windows[:, :, -1].mT).flatten(1, 2)[:, :seq_len]
        return self.out(mixed), joined[:, seq_len:]


class ForwardOptions(NamedTuple):
    """How a training step or a long forecast departs from the plain forward pass."""

    trunk_gain: Tensor | None = None  # [heads]: scales the gradient that each head sends to the trunk
    skip_mask: Tensor | None = None  # [heads, d_model]: the inputs that each head's skip weights may read
    fused_dtype: torch.dtype | None = None  # if set, the fused kernels run, and their matmuls take this dtype
    with_auxiliary: bool = False  # if set, a network's auxiliary heads follow its others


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
