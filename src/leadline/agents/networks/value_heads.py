"""How the DQN's head holds a return: as a plain value, or as a distribution over atoms (C51)."""

import torch
from torch import Tensor, nn

from leadline.agents.config import DqnConfig

_MAX_FUSED_ATOMS = 128  # a projection's square of them stays in registers


def project(probabilities: Tensor, places: Tensor, support: Tensor, gap: Tensor | float) -> Tensor:
    """Share the mass at each of `places` between the atoms beside it. It is dense, so it sums in a fixed order."""
    places = places.clamp(support[..., :1], support[..., -1:]) / gap
    distances = (places[..., None, :] - (support / gap)[..., None]).abs_().clamp_(max=1)
    mass = probabilities[..., None, :]
    return torch.addcmul(mass, distances, mass, value=-1).sum(-1)


class Returns(nn.Module):
    """Plain values, with a squared error. Outputs are [batch, branches, choices, atoms]."""

    atoms = 1

    def masked(self, outputs: Tensor) -> Tensor:
        return outputs

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def goal(self, later: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """One for all branches, [batch, 1, atoms], from the mean of their `later` outputs, [batch, branches, atoms]."""
        return torch.addcmul(returns[:, None, None], discounts[:, None, None], later.mean(1, keepdim=True))

    def errors(self, chosen: Tensor, goal: Tensor) -> Tensor:
        """[batch, branches]"""
        return (chosen - goal).square()[..., 0]

    def slopes(self, chosen: Tensor, goal: Tensor) -> Tensor:
        """The errors' gradients."""
        return 2 * (chosen - goal)

    def use(self, goal: Tensor) -> dict[str, Tensor]:
        """Health signals."""
        return {}


class Atoms(Returns):
    support: Tensor  # [1 or branches, atoms], rising

    def mean(self, outputs: Tensor) -> Tensor:
        if self._fuses(outputs) and not (outputs.requires_grad and torch.is_grad_enabled()):
            from leadline.agents import kernels

            return kernels.mean(outputs, self.support)
        return (outputs.softmax(-1) * self.support[:, None]).sum(-1)

    def errors(self, chosen: Tensor, goal: Tensor) -> Tensor:
        """The KL divergence. As a priority, the cross-entropy would mostly measure the market's noise."""
        if self._fuses(chosen):
            from leadline.agents import kernels

            return kernels.errors(chosen, goal)
        return torch.addcmul(goal.xlogy(goal), chosen.log_softmax(-1), goal, value=-1).sum(-1)

    def slopes(self, chosen: Tensor, goal: Tensor) -> Tensor:
        return chosen.softmax(-1) - goal

    def use(self, goal: Tensor) -> dict[str, Tensor]:
        mass, support = goal.mean(0), self.support
        at_ends = (support == support[:, :1]) | (support == support[:, -1:])
        return {"atoms_in_use": (-mass.xlogy(mass).sum(1)).exp().min(), "edge_mass": (mass * at_ends).sum(1).max()}

    def _fuses(self, outputs: Tensor) -> bool:
        return outputs.is_cuda and outputs.shape[-1] <= _MAX_FUSED_ATOMS


class FixedAtoms(Atoms):
    def __init__(self, config: DqnConfig) -> None:
        super().__init__()
        self.atoms, self._gap = config.atoms, (config.high - config.low) / (config.atoms - 1)
        self.register_buffer("support", torch.linspace(config.low, config.high, config.atoms)[None], persistent=False)

    def goal(self, later: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        if self._fuses(later):
            from leadline.agents import kernels

            return kernels.goal(later, returns, discounts, self.support, self._gap)
        places = torch.addcmul(returns[:, None, None], discounts[:, None, None], self.support)
        return project(later.softmax(-1).mean(1, keepdim=True), places, self.support, self._gap)
