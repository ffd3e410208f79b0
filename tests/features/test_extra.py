"""A user's own features: joined with no look-ahead, learned in full, and at home everywhere."""

import numpy as np
import pandas as pd
import pytest
from own_features import hinted, later_move, random_walk
from sample_data import T0, write
from streaming import assert_agree, predicted, streamed, updates

import leadline
from leadline import LeadlineError
from leadline.data.market import NANO
from leadline.data.synthetic import write_dbn

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
SMALL = {"model.width": 16, "model.cell": 16, "model.head": 16, "model.context": 8}


def quotes(seconds, bids=None):
    bids = 100 + np.arange(len(seconds)) if bids is None else np.array(bids)
    table = {"ts": T0 + NANO * np.array(seconds), "segment": 0, "mid": 0, "bid": bids, "ask": bids + 1}
    return leadline.read(pd.DataFrame(table | {"bid_size": 1, "ask_size": 2}))


def joined(market, table, **options):
    return market.with_features(table, **options).features()["x"].to_pylist()


def test_row_is_known_from_its_time_on(tmp_path):
    market, table = (
        quotes([0, 1, 2, 2, 3, 9]),
        pd.DataFrame({"ts": T0 + np.array([1, 2 * NANO, 3 * NANO + 1]), "x": [5, 6.5, 7]}),
    )
    dated = table.set_index(pd.to_datetime(table["ts"]).rename(None))["x"]
    dated.to_csv(tmp_path / "a.csv"), table.to_parquet(tmp_path / "a.parquet")
    table.to_csv(tmp_path / "b.csv", sep=";", decimal=",", encoding="utf-8-sig")
    write(tmp_path / "titled.csv", "sep=,\nMy signals, daily\nDate,2024-03-01\n\n" + table.to_csv(index=False))
    with_open = table.rename(columns={"ts": "close_time"}).assign(open_time=T0)
    for source in table, dated, {"x": dated}, dated.rename_axis("known_at"), with_open, *tmp_path.iterdir():
        # Of two events at a row's time, the first may be earlier.
        assert joined(market, source) == [None, 5, 5, 6.5, 6.5, 7]
    assert joined(market, write(tmp_path / "c.csv", "x\ntrue\nFalse\nNA\n1e-12\n2\n3\n")) == [1, 0, None, 1e-12, 2, 3]


def test_rows_of_events_that_share_a_time_go_to_their_own_events():
    market = quotes([0, 1, 1, 1, 2, 2])
    table = pd.DataFrame({"ts": market.ts, "x": np.arange(6)})
    assert (joined(market, table), joined(market, table[2:])) == ([0, 1, 2, 3, 4, 5], [None, None, 2, 3, 4, 5])


def test_row_that_carries_a_bars_open_waits_for_its_close():
    bars = pd.DataFrame(
        {
            "time": pd.date_range("2024-03-01", periods=4, freq="h"),
            "open": 1,
            "high": 9,
            "low": 1,
            "close": [2, 3, 4, 5],
        }
    )
    assert joined(leadline.read(bars), bars.rename(columns={"close": "x"}), columns="x") == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        ({"ts": [T0 + 1, T0], "x": [1, 2]}, {}, "not in order: row 2"),
        ({"ts": [T0, T0], "x": [1, 2]}, {}, "more than one row at"),
        ({"ts": [T0 + 9 * NANO], "x": [1]}, {}, "and the market from"),
        ({"ts": [T0 - 99 * NANO, T0 - 98 * NANO], "x": [1, 2]}, {}, "and the market from"),
        (pd.DataFrame({"x": [1, 2, 3]}, index=[2, 0, 1]), {}, "index is out of order"),
        (pd.DataFrame({"x": [1, 2, 3]})[::-1], {}, "index is out of order"),
        ({"x": [1, 2]}, {}, "2 rows, and the market 3 events"),
        ({"x": [1, np.inf, 2]}, {}, "infinite"),
        ({"x": ["1", "high", "2"]}, {}, "'high' is not a number"),
        ({"spread": [1, 2, 3]}, {}, "one of Leadline's features"),
        ({"x": [1, 2, 3]}, {"signed": "y"}, "'y' is none of"),
        ({"x": [1, 2, 3]}, {"signed": "x", "unsigned": ["x"]}, "both"),
        ({"x": [1, 2, 3], "symbol": ["other"] * 3}, {}, "Keep only its rows"),
        (np.zeros(3), {}, "not as a ndarray"),
    ],
)
def test_bad_table_is_refused_with_its_cause(table, options, cause):
    with pytest.raises(LeadlineError, match=cause):
        quotes([0, 1, 2]).with_features(table, **options)


