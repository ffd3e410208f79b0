"""Saved runs: what they hold, what they predict, and which events they will score."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from sample_data import TINY, cut

import leadline
from leadline import LeadlineError
from leadline.data import cache
from leadline.data.grid import INFERRED
from leadline.data.synthetic import synthetic_market


@pytest.fixture(scope="module")
def model(run):
    return leadline.load(run, device="cpu")


def test_run_folder_holds_what_is_documented(run):
    names = "config.toml model.safetensors metrics.json signals.jsonl report.html checkpoint.safetensors manifest.json"
    assert {path.name for path in run.glob("[!.]*")} == {*names.split(), "lightgbm.json"}
    manifest = json.loads((run / "manifest.json").read_text())
    assert manifest["format_version"] == 3
    assert manifest["features"]["fingerprint"] and manifest["data"]["events_sha256"] and manifest["libraries"]["torch"]
    assert max(path.stat().st_mtime_ns for path in run.iterdir()) == (run / "metrics.json").stat().st_mtime_ns


def test_loaded_model_predicts_as_the_trained_one_on_any_device(market, tmp_path, device):
    trained = leadline.train(market, tmp_path, steps=30, device=device)
    table = trained.predict(market)
    assert table.column_names == [
        "ts",
        "mid",
        "p_up_30",
        "p_up_100",
        "p_move_30",
        "p_move_100",
        "expected_move_30",
        "expected_move_100",
        "in_sample",
    ]
    assert np.array_equal(table["ts"], market.ts)
    assert leadline.load(tmp_path, device=device).predict(market).equals(table)
    on_cpu = leadline.load(tmp_path, device="cpu")
    for each in (trained, on_cpu):
        each.run.model.factors.fill_(1)
    np.testing.assert_allclose(on_cpu.predict(market)["p_up_30"], trained.predict(market)["p_up_30"], atol=1e-5)


def test_training_data_is_scored_on_its_test_part_alone(model, market):
    scores = model.evaluate(market)
    assert (scores["events"], scores["seen_events"]) == (5000, 15_000)
    assert scores["auc"] == pytest.approx(model.metrics["auc"])


def test_seen_events_are_recognised_in_a_cut_or_longer_copy(model, market):
    assert model.evaluate(cut(market, 9000, 18_000))["events"] == 3000
    assert model.evaluate(synthetic_market(26_000))["events"] == 11_000
    with pytest.raises(LeadlineError, match="learned from all"):
        model.evaluate(cut(market, 100, 14_000))


def test_other_data_is_scored_whole_even_at_the_same_times(model, market):
    assert model.evaluate(replace(synthetic_market(20_000, seed=5), ts=market.ts))["events"] == 20_000


def test_unseen_events_before_the_training_part_are_scored_too(market):
    model = leadline.train(cut(market, 4000, 20_000), steps=5, device="cpu", settings=TINY)
    assert model.evaluate(market)["events"] == 4000 + 4000


def test_few_events_or_a_still_mid_can_be_predicted_and_scored(model):
    few = synthetic_market(3, seed=5)
    assert len(model.predict(few)) == 3
    scores = model.evaluate(few)
    assert (scores["auc"]["30"], "too little data" in scores["summary"]) == (None, True)


def test_run_keeps_its_tick_when_a_file_shows_a_coarser_one(model, market):
    fine = replace(cut(market, 0, 500), values=market.values[:500] * [[2], [1], [2], [1]])
    instrument = replace(
        market.instrument, tick_nanos=2 * market.instrument.tick_nanos, origins={"tick_size": INFERRED}
    )
    coarse, expected = model.predict(replace(cut(market, 0, 500), instrument=instrument)), model.predict(fine)
    assert coarse.select(range(6)).equals(expected.select(range(6)))
    assert 2 * coarse["expected_move_30"].to_numpy() == pytest.approx(expected["expected_move_30"].to_numpy())


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", lambda data: data[:500], "model.safetensors: missing or damaged"),
        ("metrics.json", lambda data: b"{", "metrics.json: missing or damaged"),
        ("manifest.json", lambda data: b"[]", "manifest.json: missing or damaged"),
        ("manifest.json", lambda data: data.replace(b'"format_version": 3', b'"format_version": 9'), "Upgrade"),
        ("manifest.json", lambda data: data.replace(b'"fingerprint": "', b'"fingerprint": "x'), "other features"),
        ("config.toml", lambda data: data.replace(b"width = 16", b"width = 17"), "does not have the size"),
    ],
)
def test_damaged_run_is_refused_by_name(run, tmp_path, name, change, cause):
    shutil.copytree(run, tmp_path / "run")
    (tmp_path / "run" / name).write_bytes(change((run / name).read_bytes()))
    with pytest.raises(LeadlineError, match=cause):
        leadline.load(tmp_path / "run")


def test_markup_in_a_symbol_stays_text_in_the_report(market, tmp_path):
    named = replace(market, instrument=replace(market.instrument, symbol="<img src=x>"))
    leadline.train(named, tmp_path, steps=2, device="cpu", settings=TINY)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page


def test_run_outlives_a_refactor_of_the_feature_code(run, market, monkeypatch):
    before = leadline.load(run, device="cpu").predict(market)
    monkeypatch.setattr(cache, "code_fingerprint", lambda: "refactored")
    assert leadline.load(run, device="cpu").predict(market).equals(before)
