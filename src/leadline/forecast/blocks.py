"""Uncertainty from blocks of time.

Neighbouring labels share most of their future, so events are far from independent. Blocks several horizons
long nearly are.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Ints, Mask

_HORIZONS_A_BLOCK = 3
_MOST_BLOCKS, _LEAST_BLOCKS = 100, 5
_RESAMPLES = 1000
_SCORE_BINS = 2048


def block_of_event(known: Mask, span: int) -> Ints:
    """For each known event, its block's number, counting only blocks that hold one. `span` is the horizon in events."""
    blocks = min(max(len(known) // (_HORIZONS_A_BLOCK * span), 1), _MOST_BLOCKS)
    raw = np.flatnonzero(known) * blocks // len(known)
    numbers: Ints = (np.cumsum(np.bincount(raw, minlength=1) > 0) - 1)[raw]
    return numbers


def standard_error(values: NDArray[np.float64], block: Ints) -> float:
    """Of the mean of `values`. Infinite if there are too few blocks to tell."""
    count = int(block.max(initial=-1)) + 1
    if count < _LEAST_BLOCKS:
        return float("inf")
    sums = np.bincount(block, values - values.mean())
    return float(np.sqrt(np.square(sums).sum() * count / (count - 1)) / len(values))


@dataclass(frozen=True)
class Estimate:
    """An AUC with its block-bootstrap resamples. Estimates over the same events share resamples, so subtract."""

    value: float
    resamples: NDArray[np.float64]
    blocks: int

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.resamples - other.resamples, self.blocks)

    def interval(self, level: float = 0.95) -> tuple[float, float] | None:
        """Student's t on the resamples' spread: with few blocks, their percentiles are too narrow."""
        from scipy import stats

        if self.blocks < _LEAST_BLOCKS:
            return None
        error = np.nanstd(self.resamples) * np.sqrt(self.blocks / (self.blocks - 1))
        reach = float(stats.t.ppf((1 + level) / 2, self.blocks - 1) * error)
        return self.value - reach, self.value + reach


def auc(scores: NDArray[np.float32], happened: Mask) -> float | None:
    """The chance that an event where it happened outscores one where it did not, with ties as half."""
    if happened.all() or not happened.any():
        return None
    # By sorting alone: scikit-learn's whole curve takes ten times the memory, which a month of events lacks.
    hits, misses = np.sort(scores[happened]), np.sort(scores[~happened])
    wins = sum(int(np.searchsorted(misses, hits, side).sum()) for side in ("left", "right"))
    return wins / (2 * len(hits) * len(misses))


def auc_estimate(scores: NDArray[np.float32], happened: Mask, block: Ints) -> Estimate | None:
    if (value := auc(scores, happened)) is None:
        return None
    # Count once how often each block's hits beat each block's misses. A resample is then a quadratic form.
    count = int(block[-1]) + 1
    edges = np.quantile(scores[:: len(scores) // 100_000 + 1], np.arange(1, _SCORE_BINS) / _SCORE_BINS)
    cell = block * _SCORE_BINS + np.searchsorted(edges, scores)
    hits, misses = (
        np.bincount(cell[own], minlength=count * _SCORE_BINS).reshape(count, -1) for own in (happened, ~happened)
    )
    wins = hits @ (np.cumsum(misses, axis=1) - misses / 2).T

    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(np.float64)
    pairs = (draws @ hits.sum(axis=1)) * (draws @ misses.sum(axis=1))
    return Estimate(value, ((draws @ wins) * draws).sum(axis=1) / np.where(pairs > 0, pairs, np.nan), count)
