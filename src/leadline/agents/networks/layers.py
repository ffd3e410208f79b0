"""Linear layers, and the trunk that lies under every head."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Component, Context, Encoder

Noise = Literal["none", "per_batch", "per_row"]
_INITIAL_SIGMA = 0.5


class Linear(nn.Linear):
    """A linear layer whose bias's gradient is faster on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            from leadline.agents.networks import kernels

            return kernels.linear(x, self.weight, self.bias)
        return super().forward(x)


class NoisyLinear(nn.Linear):
    """A linear layer with factorised Gaussian noise (Fortunato and others, 2018), whose sigma is `spread`."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.spread = nn.Parameter(torch.full((outputs, inputs), _INITIAL_SIGMA / inputs**0.5))

    def forward(self, x: Tensor, noise: Noise = "none") -> Tensor:
        if noise == "none":
            return super().forward(x)
        eps = torch.randn(len(x) if noise == "per_row" else 1, self.in_features + self.out_features, device=x.device)
        eps = eps.abs().sqrt_().copysign_(eps)
        eps_in, eps_out = eps[:, : self.in_features], eps[:, self.in_features :]
        if noise == "per_batch":
            return functional.linear(x, torch.addcmul(self.weight, self.spread, eps_out.T * eps_in), self.bias)
        return torch.addcmul(super().forward(x), functional.linear(x * eps_in, self.spread), eps_out)


class Trunk(nn.Module):
    """Two linear layers, with the encoders around them by their `stage`.

    Those of `inputs` change [batch, history, inputs] before the first layer, and those of `time` change
    [batch, history, width] after it. Only the latest step goes on to the second layer, and then to those of `top`.
    """

    def __init__(self, context: Context, components: Iterable[Component]) -> None:
        super().__init__()
        self._window_shape = context.history, context.inputs
        self.first, self.second = Linear(context.inputs, context.width), Linear(context.width, context.width)
        # A plain list, since they are already submodules of the network.
        self._encoders = [component for component in components if isinstance(component, Encoder)]

    def forward(self, stacked_obs: Tensor) -> Tensor:
        """Maps [..., history * inputs] to [..., width]."""
        window = stacked_obs.reshape(-1, *self._window_shape)
        x = self._encode("time", self.first(self._encode("inputs", window, window)).relu(), window)
        x = x.squeeze(1) if x.shape[1] == 1 else x[:, -1]
        return self._encode("top", self.second(x).relu(), window).view(*stacked_obs.shape[:-1], -1)

    def _encode(self, stage: str, x: Tensor, window: Tensor) -> Tensor:
        for encoder in self._encoders:
            if encoder.stage == stage:
                x = encoder.encode(x, window)
        return x
