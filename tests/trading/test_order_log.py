"""The built-in maker's ladder, the tables of orders and fills, and the markouts. Values are worked by hand."""

import pytest
from simulating import MS, SELL, at, backtest, bids_market, book_market, order_table

from leadline.report.backtest import backtest_rows

BIDS, ASKS = {100: 5, 99: 7}, {101: 5, 102: 7}


def quotes(market, **strategy):
    orders = backtest(market, strategy="maker", settings={"strategy": strategy}).orders.to_pylist()
    return [((row["sent_ts"] - at(0)) // MS, row["slot"], row["price"]) for row in orders if row["type"] == "post_only"]


def test_ladder_that_shifts_keeps_the_quotes_that_are_still_on_it():
    market = book_market((0, {100: 5}, {110: 5}), (10, {102: 5}, {110: 5}), (20, {102: 6}, {110: 5}))
    assert quotes(market, levels=3, level_spacing=2) == [
        *[(0, 0, 100), (0, 2, 98), (0, 4, 96), (0, 1, 110), (0, 3, 112), (0, 5, 114)],
        (10, 0, 102),
    ]


@pytest.mark.parametrize(("half_spread", "bid", "ask"), [(0, 105, 106), (1.5, 103, 107), (7, 98, 112)])
def test_half_spread_counts_from_the_mid(half_spread, bid, ask):
    market = book_market((0, {100: 5}, {110: 5}), (10, {100: 6}, {110: 5}))
    assert quotes(market, half_spread=half_spread) == [(0, 0, bid), (0, 1, ask)]


def test_skew_moves_both_quotes_and_stops_short_of_crossing():
    market = book_market((0, {100: 5}, {104: 5}), (10, {100: 6}, {104: 5}), (20, {100: 7}, {104: 5}))
    settings = {"strategy.half_spread": 1, "strategy.pull": "off"}
    result = backtest(market, strategy="maker", forecasts={"expected_move_1": [1.0, 9, 9]}, settings=settings)
    assert result.orders["price"].to_pylist() == [102, 104, 103, 112]


def test_quote_stays_until_the_wanted_price_is_beyond_the_requote_threshold():
    market = book_market(*((10 * i, {bid: 5}, {110: 5}) for i, bid in enumerate([100, 101, 102, 103, 102])))
    assert [quote for quote in quotes(market, requote=2) if quote[1] == 0] == [(0, 0, 100), (30, 0, 103)]


def test_fill_has_its_level_its_signal_and_its_markouts_at_the_users_lags():
    market = book_market(
        (0, BIDS, ASKS),
        (10, {100: 6, 99: 7}, ASKS),
        (20, {98: 3}, {100: 4}, (SELL, 98, 9)),
        (900, {96: 3}, {98: 4}),
        (2000, BIDS, ASKS),
    )
    result = backtest(
        market,
        strategy="maker",
        forecasts={"expected_move_1": [0.125, -0.125, 0.25, 0, 0]},
        markouts=["1s", 1, "1h"],
        settings={"strategy.levels": 2, "strategy.inventory_skew": 0},
    )
    names = ["slot", "level", "mid", "signal", "queue_ahead", "resting_ns", "markout_1s", "markout_1", "markout_1h"]
    assert [list(row.values()) for row in result.fills.select(names).to_pylist()[:2]] == [
        [0, 0, 100.5, -0.125, 5, 19 * MS, -3, -1, None],
        [2, 1, 100.5, -0.125, 7, 19 * MS, -2, 0, None],
    ]
    by_level = result.metrics["markouts_by"]["level"]
    assert by_level["1 level behind"]["markouts"]["1s"] == -2 and set(result.metrics["markouts_by"]) == {
        "side",
        "level",
        "signal",
    }
    assert dict(backtest_rows(result.metrics))["maker markouts, ticks"].endswith("n/a at 1h")


def test_table_of_orders_keeps_its_rows_numbers_and_far_orders_get_their_ends():
    far = [(5, "buy", 1, "limit", 50 - i, 1500 if i else None) for i in range(8)]
    result = backtest(
        bids_market([100] * 4), orders=order_table(*far, (-9, "buy", 1, "market"), (1, "sell", 2, "market"))
    )
    rows = {row["order"]: row for row in result.orders.to_pylist()}
    assert list(rows) == [*range(1, 9), 10] and result.fills["order"].to_pylist() == [10]
    assert [(rows[n]["status"], rows[n]["end_ts"]) for n in (1, 8, 10)] == [
        ("cancelled", at(3000)),
        ("cancelled", at(1501)),
        ("filled", at(2)),
    ]


@pytest.mark.parametrize(
    ("fee", "cost", "row"), [(0.5, "taker fee 0.5", "fees paid"), (-0.5, "taker rebate 0.5", "net rebates earned")]
)
def test_fees_and_rebates_are_shown_by_name_and_without_a_sign(fee, cost, row):
    result = backtest(bids_market([100] * 3), orders=order_table((1, "buy", 4, "market")), taker_fee=fee)
    rows = dict(backtest_rows(result.metrics))
    assert cost in rows["costs"] and rows[row] == "2.00" and "fees" not in rows["gross P&L"]
    assert result.metrics["fees"] == result.fills["fee"][0].as_py() == 4 * fee
