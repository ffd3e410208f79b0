"""Worked examples of what once flattered under the default settings."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sample_data import T0
from simulating import (
    BUY,
    SELL,
    at,
    backtest,
    bar_market,
    bids_market,
    book_market,
    fills_of,
    listed,
    order_table,
    paper_rows,
)

import leadline
from leadline import LeadlineError
from leadline.data.market import DAY_NS, NANO
from leadline.features.labels import Labeller

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
MINUTE = 60_000
FREE = {"costs.taker_fee": 0}


def quotes(seconds, bids, **columns):
    times, bids = T0 + np.array(seconds) * NANO, np.array(bids)
    sizes = {"bid_size": 5 + np.arange(len(bids)), "ask_size": 9}
    return pd.DataFrame({"ts": times, "bid": bids, "ask": bids + 1, **sizes, **columns})


def test_liquidity_that_was_taken_comes_back_only_as_size_is_added():
    market = book_market(*((1000 * i, {99: 5}, {100: size}) for i, size in enumerate([100, 99, 98, 101, 50, 52])))
    assert fills_of(market, (500, "buy", 1000, "limit", 100)) == [(501, 100, 100), (3000, 3, 100), (5000, 2, 100)]


@pytest.mark.parametrize(("price", "filled"), [(100, [(2000, 2, 100)]), (101, []), (102, [])])
def test_trade_with_no_side_gets_one_from_the_quote(price, filled):
    book = {100: 5}, {102: 5}
    market = book_market((0, *book), (2000, *book, (0, price, 7)), (3000, {100: 1}, {102: 5}))
    assert fills_of(market, (0, "buy", 4, "limit", 100)) == filled


def test_order_waits_while_quotes_go_on_with_no_trade():
    before = [(minute * MINUTE, {100: 1 + minute}, {101: 5}) for minute in range(10)]
    after = [(10 * MINUTE + 1000 * i, {104: 5}, {105: 5}, (BUY if i % 2 else SELL, 105, 1)) for i in range(20)]
    assert fills_of(book_market(*before, *after), (MINUTE, "buy", 1, "market")) == [(10 * MINUTE, 1, 105)]


def traded_at(minute):
    return [(minute * MINUTE + 1000 * i, {100: 5}, {101: 5 + i}, (BUY, 101, 1)) for i in range(20)]


def test_resting_order_is_not_filled_by_quotes_that_come_while_the_market_is_closed():
    closed = [(minute * MINUTE, {90: minute}, {91: 5}) for minute in range(1, 10)]
    market = book_market(*traded_at(0), *closed, *traded_at(10))
    assert fills_of(market, (1000, "buy", 1, "limit", 95)) == []


def test_order_is_not_filled_by_quotes_that_go_on_after_the_close():
    events = [*traded_at(0), *((minute * MINUTE, {90: minute}, {91: 5}) for minute in range(1, 10))]
    market = replace(book_market(*events, *traded_at(1000)), segment_starts=np.array([0, len(events)]))
    assert fills_of(market, (1000, "buy", 1, "market"), (2 * MINUTE, "buy", 1, "market")) == [(1001, 1, 101)]


def test_order_in_a_hole_between_snapshots_meets_the_next_one():
    market = leadline.read(quotes([*range(20), *range(1200, 1220)], [100] * 20 + [105] * 20))
    order = {"ts": [T0 + 1190 * NANO], "side": ["buy"], "qty": [1], "type": ["market"]}
    assert backtest(market, orders=order).fills["price"].to_pylist() == [106]


def test_order_in_a_long_silence_of_quotes_with_no_trades_meets_the_next_one():
    ms = np.cumsum([1, 2, 40, 300] * 50)
    market = book_market(
        *(
            (at_ms + 1_200_000 * (i >= 100), {100 + 5 * (i >= 100): 1 + i}, {107: 1 + i // 100})
            for i, at_ms in enumerate(ms.tolist())
        )
    )
    assert fills_of(market, (1_000_000, "sell", 1, "market")) == [(1_200_000 + ms[100], -1, 105)]


def test_snapshots_with_some_rows_between_them_are_still_sampled():
    ms = np.sort(np.append(3000 * np.arange(100), 3000 * np.arange(0, 100, 8) + 500))
    frame = quotes(np.zeros(len(ms), int), [100] * len(ms)).assign(ts=T0 + ms * 10**6)
    assert leadline.read(frame).sample_ns == 4.5 * NANO


def test_nothing_fills_before_the_open_of_a_real_future(real):
    market = leadline.read(real("databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst"))
    times = ["2023-12-25T22:05:00Z", "2023-12-25T23:00:05Z"]
    orders = pd.DataFrame({"ts": times, "side": ["buy", "sell"], "qty": 1, "type": "market"})
    assert backtest(market, orders=orders).fills["side"].to_pylist() == ["sell"]


def test_position_is_carried_over_a_halt_and_closed_at_the_end():
    market = leadline.read(quotes([0, 1, 2, 4000, 4001], [100, 100, 100, 80, 80]))
    result = backtest(market, positions=[1] * 5, settings=FREE | {"risk.trailing_stop": 0})
    assert (result.metrics["net_pnl"], result.fills["reason"].to_pylist()) == (-21, ["strategy", "segment_end"])


@pytest.mark.parametrize(("last_second", "net_pnl"), [(3599, -2), (1800, -21)], ids=["close", "halt before it"])
def test_position_is_closed_at_the_end_of_the_hours(last_second, net_pnl):
    day = DAY_NS // NANO
    seconds = [0, 1, 1500, last_second - 1, last_second, day, day + 1, day + 2]
    market = leadline.read(quotes(seconds, [100] * 5 + [80] * 3), hours="14:30-15:30", settings={"data.max_gap": "1h"})
    result = backtest(market, positions=[1] * 8, settings=FREE | {"risk.trailing_stop": 0})
    assert result.metrics["net_pnl"] == net_pnl


def test_position_is_closed_at_a_roll():
    frame = quotes(range(6), [100] * 3 + [150] * 3, symbol="X", expiry=["202403"] * 3 + ["202406"] * 3)
    assert backtest(leadline.read(frame), positions=[1] * 6, settings=FREE).metrics["net_pnl"] == -2


def test_orders_that_would_book_the_gap_of_a_roll_are_refused():
    frame = quotes(range(6), [100] * 3 + [150] * 3, symbol="X", expiry=["202403"] * 3 + ["202406"] * 3)
    market, orders = leadline.read(frame), {"side": ["buy", "sell"], "qty": [1, 1], "type": ["market"] * 2}
    with pytest.raises(LeadlineError, match=r"over the roll at .* would book 50\.00"):
        backtest(market, orders=orders | {"ts": market.ts[[0, 4]]})
    assert backtest(market, orders=orders | {"ts": market.ts[[0, 1]]}).metrics["net_pnl"] == -1


@pytest.mark.parametrize("symbol", ["ESH4", "ESH4.XCME", "/ESH4", "/ES", "ES=F", "ES1!", "CME_MINI:ES1!", "ESH4:XCME"])
def test_future_has_its_multiplier_however_a_platform_writes_it(symbol):
    assert leadline.read(quotes(range(3), [100] * 3, symbol=symbol)).instrument.multiplier == 50


def test_paper_account_holds_its_position_over_a_halt():
    market = bids_market([100] * 8 + [80] * 3, breaks=[8])
    settings = FREE | {"strategy.lookback": 2, "strategy.seed": 1, "risk.trailing_stop": 0}
    account = leadline.paper(None, "random", tick_size=1, lot_size=1, multiplier=1, settings=settings)
    fills = account.replay(market).fills + account.end_segment().fills
    assert [fill._asdict() for fill in fills] == paper_rows(
        backtest(market, strategy="random", settings=settings).fills
    )
    assert not any(fill.reason == "segment_end" and fill.ts < at(8000) for fill in fills)


def test_orders_share_a_tenth_of_a_bars_volume():
    market = bar_market(*((100, 101, 98, 100, volume) for volume in (500, 250, 0, 31)))
    orders = (0, "buy", 20, "market"), (0, "buy", 20, "market"), (0, "buy", 20, "limit", 99)
    assert fills_of(market, *orders) == [(MINUTE, 20, 100.5), (MINUTE, 5, 100.5), (3 * MINUTE, 4, 99)]
    assert sum(lots for _, lots, _ in fills_of(market, *orders, volume_share="off")) == 60


def test_bars_with_no_volume_at_all_limit_no_fill():
    assert fills_of(bar_market(*[(100, 101, 98, 100, 0)] * 2), (0, "buy", 20, "market")) == [(MINUTE, 20, 100.5)]


def test_order_or_position_with_a_bars_own_stamp_cannot_use_that_bar():
    market = bar_market((100, 100, 100, 100), (100, 110, 100, 110), (110, 110, 110, 110), (110, 110, 110, 110))
    market = replace(market, bar_shift_ns=60 * NANO)  # the rising bar is stamped 0 in its file
    by_orders = backtest(market, orders=order_table((0, "buy", 1, "market")))
    by_positions = backtest(market, positions=pd.DataFrame({"ts": [at(0)], "position": [1]}))
    assert listed(by_orders)[0] == listed(by_positions)[0] == (2 * MINUTE, 1, 110.5)


def test_foresight_of_each_real_bar_earns_nothing(real):
    path = real("bars/6EH4.XCME_1min_bars_20240101_20240131.csv.gz")
    bars = pd.read_csv(path).head(5000)
    changes = np.diff(np.sign(bars["close"] - bars["open"]), prepend=0)
    orders = pd.DataFrame({"ts": bars["timestamp_utc"], "qty": np.abs(changes), "type": "market"})
    orders = orders.assign(side=np.where(changes > 0, "buy", "sell"))[changes != 0]
    assert backtest(leadline.read(path), orders=orders, settings={"costs.volume_share": 0}).metrics["net_pnl"] < 0


@pytest.mark.parametrize(("symbol", "multiplier"), [("ZNM4", 1000), ("ZCK4", 50), ("LEJ4", 400), ("ES.c.0", 50)])
def test_common_futures_have_their_multiplier(symbol, multiplier):
    assert leadline.read(quotes([0, 1], [100, 101], symbol=symbol)).summary()["multiplier"] == multiplier


@pytest.mark.parametrize(
    ("symbol", "quantity", "unit", "multiplier"),
    [("ZNM4", 100_000, "USD", 1000), ("ZCK4", 5000, "", 50), ("QQK4", 5000, "BU", None), ("QQK4", 25, "IPNT", 25)],
)
def test_definition_in_cents_or_percent_is_not_taken_for_dollars(tmp_path, symbol, quantity, unit, multiplier):
    quotes([0, 1], [100, 101], symbol=symbol).to_csv(tmp_path / "book.csv", index=False)
    header = "symbol,min_price_increment,unit_of_measure,unit_of_measure_qty"
    (tmp_path / "definition.csv").write_text(f"{header}\n{symbol},0.25,{unit},{quantity}.0\n")
    instrument = leadline.read(tmp_path).instrument
    assert (instrument.multiplier if instrument.has_multiplier else None) == multiplier


@pytest.mark.parametrize("columns", [{"symbol": "QQK4"}, {"symbol": "ETHH24", "exchange": "bitmex"}])
def test_future_with_no_known_multiplier_is_refused_a_fee_in_money(columns):
    market = leadline.read(quotes(range(4), [100, 101, 102, 103], **columns))
    with pytest.raises(LeadlineError, match=r"multiplier is not known.*--multiplier"):
        backtest(market, positions=[1] * 4, taker_fee=1)
    assert backtest(market, positions=[1] * 4, taker_fee=1, multiplier=10).metrics["net_pnl"] == 18


def test_without_a_fee_the_verdict_says_what_would_break_even():
    market = bids_market([100, 100, 111, 111])
    metrics = backtest(market, positions=[1] * 4).metrics
    assert (metrics["verdict"], metrics["break_even"]) == ("costs not given", {"fee": 5, "rate": 10 / 212})
    assert "a fee of 5.00 a contract" in metrics["summary"] and "after costs" not in metrics["summary"]
    assert backtest(market, positions=[1] * 4, taker_fee=5).metrics["verdict"] == "breaks even"
    assert backtest(market, positions=[1] * 4, taker_fee=0).metrics["verdict"] == "too little data"


def test_validation_claims_no_edge_without_a_fee():
    market = bids_market(np.tile([100, 100, 100, 110, 110, 110], 400) * 1, step_ms=10_000)
    settings = {"strategy.lookback": 4, "strategy.band": 0.5, "costs.latency": "0ms", "risk.trailing_stop": 0}
    verdicts = [leadline.validate(market, strategy="mean-reversion", settings=settings | fee) for fee in ({}, FREE)]
    assert [metrics["verdict"] for metrics in verdicts] == ["costs not given", "edge"]
    assert verdicts[0]["break_even"]["fee"] == pytest.approx(verdicts[0]["net_pnl"] / verdicts[0]["fills"], rel=0.6)


def test_positions_are_traded_as_given_unless_the_risk_rules_are_asked_for():
    market = bids_market([100] * 4, size=500)
    assert listed(backtest(market, positions=[100] * 4))[0] == (1, 100, 101)
    ruled = backtest(market, positions=[100] * 4, settings={"risk.enabled": True})
    assert listed(ruled)[0] == (1, 1, 101)
    assert any("The Kelly cap cut the size 4 times" in notice for notice in ruled.metrics["notices"])
    assert (
        listed(backtest(market, positions=[100] * 4, settings={"risk.enabled": True, "risk.kelly": False}))[0][1] == 4
    )


def test_stored_settings_follow_the_switch_for_the_risk_rules(tmp_path):
    market, positions = bids_market([100] * 4, size=500), [100] * 4
    for enabled, lots in (True, 100), (False, 1):
        backtest(market, positions=positions, out=tmp_path, force=True, settings={"risk.enabled": enabled})
        again = backtest(
            market, positions=positions, config=tmp_path / "config.toml", settings={"risk.enabled": not enabled}
        )
        assert listed(again)[0][1] == lots


def test_paper_account_is_restored_with_the_rules_that_it_was_saved_under():
    def account(**risk):
        return leadline.paper(None, "random", tick_size=1, lot_size=1, settings={"strategy.size": 9, "risk": risk})

    restored, state = account(), account(enabled=True).save_state()
    restored.restore_state(state)
    assert restored.save_state() == state
    assert {order.qty for order in restored.replay(bids_market([100] * 900)).orders} <= {1, 2}
    with pytest.raises(LeadlineError, match="another strategy, instrument or setting"):
        account(enabled=False).restore_state(state)


@pytest.mark.parametrize(("sent", "cancel", "filled"), [(10.9, None, []), (10.0, None, [10.1]), (10.0, 10.5, [10.1])])
def test_trade_meets_the_orders_that_stood_at_its_own_time(tmp_path, sent, cancel, filled):
    quotes(range(30), [100] * 30).to_csv(tmp_path / "quotes.csv", index=False)
    (tmp_path / "trades.csv").write_text(f"ts,side,price,size\n{T0 + 10_100_000_000},sell,90,5\n")
    order = {"ts": [T0 + round(sent * NANO)], "side": "buy", "qty": 1, "type": "limit", "price": 95}
    order |= {"cancel_ts": T0 + round(cancel * NANO)} if cancel else {}
    fills = backtest(leadline.read(tmp_path), orders=pd.DataFrame(order)).fills
    assert [(ts - T0) / NANO for ts in fills["ts"].to_pylist()] == filled


def test_taker_on_snapshots_gets_the_next_ones_price_unless_that_showed_no_change():
    market = leadline.read(quotes([*range(0, 60, 3), 90], [100, *[105] * 19, 120]))
    orders = pd.DataFrame({"ts": T0 + np.array([0, 60]) * NANO, "side": "buy", "qty": 1, "type": "market"})
    assert (market.summary()["sampled"], backtest(market, orders=orders).fills["price"].to_pylist()) == (
        True,
        [106, 106],
    )


def test_post_only_order_on_snapshots_rests_at_once_and_is_picked_off():
    market = replace(book_market((0, {100: 5}, {101: 5}), (3000, {90: 5}, {91: 5})), sample_ns=4 * NANO)
    assert fills_of(market, (0, "buy", 1, "post_only", 100), (0, "sell", 1, "ioc", 100)) == [(3000, 1, 100)]


def test_book_of_every_change_is_not_taken_for_samples():
    seconds = np.random.default_rng(0).exponential(1, 500).cumsum()
    frame = quotes(np.zeros(500, int), [100] * 500).assign(ts=T0 + (seconds * NANO).astype(np.int64))
    assert not leadline.read(frame).summary()["sampled"]


def test_late_label_on_snapshots_starts_at_the_next_one():
    market = bids_market([100, 105, 105, 105], step_ms=3000)
    labels = [Labeller(replace(market, sample_ns=ns)).labels(range(1), [1, "4s"], 10**6) for ns in (0, 4 * NANO)]
    assert np.concatenate(labels).tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("symbol", ["SYM2", "KLBN3", "ES"])
def test_share_that_looks_like_a_future_has_the_multiplier_one(symbol):
    market = leadline.read(quotes(range(4), [100, 101, 102, 103], symbol=symbol))
    assert backtest(market, positions=[1] * 4, taker_fee=0.25).metrics["net_pnl"] == 1.5
