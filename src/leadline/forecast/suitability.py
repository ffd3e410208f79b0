"""Whether a market suits a trained model, and in which tick the model should see it."""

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
