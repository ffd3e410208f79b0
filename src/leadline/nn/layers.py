"""The networks' building blocks. Sequences are [batch, seq_len, d_model], and `reset` is bool [batch, seq_len].

A recurrent layer takes its state and returns the next one, so a sequence may be cut anywhere.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.nn.cfc import cfc_scan
from leadline.nn.scan import gated_scan

_MAX_NORM_KERNEL_WIDTH = 128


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
