"""Compiles kernels with NVRTC, which needs no GPU and no driver, and keeps them on disk.

An entry of the cache is a folder named by its key, with a receipt that every load checks. It is written under a
temporary name while its key's lock is held, renamed when complete, and never changed.
"""

import functools
import hashlib
import io
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from leadline.native.cuda_kernels import KernelSpec
from leadline.runtime.files import atomic_write, cache_folder, write_text
from leadline.runtime.kernels.receipts import BuildInputs, CompilerIdentity, Receipt
from leadline.runtime.messages import LeadlineError, warn

NATIVE = Path(__file__).parents[2] / "native"
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)".*', re.MULTILINE)
FORMAT_VERSION = 1
CUBIN, LOG, RECEIPT = "kernel.cubin", "build.log", "receipt.json"


class CachedKernel(NamedTuple):
    cubin: bytes  # the very bytes that were checked
    receipt: Receipt
    is_new: bool = False


@dataclass(frozen=True)
class LinkedCode:
    """Device functions that a kernel calls. They are compiled only if the cache lacks the kernel."""

    key: str
    compile: Callable[[tuple[int, int]], bytes] = field(compare=False)  # LTO-IR, for a compute capability


class InvalidEntry(Exception):
    """An entry may not be loaded. The message says why."""


class KernelBuild:
    """One kernel's source and options, for one architecture.

    Each source file is read once and compiled from memory, so what is hashed is what is compiled. Every option is
    spelt out, and the result is machine code, which no driver compiles again.
    """

    def __init__(self, spec: KernelSpec, arch: str, linked: LinkedCode | None = None) -> None:
        compiler = identity()  # first, since it explains a missing package
        from cuda.core import ProgramOptions

        path = NATIVE / spec.source
        digests = {"linked code": linked.key} if linked else {}
        self._spec, self._linked = spec, linked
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
            link_time_optimization=bool(linked) or None,
            relocatable_device_code=bool(linked) or None,
        )
        flags = [flag.decode() for flag in self._options.as_bytes("nvrtc")]
        self.inputs = BuildInputs(kernel=str(spec), arch=arch, options=flags, sources=digests, compiler=compiler)

    def compile(self) -> tuple[bytes | None, str]:
        """Returns the cubin, or None if the build failed, and the build's log."""
        from cuda.core import Program

        log = io.StringIO()
        print(self._options.name, *self.inputs["options"], file=log)
        major, minor = divmod(int(self.inputs["arch"].removeprefix("sm_")), 10) if self._linked else (0, 0)
        linked = self._linked.compile((major, minor)) if self._linked else None
        try:
            cubin = Program(self._source, "c++", self._options).compile("ltoir" if linked else "cubin", logs=log).code
            if linked:
                cubin = _link([cubin, linked], self._spec, self.inputs["arch"], log)
        except Exception as error:  # cuda.core does not export its error types
            cubin = None
            log.write(str(error))
        return cubin, log.getvalue().replace("\0", "").rstrip() + "\n"


def _link(parts: list[bytes], spec: KernelSpec, arch: str, log: io.StringIO) -> bytes:
    """Calls nvJitLink itself, since `cuda.core`'s linker writes `-fma=false`, which NVVM refuses."""
    from cuda.bindings import nvjitlink

    options = ["-lto", f"-arch={arch}", "-prec-div=1", "-prec-sqrt=1", "-verbose"]
    options += [f"-fma={spec.fuses_multiply_add:d}", f"-ftz={spec.flushes_subnormals:d}"]
    linker = nvjitlink.create(len(options), options)
    try:
        for part in parts:
            nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, part, len(part), "")
        nvjitlink.complete(linker)
        nvjitlink.get_linked_cubin(linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker)))
        return bytes(cubin)
    finally:
        for kind in "error", "info":
            text = bytearray(getattr(nvjitlink, f"get_{kind}_log_size")(linker))
            getattr(nvjitlink, f"get_{kind}_log")(linker, text)
            log.write(text.decode(errors="replace"))
        nvjitlink.destroy(linker)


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
            f"Cannot load NVRTC, which builds the GPU kernels ({type(error).__name__}: {error}). A CUDA build of "
            "PyTorch brings it. Or run: pip install 'cuda-core<1.3' cuda-bindings nvidia-cuda-nvrtc"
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


