"""What a backtest and a paper account both settle first: the strategy, the contract, and what a run passes on."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leadline.runtime.errors import LeadlineError, warn
from leadline.runtime.run_folder import RunFolder
from leadline.runtime.settings import build
from leadline.sim.config import BacktestConfig
from leadline.sim.contract import Contract
from leadline.sim.terms import Setup

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster
    from leadline.trading.signals import Signal

_FORECASTING = "taker", "maker", "ensemble"
NO_FEES = (
    "Fees are zero, which flatters every strategy. Give --maker-fee and --taker-fee, in money per contract, or "
    "--maker-rate and --taker-rate, as shares of the value."
)


def load_models(given: object, device: str) -> list["Forecaster"]:
    """From a forecaster, a run's folder, a list of those, or None."""
    if given is None:
        return []
    from leadline.forecast.forecaster import Forecaster, load_forecaster
    from leadline.runtime.device import choose_device

    runs: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if odd := [run for run in runs if not isinstance(run, Forecaster | str | os.PathLike)]:
        raise LeadlineError(f"A forecaster or the folder of its run is needed, not a {type(odd[0]).__name__}.")
    place = functools.cache(lambda: choose_device(device))
    return [
        run if isinstance(run, Forecaster) else load_forecaster(RunFolder(Path(run).expanduser()), place(), {})
        for run in runs
    ]


def configure(models: Sequence["Forecaster"], given: Mapping[str, Any]) -> BacktestConfig:
    """A run passes on the latency that it was scored with."""
    return build(BacktestConfig, {"costs.latency": models[0]._config.score.latency} if models else {}, given)


def strategy_of(config: BacktestConfig, has_model: bool, tables: Sequence[str] = ()) -> str:
    """`tables` names which of orders and positions the user gave."""
    chosen = [*tables, *([config.strategy.name] if config.strategy.name else [])]
    if len(chosen) > 1:
        raise LeadlineError("Give only one of --strategy, --orders and --positions.")
    if not chosen and not has_model:
        raise LeadlineError(
            "Say what to trade: --run RUN, --orders FILE, --positions FILE, or --strategy with one of maker, random, "
            "momentum, mean-reversion and vwap."
        )
    name = chosen[0] if chosen else "taker"
    if name in ("taker", "ensemble") and not has_model:
        raise LeadlineError(f"The {name} strategy trades on forecasts. Give it a run with --run.")
    return name


def set_up(
    models: Sequence["Forecaster"], strategy: str, contract: Contract, horizons: Sequence[str | None]
) -> tuple[Setup, list["Signal"]]:
    if not models or strategy not in _FORECASTING:
        return Setup(strategy, contract), []
    from leadline.trading.signals import choose_signals

    signals, columns = choose_signals(models, strategy, horizons)
    return Setup(strategy, contract, columns), signals


def multiplier_of(
    config: BacktestConfig, models: Sequence["Forecaster"], symbol: str, known: float | None
) -> float | None:
    """A setting wins over the files, and they over a run on the same symbol."""
    of_runs = (own._trained_on["multiplier"] for own in models if own._trained_on["symbol"] == symbol)
    return next(filter(None, (config.costs.multiplier, known, *of_runs)), None)


def has_fees(config: BacktestConfig) -> bool:
    costs = config.costs
    return any((costs.maker_fee, costs.taker_fee, costs.maker_rate, costs.taker_rate))


def no_multiplier(symbol: str) -> str:
    return (
        f"{symbol} has no known multiplier, so 1 is used. That suits shares and coins; for a future, give --multiplier."
    )


def warn_of(notices: Sequence[str]) -> None:
    for notice in notices:
        warn(notice)
