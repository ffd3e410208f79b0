"""Families of P&L samples whose true mean is known. Each draws [runs, samples] from a generator."""

import numpy as np
from scipy.signal import lfilter

from leadline.research.statistics import deflate
from leadline.trading.verdict import total_interval

_BURN_IN = 200


def rare_losses(rate, noise=0, active=1, size=lambda random, shape: 1):
    """Gains of 1, and losses at `rate` that take them all on average. A share `active` of the samples trades."""

    def draw(random, shape):
        pnl = np.where(random.random(shape) < rate, (1 - 1 / rate) * size(random, shape), 1)
        return (pnl + noise * random.normal(size=shape)) * (random.random(shape) < active)

    return draw


def normal(random, shape):
    return random.normal(size=shape)


def autoregressive(correlation, shocks=normal):
    def draw(random, shape):
        longer = shocks(random, (shape[0], shape[1] + _BURN_IN))
        return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], longer)[:, _BURN_IN:]

    return draw


def clustered(leverage):
    """Log volatility is AR(0.95). With `leverage`, the losses before it are what drives it up."""

    def draw(random, shape):
        shocks, other = random.normal(size=(2, shape[0], shape[1] + _BURN_IN))
        return (shocks * np.exp(lfilter([0, 0.22], [1, -0.95], -shocks if leverage else other)))[:, _BURN_IN:]

    return draw


def planted(t_statistic, noise=normal):
    return lambda random, shape: noise(random, shape) + t_statistic / shape[1] ** 0.5


NO_EDGE = {
    "normal": normal,
    **{f"{100 * rate:g}% losses": rare_losses(rate) for rate in (0.1, 0.05, 0.02, 0.005, 0.001, 0.0001)},
    **{
        f"{100 * rate:g}% losses, noise of {noise}": rare_losses(rate, noise)
        for rate, noise in ((0.02, 0.1), (0.02, 0.5), (0.005, 0.5), (0.001, 0.5), (0.0001, 0.3))
    },
    "2% losses, 90% zeros": rare_losses(0.02, 0.1, active=0.1),
    "10% losses, 50% zeros": rare_losses(0.1, active=0.5),
    "5% losses, lognormal": rare_losses(0.05, 0.1, size=lambda random, shape: random.lognormal(-0.5, 1, shape)),
    "5% losses, Pareto(2.5)": rare_losses(0.05, 0.1, size=lambda random, shape: 1.5 * random.pareto(2.5, shape)),
    **{f"AR({correlation})": autoregressive(correlation) for correlation in (0.3, 0.5, 0.7, 0.9)},
    "AR(0.9) under as much noise": lambda random, shape: autoregressive(0.9)(random, shape) + normal(random, shape),
    "AR(0.5) of 5% losses": autoregressive(0.5, rare_losses(0.05, 0.1)),
    "Student's t(2.5)": lambda random, shape: random.standard_t(2.5, shape),
    "lognormal left tail": lambda random, shape: np.exp(1.5**2 / 2) - random.lognormal(0, 1.5, shape),
    "volatility clusters": clustered(leverage=False),
    "volatility clusters after losses": clustered(leverage=True),
}
EDGE = {
    "normal, t of 3": planted(3),
    "normal, t of 5": planted(5),
    "Student's t(3), t of 5": planted(5, lambda random, shape: random.standard_t(3, shape) / 3**0.5),
    "normal, Sharpe ratio 1 a sample": lambda random, shape: random.normal(1, 1, shape),
    "gains 1, 2% lose 15": lambda random, shape: np.where(random.random(shape) < 0.02, -15.0, 1),
    "loses 1, 10% gain 20": lambda random, shape: np.where(random.random(shape) < 0.1, 20.0, -1),
}


def edge_rate(runs):
    """The share of the runs that pass a validation's test, as a single trial."""
    return np.mean([(deflate(pnl, 1)["deflated_sharpe"] or 0) >= 0.95 for pnl in runs])


def profitable_rate(runs):
    """The share of the runs that pass a backtest's test."""
    return np.mean([interval is not None and interval[0] > 0 for interval in map(total_interval, runs)])
