"""Walk-forward folds. Each learns from events before its embargo, and is tested on those after it."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from leadline.data.clock import parse_time_ns
from leadline.data.config import SplitConfig, TunedConfig
from leadline.data.market import Ints, Market, iso
from leadline.features.splits import cut_by_shares, describe_span, split_by_time
from leadline.research.experiment import WalkConfig
from leadline.runs.schemas import FoldSpans
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import LeadlineError

_TEST_SHARE = 0.5
_EMBARGO_SHARE = 0.01  # of the events before the first test


@dataclass(frozen=True)
class Fold:
    """Holds indices of the whole market's events, in rising order. The fields' names are part of a job's key."""

    number: int  # from 1
    start: int
    embargo_start: int
    test_start: int
    stop: int

    def events_of(self, market: Market) -> Market:
        """Returns all of the market that the fold's job gets to see."""
        return market.window(self.start, self.stop)

    @property
    def traded(self) -> slice:
        """The test part, as indices into `events_of`."""
        return slice(self.test_start - self.start, self.stop - self.start)

    def split_settings(self, fold_events: Market, config: SplitConfig) -> dict[str, object]:
        """Returns the settings that end learning at the embargo. No label crosses that cut, which is the purge."""
        embargo_ts = fold_events.ts[self.embargo_start - self.start]
        return {"split.validation": config.validation, "split.test_from": iso(embargo_ts)}

    def spans(self, ts: Ints) -> FoldSpans:
        learning, embargo = (
            describe_span(ts, [slice(start, stop)]) if start < stop else None
            for start, stop in pairwise([self.start, self.embargo_start, self.test_start])
        )
        test = describe_span(ts, [slice(self.test_start, self.stop)])
        return {"learning": learning, "embargo": embargo, "test": test}


def default_test_start(ts: Ints, *, learns: bool) -> int:
    return cut_by_shares(ts, [1 - _TEST_SHARE, _TEST_SHARE])[0] if learns else 0


def first_test_event(ts: Ints, split: SplitConfig, tuned: TunedConfig, *, learns: bool) -> int:
    """Returns where testing starts, which is never at an event that a study has seen."""
    until = tuned.until
    unseen = int(np.searchsorted(ts, parse_time_ns(until))) if until else 0
    if unseen == len(ts):
        raise LeadlineError(f"These settings were tuned on events up to {until}. Give data that goes on after that.")
    if split.test_from is None and "test" not in split.model_fields_set:
        return max(default_test_start(ts, learns=learns), unseen)
    if (requested := int(split_by_time(ts, split).test.start)) < unseen:
        raise LeadlineError(
            f"The test would start at {iso(ts[requested])}, and these settings were tuned on events up to {until}. "
            "Start it later, or leave out --test-from."
        )
    return requested


def make_folds(ts: Ints, first: int, count: int, walk: WalkConfig, *, learns: bool) -> list[Fold]:
    """Returns folds whose test parts follow each other without a gap, from the event `first` to the end."""
    edges = [first, *(first + cut for cut in cut_by_shares(ts[first:], [1 / count] * count)), len(ts)]
    if np.diff(edges).min() < 2:
        raise LeadlineError(f"The {len(ts) - first:,} events to test on are too few for {count} folds.")
    folds: list[Fold] = []
    for number, (test_start, stop) in enumerate(pairwise(edges), 1):
        if not learns:
            folds.append(Fold(number, test_start, test_start, test_start, stop))
            continue
        embargo = int(first * _EMBARGO_SHARE) if walk.embargo is None else walk.embargo
        end_ts = ts[max(test_start - embargo, 0)] if isinstance(embargo, int) else ts[test_start] - duration_ns(embargo)
        end = int(np.searchsorted(ts, end_ts))  # of learning
        if not end:
            raise LeadlineError(
                f"Before {iso(ts[test_start])} and its embargo, no event is left to learn from. Shorten the embargo."
            )
        start = end - folds[0].embargo_start if folds and walk.window == "rolling" else 0
        folds.append(Fold(number, int(np.searchsorted(ts, ts[start])), end, test_start, stop))
    return folds
