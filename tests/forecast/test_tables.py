"""A table of forecasts goes wherever a run goes, and scores come in ticks."""

import json

import numpy as np
import pandas as pd
import pyarrow.feather
import pyarrow.parquet
import pytest
from own_features import later_move, random_walk
from scipy.signal import lfilter
from scipy.stats import spearmanr

import leadline
from leadline import LeadlineError
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features.labels import Labeller
from leadline.forecast.scoring.ic import LaterMoves

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
FREE = {"maker_fee": 0, "taker_fee": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    write_dbn(synthetic_market(20_000), folder / "a.dbn.zst")
    run = leadline.train(
        market := leadline.read(folder / "a.dbn.zst"), folder / "run", model="logistic", horizons=[10, 30], device="cpu"
    )
    pyarrow.parquet.write_table(run.predict(market), folder / "run.parquet")
    return folder


@pytest.fixture(scope="module")
def market(folder):
    return leadline.read(folder / "a.dbn.zst")


@pytest.fixture(scope="module")
def hint(market):
    """A forecast of the second half that is good enough to trade."""
    move = 0.8 * later_move(market) + np.random.default_rng(0).normal(0, 0.3 * later_move(market).std(), len(market))
    return pd.DataFrame({"ts": market.ts, "expected_move_30": move})[10_000:]


def test_ic_and_deciles_are_those_of_the_table_and_the_labels(folder, market):
    run = leadline.load(folder / "run", device="cpu")
    metrics, tested = run.metrics, slice(-run.metrics["events"], None)
    forecast = run.predict(market)["expected_move_30"].to_pandas()[tested]
    now, late = (market.labels(30, latency)["move_30"].to_pandas()[tested] for latency in (None, "100ms"))
    assert metrics["ic"]["30"] == pytest.approx(spearmanr(forecast, now, nan_policy="omit")[0], abs=1e-5)
    assert metrics["by_latency"]["30"]["100ms"]["ic"] == pytest.approx(
        spearmanr(forecast, late, nan_policy="omit")[0], abs=1e-5
    )
    means = now.dropna().groupby(pd.qcut(forecast[now.notna()], 10, labels=False)).mean()
    assert [row["move"] for row in metrics["deciles"]["30"]] == pytest.approx(means.tolist(), abs=0.02)
    page = (folder / "run/report.html").read_text()
    assert page.index("<h2>Rank IC") < page.index("<h2>AUC") and "by day</h2>" not in page and "over days" not in page


def test_ic_interval_covers_zero_for_momentum_on_random_walks():
    covered = []
    for seed in range(200):
        market = random_walk(3000, seed)
        later = LaterMoves.of(market, Labeller(market), np.arange(3000), 30, 0)
        low, high = later.ic_with_interval(lfilter([1], [1, -0.97], np.diff(market.mid, prepend=market.mid[0])))[1]
        covered.append(low < 0 < high)
    assert 0.93 <= np.mean(covered) < 1


@pytest.mark.parametrize("name", ["RUN.PARQUET", "forecasts", "run.feather"])
def test_table_remembers_what_its_run_learned_from_under_any_name(folder, market, tmp_path, name):
    write = pyarrow.feather.write_feather if name.endswith("feather") else pyarrow.parquet.write_table
    write(pyarrow.parquet.read_table(folder / "run.parquet").drop_columns("in_sample"), tmp_path / name)
    assert leadline.backtest(market, forecasts=tmp_path / name, **FREE).metrics["events"] == 5000


def test_forecasts_of_another_instrument_are_said_to_be(folder, market):
    table = pyarrow.parquet.read_table(folder / "run.parquet").replace_schema_metadata({"symbol": "OTHER"})
    assert "are of OTHER" in " ".join(leadline.backtest(market, forecasts=table, **FREE).metrics["notices"])


def test_runs_own_table_scores_and_trades_as_the_run_and_never_in_sample(folder, market):
    run, table = leadline.load(folder / "run", device="cpu"), folder / "run.parquet"
    scores, expected = leadline.evaluate(market, table), leadline.evaluate(market, run)
    for key in "auc", "ic", "log_loss", "move_auc":
        assert scores[key] == pytest.approx(expected[key], abs=1e-5)
    assert (scores["events"], scores["seen_events"], set(scores)) == (5000, 15_000, set(expected))
    of_table, of_run = (
        leadline.backtest(market, **given, strategy="maker", **FREE) for given in ({"forecasts": table}, {"run": run})
    )
    assert of_table.fills["signal"].to_numpy() == pytest.approx(of_run.fills["signal"].to_numpy(), abs=1e-5)
    assert of_table.fills.drop_columns("signal").equals(of_run.fills.drop_columns("signal"))
    assert of_table.metrics["events"] == 5000 and len(of_run.fills)
    frame = pd.read_parquet(table)
    assert leadline.backtest(market, forecasts=frame[4000:], **FREE).metrics["events"] == 5000
    whole = leadline.backtest(market, forecasts=frame.drop(columns="in_sample"), **FREE)
    assert "in-sample" in " ".join(whole.metrics["notices"])


def test_tables_of_parts_still_leave_out_what_their_run_learned_from(folder, market):
    run = leadline.load(folder / "run", device="cpu")
    table = pyarrow.concat_tables([run.predict(market[:5000]), run.predict(market[5000:])])
    assert leadline.backtest(market, forecasts=table, **FREE).metrics["events"] == 5000


def test_forecast_is_not_held_over_a_hole(market, hint):
    with_hole = pd.concat([hint[:100].assign(expected_move_30=9.0), hint[-100:].assign(expected_move_30=0.0)])
    fills = leadline.backtest(market, forecasts=with_hole, settings={"strategy.exit_threshold": 0.1}, **FREE).fills
    assert len(fills) == 2 and fills["ts"][1].as_py() < market.ts[10_120]


def test_table_is_scored_where_it_has_forecasts_and_on_what_it_gives(market, hint):
    scores = leadline.evaluate(market, hint[:8000])
    assert (scores["events"], scores["log_loss"], scores["move_auc"]) == (8000, {"30": None}, {"30": None})
    assert scores["comparison"]["30"]["result"] == "better" and set(scores["baselines"]) == {
        "logistic",
        "imbalance",
        "lightgbm",
    }
    summary = leadline.evaluate(market, {"expected_move_30": later_move(market)})["summary"]
    assert "likely leak" in summary and "in-sample" in summary


def test_table_is_traded_swept_walked_forward_and_tuned(market, hint):
    assert leadline.backtest(market, forecasts=hint, **FREE).metrics["net_pnl"] > 0
    assert leadline.backtest(market, forecasts=hint, strategy="ensemble", **FREE).metrics["events"] == 10_000
    swept = leadline.backtest(market, forecasts=hint, sweep={"threshold": [0.1, 99]}, **FREE).metrics
    assert (swept["sweep"]["chosen"], swept["events"]) == ({"strategy.threshold": 0.1}, 2500)
    walked = leadline.validate(market, forecasts=hint, folds=2, **FREE)
    assert (walked["events"], walked["net_pnl"] > 0, "table of forecasts" in walked["summary"]) == (10_000, True, True)
    assert "strategy.threshold" in leadline.tune(market, forecasts=hint, trials=2, folds=1, **FREE)["best_settings"]


def test_probabilities_alone_are_traded_only_after_the_events_that_price_them(market, hint):
    table = pd.DataFrame({"ts": hint["ts"], "p_up_30": 1 / (1 + np.exp(-hint["expected_move_30"]))})
    metrics = leadline.backtest(market, forecasts=table, **FREE).metrics
    assert (metrics["events"], metrics["net_pnl"] > 0) == (7500, True)


def test_agent_observes_a_table_and_its_run_asks_for_it(market, hint):
    agent = leadline.train_agent(market, forecasts=hint, steps=4, device="cpu")
    assert "forecast.expected_move_30" in agent.observation_names
    assert leadline.backtest(market, agent, forecasts=hint).metrics["events"] == agent.metrics["events"] == 2500
    with pytest.raises(LeadlineError, match="--forecasts"):
        leadline.backtest(market, agent)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"prediction": 1.0}, "no column of forecasts"),
        ({"p_up_30": 55.0}, "no probability"),
        ({"p_up_soon": 0.5}, "must end in a horizon"),
        ({"p_move_30": 0.5}, "need expected_move_30 or p_up_30"),
        ({"p_up_30": np.nan}, "no forecast for any event"),
    ],
)
def test_bad_table_is_refused(market, columns, cause):
    with pytest.raises(LeadlineError, match=cause):
        leadline.backtest(market, forecasts=pd.DataFrame({"ts": market.ts, **columns}))


def test_commands_take_a_table(folder, hint, cli, tmp_path):
    hint.to_csv(table := tmp_path / "mine.csv")
    data = folder / "a.dbn.zst"
    status, out, _ = cli("evaluate", table, data, "-o", tmp_path / "a.html")
    assert (
        status == 0
        and out.index("rank IC") < out.index("by decile")
        and "cost of crossing" in (tmp_path / "a.html").read_text()
    )
    compared = json.loads(cli("compare", folder / "run", table, "--data", data, "--json", "-o", tmp_path / "b.html")[1])
    assert compared["same_data"] and compared["runs"][str(table)]["ic"]["30"] > 0.5
    for command in "backtest", "validate":
        assert cli(command, data, "--forecasts", table, "-o", tmp_path / command)[0] == 0
