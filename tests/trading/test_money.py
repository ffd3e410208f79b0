"""Inverse contracts, funding, and quantities in the instrument's units, with values worked by hand."""

import json

import numpy as np
import pandas as pd
import pytest
from sample_data import T0, write
from simulating import backtest

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import DAY_NS, NANO

HOUR = 3600 * NANO
DUE = T0 // DAY_NS * DAY_NS + 16 * HOUR


def quotes(bids, start=DUE - 25 * NANO, step=10 * NANO, spread=1, size=1000, **columns):
    """Each book comes twice in a burst, so that they are not taken for samples."""
    ts = (start + step * np.arange(len(bids))).repeat(2) + np.tile([0, 1000], len(bids))
    bids, sizes = np.repeat(bids, 2), size + np.tile([0, size], len(bids))
    return pd.DataFrame({"ts": ts, "bid": bids, "bid_size": sizes, "ask": bids + spread, "ask_size": sizes, **columns})


def orders(*rows):
    """Market orders, as (seconds from the funding time, signed quantity)."""
    seconds, qty = np.array(rows).T
    side = np.where(qty > 0, "buy", "sell")
    return pd.DataFrame(
        {"ts": DUE + (seconds * NANO).astype(np.int64), "side": side, "qty": abs(qty), "type": "market"}
    )


LONG = orders((-20, 2), (20, -2))


@pytest.mark.parametrize(
    ("symbol", "venue", "size"),
    [
        ("BTCUSD_PERP", "", 100),
        ("ETHUSD_240329", "", 10),
        ("XBTUSD", "", 1),
        ("BTC-PERPETUAL", "deribit", 1),
        ("BTC-USD-SWAP", "okex-swap", 100),
        ("BTCUSD", "bybit", 1),
        ("BTCUSD", "bitstamp", None),
        ("BTCUSDT", "bybit", None),
        ("bitmex_XBTUSD", "", 1),
        ("deribit_BTC-PERPETUAL", "", 1),
        ("bybit_BTCUSD", "", 1),
        ("BTC/USD:BTC", "", 1),
        ("BNBUSD_PERP", "", 10),
        ("BTCBUSD_210129", "", None),
        ("XBTEUR", "", None),
    ],
)
def test_inverse_contract_is_known_by_its_symbol_and_venue(symbol, venue, size):
    market = leadline.read(quotes([39_999, 39_999, 45_000, 45_000, 50_000, 50_000], symbol=symbol, exchange=venue))
    metrics = backtest(market, orders=LONG).metrics
    expected = ("inverse", 2 * size * (1 / 40_000 - 1 / 50_000)) if size else ("linear", 20_000)
    assert (metrics["contract"], metrics["net_pnl"]) == (expected[0], pytest.approx(expected[1]))
    assert backtest(market, orders=LONG, contract="linear").metrics["net_pnl"] == 20_000


def test_inverse_contracts_money_is_in_the_coin():
    market = leadline.read(quotes([39_999, 39_999, 45_000, 45_000, 50_000, 50_000]))
    result = backtest(market, orders=LONG, contract="inverse", multiplier=100, taker_rate=0.001, taker_fee=1e-6)
    metrics = result.metrics
    assert result.fills["fee"].to_pylist() == pytest.approx([0.005 * 0.001 + 2e-6, 0.004 * 0.001 + 2e-6])
    assert [metrics[name] for name in ("gross_pnl", "turnover", "net_pnl")] == pytest.approx([0.001, 0.009, 0.000987])
    assert (metrics["equity"], result.equity["equity"][-1].as_py()) == pytest.approx((2.5, 2.500987))
    assert sum(metrics["pnl_parts"].values()) == pytest.approx(0.000987)
    assert metrics["break_even"] == pytest.approx({"fee": 0.00025, "rate": 1 / 9})
    with pytest.raises(LeadlineError, match="--multiplier"):
        backtest(market, orders=LONG, contract="inverse", taker_fee=1e-6)


def test_inverse_contracts_margin_is_in_the_coin():
    market = leadline.read(quotes([39_999.5] * 6, symbol="BTCUSD_PERP"))
    rules = {"risk.equity": 0.0101, "risk.margin": 0.1}  # a contract is worth 0.0025
    assert backtest(market, positions=[900] * 12, settings=rules).fills["qty"][0].as_py() == 40


