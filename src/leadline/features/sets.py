"""The `FeatureSet` protocol, and the built-in sets. Native code computes them, and docs/features.md defines them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NotRequired, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import LEVELS, SIGNED, UNSIGNED, Market, MarketKind, require_market
from leadline.native import _core
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import chunks

CHUNK_EVENTS = 8192
VOLATILITY = "log_tick_volatility"


class FeatureSet(Protocol):
    """Named columns computed from a market, each row from the events up to it. A subclass inherits the properties."""

    kind: MarketKind
    version: int  # raise it when any value changes: a model only works with the version that it learned from
    sign_by_name: Mapping[str, int]  # SIGNED or UNSIGNED for each feature, in the order of the columns
    baseline_feature: str  # the one feature that the simplest baseline sees

    def compute(self, market: Market, tick_nanos: int | None = None) -> NDArray[np.float32]:
        """Returns [events, features]. A book's distances count in ticks of `tick_nanos`, by default the market's."""

    def __len__(self) -> int:
        return len(self.sign_by_name)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.sign_by_name)

    @property
    def signs(self) -> NDArray[np.float32]:
        return np.array(list(self.sign_by_name.values()), dtype=np.float32)

    @property
    def volatility_column(self) -> int | None:
        """The column that scales a forecast of a move's size. Version 1 has none."""
        return self.names.index(VOLATILITY) if self.version > 1 else None

    @property
    def unread_columns(self) -> list[int]:
        """The columns that no model learns from: a bar's volatility in ticks would tie it to one instrument's tick."""
        return [self.volatility_column] if self.kind == "bars" and self.volatility_column is not None else []

    @property
    def fingerprint(self) -> str:
        """A hash of the definitions and not of the code, so a refactor leaves it alone."""
        return hashlib.sha256(repr((self.version, self.sign_by_name)).encode()).hexdigest()[:16]


class FeatureSpec(TypedDict):
    """How a run's manifest names its feature set."""

    kind: MarketKind
    version: int
    fingerprint: str
    levels: NotRequired[bool]


@dataclass
class StandardFeatures(FeatureSet):
    """The features of a book or of bars. The cache holds the latest version, whose first columns are the earlier."""

    kind: MarketKind
    version: int
    baseline_feature: str
    sign_by_name: Mapping[str, int]

    def compute(self, market: Market, tick_nanos: int | None = None) -> NDArray[np.float32]:
        is_tick_free = market.kind == "bars" and self.version == 1
        if market.cached_features is not None and (is_tick_free or tick_nanos in (None, market.instrument.tick_nanos)):
            is_latest = len(self) == market.cached_features.shape[1]
            return market.cached_features if is_latest else market.cached_features[:, : len(self)]
        out = np.empty((len(market), len(self)), np.float32)
        for rows, chunk in zip(chunks(len(market), CHUNK_EVENTS), feature_chunks(market, tick_nanos), strict=True):
            out[rows] = chunk[:, : len(self)]
        return out


class LevelFeatures(StandardFeatures):
    """The book's features and then its ten levels, for models that learn features of their own."""

    def compute(self, market: Market, tick_nanos: int | None = None) -> NDArray[np.float32]:
        standard, resets = standard_set("book", self.version).compute(market, tick_nanos), market.resets()
        native = _core.LevelFeatures(_ticks_per_unit(market, tick_nanos))
        out = np.empty((len(market), len(self)), np.float32)
        for rows in chunks(len(market), CHUNK_EVENTS):
            levels = np.empty((rows.stop - rows.start, len(_LEVEL_FEATURES)), np.float32)
            native.run(market.values[rows].astype(np.int64, copy=False), resets[rows], levels)
            np.concatenate([standard[rows], levels], axis=1, out=out[rows])
        return out


