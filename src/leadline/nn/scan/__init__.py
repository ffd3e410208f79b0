"""The gated scan of the state-space layers and the attention pool: in Triton on a GPU, and in C++ on the CPU."""

from typing import Any

import torch
from torch import Tensor

from leadline.native import _core
from leadline.nn.dispatch import call_native, check_tensor, uses_triton


class _GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, v: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
        states = v.new_empty(v.shape)
        if uses_triton(v):
            from leadline.nn.scan import kernels

            kernels.forward(z, v, reset, initial, states)
        else:
            call_native(_core.scan_forward, z.contiguous(), v.contiguous(), reset, initial, states, elements=v.numel())
        ctx.save_for_backward(z, v, reset, initial, states)
        return states

    @staticmethod
    def backward(ctx: Any, d_states: Tensor) -> tuple[Tensor | None, ...]:
        z, v, reset, initial, states = ctx.saved_tensors
        d_z, d_v, d_initial = torch.empty_like(states), torch.empty_like(states), torch.empty_like(initial)
        tensors = reset, initial, states, d_states.contiguous(), d_z, d_v, d_initial
        if uses_triton(v):
            from leadline.nn.scan import kernels

            kernels.backward(z, v, *tensors)
        else:
            call_native(_core.scan_backward, z.contiguous(), v.contiguous(), *tensors, elements=v.numel())
        return d_z, d_v, None, d_initial


def gated_scan(z: Tensor, v: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    """Returns every state of `s = sigmoid(z)·s + sigmoid(-z)·v`, as float32 [batch, seq_len, d_state].

    Args:
        z: The decay logits, [batch, seq_len, d_state]. It may be an expanded view.
        v: The values, [batch, seq_len, d_state].
        reset: Bool [batch, seq_len]. The state is zeroed before each step where it is true.
        initial: The state before the first step, [batch, d_state].

    Examples:
        >>> states = gated_scan(z, v, reset, initial)
        >>> later = gated_scan(next_z, next_v, next_reset, states[:, -1])
    """
    batch, seq_len, d_state = v.shape
    check_tensor("v", v, v, batch, seq_len, d_state)
    check_tensor("z", z, v, batch, seq_len, d_state)
    check_tensor("reset", reset, v, batch, seq_len, dtype=torch.bool)
    check_tensor("initial", initial, v, batch, d_state)
    states: Tensor = _GatedScan.apply(z, v, reset.contiguous(), initial.contiguous())  # type: ignore[no-untyped-call]
    return states