def test_definition_that_settles_in_the_coin_is_inverse():
    fields = {"raw_symbol": "ABC", "min_price_increment": 0.5, "unit_of_measure_qty": 25.0, "unit_of_measure": "USD"}
    definition = pd.DataFrame([fields | {"currency": "USD", "settl_currency": "BTC"}])
    summary = leadline.read([quotes([100] * 3, symbol="ABC"), definition]).summary()
    assert (summary["contract"], summary["multiplier"]) == ("inverse", 25)


def test_paper_account_on_an_inverse_contract_equals_the_backtest():
    bids = 40_000 + np.cumsum(np.random.default_rng(0).integers(-50, 51, 300))
    due = DUE + 95 * NANO * np.arange(30)
    rates = pd.DataFrame({"ts": due, "next_funding_time": due, "funding_rate": 0.01})
    market = leadline.read([quotes(bids, symbol="XBTUSD"), rates])
    options = {"taker_rate": 1e-4, "settings": {"strategy.lookback": 7, "risk.enabled": True}, "multiplier": 1}
    with pytest.raises(LeadlineError, match='contract="inverse"'):
        leadline.paper(None, "momentum", tick_size=1, lot_size=1, **options).replay(market)
    accounts = [leadline.paper(None, "momentum", tick_size=1, lot_size=1, contract="inverse", **options) for _ in "ab"]
    accounts[0].replay(market)
    accounts[1].restore_state(accounts[0].save_state())
    accounts[1].end_segment()
    metrics = backtest(market, strategy="momentum", **options).metrics
    assert metrics["funding"] and (accounts[1].net_pnl, accounts[1].funding) == (metrics["net_pnl"], metrics["funding"])


