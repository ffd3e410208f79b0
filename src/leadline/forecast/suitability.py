"""Whether a market suits a trained model, and in which tick the model should see it."""

from collections.abc import Mapping
from typing import Any

from leadline.data.grid import INFERRED
from leadline.data.market import Market, require_market
from leadline.forecast.model import ForecastModel
from leadline.runtime.errors import LeadlineError


def require_kind(model: ForecastModel, market: Market) -> None:
    require_market(market)
    if market.kind != model.features.kind:
        raise LeadlineError(
            f"The run learned from the kind of market {model.features.kind!r}, and {market.symbol} is of the "
            f"kind {market.kind!r}. Each kind has its own features, so train a run on this one."
        )


def model_tick_nanos(trained_on: Mapping[str, Any], market: Market) -> int | None:
    """In nanos, or None for the market's own. A short file can show too coarse a tick, so the run's may overrule it."""
    inherit = market.symbol == trained_on["symbol"] and market.instrument.origins.get("tick_size") == INFERRED
    return int(trained_on["tick_nanos"]) if inherit else None