def test_bins_that_are_stamped_with_their_start_are_refused():
    market = random_walk(20_000)
    mid = pd.Series(market.mid, pd.to_datetime(market.ts), name="last")
    with pytest.raises(LeadlineError, match="start of their interval"):
        market.with_features(mid.resample("5s").last())
    assert market.with_features(mid.resample("5s", label="right").last()).extra_features == ("last",)
    with pytest.raises(LeadlineError, match="start of their interval"):
        leadline.backtest(market, forecasts=mid.resample("5s").last().diff().rename("expected_move_30"))


@pytest.mark.parametrize("minutes", [2, 5])
def test_means_over_minutes_are_refused_only_if_stamped_with_their_start(minutes):
    seconds = np.arange(20_000) * 6
    market = quotes(seconds, 5000 + np.random.default_rng(0).integers(-1, 2, len(seconds)).cumsum())
    mid = pd.Series(market.mid, pd.to_datetime(market.ts), name="x")
    with pytest.raises(LeadlineError, match="start of their interval"):
        market.with_features(mid.resample(f"{minutes}min").mean().diff())
    assert market.with_features(mid.resample(f"{minutes}min", label="right").mean().diff()).extra_features


def test_table_of_a_longer_market_serves_any_part_of_it_though_times_repeat():
    market = quotes([0, 0, 1, 1, 1, 2, 3, 3, 3, 4, 4])
    table = {"ts": market.ts, "x": np.arange(len(market))}
    for start, stop in (2, 9), (3, 7), (5, 8), (4, 11), (0, 4):
        assert joined(market[start:stop], table) == list(range(start, stop))


def test_csv_with_a_row_for_each_event_keeps_its_empty_rows_and_checks_its_index(tmp_path):
    market, path = quotes(range(4)), tmp_path / "x.csv"
    frame = pd.DataFrame({"x": [np.nan, 1, np.nan, 3], "y": [np.nan, 1, np.nan, np.nan]})
    for table, index in (frame, False), (frame, True), (frame["x"], True):
        table.to_csv(path, index=index)
        assert joined(market, path) == [None, 1, None, 3]
    frame.set_axis([0, 1, 0, 1]).to_csv(path)  # two days, joined
    assert market.with_features(path).extra_features == ("x", "y")
    frame.fillna(0)[::-1].to_csv(path)
    with pytest.raises(LeadlineError, match="index is out of order"):
        market.with_features(path)


@pytest.mark.parametrize(
    "above", ["Signals,,\n,,\n", "Signals of the day\n\n", "sep=,\n", "Signals,,\nSaved,2024-03-01,\n"]
)
@pytest.mark.parametrize(("index", "mark"), [(True, ","), (False, ","), (True, ";")])
def test_title_above_a_table_with_no_time_is_not_its_header(tmp_path, above, index, mark):
    frame = pd.DataFrame({"x": [np.nan, 0.5, 2], "5m": [1, np.nan, 3], "y": [np.nan, 1, 2]})
    text = above.replace(",", mark) + frame.to_csv(index=index, sep=mark, na_rep="nan")
    market = quotes(range(3)).with_features(write(tmp_path / "x.csv", text))
    assert market.features().select(market.extra_features).to_pandas().astype(float).equals(frame)


