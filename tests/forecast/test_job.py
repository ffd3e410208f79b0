"""Whole training runs: seeds, early stopping, resuming, and what a run may replace."""

import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from forecasting import assert_same_run, interrupt_at, read_telemetry
from sample_data import TINY, TINY_FLAGS, cut

import leadline
from leadline import LeadlineError
from leadline.data.grid import INFERRED
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features.sets import BOOK
from leadline.forecast import preparation
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import prepare
from leadline.training import loop

CONFIG = ForecastConfig()


def test_run_of_bad_steps_stops_training_and_finishes_nothing(market, tmp_path, device):
    with pytest.raises(LeadlineError, match="20 steps in a row"):
        leadline.train(market, tmp_path, device=device, settings=TINY | {"train.learning_rate": 1e30})
    assert not (tmp_path / "metrics.json").exists()


def test_seed_decides_the_weights(market, tmp_path, device):
    caller = torch.get_rng_state()
    for name, seed in ("a", 3), ("b", 3), ("c", 4):
        leadline.train(market, tmp_path / name, steps=25, seed=seed, device=device)
    a, b, c = ((tmp_path / name / "model.safetensors").read_bytes() for name in "abc")
    assert a == b != c
    assert torch.equal(torch.get_rng_state(), caller)


def test_training_stops_when_validation_stalls_and_keeps_the_best(tmp_path):
    settings = TINY | {"train.patience": 3, "train.min_steps": 50, "train.validate_every": 10}
    model = leadline.train(synthetic_market(8000, edge=0), tmp_path, steps=5000, device="cpu", settings=settings)
    training, rows = model.metrics["training"], read_telemetry(tmp_path)
    assert training["best_update"] == min(rows, key=lambda row: row.get("validation_loss", 9))["step"]
    assert training["updates"] == max(training["best_update"], 50) + 30


@pytest.mark.parametrize(
    "memory", ["1GB", pytest.param("300kB", marks=pytest.mark.slow)], ids=["held whole", "in shards"]
)
def test_run_killed_and_resumed_equals_one_left_alone(market, tmp_path, device, cli, memory):
    write_dbn(market, tmp_path / "data")
    command = ["train", str(tmp_path / "data"), "--steps", "400", "--device", device, *TINY_FLAGS, "-o"]
    command[-1:-1] = ["--set", f"train.data_memory={memory}"]
    killed = tmp_path / "killed"
    with subprocess.Popen([sys.executable, "-m", "leadline", *command, killed], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (killed / "checkpoint.safetensors").exists():
            time.sleep(0.002)
        process.kill()
    assert not (killed / "metrics.json").exists()
    status, _, errors = cli(*command, killed, "--resume")
    assert (status, "Resuming from update" in errors) == (0, True)
    assert cli(*command, tmp_path / "alone")[0] == 0
    assert_same_run(killed, tmp_path / "alone")


@pytest.mark.parametrize(("updates", "seconds"), [(5, 30), (33, 0)], ids=["no checkpoint yet", "between validations"])
def test_resume_needs_no_settings(market, run, tmp_path, monkeypatch, updates, seconds):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, updates)
        patch.setattr(loop, "CHECKPOINT_SECONDS", seconds)
        leadline.train(market, tmp_path, steps=40, device="cpu", settings=TINY)
    with pytest.raises(LeadlineError, match="not finished"):
        leadline.load(tmp_path)
    leadline.train(market, tmp_path, resume=True, device="cpu")
    assert_same_run(tmp_path, run)


def test_resume_refuses_other_data_or_settings_and_leaves_a_finished_run_alone(market, run):
    with pytest.raises(LeadlineError, match="other data"):
        leadline.train(cut(market, 0, 19_000), run, resume=True)
    with pytest.raises(LeadlineError, match=r"train\.seed = 5"):
        leadline.train(market, run, resume=True, seed=5)
    written = (run / "metrics.json").stat().st_mtime_ns
    assert leadline.train(market, run, resume=True).horizons == (30, 100)
    assert (run / "metrics.json").stat().st_mtime_ns == written


def test_finished_run_survives_a_forced_one_that_diverges_at_once(market, run, tmp_path):
    shutil.copytree(run, tmp_path / "run")
    with pytest.raises(LeadlineError, match="Training stopped"):
        leadline.train(
            market, tmp_path / "run", force=True, device="cpu", settings=TINY | {"train.learning_rate": 1e30}
        )
    assert_same_run(tmp_path / "run", run)


def test_resume_never_replaces_files_that_are_not_a_runs(market, tmp_path):
    (tmp_path / "manifest.json").write_text('{"job_id": 1}')
    with pytest.raises(LeadlineError, match=r"manifest\.json"):
        leadline.train(market, tmp_path, resume=True)
    assert (tmp_path / "manifest.json").read_text() == '{"job_id": 1}'


def test_run_that_another_process_finished_meanwhile_is_not_replaced(market, run, tmp_path, monkeypatch):
    def slow_prepare(*arguments):
        shutil.copytree(run, tmp_path / "run")
        return prepare(*arguments)

    monkeypatch.setattr(preparation, "prepare", slow_prepare)
    with pytest.raises(LeadlineError, match="already holds a run"):
        leadline.train(market, tmp_path / "run", steps=2, seed=1, device="cpu", settings=TINY)
    assert_same_run(tmp_path / "run", run)


def test_callers_no_grad_and_default_type_change_nothing(market, run, tmp_path):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            leadline.train(market, tmp_path, steps=40, device="cpu", settings=TINY)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_run(tmp_path, run)


def test_finer_prices_in_the_test_part_do_not_change_the_features(market):
    values = market.values * [[2], [1], [2], [1]]
    values[-1, 2, 9] += 1
    halved = replace(market.instrument, tick_nanos=market.instrument.tick_nanos // 2, origins={"tick_size": INFERRED})
    finer = prepare(replace(market, values=values, instrument=halved), CONFIG, BOOK)
    np.testing.assert_array_equal(finer.features[:-1], prepare(market, CONFIG, BOOK).features[:-1])


def test_horizons_may_be_durations(market, tmp_path):
    leadline.train(market, tmp_path, horizons=["2s", 30, "100 ms"], steps=5, device="cpu", settings=TINY)
    model = leadline.load(tmp_path, device="cpu")
    assert model.horizons == ("100ms", 30, "2s")
    assert "p_up_2s" in model.predict(market).column_names
    assert model.evaluate(market)["median_seconds"]["2s"] == 2
