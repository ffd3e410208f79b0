"""A receipt says how a kernel was built. This module defines it, and tracks which kernels the process has used."""

import itertools
from collections.abc import Iterable
from typing import TypedDict


class CompilerIdentity(TypedDict):
    version: str
    sha256: str  # of the library's file


class BuildInputs(TypedDict):
    """Everything that decides a build's result."""

    kernel: str
    arch: str
    options: list[str]
    sources: dict[str, str]  # each source file's SHA-256
    compiler: CompilerIdentity


class Receipt(TypedDict):
    format_version: int
    key: str  # the SHA-256 of the inputs, which names the cache entry
    inputs: BuildInputs
    files: dict[str, str]  # each built file's SHA-256


_CLOCK = itertools.count()
_LAST_USED: dict[str, tuple[int, Receipt]] = {}


def record_used(receipts: Iterable[Receipt]) -> None:
    _LAST_USED.update({receipt["key"]: (next(_CLOCK), receipt) for receipt in receipts})


class KernelUsage:
    """Lists the kernels that were used since this object was made."""

    def __init__(self) -> None:
        self._since = next(_CLOCK)

    def receipts(self) -> list[Receipt]:
        return [receipt for _, (used_at, receipt) in sorted(_LAST_USED.items()) if used_at > self._since]
