"""What every trained network offers: the best action for each lane."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

State = tuple[Tensor, ...]


class Policy(nn.Module, ABC):
    """Branches are padded to the widest, and `absent` is -inf at the choices that a branch lacks."""

    absent: Tensor

    def __init__(self, branches: tuple[int, ...]) -> None:
        super().__init__()
        exists = torch.arange(max(branches)) < torch.tensor(branches)[:, None]
        self.register_buffer("absent", exists.float().log(), persistent=False)

    def initial_state(self, lanes: int) -> State:
        return ()

    @abstractmethod
    def best(self, observation: Tensor, state: State) -> tuple[Tensor, State]:
        """[lanes, branches], with no exploration."""


def draw(log_weights: Tensor) -> Tensor:
    """An index along the last axis, in proportion to its weight. Unlike `multinomial`, it never waits for the host."""
    return (log_weights - torch.empty_like(log_weights).exponential_().clamp(min=1e-20).log()).argmax(-1)
