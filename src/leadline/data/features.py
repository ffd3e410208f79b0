"""The 40 book features. `native/features.hpp` computes them, and docs/data.md defines them."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Market
from leadline.native import _core

# Raise this when any feature's values change: a model only works with the version that it learned from.
VERSION = 1

_FLIPS, _STAYS = -1, 1  # when bids and asks are swapped
_MIRROR = {
    **{f"imbalance_{depth}": _FLIPS for depth in (1, 2, 3, 5, 10)},
    "log_size_ratio": _FLIPS,
    "microprice_offset": _FLIPS,
    "spread": _STAYS,
    "first_gap_skew": _FLIPS,
    "first_gap": _STAYS,
    "mean_gap_skew": _FLIPS,
    "top_depth": _STAYS,
    "full_depth": _STAYS,
    **{f"order_flow_level_{band}": _FLIPS for band in ("1", "2", "3", "4_5", "6_10")},
    "signed_volume": _FLIPS,
    "volume": _STAYS,
    "trade_count": _STAYS,
    "mid_change": _FLIPS,
    "spread_change": _STAYS,
    "time_since_event": _STAYS,
    "events_since_move": _STAYS,
    **{f"{flow}_mean_{n}": _FLIPS for flow in ("mid_change", "order_flow", "signed_volume") for n in (5, 30, 200)},
    "volatility_fast": _STAYS,
    "volatility_slow": _STAYS,
    "relative_spread": _STAYS,
    "event_rate_fast": _STAYS,
    "event_rate_slow": _STAYS,
    "trade_intensity": _STAYS,
}
NAMES = tuple(_MIRROR)
MIRROR_SIGNS = np.array(list(_MIRROR.values()), dtype=np.float32)
FINGERPRINT = hashlib.sha256(repr((VERSION, _MIRROR)).encode()).hexdigest()[:16]

_CHUNK_EVENTS = 1 << 18


def compute_features(market: Market, tick_nanos: int | None = None) -> NDArray[np.float32]:
    """[events, 40]. Distances are counted in ticks of `tick_nanos`, by default the market's own."""
    own_tick = market.instrument.tick_nanos
    state = _core.FeatureState(own_tick / (tick_nanos or own_tick))
    resets = market.resets()
    out = np.empty((len(market), len(NAMES)), dtype=np.float32)
    for start in range(0, len(market), _CHUNK_EVENTS):
        rows = slice(start, min(start + _CHUNK_EVENTS, len(market)))
        state.run(market.ts[rows], market.levels[rows], _traded(market, rows), resets[rows], out[rows])
    return out


def _traded(market: Market, rows: slice) -> NDArray[np.float64]:
    """Each event's bought volume, sold volume and number of trades."""
    trades = market.trades
    own = slice(*np.searchsorted(trades.event, [rows.start, rows.stop]))
    event, size, side = trades.event[own] - rows.start, trades.size[own], trades.side[own]
    sums = [np.bincount(event, w, rows.stop - rows.start) for w in (size * (side > 0), size * (side < 0), None)]
    return np.stack(sums, axis=1, dtype=np.float64)