def test_row_of_words_under_the_header_never_takes_its_place(tmp_path):
    market = quotes(range(2))
    assert joined(market, write(tmp_path / "missing.csv", "x,y\nnan,nan\n1,2\n")) == [None, 1]
    with pytest.raises(LeadlineError, match="column x: 'ticks' is not a number"):
        market.with_features(write(tmp_path / "units.csv", "x,y\nticks,lots\n1,2\n3,4\n"))


def as_file(write_to, name):
    def saved(series, folder):
        write_to(series.to_frame(), folder / name)
        return folder / name

    return saved


@pytest.mark.parametrize("is_range", [True, False])
@pytest.mark.parametrize(
    "given",
    [
        lambda series, _: series,
        lambda series, _: series.to_frame(),
        lambda series, _: {"x": series},
        as_file(pd.DataFrame.to_csv, "x.csv"),
        as_file(pd.DataFrame.to_parquet, "x.parquet"),
    ],
)
def test_rows_with_no_time_must_start_at_the_markets_own_row(tmp_path, given, is_range):
    market = quotes(range(8))
    x = pd.Series(np.arange(8.0), range(8) if is_range else np.arange(8), name="x")
    for part, rows in (market[:-2], x[2:]), (market[1:-1], x[2:]), (quotes(range(6)), x[2:]):
        with pytest.raises(LeadlineError, match="index starts at 2, and the market at row"):
            part.with_features(given(rows, tmp_path))
    with pytest.raises(LeadlineError, match="index is out of order"):
        market.with_features(given(x[::-1], tmp_path))
    assert joined(market[2:], given(x[2:], tmp_path)) == [2, 3, 4, 5, 6, 7]
    for first in 0, 2, 3:  # as each of the three markets counts
        assert joined(market[1:][2:], given(x[first:][:5], tmp_path))[0] == first
    assert joined(leadline.read(market.to_pandas()[3:])[1:], given(x[4:], tmp_path)) == [4, 5, 6, 7]


def test_shifted_forecasts_and_positions_are_refused_too():
    market = random_walk(2000)
    moves = pd.Series(market.mid).diff(5).dropna()
    for given in {"forecasts": moves.rename("expected_move_5")}, {"positions": np.sign(moves)}:
        with pytest.raises(LeadlineError, match="index starts at 5"):
            leadline.backtest(market[:-5], **given)


