"""NVRTC, which needs no GPU and no driver.

It is handed the sources in memory, so what is hashed is what is compiled. It makes machine code, which no driver
compiles again, from options that are all spelt out.
"""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from leadline.native.cuda_kernels import KernelSpec
from leadline.runtime.errors import LeadlineError

NATIVE = Path(__file__).parents[2] / "native"
_INCLUDE = re.compile(rb'^\s*#\s*include\s*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Inputs:
    """All that decides a build."""

    name: str
    sources: Mapping[str, bytes]  # the entry point first, then its headers by the names that include them
    options: tuple[str, ...]
    arch: str

    @classmethod
    def of(cls, recipe: KernelSpec, arch: str) -> "Inputs":
        path, sources = PurePosixPath(recipe.source), dict[str, bytes]()
        waiting = [path.name]
        while waiting:
            if (name := waiting.pop()) not in sources:
                sources[name] = (NATIVE / path.parent / name).read_bytes()
                waiting += [own.decode() for own in _INCLUDE.findall(sources[name])]
        floats = {
            "fmad": recipe.fuses_multiply_add,
            "ftz": recipe.flushes_subnormals,
            "prec-div": True,
            "prec-sqrt": True,
        }
        options = (
            f"--gpu-architecture={arch}",
            "--std=c++17",
            "--device-as-default-execution-space",
            "--no-source-include",
            *(f"--{name}={str(on).lower()}" for name, on in floats.items()),
            *(f"-D{name}={value}" for name, value in recipe.macros),
        )
        return cls(str(recipe), sources, options, arch)

    def described(self) -> dict[str, Any]:
        hashes = {name: hashlib.sha256(text).hexdigest() for name, text in self.sources.items()}
        return {
            "kernel": self.name,
            "arch": self.arch,
            "options": list(self.options),
            "sources": hashes,
            "compiler": identity(),
        }


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the CUDA packages share no kind of error
        raise LeadlineError(
            f"Cannot find NVRTC, which builds the GPU kernels ({type(error).__name__}). A CUDA build of PyTorch brings "
            "it. Or run: pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from error
    return nvrtc


@functools.cache
def identity() -> dict[str, str]:
    """A version number leaves out the patch, so the library's own bytes count too."""
    _, major, minor = _nvrtc().nvrtcVersion()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with Path(load_nvidia_dynamic_lib("nvrtc").abs_path).open("rb") as file:
        return {"version": f"NVRTC {major}.{minor}", "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]


def compile_cubin(inputs: Inputs) -> tuple[bytes | None, str]:
    """The machine code, or None if the build failed; and the log."""
    nvrtc, ((name, source), *headers) = _nvrtc(), inputs.sources.items()
    texts, names = [text for _, text in headers], [own.encode() for own, _ in headers]
    status, program = nvrtc.nvrtcCreateProgram(source, name.encode(), len(headers), texts, names)
    if status:
        return None, f"{status.name}\n"
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(inputs.options), [own.encode() for own in inputs.options])
        nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
        text = f"{name} {' '.join(inputs.options)}\n{log.rstrip(bytes(1)).decode(errors='replace')}\n{status.name}\n"
        if status:
            return None, text
        (status,) = nvrtc.nvrtcGetCUBIN(program, code := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return None if status else bytes(code), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
