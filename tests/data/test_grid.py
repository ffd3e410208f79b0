"""The real tick is found under float noise, or asked for; locked books and quotes with no sizes never flatter."""

import numpy as np
import pandas as pd
import pytest
from sample_data import T0, TINY, assert_same_events, random_bars

import leadline
from leadline import LeadlineError
from leadline.data.market import NANO

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
COSTS = {"multiplier": 1, "taker_fee": 0.001, "maker_fee": 0.001}
OHLC = ["open", "high", "low", "close"]


def bars(tick=0.01, count=400):
    frame = pd.DataFrame(random_bars(count), columns=["close_time", *OHLC, "volume"])
    frame["close_time"] = T0 + frame["close_time"] * 60 * NANO
    frame[OHLC] = (frame[OHLC] * tick).round(9)
    return frame


def quotes(count=400, tick=0.01, seed=0):
    rng = np.random.default_rng(seed)
    bid = 5000 + rng.integers(-1, 2, count).cumsum()
    sizes = {name: rng.integers(1, 99, count) for name in ("bid_size", "ask_size")}
    return pd.DataFrame({"time": T0 + np.arange(count) * NANO, "bid": bid * tick, "ask": (bid + 1) * tick, **sizes})


@pytest.mark.parametrize("tick", [0.01, 0.25, 1 / 64, 0.00001, 0.1])
@pytest.mark.parametrize("make", [bars, quotes])
def test_prices_that_went_through_float32_read_as_the_clean_ones(make, tick):
    clean = make(tick=tick)
    prices = [name for name in (*OHLC, "bid", "ask") if name in clean]
    noisy = clean.astype(dict.fromkeys(prices, "float32")).astype(dict.fromkeys(prices, "float64"))
    assert leadline.read(clean).tick_size == tick
    assert_same_events(leadline.read(noisy), leadline.read(clean))


@pytest.mark.parametrize("decimals", [4, 6, 12])
def test_adjusted_prices_can_be_forecast_but_trade_only_with_a_given_tick(decimals):
    frame = bars(0.1)
    frame[OHLC] = frame[OHLC].mul(np.repeat([0.973187, 0.981273, 0.99113, 0.996731], 100), axis=0).round(decimals)
    market = leadline.read(frame)
    assert market.summary()["spread_ticks"] == 0
    for trade in leadline.backtest, leadline.validate:
        with pytest.raises(LeadlineError, match=r"no grid.*tick.size"):
            trade(market, strategy="momentum", settings={f"costs.{name}": value for name, value in COSTS.items()})
    assert leadline.read(frame, tick_size=0.1).tick_size == 0.1


def test_bars_from_before_a_large_split_keep_their_ranges_and_pay_the_real_spread():
    frame = bars()
    frame.loc[:199, OHLC] /= 64
    market = leadline.read(frame, tick_size=0.01)
    assert market.tick_size < 0.01 == pytest.approx(market.tick_size * market.instrument.spread_ticks)
    order = pd.DataFrame({"ts": [market.ts[300]], "side": "buy", "qty": 1, "type": "market"})
    fill = leadline.backtest(market, orders=order, **COSTS).fills.to_pylist()[0]
    assert fill["price"] == pytest.approx(frame["open"][301] + 0.005)


def test_wrong_tick_is_refused_with_the_right_one():
    with pytest.raises(LeadlineError, match=r"grid of 0\.01\."):
        leadline.read(quotes(), tick_size=0.25)


def test_few_locked_books_are_counted_apart_from_crossed_ones():
    frame = quotes()
    frame.loc[[10, 20, 30], "ask"] = frame["bid"]
    frame.loc[[40, 50], "ask"] = frame["bid"] - 0.01
    assert leadline.read(frame).dropped == {"locked": 3, "crossed": 2}


def test_books_that_rounding_locked_are_kept_and_cost_more_than_a_tick():
    frame = quotes()
    frame.loc[1::2, "ask"] = frame["bid"]
    market = leadline.read(frame)
    assert (len(market), market.counts["widened_locked_books"], market.mid[1]) == (400, 200, frame["bid"][1])
    order = pd.DataFrame({"ts": [market.ts[1] + 1], "side": "buy", "qty": 1, "type": "market"})
    result = leadline.backtest(market, orders=order, **COSTS)
    assert result.fills["price"][0].as_py() == pytest.approx(frame["bid"][1] + 0.01)


def test_file_that_is_mostly_faulty_is_refused_with_the_cause_and_the_advice_works():
    frame = quotes()
    frame.loc[100:, ["bid", "ask"]] = frame.loc[100:, ["ask", "bid"]].to_numpy(copy=True)
    with pytest.raises(LeadlineError, match=r"75% of the data would be dropped, mostly as crossed.*data\.max_dropped"):
        leadline.read(frame)
    assert len(leadline.read(frame, settings={"data.max_dropped": 1})) == 100


def test_quotes_with_no_sizes_say_so_in_scores_and_fills_and_stream_as_they_predict():
    frame = quotes(4000)
    market = leadline.read(frame[["time", "bid", "ask"]])
    model = leadline.train(market, horizons=[5], steps=5, device="cpu", settings=TINY)
    assert "no sizes" in model.metrics["summary"]
    stream, expected = model.stream(), model.predict(market)["p_up_5"].to_numpy()
    live = [stream.step(row.time, [row.bid], [7.0], [row.ask], [3.0])[0] for row in frame[:50].itertuples()]
    assert live == pytest.approx(expected[:50], abs=1e-5)
    with pytest.raises(LeadlineError, match="learned from quotes without sizes"):
        model.predict(leadline.read(frame))

    result = leadline.backtest(market, strategy="maker", **COSTS)
    assert any("no sizes" in notice for notice in result.metrics["notices"])
    account = leadline.paper(strategy="maker", tick_size=0.01, lot_size=1, **COSTS)
    fills = account.replay(market).fills + account.end_segment().fills
    assert [fill._asdict() for fill in fills] == result.fills.select(fills[0]._fields).to_pylist()


def test_real_books_that_rounding_locked_are_kept(real):
    summary = leadline.read(real("standx")).summary()
    assert summary["counts"]["widened_locked_books"] > 1000 and "crossed" not in summary["dropped"]


def test_each_tickers_tick_is_its_own_beside_adj_close():
    frames = [bars(tick).assign(ticker=name) for name, tick in (("ES", 0.25), ("P", 0.0001))]
    frame = pd.concat([part.assign(adj_close=part["close"] * np.repeat([0.9, 1], 200)) for part in frames])
    assert [leadline.read(frame, symbol=name).tick_size for name in ("ES", "P")] == [0.25, 0.0001]


def test_costs_count_in_todays_tick_where_older_prices_were_divided_for_a_split():
    frame = bars(count=800)
    frame.loc[:499, OHLC] = ((frame.loc[:499, OHLC] + 950) / 20).round(9)
    market = leadline.read(frame)
    order = pd.DataFrame({"ts": [market.ts[700]], "side": "buy", "qty": 1, "type": "market"})
    fill = leadline.backtest(market, orders=order, **COSTS).fills["price"][0].as_py()
    assert market.tick_size < 0.01
    assert fill == pytest.approx(frame["open"][701] + 0.005)
