"""What training leaves in `signals.jsonl`, in TensorBoard's files and in the report."""

import importlib.util
from dataclasses import replace

import numpy as np
import pytest
from forecasting import ALL_CONTROLLERS, assert_same_run, interrupt_at, read_telemetry
from sample_data import TINY
from sklearn.metrics import roc_auc_score

import leadline
from leadline import LeadlineError
from leadline.data.market import DAY_NS
from leadline.training import loop


def test_log_has_a_row_for_every_update_however_seldom_the_host_reads_it(market, run, tmp_path, monkeypatch):
    rows = read_telemetry(run)
    assert [row["step"] for row in rows] == list(range(1, 41))
    assert [row["step"] for row in rows if "validation_loss" in row] == [23, 40]
    assert len({row["train_loss"] for row in rows}) == 40 and len(rows[0]["horizon_loss"]) == 2
    monkeypatch.setattr(loop, "_STEPS_PER_SYNC", {"cpu": 7})
    leadline.train(market, tmp_path, steps=40, device="cpu", settings=TINY)
    assert_same_run(tmp_path, run)


def test_resumed_run_drops_the_rows_after_its_checkpoint_and_refuses_a_log_that_lost_some(
    market, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, 50)
        leadline.train(market, tmp_path, steps=60, device="cpu", settings=TINY)
    whole = (tmp_path / "signals.jsonl").read_text()
    (tmp_path / "signals.jsonl").write_text(whole[:100])
    with pytest.raises(LeadlineError, match="shorter than at the checkpoint"):
        leadline.train(market, tmp_path, resume=True, device="cpu")
    (tmp_path / "signals.jsonl").write_text(whole + '{"step": 47, "train_lo')
    leadline.train(market, tmp_path, resume=True, device="cpu")
    assert [row["step"] for row in read_telemetry(tmp_path)] == list(range(1, 61))


def test_tensorboard_gets_the_same_numbers_and_a_replaced_run_leaves_none_behind(market, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for steps in 9, 5:
        leadline.train(market, tmp_path, steps=steps, force=True, settings=TINY | {"train.tensorboard": True})
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("horizon_loss/100")
    assert [scalar.value for scalar in scalars] == pytest.approx(
        [row["horizon_loss"][1] for row in read_telemetry(tmp_path)]
    )


def test_tensorboard_that_cannot_be_written_is_refused_before_training(market, tmp_path, monkeypatch):
    with pytest.raises(LeadlineError, match="Give one as `out`"):
        leadline.train(market, settings={"train.tensorboard": True})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(LeadlineError, match=r"pip install '.\[tensorboard\]'"):
        leadline.train(market, tmp_path, settings={"train.tensorboard": True})


def test_report_shows_controllers_buckets_and_each_days_auc(market, tmp_path):
    week = replace(market, ts=market.ts + np.arange(len(market)) // 2500 * DAY_NS)
    model = leadline.train(week, tmp_path, steps=20, device="cpu", settings=TINY | ALL_CONTROLLERS)
    by_day, page = model.metrics["auc_by_day"]["30"], (tmp_path / "report.html").read_text()
    assert (
        list(by_day) == list(model.metrics["baselines"]["logistic"]["auc_by_day"]["30"]) == ["2000-01-09", "2000-01-10"]
    )
    moves, probabilities = (
        week.mid[17_530:] - week.mid[17_500:-30],
        model.predict(week)["p_up_30"].to_numpy()[17_500:-30],
    )
    assert by_day["2000-01-10"] == pytest.approx(
        roc_auc_score(moves[moves != 0] > 0, probabilities[moves != 0]), abs=1e-4
    )
    for shown in (
        "AUC by day",
        "Time constants by bucket",
        "uncertainty weight",
        "smoothness penalty",
        "bucket activity",
    ):
        assert shown in page


def test_someone_elses_tensorboard_files_are_not_removed(market, tmp_path):
    (tmp_path / "tensorboard").mkdir()
    (theirs := tmp_path / "tensorboard/events.out.tfevents.1").touch()
    for _ in range(2):
        leadline.train(market, tmp_path, steps=1, device="cpu", force=True, settings=TINY | {"train.tensorboard": True})
    assert (theirs.exists(), len(list(theirs.parent.iterdir()))) == (True, 2)


def test_run_that_diverges_leaves_the_rows_that_led_there(market, tmp_path):
    with pytest.raises(LeadlineError, match="Training stopped"):
        leadline.train(market, tmp_path, device="cpu", settings=TINY | {"train.learning_rate": 1e30})
    assert read_telemetry(tmp_path)[0]["step"] == 1
