"""Autocorrelated scores for overlapping labels, whose true AUC is known, and how often its interval covers it."""

import functools

import numpy as np
import torch
from scipy.signal import lfilter

from leadline.forecast.scoring.scores import auc, auc_estimate, block_of_event

SCORES = "slow noise", "momentum", "predictive"


def _smoothed(shocks, events):
    decay = 1 - 1 / events
    return lfilter([(1 - decay**2) ** 0.5], [1, -decay], shocks)


def draw(random, kind, events, horizon):
    """Returns a model's scores, a baseline's that share half of their variance, and whether the price rose."""
    start = 5 * horizon
    returns, hidden, other = random.normal(size=(3, start + events + horizon))
    scores = _smoothed(returns if kind == "momentum" else hidden, horizon * (5 if kind == "slow noise" else 1))
    if kind == "predictive":
        returns[1:] += 1.5 / horizon**0.5 * scores[:-1]
    prices = returns.cumsum()
    columns = scores[:-horizon], (scores + _smoothed(other, horizon))[:-horizon], prices[horizon:] > prices[:-horizon]
    return [torch.from_numpy(column[start:]) for column in columns]


@functools.cache
def true_aucs(kind, horizon):
    if kind != "predictive":
        return 0.5, 0.5
    model, baseline, rose = draw(np.random.default_rng(1), kind, 40_000 * horizon, horizon)
    return auc(model, rose), auc(baseline, rose)


def coverage(kind, events, horizon, runs):
    """Returns how often the 95% intervals hold the truth: of the model's AUC, and of its gain over the baseline."""
    random, block, covered = np.random.default_rng(0), block_of_event(torch.arange(events), events, horizon), []
    truth, baseline_truth = true_aucs(kind, horizon)
    for _ in range(runs):
        *scores, rose = draw(random, kind, events, horizon)
        model, baseline = (auc_estimate(column, rose, block) for column in scores)
        if model:
            checks = (model.interval(), truth), ((model - baseline).interval(), truth - baseline_truth)
            covered.append([low <= value <= high for (low, high), value in checks])
    return np.mean(covered, 0)
