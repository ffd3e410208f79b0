import shutil
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from forecasting import assert_replay_equals_eager, assert_same_run, interrupt_at, make_step, read_signals
from made_up import TINY, TINY_FLAGS, cut

import leadline
from leadline import LeadlineError
from leadline.data.grid import INFERRED
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features.labels import UNKNOWN
from leadline.features.sets import BOOK
from leadline.forecast import job
from leadline.forecast import plan as planning
from leadline.forecast.batches import BatchSampler
from leadline.forecast.config import ForecastConfig, TrainConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.models import Network
from leadline.forecast.plan import TrainingPlan
from leadline.forecast.step import loss_sums
from leadline.training import loop
from leadline.training.capture import capture

CONFIG, CPU = ForecastConfig(), torch.device("cpu")


@pytest.mark.parametrize("shard_steps", [0, 2])
def test_lanes_run_through_the_training_part_and_its_mirror_image(data, shard_steps):
    features = np.arange(1, 8, dtype=np.float32)[:, None].repeat(40, 1)
    labels = np.int8([1, -1, 0, UNKNOWN, 1, 1, 1])[:, None]
    own = replace(data, split=replace(data.split, train=slice(0, 5)), features=features, labels=labels)
    lanes, windows = BatchSampler(own, TrainingPlan(2, 4, 1, 1, shard_steps), CPU), []
    assert lanes.starts[1] == lanes.starts[0] + 5
    lanes.starts[0] = 0
    with lanes.feeding(lambda: windows.append(lanes.next())) as step:
        step(), step(), step()
    seen, resets, outcomes = (torch.cat(parts, 1)[0] for parts in zip(*windows, strict=True))
    np.testing.assert_array_equal(seen, np.r_[features[:5], features[:5] * BOOK.signs, features[:2]])
    assert resets.nonzero().flatten().tolist() == [0, 5, 10]
    assert outcomes.flatten().tolist() == [1, -1, 0, UNKNOWN, 1, -1, 1, 0, UNKNOWN, -1, 1, -1]


@pytest.mark.parametrize("memory", ["1B", "150kB"])
def test_data_in_shards_gives_the_weights_that_data_held_whole_does(market, tmp_path, device, memory, capsys):
    settings = TINY | {"train.lanes": 7}
    leadline.train(market, tmp_path / "whole", steps=60, device=device, settings=settings)
    leadline.train(
        market, tmp_path / "shards", steps=60, device=device, settings=settings | {"train.data_memory": memory}
    )
    assert capsys.readouterr().err.count("in shards") == 1
    assert (tmp_path / "whole/model.safetensors").read_bytes() == (tmp_path / "shards/model.safetensors").read_bytes()


@pytest.mark.gpu
def test_shards_keep_up_with_full_size_steps_that_run_far_ahead_of_the_host(data):
    steps = [make_step(data, "cuda", 1024, 256, shard_steps)[0] for shard_steps in (0, 3)]
    for own in steps:
        with own.lanes.feeding(capture(own, own.state().values())) as step:
            for _ in range(20):
                step()
    assert torch.equal(steps[0].optimizer.weights, steps[1].optimizer.weights)


def test_loss_counts_a_rise_only_where_the_mid_moved():
    sums, counts = loss_sums(torch.ones(1, 4, 1, 2), torch.tensor([[[1], [-1], [0], [UNKNOWN]]], dtype=torch.int8))
    hit, miss = np.log1p(np.exp([-1, 1]))
    assert counts.tolist() == [[2, 3]]
    assert sums[0].tolist() == pytest.approx([hit + miss, 2 * hit + miss])


def test_horizons_weigh_the_same_once_each_has_outcomes_enough():
    assert TrainConfig().weights({30: 30, 90: 90}, 10**9) == [0.5, 0.5]
    assert TrainConfig().weights({30: 30, 90: 90}, 9000) == [0.75, 0.25]
    assert TrainConfig(horizons=(90, 30), horizon_weights=(4, 1)).weights({30: 30, 90: 90}, 9000) == [0.2, 0.8]


def test_state_is_carried_from_step_to_step(data):
    step, model = make_step(data, "cpu")
    step.optimizer.rates.zero_()
    twin = BatchSampler(data, TrainingPlan(8, 64, 1, 1), CPU)
    twin.starts.copy_(step.lanes.starts)
    step(), step()
    expected = model(*twin.next()[:2], model.initial_state(8))[1]
    torch.testing.assert_close(step.state()["lanes.state.3"], expected[3], atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("lanes", "window", "tf32"), [(8, 32, False), (37, 65, True), (1024, 256, True)])
def test_graph_replay_equals_the_eager_step(data, lanes, window, tf32):
    assert_replay_equals_eager(data, lanes, window, tf32)


def test_step_that_is_not_finite_changes_nothing_and_is_counted(data, device):
    step, _ = make_step(data, device)
    run = capture(step, step.state().values())
    run()
    before = {name: tensor.clone() for name, tensor in step.state().items()}
    step.lanes.held[0][:, 3] = torch.nan
    run()
    changed = {name for name, tensor in step.state().items() if not torch.equal(tensor, before[name])}
    assert changed == {"optimizer.skipped", "optimizer.streak", "optimizer.longest_streak", "lanes.taken"}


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
    training, rows = model.metrics["training"], read_signals(tmp_path)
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


def test_batch_shrinks_to_fit_memory_unless_it_was_set(data, monkeypatch, capsys):
    lane_bytes = 32 * planning.step_bytes_per_event(Network(CONFIG.model, "book", data.spans))
    monkeypatch.setattr(planning, "_free_bytes", lambda *_: 20 * lane_bytes)
    assert planning.make_plan(data, CONFIG, CPU).lanes == 16
    assert "Using 16 lanes" in capsys.readouterr().err
    with pytest.raises(LeadlineError, match="needs about"):
        planning.make_plan(data, ForecastConfig(train=TrainConfig(lanes=64)), CPU)


@pytest.mark.gpu
def test_large_market_trains_within_four_gigabytes(capsys):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3.5e9 / torch.cuda.mem_get_info()[1])
    try:
        metrics = leadline.train(
            replace(synthetic_market(16_000_000), segment_starts=np.arange(0, 16_000_000, 100_000)),
            steps=30,
            device="cuda",
        ).metrics
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert metrics["training"]["updates"] == 30
    notes = capsys.readouterr().err
    assert "lanes, to fit" in notes and "in shards" in notes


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

    monkeypatch.setattr(job, "prepare", slow_prepare)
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
