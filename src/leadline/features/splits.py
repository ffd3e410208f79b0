"""Training, validation and test parts, in the order of time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from leadline.data.clock import parse_time_ns
from leadline.data.config import SplitConfig, TunedConfig
from leadline.data.market import DAY_NS, Ints, iso
from leadline.runs.schemas import Span
from leadline.runtime.messages import LeadlineError

_MIN_DAYS = 5  # for cuts to fall between days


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

    def described(self, ts: Ints) -> dict[str, Span]:
        return {name: describe_span(ts, [part]) for name, part in self.parts().items()}


def describe_span(ts: Ints, parts: Sequence[slice]) -> Span:
    events = sum(part.stop - part.start for part in parts)
    return {"events": events, "start": iso(ts[parts[0].start]), "end": iso(ts[parts[-1].stop - 1])}


def split_by_time(ts: Ints, config: SplitConfig) -> Split:
    if config.test_from is None:
        training = 1 - config.validation - config.test
        validation_start, test_start = cut_by_shares(ts, [training, config.validation, config.test])
    else:
        test_start = int(np.searchsorted(ts, parse_time_ns(config.test_from)))
        if not 0 < test_start < len(ts):
            raise LeadlineError(
                f"--test-from {config.test_from} is not within the data, {iso(ts[0])} to {iso(ts[-1])}."
            )
        validation = config.validation / (1 - config.test)
        (validation_start,) = cut_by_shares(ts[:test_start], [1 - validation, validation])
    return Split(slice(0, validation_start), slice(validation_start, test_start), slice(test_start, len(ts)))


def cut_by_shares(ts: Ints, shares: list[float]) -> list[int]:
    """Returns the cuts. They fall between UTC days if there are enough, and each part keeps half its share."""
    targets = np.minimum(np.round(np.cumsum(shares)[:-1] * len(ts)).astype(np.int64), len(ts) - 1)
    cuts = np.searchsorted(ts, ts[targets])  # events of one instant stay together

    midnights = np.arange(ts[0] // DAY_NS, ts[-1] // DAY_NS + 1) * DAY_NS
    day_starts = np.unique(np.searchsorted(ts, midnights))
    if len(day_starts) >= _MIN_DAYS:
        nearest = day_starts[np.abs(day_starts[:, None] - targets).argmin(axis=0)]
        if (np.diff([0, *nearest, len(ts)]) >= np.array(shares) * len(ts) / 2).all():
            cuts = nearest
    return list(map(int, cuts))


def tuned_notice(tuned: TunedConfig, first_ts: int) -> str | None:
    if not tuned.until or tuned.until_ns <= first_ts:
        return None
    return (
        f"These settings were tuned on events up to {tuned.until}, and this result includes earlier ones, so it is "
        "too good. `leadline validate` tests them on later events alone."
    )
