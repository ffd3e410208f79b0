"""How long records take from the exchange to the receiver, in a histogram that any amount of data fits."""

import numpy as np

from leadline.data.market import Ints

_DROPPED_BITS = 16  # of a float32, which leaves bins under 1% wide


def histogram(delays_ns: Ints) -> Ints:
    """Two clocks may disagree, and a delay under 0 counts as 0."""
    bins = np.maximum(delays_ns, 0).astype(np.float32).view(np.int32) >> _DROPPED_BITS
    return np.bincount(bins, minlength=1 << (31 - _DROPPED_BITS))


def median_ns(counts: Ints) -> int | None:
    """To two digits. None where one time merely copies the other, or the receiver's clock runs behind."""
    if not (middle := np.searchsorted(np.cumsum(counts), counts.sum() / 2)):
        return None
    centre = np.int32((2 * middle + 1) << (_DROPPED_BITS - 1)).view(np.float32)
    return round(float(f"{centre:.2g}"))
