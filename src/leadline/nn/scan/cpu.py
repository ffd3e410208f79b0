"""The gated scan in native code. Arguments are those of `native/scan.hpp`, with a lane axis in front."""

from torch import Tensor

from leadline.native import _core
from leadline.nn.buffers import arrays, threads_for


def forward(z: Tensor, v: Tensor, *others: Tensor) -> None:
    _core.scan_forward(*arrays(z.contiguous(), v.contiguous(), *others), threads=threads_for(v))


def backward(z: Tensor, v: Tensor, *others: Tensor) -> None:
    _core.scan_backward(*arrays(z.contiguous(), v.contiguous(), *others), threads=threads_for(v))
