"""A worked example of each risk rule. Events are a second apart, and the strategy follows the given targets."""

import pytest
from simulating import (
    NO_RULES,
    SELL,
    backtest,
    bar_market,
    bids_market,
    book_market,
    listed,
    simulate,
    with_a_planned_break,
)

from leadline import LeadlineError


def follow(bids, targets, breaks=(), multiplier=1, **rules):
    settings = NO_RULES | {f"risk.{name}": value for name, value in rules.items()}
    return backtest(
        with_a_planned_break(bids_market(bids, breaks=breaks)),
        positions=targets,
        settings=settings,
        multiplier=multiplier,
    )


def cuts(result):
    return [notice.split(".")[0] for notice in result.metrics["notices"] if "cut the size" in notice]


def test_position_limit_cuts_the_target_and_says_so():
    result = follow([100] * 3, [9, -9, 0], position_limit=4)
    assert [fill[1] for fill in listed(result)] == [4, -8, 4]
    assert cuts(result) == ["The position limit of 4 cut the size 2 times"]


def test_each_cut_is_counted_under_the_tightest_rule():
    assert cuts(follow([100] * 3, [9] * 3, position_limit=4, kelly=True)) == ["The Kelly cap cut the size 3 times"]
    # The margin allows 9 lots at first, and then 7: 100 / 10.05, and 72 / 9.75.
    result = follow([100, 100, 97, 97, 97], [50] * 5, position_limit=8, margin=0.1, equity=100)
    assert cuts(result) == ["The position limit of 8 cut the size 2 times", "The margin cut the size 2 times"]


def test_maker_that_fills_up_to_its_limit_is_told_so():
    sales = [(ms, {100: 9}, {101: 9}, (SELL, 99, 1)) for ms in (10, 20, 30, 40, 50, 60)]
    market = book_market((0, {100: 9}, {101: 9}), *sales)
    limited, free = (
        backtest(market, strategy="maker", settings={"risk.position_limit": lots, "strategy.inventory_skew": 0})
        for lots in (2, 9)
    )
    assert (cuts(limited), cuts(free)) == (["The position limit of 2 cut the size 3 times"], [])


def test_margin_caps_the_position_by_current_equity_and_forces_it_down():
    result = follow([100, 100, 97, 97], [50] * 4, margin=0.1, equity=100)  # 100 / 10.05, and then 68.5 / 9.75
    assert listed(result, "reason")[:2] == [(1, 9, 101, "strategy"), (2001, -2, 97, "margin")]


def test_account_too_small_for_one_lot_is_an_error():
    with pytest.raises(LeadlineError, match=r"too small for one lot, whose margin is 502\.50"):
        follow([100, 100], [1, 1], multiplier=50, margin=0.1, equity=500)


def test_circuit_breaker_flattens_and_stops_a_quarter_under_the_peak():
    bids = [100, 121, 91, 90, 90, 200, 200]  # equity peaks at 120.5, so the line is at 90.375
    result = follow(bids, [1, 1, 1, 1, 0, 1, -1], breaker=0.25, equity=100)
    assert listed(result, "reason") == [(1, 1, 101, "strategy"), (3001, -1, 90, "circuit_breaker")]
    assert result.metrics["stopped_at"].endswith("00:00:03.000000000Z")


def test_kelly_cap_starts_at_one_lot_and_follows_the_closed_trades():
    # After a win of 5: p = 3/5, b = (15/3) / (10/2), so 0.2 of 21 lots. After one of 40 more: 2/3 - 1/3 / 2.75.
    bids, targets = [100, 106, 100, 111, 100, 50, 100, 100], [20, 0] * 4
    lots = [fill[1] for fill in listed(follow(bids, targets, kelly=True, position_limit=21, equity=1000))]
    assert lots[:6] == [1, -1, 4, -4, 11, -11]
    assert lots[6] == 1  # the floor, after a large loss


def test_trailing_stop_stands_two_atr_behind_the_best_mid_and_bars_a_return():
    bids = [100, 102, 104, 106, 104, 102, 102, 102, 102, 102]  # each second's range is 2
    targets = [0, 0, 1, 1, 1, 1, 1, 0, 1, 1]
    fills = listed(follow(bids, targets, trailing_stop=2, atr_interval="1s"), "reason")
    assert fills[:3] == [(2001, 1, 105, "strategy"), (5001, -1, 102, "trailing_stop"), (8001, 1, 103, "strategy")]


