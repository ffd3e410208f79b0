"""A paper account equals the backtest, survives a restart, and is not harmed by bad updates."""

import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from sample_data import TINY, cut
from simulating import END, TEST, at, backtest, paper_rows, rough_market

import leadline
from leadline import LeadlineError, LeadlineWarning

pytestmark = pytest.mark.filterwarnings("ignore:These settings have no effect")
COSTS = {"maker_fee": -0.01, "taker_fee": 0.02, "multiplier": 2}
EAGER = {"strategy.threshold": -0.6, "strategy.lookback": 10, "backtest.sample": "1s", "risk.atr_interval": "1s"}
BOOK = [100.0, 99.0], [5, 5], [101.0, 102.0], [5, 5]


def replayed(open_account, market, restarts=(), warm=None):
    """Every order and fill. At each event in `restarts`, a new account takes over from a saved state."""
    account, orders, fills = open_account(), [], []
    if warm is not None:
        account.warm_up(warm)
    for start, stop in pairwise(sorted({0, *restarts, len(market)})):
        state, account = account.save_state(), open_account()
        account.restore_state(state)
        if start in market.outages.event:
            account.step(market.outages.ts[market.outages.event == start][0], [], [], [], [])
        steps = [account.replay(cut(market, start, stop))]
        if stop in (*market.segment_starts, len(market)):
            steps.append(account.end_segment())
        for step in steps:
            orders, fills = orders + step.orders, fills + [fill._asdict() for fill in step.fills]
    return account, orders, fills


def assert_equal(replay, result):
    account, orders, fills = replay
    assert len(fills) > 5 and fills == paper_rows(result.fills)
    assert (account.net_pnl, account.fees, account.position) == (result.metrics["net_pnl"], result.metrics["fees"], 0)
    assert sum(order.action == "new" for order in orders) == result.metrics["orders"]


@pytest.mark.parametrize("strategy", ["taker", "maker", "ensemble"])
def test_replay_of_the_test_part_equals_the_backtest_across_restarts(market, run, model, strategy):
    def open_account():
        return leadline.paper(run, strategy, **COSTS, settings=EAGER)

    replay = replayed(open_account, cut(market, TEST, END), range(0, 7500, 997), warm=cut(market, 0, TEST))
    assert_equal(replay, backtest(market, model, strategy=strategy, **COSTS, settings=EAGER))


@pytest.mark.parametrize("kind", ["book", "bars"])
@pytest.mark.parametrize("strategy", ["maker", "random", "momentum", "vwap"])
def test_replay_of_a_rough_market_equals_the_backtest(kind, strategy):
    market = replace(rough_market(1, kind, 600), segment_starts=np.array([0, 200, 201]))

    def open_account():
        return leadline.paper(None, strategy, tick_size=1, lot_size=1, bars=kind == "bars", **COSTS, settings=EAGER)

    assert_equal(
        replayed(open_account, market, range(0, 600, 37)), backtest(market, strategy=strategy, **COSTS, settings=EAGER)
    )


def test_replay_of_a_real_book_equals_the_backtest(real):
    market = leadline.read(real("databento-csv/SOUN_2025-05-02.mbp-10.csv.gz"), max_events=20_000)
    model = leadline.train(market, horizons=[30], steps=60, device="cpu", settings=TINY)
    result = backtest(market, model, strategy="maker", **COSTS)
    first = len(market) - result.metrics["events"]
    assert_equal(
        replayed(
            lambda: leadline.paper(model, "maker", **COSTS), cut(market, first, 20_000), warm=cut(market, 0, first)
        ),
        result,
    )


@pytest.fixture
def maker():
    account = leadline.paper(None, "maker", tick_size=1, lot_size=1, **COSTS)
    assert [tuple(order) for order in account.step(at(0), *BOOK).orders] == [
        (at(0), "new", 1, "buy", 1, "post_only", 100, "strategy"),
        (at(0), "new", 2, "sell", 1, "post_only", 101, "strategy"),
    ]
    return account


@pytest.mark.parametrize(
    ("book", "status"),
    [
        (([101], [5], [101], [5]), "locked"),
        (([102], [5], [101], [5]), "crossed"),
        (([], [], [101], [5]), "one_sided"),
        (([99, 100], [5, 5], [101], [5]), "levels_out_of_order"),
        (([np.inf], [5], [101], [5]), "bad_number"),
    ],
)
def test_unusable_book_is_passed_over_and_its_trades_wait_for_the_next(maker, book, status):
    assert maker.step(at(5), *book, [(100, 6, "sell")]) == ([], []) and maker.status == status
    assert [(fill.ts, fill.price, fill.fee) for fill in maker.step(at(6), *BOOK).fills] == [(at(5), 100, -0.01)]


def test_mistakes_and_old_updates_change_nothing(maker):
    before = maker.save_state()
    for arguments, message in (
        ((1.5, *BOOK), "whole number of nanoseconds"),
        ((at(5), [100.5], [1], [101], [1], [(100, 6, "sell")]), "no multiple of 1. Give the right tick_size="),
        ((at(5), [100], [0.5], [101], [1]), "lot_size="),
        ((at(5), [100], [1, 2], [101], [1]), "differ in their number"),
        ((at(5), *BOOK, [(100, 6, "down")]), "aggressor"),
        ((at(5), *BOOK, [(100, -6, "buy")]), "cannot be"),
    ):
        with pytest.raises(LeadlineError, match=message):
            maker.step(*arguments)
    assert maker.save_state() == before
    assert maker.step(at(-1), *BOOK, [(99, 9, "sell")]) == ([], []) and maker.status == "time_backwards"
    assert maker.step(at(9), *BOOK) == ([], []) and maker.status == "unchanged"


