"""Loads a kernel from the cache, and launches it on PyTorch's current stream."""

import functools

import numpy as np
import torch
from torch import Tensor

from leadline.native.cuda_kernels import KernelSpec
from leadline.runtime.kernels.cache import KernelCache, LinkedCode
from leadline.runtime.kernels.receipts import record_used
from leadline.runtime.messages import LeadlineError


class Kernel:
    def __init__(self, device: torch.device, spec: KernelSpec, name: str, linked: LinkedCode | None) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        cached = KernelCache().fetch(spec, f"sm_{major}{minor}", linked)
        self._device = device
        self.receipt = cached.receipt
        try:
            from cuda.core import ObjectCode, Stream

            self._module = ObjectCode.from_cubin(cached.cubin)
            self._kernel = self._module.get_kernel(name)
        except Exception as error:  # the CUDA packages share no error type
            raise LeadlineError(
                f"Cannot load the GPU kernel {spec} ({type(error).__name__}: {error}). It needs a driver as new as "
                "NVRTC. Try `leadline doctor`, or --device cpu."
            ) from error
        # Wrapping a handle takes 12 microseconds. PyTorch pools its streams, so a wrapper stays valid.
        self._wrap_stream = functools.cache(Stream.from_handle)

    def launch(self, threads: int, block: int, *arguments: Tensor | int) -> None:
        """Starts at least `threads` threads, in blocks of `block`. An int is passed in 64 bits, a tensor by address."""
        from cuda.core import Device, LaunchConfig, launch

        Device(self._device.index).set_current()
        stream = self._wrap_stream(torch.cuda.current_stream(self._device).cuda_stream)
        values = (np.int64(value) if isinstance(value, int) else value.data_ptr() for value in arguments)
        launch(stream, LaunchConfig(grid=-(-threads // block), block=block), self._kernel, *values)


_load_once = functools.cache(Kernel)


def load_kernel(device: torch.device, spec: KernelSpec, name: str, linked: LinkedCode | None = None) -> Kernel:
    kernel = _load_once(device, spec, name, linked)
    record_used([kernel.receipt])
    return kernel
