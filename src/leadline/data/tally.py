"""The account that reading keeps of what it dropped and mended."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from leadline.data.market import Mask


@dataclass
class Tally:
    dropped: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    # Kept with a cached market, and shown each time that it is read.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    feed_delay_ns: int | None = None
    bar_shift_ns: int = 0

    def drop(self, reason: str, mask: Mask) -> None:
        self.dropped[reason] += int(np.count_nonzero(mask))

    def count(self, name: str, mask: Mask) -> None:
        self.counts[name] += int(np.count_nonzero(mask))

    def sift(self, keep: Mask, faults: Mapping[str, Mask]) -> Mask:
        """What is left of `keep` without the faults. A row counts under the first fault that it has."""
        for reason, fault in faults.items():
            self.drop(reason, keep & fault)
            keep = keep & ~fault
        return keep
