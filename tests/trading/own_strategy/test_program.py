"""A user's strategy with its helpers, its cache, forecasts, sweeps, validation, studies and the command line."""

import json
import math
import sys
import types

import numba
import numpy as np
import pytest
from planted import planted_bars
from simulating import BUY, SELL, TEST, backtest, bids_market, rough_market

import leadline
from leadline import LeadlineError
from leadline.data.synthetic import synthetic_market
from leadline.trading.own_strategy import compiler

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
FEES = {"maker_fee": 0, "taker_fee": 0}
FILE = """
import leadline
from leadline.data.synthetic import synthetic_market
from helpers_of_the_trend import side_of

@leadline.strategy(params={"sign": 1.0, "size": 1}, state={"last": 0.0})
def momentum(ctx, params, state):
    target = params.size * side_of(params.sign * (ctx.mid - state.last)) * (state.last != 0)
    state.last = ctx.mid
    if target != ctx.position:
        ctx.market(side_of(target - ctx.position), abs(target - ctx.position))
"""


def side_of(value):
    return (value > 0) - (value < 0)


@leadline.strategy(params={"sign": 1.0, "size": 1}, state={"last": 0.0})
def trend(ctx, params, state):
    target = params.size * side_of(params.sign * (ctx.mid - state.last)) * (state.last != 0)
    state.last = ctx.mid
    if target != ctx.position:
        ctx.market(side_of(target - ctx.position), abs(target - ctx.position))


@pytest.fixture(scope="module")
def bars():
    return planted_bars(3000, 4, 0)


def test_change_to_a_helper_or_a_constant_is_compiled_and_hashed_and_nothing_else_is(monkeypatch):
    library, distance = types.ModuleType("my_library"), 1
    library.LOTS, library.double = np.array([1.0]), numba.njit(lambda ticks: 2 * ticks)

    @leadline.strategy
    def bidder(ctx, params, state):
        ctx.limit(0, BUY, math.floor(ctx.mid) - library.double(distance), library.LOTS[0])

    def run():
        result = backtest(bids_market([100] * 3), strategy=bidder)
        return result.orders.select(["price", "qty"]).to_pylist()[0], result.metrics["strategy_sha256"]

    first = run()
    distance, library.LOTS[0] = 3, 5
    second = run()
    assert (first[0], second[0]) == ({"price": 98, "qty": 1}, {"price": 94, "qty": 5}) and first[1] != second[1]
    monkeypatch.setattr(compiler, "_COMPILED", {})  # as in a new process
    assert run() == second and [code.cache_hits for code in compiler._COMPILED.values()] == [1]


def test_forecasts_come_from_a_run_or_its_table_shortest_horizon_first(market, model):
    table, seen = model.predict(market), {}

    @leadline.strategy(compile=False)
    def watcher(ctx, params, state):
        seen[ctx.ts] = [*ctx.expected_move, *ctx.p_up]

    part, names = market[: TEST + 50], ["expected_move_30", "expected_move_100", "p_up_30", "p_up_100"]
    for source in {"run": model}, {"forecasts": table}:
        seen.clear()
        assert backtest(part, strategy=watcher, **source).metrics["events"] == len(seen) == 50
        np.testing.assert_allclose(list(seen.values()), table.select(names)[TEST : TEST + 50].to_pandas(), atol=1e-4)
    with pytest.raises(LeadlineError, match="no column p_up"):
        backtest(part, strategy=watcher, forecasts=table.select(["ts", "expected_move_30"]))


def test_plain_python_gets_the_compiled_fills():
    from simulating import rough_strategy

    market = rough_market(4, events=250)
    moves = {"expected_move_5": np.random.default_rng(0).normal(0, 2, len(market))}
    declaration = {"params": rough_strategy.defaults, "state": {"events": 0, "mids": [0] * 80}, "slots": 3}
    compiled, plain = (
        backtest(market, strategy=strategy, forecasts=moves, **FEES)
        for strategy in (rough_strategy, leadline.strategy(**declaration, compile=False)(rough_strategy.py_func))
    )
    leadline.strategy(**declaration)(rough_strategy.py_func)  # by its name, other tests find the compiled one
    assert len(compiled.fills) > 50 and (plain.fills, plain.orders, plain.metrics) == (
        compiled.fills,
        compiled.orders,
        compiled.metrics,
    )


def test_sweep_takes_the_parameters_and_is_the_same_on_either_device(bars, device):
    sweep = {"sign": "-1:1:3", "size": [1, 2], "trailing_stop": [0, 1]}
    result = backtest(bars, strategy=trend, sweep=sweep, device=device, **FEES)
    assert result.metrics["strategy_params"]["sign"] == 1 and result.metrics["verdict"] == "profitable"
    on_cpu = backtest(bars, strategy=trend, sweep=sweep, **FEES)
    assert (result.sweep, result.fills, result.orders) == (on_cpu.sweep, on_cpu.fills, on_cpu.orders)


