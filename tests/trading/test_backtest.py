"""A backtest with a run: what it trades, what it chooses on, and what it writes."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow.parquet
import pytest
import torch
from sample_data import cut, with_other_future
from simulating import END, SPLIT, TEST, VALIDATION, backtest, bids_market, builder_for, order_table, rough_settings

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.synthetic import synthetic_market
from leadline.forecast.signal import Signal
from leadline.forecast.signal_columns import expected_moves
from leadline.runs.settings import override
from leadline.trading.config import BacktestConfig
from leadline.trading.simulator.replay import ReplayInputs
from leadline.trading.strategy import Simulation
from leadline.trading.sweep import SweepGrid, parse_axes

EAGER = {"strategy.threshold": -0.6}
FEES = "--maker-fee", "0.01", "--taker-fee", "0.02"


def test_only_the_test_part_of_a_runs_own_files_is_traded_unless_the_user_insists(market, model):
    result = backtest(market, model, settings=EAGER)
    assert result.fills["ts"].to_numpy().min() > market.ts[TEST]
    assert (result.metrics["events"], result.metrics["seen_events_left_out"]) == (7500, TEST)
    insisted = backtest(market, model, include_seen=True, settings=EAGER)
    assert insisted.fills["ts"].to_numpy().min() < market.ts[1000]
    assert "in-sample" in insisted.metrics["notices"][0] and insisted.metrics["verdict"] != "profitable"
    with pytest.raises(LeadlineError, match="learned from all of these"):
        backtest(cut(market, 0, 9000), model)
    assert backtest(synthetic_market(3000, seed=1), model).metrics["events"] == 3000


def test_expected_move_comes_from_the_validation_part_alone(market, model):
    other = with_other_future(market, synthetic_market(END, seed=9), TEST)
    first, second = (
        leadline.train(version, model="logistic", horizons=[30], device="cpu", settings=SPLIT)
        for version in (market, other)
    )
    assert first.metrics["expected_move"] == second.metrics["expected_move"]

    table, slope = first.predict(market), first.metrics["expected_move"]["ticks_per_lean"]["30"]
    signed_probability = (table["p_move_30"].to_numpy() * (2 * table["p_up_30"].to_numpy() - 1))[VALIDATION : TEST - 30]
    moved = (market.mid[30:] - market.mid[:-30])[VALIDATION : TEST - 30] / market.tick_size
    assert (
        0.8 < slope / (signed_probability @ moved / (signed_probability @ signed_probability)) < 1.02
    )  # shrunk a little


def test_with_no_edge_the_expected_move_is_too_small_to_trade_and_the_result_says_why():
    market = synthetic_market(30_000, edge=0)
    metrics = backtest(market, leadline.train(market, model="logistic", horizons=[30], device="cpu")).metrics
    assert metrics["verdict"] == "no trades" and "expected move" in metrics["notices"][0]


def test_strategies_get_predicts_forecasts_on_the_models_device(market, run, device):
    model, broken = leadline.load(run, device=device), replace(market, segment_starts=np.array([0, 900, 7000, 7001]))
    moves, table = expected_moves([Signal(model, ["100", "30"])], broken, 1000, threads=2), model.predict(broken)
    assert moves.device.type == device
    for column, key in zip(moves.cpu().T, ("100", "30"), strict=True):
        signed_probability = table[f"p_move_{key}"].to_numpy() * (2 * table[f"p_up_{key}"].to_numpy() - 1)
        np.testing.assert_allclose(
            column, model.metrics["expected_move"]["ticks_per_lean"][key] * signed_probability[1000:], atol=1e-4
        )


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["taker", "maker", "ensemble"])
def test_backtest_on_the_gpu_equals_the_cpus_and_keeps_its_forecasts_there(market, run, strategy, monkeypatch):
    model, sweep = leadline.load(run, device="cuda"), {"size": [1, 2], "trailing_stop": "0:3:300"}
    on_cpu = backtest(market, model, strategy=strategy, sweep=sweep, settings=EAGER)
    auto = backtest(market, model, strategy=strategy, sweep=sweep, settings=EAGER, device="auto")
    fetch = torch.Tensor.cpu
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda tensor: pytest.fail("fetched") if tensor.is_floating_point() else fetch(tensor)
    )
    on_gpu = backtest(market, model, strategy=strategy, sweep=sweep, settings=EAGER, device="cuda")
    assert on_cpu.sweep["fills"].to_numpy().any()
    for other in on_gpu, auto:
        assert other.metrics == on_cpu.metrics and other.fills == on_cpu.fills and other.sweep == on_cpu.sweep


def test_sweep_chooses_on_validation_and_reports_that_choice_on_the_test_part(market, model):
    sweep = ["threshold=-1:0.5:4", "horizon=30,100", "latency=1ms:3ms:2"]
    result = backtest(market, model, sweep=sweep)
    rows, summary = result.sweep.to_pylist(), result.metrics["sweep"]
    best = max((row for row in rows if row["round_trips"] >= summary["min_round_trips"]), key=lambda row: row["sharpe"])
    assert (
        summary["tried"] == len(rows) == 16
        and summary["chosen"].items() <= best.items()
        and summary["events"] == TEST - VALIDATION
    )
    assert result.fills == backtest(market, model, settings=summary["chosen"]).fills
    assert "also chose costs.latency" in " ".join(result.metrics["notices"])

    other = with_other_future(market, synthetic_market(END, seed=9), TEST)
    assert backtest(other, model, sweep=sweep).sweep == result.sweep


def test_each_account_of_a_sweep_equals_that_setting_run_alone(market):
    sweep = {
        "latency": ["0ms", "50ms"],
        "maker_fee": "-0.1:0.1:2",
        "taker_fee": [0.2, 0],
        "queue": "conservative,probabilistic",
    }
    for row in backtest(market, strategy="maker", sweep=sweep).sweep.to_pylist():
        settings = {name: row.pop(name) for name in list(row) if "." in name}
        alone = backtest(cut(market, 60_000, 75_000), strategy="maker", settings=settings)
        signed = np.where(np.array(alone.fills["side"]) == "buy", 1, -1) * alone.fills["qty"].to_numpy()
        totals = {"volume": sum(alone.metrics["volume"].values()), "max_position": np.abs(signed.cumsum()).max()}
        assert row == pytest.approx({name: (alone.metrics | totals)[name] for name in row})


def test_every_pair_of_swept_settings_gives_the_params_of_that_pair():
    config = BacktestConfig()
    values = {name: list(dict.fromkeys(rough_settings(seed)[name] for seed in range(9))) for name in rough_settings(0)}
    values |= {"strategy.inventory_skew": [0.5, 2], "strategy.skew": [0, 1], "costs.maker_rate": [0, 0.1]}
    del values["backtest.sample"], values["strategy.requote"]
    for names in combinations(values, 2):
        grid = SweepGrid(
            parse_axes({name: values[name] for name in names}, config),
            config,
            Simulation(ReplayInputs(market := bids_market([1])), builder_for(market, "maker")),
        )
        params = np.concatenate(list(grid.batches(3)))
        assert (
            params.tobytes()
            == grid.simulation.params.build(*(override(config, grid.settings(i)) for i in range(len(params)))).tobytes()
        )


def test_notices_tell_of_a_later_model_another_instrument_idle_settings_and_sparse_quotes(market):
    later = replace(market, instrument=replace(market.instrument, symbol="LATER"), ts=market.ts + 10**15, sources=())
    model = leadline.train(cut(later, 0, 20_000), model="logistic", horizons=[30], device="cpu")
    instrument = replace(market.instrument, symbol="EARLIER")
    earlier = replace(synthetic_market(500, seed=9), instrument=instrument, sample_ns=10**9)
    notices = " ".join(backtest(earlier, model, settings={"costs.slippage": 1}).metrics["notices"])
    for words in (
        "could not have had its weights",
        "learned from LATER",
        "data: costs.slippage.",
        "only samples the book",
    ):
        assert words in notices


def test_memory_of_a_sweep_does_not_grow_with_accounts_times_events(market):
    def peak(accounts, events):
        tracemalloc.start()
        backtest(cut(market, 0, events), strategy="maker", sweep={"inventory_skew": f"0:1:{accounts}"})
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    peak(2, 3000)
    assert peak(2000, 30_000) - peak(2000, 3000) < 2000 * 4050 / 4  # under a quarter byte an added account-event


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--latency", "5"], "costs.latency = '5': a duration needs a number and a unit"),
        (["--latency", "-1ms"], "costs.latency"),
        (["--queue", "fifo"], "conservative"),
        (["--strategy", "moon"], "'mean-reversion'"),
        (["--strategy", "ensemble"], "Give it a run"),
        (["--multiplier", "0"], "costs.multiplier"),
        (["--taker-fee", "1e30"], "costs.taker_fee"),
        (["--multiplier", "1e6", "--set", "risk.margin=0.1"], "too small for one lot"),
        (["--set", "strategy.size=-1"], "strategy.size"),
        (["--set", "risk.max_hold=5"], "needs a number and a unit"),
        (["--set", "costs.queue_weight=1.3"], "steps of 0.5"),
        (["--set", "split.test=0.5"], "place a sweep's parts"),
        (["--sweep", "skew"], "KEY=A:B:N"),
        (["--sweep", "skew=0:1"], "A:B:N"),
        (["--sweep", "skw=0:1:3"], "Did you mean 'strategy.skew'"),
        (["--sweep", "band=0:1:3"], "no effect on the maker"),
        (["--sweep", "latency=0:5:3"], "needs a number and a unit"),
        (["--sweep", "skew=0:1:9999", "--sweep", "pull=0:1:9999"], "more than the limit"),
        (["--sweep", "size=1:2:2", "--include-seen"], "cannot go with"),
        (["--sweep", "equity=1,100000", "--set", "risk.enabled=true"], "too small for one lot"),
        (["--set", "strategy.size=0.01"], "not a whole number of lots"),
        (["--orders", "any.csv"], "only one of"),
    ],
)
def test_bad_setting_is_refused_with_its_cause_and_writes_nothing(cli, file, tmp_path, arguments, message):
    status, _, err = cli("backtest", file, "-o", tmp_path / "out", "--strategy", "maker", *arguments)
    assert status == 2 and message in err and not (tmp_path / "out").exists()


def test_amount_that_would_overflow_is_refused():
    market = bids_market([2 * 10**9] * 2)
    market = replace(market, values=market.values.astype(np.int64) * [[1], [10**7], [1], [10**7]])
    assert backtest(market, orders=order_table((1, "buy", 10**8, "market"))).metrics["net_pnl"] == -0.5 * 10**8
    with pytest.raises(LeadlineError, match="would overflow the integer accounts"):
        backtest(market, orders=order_table((1, "buy", 10**9, "market")))
    with pytest.raises(LeadlineError, match="would overflow the integer accounts"):
        backtest(replace(market, values=market.values * [[4], [1], [4], [1]]), strategy="random")


def test_zero_fees_an_unknown_multiplier_and_a_latency_under_the_feeds_delay_get_warnings():
    market = bids_market([100, 100])
    market = replace(market, instrument=replace(market.instrument, origins={}), feed_delay_ns=5_000_000)
    with pytest.warns(LeadlineWarning) as caught:
        leadline.backtest(market, positions=[1, 1])
    assert [str(warning.message)[:14] for warning in caught] == ["The instrument", "No fee was giv", "The latency, 1"]
    with pytest.warns(LeadlineWarning, match="taker's, and that fee was left at zero"):
        leadline.backtest(market, positions=[1, 1], maker_fee=1, multiplier=1, latency="5ms")
    assert not leadline.backtest(market, positions=[1, 1], taker_fee=1, multiplier=1, latency="5ms").metrics["notices"]


@pytest.mark.parametrize("taker_fee", [None, 0], ids=["forgotten", "on purpose"])
def test_stored_settings_keep_a_forgotten_fee_apart_from_a_zero(tmp_path, taker_fee):
    market = bids_market([100, 100])
    first = backtest(market, positions=[1, 1], out=tmp_path, maker_fee=1, taker_fee=taker_fee)
    again = backtest(market, positions=[1, 1], config=tmp_path / "config.toml")
    for result in first, again:
        assert any("left at zero" in notice for notice in result.metrics["notices"]) == (taker_fee is None)


def test_run_passes_on_its_latency_and_its_multiplier(file):
    known = leadline.read(file, settings={"data.multiplier": 5})
    model = leadline.train(known, model="logistic", horizons=[30], device="cpu", settings={"score.latency": "7ms"})
    costs = backtest(leadline.read(file), model).metrics["costs"]
    assert (costs["latency"], costs["multiplier"]) == ("7ms", 5)
    assert backtest(known, model, latency="2ms", multiplier=3).metrics["costs"] == costs | {
        "latency": "2ms",
        "multiplier": 3,
    }


def test_command_writes_a_folder_whose_report_and_settings_can_be_used_again(cli, file, run, tmp_path):
    out, sweep = tmp_path / "out", ("--sweep", "pull=0:1:3", "--sweep", "skew=0,1")
    status, text, _ = cli("backtest", file, "-o", out, "--run", run, "--strategy", "maker", *FEES, *sweep)
    metrics, fills = json.loads((out / "metrics.json").read_text()), pyarrow.parquet.read_table(out / "fills.parquet")
    assert status == 0 and metrics["summary"] in text and metrics["summary"].startswith("On synthetic data")
    assert fills.column_names[:6] == ["ts", "side", "price", "qty", "fee", "liquidity"]
    signed = np.where(np.array(fills["side"]) == "buy", 1, -1) * fills["qty"].to_numpy()
    assert metrics["net_pnl"] == pytest.approx(-signed @ fills["price"].to_numpy() - fills["fee"].to_numpy().sum())
    page = (out / "report.html").read_text()
    assert f"<h1>{metrics['summary']}</h1>" in page and "best of 6 tried" in page
    assert cli("report", out, "-o", tmp_path / "again.html")[0] == 0 and (tmp_path / "again.html").read_text() == page

    again = "backtest", file, "-o", out, "--run", run, "--config", shutil.copy(out / "config.toml", tmp_path), "--json"
    assert "--force" in cli(*again)[2]
    assert (
        json.loads(cli(*again, "--force")[1])["net_pnl"] == metrics["net_pnl"] and not (out / "sweep.parquet").exists()
    )


def test_backtest_never_replaces_a_trained_run(cli, file, run):
    status, _, err = cli("backtest", file, "-o", run, "--run", run, "--force")
    assert status == 2 and "the kind forecaster" in err and leadline.load(run, device="cpu").horizons == (30, 100)


def test_report_stays_small_with_many_events_fills_and_settings(tmp_path):
    sweep = {"inventory_skew": "0:1:150", "latency": "1ms:9ms:150"}
    market = synthetic_market(400_000)
    market.values[:, 1::2] = market.values[:, 1::2] // 50 + 1  # short queues, so that the maker is often filled
    result = backtest(
        market, out=tmp_path, strategy="maker", sweep=sweep, settings={"split": {"validation": 1e-4, "test": 0.9}}
    )
    assert len(result.fills) > 10_000 and (tmp_path / "report.html").stat().st_size < 6e6


@pytest.mark.parametrize("strategy", ["maker", "random", "momentum", "mean-reversion", "vwap"])
def test_real_book_gives_no_free_money(real, strategy):
    market = leadline.read(real("databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst"))
    metrics = backtest(market, strategy=strategy, multiplier=50, maker_fee=1.25, taker_fee=1.25).metrics
    assert metrics["fills"] and metrics["verdict"] != "profitable" and metrics["final_position"] == 0
    assert sum(metrics["pnl_parts"].values()) == pytest.approx(metrics["net_pnl"])
