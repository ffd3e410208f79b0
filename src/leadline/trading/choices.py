"""What a backtest and a paper account both settle first: the strategy, the contract, and what a run passes on."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from leadline.data.config import with_latest_tuning
from leadline.data.market import Market, require_market
from leadline.runs.settings import build_config
from leadline.runtime.errors import LeadlineError, warn
from leadline.trading.config import FEES, BacktestConfig
from leadline.trading.contract import Contract, require_in_range, require_linear
from leadline.trading.player import Player
from leadline.trading.simulator.params import ParamsBuilder

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster
    from leadline.trading.forecasts import Signal

FORECASTING = "taker", "maker", "ensemble"
NO_FEES = (
    "Fees are zero, which flatters every strategy. Give --maker-fee and --taker-fee, in money per contract, or "
    "--maker-rate and --taker-rate, as shares of the value."
)


Model: TypeAlias = "Forecaster | Player"


def forecasters(models: Sequence[Model]) -> list["Forecaster"]:
    return [own for own in models if not isinstance(own, Player)]


def configure(models: Sequence[Model], given: Mapping[str, Any]) -> BacktestConfig:
    """A forecaster passes on the latency that it was scored with, and an agent its costs and risk rules."""
    if not models:
        return build_config(BacktestConfig, given)
    if isinstance(first := models[0], Player):
        config = build_config(BacktestConfig, first._costs(), given)
    else:
        config = build_config(BacktestConfig, {"costs.latency": first._config.score.latency}, given)
    return with_latest_tuning(config, *(own._config.tuned for own in models))


def strategy_of(config: BacktestConfig, models: Sequence[Model], tables: Sequence[str] = ()) -> str:
    """`tables` names which of orders and positions the user gave."""
    chosen = [*tables, *([config.strategy.name] if config.strategy.name else [])]
    if len(chosen) > 1:
        raise LeadlineError("Give only one of --strategy, --orders and --positions.")
    if len(forecasters(models)) < len(models):
        if chosen or len(models) > 1:
            raise LeadlineError("An agent is a strategy by itself. Give no other run, strategy, orders or positions.")
        return "agent"
    if not chosen and not models:
        raise LeadlineError(
            "Say what to trade: --run RUN, --orders FILE, --positions FILE, or --strategy with one of maker, random, "
            "momentum, mean-reversion and vwap."
        )
    name = chosen[0] if chosen else "taker"
    if name in ("taker", "ensemble") and not models:
        raise LeadlineError(f"The {name} strategy trades on forecasts. Give it a run with --run.")
    return name


def set_up(
    models: Sequence[Model], strategy: str, contract: Contract, horizons: Sequence[str | None]
) -> tuple[ParamsBuilder, list["Signal"]]:
    if models and isinstance(models[0], Player):
        return models[0]._setup(contract), []
    if not models or strategy not in FORECASTING:
        return ParamsBuilder(strategy, contract), []
    from leadline.trading.forecasts import choose_signals

    signals, columns = choose_signals(forecasters(models), strategy, horizons)
    return ParamsBuilder(strategy, contract, columns), signals


def multiplier_of(config: BacktestConfig, models: Sequence[Model], symbol: str, known: float | None) -> float | None:
    """A setting wins over the files, also an agent's own. They win over what a run on the same symbol had."""
    of_agents = (own._given_multiplier(symbol) for own in models if isinstance(own, Player))
    of_runs = (own._trained_on["multiplier"] for own in models if own._trained_on["symbol"] == symbol)
    return next(filter(None, (config.costs.multiplier, *of_agents, known, *of_runs)), None)


def has_fees(config: BacktestConfig) -> bool:
    return any(getattr(config.costs, name) for name in FEES)


def no_multiplier(symbol: str) -> str:
    return (
        f"{symbol} has no known multiplier, so 1 is used. That suits shares and coins; for a future, give --multiplier."
    )


def warn_all(notices: Sequence[str]) -> None:
    for notice in notices:
        warn(notice)


def contract_of(market: Market, config: BacktestConfig, models: Sequence[Model]) -> tuple[Contract, list[str]]:
    """With a notice, if the multiplier is not known."""
    require_market(market)
    if not config.costs.linear:
        require_linear(market.symbol, market.venue)
    known = config.data.multiplier or (market.instrument.multiplier if market.instrument.has_multiplier else None)
    multiplier = multiplier_of(config, models, market.symbol, known)
    contract = Contract.of(market, multiplier or 1.0)
    require_in_range(contract, market)
    return contract, [] if multiplier or market.synthetic else [no_multiplier(market.symbol)]
