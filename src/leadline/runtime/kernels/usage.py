"""Which kernels were used since some moment, for a run to record."""

import itertools
from collections.abc import Iterable
from typing import Any

Receipt = dict[str, Any]

_CLOCK = itertools.count()
_LAST_USED: dict[str, tuple[int, Receipt]] = {}


def record_used(receipts: Iterable[Receipt]) -> None:
    _LAST_USED.update({own["key"]: (next(_CLOCK), own) for own in receipts})


class KernelUsage:
    def __init__(self) -> None:
        self._since = next(_CLOCK)

    def receipts(self) -> list[Receipt]:
        return [own for _, (used, own) in sorted(_LAST_USED.items()) if used > self._since]
