"""Bailey and López de Prado's deflated Sharpe ratio, and their probability of backtest overfitting.

`by_seed` is each sample's P&L as [seeds, samples], or one seed's as [samples]. A figure is computed for each seed and
then averaged, since the seeds' mean P&L is smoother than any one run's, and would flatter.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy import special

from leadline.data.market import Mask
from leadline.runs.schemas import Deflation
from leadline.trading.contract import Float64Array
from leadline.trading.verdict import MIN_LOSSES, independent_samples, loss_count, unseen_loss

_BLOCKS = 16
_SPLITS_PER_BATCH = 1000
_SAMPLES_PER_DEGREE = 4  # of freedom, in Student's t: a long-run variance is known far less well than a plain one


def mean_net_pnl(by_seed: Float64Array) -> float:
    return round(float(by_seed.mean(0).sum()), 9)


def _sharpe(pnl: Float64Array) -> float | None:
    """Returns the Sharpe ratio per sample, or None if the P&L never varies."""
    std = pnl.std(ddof=1) if len(pnl) > 1 else 0
    return float(pnl.mean() / std) if std else None


def t_statistic(by_seed: Float64Array) -> float:
    """Returns the Sharpe ratio over the whole period, which is 0 for never trading."""
    return fmean((_sharpe(pnl) or 0) * math.sqrt(independent_samples(pnl)) for pnl in np.atleast_2d(by_seed))


def expected_max_sharpe(trials: int, correlation: float = 0) -> float:
    """Returns the expected best Sharpe ratio of so many worthless trials, in standard errors."""
    if trials == 1:
        return 0.0
    gamma = np.euler_gamma
    largest = -(1 - gamma) * special.ndtri(1 / trials) - gamma * special.ndtri(1 / (trials * math.e))
    return float(largest * math.sqrt(1 - correlation))


def deflated_sharpe(
    sharpe: float, samples: float, skewness: float, kurtosis: float, trials: int, variance: float
) -> float:
    """Returns the confidence that the true ratio beats the expected best of the trials, whose ratios have `variance`.

    Skewness and kurtosis may widen the standard error, and never narrow it: one lucky sample among zeros has so much
    skewness that it would pass 0.95 alone.
    """
    widening = max(1 - skewness * sharpe + (kurtosis - 1) / 4 * sharpe**2, 1)
    benchmark = math.sqrt(variance) * expected_max_sharpe(trials)
    return float(special.ndtr((sharpe - benchmark) * math.sqrt((samples - 1) / widening)))


def has_too_few_losses(by_seed: Float64Array) -> bool:
    return fmean(map(loss_count, np.atleast_2d(by_seed))) < MIN_LOSSES


def deflate(by_seed: Float64Array, trials: int, correlation: float = 0) -> Deflation:
    """Deflates with the variance that luck alone gives trials of this mean correlation.

    Their measured variance would also count true differences, such as the fees of a setting that trades too much.
    Each seed is first charged its unseen loss. With too few losses to show the left tail, the result is at most a half.
    """
    seeds = np.atleast_2d(by_seed)
    z_scores = np.array([(pnl - pnl.mean()) / pnl.std() for pnl in seeds if _sharpe(pnl) is not None])
    if not z_scores.size:
        return {"deflated_sharpe": None, "skewness": None, "kurtosis": None}
    skewness, kurtosis = float(np.mean(z_scores**3)), float(np.mean(z_scores**4))
    samples = max(fmean(map(independent_samples, seeds)), 2)
    charged = np.array([pnl - unseen_loss(pnl) / len(pnl) for pnl in seeds])
    sharpe = t_statistic(charged) / math.sqrt(samples)
    probability = deflated_sharpe(sharpe, samples, skewness, kurtosis, trials, (1 - correlation) / (samples - 1))
    probability = float(special.stdtr(samples / _SAMPLES_PER_DEGREE, special.ndtri(probability)))
    if has_too_few_losses(seeds):
        probability = min(probability, 0.5)
    return {"deflated_sharpe": probability, "skewness": skewness, "kurtosis": kurtosis}


def mean_correlation(returns: Sequence[Sequence[float]], trials: int) -> float:
    """Returns the mean over all pairs of trials. One that has no returns, or never traded, counts as uncorrelated."""
    centred = np.array(returns) - np.mean(returns, 1, keepdims=True)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    units = np.divide(centred, lengths, out=np.zeros_like(centred), where=lengths > 0)
    pairs = np.square(units.sum(0)).sum() - np.square(units).sum()
    return round(float(np.clip(pairs / max(trials * (trials - 1), 1), 0, 1)), 4)


def diluted_correlation(correlation: float, trials: int, others: int) -> float:
    """Returns the mean correlation once other trials are added, which count as uncorrelated."""
    return correlation * (trials * (trials - 1) / max((trials + others) * (trials + others - 1), 1))


def block_sums(by_seed: Float64Array) -> list[list[float]]:
    """Returns the count, sum and sum of squares of all seeds' samples in each block of time."""
    return [[pnl.size, float(pnl.sum()), float(np.square(pnl).sum())] for pnl in np.array_split(by_seed, _BLOCKS, -1)]


def overfitting_probability(candidates: list[list[list[float]]]) -> float | None:
    """Returns how often the best candidate on half of the blocks is under the median on the rest, over all halves.

    Each candidate is given by its `block_sums`. A rank at the median counts half, and equal bests share a split.
    """
    sums = np.array(candidates)
    if len(sums) < 2 or not sums[0, :, 0].all() or (sums == sums[0]).all():
        return None
    blocks = range(_BLOCKS)
    halves = np.array([[block in half for block in blocks] for half in combinations(blocks, _BLOCKS // 2)])
    below = 0.0
    for masks in np.array_split(halves, len(halves) // _SPLITS_PER_BATCH):
        in_sample, out_of_sample = _sharpes(masks, sums), _sharpes(~masks, sums)
        bests = in_sample == in_sample.max(1, keepdims=True)
        under = (1 - np.sign(out_of_sample - np.median(out_of_sample, 1, keepdims=True))) / 2
        below += ((under * bests).sum(1) / bests.sum(1)).sum()
    return below / len(halves)


def _sharpes(masks: Mask, sums: Float64Array) -> Float64Array:
    """Returns the Sharpe ratios over the blocks that each mask selects, as [splits, candidates]."""
    count, total, squares = np.einsum("sb,cbk->ksc", masks.astype(np.float64), sums)
    std = np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))
    ratios: Float64Array = np.divide(total / count, std, out=np.zeros_like(total), where=std > 0)
    return ratios
