"""The DQN's network: a dueling head for each branch, of returns' distributions (C51) or of plain values."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components.base import Component, Context
from leadline.agents.networks.policy import Network, State
from leadline.agents.networks.trunk import Linear, Trunk
from leadline.agents.networks.value_heads import FixedAtoms, Returns

Noise = Literal["none", "shared", "each"]
_FIRST_NOISE = 0.5


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise (Fortunato and others, 2018): one draw for a batch, or one for each row."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.spread = nn.Parameter(torch.full((outputs, inputs), _FIRST_NOISE / inputs**0.5))

    def forward(self, x: Tensor, noise: Noise = "none") -> Tensor:
        if noise == "none":
            return super().forward(x)
        draws = torch.randn(len(x) if noise == "each" else 1, self.in_features + self.out_features, device=x.device)
        draws = draws.abs().sqrt_().copysign_(draws)
        before, after = draws[:, : self.in_features], draws[:, self.in_features :]
        if noise == "shared":
            return functional.linear(x, torch.addcmul(self.weight, self.spread, after.T * before), self.bias)
        return torch.addcmul(super().forward(x), functional.linear(x * before, self.spread), after)


class QNetwork(Network):
    dueling: Tensor

    def __init__(self, context: Context, parts: Mapping[str, Component]) -> None:
        super().__init__(context, parts)
        config, branches = context.config.dqn, context.branches
        self.trunk, self._advisers = Trunk(context, parts.values()), list(parts.values())
        usual = FixedAtoms(config) if config.head == "c51" else Returns()
        self.returns = next((own for own in parts.values() if isinstance(own, Returns)), usual)
        # Each branch's value plus each choice's advantage over the branch's mean, as one matrix.
        blocks = [torch.cat([torch.ones(n, 1), torch.eye(n) - 1 / n], 1) for n in branches]
        padded = [functional.pad(own, (0, 0, 0, max(branches) - len(own))) for own in blocks]
        self.register_buffer("dueling", torch.block_diag(*padded), persistent=False)  # type: ignore[no-untyped-call]
        self._noisy = config.explore == "noisy"
        self.head = (NoisyLinear if self._noisy else Linear)(context.width, self.dueling.shape[1] * self.returns.atoms)

    def forward(self, stacked: Tensor, noise: Noise = "none") -> tuple[Tensor, Tensor]:
        """The outputs as [batch, branches, choices, atoms], and the trunk's features."""
        features = self.trunk(stacked)
        streams = self.head(features, noise) if self._noisy else self.head(features)
        outputs = torch.bmm(self.dueling.expand(len(streams), -1, -1), streams.unflatten(1, (-1, self.returns.atoms)))
        return self.returns.masked(outputs.unflatten(1, self.absent.shape)), features

    def best(self, observation: Tensor, state: State = ()) -> tuple[Tensor, State]:
        outputs, features = self(observation)
        return self.pick(self.returns.mean(outputs), features, observation, exploring=False), state

    def pick(self, scores: Tensor, features: Tensor, stacked: Tensor, *, exploring: bool) -> Tensor:
        for own in self._advisers:
            scores = own.advise(scores, features, stacked, exploring=exploring)
        return (scores + self.absent).argmax(-1)


def chosen(outputs: Tensor, actions: Tensor) -> Tensor:
    """[batch, branches, atoms]"""
    return outputs.gather(2, actions[:, :, None, None].expand(-1, -1, 1, outputs.shape[-1])).squeeze(2)
