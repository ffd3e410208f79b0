"""Compiles a kernel with NVRTC, which needs no GPU and no driver.

Each source file is read once and compiled from memory, so what is hashed is what is compiled. Every option is spelt
out, and the result is machine code, which no driver compiles again.
"""

import functools
import hashlib
import io
import re
from pathlib import Path
from typing import Any

from leadline.native.cuda_kernels import KernelSpec
from leadline.runtime.errors import LeadlineError
from leadline.runtime.kernels.receipts import BuildInputs, CompilerIdentity

NATIVE = Path(__file__).parents[2] / "native"
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)".*', re.MULTILINE)


class KernelBuild:
    """One kernel's source and options, for one architecture."""

    def __init__(self, spec: KernelSpec, arch: str) -> None:
        compiler = identity()  # first, since it explains a missing package
        from cuda.core import ProgramOptions

        path = NATIVE / spec.source
        digests: dict[str, str] = {}
        self._source = _inline_headers(path.parent, path.name, digests)
        self._options = ProgramOptions(
            name=path.name,
            arch=arch,
            std="c++17",
            device_as_default_execution_space=True,
            no_source_include=True,
            fma=spec.fuses_multiply_add,
            ftz=spec.flushes_subnormals,
            prec_div=True,
            prec_sqrt=True,
            define_macro=list(spec.macros) or None,
        )
        flags = [flag.decode() for flag in self._options.as_bytes("nvrtc")]
        self.inputs = BuildInputs(kernel=str(spec), arch=arch, options=flags, sources=digests, compiler=compiler)

    def compile(self) -> tuple[bytes | None, str]:
        """Returns the cubin, or None if the build failed, and the build's log."""
        from cuda.core import Program

        log = io.StringIO()
        print(self._options.name, *self.inputs["options"], file=log)
        try:
            cubin = Program(self._source, "c++", self._options).compile("cubin", logs=log).code
        except Exception as error:  # cuda.core does not export its error types
            cubin = None
            log.write(str(error))
        return cubin, log.getvalue().replace("\0", "").rstrip() + "\n"


def _inline_headers(folder: Path, name: str, digests: dict[str, str]) -> str:
    """Returns a file's text with its headers pasted in, each once, and adds every file's SHA-256 to `digests`.

    `Program` takes no headers from memory. The `#line` directives keep the compiler's messages pointing at the files.
    """
    if name in digests:
        return ""
    content = (folder / name).read_bytes()
    digests[name] = hashlib.sha256(content).hexdigest()

    def paste(include: re.Match[str]) -> str:
        next_line = include.string.count("\n", 0, include.start()) + 2
        return f'{_inline_headers(folder, include[1], digests)}\n#line {next_line} "{name}"'

    return f'#line 1 "{name}"\n' + _INCLUDE.sub(paste, content.decode().replace("#pragma once", ""))


@functools.cache
def _nvrtc() -> Any:
    try:
        import cuda.core  # noqa: F401
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # the CUDA packages share no error type
        raise LeadlineError(
            f"Cannot find NVRTC, which builds the GPU kernels ({type(error).__name__}). A CUDA build of PyTorch brings "
            "it. Or run: pip install cuda-core cuda-bindings nvidia-cuda-nvrtc"
        ) from error
    return nvrtc


@functools.cache
def identity() -> CompilerIdentity:
    """Identifies NVRTC by its version and by its library's bytes, since the version leaves out the patch."""
    _, major, minor = _nvrtc().nvrtcVersion()
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with Path(load_nvidia_dynamic_lib("nvrtc").abs_path).open("rb") as file:
        return {"version": f"NVRTC {major}.{minor}", "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def supported_architectures() -> list[str]:
    return [f"sm_{number}" for number in _nvrtc().nvrtcGetSupportedArchs()[1]]
