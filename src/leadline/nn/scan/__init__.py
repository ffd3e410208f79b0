"""The gated scan, which serves the state-space layers and the attention pool."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from leadline.nn.buffers import require
from leadline.nn.scan import cpu


def gated_scan(z: Tensor, v: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    """Every state of `s = sigmoid(z)·s + sigmoid(-z)·v`, with `s` zeroed before each step that resets.

    `z`, `v` and the result are [lanes, steps, width], `reset` is [lanes, steps] and `initial` is
    [lanes, width]. `z` may be an expanded view.

        states = gated_scan(z, v, reset, initial)
        later = gated_scan(next_z, next_v, next_reset, states[:, -1])
    """
    lanes, steps, width = v.shape
    require("v", v, v, lanes, steps, width)
    require("z", z, v, lanes, steps, width)
    require("reset", reset, v, lanes, steps, dtype=torch.bool)
    require("initial", initial, v, lanes, width)
    states: Tensor = _Scan.apply(_backend(v), z, v, reset.contiguous(), initial.contiguous())  # type: ignore[no-untyped-call]
    return states


def _backend(like: Tensor) -> ModuleType:
    if not like.is_cuda:
        return cpu
    from leadline.nn.scan import kernels

    return kernels


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: ModuleType, z: Tensor, v: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
        states = v.new_empty(v.shape)
        backend.forward(z, v, reset, initial, states)
        ctx.backend = backend
        ctx.save_for_backward(z, v, reset, initial, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        z, v, reset, initial, states = ctx.saved_tensors
        d_z, d_v, d_initial = torch.empty_like(states), torch.empty_like(states), torch.empty_like(initial)
        ctx.backend.backward(z, v, reset, initial, states, d_states.contiguous(), d_z, d_v, d_initial)
        return None, d_z, d_v, None, d_initial
