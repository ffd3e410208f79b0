import json
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from made_up import TINY, TINY_FLAGS, cut

import leadline
from leadline import LeadlineError
from leadline.data.features import MIRROR_SIGNS
from leadline.data.labels import UNKNOWN
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.forecast import plan as planning
from leadline.forecast import trainer
from leadline.forecast.config import ForecastConfig, TrainConfig
from leadline.forecast.dataset import prepare
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan
from leadline.forecast.step import DeviceData, Lanes, TrainStep, loss_sums
from leadline.runtime.capture import capture
from leadline.runtime.device import matmul_precision, seeded

CONFIG, CPU = ForecastConfig(), torch.device("cpu")


@pytest.fixture(scope="module")
def data(market):
    return prepare(market, CONFIG)


def make_step(data, device, lanes=8, window=32):
    with seeded(0, torch.device(device)):
        model = Model(CONFIG.model, data.horizons)
        held = DeviceData.of(replace(data, features=data.features.copy()), torch.device(device))
        return TrainStep(model.to(device), held, Plan(lanes, window, 100, 100), CONFIG.train), model, held


def test_lanes_run_through_the_training_part_and_its_mirror_image():
    labels = torch.tensor([1, -1, 0, UNKNOWN, 1, 1, 1], dtype=torch.int8)[:, None]
    features = torch.arange(1.0, 8)[:, None].expand(7, 40)
    lanes = Lanes(DeviceData(features, torch.arange(7) == 0, labels, train_events=5), lanes=2, window=4)
    assert lanes.cursors[1] == lanes.cursors[0] + 5
    lanes.cursors[0] = 0
    seen, resets, outcomes = (torch.cat(parts, 1)[0] for parts in zip(*(lanes.next() for _ in range(3)), strict=True))
    assert torch.equal(seen, torch.cat([features[:5], features[:5] * torch.from_numpy(MIRROR_SIGNS), features[:2]]))
    assert resets.nonzero().flatten().tolist() == [0, 5, 10]
    assert outcomes.flatten().tolist() == [1, -1, 0, UNKNOWN, 1, -1, 1, 0, UNKNOWN, -1, 1, -1]


def test_loss_counts_a_rise_only_where_the_mid_moved():
    sums, counts = loss_sums(torch.ones(1, 4, 1, 2), torch.tensor([[[1], [-1], [0], [UNKNOWN]]], dtype=torch.int8))
    hit, miss = np.log1p(np.exp([-1, 1]))
    assert counts.tolist() == [[2, 3]]
    assert sums[0].tolist() == pytest.approx([hit + miss, 2 * hit + miss])


def test_horizons_weigh_the_same_once_each_has_outcomes_enough():
    assert TrainConfig().weights((30, 90), 10**9) == [0.5, 0.5]
    assert TrainConfig().weights((30, 90), 9000) == [0.75, 0.25]
    assert TrainConfig(horizons=(90, 30), horizon_weights=(4, 1)).weights((30, 90), 9000) == [0.2, 0.8]


def test_state_is_carried_from_step_to_step(data):
    step, model, held = make_step(data, "cpu")
    step.optimizer._rates.zero_()
    twin = Lanes(held, 8, 64)
    twin.cursors.copy_(step.state()["lanes.cursors"])
    step(), step()
    expected = model(*twin.next()[:2], model.initial_state(8))[1]
    torch.testing.assert_close(step.state()["lanes.cell"], expected.cell, atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("lanes", "window", "tf32"), [(8, 32, False), (37, 65, True), (1024, 256, True)])
def test_graph_replay_equals_the_eager_step(data, lanes, window, tf32):
    eager, graphed = (make_step(data, "cuda", lanes, window)[0] for _ in range(2))
    with matmul_precision(tf32=tf32):
        replay = capture(graphed, graphed.state().values())
        for _ in range(12):
            eager(), replay()
    assert graphed.optimizer.updates == 12
    for name, tensor in eager.state().items():
        assert torch.equal(tensor, graphed.state()[name]), name


def test_step_that_is_not_finite_changes_nothing_and_is_counted(data, device):
    step, _, held = make_step(data, device)
    run = capture(step, step.state().values())
    run()
    before = {name: tensor.clone() for name, tensor in step.state().items()}
    held.features[:, 3] = torch.nan
    run()
    changed = {name for name, tensor in step.state().items() if not torch.equal(tensor, before[name])}
    assert changed == {"optimizer.skipped", "optimizer.streak", "optimizer.longest_streak", "lanes.cursors"}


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
    training, rows = (
        model.metrics["training"],
        list(map(json.loads, (tmp_path / "signals.jsonl").read_text().splitlines())),
    )
    assert training["best_update"] == min(rows, key=lambda row: row["validation_loss"])["step"]
    assert training["updates"] == max(training["best_update"], 50) + 30


def assert_same_run(first, second):
    for name in ("model.safetensors", "checkpoint.safetensors", "signals.jsonl", "metrics.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def test_run_killed_and_resumed_equals_one_left_alone(market, tmp_path, device, cli):
    write_dbn(market, tmp_path / "data")
    command = ["train", str(tmp_path / "data"), "--steps", "400", "--device", device, *TINY_FLAGS, "-o"]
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


def interrupt_at(monkeypatch, updates):
    look = trainer.Trainer._look

    def interrupting(self):
        look(self)
        if self._history.updates == updates:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "_look", interrupting)


@pytest.mark.parametrize(("updates", "seconds"), [(5, 30), (33, 0)], ids=["no checkpoint yet", "between validations"])
def test_resume_needs_no_settings(market, run, tmp_path, monkeypatch, updates, seconds):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(patch, updates)
        patch.setattr(trainer, "_CHECKPOINT_SECONDS", seconds)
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
    lane_bytes = 32 * planning.step_bytes_per_event(CONFIG.model, len(data.horizons))
    monkeypatch.setattr(planning, "_room_for_steps", lambda *_: 20 * lane_bytes)
    assert planning.make_plan(data, CONFIG, CPU).lanes == 16
    assert "Using 16 lanes" in capsys.readouterr().err
    with pytest.raises(LeadlineError, match="needs about"):
        planning.make_plan(data, ForecastConfig(train=TrainConfig(lanes=64)), CPU)


@pytest.mark.gpu
def test_large_market_trains_within_four_gigabytes(capsys):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3.5e9 / torch.cuda.mem_get_info()[1])
    try:
        metrics = leadline.train(synthetic_market(10_000_000), steps=30, device="cuda").metrics
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert metrics["training"]["updates"] == 30
    assert "lanes, to fit" in capsys.readouterr().err
