"""The three controllers that set the horizons against each other. Every slot has a value a horizon."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leadline.training.telemetry import OPEN_LOOP, Gauge, Telemetry

MIN_SMOOTHNESS = 1e-4
_TINY = 1e-12


def jitter(values: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean squared change of [lanes, steps, horizons] over the chosen neighbours, and whether there are any."""
    count = pairs.sum(1).sum(0)
    return (values.diff(dim=1).square() * pairs).sum(1).sum(0) / count.clamp(min=1), count > 0


class Uncertainty:
    """Weighs a horizon by `1 / (2 · its loss)`: where a learned uncertainty would settle, with nothing to learn."""

    def __init__(self, horizons: int) -> None:
        self.gauges = [Gauge("loss_weight", "uncertainty", (horizons,), initial=1.0)]

    def update(self, telemetry: Telemetry, present: Tensor) -> None:
        telemetry.put("loss_weight", 0.5 / telemetry["horizon_loss"].clamp(min=1e-3), present)


class Balance:
    """Lets the horizons with the higher losses pull up to twice as hard on the layers that all of them share."""

    def __init__(self, horizons: int) -> None:
        self.gauges = [
            Gauge("trunk_gain", "balance", (horizons,), initial=1.0),
            Gauge("loss_spread", "balance", pace=OPEN_LOOP),
        ]

    def update(self, telemetry: Telemetry, present: Tensor) -> None:
        losses, count = telemetry["horizon_loss"], present.sum()
        apart = (losses - (losses * present).sum() / count.clamp(min=1)) * present
        z = apart * (apart.square().sum() / count.clamp(min=1) + _TINY).rsqrt() * (count >= 3)
        telemetry.observe("loss_spread", z.abs().amax(), count >= 3)
        telemetry["trunk_gain"].copy_((1 + z / telemetry["loss_spread"].clamp(min=1e-3)).clamp(1, 2))


class Smoothness:
    """Penalises a long horizon's forecast for jumping more than the shortest one's does, scaled to its length."""

    def __init__(self, spans: Sequence[int], amplitude: float, device: torch.device) -> None:
        self._shares = torch.tensor([spans[0] / span for span in spans], device=device)
        self._amplitude = amplitude
        self.gauges = [Gauge("smoothness", "smoothness", (len(spans),), initial=MIN_SMOOTHNESS)]

    def update(self, telemetry: Telemetry, present: Tensor) -> None:
        target = (telemetry["jitter"][0] * self._shares).clamp(min=_TINY)
        telemetry["smoothness"].copy_((self._amplitude * (telemetry["jitter"] / target - 1)).clamp(MIN_SMOOTHNESS, 1))
