"""Handing tensors to native code and kernels."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def arrays(*tensors: Tensor) -> tuple[NDArray[Any], ...]:
    """NumPy views of contiguous CPU tensors: the extension takes these twenty times faster than tensors."""
    return tuple(tensor.detach().numpy() for tensor in tensors)


def threads_for(sequences: Tensor) -> int:
    """Starting a thread costs about as much as 50,000 elements of a recurrence."""
    return max(1, min(torch.get_num_threads(), sequences.numel() // 50_000))


def require(name: str, tensor: Tensor, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> None:
    """Kernels index without checks, so their callers check for them."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != like.device:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {like.device}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
