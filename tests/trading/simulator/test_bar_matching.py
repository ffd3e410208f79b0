"""A worked example of each rule for bars. Bar n closes at n minutes."""

import pytest
from simulating import NO_RULES, backtest, bar_market, fills_of, listed, order_table, simulate

from leadline.trading.simulator.structs import REASONS

MINUTE = 60_000
FIRST = 100, 101, 99, 100
STOPS = NO_RULES | {"risk.trailing_stop": 2, "costs.spread": 2}


@pytest.mark.parametrize(("side", "signed", "price"), [("buy", 1, 112), ("sell", -1, 108)])
def test_order_at_a_close_fills_at_the_next_open_plus_half_the_spread_and_the_slippage(side, signed, price):
    market = bar_market(FIRST, (110, 120, 105, 115))
    assert fills_of(market, (0, side, 1, "market"), spread=3, slippage=0.5) == [(MINUTE, signed, price)]


def test_order_within_a_bar_waits_for_its_close_and_one_after_the_last_never_fills():
    market = bar_market(FIRST, (110, 120, 105, 115), (130, 130, 130, 130))
    assert fills_of(market, (1, "buy", 1, "market"), (2 * MINUTE, "buy", 1, "market")) == [(2 * MINUTE, 1, 130.5)]


def test_limit_fills_only_if_the_bar_trades_through_it():
    market = bar_market(FIRST, (100, 101, 98, 100), (100, 101, 97, 100))
    assert fills_of(market, (0, "buy", 3, "limit", 98)) == [(2 * MINUTE, 3, 98)]
    assert fills_of(market, (0, "buy", 3, "limit", 98, MINUTE)) == []
    assert fills_of(market, (0, "sell", 1, "limit", 101), (0, "buy", 1, "ioc", 100)) == []


def test_limit_beyond_the_open_takes_there_and_a_post_only_is_rejected():
    market = bar_market(FIRST, FIRST)
    assert fills_of(market, (0, "buy", 1, "limit", 105), (0, "buy", 1, "post_only", 105)) == [(MINUTE, 1, 100.5)]


@pytest.mark.parametrize(("bar", "price"), [((102, 103, 90, 101), 97), ((95, 103, 90, 101), 94)], ids=["touch", "gap"])
def test_stop_trails_the_best_close_and_fills_at_its_price_or_a_worse_open(bar, price):
    market = bar_market(FIRST, (100, 102, 100, 102), bar, FIRST)  # the ATR is 2, so the stop is at 98
    result = backtest(market, positions=[1] * 4, settings=STOPS)
    assert listed(result, "reason") == [(MINUTE, 1, 101, "strategy"), (2 * MINUTE, -1, price, "trailing_stop")]


@pytest.mark.parametrize(("low", "price", "reason"), [(96, 100, "strategy"), (95, 94, "trailing_stop")])
def test_bar_that_touches_both_a_stop_and_a_target_took_the_stop(low, price, reason):
    market = bar_market(FIRST, (100, 100, 98, 99), (99, 110, low, 105))  # long from 99, with a stop at 95
    settings = STOPS | {"risk.position_limit": 1, "strategy.inventory_skew": 0, "risk.flat_at_end": False}
    (fills,) = simulate(market, "maker", settings).journals
    assert [(row["side"], row["price"] / 2) for row in fills] == [(1, 99), (-1, price)]
    assert REASONS[fills["reason"][-1]] == reason


def test_resting_order_beyond_the_stop_does_not_fill_before_it():
    market = bar_market(FIRST, (100, 100, 98, 99), (99, 99, 50, 60))
    (fills,) = simulate(market, "maker", STOPS | {"strategy.inventory_skew": 20}).journals
    assert [(row["side"], row["lots"], row["price"] / 2) for row in fills] == [(1, 1, 99), (-1, 1, 94)]


def test_crossing_limit_is_a_taker_even_where_it_caps_the_slippage():
    orders = order_table((0, "buy", 1, "limit", 102), (0, "buy", 1, "post_only", 102))
    result = backtest(bar_market(FIRST, FIRST, FIRST), orders=orders, settings={"costs.slippage": 2})
    assert listed(result, "liquidity") == [(MINUTE, 1, 102, "taker")] and result.metrics["rejected"] == 1


def test_order_cancelled_before_the_close_never_meets_the_open():
    assert fills_of(bar_market(FIRST, FIRST, FIRST), (10, "buy", 1, "limit", 105, 11)) == []
