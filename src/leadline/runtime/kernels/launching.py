"""Loading a verified kernel, and launching it on PyTorch's stream."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadline.native.cuda_kernels import KernelSpec
from leadline.runtime.errors import LeadlineError
from leadline.runtime.kernels.cache import KernelCache
from leadline.runtime.kernels.usage import record_used


class Kernel:
    def __init__(self, device: torch.device, recipe: KernelSpec, name: str) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        built = KernelCache().fetch(recipe, f"sm_{major}{minor}")
        self._device, self.receipt = device, built.receipt
        try:
            from cuda.core import ObjectCode

            self._code: Any = ObjectCode.from_cubin(built.code)
            self._kernel = self._code.get_kernel(name)
        except Exception as error:  # the CUDA packages share no kind of error
            raise LeadlineError(
                f"Cannot load the GPU kernel {recipe} ({type(error).__name__}: {error}). It needs the package "
                "cuda-core, and a driver as new as NVRTC. Try `leadline doctor`, or --device cpu."
            ) from error

    def launch(self, threads: int, block: int, *arguments: Tensor | int) -> None:
        """A number is passed in 64 bits."""
        from cuda.core import Device, LaunchConfig, launch

        card = Device(self._device.index)
        card.set_current()
        stream = card.create_stream(_Borrowed(torch.cuda.current_stream(self._device).cuda_stream))
        config = LaunchConfig(grid=-(-threads // block), block=block)
        launch(
            stream,
            config,
            self._kernel,
            *(np.int64(own) if isinstance(own, int) else own.data_ptr() for own in arguments),
        )


class _Borrowed:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


_loaded = functools.cache(Kernel)


def load_kernel(device: torch.device, recipe: KernelSpec, name: str) -> Kernel:
    kernel = _loaded(device, recipe, name)
    record_used([kernel.receipt])
    return kernel
