"""Which horizons a run forecasts: the user's, or a ladder whose first rung suits the pace of the market."""

from collections.abc import Sequence

import numpy as np

from leadline.data.market import Market
from leadline.features.labels import FLAT, UNKNOWN, Horizon, Labeller
from leadline.forecast.config import DEFAULT_HORIZON_COUNT, HORIZON_LADDER, ForecastConfig
from leadline.runs.settings import duration_ns

MIN_SPANS_DEFAULT, MIN_SPANS_CHOSEN = 20, 3  # how often a horizon must fit into the validation part
_USUAL_SHORTEST = 30
_OFTEN, _SELDOM = 0.5, 0.25  # shares of events after which the mid moves
_SAMPLED_EVENTS = 100_000


def wanted_horizons(config: ForecastConfig, markets: Sequence[tuple[Market, int]]) -> tuple[Horizon, ...]:
    """Returns the horizons, before any that are too long are left out. Each market comes with its training events."""
    if config.train.horizons:
        return config.train.horizons
    first = HORIZON_LADDER.index(config.train.shortest_horizon or shortest_horizon(config, markets))
    return HORIZON_LADDER[first : first + DEFAULT_HORIZON_COUNT]


def shortest_horizon(config: ForecastConfig, markets: Sequence[tuple[Market, int]]) -> int:
    """Returns the first rung, from the training events alone. Among several markets the middle choice wins."""
    choices = sorted(_first_rung(market.window(0, events), config) for market, events in markets if events)
    return choices[(len(choices) - 1) // 2] if choices else _USUAL_SHORTEST


def _first_rung(training: Market, config: ForecastConfig) -> int:
    """Steps down while the mid moves more often than not, and up while it seldom moves or an order would be late."""
    labeller, latency_ns = Labeller(training), duration_ns(config.score.latency)
    events = range(0, len(training), len(training) // _SAMPLED_EVENTS + 1)
    validation_events = len(training) * config.split.validation / (1 - config.split.validation - config.split.test)

    def is_useful(horizon: int, min_share: float) -> bool:
        labels = labeller.labels(events, [horizon])
        known = labels[labels != UNKNOWN]
        moves_enough = len(known) > 0 and np.mean(known != FLAT) >= min_share
        return bool(moves_enough and (labeller.median_duration_ns(events, horizon) or 0) >= latency_ns)

    rung, last = HORIZON_LADDER.index(_USUAL_SHORTEST), len(HORIZON_LADDER) - DEFAULT_HORIZON_COUNT
    while rung and is_useful(HORIZON_LADDER[rung - 1], _OFTEN):
        rung -= 1
    while rung < last and not is_useful(HORIZON_LADDER[rung], _SELDOM):
        if 2 * MIN_SPANS_DEFAULT * HORIZON_LADDER[rung + 1] > validation_events:
            break
        rung += 1
    return HORIZON_LADDER[rung]
