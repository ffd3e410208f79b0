"""Markets with a user's own features."""

import numpy as np

import leadline
from leadline.data.synthetic import synthetic_market


def random_walk(events=6000, seed=0):
    return leadline.Market.of(synthetic_market(events, edge=0, seed=seed))


def later_move(market, horizon=30):
    return np.nan_to_num(market.labels(horizon)[f"move_{horizon}"].to_numpy())


def hinted(events=6000, noise=1.5):
    """A random walk with a noisy hint of its next move, missing at first and in odd units, and a declared feature."""
    market, rng = random_walk(events), np.random.default_rng(0)
    hint = 7 + 1e-9 * (later_move(market) / later_move(market).std() + noise * rng.normal(size=events))
    hint[:50] = np.nan
    return market.with_features({"hint": hint, "weather": rng.random(events)}, unsigned="weather")