_BOOK_FEATURES = {
    **{f"imbalance_{depth}": SIGNED for depth in (1, 2, 3, 5, 10)},
    **dict.fromkeys(["log_size_ratio", "microprice_offset"], SIGNED),
    "spread": UNSIGNED,
    "first_gap_skew": SIGNED,
    "first_gap": UNSIGNED,
    "mean_gap_skew": SIGNED,
    **dict.fromkeys(["top_depth", "full_depth"], UNSIGNED),
    **{f"order_flow_level_{band}": SIGNED for band in ("1", "2", "3", "4_5", "6_10")},
    "signed_volume": SIGNED,
    **dict.fromkeys(["volume", "trade_count"], UNSIGNED),
    "mid_change": SIGNED,
    **dict.fromkeys(["spread_change", "time_since_event", "events_since_move"], UNSIGNED),
    **{f"{flow}_mean_{n}": SIGNED for flow in ("mid_change", "order_flow", "signed_volume") for n in (5, 30, 200)},
    **dict.fromkeys(["volatility_fast", "volatility_slow", "relative_spread"], UNSIGNED),
    **dict.fromkeys(["event_rate_fast", "event_rate_slow", "trade_intensity"], UNSIGNED),
}
_BAR_FEATURES = {
    **{f"return_{lag}": SIGNED for lag in (1, 2, 3, 5, 10, 20, 60, 240)},
    **dict.fromkeys(["bar_imbalance", "body", "opening_gap", "wick_skew"], SIGNED),
    **{f"vwap_distance_{span}": SIGNED for span in (20, 200, "day")},
    **{f"volume_pressure_{n}": SIGNED for n in (5, 30)},
    **dict.fromkeys(["range", "atr_ratio", "volume", "volume_trend", "time_since_bar"], UNSIGNED),
    **dict.fromkeys(["time_of_day_sin", "time_of_day_cos"], UNSIGNED),
}
_PER_LEVEL = {"price_skew": SIGNED, "size_skew": SIGNED, "price_sum": UNSIGNED, "size_sum": UNSIGNED}
_LEVEL_FEATURES = {f"{name}_{level + 1}": sign for level in range(LEVELS) for name, sign in _PER_LEVEL.items()}
_SHORT_RETURNS = {f"mid_change_over_{lag}": SIGNED for lag in (2, 3, 5, 10, 20)}
_STANDARD_SETS = (
    StandardFeatures("book", 1, "imbalance_1", _BOOK_FEATURES),
    StandardFeatures("bars", 1, "bar_imbalance", _BAR_FEATURES),
    BOOK := StandardFeatures("book", 2, "imbalance_1", _BOOK_FEATURES | _SHORT_RETURNS | {VOLATILITY: UNSIGNED}),
    BARS := StandardFeatures("bars", 2, "bar_imbalance", _BAR_FEATURES | {VOLATILITY: UNSIGNED}),
)
LATEST_VERSION = BOOK.version
FEATURE_SETS: dict[MarketKind, FeatureSet] = {"book": BOOK, "bars": BARS}


def standard_set(kind: MarketKind, version: int) -> FeatureSet:
    return next(features for features in _STANDARD_SETS if (features.kind, features.version) == (kind, version))


def book_and_levels(version: int = LATEST_VERSION) -> FeatureSet:
    book = standard_set("book", version)
    return LevelFeatures("book", version, book.baseline_feature, {**book.sign_by_name, **_LEVEL_FEATURES})


def feature_spec(features: FeatureSet) -> FeatureSpec:
    levels = isinstance(features, LevelFeatures)
    return FeatureSpec(kind=features.kind, version=features.version, fingerprint=features.fingerprint, levels=levels)


def stored_feature_set(spec: FeatureSpec, run: Path) -> FeatureSet:
    """Returns the feature set that a run learned from, or raises if this Leadline does not compute it."""
    version = min(max(spec["version"], 1), LATEST_VERSION)
    features = book_and_levels(version) if spec.get("levels") else standard_set(spec["kind"], version)
    if spec["fingerprint"] != features.fingerprint:
        raise LeadlineError(
            f"{run}: the run learned from other features (version {spec['version']}) "
            f"than this Leadline computes (up to version {LATEST_VERSION}). Upgrade Leadline, or train again."
        )
    return features


def require_kind(features: FeatureSet, market: Market) -> None:
    """Raises unless the market is of the kind that a run with these features learned from."""
    require_market(market)
    if market.kind != features.kind:
        raise LeadlineError(
            f"The run learned from the kind of market {features.kind!r}, and {market.symbol} is of the kind "
            f"{market.kind!r}. Each kind has its own features, so train a run on this one."
        )


def compute_features(market: Market, tick_nanos: int | None = None) -> NDArray[np.float32]:
    """Returns the standard features of the market's kind."""
    return FEATURE_SETS[market.kind].compute(market, tick_nanos)


def precompute_features(market: Market) -> Market:
    """Returns a copy of the market that holds its features, so that its windows remember the events before them."""
    return market.with_cached(compute_features(market), market.read_with)


def feature_chunks(market: Market, tick_nanos: int | None = None) -> Iterator[NDArray[np.float32]]:
    """Yields the standard features a chunk at a time, so that memory stays bounded."""
    resets, ticks_per_unit = market.resets(), _ticks_per_unit(market, tick_nanos)
    book, bars = _core.BookFeatures(ticks_per_unit), _core.BarFeatures()
    mids = _core.MidFeatures(market.kind == "book", ticks_per_unit)
    for rows in chunks(len(market), CHUNK_EVENTS):
        out = np.empty((rows.stop - rows.start, len(FEATURE_SETS[market.kind])), np.float32)
        if market.kind == "book":
            book.run(market.ts[rows], market.values[rows], trade_volumes(market, rows), resets[rows], out)
        else:
            bars.run(market.ts[rows], market.values[rows].astype(np.int64, copy=False), resets[rows], out)
        mids.run(market.mid_half_ticks(rows) / 2, resets[rows], out)
        yield out


def _ticks_per_unit(market: Market, tick_nanos: int | None) -> float:
    return market.instrument.tick_nanos / tick_nanos if tick_nanos else 1.0


def trade_volumes(market: Market, rows: slice) -> NDArray[np.float64]:
    """Returns [events, 3]: each event's buy volume, sell volume and number of trades."""
    trades = market.tape.window(rows.start, rows.stop)
    weights = trades.size * (trades.side > 0), trades.size * (trades.side < 0), None
    sums = [np.bincount(trades.event, weight, rows.stop - rows.start) for weight in weights]
    return np.stack(sums, axis=1, dtype=np.float64)
