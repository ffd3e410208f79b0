"""The DQN's network: a dueling head for each branch, of returns' distributions (C51) or of plain values."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.components import Encoder, Sizes
from leadline.agents.config import DqnConfig
from leadline.agents.policy import Policy, State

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


def project(probabilities: Tensor, returns: Tensor, discounts: Tensor, support: Tensor, gap: float) -> Tensor:
    """The distribution of `returns + discounts * Z` on the same atoms. It is dense, so it sums in a fixed order."""
    places = torch.addcmul(returns[:, None], discounts[:, None], support).clamp_(support[0], support[-1])
    distances = (places[:, None] - support[:, None]).abs_().clamp_(max=gap)
    return torch.addcmul(probabilities[:, None], distances, probabilities[:, None], value=-1 / gap).sum(-1)


class QNetwork(Policy):
    support: Tensor
    dueling: Tensor

    def __init__(self, encoder: Encoder, sizes: Sizes, config: DqnConfig) -> None:
        super().__init__(sizes.branches)
        self.encoder, self.atoms = encoder, config.atoms if config.head == "c51" else 1
        self._gap, self._noisy = (config.high - config.low) / (config.atoms - 1), config.explore == "noisy"
        self.register_buffer("support", torch.linspace(config.low, config.high, config.atoms), persistent=False)
        # Each branch's value plus each choice's advantage over the branch's mean, as one matrix.
        blocks = [torch.cat([torch.ones(n, 1), torch.eye(n) - 1 / n], 1) for n in sizes.branches]
        padded = [functional.pad(own, (0, 0, 0, max(sizes.branches) - len(own))) for own in blocks]
        self.register_buffer("dueling", torch.block_diag(*padded), persistent=False)  # type: ignore[no-untyped-call]
        self.head = (NoisyLinear if self._noisy else nn.Linear)(sizes.width, self.dueling.shape[1] * self.atoms)

    def forward(self, observation: Tensor, noise: Noise = "none") -> tuple[Tensor, Tensor]:
        """The outputs as [batch, branches, choices, atoms], and the encoder's features."""
        features = self.encoder(observation)
        streams = self.head(features, noise) if self._noisy else self.head(features)
        outputs = torch.bmm(self.dueling.expand(len(streams), -1, -1), streams.unflatten(1, (-1, self.atoms)))
        return outputs.unflatten(1, self.absent.shape), features

    def values(self, outputs: Tensor) -> Tensor:
        """Expected returns, without the last axis."""
        return outputs[..., 0] if self.atoms == 1 else (outputs.softmax(-1) * self.support).sum(-1)

    def best(self, observation: Tensor, state: State = (), noise: Noise = "none") -> tuple[Tensor, State]:
        return (self.values(self(observation, noise)[0]) + self.absent).argmax(-1), state

    def chosen(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """[batch, branches, atoms]"""
        return outputs.gather(2, actions[:, :, None, None].expand(-1, -1, 1, self.atoms)).squeeze(2)

    def goal(self, later: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """One target for all branches, from the mean of their `later` outputs: [batch, atoms]."""
        if self.atoms == 1:
            return torch.addcmul(returns[:, None], discounts[:, None], later.mean(1))
        return project(later.softmax(-1).mean(1), returns, discounts, self.support, self._gap)

    def losses(self, chosen: Tensor, goal: Tensor) -> Tensor:
        """For each sample, the mean over the branches."""
        if self.atoms == 1:
            return (chosen - goal[:, None]).square().mean((1, 2))
        divergence = goal.xlogy(goal)[:, None] - chosen.log_softmax(-1) * goal[:, None]
        return divergence.sum((1, 2)) * (1 / chosen.shape[1])
