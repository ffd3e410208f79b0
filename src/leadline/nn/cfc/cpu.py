"""The CfC in native code. Arguments are those of `native/cfc.hpp`, with a lane axis in front."""

from torch import Tensor

from leadline.native import _core
from leadline.nn.buffers import arrays, threads_for


def forward(drive: Tensor, *others: Tensor) -> None:
    _core.cfc_forward(*arrays(drive, *others), threads=threads_for(drive))


def backward(recurrent: Tensor, rate: Tensor, reset: Tensor, befores: Tensor, *others: Tensor) -> None:
    _core.cfc_backward(*arrays(recurrent, rate, reset, befores, *others), threads=threads_for(befores))
