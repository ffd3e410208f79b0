"""A worked example of each rule for orders on a book. The latency is 1 ms unless a test says otherwise."""

import math

import pytest
from sample_data import read_in_small_blocks
from simulating import (
    BUY,
    SELL,
    at,
    backtest,
    bids_market,
    book_market,
    fills_of,
    listed,
    order_table,
    with_a_planned_break,
)

import leadline

BIDS, ASKS = {100: 10, 99: 20, 98: 30}, {101: 2, 102: 3, 104: 4}
STILL = book_market((0, BIDS, ASKS), (1000, BIDS, ASKS))
JOIN = 5, "buy", 5, "limit", 100


def after(*events):
    """The book above, and then these events."""
    return book_market((0, BIDS, ASKS), *events)


@pytest.mark.parametrize(("latency", "price"), [("4.999999ms", 101), ("5ms", 102), ("14ms", 102), ("15ms", 103)])
def test_order_meets_the_last_book_at_or_before_its_arrival(latency, price):
    ((ms, _, paid),) = fills_of(bids_market([100, 101, 102, 103], step_ms=10), (5, "buy", 1, "market"), latency=latency)
    assert (ms, paid) == (pytest.approx(5 + float(latency[:-2])), price)


def test_order_meets_the_last_of_the_books_that_share_its_arrival_time():
    market = after((6, BIDS, {102: 1}), (6, BIDS, {103: 1}), (7, BIDS, ASKS))
    assert fills_of(market, (5, "buy", 1, "market")) == [(6, 1, 103)]


def test_order_that_arrives_with_an_event_comes_after_its_trades():
    assert fills_of(after((6, BIDS, ASKS, (SELL, 99, 50)), (9, BIDS, ASKS)), JOIN) == []


def test_market_order_walks_the_levels_with_a_row_a_price_and_its_rest_expires():
    market = after((10, BIDS, {101: 50}))
    assert fills_of(market, (5, "buy", 20, "market")) == [(6, 2, 101), (6, 3, 102), (6, 4, 104)]
    assert fills_of(STILL, (5, "sell", 12, "market")) == [(6, -10, 100), (6, -2, 99)]


def test_ioc_stops_at_its_limit_and_a_limit_order_rests_there():
    market = after((10, BIDS, {104: 4}, (SELL, 103, 1)), (20, BIDS, {104: 4}))
    assert fills_of(market, (5, "buy", 9, "ioc", 103)) == [(6, 2, 101), (6, 3, 102)]
    rested = backtest(market, orders=order_table((5, "buy", 9, "limit", 103)))
    assert listed(rested, "liquidity") == [(6, 2, 101, "taker"), (6, 3, 102, "taker"), (10, 1, 103, "maker")]


def test_post_only_that_would_cross_is_rejected_and_counted():
    market = after((10, BIDS, ASKS, (SELL, 99, 50)))
    result = backtest(market, orders=order_table((5, "buy", 1, "post_only", 101), (5, "buy", 1, "post_only", 100)))
    assert listed(result, "order") == [(10, 1, 100, 2)]
    assert (result.metrics["rejected"], result.metrics["fill_ratio"]) == (1, 0.5)


def test_what_we_took_stays_gone_when_that_level_shrinks():
    market = after((10, {100: 11}, {101: 2, 102: 3}), (20, BIDS, {101: 1, 102: 3}), (30, BIDS, ASKS))
    orders = [(ms, "buy", 2, "market") for ms in (5, 15, 25)]
    assert fills_of(market, *orders) == [(6, 2, 101), (16, 2, 102), (26, 1, 102)]


def test_rest_of_a_crossing_limit_order_cannot_take_the_same_size_again():
    market = after((10, {100: 11}, ASKS), (20, BIDS, {101: 3}))
    assert fills_of(market, (5, "buy", 5, "limit", 101)) == [(6, 2, 101), (20, 1, 101)]


def test_trade_equal_to_queue_fills_nothing_and_only_the_excess_fills():
    market = after(
        (10, BIDS, ASKS, (SELL, 100, 4), (SELL, 100, 6)),
        (20, BIDS, ASKS, (SELL, 100, 2)),
        (30, BIDS, ASKS, (SELL, 100, 9)),
    )
    assert fills_of(market, JOIN) == [(20, 2, 100), (30, 3, 100)]


