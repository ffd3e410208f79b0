"""The ten levels as inputs, after the book features, for models that learn features of their own."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from leadline.data.features import BOOK, CHUNK_EVENTS, FLIPS, STAYS, FeatureSet, compute_features
from leadline.data.market import LEVELS, Market
from leadline.native import _core

_OF_A_LEVEL = {"price_skew": FLIPS, "size_skew": FLIPS, "price_sum": STAYS, "size_sum": STAYS}
BOOK_AND_LEVELS = replace(
    BOOK,
    mirror={
        **BOOK.mirror,
        **{f"{name}_{level + 1}": sign for level in range(LEVELS) for name, sign in _OF_A_LEVEL.items()},
    },
)


def compute_inputs(market: Market, inputs: FeatureSet, tick_nanos: int | None = None) -> NDArray[np.float32]:
    """[events, inputs]: the market's features, and its levels too if `inputs` has them."""
    features = compute_features(market, tick_nanos)
    if inputs != BOOK_AND_LEVELS:
        return features
    own_tick, resets = market.instrument.tick_nanos, market.resets()
    state = _core.LevelInputState(own_tick / (tick_nanos or own_tick))
    out = np.empty((len(market), len(inputs)), np.float32)
    for start in range(0, len(market), CHUNK_EVENTS):
        rows = slice(start, start + CHUNK_EVENTS)
        levels = np.empty((len(resets[rows]), len(inputs) - len(BOOK)), np.float32)
        state.run(market.values[rows].astype(np.int64, copy=False), resets[rows], levels)
        np.concatenate([features[rows], levels], axis=1, out=out[rows])
    return out
