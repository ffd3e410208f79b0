"""A sweep ranks by risk, wants enough trades, and in a validation chooses from earlier data alone."""

from dataclasses import replace

import numpy as np
import pytest
from planted import planted_bars
from simulating import backtest, bids_market, builder_for, rough_market

import leadline
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.strategy import Simulation
from leadline.trading.sweep import SweepGrid, SweepResult

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
RESULTS = {  # lucky, large, steady, shallow
    "net_pnl": [900.0, 500, 300, 200],
    "sharpe": [0.9, 0.1, 0.3, 0.2],
    "max_drawdown": [0.0, 500, 100, 20],
    "round_trips": [5, 40, 30, 90],
}


def ranked(**settings):
    market, config = bids_market([1]), build_config(BacktestConfig, {f"backtest.{k}": v for k, v in settings.items()})
    grid = SweepGrid(
        {"strategy.skew": [0, 1, 2, 3]}, config, Simulation(ReplayInputs(market), builder_for(market, "maker"))
    )
    return SweepResult(grid, {name: np.array(values) for name, values in RESULTS.items()})


@pytest.mark.parametrize(
    ("settings", "best"),
    [
        ({}, 2),
        ({"objective": "net_pnl"}, 1),
        ({"objective": "calmar"}, 3),
        ({"objective": "net_pnl", "min_round_trips": 0}, 0),
    ],
)
def test_objective_chooses_among_the_settings_that_trade_enough(settings, best):
    assert (ranked(**settings).best, ranked(**settings).notices) == (best, [])


def test_setting_with_few_trades_does_not_win_even_where_none_has_enough():
    result = ranked(min_round_trips=100)
    assert result.best == 3 and "45 or more" in result.notices[0]
    assert result.heat_map()["score"] == [[None, None, None, 0.2]]


@pytest.mark.parametrize("kind", ["book", "bars"])
@pytest.mark.parametrize("flat_at_end", [True, False])
def test_statistics_from_the_simulator_equal_the_metrics_from_the_fills(kind, flat_at_end):
    market = rough_market(7, kind, 2000)
    settings = {"backtest.sample": "700ms", "risk.flat_at_end": flat_at_end, "costs.taker_rate": 1e-4}
    result = backtest(market, strategy="maker", sweep={"levels": [1, 3]}, settings=settings)
    start, stop = (np.datetime64(result.metrics["sweep"][end][:-1]).astype(np.int64) for end in ("start", "end"))
    part = market.window(np.searchsorted(market.ts, start), np.searchsorted(market.ts, stop, "right"))
    for row in result.sweep.to_pylist():
        alone = backtest(
            part, strategy="maker", settings=settings | {"strategy.levels": row["strategy.levels"]}
        ).metrics
        names = "net_pnl", "sharpe", "max_drawdown", "round_trips"
        assert alone["fills"] and [row[name] for name in names] == pytest.approx([alone[name] for name in names])


def test_each_fold_chooses_from_earlier_events_and_the_settings_count_as_trials(tmp_path):
    bars, options = planted_bars(4000, 4, 0), {"strategy": "momentum", "folds": 2, "taker_fee": 0, "device": "cpu"}
    sweep = {"lookback": [50, 2, 10], "band": [0, 2]}
    metrics = leadline.validate(bars, tmp_path, sweep=sweep, **options)
    chosen = [fold["sweeps"][0] for fold in metrics["folds"]]
    assert all(choice["end"] < fold["test"]["start"] for choice, fold in zip(chosen, metrics["folds"], strict=True))
    assert (
        chosen[0]["chosen"] == {"strategy.lookback": 2, "strategy.band": 0}
        and chosen[1]["events"] > chosen[0]["events"]
    )
    fixed = leadline.validate(bars, settings=chosen[0]["chosen"] | {"split.test": 0.5}, **options)
    assert (metrics["trials"], fixed["trials"], metrics["net_pnl"]) == (6, 1, fixed["net_pnl"])
    assert metrics["luckiest_t_statistic"] > 1 and "last fold's sweep" in (tmp_path / "report.html").read_text()

    values = bars.values.copy()
    values[2000:] = planted_bars(4000, -4, 1).values[2000:]
    assert leadline.validate(replace(bars, values=values), sweep=sweep, **options)["folds"][0]["sweeps"] == chosen[:1]
    with pytest.raises(leadline.LeadlineError, match="another --sweep"):
        leadline.validate(bars, tmp_path, sweep={"band": [0, 1]}, resume=True, **options)
    with pytest.raises(leadline.LeadlineError, match=r"cannot choose costs\.spread"):
        leadline.validate(bars, sweep={"spread": [0, 1]}, **options)