def test_position_is_held_over_a_long_silence(maker):
    maker.step(at(5), *BOOK, [(99, 1, "sell")])
    with pytest.warns(LeadlineWarning, match="held over the silence"):
        orders, fills = maker.step(at(3_600_000), [50], [1], [51], [1])
    assert (orders[0].action, orders[0].order, fills, maker.status) == ("cancel", 2, [], "first")
    assert (maker.position, maker.net_pnl) == (1, pytest.approx(2 * (50.5 - 100) + 0.01))


def test_state_of_another_account_or_a_damaged_one_is_refused(market, run):
    account = leadline.paper(run, **COSTS)
    state = account.save_state()
    other_run = leadline.train(market, model="logistic", horizons=[30, 100], device="cpu")
    fixed = {"strategy.horizon": json.loads(state)["paper"]["identity"]["horizons"][0][0]}
    for state_bytes, message in (
        (state[:-9], "damaged"),
        (state.replace(b'"warm": false', b'"warm": true'), "damaged"),
        (state.replace(b'"format_version": ', b'"format_version": 9'), "Upgrade"),
        (leadline.paper(run, "maker", **COSTS).save_state(), "another strategy"),
        (leadline.paper(other_run, **COSTS, settings=fixed).save_state(), "another run"),
    ):
        with pytest.raises(LeadlineError, match=message):
            account.restore_state(state_bytes)
    assert account.save_state() == state


def test_cut_size_and_times_in_another_unit_get_one_warning_each():
    account = leadline.paper(
        None, "maker", tick_size=1, lot_size=1, **COSTS, settings={"risk.enabled": True, "strategy.size": 100}
    )
    with pytest.warns(LeadlineWarning) as caught:
        for step in range(3):
            account.step(at(step) // 10**6, [100], [5 + step], [101], [5], None)
    assert [str(warning.message)[:17] for warning in caught] == ["The Kelly cap cut", "The paper account"]


@leadline.strategy(params={"skew": 2.0}, state={"mean": 0.0}, features=["imbalance_1", "lean"])
def own(ctx, params, state):
    state.mean += 0.1 * (ctx.features[0] + ctx.features[1] + 0.01 * (ctx.buy_volume - ctx.sell_volume) - state.mean)
    shift = ctx.tick_size * (params.skew * ctx.expected_move[1] + ctx.p_up[0] - 0.5 + state.mean - 0.2 * ctx.position)
    ctx.limit(0, leadline.BUY, ctx.bid_px[0] + min(shift + ctx.tick_size / 2, 0), 1, post_only=True)
    ctx.limit(1, leadline.SELL, ctx.ask_px[0] + max(shift - ctx.tick_size / 2, 0), 1, post_only=True)


def test_own_strategy_with_forecasts_features_and_state_equals_its_backtest_across_restarts(market, run, model):
    market = market.with_features({"lean": np.sin(np.arange(END) / 50) / 4})
    part, warm = market[TEST:], market[:TEST]
    account, fills = leadline.paper(run, own, **COSTS), []
    assert account.extra_features == ("lean",)
    account.warm_up(warm)
    for start in range(0, len(part), 1999):
        state, account = account.save_state(), leadline.paper(run, own, **COSTS)
        account.restore_state(state)
        fills += account.replay(part[start : start + 1999]).fills
    fills = [fill._asdict() for fill in fills + account.end_segment().fills]
    assert len(fills) > 5 and fills == paper_rows(backtest(market, model, strategy=own, **COSTS).fills)
    with pytest.raises(LeadlineError, match=r"another strategy.*'skew': 2.0"):
        leadline.paper(run, own.with_params(skew=1), **COSTS).restore_state(state)


@pytest.mark.parametrize("compiles", [True, False])
def test_own_strategys_mistake_names_its_line_and_leaves_the_account_as_it_was(compiles):
    @leadline.strategy(state={"events": 0}, compile=compiles)
    def deep(ctx, params, state):
        state.events += 1
        ctx.limit(0, leadline.BUY, ctx.bid_px[1], 1)

    account = leadline.paper(None, deep, tick_size=1, lot_size=1, **COSTS)
    for ms in 0, 5:  # at a segment's first event, and at a later one
        before = account.save_state()
        with pytest.raises(LeadlineError, match=r"test_paper.py, line \d+, at `ctx.limit.*price is NaN"):
            account.step(at(ms), [100], [5], [101], [5])
        assert account.save_state() == before
        assert len(account.step(at(ms + 1), [100, 99 - ms], [5, 5], [101], [5]).orders) == 1 + bool(ms)


def test_one_update_with_more_fills_than_the_journal_holds_loses_none():
    account = leadline.paper(None, "maker", tick_size=1, lot_size=1, **COSTS, settings={"strategy.size": 500})
    account.step(at(0), *BOOK)
    assert len(account.step(at(5), *BOOK, [(99, 1, "sell")] * 300).fills) == account.position == 300