class KernelCache:
    def __init__(self) -> None:
        self.folder = cache_folder() / "kernels"

    def fetch(self, spec: KernelSpec, arch: str, linked: LinkedCode | None = None) -> CachedKernel:
        """Returns a kernel, built if need be. Reading a valid entry takes no lock, so the cache may be read-only."""
        build = KernelBuild(spec, arch, linked)
        entry = self.folder / _key(build.inputs)
        try:
            return read_entry(entry)
        except InvalidEntry as problem:
            damage = f" The entry {entry.name[:16]} is invalid: {problem}." if os.path.lexists(entry) else ""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / f".{entry.name}.lock"):
                if os.path.lexists(entry):
                    try:
                        return read_entry(entry)  # another process built it first
                    except InvalidEntry as problem:
                        self._set_aside(entry, problem)
                return self._write_entry(build, entry)
        except OSError as error:
            raise LeadlineError(
                f"{self.folder}: cannot keep the GPU kernels there: {error.strerror}.{damage} Set LEADLINE_CACHE_DIR."
            ) from error

    def verify(self) -> Iterator[tuple[Path, CachedKernel | InvalidEntry]]:
        """Checks every entry, of any version and compiler, without changing the cache."""
        for entry in sorted(self.folder.iterdir()) if self.folder.is_dir() else ():
            if re.fullmatch(r"[0-9a-f]{64}", entry.name):
                try:
                    yield entry, read_entry(entry)
                except InvalidEntry as problem:
                    yield entry, problem

    def _set_aside(self, entry: Path, problem: InvalidEntry) -> None:
        (aside := self.folder / "set-aside").mkdir(exist_ok=True)
        moved = entry.rename(aside / f"{entry.name[:16]}-{uuid.uuid4().hex[:8]}")
        warn(f"A cached GPU kernel was not loaded, since {problem}. It was moved to {moved}, and is built again.")

    def _write_entry(self, build: KernelBuild, entry: Path) -> CachedKernel:
        cubin, log = build.compile()
        if cubin is None:
            log_path = self.folder / "failed" / f"{entry.name[:16]}.log"
            write_text(log_path, log)
            cause = next((line for line in log.splitlines() if "error" in line), log.splitlines()[-1]).strip()
            kernel, arch = build.inputs["kernel"], build.inputs["arch"]
            raise LeadlineError(f"Cannot build the GPU kernel {kernel} for {arch}: {cause}. The log is {log_path}")
        files = {CUBIN: cubin, LOG: log.encode()}
        receipt = _make_receipt(build.inputs, files)
        partial = entry.with_name(f".{entry.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            for name, content in (files | {RECEIPT: _canonical_json(receipt)}).items():
                with atomic_write(partial / name) as file:
                    file.write(content)
                (partial / name).chmod(0o444)
            partial.rename(entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return CachedKernel(cubin, receipt, is_new=True)


def read_entry(entry: Path) -> CachedKernel:
    """Loads an entry whose receipt is, to the byte, the one that its files and its key would get."""
    try:
        if not stat.S_ISDIR(mode := entry.lstat().st_mode):
            raise InvalidEntry(f"it is {'a symbolic link' if stat.S_ISLNK(mode) else 'not a folder'}")
        if name := min({path.name for path in entry.iterdir()} ^ {CUBIN, LOG, RECEIPT}, default=None):
            raise InvalidEntry(f"{name} {'is missing' if name in (CUBIN, LOG, RECEIPT) else 'does not belong in it'}")
        files = {name: _read_regular_file(entry / name) for name in (CUBIN, LOG)}
        stored_json = _read_regular_file(entry / RECEIPT)
        stored = json.loads(stored_json)
        receipt = _make_receipt(stored["inputs"], files)
        if changed := [name for name in files if stored["files"][name] != receipt["files"][name]]:
            raise InvalidEntry(f"{changed[0]} does not match its receipt")
    except OSError as error:
        raise InvalidEntry(f"it cannot be read ({error.strerror})") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise InvalidEntry("its receipt is damaged") from error
    if stored_json != _canonical_json(receipt) or receipt["key"] != entry.name:
        raise InvalidEntry("its receipt was changed, or is another entry's")
    return CachedKernel(files[CUBIN], receipt)


def _read_regular_file(path: Path) -> bytes:
    if path.is_symlink():
        raise InvalidEntry(f"{path.name} is a symbolic link")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise InvalidEntry(f"{path.name} is not a regular file")
        return file.read()


def _make_receipt(inputs: BuildInputs, files: Mapping[str, bytes]) -> Receipt:
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return {"format_version": FORMAT_VERSION, "key": _key(inputs), "inputs": inputs, "files": digests}


def _key(inputs: BuildInputs) -> str:
    return hashlib.sha256(_canonical_json([FORMAT_VERSION, inputs])).hexdigest()


def _canonical_json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
