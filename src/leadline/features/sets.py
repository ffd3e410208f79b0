"""The features of books and of bars. Native code computes them, and docs/features.md defines them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import LEVELS, Market, MarketKind
from leadline.native import _core

SIGNED, UNSIGNED = -1, 1  # in the mirror image, where bids are asks and up is down
CHUNK_EVENTS = 8192


@dataclass(frozen=True)
class FeatureSet:
    kind: MarketKind
    version: int  # raise it when any value changes: a model only works with the version that it learned from
    mirror: Mapping[str, int]
    imbalance: str  # the one feature that the simplest baseline sees

    def __len__(self) -> int:
        return len(self.mirror)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.mirror)

    @property
    def signs(self) -> NDArray[np.float32]:
        return np.array(list(self.mirror.values()), dtype=np.float32)

    @property
    def fingerprint(self) -> str:
        """Of the definitions, not of the code: a refactor leaves it alone."""
        return hashlib.sha256(repr((self.version, self.mirror)).encode()).hexdigest()[:16]


BOOK = FeatureSet(
    "book",
    1,
    {
        **{f"imbalance_{depth}": SIGNED for depth in (1, 2, 3, 5, 10)},
        "log_size_ratio": SIGNED,
        "microprice_offset": SIGNED,
        "spread": UNSIGNED,
        "first_gap_skew": SIGNED,
        "first_gap": UNSIGNED,
        "mean_gap_skew": SIGNED,
        "top_depth": UNSIGNED,
        "full_depth": UNSIGNED,
        **{f"order_flow_level_{band}": SIGNED for band in ("1", "2", "3", "4_5", "6_10")},
        "signed_volume": SIGNED,
        "volume": UNSIGNED,
        "trade_count": UNSIGNED,
        "mid_change": SIGNED,
        "spread_change": UNSIGNED,
        "time_since_event": UNSIGNED,
        "events_since_move": UNSIGNED,
        **{f"{flow}_mean_{n}": SIGNED for flow in ("mid_change", "order_flow", "signed_volume") for n in (5, 30, 200)},
        **dict.fromkeys(["volatility_fast", "volatility_slow", "relative_spread"], UNSIGNED),
        **dict.fromkeys(["event_rate_fast", "event_rate_slow", "trade_intensity"], UNSIGNED),
    },
    "imbalance_1",
)
BARS = FeatureSet(
    "bars",
    1,
    {
        **{f"return_{lag}": SIGNED for lag in (1, 2, 3, 5, 10, 20, 60, 240)},
        **dict.fromkeys(["bar_imbalance", "body", "opening_gap", "wick_skew"], SIGNED),
        **{f"vwap_distance_{span}": SIGNED for span in (20, 200, "day")},
        **{f"volume_pressure_{n}": SIGNED for n in (5, 30)},
        **dict.fromkeys(["range", "atr_ratio", "volume", "volume_trend", "time_since_bar"], UNSIGNED),
        **dict.fromkeys(["time_of_day_sin", "time_of_day_cos"], UNSIGNED),
    },
    "bar_imbalance",
)
FEATURE_SETS = {own.kind: own for own in (BOOK, BARS)}


def compute_features(market: Market, tick_nanos: int | None = None) -> NDArray[np.float32]:
    """[events, features]. A book's distances are counted in ticks of `tick_nanos`, by default its own."""
    if market.features is not None and (market.kind == "bars" or tick_nanos in (None, market.instrument.tick_nanos)):
        return market.features
    out = np.empty((len(market), len(FEATURE_SETS[market.kind])), np.float32)
    for index, chunk in enumerate(feature_chunks(market, tick_nanos)):
        out[index * CHUNK_EVENTS :][: len(chunk)] = chunk
    return out


def feature_chunks(market: Market, tick_nanos: int | None = None) -> Iterator[NDArray[np.float32]]:
    own_tick, resets = market.instrument.tick_nanos, market.resets()
    book, bars = _core.FeatureState(own_tick / (tick_nanos or own_tick)), _core.BarFeatureState()
    for start in range(0, len(market), CHUNK_EVENTS):
        rows = slice(start, min(start + CHUNK_EVENTS, len(market)))
        values = market.values[rows].astype(np.int64, copy=False)
        out = np.empty((len(values), len(FEATURE_SETS[market.kind])), np.float32)
        if market.kind == "book":
            book.run(market.ts[rows], values, trade_volumes(market, rows), resets[rows], out)
        else:
            bars.run(market.ts[rows], values, resets[rows], out)
        yield out


def trade_volumes(market: Market, rows: slice) -> NDArray[np.float64]:
    """Each event's bought volume, sold volume and number of trades."""
    trades = market.trades
    own = slice(*np.searchsorted(trades.event, [rows.start, rows.stop]))
    event, size, side = trades.event[own] - rows.start, trades.size[own], trades.side[own]
    sums = [np.bincount(event, w, rows.stop - rows.start) for w in (size * (side > 0), size * (side < 0), None)]
    return np.stack(sums, axis=1, dtype=np.float64)


_OF_A_LEVEL = {"price_skew": SIGNED, "size_skew": SIGNED, "price_sum": UNSIGNED, "size_sum": UNSIGNED}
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
