"""Telemetry: all that a learner measures and its controllers decide, as gauges in one tensor on the device."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

# The smallest and the largest share of its error by which one observation moves a smoothed gauge.
OPEN_LOOP, CLOSED_LOOP = (0.01, 1.0), (0.4, 1.0)
_ERROR_SMOOTHING = 0.02
_SMOOTHING_STATE = "seen", "error", "error_size"  # the hidden gauges behind a smoothed one


@dataclass(frozen=True)
class Gauge:
    name: str
    producer: str
    shape: tuple[int, ...] = ()
    resets: Literal["fold", "run", "never"] = "fold"  # a run that goes on with new data starts a fold
    initial: float = 0.0
    pace: tuple[float, float] | None = None  # the bounds on its smoothing rate, if it is smoothed
    logged: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Telemetry:
    """`telemetry[name]` is a gauge's view, to read or to change in place.

    All views share one version counter, so clone any that a loss is made from.
    """

    def __init__(self, gauges: Iterable[Gauge], device: torch.device) -> None:
        self._gauges: dict[str, Gauge] = {}
        for gauge in gauges:
            if gauge.name in self._gauges:
                raise ValueError(f"{self._gauges[gauge.name].producer} and {gauge.producer} both produce {gauge.name}")
            self._gauges[gauge.name] = gauge
            for name in (f"{gauge.name}.{suffix}" for suffix in _SMOOTHING_STATE if gauge.pace):
                self._gauges[name] = replace(gauge, name=name, initial=0.0, pace=None, logged=False)
        self.logged = [gauge for gauge in self._gauges.values() if gauge.logged]
        self._order = self.logged + [gauge for gauge in self._gauges.values() if not gauge.logged]
        initial = [gauge.initial for gauge in self._order for _ in range(gauge.size)]
        self.values = torch.tensor(initial, dtype=torch.float32, device=device)
        self.logged_values = self.values[: sum(gauge.size for gauge in self.logged)]
        self._views = self.named(self.values)

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def span(self, names: Sequence[str]) -> Tensor:
        """Returns one view of logged gauges that were declared one after another, to set them all at once."""
        first = [gauge.name for gauge in self._order].index(names[0])
        gauges = self._order[first : first + len(names)]
        assert [gauge.name for gauge in gauges] == list(names)
        start = sum(gauge.size for gauge in self._order[:first])
        return self.values[start : start + sum(gauge.size for gauge in gauges)]

    def named(self, values: Tensor) -> dict[str, Tensor]:
        """Returns each gauge's view of `values`, which is laid out like `self.values`."""
        parts = values.split_with_sizes([gauge.size for gauge in self._order])
        return {gauge.name: part.view(gauge.shape) for gauge, part in zip(self._order, parts, strict=True)}

    def put(self, name: str, value: Tensor, where: Tensor) -> None:
        self[name].copy_(torch.where(where, value, self[name]))

    def observe(self, name: str, observation: Tensor, where: Tensor | None = None) -> None:
        """Moves a gauge toward an observation: slowly while its errors cancel out, and quickly while they do not."""
        pace = self._gauges[name].pace
        assert pace is not None
        value = self[name]
        seen, mean_error, mean_size = (self[f"{name}.{suffix}"] for suffix in _SMOOTHING_STATE)
        where = torch.ones_like(seen, dtype=torch.bool) if where is None else where
        smooths, error = where & (seen > 0), observation - value
        torch.where(smooths, mean_error.lerp(error, _ERROR_SMOOTHING), mean_error, out=mean_error)
        torch.where(smooths, mean_size.lerp(error.abs(), _ERROR_SMOOTHING), mean_size, out=mean_size)
        rate = (mean_error.abs() / mean_size.clamp(min=1e-30)).clamp(*pace)
        self.put(name, torch.where(smooths, value + rate * error, observation), where)
        seen.masked_fill_(where, 1)

    def inherit(self, stored: Mapping[str, Tensor], boundary: Literal["fold", "run"]) -> None:
        """Takes from earlier telemetry the gauges that do not reset at this boundary."""
        for name, gauge in self._gauges.items():
            if name in stored and gauge.resets not in ("fold", boundary):
                self[name].copy_(stored[name])
