"""The plan, the batches and the loss of a network's training step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from forecasting import assert_replay_equals_eager, make_step
from sample_data import TINY

import leadline
from leadline import LeadlineError
from leadline.data.synthetic import synthetic_market
from leadline.features.labels import UNKNOWN
from leadline.features.sets import BOOK
from leadline.forecast.config import ForecastConfig, TrainConfig
from leadline.forecast.models import Network
from leadline.forecast.training import batches
from leadline.forecast.training.batches import BatchSampler, TrainingPlan
from leadline.forecast.training.trainer import loss_sums
from leadline.training.capture import capture

CONFIG, CPU = ForecastConfig(), torch.device("cpu")


@pytest.mark.parametrize("shard_steps", [0, 2])
def test_batches_run_through_the_training_part_and_its_mirror_image(data, shard_steps):
    features = np.arange(1, 8, dtype=np.float32)[:, None].repeat(len(BOOK), 1)
    labels = np.int8([1, -1, 0, UNKNOWN, 1, 1, 1])[:, None]
    numbered = replace(data, split=replace(data.split, train=slice(0, 5)), features=features, labels=labels)
    sampler, windows = BatchSampler(numbered, TrainingPlan(2, 4, 1, 1, shard_steps), CPU), []
    assert sampler.starts[1] == sampler.starts[0] + 5
    sampler.starts[0] = 0
    with sampler.feeding(lambda: windows.append(sampler.next())) as step:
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
    for train_step in steps:
        with train_step.sampler.feeding(capture(train_step, train_step.state().values())) as step:
            for _ in range(20):
                step()
    assert torch.equal(steps[0].optimizer.weights, steps[1].optimizer.weights)


def test_loss_counts_a_rise_only_where_the_mid_moved():
    sums, counts = loss_sums(torch.ones(1, 4, 1, 2), torch.tensor([[[1], [-1], [0], [UNKNOWN]]], dtype=torch.int8))
    hit, miss = np.log1p(np.exp([-1, 1]))
    assert counts.tolist() == [[2, 3]]
    assert sums[0].tolist() == pytest.approx([hit + miss, 2 * hit + miss])


def test_horizons_weigh_the_same_once_each_has_enough_outcomes():
    assert TrainConfig().weights({30: 30, 90: 90}, (), 10**9) == [0.5, 0.5]
    assert TrainConfig().weights({30: 30, 90: 90}, (), 9000) == [0.75, 0.25]
    assert TrainConfig(horizons=(90, 30), horizon_weights=(4, 1)).weights({30: 30, 90: 90}, (90, 30), 9000) == [
        0.2,
        0.8,
    ]


def test_state_is_carried_from_step_to_step(data):
    step, _ = make_step(data, "cpu")
    step.optimizer.rates.zero_()
    twin = BatchSampler(data, TrainingPlan(8, 64, 1, 1), CPU)
    twin.starts.copy_(step.sampler.starts)
    step(), step()
    expected = step.network(*twin.next()[:2], step.network.initial_state(8))[1]
    torch.testing.assert_close(step.state()["lanes.state.2"], expected[2], atol=1e-5, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch_size", "window", "tf32"), [(8, 32, False), (37, 65, True), (1024, 256, True)])
def test_graph_replay_equals_the_eager_step(data, batch_size, window, tf32):
    assert_replay_equals_eager(data, batch_size, window, tf32)


def test_step_that_is_not_finite_changes_nothing_and_is_counted(data, device):
    step, _ = make_step(data, device)
    run = capture(step, step.state().values())
    run()
    before = {name: tensor.clone() for name, tensor in step.state().items()}
    step.sampler.resident[0][:, 3] = torch.nan
    run()
    changed = {name for name, tensor in step.state().items() if not torch.equal(tensor, before[name])}
    assert changed == {"optimizer.skipped", "optimizer.streak", "optimizer.longest_streak", "lanes.taken"}


def test_batch_shrinks_to_fit_memory_unless_it_was_set(data, monkeypatch, capsys):
    window_bytes = 32 * batches.step_bytes_per_event(Network(CONFIG.model, "book", data.spans))
    monkeypatch.setattr(batches, "_free_bytes", lambda *_: 20 * window_bytes)
    assert batches.make_plan(data, CONFIG, CPU).lanes == 16
    assert "(train.lanes) of 16," in capsys.readouterr().err
    with pytest.raises(LeadlineError, match="needs about"):
        batches.make_plan(data, ForecastConfig(train=TrainConfig(lanes=64)), CPU)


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
    assert ", to fit the" in notes and "in shards" in notes
