"""The CfC as a plain PyTorch loop: the definition that the fast paths are tested against."""

import torch
from torch import Tensor


def cfc_scan(drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    state, states = initial, []
    for drive_t, keep in zip(drive.unbind(1), (~reset[..., None]).unbind(1), strict=True):
        state = state * keep
        state = torch.lerp(state, torch.tanh(torch.addmm(drive_t, state, recurrent.T)), rate)
        states.append(state)
    return torch.stack(states, 1)
