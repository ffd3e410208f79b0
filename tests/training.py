"""What the tests of training share."""

import json
from dataclasses import replace

import torch

from leadline.forecast import trainer
from leadline.forecast.config import ForecastConfig
from leadline.forecast.model import Model
from leadline.forecast.plan import Plan
from leadline.forecast.step import TrainStep
from leadline.runtime.device import seeded
from leadline.runtime.settings import build

ALL_CONTROLLERS = {f"controllers.{name}": True for name in ("uncertainty", "balance", "smoothness", "routing")}


def make_step(data, device, lanes=8, window=32, shard_steps=0, settings=None, steps=100):
    config = build(ForecastConfig, settings or {})
    with seeded(0, torch.device(device)):
        model = Model([config.model], "book", data.spans).to(device)
        own = replace(data, features=data.features.copy())
        return TrainStep(model, own, Plan(lanes, window, steps, 100, shard_steps), config), model


def read_signals(run):
    return [json.loads(line) for line in (run / "signals.jsonl").read_text().splitlines()]


def assert_same_run(first, second):
    for name in ("model.safetensors", "checkpoint.safetensors", "signals.jsonl", "metrics.json"):
        assert (first / name).read_bytes() == (second / name).read_bytes(), name


def interrupt_at(monkeypatch, updates):
    look = trainer.Trainer._look

    def interrupting(self, wait):
        look(self, wait=wait)
        if self._history.updates == updates:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer.Trainer, "_look", interrupting)
