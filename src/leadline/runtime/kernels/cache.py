"""Built kernels on disk. An entry is a folder named by its key, with a receipt that is checked at every load.

It is made under another name and renamed when whole, while its key's lock is held, and never changed after that.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from leadline.native.cuda_kernels import KernelSpec
from leadline.runtime.errors import LeadlineError, warn
from leadline.runtime.files import atomic_write, cache_folder, write_text
from leadline.runtime.kernels import compiler

FORMAT_VERSION = 1
CODE, LOG, RECEIPT = "kernel.cubin", "build.log", "receipt.json"
_KEY = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Built:
    code: bytes  # the very bytes that were checked
    receipt: dict[str, Any]
    is_new: bool = False


class Unsound(Exception):
    """Why an entry may not be loaded."""


class KernelCache:
    def __init__(self) -> None:
        self.folder = cache_folder() / "kernels"

    def fetch(self, recipe: KernelSpec, arch: str) -> Built:
        """Builds the entry, if it is missing or unsound. A sound one needs no lock, so the cache may be read-only."""
        inputs = compiler.Inputs.of(recipe, arch)
        entry = self.folder / _key(inputs.described())
        try:
            return read_entry(entry)
        except Unsound as problem:
            damage = f" The entry {entry.name[:16]} is unsound: {problem}." * os.path.lexists(entry)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.folder / f".{entry.name}.lock"):
                if os.path.lexists(entry):
                    try:
                        return read_entry(entry)  # another builder was first
                    except Unsound as problem:
                        self._set_aside(entry, problem)
                return self._build(inputs, entry)
        except OSError as error:
            raise LeadlineError(
                f"{self.folder}: cannot keep the GPU kernels there: {error.strerror}.{damage} Set LEADLINE_CACHE_DIR."
            ) from error

    def check(self) -> Iterator[tuple[Path, Built | Unsound]]:
        """Every entry, of any version and compiler. Nothing is changed."""
        for entry in sorted(self.folder.iterdir()) if self.folder.is_dir() else ():
            if _KEY.fullmatch(entry.name):
                try:
                    yield entry, read_entry(entry)
                except Unsound as problem:
                    yield entry, problem

    def _set_aside(self, entry: Path, problem: Unsound) -> None:
        (aside := self.folder / "set-aside").mkdir(exist_ok=True)
        moved = entry.rename(aside / f"{entry.name[:16]}-{uuid.uuid4().hex[:8]}")
        warn(f"A cached GPU kernel was not loaded, since {problem}. It was moved to {moved}, and is built again.")

    def _build(self, inputs: compiler.Inputs, entry: Path) -> Built:
        code, log = compiler.compile_cubin(inputs)
        if code is None:
            write_text(kept := self.folder / "failed" / f"{entry.name[:16]}.log", log)
            first = next((line for line in log.splitlines() if "error" in line), log.splitlines()[-1]).strip()
            raise LeadlineError(
                f"Cannot build the GPU kernel {inputs.name} for {inputs.arch}: {first}. The log is {kept}"
            )
        files = {CODE: code, LOG: log.encode()}
        receipt = _receipt(inputs.described(), files)
        shutil.rmtree(partial := entry.with_name(f".{entry.name}.partial"), ignore_errors=True)
        for name, content in (files | {RECEIPT: _canonical(receipt)}).items():
            with atomic_write(partial / name) as file:
                file.write(content)
            (partial / name).chmod(0o444)
        partial.rename(entry)
        return Built(code, receipt, is_new=True)


def read_entry(entry: Path) -> Built:
    """The receipt must be, to the byte, the one that these files and this key would get."""
    try:
        if not stat.S_ISDIR(mode := entry.lstat().st_mode):
            raise Unsound(f"it is {'a symbolic link' if stat.S_ISLNK(mode) else 'no folder'}")
        if odd := {own.name for own in entry.iterdir()} ^ {CODE, LOG, RECEIPT}:
            name = min(odd)
            raise Unsound(f"{name} is missing" if name in (CODE, LOG, RECEIPT) else f"{name} does not belong in it")
        files = {name: _plain_bytes(entry / name) for name in (CODE, LOG)}
        stored = json.loads(text := _plain_bytes(entry / RECEIPT))
        receipt = _receipt(stored["inputs"], files)
        if changed := [name for name in files if stored["files"][name] != receipt["files"][name]]:
            raise Unsound(f"{changed[0]} does not match its receipt")
    except OSError as error:
        raise Unsound(f"it cannot be read ({error.strerror})") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Unsound("its receipt is damaged") from error
    if text != _canonical(receipt) or receipt["key"] != entry.name:
        raise Unsound("its receipt was changed, or is another entry's")
    return Built(files[CODE], receipt)


def _plain_bytes(path: Path) -> bytes:
    if path.is_symlink():
        raise Unsound(f"{path.name} is a symbolic link")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise Unsound(f"{path.name} is no plain file")
        return file.read()


def _receipt(inputs: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return {"format_version": FORMAT_VERSION, "key": _key(inputs), "inputs": inputs, "files": hashes}


def _key(inputs: Mapping[str, Any]) -> str:
    return hashlib.sha256(_canonical([FORMAT_VERSION, inputs])).hexdigest()


def _canonical(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
