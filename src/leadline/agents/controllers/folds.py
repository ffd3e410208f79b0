"""A gentle start on each fold's new data."""

from typing import TYPE_CHECKING

from torch import Tensor

from leadline.agents.components.base import Component, Context
from leadline.training.telemetry import Gauge

if TYPE_CHECKING:
    from leadline.agents.algorithms.dqn import Dqn

_FAST, _SLOW = 0.1, 0.001


def shares_of_rate_and_clip(fast: Tensor, slow: Tensor) -> tuple[Tensor, Tensor]:
    warmth = (fast / slow.clamp(min=1e-30)).clamp(0, 1)
    return warmth.clamp(min=0.05), 0.1 + 0.9 * warmth


class WarmUp(Component):
    """A new fold zeroes the fast mean of the gradient's norm, and keeps the slow one."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.gauges = [
            *(Gauge(name, "warm-up") for name in ("rate_share", "clip_share")),
            Gauge("fast_norm", "warm-up", logged=False),
            *(Gauge(name, "warm-up", resets="run", logged=False) for name in ("slow_norm", "norm_count")),
        ]

    def attach(self, learner: "Dqn") -> None:
        super().attach(learner)
        self._norm = learner.optimizer.gradient_norm

    def steer(self) -> None:
        """The slow mean starts as a plain mean, or the first gradient would rule it for a thousand rounds."""
        telemetry, measured = self.telemetry, self._norm > 0
        telemetry["slow_norm"].lerp_(self._norm, measured / telemetry["norm_count"].add_(measured).clamp(1, 1 / _SLOW))
        rate, clip = shares_of_rate_and_clip(telemetry["fast_norm"].lerp_(self._norm, _FAST), telemetry["slow_norm"])
        telemetry["rate_share"].copy_(rate)
        telemetry["clip_share"].copy_(clip)
