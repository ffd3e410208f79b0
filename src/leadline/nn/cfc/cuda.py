"""The CfC's states alone, in float32, by native/cfc.cu."""

import torch
from torch import Tensor

from leadline.native.cuda_kernels import CFC
from leadline.runtime.kernels.launching import load_kernel

WIDEST = 128
_BLOCK = 2 * WIDEST


def states(drive: Tensor, recurrent: Tensor, rate: Tensor, reset: Tensor, initial: Tensor) -> Tensor:
    (lanes, steps, width), out = drive.shape, torch.empty_like(drive)
    tensors = drive, recurrent.T.contiguous(), rate, reset, initial, out
    load_kernel(drive.device, CFC, "cfc_states").launch(lanes * _BLOCK, _BLOCK, *tensors, steps, width)
    return out
