"""The forecaster's building blocks. Sequences are [lanes, steps, width]; `reset` is [lanes, steps].

A layer with memory takes its state and returns the next one, so a sequence may be cut anywhere.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.nn.cfc import cfc_scan
from leadline.nn.fused import MAX_WIDTH
from leadline.nn.scan import gated_scan


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda and x.shape[-1] <= MAX_WIDTH and not torch.is_grad_enabled():
            from leadline.nn.fused.norm import normed

            return normed(self, x)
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


class StateSpace(nn.Module):
    """A small selective state-space block: the input decides how much of each state channel to replace."""

    def __init__(self, inputs: int, width: int, state: int) -> None:
        super().__init__()
        self.w_in = nn.Linear(inputs, width)
        self.w_a = nn.Linear(width, state)
        self.w_b = nn.Linear(width, state, bias=False)
        self.w_c = nn.Linear(state, width, bias=False)
        with torch.no_grad():
            # A bias of log(n) gives a memory of about n events. Small weights let that spread show at first.
            self.w_a.bias.copy_(torch.linspace(math.log(2), math.log(2000), state))
            self.w_a.weight.mul_(0.1)

    def gates(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of one map that gives the decays' logits, then the values."""
        return torch.cat([self.w_a.weight, self.w_b.weight]), functional.pad(self.w_a.bias, (0, self.w_b.out_features))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        u = self.w_in(x)
        z, v = functional.linear(u, *self.gates()).chunk(2, -1)
        states = gated_scan(z, v, reset, state)
        output = torch.addmm(u.flatten(0, 1), states.flatten(0, 1), self.w_c.weight.T)
        return output.view_as(u), states[:, -1]


class AttentionPool(nn.Module):
    """A weighted mean of the inputs up to now, with one learned query. Its state is [lanes, width + 1].

    Pooling over a whole window instead would show early positions the later prices.
    """

    def __init__(self, width: int, memory_events: float = 100) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(width))
        self.decay_logit = nn.Parameter(torch.tensor([math.log(memory_events)]))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        # The tanh bounds each weight to [e^-5, e^5], so the sums need no running maximum.
        weight = torch.exp(5 * torch.tanh(x @ (self.query / math.sqrt(x.shape[-1]))))[..., None]
        total = gated_scan(self.decay_logit.expand_as(x), weight * x, reset, state[:, :-1])
        mass = gated_scan(self.decay_logit.expand_as(weight), weight, reset, state[:, -1:])
        return total * mass.reciprocal(), torch.cat([total[:, -1], mass[:, -1]], -1)


class CfC(nn.Module):
    """A closed-form continuous-time cell, stepped once per event, with a learned time constant a channel."""

    def __init__(self, inputs: int, width: int, longest_tau: float) -> None:
        super().__init__()
        self.w = nn.Linear(inputs, width)
        # A spectral radius near 0.5: the memory should come from tau, not from a loop close to instability.
        self.r = nn.Parameter(torch.randn(width, width) * 0.5 / math.sqrt(width))
        self.log_tau = nn.Parameter(torch.linspace(math.log(0.5), math.log(longest_tau), width))

    def rate(self) -> Tensor:
        """The share of each channel that one event replaces."""
        return -torch.expm1(-torch.exp(-self.log_tau))

    def forward(self, x: Tensor, reset: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        states = cfc_scan(self.w(x), self.r, self.rate(), reset, state)
        return states, states[:, -1]