@pytest.mark.parametrize("unit", [1, 10**3, 10**6, NANO])
def test_index_that_counts_time_must_start_at_the_markets_own_time(unit):
    market = quotes(range(8))
    x = pd.Series(np.arange(8.0), market.ts // unit)
    assert joined(market[2:], {"x": x.iloc[2:]}) == [2, 3, 4, 5, 6, 7]
    by_time, by_place = (leadline.backtest(market[2:], positions=p).fills for p in (x.iloc[2:], x.to_numpy()[2:]))
    assert len(by_time) and by_time == by_place
    with pytest.raises(LeadlineError, match="index starts at"):
        market[:-2].with_features({"x": x.iloc[2:]})
    with pytest.raises(LeadlineError, match="index starts at"):
        leadline.backtest(market[:-2], positions=x.iloc[2:])


def test_other_market_is_missing_once_its_data_has_ended():
    with pytest.warns(leadline.LeadlineWarning, match="missing for the last 6 events"):
        extended = quotes(range(10)).with_market(quotes(range(3)), "spot", delay=pd.Timedelta(0))
    assert extended.features()["spot.basis"].to_pylist() == [0, 0, 0, -1, *[None] * 6]


def test_live_features_may_be_given_by_name():
    market = random_walk(3000)
    noise = np.random.default_rng(0).normal(size=(2, len(market)))
    run = leadline.train(market.with_features({"a": noise[0], "b": noise[1]}), model="logistic", horizons=[10])
    update = int(market.ts[0]), [100.0], [5.0], [101.0], [3.0]
    by_place, by_name, swapped = (
        run.stream().step(*update, features=values).tolist()
        for values in ([3, -3], pd.Series({"b": -3, "a": 3}), [-3, 3])
    )
    assert by_place == by_name != swapped
    assert leadline.paper(run, "maker", maker_fee=0, taker_fee=0).step(*update, features={"b": -3, "a": 3}).orders


def test_markets_own_times_with_no_zone_are_not_moved_by_the_files_zone():
    table = quotes([0, 1, 2]).to_pandas().drop(columns="segment")
    market = leadline.read(table, settings={"data.timezone": "Asia/Shanghai"})
    with pytest.raises(LeadlineError, match="if they are UTC"):
        market.with_features(pd.Series([1, 2, 3], pd.to_datetime(market.ts), name="x"))


def test_events_of_one_time_do_not_see_each_other_through_a_second_market():
    market = quotes([0, 1, 1, 1])
    assert market.with_market(market, "same").features()["same.basis"].to_pylist() == [0, -1, -2, 0]


def test_leak_that_needs_two_columns_is_named():
    market = random_walk(20_000)
    level = market.mid + np.random.default_rng(0).normal(0, 1, len(market))
    market = market.with_features({"now": level, "later": level + later_move(market) * market.tick_size})
    metrics = leadline.train(market, model="logistic", horizons=[30], device="cpu").metrics
    assert "A combination of the extra features is a likely leak" in metrics["summary"]


def test_other_market_is_known_after_its_delay_and_not_after_its_end():
    market, other = quotes([0, 1, 2, 3, 4000], [100] * 5), quotes([1, 2], [110, 120])
    features = market.with_market(other, name="spot", delay="1s").features()
    assert features["spot.basis"].to_pylist() == [None, None, 10, 20, None]
    assert features["spot.mid_change"][3] == other.features()["mid_change"][1]
    with pytest.raises(LeadlineError, match="another name"):
        market.with_market(other, "spot").with_market(other, "spot")


@pytest.mark.parametrize(
    "leak",
    [
        lambda mid: mid.diff().shift(-1).fillna(0),
        lambda mid: mid.rolling(9, center=True, min_periods=1).mean(),
        lambda mid: (mid - mid.mean()).to_numpy(),
        lambda mid: mid.set_axis(pd.to_datetime(mid.index)).resample("1s").last(),
    ],
)
def test_check_causal_finds_a_glimpse_of_the_future(leak):
    market = random_walk(2000)
    leadline.check_causal(lambda market: market.to_pandas()["mid"].ewm(span=9).mean(), market)
    with pytest.raises(LeadlineError, match="looks ahead"):
        leadline.check_causal(lambda market: leak(market.to_pandas().set_index("ts")["mid"]), market)


@pytest.mark.parametrize("model", ["ssm-cfc", "lightgbm"])
def test_oracle_is_learned_and_named_and_is_no_use_once_stamped_when_known(model):
    market = random_walk(20_000)
    oracle, options = later_move(market), {"model": model, "horizons": [30], "steps": 20, "device": "cpu"}
    metrics = leadline.train(market.with_features({"oracle": oracle}), **options).metrics
    assert metrics["auc"]["30"] > 0.95 and next(iter(metrics["importance"])) == "oracle"
    assert "oracle is a likely leak" in metrics["summary"]
    metrics = leadline.train(market.with_features({"ts": market.ts[30:], "oracle": oracle[:-30]}), **options).metrics
    assert metrics["auc_interval"]["30"][0] < 0.5 < metrics["auc_interval"]["30"][1] and not metrics["leaks"]


@pytest.mark.parametrize("model", ["ssm-cfc", "lightgbm"])
def test_undeclared_column_is_learned_even_where_only_its_size_tells_the_direction(model):
    market = random_walk(20_000)
    column = np.where(later_move(market) > 0, 3, 1) * np.random.default_rng(0).choice([-1, 1], len(market))
    run = leadline.train(
        market.with_features({"x": column}),
        model=model,
        horizons=[30],
        settings={"model.width": 32, "model.cell": 32},
        device="cpu",
    )
    assert run.metrics["auc"]["30"] > 0.95


@pytest.mark.parametrize("model", ["logistic", "lightgbm", "ssm-cfc", "gru", "tft", "deeplob"])
def test_stored_run_streams_as_it_predicts_and_names_a_missing_feature(model, tmp_path, device):
    market = hinted()
    trained = leadline.train(market, tmp_path, model=model, horizons=[10, 30], steps=30, settings=SMALL, device=device)
    run, end = leadline.load(tmp_path, device=device), market[:200]
    assert run.metrics["auc"]["30"] > 0.7 and run.predict(end).equals(trained.predict(end))
    assert run.extra_features == run.stream().extra_features == ("hint", "weather")
    assert_agree(streamed(run.stream(), end), predicted(run, end))
    batch, values = run.stream_batch(1), [[column.values[199] for column in end.extra.values()]]
    batch.warm_up(0, end[:199])
    p_up = batch.step(*([part] for part in list(updates(end))[-1]), features=values)
    assert_agree(p_up.cpu()[0], predicted(run, end)[-1, :2])
    with pytest.raises(LeadlineError, match="lacks here: hint, weather"):
        run.predict(random_walk(100))
    with pytest.raises(LeadlineError, match="each of hint, weather"):
        run.stream().step(*next(updates(end)), features=[1])


def test_paper_account_with_features_equals_the_backtest():
    market, costs = hinted(noise=0.3), {"taker_fee": 0, "settings": {"strategy.threshold": -0.8}}
    run = leadline.train(market, model="logistic", horizons=[30], device="cpu")
    later = market[4500:]
    account, result = leadline.paper(run, **costs), leadline.backtest(later, run, **costs)
    account.replay(later), account.end_segment()
    assert account.net_pnl == result.metrics["net_pnl"] != 0
    assert "hint is a likely leak" in " ".join(result.metrics["notices"])
    with pytest.raises(LeadlineError, match="each of hint, weather"):
        leadline.paper(run, **costs).step(T0, [1], [1], [2], [1])


def test_agent_observes_the_features_and_its_run_needs_them(tmp_path):
    market = hinted()
    leadline.train_agent(market, tmp_path, steps=4, device="cpu")
    agent = leadline.load(tmp_path)
    assert "hint" in agent.observation_names and leadline.backtest(market, agent).metrics["events"] == 1500
    with pytest.raises(LeadlineError, match="lacks here: hint"):
        leadline.backtest(random_walk(), agent)


def test_walk_forward_carries_features_to_workers_and_resumes_only_with_the_same(tmp_path):
    market, options = hinted(noise=0.3), {"folds": 2, "seeds": 1, "steps": 3, "taker_fee": 0, "device": "cpu"}
    options["settings"] = SMALL | {"train.horizons": [30], "walk.warm": True}
    metrics = leadline.validate(market, tmp_path, workers=1, **options)
    assert min(fold["auc"]["30"] for fold in metrics["folds"]) > 0.9 and "likely leak" in " ".join(metrics["notices"])
    with pytest.raises(LeadlineError, match="other extra features"):
        leadline.validate(hinted(), tmp_path, resume=True, **options)


def test_commands_take_features_and_other_markets(tmp_path, cli):
    market = hinted()
    write_dbn(market, data := tmp_path / "a.dbn.zst"), write_dbn(random_walk(seed=1), tmp_path / "b.dbn.zst")
    market.features().to_pandas().to_csv(tmp_path / "own.csv")
    own = (
        "--features",
        tmp_path / "own.csv",
        "--feature-columns",
        "hint",
        "--with-market",
        f"b={tmp_path / 'b.dbn.zst'}",
    )
    status, out, _ = cli("train", data, "-o", run := tmp_path / "run", "--model", "logistic", "--horizons", "30", *own)
    assert status == 0 and "important features: hint" in out
    assert cli("backtest", data, "--run", run, "-o", tmp_path / "test", *own)[0] == 0
    assert "--with-market b=FILE" in cli("evaluate", run, data, *own[:4])[2]
