"""Building the CUDA C++ kernels under native/ with NVRTC, and launching them on PyTorch's stream."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from leadline.runtime.errors import LeadlineError

_NATIVE = Path(__file__).parent.parent / "native"

Macros = tuple[tuple[str, str], ...]


def build(source: str, arch: str, macros: Macros) -> Any:
    """This needs no GPU. Nothing is contracted or approximated, so results equal the CPU's."""
    path = _NATIVE / source
    try:
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(
            name=path.name,
            arch=arch,
            std="c++17",
            fma=False,
            include_path=str(path.parent),
            define_macro=list(macros),
            device_as_default_execution_space=True,
        )
        return Program(path.read_text(), "c++", options).compile("cubin")
    except Exception as error:  # the CUDA packages share no kind of error
        raise LeadlineError(
            f"Cannot build the GPU kernel {source} ({type(error).__name__}: {error}). It needs the packages cuda-core, "
            "cuda-bindings and NVRTC, of which a CUDA build of PyTorch brings the last two. Or use --device cpu."
        ) from error


class Kernel:
    def __init__(self, device: torch.device, source: str, name: str, macros: Macros) -> None:
        major, minor = torch.cuda.get_device_capability(device)
        self._device, self._code = device, build(source, f"sm_{major}{minor}", macros)
        self._kernel = self._code.get_kernel(name)

    def launch(self, threads: int, block: int, *arguments: Tensor) -> None:
        from cuda.core import Device, LaunchConfig, launch

        card = Device(self._device.index)
        card.set_current()
        stream = card.create_stream(_Borrowed(torch.cuda.current_stream(self._device).cuda_stream))
        config = LaunchConfig(grid=-(-threads // block), block=block)
        launch(stream, config, self._kernel, *(own.data_ptr() for own in arguments))


class _Borrowed:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


load_kernel = functools.cache(Kernel)
