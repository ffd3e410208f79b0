"""What the tests of training share."""

import json
from dataclasses import replace
from unittest import mock

import torch

from leadline.forecast import calibration
from leadline.forecast.builtin_predictors import NetworkSum
from leadline.forecast.config import ForecastConfig
from leadline.forecast.predictor import ForecastModel
from leadline.forecast.training.batches import TrainingPlan
from leadline.forecast.training.trainer import TrainStep
from leadline.runs.settings import build_config
from leadline.runtime.device import matmul_precision, seeded
from leadline.training.capture import capture
from leadline.training.loop import Trainer

REAL_BOOKS = [
    "databento-csv/SOUN_2025-05-02.mbp-10.csv.gz",
    "databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst",
    "lobster/AMZN_message_20k.csv.gz",
]
ALL_CONTROLLERS = {f"controllers.{name}": True for name in ("uncertainty", "balance", "smoothness", "routing")}


def make_step(data, device, batch_size=8, window=32, shard_steps=0, settings=None, steps=100):
    """Returns a training step, and the model that it trains. The baselines are not fitted, so their logits are 0."""
    config = build_config(ForecastConfig, settings or {})
    with seeded(0, torch.device(device)):
        model = ForecastModel(NetworkSum([config.model], "book", data.spans), data.spans).to(device)
        data = replace(data, features=data.features.copy())
        plan = TrainingPlan(batch_size, window, steps, 100, shard_steps)
        return TrainStep(model.predictor.networks[0], model.baselines, data, plan, config), model


def fixed_factors(value):
    """Within this, runs use so much of their network, where validation might have switched it off."""
    return mock.patch.object(calibration, "choose_factors", lambda baseline, *_: torch.full(baseline.shape[:2], value))


def assert_replay_equals_eager(data, batch_size, window, tf32, settings=None):
    eager, graphed = (make_step(data, "cuda", batch_size, window, settings=settings)[0] for _ in range(2))
    with matmul_precision(tf32=tf32):
        replay = capture(graphed, graphed.state().values())
        for _ in range(12):
            eager(), replay()
    assert graphed.optimizer.updates == 12
    for name, tensor in eager.state().items():
        assert torch.equal(tensor, graphed.state()[name]), name


def read_telemetry(run):
    return [json.loads(line) for line in (run / "signals.jsonl").read_text().splitlines()]


def assert_same_run(first, second):
    for name in ("model.safetensors", "checkpoint.safetensors", "signals.jsonl", "metrics.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def interrupt_at(monkeypatch, updates):
    drain = Trainer._drain_telemetry

    def interrupting(self, wait):
        drain(self, wait=wait)
        if self.state.steps == updates:
            raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_drain_telemetry", interrupting)
