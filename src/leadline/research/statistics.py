"""Bailey and López de Prado's deflated Sharpe ratio, and their probability of backtest overfitting.

`by_seed` is [seeds, samples], or one seed's samples. Figures are each seed's, and then averaged: the seeds' mean return
is smoother than any that one run has, and would flatter.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import special

from leadline.data.market import Mask
from leadline.trading.contract import Reals

_BLOCKS = 16
_SPLITS_AT_ONCE = 1000


def sharpe_of(changes: Reals) -> float | None:
    """For one sample's length."""
    spread = changes.std(ddof=1) if len(changes) > 1 else 0
    return float(changes.mean() / spread) if spread else None


def independent_samples(changes: Reals) -> float:
    """Fewer than there are, if gains follow gains: sums over √n samples in a row then vary more than they should."""
    count, span = len(changes), math.isqrt(len(changes))
    if not (variance := changes.var()):
        return count
    running = np.cumsum(np.append(0, changes - changes.mean()))
    return count / max(float(np.mean(np.square(running[span:] - running[:-span])) / (span * variance)), 1)


def t_statistic(by_seed: Reals) -> float:
    """The Sharpe ratio over the whole period. Never trading gives 0."""
    return fmean((sharpe_of(own) or 0) * math.sqrt(independent_samples(own)) for own in np.atleast_2d(by_seed))


def luckiest(trials: int, correlation: float = 0) -> float:
    """The expected largest of so many standard normal draws."""
    if trials == 1:
        return 0.0
    gamma = np.euler_gamma
    largest = -(1 - gamma) * special.ndtri(1 / trials) - gamma * special.ndtri(1 / (trials * math.e))
    return float(largest * math.sqrt(1 - correlation))


def deflated_sharpe(
    sharpe: float, samples: float, skewness: float, kurtosis: float, trials: int, variance: float
) -> float:
    """The confidence that the true ratio is above that of the luckiest trial. `variance` is of the trials' ratios.

    The shape of the returns may widen the standard error, and never narrows it: one lucky sample among zeros has so
    much skewness that it would pass 0.95 alone.
    """
    widening = max(1 - skewness * sharpe + (kurtosis - 1) / 4 * sharpe**2, 1)
    return float(special.ndtr((sharpe - math.sqrt(variance) * luckiest(trials)) * math.sqrt((samples - 1) / widening)))


def deflation(by_seed: Reals, trials: int, correlation: float = 0) -> dict[str, float | None]:
    """The trials' variance is what luck alone gives trials of this mean correlation: (1 - correlation) / (samples - 1).

    Their measured variance would also count true differences, such as the fees of a setting that trades too much.
    """
    seeds = np.atleast_2d(by_seed)
    if not (scores := np.array([(own - own.mean()) / own.std() for own in seeds if sharpe_of(own) is not None])).size:
        return dict.fromkeys(("deflated_sharpe", "skewness", "kurtosis"))
    skewness, kurtosis = float(np.mean(scores**3)), float(np.mean(scores**4))
    samples = max(fmean(map(independent_samples, seeds)), 2)
    sharpe = t_statistic(seeds) / math.sqrt(samples)
    probability = deflated_sharpe(sharpe, samples, skewness, kurtosis, trials, (1 - correlation) / (samples - 1))
    return {"deflated_sharpe": probability, "skewness": skewness, "kurtosis": kurtosis}


def mean_correlation(returns: Sequence[Sequence[float]], trials: int) -> float:
    """Over all pairs of the trials. Those that have no returns here, or never traded, count as uncorrelated."""
    centred = np.array(returns) - np.mean(returns, 1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    units = np.divide(centred, lengths, out=np.zeros_like(centred), where=lengths > 0)
    pairs = np.square(units.sum(0)).sum() - np.square(units).sum()
    return round(float(np.clip(pairs / max(trials * (trials - 1), 1), 0, 1)), 4)


def diluted(correlation: float, trials: int, others: int) -> float:
    """The mean correlation once there are other trials, of which nothing is known."""
    return correlation * (trials * (trials - 1) / max((trials + others) * (trials + others - 1), 1))


def block_sums(by_seed: Reals) -> list[list[float]]:
    """For each block of time: the samples of all seeds, their sum and their sum of squares."""
    return [[own.size, float(own.sum()), float(np.square(own).sum())] for own in np.array_split(by_seed, _BLOCKS, -1)]


def overfitting(candidates: list[list[list[float]]]) -> float | None:
    """How often the best candidate on half of the blocks is under the median on the rest, over all such halves.

    Each candidate is given by its `block_sums`. A rank at the median counts half, and equal bests share a split.
    """
    sums = np.array(candidates)
    if len(sums) < 2 or not sums[0, :, 0].all() or (sums == sums[0]).all():
        return None
    halves = np.array(
        [[block in own for block in range(_BLOCKS)] for own in combinations(range(_BLOCKS), _BLOCKS // 2)]
    )
    below = 0.0
    for chosen in np.array_split(halves, len(halves) // _SPLITS_AT_ONCE):
        inside, outside = _sharpes(chosen, sums), _sharpes(~chosen, sums)
        bests = inside == inside.max(1, keepdims=True)
        under = (1 - np.sign(outside - np.median(outside, 1, keepdims=True))) / 2
        below += ((under * bests).sum(1) / bests.sum(1)).sum()
    return below / len(halves)


def _sharpes(chosen: Mask, sums: Reals) -> Reals:
    """[splits, candidates]"""
    count, total, squares = np.einsum("sb,cbk->ksc", chosen.astype(np.float64), sums)
    spread = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    ratios: Reals = np.divide(total / count, spread, out=np.zeros_like(total), where=spread > 0)
    return ratios
