"""Stored files of an earlier version are migrated as they are read, and those of a later version are refused."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import safetensors
from simulating import backtest

import leadline
from leadline import LeadlineError
from leadline.data.synthetic import synthetic_market
from leadline.runs import versions
from leadline.runs.tensors import load_tensors, save_tensors

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "format-1"
EXPECTED_MOVE = {"ticks_per_lean": {"5": 10.0, "20": 30.0}, "typical_ticks": {"5": 0.1, "20": 0.3}}


@pytest.fixture
def old_run(tmp_path):
    """A version-1 forecaster. The fixture's coefficients are zero and never trade, so the copy gets others."""
    run = Path(shutil.copytree(VERSION_1 / "forecaster", tmp_path / "old"))
    metrics = json.loads((run / "metrics.json").read_text())
    (run / "metrics.json").write_text(json.dumps(metrics | {"expected_move": EXPECTED_MOVE}))
    return run


@pytest.fixture(scope="module")
def market():
    return synthetic_market(100_000)


def stored_metadata(run):
    with safetensors.safe_open(run / "model.safetensors", "np") as file:
        return json.loads(file.metadata()["leadline"])


def remove_expected_move(run):
    metrics = json.loads((run / "metrics.json").read_text())
    del metrics["expected_move"]
    (run / "metrics.json").write_text(json.dumps(metrics))


def fills_of(market, run):
    fills = backtest(market, run, include_seen=True, settings={"strategy.threshold": -1.0}).fills
    assert len(fills)
    return fills


def test_migrations_run_in_order_from_the_stored_version():
    def append(step):
        return lambda document, path: document | {"steps": document["steps"] + step}

    versioned = versions.Format("thing", (append("a"), append("b")))
    upgraded = [versioned.upgrade({"format_version": version, "steps": ""}, Path("file")) for version in (1, 2, 3)]
    assert upgraded == [{"format_version": 3, "steps": steps} for steps in ("ab", "b", "")]


def test_version_1_model_gets_its_coefficients_from_its_metrics_and_is_not_rewritten(old_run):
    assert asdict(leadline.load(old_run, device="cpu").run.expected_move) == EXPECTED_MOVE | {"size_weight": {}}
    assert stored_metadata(old_run) == {"format_version": 1}


def test_version_1_model_trades_like_the_same_model_in_the_current_version(market, old_run):
    before = fills_of(market, old_run)
    stored = load_tensors(old_run / "model.safetensors", versions.MODEL)
    save_tensors(stored.path, versions.MODEL, stored.tensors, stored.metadata)
    remove_expected_move(old_run)
    assert stored_metadata(old_run)["format_version"] == versions.MODEL.version
    assert fills_of(market, old_run) == before


def test_new_run_trades_without_the_expected_move_in_its_metrics(market, tmp_path):
    leadline.train(market, tmp_path, model="logistic", horizons=[30], device="cpu")
    before = fills_of(market, tmp_path)
    remove_expected_move(tmp_path)
    assert fills_of(market, tmp_path) == before


def test_model_of_a_later_version_is_refused(old_run):
    stored, later = load_tensors(old_run / "model.safetensors", versions.MODEL), versions.MODEL.version + 1
    save_tensors(stored.path, versions.MODEL, stored.tensors, stored.metadata | {"format_version": later})
    with pytest.raises(LeadlineError, match=rf"model.safetensors: the model has format version {later}.*Upgrade"):
        leadline.load(old_run, device="cpu")
