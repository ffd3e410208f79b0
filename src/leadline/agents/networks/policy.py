"""The policy that an agent acts through, the base of every algorithm's network, and the layers that those share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Component, Context, Encoder

State = tuple[Tensor, ...]  # what a policy remembers between steps, with a row per env
Noise = Literal["none", "per_batch", "per_row"]
_INITIAL_SIGMA = 0.5


class Policy(nn.Module, ABC):
    def initial_state(self, num_envs: int) -> State:
        return ()

    @abstractmethod
    def greedy_actions(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        """Returns the greedy actions, as [num_envs, branches], and the next state."""


class Network(Policy, ABC):
    """A policy over stacked observations, which holds the components as its `parts`."""

    def __init__(self, context: Context, components: Mapping[str, Component]) -> None:
        super().__init__()
        # [branches, choices]: 0 at valid choices and -inf at padding. For logits it is finite, or entropies are NaN.
        self.log_action_mask = nn.Buffer(context.action_mask().log(), persistent=False)
        self._logit_mask = nn.Buffer(self.log_action_mask.clamp(min=-1e4), persistent=False)
        # The prefix keeps a user's name apart from the ModuleDict's attributes.
        self.parts = nn.ModuleDict({f"with_{name}": component for name, component in components.items()})

    def log_probs(self, logits: Tensor) -> Tensor:
        """Turns [..., branches * choices] into each branch's log-probabilities, as [..., branches, choices]."""
        return (torch.unflatten(logits, -1, self.log_action_mask.shape) + self._logit_mask).log_softmax(-1)

    def random_actions(self, num_envs: int) -> Tensor:
        return sample_categorical(self.log_action_mask.expand(num_envs, -1, -1))


class FrameStackPolicy(Policy):
    """Gives a network the inputs that wrappers gave it in training: earlier observations, and zeros for goals."""

    def __init__(self, network: Network, context: Context) -> None:
        super().__init__()
        self.network = network
        self._inputs, self._history = context.inputs, context.history

    def initial_state(self, num_envs: int) -> State:
        earlier = self.network.log_action_mask.new_zeros(num_envs, (self._history - 1) * self._inputs)
        return earlier, *self.network.initial_state(num_envs)

    def greedy_actions(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
        stacked_obs = torch.cat([state[0], functional.pad(obs, (0, self._inputs - obs.shape[1]))], 1)
        actions, network_state = self.network.greedy_actions(stacked_obs, state[1:])
        return actions, (stacked_obs[:, self._inputs :], *network_state)


def make_policy(network: Network, context: Context, env_inputs: int) -> Policy:
    """Returns a policy that takes the unwrapped environment's observations, which have `env_inputs` inputs."""
    return network if context.history * context.inputs == env_inputs else FrameStackPolicy(network, context)


def sample_categorical(logits: Tensor) -> Tensor:
    """Samples along the last axis by the Gumbel-max trick. Unlike `multinomial`, it never waits for the host."""
    exponentials = torch.empty_like(logits).exponential_()
    if logits.is_cuda:
        from leadline.agents.networks import kernels

        return kernels.gumbel_argmax(logits, exponentials)
    return (logits - exponentials.clamp(min=1e-20).log()).argmax(-1)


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


class Linear(nn.Linear):
    """A linear layer whose bias's gradient is faster on a GPU."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda:
            from leadline.agents.networks import kernels

            return kernels.linear(x, self.weight, self.bias)
        return super().forward(x)


class NoisyLinear(nn.Linear):
    """A linear layer with factorised Gaussian noise (Fortunato and others, 2018), whose sigma is `spread`.

    Unless it learns that, a controller sets one for each output, and only acting needs the noise.
    """

    def __init__(self, inputs: int, outputs: int, *, learns_sigma: bool = True) -> None:
        super().__init__(inputs, outputs)
        sigma = torch.full((outputs, inputs if learns_sigma else 1), _INITIAL_SIGMA / inputs**0.5)
        self.spread = nn.Parameter(sigma) if learns_sigma else nn.Buffer(sigma, persistent=False)
        self._learns_sigma = learns_sigma

    def forward(self, x: Tensor, noise: Noise = "none") -> Tensor:
        if noise == "none" or (noise == "per_batch" and not self._learns_sigma):
            return super().forward(x)
        eps = torch.randn(len(x) if noise == "per_row" else 1, self.in_features + self.out_features, device=x.device)
        eps = eps.abs().sqrt_().copysign_(eps)
        eps_in, eps_out = eps[:, : self.in_features], eps[:, self.in_features :]
        if noise == "per_batch":
            return functional.linear(x, torch.addcmul(self.weight, self.spread, eps_out.T * eps_in), self.bias)
        noisy = x * eps_in
        if not self._learns_sigma:  # then sigma is in the outputs' units, whatever the size of the inputs
            noisy = noisy.sum(1, keepdim=True) / (x.norm(dim=1, keepdim=True) + 1e-9)
        return torch.addcmul(super().forward(x), functional.linear(noisy, self.spread), eps_out)
