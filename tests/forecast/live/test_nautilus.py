"""examples/nautilus_strategy.py, wherever nautilus_trader is installed."""

import runpy
from pathlib import Path

import pytest
from streaming import assert_agree, untrained

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.forecast.outputs import ExpectedMoveFit

pytest.importorskip("nautilus_trader")
EXAMPLE = Path(__file__).parents[3] / "examples" / "nautilus_strategy.py"


def test_strategy_sees_predicts_forecasts_and_trades_only_after_the_warm_up():
    example, market = runpy.run_path(EXAMPLE), leadline.Market.of(synthetic_market(1500))
    model, seen = untrained(market, "ssm-cfc"), []
    model.run.model.factors.zero_()  # which leaves the logistic baseline, whose forecasts take both signs
    model.run.model.expected_move = ExpectedMoveFit({"10": 20.0})

    class Recording(example["ForecastTaker"]):
        def on_order_book_depth(self, depth):
            super().on_order_book_depth(depth)
            seen.append(self.live.expected_move[-1])

    engine = example["backtest"](market, Recording(model.stream(), market.ts[500]))
    assert_agree(seen, model.predict(market)["expected_move_10"])
    orders = sorted(engine.cache.orders(), key=lambda order: order.ts_init)
    assert len(orders) > 2 and orders[0].ts_init >= market.ts[500]
    assert all(order.ts_last >= order.ts_init + 10**6 for order in orders[:-1])
    assert abs(engine.portfolio.net_position(example["INSTRUMENT"])) == 1
