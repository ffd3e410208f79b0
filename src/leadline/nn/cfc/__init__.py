"""The recurrence of the closed-form continuous-time cell."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from leadline.nn.buffers import require
from leadline.nn.cfc import cpu, cuda
from leadline.runtime.device import uses_tf32


def cfc_scan(drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    """Every state of `h += rate·(tanh(drive + recurrent @ h) - h)`, with `h` zeroed before each reset.

    `drive` and the result are [lanes, steps, width], `recurrent` is [width, width], `rate` is [width],
    `reset` is [lanes, steps] and `initial` is [lanes, width].

        states = cfc_scan(inputs @ w.T + b, r, -torch.expm1(-1 / tau), reset, initial)
    """
    lanes, steps, width = drive.shape
    require("drive", drive, drive, lanes, steps, width)
    require("recurrent", recurrent, drive, width, width)
    require("rate", rate, drive, width)
    require("reset", reset, drive, lanes, steps, dtype=torch.bool)
    require("initial", initial, drive, lanes, width)
    inputs = (tensor.contiguous() for tensor in (drive, recurrent, rate, reset, initial))
    if drive.is_cuda and width <= cuda.WIDEST and not (torch.is_grad_enabled() or uses_tf32()):
        return cuda.states(*inputs)
    states: Tensor = _CfC.apply(_backend(drive), *inputs)  # type: ignore[no-untyped-call]
    return states


def _backend(like: Tensor) -> ModuleType:
    if not like.is_cuda:
        return cpu
    from leadline.nn.cfc import kernels

    return kernels


class _CfC(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: ModuleType, drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor
    ) -> Tensor:
        states, befores, targets = (torch.empty_like(drive) for _ in range(3))
        backend.forward(drive, recurrent.T.contiguous(), rate, reset, initial, states, befores, targets)
        ctx.backend = backend
        ctx.save_for_backward(recurrent, rate, reset, befores, targets)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, rate, reset, befores, targets = ctx.saved_tensors
        d_drive = torch.empty_like(befores)
        d_rate, d_initial = (befores.new_empty(len(befores), len(rate)) for _ in range(2))
        ctx.backend.backward(
            recurrent, rate, reset, befores, targets, d_states.contiguous(), d_drive, d_rate, d_initial
        )
        # Sums over lanes happen here, in a fixed order, and never through atomics in the kernels.
        d_recurrent = d_drive.flatten(0, 1).T @ befores.flatten(0, 1)
        return None, d_drive, d_recurrent, d_rate.sum(0), None, d_initial
