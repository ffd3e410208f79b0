"""Out-of-sample returns by the state of the market before them, and by the time of day."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.signal import lfilter

from leadline.data.market import NANO, Ints, Market
from leadline.research.statistics import t_statistic
from leadline.trading.contract import Reals

_MEMORY_SAMPLES = 60
_TRENDING = 0.5  # standard deviations of a random walk's mean move
_HOUR_NS = 3600 * NANO
_MAX_HOURS = 8  # with more, they go in threes


def by_regime(market: Market, ts: Ints, by_seed: Reals) -> dict[str, list[dict[str, Any]]]:
    """Volatility and trend come from running means of the mid's moves over earlier samples alone."""
    events = np.searchsorted(market.ts, ts, "right") - 1
    segments, mids = np.searchsorted(market.segment_starts, events, "right"), market.mid_half_ticks(events)
    moves = np.diff(mids, prepend=mids[0]) * (np.diff(segments, prepend=segments[0]) == 0).astype(np.float64)
    keep = 1 - 1 / _MEMORY_SAMPLES
    total, squares, weight, squared_weight = (
        lfilter([0, 1], [1, -decay], own)
        for decay, own in ((keep, moves), (keep, moves**2), (keep, np.ones(len(ts))), (keep**2, np.ones(len(ts))))
    )
    variance = squares / np.maximum(weight, 1)
    trend = np.sign(total) * (np.abs(total) > _TRENDING * np.sqrt(variance * squared_weight))

    hours = (ts - 1) // _HOUR_NS % 24  # a sample ends its interval
    span = 3 if len(np.unique(hours)) > _MAX_HOURS else 1
    times = [f"{hour:02}:00 to {hour + span:02}:00" for hour in range(0, 24, span)]
    thirds = np.searchsorted(np.quantile(variance, [1 / 3, 2 / 3]), variance)
    return {
        "volatility": _rows(("low", "middle", "high"), thirds, by_seed),
        "trend": _rows(("falling", "sideways", "rising"), trend.astype(np.int64) + 1, by_seed),
        "time_of_day": _rows(times, hours // span, by_seed),
    }


def _rows(names: Sequence[str], classes: Ints, by_seed: Reals) -> list[dict[str, Any]]:
    groups = {name: np.atleast_2d(by_seed)[:, classes == index] for index, name in enumerate(names)}
    return [
        {"regime": name, "samples": own.shape[1], "net_pnl": round(float(own.mean(0).sum()), 9)}
        | {"t_statistic": t_statistic(own)}
        for name, own in groups.items()
        if own.size
    ]