def test_longest_holding_time_forces_an_exit_that_pays_the_spread():
    result = follow([100] * 6, [-1] * 6, max_hold="2s")
    assert listed(result, "reason") == [(1, -1, 100, "strategy"), (3001, 1, 101, "holding_time")]
    assert result.metrics["forced_exits"]["holding_time"] == 1 and result.metrics["net_pnl"] == -1


def test_position_is_closed_at_each_foreseen_end_unless_that_is_off():
    bids, targets = [100, 100, 500, 500], [1] * 4
    assert [fill[1:] for fill in listed(follow(bids, targets, breaks=[2]), "reason")] == [
        (1, 101, "strategy"),
        (-1, 100, "segment_end"),
        (1, 501, "strategy"),
        (-1, 500, "segment_end"),
    ]
    assert follow(bids, targets, breaks=[2], flat_at_end=False).metrics["net_pnl"] == 399.5


def test_closing_more_than_the_book_shows_goes_a_tick_beyond_it():
    market = book_market((0, {100: 9}, {101: 9}), (10, {100: 1, 98: 2}, {101: 9}))
    result = backtest(market, positions=[5, 5], settings=NO_RULES)
    assert listed(result)[1:] == [(10, -1, 100), (10, -2, 98), (10, -2, 97)]
    assert "a quantity of 2 found no visible size" in " ".join(result.metrics["notices"])


@pytest.mark.parametrize(("response", "ms"), [("0ms", 1001), ("999ms", 1001), ("1s", 2001), ("2.5s", 3001)])
def test_strategy_acts_on_a_fill_only_once_its_report_has_arrived(response, ms):
    settings = NO_RULES | {"costs.response_latency": response}
    assert listed(backtest(bids_market([100] * 6), positions=[1] + [0] * 5, settings=settings))[1][:2] == (ms, -1)


def test_risk_rules_do_not_know_of_a_fill_that_is_still_on_its_way():
    crash = [(ms, {50: 9}, {51: 9 + ms}) for ms in (20, 30, 120, 130)]
    market = book_market((0, {100: 1}, {101: 1}), (10, {99: 1}, {101: 1}, (SELL, 99, 1)), *crash)
    settings = NO_RULES | {"risk.breaker": 0.25, "risk.equity": 100, "costs.response_latency": "100ms"}
    (account,) = simulate(market, "maker", settings).accounts
    assert account["risk"]["stopped_ts"] == market.ts[4]


def test_stop_never_moves_back_when_the_range_widens_and_the_user_is_told():
    bars = [(100, 101, 99, 100)] * 2 + [(100, 130, 100, 100), (100, 100, 90, 90), (90, 90, 90, 90)]
    result = backtest(bar_market(*bars), positions=[1] * 5, settings={"costs.spread": 0, "risk.trailing_stop": 2})
    assert [fill[2:] for fill in listed(result, "reason")] == [(100, "strategy"), (96, "trailing_stop")]
    assert "closed positions (1 by trailing stop), and kept them closed at 2" in " ".join(result.metrics["notices"])


def test_new_target_during_a_slow_exit_unblocks_the_side():
    settings = NO_RULES | {"risk.max_hold": "1s", "costs.latency": "1500ms", "costs.response_latency": "0s"}
    fills = listed(backtest(bids_market([100] * 9), positions=[1, 1, 1, 1, 0, 1, 1, 1, 1], settings=settings))
    assert [fill[:2] for fill in fills[:3]] == [(1500, 1), (4500, -1), (6500, 1)]


def test_holding_time_on_bars_counts_from_the_open():
    result = backtest(bar_market(*[(100, 100, 100, 100)] * 5), positions=[1] * 5, settings={"risk.max_hold": "1min"})
    assert [fill[0] for fill in listed(result)] == [60_000, 120_000]


def test_maker_is_warned_of_a_capped_size_and_baselines_take_the_size_that_was_held():
    market = book_market((0, {100: 1}, {101: 9}), (10, {100: 9}, {101: 9}, (SELL, 99, 50)))
    metrics = backtest(market, strategy="maker", settings={"strategy.size": 50, "risk.enabled": True}).metrics
    assert "The largest position was 1." in " ".join(metrics["notices"]) and metrics["baselines"]["random"]["size"] == 1
    assert follow([100] * 2, [70] * 2).metrics["baselines"]["buy_and_hold"] == {"net_pnl": -70, "size": 70}