def test_size_that_joins_later_is_behind_us():
    assert fills_of(after((10, {100: 500}, ASKS), (20, {100: 489}, ASKS, (SELL, 100, 11))), JOIN) == [(20, 1, 100)]


@pytest.mark.parametrize("trade", [(0, 100.5, 99), (BUY, 100, 99), (SELL, 100.5, 99), (SELL, 101, 99)])
def test_trades_with_no_side_at_the_mid_on_our_side_or_short_of_our_price_are_ignored(trade):
    assert fills_of(after((10, BIDS, ASKS, trade), (20, BIDS, ASKS, (SELL, 100, 11))), JOIN) == [(20, 1, 100)]


def test_order_at_a_price_with_no_size_is_first_in_line():
    market = after((10, BIDS, ASKS, (BUY, 103, 1)))
    assert fills_of(market, (5, "sell", 5, "limit", 103)) == [(10, -1, 103)]


def test_queue_is_frozen_beyond_the_visible_depth():
    market = after((10, {105: 1, 104: 1}, {106: 1}), (20, {100: 40}, ASKS), (30, {100: 29}, ASKS, (SELL, 100, 11)))
    assert fills_of(market, JOIN) == [(30, 1, 100)]


def test_order_placed_beyond_the_visible_depth_joins_the_back_when_its_level_appears():
    seen = {98: 1, 97: 7}
    market = after((10, BIDS, ASKS, (SELL, 97, 99)), (20, seen, ASKS), (30, seen, ASKS, (SELL, 97, 9)))
    assert fills_of(market, (5, "buy", 5, "limit", 97)) == [(30, 2, 97)]


def test_conservative_queue_shrinks_only_to_what_is_displayed():
    market = after((10, {100: 30}, ASKS), (20, {100: 12}, ASKS), (30, {100: 4}, ASKS), (40, BIDS, ASKS, (SELL, 100, 6)))
    assert fills_of(market, JOIN) == [(40, 2, 100)]


@pytest.mark.parametrize(
    ("weight", "f"),
    [(1, lambda x: x), (2, lambda x: x * x), (0.5, math.sqrt), (2.5, lambda x: x**2.5), ("log", math.log1p)],
)
def test_probabilistic_queue_shares_a_fall_by_the_weights_of_ahead_and_behind(weight, f):
    sizes = (0, 10_000), (10, 40_000), (20, 32_000)
    events = [(ms, {100: size}, ASKS) for ms, size in sizes]
    market = book_market(*events, (30, {100: 22_000}, ASKS, (SELL, 100, 10_000)))
    from_ahead = 8000 * f(10_000) / (f(10_000) + f(30_000))
    fills = fills_of(market, (5, "buy", 9000, "limit", 100), queue="probabilistic", queue_weight=weight)
    assert fills == [(30, math.floor(from_ahead), 100)]


@pytest.mark.parametrize("shown_with_the_trade", [14, 20], ids=["at once", "an event later"])
def test_trade_and_its_depth_update_count_once(shown_with_the_trade):
    market = after(
        (10, {100: 20}, ASKS),
        (20, {100: shown_with_the_trade}, ASKS, (SELL, 100, 6)),
        (30, {100: 14, 99: 1}, ASKS),
        (40, {100: 9}, ASKS, (SELL, 100, 5)),
    )
    assert fills_of(market, JOIN, queue="probabilistic", queue_weight=1) == [(40, 1, 100)]


@pytest.mark.parametrize("price", [99, 99.9])
def test_trade_beyond_our_price_fills_us_at_ours_up_to_its_size(price):
    assert fills_of(after((10, BIDS, ASKS, (SELL, price, 3))), JOIN) == [(10, 3, 100)]


def test_opposite_quote_that_reaches_us_fills_at_our_price_up_to_its_unused_size():
    crossed = {99: 1, 100: 2, 101: 50}
    market = after((10, {98: 1}, crossed), (20, {98: 2}, crossed), (30, {98: 2}, {100: 9}))
    assert fills_of(market, JOIN) == [(10, 1, 100), (10, 2, 100), (30, 2, 100)]


def test_our_orders_share_a_trade_by_price_and_then_time():
    market = book_market((0, BIDS, {105: 1}), (10, BIDS, {105: 1}, (SELL, 100, 15)))
    orders = order_table((1, "buy", 2, "limit", 100), (2, "buy", 9, "limit", 100), (3, "buy", 2, "limit", 102))
    assert listed(backtest(market, orders=orders), "order") == [(10, 2, 102, 3), (10, 2, 100, 1), (10, 1, 100, 2)]


