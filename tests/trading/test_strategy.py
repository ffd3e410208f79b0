"""A strategy from outside the package meets the `Strategy` protocol, and is traded like a built-in one."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from simulating import backtest

from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import build_config
from leadline.trading.backtest import BacktestRequest, compute_backtest
from leadline.trading.config import BacktestConfig
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.simulator.structs import ParamsBuilder
from leadline.trading.strategy import Simulation
from leadline.trading.sweep import parse_axes

SETTINGS = {"costs.taker_fee": 0.01, "risk.kelly": False}
MARKET = synthetic_market(10_000)


def imbalance_targets(market):
    """Returns three lots long where the best bid is the larger, and three short where the best ask is."""
    return 3 * np.sign(market.values[:, 1, 0] - market.values[:, 3, 0]).astype(np.int64)


@dataclass
class FollowImbalance:
    name = "positions"
    provenance = ()
    setups: list = field(default_factory=list)

    def prepare(self, setup):
        self.setups.append(setup)
        inputs = ReplayInputs(setup.market, targets=imbalance_targets(setup.market))
        return Simulation(inputs, ParamsBuilder(self.name, setup.contract), notices=["It follows the imbalance."])


@pytest.mark.parametrize("sweep", [None, {"position_limit": [3, 1, 2], "latency": ["0ms", "1s"]}], ids=["one", "sweep"])
def test_outside_strategy_trades_like_a_table_of_its_positions(sweep):
    config, strategy = build_config(BacktestConfig, SETTINGS), FollowImbalance()
    request = BacktestRequest(config, strategy, axes=parse_axes(sweep, config) if sweep else {})
    result, _ = compute_backtest(MARKET, request)

    positions = imbalance_targets(MARKET) * MARKET.lot_size
    expected = backtest(MARKET, positions=positions, settings=SETTINGS, sweep=sweep)
    assert len(result.fills) > 10
    assert (result.fills, result.equity, result.sweep) == (expected.fills, expected.equity, expected.sweep)
    assert result.metrics | {"notices": []} == expected.metrics | {"notices": []}
    assert "It follows the imbalance." in result.metrics["notices"]

    (setup,) = strategy.setups  # one preparation serves the sweep, the run and the cost sensitivities
    assert setup.market is MARKET and setup.first_event == (6000 if sweep else 0)
    if sweep:
        assert len(set(result.sweep["net_pnl"].to_pylist())) == 6
