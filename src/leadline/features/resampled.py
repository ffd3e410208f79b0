"""Refusing a resampled table whose rows carry the start of their interval, as pandas stamps them by default."""

import functools

import numpy as np

from leadline.data.joining import Floats, Joined
from leadline.data.market import NANO, Ints, Market
from leadline.features.sets import compute_features
from leadline.runtime.messages import LeadlineError

_MIN_BIN_NS, _MIN_BINS, _MAX_BINS = 1_000_000, 15, 20_000
_PLAUSIBLE_IN_SECONDS, _PLAUSIBLE_IN_MINUTES = 0.85, 0.35  # rank correlations. Seconds are easier to foretell.
_PLAUSIBLE_GAIN = 0.3  # over the best built-in feature, as a share of what that lacks to 1


def require_bins_stamped_at_ends(table: Joined, market: Market) -> None:
    """Stamped with its start, a bin's return or its last price gives away the move within it."""
    steps = np.diff(table.ts)
    if not len(steps) or steps.min() < _MIN_BIN_NS or (steps % steps.min()).any():
        return
    firsts = np.unique(table.first_events[table.first_events < len(market)])[-_MAX_BINS:]
    if len(firsts) < _MIN_BINS or np.median(np.diff(firsts)) < 2:
        return
    moves = market.mid_half_ticks(firsts[1:] - 1) - market.mid_half_ticks(firsts[:-1])
    in_minutes = np.median(np.diff(market.ts[firsts])) >= 60 * NANO

    @functools.cache
    def plausible_by_built_in() -> float:
        """Where the mid seldom moves, the book's imbalance tells much of the next move, even over minutes."""
        best = max(_correlation(column, moves)[0] for column in compute_features(market)[firsts[:-1]].T)
        return best + _PLAUSIBLE_GAIN * (1 - best)

    for name, column in table.columns.items():
        values = column[firsts[:-1]]
        for correlation, count in _correlation(values, moves), _correlation(np.diff(values), moves[1:]):
            error = 3 / np.sqrt(count)
            lowest = (correlation - error) / (1 - error) if correlation else 0  # the error shrinks towards 1
            if (
                lowest > (_PLAUSIBLE_IN_MINUTES if in_minutes else _PLAUSIBLE_IN_SECONDS)
                and lowest > plausible_by_built_in()
            ):
                raise LeadlineError(
                    f"{name!r} foretells the move until its next row, with a rank correlation of {correlation:.2f}, "
                    "so its rows seem to be stamped with the start of their interval. Stamp each with its end, as "
                    'resample(..., label="right") does.'
                )


def _correlation(values: Floats, moves: Ints) -> tuple[float, int]:
    """Returns the size of the rank correlation where the mid moved, and how many bins that rests on."""
    from scipy.stats import spearmanr

    known = ~np.isnan(values) & (moves != 0)
    if known.sum() < _MIN_BINS or not (np.ptp(values[known]) and np.ptp(moves[known])):
        return 0, _MIN_BINS
    return abs(float(spearmanr(values[known], moves[known])[0])), int(known.sum())
