"""The recurrence of the closed-form continuous-time cell (CfC).

It runs in C++ on the CPU and in Triton on a GPU, except that float32 inference on a GPU uses `native/nn/cfc.cu`.
"""

from typing import Any

import torch
from torch import Tensor

from leadline.native import _core
from leadline.native.cuda_kernels import CFC
from leadline.nn.dispatch import call_native, check_tensor, uses_triton
from leadline.runtime.device import uses_tf32
from leadline.runtime.kernels.launching import load_kernel

_MAX_CUDA_WIDTH = 128  # kMaxWidth in cfc.cu
_CUDA_BLOCK = 2 * _MAX_CUDA_WIDTH


def _cuda_inference(drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    batch, seq_len, d_model = drive.shape
    states = torch.empty_like(drive)
    tensors = drive, recurrent.T.contiguous(), rate, reset, initial, states
    load_kernel(drive.device, CFC, "cfc_states").launch(batch * _CUDA_BLOCK, _CUDA_BLOCK, *tensors, seq_len, d_model)
    return states


class _CfCScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
        states, h_prev, target = (torch.empty_like(drive) for _ in range(3))
        tensors = drive, recurrent.T.contiguous(), rate, reset, initial, states, h_prev, target
        if uses_triton(drive):
            from leadline.nn.cfc import kernels

            kernels.forward(drive.shape, *tensors)
        else:
            call_native(_core.cfc_forward, *tensors, elements=drive.numel())
        ctx.save_for_backward(recurrent, rate, reset, h_prev, target)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, rate, reset, h_prev, target = ctx.saved_tensors
        d_drive = torch.empty_like(h_prev)
        d_rate, d_initial = (h_prev.new_empty(len(h_prev), len(rate)) for _ in range(2))
        tensors = recurrent, rate, reset, h_prev, target, d_states.contiguous(), d_drive, d_rate, d_initial
        if uses_triton(h_prev):
            from leadline.nn.cfc import kernels

            kernels.backward(h_prev.shape, *tensors)
        else:
            call_native(_core.cfc_backward, *tensors, elements=h_prev.numel())
        # Sums over the batch happen here, in a fixed order, and never through atomics in the kernels.
        d_recurrent = d_drive.flatten(0, 1).T @ h_prev.flatten(0, 1)
        return d_drive, d_recurrent, d_rate.sum(0), None, d_initial


def cfc_scan(drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    """Returns every state of `h += rate·(tanh(drive + recurrent @ h) - h)`, as float32 [batch, seq_len, d_model].

    Args:
        drive: The projected inputs, [batch, seq_len, d_model].
        recurrent: The recurrent weights, [d_model, d_model].
        rate: The fraction of each channel that one step replaces, [d_model].
        reset: Bool [batch, seq_len]. The state is zeroed before each step where it is true.
        initial: The state before the first step, [batch, d_model].

    Examples:
        >>> states = cfc_scan(inputs @ w.T + b, r, -torch.expm1(-1 / tau), reset, initial)
    """
    batch, seq_len, d_model = drive.shape
    check_tensor("drive", drive, drive, batch, seq_len, d_model)
    check_tensor("recurrent", recurrent, drive, d_model, d_model)
    check_tensor("rate", rate, drive, d_model)
    check_tensor("reset", reset, drive, batch, seq_len, dtype=torch.bool)
    check_tensor("initial", initial, drive, batch, d_model)
    inputs = (tensor.contiguous() for tensor in (drive, recurrent, rate, reset, initial))
    if drive.is_cuda and d_model <= _MAX_CUDA_WIDTH and not (torch.is_grad_enabled() or uses_tf32()):
        return _cuda_inference(*inputs)
    states: Tensor = _CfCScan.apply(*inputs)  # type: ignore[no-untyped-call]
    return states
