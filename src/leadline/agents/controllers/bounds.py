"""Bounds on the returns and on the trunk's features, far outside their usual sizes."""

import torch
from torch import Tensor

from leadline.agents.components.base import Context, Encoder, Lesson, ReplayTransform
from leadline.agents.controllers.measures import percentile_99
from leadline.agents.replay import Batch
from leadline.training.telemetry import OPEN_LOOP, Gauge

_LEAST = 100.0, 10.0  # of returns and of features. A rare loss must stay large enough to be feared.


def bound(percentile: Tensor, least: float) -> Tensor:
    return (10 * percentile).clamp(min=least)


class Bounds(Encoder, ReplayTransform):
    rank = 1
    most: Tensor

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.register_buffer("most", torch.tensor(_LEAST[1]))
        self.gauges = [
            Gauge("percentiles", "bounds", (2,), "run", pace=OPEN_LOOP, logged=False),
            *(Gauge(name, "bounds") for name in ("return_bound", "feature_bound")),
        ]

    def steer(self) -> None:
        returns, features = map(bound, self.telemetry["percentiles"], _LEAST)
        self.telemetry["return_bound"].copy_(returns)
        self.most.copy_(self.telemetry["feature_bound"].copy_(features))

    def encode(self, features: Tensor, window: Tensor) -> Tensor:
        return features.clamp(-self.most, self.most)

    def transform(self, batch: Batch) -> Batch:
        return batch._replace(
            returns=batch.returns.clamp(-self.telemetry["return_bound"], self.telemetry["return_bound"])
        )

    def watch(self, lesson: Lesson) -> None:
        sizes = torch.stack([lesson.batch.returns, lesson.features.abs().amax(1)])
        self.telemetry.observe("percentiles", percentile_99(sizes), lesson.finite)
