"""The simulator's own rules as strategies, with or without forecasts, and choosing the strategy that was asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from leadline.features.leaks import leak_notices
from leadline.forecast.provenance import Provenance
from leadline.forecast.tables import expected_moves_of
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import core_count
from leadline.trading.config import FORECASTING, BacktestConfig, own_strategy, reads_forecasts
from leadline.trading.order_tables import TableStrategy
from leadline.trading.own_strategy.program import FunctionStrategy
from leadline.trading.simulator.accounts import SimOptions
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.simulator.structs import ParamsBuilder
from leadline.trading.strategy import Simulation, Strategy, StrategySetup
from leadline.trading.trained_models import TradingAgent, TrainedModel

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster
    from leadline.forecast.signal import Signal


@dataclass(frozen=True)
class RuleStrategy:
    """A rule that `--strategy` names: the taker, the maker, the ensemble, or a scripted one such as momentum."""

    name: str
    forecasters: Sequence["Forecaster"] = ()  # whose forecasts it trades on
    reads_table: bool = False  # of forecasts, which the market then holds

    @property
    def provenance(self) -> list[Provenance]:
        return [model.provenance for model in self.forecasters]

    def prepare(self, setup: StrategySetup) -> Simulation:
        market = setup.market
        if self.name == "vwap" and not market.has_volume:
            raise LeadlineError(f"The vwap strategy needs trades or volume, and this data of {market.symbol} has none.")
        if self.reads_table:
            return self._on_table(setup)
        if not self.forecasters:
            return Simulation(ReplayInputs(market), ParamsBuilder(self.name, setup.contract))
        from leadline.forecast.signal_columns import expected_moves

        signals, columns = self.signals(setup.horizons)
        moves = expected_moves(signals, market, setup.first_event, core_count())
        params = ParamsBuilder(self.name, setup.contract, columns)
        options = SimOptions(members=moves.shape[1] if self.name == "ensemble" else 0)
        leaks = [leak for model in self.forecasters for leak in model.run.metrics.get("leaks", ())]
        horizons = [key for signal in signals for key in signal.keys]
        return Simulation(
            ReplayInputs(market, moves, setup.first_event), params, options, horizons, notices=leak_notices(leaks)
        )

    def _on_table(self, setup: StrategySetup) -> Simulation:
        by_horizon = {key: np.nan_to_num(moves) for key, moves in expected_moves_of(setup.market).items()}
        keys, columns = list(by_horizon), dict[str | None, int]({None: 0})
        if self.name != "ensemble":
            typical = {key: float(np.sqrt(np.square(moves).mean())) for key, moves in by_horizon.items()}
            keys, columns = _choose_horizons(setup.horizons, typical, "table")
        inputs = ReplayInputs(setup.market, np.stack([by_horizon[key] for key in keys], 1, dtype=np.float32))
        options = SimOptions(members=len(keys) if self.name == "ensemble" else 0)
        return Simulation(inputs, ParamsBuilder(self.name, setup.contract, columns), options, keys)

    def signals(self, horizons: Sequence[str | None]) -> tuple[list["Signal"], dict[str | None, int]]:
        """Returns the signals, and the column for each value of `strategy.horizon`. An ensemble takes every horizon."""
        if not self.forecasters:
            return [], {None: 0}
        from leadline.forecast.signal import Signal

        if self.name == "ensemble":
            return [Signal(model, list(map(str, model.horizons))) for model in self.forecasters], {None: 0}
        model, *others = self.forecasters
        if others:
            advice = "`leadline blend` makes them one."
            raise LeadlineError(f"Only the ensemble takes several runs, not {self.name}. {advice}")
        keys, columns = _choose_horizons(horizons, model.run.expected_move.typical_ticks, "run")
        return [Signal(model, keys)], columns


def _choose_horizons(
    horizons: Sequence[str | None], typical_ticks: Mapping[str, float], owner: str
) -> tuple[list[str], dict[str | None, int]]:
    # A longer horizon has the noisier slope, so it must promise clearly more.
    default = next(key for key, ticks in typical_ticks.items() if ticks >= max(typical_ticks.values()) / 2)
    keys = {horizon: horizon or default for horizon in horizons}
    if unknown := [key for key in keys.values() if key not in typical_ticks]:
        raise LeadlineError(f"strategy.horizon = {unknown[0]}: the {owner}'s horizons are {', '.join(typical_ticks)}.")
    return list(keys.values()), {horizon: column for column, horizon in enumerate(keys)}


def choose_strategy(
    config: BacktestConfig,
    models: Sequence[TrainedModel],
    orders: object = None,
    positions: object = None,
    *,
    has_table: bool = False,
) -> Strategy:
    """Returns the one strategy that the settings, the runs and the tables ask for."""
    choices = sum(choice is not None for choice in (orders, positions, config.strategy.name))
    if choices > 1:
        raise LeadlineError("Give only one of --strategy, --orders and --positions.")
    if agents := [model for model in models if isinstance(model, TradingAgent)]:
        if choices or len(models) > 1:
            raise LeadlineError("An agent is a strategy by itself. Give no other run, strategy, orders or positions.")
        return agents[0].strategy
    if has_table:
        if models or orders is not None or positions is not None:
            raise LeadlineError(
                "A table of forecasts stands in for a run. Give no forecaster, orders or positions too."
            )
        name = config.strategy.name or "taker"
        if own := own_strategy(name):
            return FunctionStrategy(own, reads_table=reads_forecasts(name))
        return RuleStrategy(name, reads_table=name in FORECASTING)
    if orders is not None:
        return TableStrategy("orders", orders)
    if positions is not None:
        return TableStrategy("positions", positions)
    return choose_rule(config, [model for model in models if not isinstance(model, TradingAgent)])


def choose_rule(config: BacktestConfig, forecasters: Sequence["Forecaster"]) -> RuleStrategy | FunctionStrategy:
    if own := own_strategy(config.strategy.name):
        return FunctionStrategy(own, forecasters if own.reads_forecasts else ())
    if not config.strategy.name and not forecasters:
        raise LeadlineError(
            "Say what to trade: --run RUN, --forecasts FILE, --orders FILE, --positions FILE, or --strategy with one "
            "of maker, random, momentum, mean-reversion and vwap, or your own as FILE.py:NAME."
        )
    name = config.strategy.name or "taker"
    if name in ("taker", "ensemble") and not forecasters:
        raise LeadlineError(f"The {name} strategy trades on forecasts. Give it a run with --run, or --forecasts.")
    return RuleStrategy(name, forecasters if name in FORECASTING else ())
