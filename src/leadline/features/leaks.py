"""Finding extra features that forecast too well on their own to be honest."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Float32Array, Ints, Market
from leadline.features.extra import FORECAST_PREFIX
from leadline.features.labels import UP, Horizon, Labeller, Labels, as_horizon
from leadline.features.sets import compute_features
from leadline.runs.schemas import Leak

_MAX_EVENTS = 20_000
_TOGETHER = "A combination of the extra features"
_MIN_AUC = 0.7
_MIN_FORECAST_AUC = 0.97  # a whole model may well beat any one feature by far
_ERROR_SHARE = 0.6  # of the best built-in feature's share of wrongly ranked pairs


def likely_leaks(market: Market, part: slice, horizons: Sequence[Horizon], names: Sequence[str]) -> list[Leak]:
    """Returns each of these features that tells a rise from a fall far better than any built-in one, beyond chance."""
    if not names:
        return []
    events = _sampled_events(part)
    labeller, built_in = Labeller(market, [part.stop]), compute_features(market)[events]
    own = np.stack([market.extra[name].values[events] for name in names], 1)
    leaks: dict[str, Leak] = {}
    for horizon, labels in zip(horizons, labeller.labels(events, horizons).T, strict=True):
        moved = np.abs(labels) == UP
        outcomes = min(float(moved.sum()), float((part.stop - part.start) / labeller.span(events, horizon)))
        best = _best_auc(built_in, labels)
        for name, column in zip(names, own.T, strict=True):
            known = moved & ~np.isnan(column)
            auc = _auc_alone(column[known], labels[known] == UP)
            known_share = int(known.sum()) / max(int(moved.sum()), 1)
            lowest = auc - max(outcomes * known_share, 1.0) ** -0.5
            is_forecast = name.startswith(FORECAST_PREFIX)
            is_implausible = (
                lowest > _MIN_AUC and auc > is_forecast * _MIN_FORECAST_AUC and 1 - auc < _ERROR_SHARE * (1 - best)
            )
            if is_implausible and (name not in leaks or auc > leaks[name]["auc"]):
                leaks[name] = {"feature": name, "horizon": str(horizon), "auc": auc, "best_built_in_auc": best}
    return list(leaks.values())


def joint_leak(market: Market, part: slice, aucs: Mapping[str, float | None]) -> list[Leak]:
    """Returns a leak that no one column shows, if a model that read the extra features has such AUCs on this part."""
    events = _sampled_events(part)
    for key, auc in aucs.items():
        if auc and auc > _MIN_FORECAST_AUC:
            labels = Labeller(market).labels(events, [as_horizon(key)])[:, 0]
            best = _best_auc(compute_features(market)[events], labels)
            if 1 - auc < _ERROR_SHARE**2 * (1 - best):
                return [{"feature": _TOGETHER, "horizon": key, "auc": auc, "best_built_in_auc": best}]
    return []


def agent_leak_notices(market: Market, names: Sequence[str]) -> list[str]:
    """An agent has no horizon of its own. A table of forecasts is checked as it is read."""
    own = [name for name in names if not name.startswith(FORECAST_PREFIX)]
    return leak_notices(likely_leaks(market, slice(0, len(market)), (1, 10, 100), own))


def leak_notices(leaks: Sequence[Leak]) -> list[str]:
    return [
        f"{leak['feature']} is a likely leak: alone it has an AUC of {leak['auc']:.3f} at horizon {leak['horizon']}, "
        f"and the best built-in feature {leak['best_built_in_auc']:.3f}. Check that it was known at each row's time."
        for leak in leaks
    ]


def _sampled_events(part: slice) -> Ints:
    return np.arange(part.start, part.stop, (part.stop - part.start) // _MAX_EVENTS + 1)


def _best_auc(features: Float32Array, labels: Labels) -> float:
    moved = np.abs(labels) == UP
    return max(_auc_alone(column, labels[moved] == UP) for column in features[moved].T)


def _auc_alone(values: NDArray[np.floating], rose: NDArray[np.bool_]) -> float:
    """Returns the AUC of the values or of their negatives, whichever is higher."""
    rises, falls = np.sort(values[rose]), np.sort(values[~rose])
    if not (len(rises) and len(falls)):
        return 0.5
    wins = np.searchsorted(falls, rises, "left").sum() + np.searchsorted(falls, rises, "right").sum()
    return 0.5 + abs(float(wins) / (2 * len(rises) * len(falls)) - 0.5)
