"""Settings that one step passes on to the next, and those that come too late."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from planted import drifting_bars
from researching import AGENT, FEES, MOMENTUM, NETWORK, write_bars

import leadline
from leadline.data.market import DAY_NS, iso
from leadline.runs.settings import read_toml, toml_text

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_bars(drifting_bars(6000, 0.3)[0], tmp_path_factory.mktemp("bars") / "bars.csv")


def test_a_profit_on_tuned_events_is_in_sample(file):
    market = leadline.read(file)
    assert leadline.backtest(market, settings=MOMENTUM).metrics["verdict"] != "in-sample"
    metrics = leadline.backtest(market, settings=MOMENTUM | {"tuned.until": iso(market.ts[-1])}).metrics
    assert metrics["verdict"] == "in-sample" and "study that tuned it" in metrics["summary"]


def test_what_is_built_on_a_tuned_run_counts_as_tuned(file, tmp_path):
    market, runs = leadline.read(file), [tmp_path / "plain", tmp_path / "tuned"]
    until = iso(market.ts[-1])
    leadline.train(market, runs[0], settings=NETWORK | {"tuned.until": iso(market.ts[0])}, device="cpu")
    leadline.train(market, runs[1], settings=NETWORK | {"tuned.until": until}, device="cpu")
    leadline.blend(market, runs, tmp_path / "blend", device="cpu")
    leadline.train_agent(market, tmp_path / "agent", run=runs[1], settings=AGENT, device="cpu")
    leadline.backtest(market, runs, out=tmp_path / "ensemble", strategy="ensemble", settings=FEES, device="cpu")
    assert leadline.load(runs[0], device="cpu").metrics["tuned_until"] is None
    for folder in runs[1], tmp_path / "blend":
        model, report = leadline.load(folder, device="cpu"), (folder / "report.html").read_text()
        for metrics in model.metrics, model.evaluate(market):
            assert metrics["tuned_until"] == until and "in-sample" in metrics["summary"]
        assert "in-sample" in report and "on which nothing was" not in report
    for name in "blend", "agent", "ensemble":
        assert read_toml(tmp_path / name / "config.toml")["tuned.until"] == until
    leadline.log_actions(market, out=tmp_path / "log.parquet", settings=MOMENTUM | {"tuned.until": until})
    with pytest.raises(leadline.LeadlineError, match="pass on some of the test part"):
        leadline.train_agent(market, algo="iql", logs=tmp_path / "log.parquet", steps=2, settings=FEES)


def test_settings_for_reading_come_too_late_for_a_market(file):
    market = leadline.read(file, max_events=500)
    with pytest.warns(UserWarning, match=r"read without data\.hours"):
        leadline.backtest(market, settings=MOMENTUM | {"data.hours": "09:00-10:00"})
    with warnings.catch_warnings(record=True, action="always") as caught:
        leadline.backtest(market, settings=MOMENTUM | {"data.max_events": 500, "data.multiplier": 2})
    assert not [warning for warning in caught if "read without" in str(warning.message)]


def test_any_commands_settings_serve_to_read(file, tmp_path, cli):
    (config := tmp_path / "agent.toml").write_text(toml_text(AGENT | {"data.max_events": 77}))
    assert len(leadline.read(file, config=config)) == 77
    assert cli("prepare", file, "--config", config)[0] == 0
    for settings in {"dta.symbol": "A"}, {"data.symbl": "A"}, {"data.max_gap": "0s"}:
        with pytest.raises(leadline.LeadlineError, match=r"Unknown setting|above 0"):
            leadline.read(file, settings=settings)


def test_paper_account_warns_of_unused_settings():
    with pytest.warns(UserWarning, match=r"no effect.*strategy\.threshold"):
        leadline.paper(None, "random", tick_size=1, lot_size=1, taker_rate=1e-4, settings={"strategy.threshold": 3})


def test_a_rate_given_as_a_fee_gets_a_notice(file):
    market = leadline.read(file)
    for fee in 1e-9, 1:
        notices = leadline.backtest(market, taker_fee=fee, settings=MOMENTUM).metrics["notices"]
        assert any("--taker-rate" in notice for notice in notices) == (fee < 1)


def test_a_markets_timestamps_serve_as_start_and_end(file):
    ts = leadline.read(file).ts
    assert np.array_equal(leadline.read(file, start=ts[5], end=int(ts[9])).ts, ts[6:10])  # the bars in between


def test_study_knows_a_later_copy_of_its_data(file, tmp_path):
    market = leadline.read(file)
    leadline.tune(market, tmp_path, trials=2, settings=MOMENTUM)
    copy, best = replace(market, ts=market.ts + 364 * DAY_NS), tmp_path / "best.toml"
    events = [leadline.validate(data, config=best, folds=2)["events"] for data in (market, copy)]
    assert events[0] == events[1] < len(market) / 2
    assert any("were tuned on events" in notice for notice in leadline.backtest(copy, config=best).metrics["notices"])