@pytest.mark.parametrize(("cancel_ms", "filled"), [(8.999, False), (9, True), (5, False)])
def test_cancel_takes_the_latency_too(cancel_ms, filled):
    assert bool(fills_of(after((10, BIDS, ASKS, (SELL, 99, 1))), (*JOIN, cancel_ms))) == filled


def test_fees_are_per_contract_and_per_value_and_may_be_rebates():
    market = after((10, BIDS, ASKS, (BUY, 104, 9)))
    orders = order_table((1, "buy", 2, "market"), (2, "sell", 2, "limit", 103))
    rates = {"costs.maker_rate": -0.001, "costs.taker_rate": 0.002}
    result = backtest(market, orders=orders, maker_fee=-0.25, taker_fee=1.1, multiplier=50, settings=rates)
    assert listed(result, "fee") == [(2, 2, 101, 2.2 + 20.2), (10, -2, 103, -0.5 - 10.3)]
    assert [result.metrics[name] for name in ("gross_pnl", "fees", "net_pnl")] == [200, 11.6, 188.4]


def test_order_file_obeys_no_risk_rule_and_what_is_open_is_marked_at_the_mid():
    result = backtest(bids_market([100, 50, 10]), orders=order_table((5, "buy", 90, "market")), multiplier=1000)
    assert (result.metrics["final_position"], result.metrics["net_pnl"]) == (90, 90 * (10.5 - 101) * 1000)


def test_orders_end_at_a_break_and_those_that_meet_no_market_are_reported():
    market = book_market(
        (0, BIDS, ASKS), (10, BIDS, ASKS), (9000, {90: 1}, {91: 1}), (9010, {90: 1}, {91: 2}), breaks=[2]
    )
    late = [(ms, "buy", 1, "market") for ms in (-5, 500, 5000, 8999.5, 20_000)]
    assert listed(backtest(market, orders=order_table(*late))) == [(9000.5, 1, 91)]
    result = backtest(with_a_planned_break(market), orders=order_table(JOIN, *late))
    assert listed(result) == [(501, 1, 101), (9000.5, 1, 91)]
    notices = " ".join(result.metrics["notices"])
    assert (
        "3 of 6 orders met no market" in notices and "carried over 1 of the data's breaks, which made -10.00" in notices
    )


def test_what_we_took_stays_gone_while_its_level_is_beyond_the_visible_depth():
    market = after((10, {98: 1}, {99: 1}), (20, BIDS, ASKS), (30, BIDS, ASKS))
    assert fills_of(market, (5, "buy", 2, "market"), (25, "buy", 1, "market")) == [(6, 2, 101), (26, 1, 102)]


def test_added_size_can_be_taken_after_many_emptied_levels_have_gone_out_of_view():
    falling = [(10 * i, {50: 1}, {200 - i: 1}) for i in range(25)]
    market = book_market(*falling, (250, {50: 1}, {176: 2}), (260, {50: 2}, {176: 2}))
    fills = fills_of(market, *[(10 * i + 5, "buy", 5, "market") for i in range(26)])
    assert [fill[1:] for fill in fills] == [(1, max(200 - i, 176)) for i in range(26)]


@pytest.mark.parametrize("block", [None, 300])
def test_order_waits_while_the_feed_shows_no_usable_book(tmp_path, monkeypatch, block):
    asks = [(0, 101, 5), (1000, "", 0), (2000, "", 0), (60_000, 120, 5), (70_000, 120, 6)]
    rows = [f"{at(ms)},100,{5 + ms},{price},{size}{' ' * 200}\n" for ms, price, size in asks]
    (path := tmp_path / "book.csv").write_text("ts,bid_px_00,bid_sz_00,ask_px_00,ask_sz_00\n" + "".join(rows))
    if block:
        read_in_small_blocks(monkeypatch, block)
    market = leadline.read(path, settings={"cache.enabled": False})
    orders = [(ms, "buy", 1, "market") for ms in (998, 999, 30_000)] + [(30_000, "buy", 1, "limit", 130, 40_000)]
    result = backtest(market, orders=order_table(*orders))
    assert listed(result) == [(999, 1, 101), (60_000, 1, 120), (60_000, 1, 120)]
    assert "3 orders arrived while the market seemed closed or had no usable book" in " ".join(
        result.metrics["notices"]
    )
