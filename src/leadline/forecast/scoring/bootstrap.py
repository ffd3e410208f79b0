"""The AUC, and standard errors and intervals by a bootstrap over blocks of time.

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

_HORIZONS_PER_BLOCK = 3
_MAX_BLOCKS, _MIN_BLOCKS = 100, 5
_RESAMPLES = 1000
_SCORE_BINS = 2048


class Outcomes:
    """The events that have an outcome for one output at one horizon, whether it happened, and their blocks."""

    def __init__(self, labels: Tensor, output: int, span: int) -> None:
        known, happened = outcome_masks(labels, output)
        self.output = output
        self.events = known.nonzero()[:, 0]
        self.happened = happened[self.events]
        self.block = block_of_event(self.events, len(labels), span)

    def losses(self, logits: Tensor) -> Tensor:
        """Returns the log loss of each of `events`, given their logits."""
        return functional.binary_cross_entropy_with_logits(logits, self.happened.float(), reduction="none")

    def log_loss(self, logits: Tensor) -> float:
        return float(self.losses(logits).mean(dtype=torch.float64))


def block_of_event(known: Tensor, events: int, span: int) -> Tensor:
    """Returns the block of each of these ascending event indices, skipping empty blocks. `span` is in events."""
    blocks = min(max(events // (_HORIZONS_PER_BLOCK * span), 1), _MAX_BLOCKS)
    numbers: Tensor = torch.unique_consecutive(known * blocks // events, return_inverse=True)[1]
    return numbers


def standard_error(values: Tensor, block: Tensor) -> float:
    """Returns the standard error of the mean of `values`, or infinity if there are too few blocks to tell."""
    sizes = torch.bincount(block)
    if len(sizes) < _MIN_BLOCKS:
        return float("inf")
    sums = group_sums(values, sizes)
    variance = (sums - sizes * sums.sum() / len(values)).square().sum() * len(sizes) / (len(sizes) - 1)
    return float(variance.sqrt()) / len(values)


def group_sums(values: Tensor, sizes: Tensor) -> Tensor:
    """Sums consecutive groups in float64 and in a fixed order, which a GPU's weighted `bincount` does not keep."""
    return torch.stack([group.sum(dtype=torch.float64) for group in values.split_with_sizes(sizes.tolist())])


def sort_values(scores: Tensor) -> Tensor:
    # On a CPU, NumPy sorts far faster than PyTorch.
    return torch.from_numpy(np.sort(scores.numpy())) if scores.is_cpu else scores.sort().values


def bin_edges(ordered: Tensor, bins: int) -> Tensor:
    """Returns the upper edges of all but the last of so many bins of about equal size."""
    return ordered[torch.arange(1, bins, device=ordered.device) * (len(ordered) - 1) // bins]


@dataclass(frozen=True)
class Estimate:
    """An AUC with its block-bootstrap resamples. Estimates over the same events can be subtracted."""

    value: float
    resamples: NDArray[np.float64]
    blocks: int

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.resamples - other.resamples, self.blocks)

    def interval(self, level: float = 0.95) -> tuple[float, float] | None:
        """Returns Student's t interval on the resamples' spread: with few blocks, their percentiles are too narrow."""
        from scipy import stats

        if self.blocks < _MIN_BLOCKS:
            return None
        error = np.nanstd(self.resamples) * np.sqrt(self.blocks / (self.blocks - 1))
        half_width = float(stats.t.ppf((1 + level) / 2, self.blocks - 1) * error)
        return self.value - half_width, self.value + half_width


def auc(scores: Tensor, happened: Tensor) -> float | None:
    """Returns the probability that a positive outscores a negative, with ties as half."""
    # By sorting alone: scikit-learn's whole curve takes ten times the memory, which a month of events lacks.
    positives, negatives = sort_values(scores[happened]), sort_values(scores[~happened])
    if not (len(positives) and len(negatives)):
        return None
    wins = sum(int(torch.searchsorted(negatives, positives, right=right).sum()) for right in (False, True))
    return wins / (2 * len(positives) * len(negatives))


def auc_estimate(scores: Tensor, happened: Tensor, block: Tensor) -> Estimate | None:
    if (value := auc(scores, happened)) is None:
        return None
    # Count once how often each block's positives beat each block's negatives. A resample is then a quadratic form.
    count = int(block[-1]) + 1
    edges = bin_edges(sort_values(scores[:: len(scores) // 100_000 + 1]), _SCORE_BINS)
    cell = torch.searchsorted(edges, scores).add_(block, alpha=_SCORE_BINS).add_(happened, alpha=count * _SCORE_BINS)
    negatives, positives = torch.bincount(cell, minlength=2 * count * _SCORE_BINS).view(2, count, -1).double()
    wins = positives @ (negatives.cumsum(1) - negatives / 2).T
    draws = _resample_counts(count).to(scores.device)
    pairs = (draws @ positives.sum(1)) * (draws @ negatives.sum(1))
    return Estimate(value, (((draws @ wins) * draws).sum(1) / pairs).cpu().numpy(), count)  # NaN with no pair


@functools.lru_cache(16)
def _resample_counts(blocks: int) -> Tensor:
    """Returns how often each resample holds each block."""
    return torch.from_numpy(np.random.default_rng(0).multinomial(blocks, [1 / blocks] * blocks, _RESAMPLES)).double()
