"""Measures that several controllers take."""

from torch import Tensor

from leadline.training.telemetry import OPEN_LOOP, Gauge, Telemetry

_READY_AT = 0.1  # a loss is mostly the market's noise, so it never falls far


def percentile_99(values: Tensor) -> Tensor:
    """Of the sizes along the last axis."""
    return values.abs().topk(values.shape[-1] // 100 + 1).values[..., -1]


def readiness(loss: Tensor, peak: Tensor) -> Tensor:
    """From 0 to 1, as the loss falls by a tenth from its peak."""
    return ((peak - loss) / (_READY_AT * peak + 1e-12)).clamp(0, 1)


def readiness_slots(name: str, producer: str) -> list[Gauge]:
    return [
        Gauge(name, producer),
        Gauge(f"{name}_loss", producer, pace=OPEN_LOOP, logged=False),
        Gauge(f"{name}_peak", producer, logged=False),
    ]


def watch_readiness(telemetry: Telemetry, name: str, loss: Tensor, finite: Tensor) -> None:
    telemetry.observe(f"{name}_loss", loss, finite)
    telemetry[name].copy_(
        readiness(telemetry[f"{name}_loss"], telemetry[f"{name}_peak"].clamp_(min=telemetry[f"{name}_loss"]))
    )
