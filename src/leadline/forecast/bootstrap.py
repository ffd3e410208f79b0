"""Uncertainty from blocks of time.

Neighbouring labels share most of their future, so events are far from independent. Blocks several horizons
long nearly are.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from leadline.forecast.baselines import outcome_masks

_HORIZONS_A_BLOCK = 3
_MAX_BLOCKS, _MIN_BLOCKS = 100, 5
_RESAMPLES = 1000
_SCORE_BINS = 2048


class Outcomes:
    """Of one output at one horizon: the events that have one, whether it happened, and their blocks."""

    def __init__(self, labels: Tensor, output: int, span: int) -> None:
        known, happened = outcome_masks(labels, output)
        self.events = known.nonzero()[:, 0]
        self.happened, self.block = happened[self.events], block_of_event(self.events, len(labels), span)

    def losses(self, logits: Tensor) -> Tensor:
        """`logits` are those of `events`."""
        return functional.binary_cross_entropy_with_logits(logits, self.happened.float(), reduction="none")

    def log_loss(self, logits: Tensor) -> float:
        return float(self.losses(logits).mean(dtype=torch.float64))


def block_of_event(known: Tensor, events: int, span: int) -> Tensor:
    """For these rising event numbers, their blocks, counting only those that hold one. `span` is in events."""
    blocks = min(max(events // (_HORIZONS_A_BLOCK * span), 1), _MAX_BLOCKS)
    numbers: Tensor = torch.unique_consecutive(known * blocks // events, return_inverse=True)[1]
    return numbers


def standard_error(values: Tensor, block: Tensor) -> float:
    """Of the mean of `values`. Infinite if there are too few blocks to tell."""
    sizes = torch.bincount(block)
    if len(sizes) < _MIN_BLOCKS:
        return float("inf")
    sums = run_sums(values, sizes)
    variance = (sums - sizes * sums.sum() / len(values)).square().sum() * len(sizes) / (len(sizes) - 1)
    return float(variance.sqrt()) / len(values)


def run_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """In float64, and in a fixed order, which a GPU's weighted `bincount` does not keep."""
    return torch.stack([own.sum(dtype=torch.float64) for own in values.split_with_sizes(sizes.tolist())])


def in_order(scores: Tensor) -> Tensor:
    """On a CPU, NumPy sorts far faster than PyTorch."""
    return torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values


def cuts(ordered: Tensor, bins: int) -> Tensor:
    """The greatest score of each of about equal bins, but for the last."""
    return ordered[torch.arange(1, bins, device=ordered.device) * (len(ordered) - 1) // bins]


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

        if self.blocks < _MIN_BLOCKS:
            return None
        error = np.nanstd(self.resamples) * np.sqrt(self.blocks / (self.blocks - 1))
        reach = float(stats.t.ppf((1 + level) / 2, self.blocks - 1) * error)
        return self.value - reach, self.value + reach


def auc(scores: Tensor, happened: Tensor) -> float | None:
    """The chance that an event where it happened outscores one where it did not, with ties as half."""
    # By sorting alone: scikit-learn's whole curve takes ten times the memory, which a month of events lacks.
    hits, misses = in_order(scores[happened]), in_order(scores[~happened])
    if not (len(hits) and len(misses)):
        return None
    wins = sum(int(torch.searchsorted(misses, hits, right=right).sum()) for right in (False, True))
    return wins / (2 * len(hits) * len(misses))


def auc_estimate(scores: Tensor, happened: Tensor, block: Tensor) -> Estimate | None:
    if (value := auc(scores, happened)) is None:
        return None
    # Count once how often each block's hits beat each block's misses. A resample is then a quadratic form.
    count, edges = int(block[-1]) + 1, cuts(in_order(scores[:: len(scores) // 100_000 + 1]), _SCORE_BINS)
    cell = torch.searchsorted(edges, scores).add_(block, alpha=_SCORE_BINS).add_(happened, alpha=count * _SCORE_BINS)
    misses, hits = torch.bincount(cell, minlength=2 * count * _SCORE_BINS).view(2, count, -1).double()
    wins, draws = hits @ (misses.cumsum(1) - misses / 2).T, _draws(count).to(scores.device)
    pairs = (draws @ hits.sum(1)) * (draws @ misses.sum(1))
    return Estimate(value, (((draws @ wins) * draws).sum(1) / pairs).cpu().numpy(), count)  # NaN with no pair


@functools.lru_cache(16)
def _draws(blocks: int) -> Tensor:
    """How often each resample holds each block."""
    return torch.from_numpy(np.random.default_rng(0).multinomial(blocks, [1 / blocks] * blocks, _RESAMPLES)).double()
