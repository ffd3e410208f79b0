"""The gated scan as a plain PyTorch loop: the definition that the fast paths are tested against."""

import torch
from torch import Tensor


def gated_scan(z: Tensor, v: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    decays = torch.sigmoid(z) * ~reset[..., None]
    updates = torch.sigmoid(-z) * v  # not 1 - sigmoid(z), which loses the digits of a slow decay
    state, states = initial, []
    for decay, update in zip(decays.unbind(1), updates.unbind(1), strict=True):
        state = decay * state + update
        states.append(state)
    return torch.stack(states, 1)
