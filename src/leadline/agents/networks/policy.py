"""The interface that a trained agent acts through, and the base of every algorithm's network."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Component, Context

State = tuple[Tensor, ...]  # what a policy remembers between steps, with a row per env


class Policy(nn.Module, ABC):
    def initial_state(self, num_envs: int) -> State:
        return ()

    @abstractmethod
    def best(self, obs: Tensor, state: State) -> tuple[Tensor, State]:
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


def sample_categorical(logits: Tensor) -> Tensor:
    """Samples along the last axis by the Gumbel-max trick. Unlike `multinomial`, it never waits for the host."""
    exponentials = torch.empty_like(logits).exponential_()
    if logits.is_cuda:
        from leadline.agents import kernels

        return kernels.choice(logits, exponentials)
    return (logits - exponentials.clamp(min=1e-20).log()).argmax(-1)