def tardis_ticker():
    header = "exchange,symbol,timestamp,local_timestamp,funding_timestamp,funding_rate,open_interest,mark_price\n"
    rows = [
        (-9, "", "", 1),
        (-8, DUE, 0.005, 90),
        (-1, DUE, 0.001, 110),
        (1, DUE, 0.007, 1),
        (2, DUE + 8 * HOUR, 0.007, 1),
    ]
    rows = [((DUE + seconds * NANO) // 1000, due and due // 1000, *rest) for seconds, due, *rest in rows]
    return header + "".join(f"binance-futures,BTCUSDT,{us},{us},{due},{r},5,{mark}\n" for us, due, r, mark in rows)


def lines(*messages):
    return "".join(json.dumps(message) + "\n" for message in messages)


MS = DUE // 10**6
MARK = {"e": "markPriceUpdate", "s": "BTCUSDT", "p": "110", "T": MS}
TICKER = {"topic": "tickers.BTCUSDT", "ts": MS - 1000}
OKX = {"arg": {"channel": "funding-rate", "instId": "BTCUSDT"}}


@pytest.mark.parametrize(
    ("name", "content", "mark"),
    [
        ("binance-futures_derivative_ticker_2024-03-01_BTCUSDT.csv", tardis_ticker(), 110),
        (
            "BTCUSDT-fundingRate-2024-03.zip",
            f"calc_time,funding_interval_hours,last_funding_rate\n{MS + 3},8,0.001\n",
            100.5,
        ),
        (
            "history.csv",
            f"symbol,fundingTime,fundingRate,markPrice\nBTCUSDT,{MS},0.001,110\nETHUSDT,{MS},0.02,9\n",
            110,
        ),
        ("funding.csv", "time,Funding Rate (%)\n2024-03-01T16:00:02Z,0.1\n2024-03-01T16:00:03Z,0.1\n", 100.5),
        (
            "a.csv",
            "Time,Contracts,Funding Rate\n2024-03-01 16:00,BTCUSDT Perpetual,0.1%\n2024-03-01 16:00,X,1%\n",
            100.5,
        ),
        ("rates.csv", "timestamp,fundingRate,relativeFundingRate\n2024-03-01 16:00,0.05,0.001\n", 100.5),
        ("rates.csv", f"ts,next_funding_time,funding_rate,mark_price\n{MS - 600_000},{MS},0.001,7\n", 100.5),
        ("funding.csv", "time,rate\n2024-03-01T16:00:00Z,0.001\n", 100.5),
        ("BTCUSDT-8h-funding_rate.csv", "date,open,high,low,close,volume\n2024-03-01 16:00,0.001,0,0,0,0\n", 100.5),
        ("a.jsonl", lines(MARK | {"E": MS - 3000, "r": "0.005"}, [MARK | {"E": MS - 1000, "r": "0.001"}]), 110),
        (
            "b.jsonl",
            lines(
                TICKER | {"data": {"symbol": "BTCUSDT", "fundingRate": "0.001", "nextFundingTime": str(MS)}},
                TICKER | {"data": {"symbol": "BTCUSDT", "markPrice": "110"}},
            ),
            110,
        ),
        (
            "c.jsonl",
            lines(OKX | {"data": [{"instId": "BTCUSDT", "fundingRate": "0.001", "fundingTime": str(MS)}]}),
            100.5,
        ),
    ],
)
def test_long_pays_the_last_rate_before_the_funding_time_on_the_mark_price(tmp_path, name, content, mark):
    quotes([100] * 6, symbol="BTCUSDT").to_csv(tmp_path / "book.csv", index=False)
    write(tmp_path / name, content)
    result = backtest(leadline.read(tmp_path), orders=LONG)
    metrics, paid = result.metrics, 2 * mark * 0.001
    assert [metrics[name] for name in ("funding", "gross_pnl", "net_pnl")] == pytest.approx([paid, -2, -2 - paid])
    assert (result.equity["equity"][-1].as_py(), metrics["pnl_parts"]["funding"]) == pytest.approx(
        (99_998 - paid, -paid)
    )


@pytest.mark.parametrize(
    ("trades", "paid"),
    [([(-20, -3)], -3), ([(-20, 3), (-0.5, -3)], 0), ([(0.5, 3)], 0), ([(-0.5, 3), (0.5, -3)], 3)],
)
def test_funding_falls_on_the_position_at_its_own_time(trades, paid):
    market = leadline.read([quotes([99.5] * 6), pd.DataFrame({"ts": [DUE], "funding_rate": [0.01]})])
    assert backtest(market, orders=orders(*trades)).metrics["funding"] == pytest.approx(paid)


def test_funding_is_paid_over_a_break_on_bars_and_by_the_baselines():
    funding = pd.DataFrame({"ts": [DUE, DUE + 8 * HOUR, DUE + 16 * HOUR], "funding_rate": [0.01, 0.02, -0.04]})
    book = pd.concat([quotes([99.5] * 2), quotes([99.5] * 2, start=DUE + 9 * HOUR)])
    metrics = backtest(leadline.read([book, funding]), positions=[1] * 8).metrics
    assert (metrics["funding"], metrics["baselines"]["buy_and_hold"]["net_pnl"]) == pytest.approx((3, -4))
    days = pd.DataFrame(
        {"close_time": DUE + DAY_NS * np.arange(-2, 3), "open": 100, "high": 101, "low": 99, "close": 100}
    )
    assert backtest(leadline.read([days, funding]), positions=[1] * 5).metrics["funding"] == pytest.approx(-1)


def test_inverse_contracts_funding_is_in_the_coin_and_deribits_accrues():
    ts = DUE + 10 * NANO * np.arange(-60, 60)
    ticker = pd.DataFrame(
        {"local_timestamp": ts, "funding_timestamp": None, "funding_rate": 0.0048, "mark_price": 100.0}
    )
    names = {"symbol": "BTC-PERPETUAL", "exchange": "deribit"}
    market = leadline.read([quotes([100] * 40, start=DUE - 200 * NANO, **names), ticker.assign(**names)])
    three_minutes = orders((-90, 500), (90, -500))
    assert backtest(market, orders=three_minutes).metrics["funding"] == pytest.approx(5 * 0.0048 * 3 / 480)


def test_spot_pays_no_funding_and_a_perpetual_without_rates_says_so():
    funding = pd.DataFrame({"ts": [DUE], "funding_rate": [0.01], "symbol": "BTCUSDT"})
    spot, perpetual = (quotes([100] * 6, symbol="BTCUSDT", exchange=venue) for venue in ("binance", "binance-futures"))
    for source, funded, warned in (
        (spot, False, False),
        ([spot, funding], False, True),
        ([spot, funding.assign(exchange="binance")], True, False),
        ([perpetual, funding.assign(symbol="btc/usdt:usdt", exchange="binance")], True, False),
        (quotes([100] * 6, funding_rate=0.01), False, True),
        (perpetual, False, True),
        ([perpetual, funding], True, False),
    ):
        metrics = backtest(leadline.read(source), orders=LONG).metrics
        assert (bool(metrics["funding"]), "no rate" in " ".join(metrics["notices"])) == (funded, warned)


def test_rates_in_percent_or_by_the_second_are_not_taken_for_payments():
    with pytest.raises(LeadlineError, match=r"0\.0001 for 0\.01%"):
        leadline.read([quotes([100] * 6), pd.DataFrame({"ts": [DUE], "funding_rate": [0.5]})])
    with pytest.warns(LeadlineWarning, match="next_funding_time"):
        market = leadline.read(
            [quotes([100] * 6), pd.DataFrame({"ts": DUE + NANO * np.arange(99), "funding_rate": 0.01})]
        )
    assert not market.summary()["funding_payments"]


@pytest.mark.parametrize("columns", [{"funding_rate": np.arange(48) // 8 * 1e-4}, {"funding_interval_hours": 8}])
def test_resampled_rates_are_not_paid_each_hour(columns):
    rates = pd.DataFrame({"ts": DUE + HOUR * np.arange(-3, 45), "funding_rate": 0.01} | columns)
    with pytest.warns(LeadlineWarning, match="more rows than there are payments"):
        market = leadline.read([quotes([100] * 6), rates])
    assert "no funding was paid" in " ".join(backtest(market, orders=LONG).metrics["notices"])


@pytest.mark.parametrize(("columns", "cause"), [({}, "two rates"), ({"exchange": ["okx", "bybit"]}, "several venues")])
def test_rates_that_disagree_are_refused(columns, cause):
    with pytest.raises(LeadlineError, match=cause):
        leadline.read([quotes([100] * 6), pd.DataFrame({"ts": DUE, "funding_rate": [0.01, 0.02], **columns})])


def test_rates_may_be_a_series_beside_mapped_prices_and_an_accounts_payments_are_no_rates():
    book = quotes([99.5] * 6).rename(columns={"ts": "when"})
    rates = pd.Series([0.01], pd.to_datetime([DUE]), name="funding_rate")
    market = leadline.read([book, rates], settings={"columns.time": "when"})
    assert backtest(market, orders=LONG).metrics["funding"] == pytest.approx(2)
    own = pd.DataFrame({"ts": [DUE], "funding": [-0.05], "fee": 0})
    assert not leadline.read([quotes([100] * 6), own]).summary()["funding_payments"]


@pytest.mark.parametrize(("symbol", "venue"), [("BTC-USDT-SWAP", ""), ("ETHUSD", "bitmex"), ("ETH/USD:ETH", "")])
def test_crypto_contract_of_unknown_size_is_refused_a_fee_in_money(symbol, venue):
    with pytest.raises(LeadlineError, match="--multiplier"):
        backtest(leadline.read(quotes([100] * 6, symbol=symbol, exchange=venue)), orders=LONG, taker_fee=0.01)


def test_validation_of_an_inverse_contract_gives_its_break_even_rate_and_funding():
    bids = 40_000 + np.arange(3000) // 4
    rates = pd.DataFrame({"ts": DUE + HOUR * np.arange(9), "funding_rate": 1e-4})
    market = leadline.read([quotes(bids, symbol="BTCUSD_PERP"), rates])
    with pytest.warns(LeadlineWarning):
        metrics = leadline.validate(market, strategy="momentum", folds=2, settings={"strategy.lookback": 10})
    assert metrics["funding"] > 0
    assert metrics["break_even"]["rate"] == pytest.approx(metrics["break_even"]["fee"] / (100 / 40_400), rel=0.02)


def test_hours_close_a_position_on_bars_each_day():
    ts = DUE + HOUR * np.arange(1, 72)
    price = 100 + np.arange(71)
    bars = pd.DataFrame({"close_time": ts, "open": price, "high": price + 1, "low": price - 1, "close": price + 1})
    market = leadline.read(bars, hours="09:30-16:30")
    fills = backtest(market, positions=[1] * len(market)).fills.to_pandas()
    assert (len(market.segment_starts), (fills["ts"][fills["side"] == "sell"] - DUE).tolist()) == (
        1,
        [DAY_NS, 2 * DAY_NS, 3 * DAY_NS - HOUR],
    )
    options = {"taker_fee": 0, "multiplier": 1, "settings": {"strategy.lookback": 2}}
    account = leadline.paper(None, "random", tick_size=1, lot_size=1, bars=True, **options)
    account.replay(market), account.end_segment()
    assert account.net_pnl == backtest(market, strategy="random", **options).metrics["net_pnl"] != 0


def test_paper_account_settles_funding_on_its_position():
    account = leadline.paper(
        None, "momentum", tick_size=1, lot_size=1, taker_fee=0, multiplier=1, settings={"strategy.lookback": 2}
    )
    account.replay(leadline.read(quotes([100, 100, 100, 110, 120, 130])))
    before = account.net_pnl
    account.settle_funding(0.01, mark_price=200)
    assert (account.position, account.funding, account.net_pnl) == (1, 2, before - 2)


@pytest.mark.parametrize(
    ("size", "limit", "traded"), [(0.5, "off", 0.5), ("3 lots", "off", 0.003), (2, 0.25, 0.25), (2, "7 lots", 0.007)]
)
def test_sizes_and_limits_are_in_the_instruments_units_unless_they_say_lots(size, limit, traded):
    market = leadline.read(quotes([100, 100, 100, 110, 120, 130], size=9.001))
    settings = {"strategy.lookback": 2, "strategy.size": size, "risk.position_limit": limit}
    assert backtest(market, strategy="momentum", settings=settings).fills["qty"][0].as_py() == traded


def test_sweep_and_study_take_quantities_in_units_or_in_lots():
    bids = 1000 + np.cumsum(np.random.default_rng(0).integers(-3, 4, 600))
    market = leadline.read(quotes(bids, size=9.001))
    for axis, values in ("0.5:1.5:3", [0.5, 1, 1.5]), ("1 lot:5 lots:3", ["1 lot", "3 lots", "5 lots"]):
        assert backtest(market, strategy="random", sweep={"size": axis}).sweep["strategy.size"].to_pylist() == values
    space = {"space.size": {"low": "2 lots", "high": "9 lots"}, "tune.default_space": False, "costs.taker_fee": 0}
    with pytest.warns(LeadlineWarning):
        study = leadline.tune(market, strategy="momentum", trials=3, settings=space)
    assert study["best_settings"]["strategy.size"] == f"{study['best']['settings']['strategy.size']} lots"


def test_sizes_that_a_release_stored_still_count_lots(tmp_path):
    market = leadline.read(quotes([100, 100, 100, 110, 120, 130], size=9.001, symbol="XBTUSD"))
    stored = "[strategy]\nname = 'momentum'\nlookback = 2\nsize = 5\n[risk]\nposition_limit = 3\nkelly = false\n"
    config = write(tmp_path / "config.toml", f"format_version = 1\n{stored}[costs]\nlinear = true\n")
    result = backtest(market, config=config)
    assert (result.fills["qty"][0].as_py(), result.metrics["contract"]) == (0.003, "linear")


def test_study_keeps_the_unit_that_it_searched(tmp_path):
    market = leadline.read(quotes(1000 + np.cumsum(np.random.default_rng(0).integers(-3, 4, 600)), size=9.001))
    stored = write(tmp_path / "old.toml", "format_version = 1\n[space]\nstrategy.size = {low = 2, high = 9}\n")
    options = {"strategy": "momentum", "trials": 2, "out": tmp_path / "study"}
    with pytest.warns(LeadlineWarning):
        assert "lots" in leadline.tune(market, config=stored, **options)["best_settings"]["strategy.size"]
    with pytest.raises(LeadlineError, match=r"searched strategy\.size in lots"):
        leadline.tune(market, resume=True, settings={"space.strategy.size": {"low": 2, "high": 9}}, **options)
