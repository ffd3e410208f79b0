"""What reading counts: dropped and repaired rows, notes for the user, and the feed's delay."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from leadline.data.market import Ints, Mask

_DROPPED_BITS = 16  # of a delay as a float32, which leaves bins under 1% wide


@dataclass
class ReadStats:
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

    def drop_faulty(self, keep: Mask, faults: Mapping[str, Mask]) -> Mask:
        """Returns `keep` without the faulty rows, and counts each as dropped for the first fault that it has."""
        for reason, fault in faults.items():
            self.drop(reason, keep & fault)
            keep = keep & ~fault
        return keep


def delay_histogram(delays_ns: Ints) -> Ints:
    """Counts delays in logarithmic bins. Two clocks may disagree, so a delay under 0 counts as 0."""
    bins = np.maximum(delays_ns, 0).astype(np.float32).view(np.int32) >> _DROPPED_BITS
    return np.bincount(bins, minlength=1 << (31 - _DROPPED_BITS))


def median_delay_ns(counts: Ints) -> int | None:
    """Returns a histogram's median to two digits, or None if it is 0, as when one time merely copies the other."""
    if not (middle := np.searchsorted(np.cumsum(counts), counts.sum() / 2)):
        return None
    centre = np.int32((2 * middle + 1) << (_DROPPED_BITS - 1)).view(np.float32)
    return round(float(f"{centre:.2g}"))