def test_whole_number_parameter_warns_when_its_sweep_loses_values(bars):
    with pytest.warns(leadline.LeadlineWarning, match="size takes whole numbers, so its sweep has 2"):
        leadline.backtest(bars, strategy=trend, sweep={"size": "1:2:11"}, device="cpu", **FEES)


def test_validation_in_workers_equals_that_here_and_will_not_resume_with_other_code(bars, tmp_path, monkeypatch):
    options = {"strategy": trend.with_params(size=2), "folds": 2, "device": "cpu", **FEES}
    metrics = leadline.validate(bars, tmp_path, **options)
    assert metrics["verdict"] == "edge" and metrics["strategy_params"] == {"sign": 1, "size": 2}
    assert leadline.validate(bars, workers=2, **options) == metrics
    monkeypatch.setattr(sys.modules[__name__], "side_of", lambda value: 1)
    with pytest.raises(LeadlineError, match="other code in its strategy"):
        leadline.validate(bars, tmp_path, resume=True, **options)


def test_study_searches_the_ranges_that_it_is_given(bars):
    with pytest.raises(LeadlineError, match=r"Say which parameters .*\[space\]"):
        leadline.tune(bars, strategy=trend, **FEES)
    space = {"space.sign": {"low": -1.0, "high": 0.5}}
    study = leadline.tune(bars, strategy=trend, trials=4, folds=1, seed=3, settings=space, **FEES)
    assert study["best_settings"]["strategy.sign"] > 0
    assert leadline.validate(bars, folds=1, settings=study["best_settings"])["trials"] == 4


def test_strategy_that_reads_forecasts_is_validated_with_a_forecaster(bars):
    @leadline.strategy
    def follower(ctx, params, state):
        if (side := BUY if ctx.p_up[0] > 0.5 else SELL) != ctx.position:
            ctx.market(side, abs(side - ctx.position))

    options = {"model": "logistic", "folds": 1, "device": "cpu", "settings": {"train.horizons": [1]}}
    metrics = leadline.validate(bars, strategy=follower, **options, **FEES)
    assert metrics["subject"].endswith("follower on logistic forecasts") and metrics["net_pnl"] > 0


def test_commands_take_a_file_and_never_import_one_that_a_config_names(bars, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FILE)
    (tmp_path / "helpers_of_the_trend.py").write_text("def side_of(value):\n    return (value > 0) - (value < 0)\n")
    leadline.Market.of(bars).to_pandas().to_parquet("bars.parquet")
    (tmp_path / "stored.toml").write_text('[strategy]\nname = "mine.py:momentum"')
    status, _, err = cli("backtest", "bars.parquet", "-o", "out", "--config", "stored.toml")
    assert status == 2 and "--strategy mine.py:momentum" in err
    assert "no function trend under" in cli("backtest", "bars.parquet", "-o", "out", "--strategy", "mine.py:trend")[2]

    common = "backtest", "bars.parquet", "--taker-fee", "0", "--json", "--force", "-o", "out"
    metrics = json.loads(cli(*common, "--strategy", "mine.py:momentum", "--set", "strategy.size=3")[1])
    assert metrics["strategy"] == "mine.py:momentum" and metrics["strategy_params"] == {"sign": 1, "size": 3}
    stored = (tmp_path / "out/config.toml").rename("again.toml")
    assert json.loads(cli(*common, "--plugin", "mine.py", "--config", stored)[1]) == metrics
    by_name = json.loads(cli(*common, "--plugin", "mine.py", "--strategy", "momentum", "--set", "strategy.size=3")[1])
    assert by_name == metrics  # and not the built-in rule of that name
    status, _, err = cli(
        "agent",
        "log",
        "bars.parquet",
        "--strategy",
        "mine.py:momentum",
        "-o",
        "log.parquet",
        "--set",
        "risk.equity=1e7",
    )
    assert status == 0, err


def test_hash_covers_a_dict_of_settings_and_a_growing_log_does_not_upset_a_walk_forward():
    config, log = {"edge": 1.0}, []

    @leadline.strategy(compile=False)
    def bidder(ctx, params, state):
        ctx.limit(0, BUY, ctx.bid_px[0] - config["edge"] * ctx.tick_size, ctx.lot_size)
        log[:] = [ctx.ts]

    def digest():
        log.clear()
        return backtest(bids_market([100] * 3), strategy=bidder).metrics["strategy_sha256"]

    first, again = digest(), digest()
    config["edge"] = 2.0
    assert first == again != (edited := digest())
    log.clear()
    walked = leadline.validate(synthetic_market(3000), strategy=bidder, folds=2, seeds=1, maker_fee=0, taker_fee=0)
    assert walked["strategy_sha256"] == edited


def test_sweep_of_a_name_that_a_cost_has_too_varies_the_parameter():
    @leadline.strategy(params={"spread": 1.0}, compile=False)
    def bidder(ctx, params, state):
        ctx.limit(0, BUY, ctx.bid_px[0] - params.spread, 1)

    result = backtest(bids_market([100] * 40), strategy=bidder, sweep={"spread": [1, 2]})
    assert result.sweep.column_names[0] == "strategy.spread"
