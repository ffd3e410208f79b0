"""What every trained network offers: the best action for each lane."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from leadline.agents.components.base import Component, Context

State = tuple[Tensor, ...]


class Policy(nn.Module, ABC):
    def initial_state(self, lanes: int) -> State:
        return ()

    @abstractmethod
    def best(self, observation: Tensor, state: State) -> tuple[Tensor, State]:
        """[lanes, branches], with no exploration."""


class Network(Policy, ABC):
    """It takes stacked observations, and owns the components. `absent` is -inf at the choices that a branch lacks."""

    absent: Tensor
    _unlikely: Tensor

    def __init__(self, context: Context, parts: Mapping[str, Component]) -> None:
        super().__init__()
        self.register_buffer("absent", context.exists().log(), persistent=False)
        self.register_buffer("_unlikely", self.absent.clamp(min=-1e4), persistent=False)
        # The prefix keeps a user's name apart from the dictionary's own attributes.
        self.parts = nn.ModuleDict({f"with_{name}": own for name, own in parts.items()})

    def log_probabilities(self, logits: Tensor) -> Tensor:
        """From [..., branches * choices] to [..., branches, choices]."""
        return (torch.unflatten(logits, -1, self.absent.shape) + self._unlikely).log_softmax(-1)


def draw(log_weights: Tensor) -> Tensor:
    """An index along the last axis, in proportion to its weight. Unlike `multinomial`, it never waits for the host."""
    waits = torch.empty_like(log_weights).exponential_()
    if waits.is_cuda:
        from leadline.agents import kernels

        return kernels.choice(log_weights, waits)
    return (log_weights - waits.clamp(min=1e-20).log()).argmax(-1)
