"""Measures that several controllers take."""

from torch import Tensor

from leadline.training.telemetry import OPEN_LOOP, Bus, Slot

_READY_AT = 0.1  # a loss is mostly the market's noise, so it never falls far


def percentile_99(values: Tensor) -> Tensor:
    """Of the sizes along the last axis."""
    return values.abs().topk(values.shape[-1] // 100 + 1).values[..., -1]


def readiness(loss: Tensor, peak: Tensor) -> Tensor:
    """From 0 to 1, as the loss falls by a tenth from its peak."""
    return ((peak - loss) / (_READY_AT * peak + 1e-12)).clamp(0, 1)


def readiness_slots(name: str, producer: str) -> list[Slot]:
    return [
        Slot(name, producer),
        Slot(f"{name}_loss", producer, pace=OPEN_LOOP, logged=False),
        Slot(f"{name}_peak", producer, logged=False),
    ]


def watch_readiness(bus: Bus, name: str, loss: Tensor, finite: Tensor) -> None:
    bus.observe(f"{name}_loss", loss, finite)
    bus[name].copy_(readiness(bus[f"{name}_loss"], bus[f"{name}_peak"].clamp_(min=bus[f"{name}_loss"])))
