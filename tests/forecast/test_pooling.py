"""One model for several instruments."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from forecasting import assert_same_run, fixed_factors, interrupt_at
from sample_data import TINY, TINY_FLAGS, with_other_future
from sklearn.linear_model import Ridge
from streaming import assert_agree, predicted, streamed, updates

import leadline
from leadline import LeadlineError
from leadline.data.clock import parse_time_ns
from leadline.data.config import SplitConfig
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market
from leadline.forecast import pooling
from leadline.training import loop

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
LEARNING = {"horizons": [5, 30], "steps": 60, "settings": TINY}
FEES = {"maker_fee": 0, "taker_fee": 0, "multiplier": 1}


def instrument(symbol, events=8000, seed=0, tick_nanos=250_000_000, pace=1):
    market = synthetic_market(events, seed=seed)
    ts = market.ts[0] + (market.ts - market.ts[0]) * pace
    tape = replace(market.tape, price_nanos=market.tape.price_nanos // market.instrument.tick_nanos * tick_nanos)
    own = replace(market.instrument, symbol=symbol, tick_nanos=tick_nanos)
    return leadline.Market.of(replace(market, instrument=own, ts=ts, tape=tape))


@pytest.fixture(scope="module")
def markets():
    return [instrument("A"), instrument("B", 4000, seed=1, tick_nanos=10_000_000, pace=2)]


@pytest.fixture(scope="module")
def folder(markets, tmp_path_factory):
    with fixed_factors(1.0):
        leadline.train(markets, out := tmp_path_factory.mktemp("pooled"), device="cpu", **LEARNING)
    return out


@pytest.fixture
def model(folder, device):
    return leadline.load(folder, device=device)


def test_each_instrument_and_all_together_are_scored_on_one_period(model, markets, folder):
    metrics, parts = model.metrics, model.metrics["parts"]
    assert model.symbols == tuple(metrics["instruments"]) == ("A", "B")
    assert parts["training"]["end"] < parts["validation"]["start"] and parts["validation"]["end"] < metrics["start"]
    assert metrics["events"] == sum(own["events"] for own in metrics["instruments"].values()) == 3000
    for market in markets:
        again, stored = model.evaluate(market), metrics["instruments"][market.symbol]
        assert again["events"] == stored["events"] and again["auc"] == pytest.approx(stored["auc"], abs=1e-4)
    each = [own["auc"]["5"] for own in metrics["instruments"].values()]
    assert min(each) - 0.02 < metrics["auc"]["5"] < max(each) + 0.02 and metrics["ic_interval"]["5"]
    assert "Each instrument" in (folder / "report.html").read_text()


def test_one_instruments_test_part_changes_no_weight(markets, folder, tmp_path):
    start = int(np.searchsorted(markets[1].ts, parse_time_ns(leadline.load(folder).metrics["start"])))
    other = with_other_future(markets[1], instrument("B", 4000, seed=9, tick_nanos=10_000_000, pace=2), start)
    with fixed_factors(1.0):
        leadline.train([markets[0], replace(other, ts=markets[1].ts)], tmp_path, device="cpu", **LEARNING)
    assert (tmp_path / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()


def test_cuts_between_days_fall_at_midnight_even_if_the_sample_misses_the_days_first_event(monkeypatch):
    monkeypatch.setattr(pooling, "_SAMPLED_EVENTS", 700)
    market, events = instrument("A"), np.arange(8000)
    daily = replace(market, ts=events // 400 * DAY_NS + events % 400 * 10**9)
    assert [split.cuts for split in pooling.common_splits([daily] * 2, SplitConfig())] == [(4800, 6000)] * 2


def test_instrument_that_it_never_saw_is_scored_and_traded_only_after_the_period_that_it_learned_from(model):
    stranger = instrument("C", seed=2, tick_nanos=10**9)
    first = int(np.searchsorted(stranger.ts, parse_time_ns(model.metrics["start"])))
    assert model.evaluate(stranger)["seen_events"] == first > 5000
    assert np.count_nonzero(model.predict(stranger)["in_sample"]) == first
    traded = leadline.backtest(stranger, model, strategy="maker", **FEES).metrics
    assert traded["events"] == len(stranger) - first and "learned from A, B, and trades C" in str(traded["notices"])
    with pytest.raises(LeadlineError, match="other instruments at the time"):
        model.evaluate(stranger[:4000])


def test_stream_and_paper_account_take_the_named_instruments_tick(model, markets):
    market, stranger = markets[1][:300], instrument("C", 300, tick_nanos=10**9)
    assert_agree(streamed(model.stream(symbol="B"), market), predicted(model, market))
    assert_agree(streamed(model.stream(symbol="C", tick_size=1), stranger), predicted(model, stranger))
    for symbol in None, "C":
        with pytest.raises(LeadlineError, match=r"learned from A, B\. Name one of them"):
            model.stream(symbol=symbol)
    account = leadline.paper(model, "maker", symbol="B", **FEES)
    prices = [order.price for update in updates(market) for order in account.step(*update[:5])[0] if order.price]
    assert abs(np.median(prices) - market.mid[0]) < 1


def test_portfolio_trades_each_on_its_test_part(model, markets):
    traded = leadline.backtest(markets, model, strategy="maker", **FEES).metrics["instruments"]
    assert [own["events"] for own in traded.values()] == [
        own["events"] for own in model.metrics["instruments"].values()
    ]
    assert not any("learned from" in str(own["notices"]) for own in traded.values())


@pytest.mark.parametrize("name", ["logistic", "lightgbm", Ridge()], ids=["logistic", "lightgbm", "estimator"])
def test_each_instruments_own_feature_is_scaled_by_itself(markets, name):
    def with_pressure(market, scale):
        return market.with_features({"pressure": scale * (3 + market.features()["order_flow_mean_30"].to_numpy())})

    plain, rescaled = ([with_pressure(markets[0], 1), with_pressure(markets[1], scale)] for scale in (1, 1024))
    first, second = (leadline.train(own, model=name, horizons=[30], device="cpu") for own in (plain, rescaled))
    assert_agree(predicted(second, rescaled[1]), expected := predicted(first, plain[1]))
    assert_agree(streamed(second.stream(symbol="B"), rescaled[1][:200]), expected[:200])
    batch = second.stream_batch(2, symbol=["A", "B"])
    books = zip(*(next(updates(market)) for market in rescaled), strict=True)
    p_up = batch.step(*map(np.array, books), features=[market.extra["pressure"].values[:1] for market in rescaled])
    assert_agree(p_up[:, 0], [predicted(second, market)[0, 0] for market in rescaled])


def test_expected_move_follows_each_instruments_volatility():
    calm = instrument("calm", 40_000)
    wild = instrument("wild", 40_000, seed=1)
    wild = replace(wild, values=wild.values * [[10], [1], [10], [1]])
    wild.values[::7, 0, 9] -= 1  # or the tick would be taken for ten times as large
    model = leadline.train([calm, wild], model="logistic", horizons=[30], device="cpu")
    sizes = [model.predict(market)["expected_move_30"].to_numpy().std() for market in (calm, wild)]
    assert 5 < sizes[1] / sizes[0] < 15


def test_interrupted_run_resumes_to_the_same_result_and_only_on_the_same_instruments(
    markets, tmp_path, monkeypatch, device
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_STEPS_PER_SYNC", {device: 1})
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        interrupt_at(patch, 25)
        leadline.train(markets, tmp_path / "stopped", device=device, **LEARNING)
    with pytest.raises(LeadlineError, match="other data"):
        leadline.train(markets[0], tmp_path / "stopped", resume=True, device=device)
    leadline.train(markets, tmp_path / "stopped", resume=True, device=device)
    leadline.train(markets, tmp_path / "alone", device=device, **LEARNING)
    assert_same_run(tmp_path / "stopped", tmp_path / "alone")


def test_markets_that_cannot_share_a_model_are_named(markets):
    first, second = markets
    for given, cause in [
        ([], "empty"),
        ([first, first], "2 of the markets are A"),
        ([first, "B.csv"], "A market is needed"),
        ([first, second.with_features({"x": np.arange(4000.0)})], "A and B: their extra features differ"),
        ([first, second[:1000]], "leaves B under 100 events in the validation part"),
    ]:
        with pytest.raises(LeadlineError, match=cause):
            leadline.train(given, model="logistic")


def test_command_trains_on_the_symbols_of_one_file_and_prints_each(markets, cli, tmp_path):
    frames = [market.to_pandas().assign(symbol=market.symbol) for market in markets]
    pd.concat(frames).sort_values("ts", kind="stable").to_parquet(file := tmp_path / "both.parquet")
    command = "train", file, "--symbols", "all", "-o", tmp_path / "run", "--steps", 20, "--device", "cpu", *TINY_FLAGS
    status, out, _ = cli(*command)
    assert status == 0 and "best baseline" in out and "\nB  " in out
    assert cli(*command, "--resume")[0] == 0
    assert "several instruments" in cli("evaluate", tmp_path / "run", file)[2]
    scores = json.loads(cli("evaluate", tmp_path / "run", file, "--symbol", "B", "--json", "--device", "cpu")[1])
    assert scores["auc"] == leadline.load(tmp_path / "run").metrics["instruments"]["B"]["auc"]


def test_pooled_walk_trains_once_a_fold_before_every_instruments_test_part(markets, tmp_path, monkeypatch):
    from leadline.forecast import job

    train, ends = job.train_forecaster, []

    def recording(*arguments, **options):
        ends.append((model := train(*arguments, **options)).metrics["parts"]["validation"]["end"])
        return model

    monkeypatch.setattr(job, "train_forecaster", recording)
    walk = {"pooled": True, "model": "logistic", "folds": 2, "device": "cpu", "settings": {"train.horizons": 5}, **FEES}
    metrics = leadline.validate(markets, tmp_path, **walk)
    assert len(ends) == 2 and list(metrics["instruments"]) == ["A", "B"]
    for own in metrics["instruments"].values():
        assert all(end < fold["test"]["start"] for end, fold in zip(ends, own["folds"], strict=True))
    with pytest.raises(LeadlineError, match="several instruments"):
        leadline.validate(markets[0], **walk)
