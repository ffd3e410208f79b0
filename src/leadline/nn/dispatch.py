"""What the recurrences share: checking their inputs, and choosing between Triton and the C++ extension."""

from collections.abc import Callable

import torch
from torch import Tensor

_MIN_ELEMENTS_PER_THREAD = 50_000  # starting a thread costs about as much as this many elements of a recurrence


def check_tensor(name: str, tensor: Tensor, like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> None:
    """Raises unless `tensor` has this shape and dtype, and the device of `like`. Kernels index without checks."""
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != like.device:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {like.device}, "
            f"not {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def call_native(function: Callable[..., None], *tensors: Tensor, elements: int) -> None:
    """Passes contiguous CPU tensors to the extension as NumPy views, which it takes twenty times faster."""
    threads = max(1, min(torch.get_num_threads(), elements // _MIN_ELEMENTS_PER_THREAD))
    function(*(tensor.detach().numpy() for tensor in tensors), threads=threads)
