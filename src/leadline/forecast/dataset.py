"""A market made ready for training, or refused with the reason."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from leadline.data.features import compute_features
from leadline.data.labels import DOWN, UP, Labeller, Labels
from leadline.data.market import Market, Mask
from leadline.data.splits import Split, split_by_time
from leadline.forecast.config import DEFAULT_HORIZONS, ForecastConfig
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_FITS_DEFAULT, _FITS_CHOSEN = 20, 3  # how often a horizon must fit into the validation part
_LEAST_VALIDATION_EVENTS = 100


@dataclass(frozen=True)
class Dataset:
    """Features and resets cover the whole market. Labels stop where the test part starts."""

    split: Split
    horizons: tuple[int, ...]
    features: NDArray[np.float32]
    resets: Mask
    labels: Labels


def prepare(market: Market, config: ForecastConfig) -> Dataset:
    split = split_by_time(market.ts, config.split)
    horizons = _learnable_horizons(market, split, config)
    labels = Labeller(market, split.cuts).labels(horizons, slice(0, split.test.start))

    moved = (labels == UP) | (labels == DOWN)
    trained, checked = moved[split.train].any(axis=0), moved[split.validation].any(axis=0)
    usable = trained & checked
    for h in np.flatnonzero(~usable):
        part = "validation" if trained[h] else "training"
        problem = f"the mid never moves over {horizons[h]} events of one segment in the {part} part"
        if config.train.horizons or not usable.any():
            raise LeadlineError(f"{market.symbol}: {problem}. Give more data, or other --horizons.")
        note(f"Horizon {horizons[h]} is left out: {problem}.")
    kept = tuple(horizon for horizon, keep in zip(horizons, usable, strict=True) if keep)
    labels = labels if usable.all() else np.ascontiguousarray(labels[:, usable])
    return Dataset(split, kept, compute_features(market), market.resets(), labels)


def _learnable_horizons(market: Market, split: Split, config: ForecastConfig) -> tuple[int, ...]:
    chosen = config.train.horizons
    horizons, fits = (sorted(chosen), _FITS_CHOSEN) if chosen else (list(DEFAULT_HORIZONS), _FITS_DEFAULT)
    room = split.validation.stop - split.validation.start
    deciding = horizons[-1] if chosen else horizons[0]
    if room < (needed := max(fits * deciding, _LEAST_VALIDATION_EVENTS)):
        total = int(np.ceil(needed / config.split.validation))
        raise LeadlineError(
            f"{market.symbol}: too few events to train on. There are {len(market):,}, and horizon {deciding} needs "
            f"about {total:,}, at different times. Give more data, or shorter --horizons."
        )
    if not np.diff(market.mid_half_ticks()).any():
        raise LeadlineError(f"{market.symbol}: the mid never moves, so there is nothing to learn. Give more data.")
    if too_long := [horizon for horizon in horizons if fits * horizon > room]:
        note(
            f"Horizons left out: {', '.join(map(str, too_long))}. Each must fit {fits} times into the "
            f"{room:,} validation events."
        )
    return tuple(horizon for horizon in horizons if horizon not in too_long)
