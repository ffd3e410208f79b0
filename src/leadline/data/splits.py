"""Training, validation and test parts, in the order of time."""

from dataclasses import dataclass

import numpy as np

from leadline.data.config import SplitConfig
from leadline.data.market import DAY_NS, Ints

_ENOUGH_DAYS = 5


@dataclass(frozen=True)
class Split:
    train: slice
    validation: slice
    test: slice

    @property
    def cuts(self) -> tuple[int, int]:
        return self.validation.start, self.test.start

    def parts(self) -> dict[str, slice]:
        return {"training": self.train, "validation": self.validation, "test": self.test}


def split_by_time(ts: Ints, config: SplitConfig) -> Split:
    """Cuts fall between UTC days if there are enough, and if that leaves each part half its share or more."""
    shares = np.array([1 - config.validation - config.test, config.validation, config.test])
    wanted = np.minimum(np.round(np.cumsum(shares)[:2] * len(ts)).astype(np.int64), len(ts) - 1)
    cuts = np.searchsorted(ts, ts[wanted])  # events of one instant stay together

    midnights = np.arange(ts[0] // DAY_NS, ts[-1] // DAY_NS + 1) * DAY_NS
    day_starts = np.unique(np.searchsorted(ts, midnights))
    if len(day_starts) >= _ENOUGH_DAYS:
        nearest = day_starts[np.abs(day_starts[:, None] - wanted).argmin(axis=0)]
        if (np.diff([0, *nearest, len(ts)]) >= shares * len(ts) / 2).all():
            cuts = nearest
    first, second = map(int, cuts)
    return Split(slice(0, first), slice(first, second), slice(second, len(ts)))
