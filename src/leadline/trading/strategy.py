"""The `Strategy` protocol, through which a backtest runs built-in rules, users' tables and agents alike."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from leadline.data.market import Ints, Market
from leadline.forecast.provenance import Provenance
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import Engine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, ReplayResult, replay
from leadline.trading.simulator.structs import ParamsBuilder, Records


@dataclass(frozen=True)
class StrategySetup:
    """What a strategy is told before it trades a market."""

    market: Market
    contract: Contract
    config: BacktestConfig
    first_event: int = 0  # no earlier one is traded
    horizons: Sequence[str | None] = (None,)  # each value that `strategy.horizon` takes; a sweep may have several


@dataclass(frozen=True)
class Simulation:
    """A strategy that is ready to trade one market, for any settings and on any of its segments."""

    inputs: ReplayInputs
    params: ParamsBuilder
    options: SimOptions = field(default_factory=SimOptions)
    horizons: Sequence[str] = ()  # of each column of expected moves
    order_numbers: Ints | None = None  # for a table of orders, each one's row in it
    notices: Sequence[str] = ()

    def run(
        self, engine: Engine, segments: Sequence[range], params: Records, *, journal: bool = False, orders: bool = False
    ) -> ReplayResult:
        """Runs an account for each row of `params`. `journal` records its fills, and `orders` its orders too."""
        options = replace(self.options, journal=journal, records_orders=orders)
        return replay(engine, self.inputs, segments, params, options)


class Strategy(Protocol):
    """Decides what to trade. The rule that runs at each event is native: see native/sim/strategies.hpp."""

    @property
    def name(self) -> str:
        """The native rule that it runs, as metrics.json reports it."""

    @property
    def provenance(self) -> Sequence[Provenance]:
        """What each trained model that it trades on has learned from."""

    def prepare(self, setup: StrategySetup) -> Simulation:
        """Computes what it needs at each event, such as forecasts or target positions."""
