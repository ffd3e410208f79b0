"""A target network that slows down while the values drift."""

import torch
from torch import Tensor

from leadline.agents.components.base import Component, Context, Lesson
from leadline.training.telemetry import Gauge

_PACE = 0.01


def relative_drift(value: Tensor, usual: Tensor) -> Tensor:
    return (value - usual).abs() / usual.abs().clamp(min=1)


def slowed(tau: Tensor, drift: Tensor) -> Tensor:
    return tau / (1 + drift.clamp(0, 4))


class Polyak(Component):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gauges = [Gauge("usual_q", "polyak", resets="run", logged=False), Gauge("relative_q_drift", "polyak")]

    def steer(self) -> None:
        self.telemetry["tau"].copy_(slowed(self.telemetry["tau"], self.telemetry["relative_q_drift"]))

    def watch(self, lesson: Lesson) -> None:
        usual = self.telemetry["usual_q"]
        value = torch.where(lesson.finite, lesson.taken_values.mean(), usual)
        self.telemetry["relative_q_drift"].copy_(relative_drift(value, usual))
        usual.lerp_(value, _PACE)
