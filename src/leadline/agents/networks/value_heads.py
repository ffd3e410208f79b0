"""How the DQN's outputs represent a return: as a scalar, or as a categorical distribution over atoms (C51)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from leadline.agents.config import DqnConfig

_MAX_FUSED_ATOMS = 128  # the projection's tile of atoms by atoms must stay in registers


def project(probs: Tensor, target_atoms: Tensor, support: Tensor, next_atoms: Tensor) -> Tensor:
    """Splits the mass at each target atom between its neighbours in a support that may be unevenly spaced.

    The atoms of both ascend, as [batch, branches, atoms] and [branches, atoms]. `next_atoms` holds the next higher atom
    of the support. Of several that coincide, the first gets all. It works on cumulative sums, which keep an order.
    """
    target_atoms = target_atoms.clamp(support[:, :1], support[:, -1:])
    sums = functional.pad(torch.stack([probs, probs * target_atoms]).cumsum(-1), (1, 0))
    edges = torch.cat([support, next_atoms], 1).expand(len(probs), -1, -1).contiguous()
    places = torch.searchsorted(target_atoms, edges, right=True)
    lower, upper = sums.gather(-1, places.expand(2, -1, -1, -1)).chunk(2, -1)
    mass, moment = upper - lower
    cdf = lower[0] + (next_atoms * mass - moment) / (next_atoms - support).clamp(min=1e-12)
    return functional.pad(cdf, (1, 0)).diff().clamp(min=0) + 0 * sums[1, ..., -1:]  # a NaN must show


class ValueHead(nn.Module):
    """Interprets outputs of [batch, branches, choices, atoms]. This one takes them as Q-values, with squared errors."""

    num_atoms = 1

    def mask_atoms(self, outputs: Tensor) -> Tensor:
        return outputs

    def expected_value(self, outputs: Tensor) -> Tensor:
        return outputs[..., 0]

    def td_target(self, next_outputs: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        """Returns one target for all branches, [batch, 1, atoms], from their mean over [batch, branches, atoms]."""
        return torch.addcmul(returns[:, None, None], discounts[:, None, None], next_outputs.mean(1, keepdim=True))

    def td_errors(self, outputs: Tensor, td_target: Tensor) -> Tensor:
        """Returns the losses, [batch, branches], of the taken actions' outputs, [batch, branches, atoms]."""
        return (outputs - td_target).square()[..., 0]

    def td_error_gradients(self, outputs: Tensor, td_target: Tensor) -> Tensor:
        return 2 * (outputs - td_target)

    def support_health(self, td_target: Tensor) -> dict[str, Tensor]:
        return {}


def _can_fuse(outputs: Tensor) -> bool:
    return outputs.is_cuda and outputs.shape[-1] <= _MAX_FUSED_ATOMS


class CategoricalHead(ValueHead):
    """Takes the outputs as logits over a support, which a subclass provides with `td_target`."""

    support: Tensor  # [1 or branches, atoms], ascending

    def expected_value(self, outputs: Tensor) -> Tensor:
        if _can_fuse(outputs) and not (outputs.requires_grad and torch.is_grad_enabled()):
            from leadline.agents.networks import kernels

            return kernels.expected_value(outputs, self.support)
        return (outputs.softmax(-1) * self.support[:, None]).sum(-1)

    def td_errors(self, outputs: Tensor, td_target: Tensor) -> Tensor:
        """Returns the KL divergence. As a priority, the cross-entropy would mostly measure the market's noise."""
        if _can_fuse(outputs):
            from leadline.agents.networks import kernels

            return kernels.kl_divergence(outputs, td_target)
        return torch.addcmul(td_target.xlogy(td_target), outputs.log_softmax(-1), td_target, value=-1).sum(-1)

    def td_error_gradients(self, outputs: Tensor, td_target: Tensor) -> Tensor:
        return outputs.softmax(-1) - td_target

    def support_health(self, td_target: Tensor) -> dict[str, Tensor]:
        mass = td_target.mean(0)
        is_edge = (self.support == self.support[:, :1]) | (self.support == self.support[:, -1:])
        return {"atoms_in_use": (-mass.xlogy(mass).sum(1)).exp().min(), "edge_mass": (mass * is_edge).sum(1).max()}


class C51Head(CategoricalHead):
    """A categorical head with a fixed support (Bellemare and others, 2017)."""

    def __init__(self, config: DqnConfig) -> None:
        super().__init__()
        self.num_atoms = config.atoms
        self._delta_z = (config.high - config.low) / (config.atoms - 1)
        self.support = nn.Buffer(torch.linspace(config.low, config.high, config.atoms)[None], persistent=False)

    def td_target(self, next_outputs: Tensor, returns: Tensor, discounts: Tensor) -> Tensor:
        if _can_fuse(next_outputs):
            from leadline.agents.networks import kernels

            return kernels.td_target(next_outputs, returns, discounts, self.support, self._delta_z)
        target_atoms = torch.addcmul(returns[:, None, None], discounts[:, None, None], self.support)
        next_atoms = torch.cat([self.support[:, 1:], self.support[:, -1:]], 1)
        return project(next_outputs.softmax(-1).mean(1, keepdim=True), target_atoms, self.support, next_atoms)
