"""What each strategy sends, on made-up expected moves."""

import numpy as np
import pytest
from simulating import BUY, MS, NO_RULES, SELL, START, bids_market, book_market, simulate

from leadline.trading.simulator.structs import CANCEL_SENT, FILL, ORDER_TYPES, SENT

QUIET = NO_RULES | {"risk.flat_at_end": False}


def sent(market, strategy, settings=None, entry=SENT, **inputs):
    """Each order as (second, signed lots, type, price)."""
    (rows,) = simulate(market, strategy, QUIET | (settings or {}), orders=True, **inputs).journals
    return [
        ((row["ts"] - START) // (1000 * MS), row["side"] * row["lots"], ORDER_TYPES[row["subtype"]], row["price"] / 2)
        for row in rows[rows["kind"] == entry]
    ]


def test_taker_enters_past_spread_fees_and_threshold_and_leaves_under_the_exit_threshold():
    settings = {"costs.taker_fee": 0.125, "strategy.threshold": 0.5, "strategy.exit_threshold": 0.25}
    moves = [1.75, 1.76, 0.25, 0.24, -1.7, -1.8, 1.8, 1.8]  # it needs over 1 + 2 * 0.125 + 0.5
    assert sent(bids_market([100] * 8), "taker", settings, moves=moves) == [
        (1, 1, "ioc", 101),
        (3, -1, "market", 0),
        (5, -1, "ioc", 100),
        (6, 2, "market", 0),
    ]


def test_taker_counts_a_wider_spread_and_does_not_chase_a_price_that_has_gone():
    market = book_market(
        (0, {100: 5}, {103: 5}), (1000, {100: 5}, {101: 5}), (1000.5, {101: 5}, {102: 5}), (2000, {101: 5}, {102: 5})
    )
    outcome = simulate(market, "taker", QUIET, moves=[3, 3, 0.1, 0.1])
    assert outcome.accounts["counts"]["orders"] == 1 and not len(outcome.journals[0])


def test_maker_quotes_both_touches_and_follows_them():
    market = book_market((0, {100: 5}, {102: 5}), (1000, {100: 9}, {102: 5}), (2000, {101: 5}, {102: 5}))
    sent_last = (2, -1, "post_only", 102), (2, 1, "post_only", 101)  # the segment's end cancels these
    assert sent(market, "maker") == [(0, 1, "post_only", 100), (0, -1, "post_only", 102), (2, 1, "post_only", 101)]
    assert sent(market, "maker", entry=CANCEL_SENT) == [(2, 1, "post_only", 100), *sent_last]


@pytest.mark.parametrize(
    ("move", "pull", "quotes"),
    [(0.2, 0.25, [100, 101]), (0.3, 0.25, [100]), (1.6, "off", [100, 103]), (-0.6, 1, [99, 101])],
)
def test_forecast_pulls_or_moves_back_the_quote_that_it_threatens(move, pull, quotes):
    assert [order[3] for order in sent(bids_market([100]), "maker", {"strategy.pull": pull}, moves=[move])] == quotes


def test_inventory_moves_back_the_quote_that_would_add_to_it():
    quiet = {100: 1}, {101: 1}
    market = book_market((0, *quiet), (1000, *quiet, (SELL, 100, 2)), (2000, *quiet))
    assert sent(market, "maker", {"strategy.inventory_skew": 2})[2:] == [(2, 1, "post_only", 98)]


def test_ensemble_follows_the_member_that_has_earned_and_is_flat_until_one_has():
    bids = 1000 + np.cumsum(np.tile(np.repeat([2, -2], 10), 5))
    right = 5.0 * np.sign(np.diff(bids, append=bids[-1]))
    settings, market = QUIET | {"backtest.sample": "1s"}, bids_market(bids.tolist())
    alone = simulate(market, "taker", settings, moves=right).journals[0]
    for moves in np.c_[right, -right], np.c_[-right, -right, right]:
        (fills,) = simulate(market, "ensemble", settings, moves=moves).journals
        assert (
            fills["ts"][0] > alone["ts"][0]
            and fills[["ts", "side", "lots"]][1:].tolist() == alone[["ts", "side", "lots"]][1:].tolist()
        )
    assert not len(simulate(market, "ensemble", settings, moves=np.c_[-right, -right]).journals[0])


@pytest.mark.parametrize(("strategy", "side"), [("momentum", 1), ("mean-reversion", -1)])
def test_scripted_rules_take_a_side_on_an_unusual_move_and_leave_when_it_is_undone(strategy, side):
    orders = sent(bids_market([100] * 6 + [110, 110, 104, 104]), strategy, {"strategy.lookback": 4})
    assert [order[:2] for order in orders] == [(6, side), (8, -side)]


def test_vwap_buys_under_the_segments_average_price_and_sells_on_reaching_it():
    events = [(0, {100: 9}, {101: 9}, (BUY, 101, 1), (SELL, 100, 1))]
    events += [(1000 * i, {bid: 9}, {bid + 1: 9 + i}) for i, bid in enumerate([100, 100, 100, 95, 99, 101], 1)]
    assert [order[:2] for order in sent(book_market(*events), "vwap", {"strategy.lookback": 3})] == [(4, 1), (6, -1)]


def test_random_draws_each_target_alike_and_follows_its_seed():
    market, settings = bids_market([100] * 6000, size=10**6), QUIET | {"strategy.lookback": 2}
    first, again, other = simulate(market, "random", settings, settings, settings | {"strategy.seed": 1}).journals
    assert (first == again).all() and first.tolist() != other.tolist() and (first["kind"] == FILL).all()
    counts = np.unique(np.cumsum(first["side"] * first["lots"]), return_counts=True)
    assert counts[0].tolist() == [-1, 0, 1] and counts[1].min() > 600
