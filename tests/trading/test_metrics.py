"""The metrics and the verdict, on worked numbers."""

from dataclasses import replace

import numpy as np
import pytest
from simulating import NO_RULES, SELL, backtest, bar_market, bids_market, book_market, order_table

import leadline
from leadline.data.market import DAY_NS
from leadline.trading import metrics as trading_metrics
from leadline.trading.verdict import total_interval

EACH_SECOND = NO_RULES | {"backtest.sample": "1s", "risk.equity": 1000}


@pytest.mark.parametrize("chunk", [2, 100])
def test_returns_and_drawdown(chunk, monkeypatch):
    monkeypatch.setattr(trading_metrics, "_CHUNK_EVENTS", chunk)
    result = backtest(bids_market([100, 104, 98, 107, 107]), positions=[1] * 5, settings=EACH_SECOND, taker_fee=0.5)
    assert result.equity["equity"].to_pylist() == [1000, 1003, 997, 1006, 1005]
    changes, m = np.array([0, 3, -6, 9, -1]), result.metrics
    assert (m["sharpe"], m["sortino"]) == pytest.approx((1 / changes.std(ddof=1), 1 / np.sqrt(37 / 5)))
    assert (m["max_drawdown"], m["max_drawdown_share"], m["cvar"]) == (6, 6 / 1003, -6)
    assert m["calmar"] == pytest.approx(0.005 / (6 / 1003)) and m["turnover"] == 208
    assert not m["annualised"] and m["annual_sharpe"] is None and m["baselines"]["buy_and_hold"]["net_pnl"] == 5


def test_drawdown_counts_events_between_samples():
    metrics = backtest(bids_market([100, 100, 50, 100]), positions=[1] * 4).metrics
    assert (metrics["samples"], metrics["max_drawdown"]) == (1, 50.5)


def test_long_period_is_annualised_by_its_own_samples_a_year_and_calmar_is_clipped():
    closes = 1000 + np.cumsum(np.tile([1, 3], 20))
    market = bar_market(*((close, close, close, close) for close in closes))
    market = replace(market, ts=market.ts[0] + 2 * DAY_NS * np.arange(40))
    metrics = backtest(market, positions=[1] * 40).metrics
    assert metrics["annual_sharpe"] == pytest.approx(metrics["sharpe"] * np.sqrt(40 / 78 * 365.25))
    assert metrics["calmar"] == 100


def test_round_trips_come_from_the_position_and_a_reversal_splits_its_fill():
    orders = [(1, "buy", 1), (2, "buy", 1), (1001, "sell", 3), (2001, "buy", 1), (3001, "buy", 5)]
    table = order_table(*((*order, "market") for order in orders))
    metrics = backtest(bids_market([100, 111, 113, 100, 100]), orders=table, taker_fee=0.5).metrics
    assert (metrics["round_trips"], metrics["win_rate"], metrics["profit_factor"]) == (2, 0.5, (20 - 2) / (3 + 1))


def test_money_is_split_into_spread_adverse_selection_holding_and_fees():
    books = [(0, 100), (10, 100), (500, 97), (5000, 110), (20_000, 110)]
    events = [(ms, {bid: 1}, {bid + 1: 1 + ms}) for ms, bid in books]
    events[1] += ((SELL, 100, 3),)
    metrics = backtest(book_market(*events), orders=order_table((1, "buy", 2, "limit", 100)), maker_fee=0.25).metrics
    assert metrics["pnl_parts"] == {"spread": 1, "adverse_selection": -6, "holding": 26, "fees": -0.5}
    assert metrics["markouts"]["maker"] == {"100ms": 0.5, "1s": -2.5, "10s": 10.5, "1min": None}


def test_what_ifs_run_the_backtest_again():
    market, orders = bids_market([100, 105, 105], step_ms=50), order_table((1, "buy", 2, "market"))
    metrics = backtest(market, orders=orders, taker_fee=1, latency="2ms").metrics
    assert {row["latency"]: row["net_pnl"] for row in metrics["by_latency"]} == dict.fromkeys(
        ["0ns", "100us", "1ms", "2ms", "10ms"], 7
    ) | {"100ms": -3, "1s": -3}
    assert [row["net_pnl"] for row in metrics["by_fees"]] == [9, 8, 7, 6, 5, 3]


def test_higher_fees_take_a_rebate_away():
    market, orders = bids_market([100, 105, 105], step_ms=50), order_table((1, "buy", 2, "market"))
    metrics = backtest(market, orders=orders, taker_fee=-1).metrics
    assert [row["net_pnl"] for row in metrics["by_fees"]] == [11, 11, 11, 10, 9, 9]


@pytest.mark.parametrize(
    ("gains", "fee", "verdict"),
    [
        ([4, 4, 4, -2] * 15, 0, "profitable"),
        ([3] * 200, 0, "too little data"),  # no round trip has lost yet
        ([20] * 200 + [-300], 0, "too little data"),  # one loss says little of the next
        ([3] * 40, 2, "loses after costs"),
        ([3] * 9, 0, "too little data"),
        ([50] * 21 + [-48] * 20, 0, "within noise"),
    ],
)
def test_verdict(gains, fee, verdict):
    bids = np.column_stack([np.full(len(gains), 100), 100 + np.array(gains)]).ravel().tolist()
    metrics = backtest(bids_market(bids), positions=[1, 0] * len(gains), settings=EACH_SECOND, taker_fee=fee).metrics
    assert metrics["verdict"] == verdict and ("before fees" in metrics["summary"]) == bool(fee)
    assert ("too few losses" in metrics["summary"]) == (len(gains) >= 200)


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
@pytest.mark.parametrize(("kind", "verdict"), [("maker", "costs not given"), ("taker", "profitable")])
def test_profit_needs_the_fee_of_the_fills_that_made_it(kind, verdict):
    market = bids_market([bid for gain in [4, 4, 4, -2] * 15 for bid in (100, 100 + gain)])
    settings = {"backtest.sample": "1s", f"costs.{kind}_fee": 0, "costs.multiplier": 1}
    metrics = leadline.backtest(market, positions=[1, 0] * 60, settings=settings).metrics
    assert metrics["verdict"] == verdict and ("--taker-fee" in metrics["summary"]) == (kind == "maker")


def test_interval_covers_the_true_total_and_reaches_further_on_the_side_of_the_losses():
    runs = np.where(np.random.default_rng(0).random((300, 1000)) < 0.02, -15.0, 1)
    low, high = np.array([total_interval(changes) for changes in runs]).T
    assert 0.95 <= np.mean((low < 680) & (high > 680)) < 1
    assert (runs.sum(1) - low > high - runs.sum(1)).all()
    assert total_interval(np.ones(1000)) is None and total_interval(np.zeros(1000)) == [0, 0]
