"""The signal bus: all that a learner measures and its controllers decide, in one tensor on the device."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

# The least and the most that one observation moves a smoothed slot, as shares of its error.
OPEN_LOOP, CLOSED_LOOP = (0.01, 1.0), (0.4, 1.0)
_ERROR_PACE = 0.02
_HELPERS = "seen", "error", "error_size"


@dataclass(frozen=True)
class Gauge:
    name: str
    producer: str
    shape: tuple[int, ...] = ()
    resets: Literal["fold", "run", "never"] = "fold"  # a run that goes on with new data starts a fold
    initial: float = 0.0
    pace: tuple[float, float] | None = None  # if it is smoothed
    logged: bool = True


class Telemetry:
    """`bus[name]` is a view, to read or to change in place.

    All views share one version counter, so clone any that a loss is made from.
    """

    def __init__(self, gauges: Iterable[Gauge], device: torch.device) -> None:
        self._gauges: dict[str, Gauge] = {}
        for gauge in gauges:
            if gauge.name in self._gauges:
                raise ValueError(f"{self._gauges[gauge.name].producer} and {gauge.producer} both produce {gauge.name}")
            self._gauges[gauge.name] = gauge
            for name in (f"{gauge.name}.{helper}" for helper in _HELPERS if gauge.pace):
                self._gauges[name] = replace(gauge, name=name, initial=0.0, pace=None, logged=False)
        self.logged = [gauge for gauge in self._gauges.values() if gauge.logged]
        self._order = self.logged + [gauge for gauge in self._gauges.values() if not gauge.logged]
        initial = [gauge.initial for gauge in self._order for _ in range(math.prod(gauge.shape))]
        self.values = torch.tensor(initial, dtype=torch.float32, device=device)
        self.logged_values = self.values[: sum(math.prod(gauge.shape) for gauge in self.logged)]
        self._views = self.named(self.values)

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def span(self, names: Sequence[str]) -> Tensor:
        """One view of logged slots that were declared one after another, to set them all at once."""
        first = [gauge.name for gauge in self._order].index(names[0])
        assert [gauge.name for gauge in self._order[first : first + len(names)]] == list(names)
        start, size = (
            sum(math.prod(gauge.shape) for gauge in own)
            for own in (self._order[:first], self._order[first:][: len(names)])
        )
        return self.values[start : start + size]

    def named(self, values: Tensor) -> dict[str, Tensor]:
        """Each slot's view of a copy of `self.values`."""
        parts = values.split_with_sizes([math.prod(gauge.shape) for gauge in self._order])
        return {gauge.name: part.view(gauge.shape) for gauge, part in zip(self._order, parts, strict=True)}

    def put(self, name: str, value: Tensor, where: Tensor) -> None:
        self[name].copy_(torch.where(where, value, self[name]))

    def observe(self, name: str, observation: Tensor, where: Tensor | None = None) -> None:
        """Smooth: slowly while the errors cancel out, and quickly while they lean one way."""
        pace = self._gauges[name].pace
        assert pace is not None
        value, (seen, error, size) = self[name], (self[f"{name}.{helper}"] for helper in _HELPERS)
        where = torch.ones_like(seen, dtype=torch.bool) if where is None else where
        follows, miss = where & (seen > 0), observation - value
        torch.where(follows, error.lerp(miss, _ERROR_PACE), error, out=error)
        torch.where(follows, size.lerp(miss.abs(), _ERROR_PACE), size, out=size)
        share = (error.abs() / size.clamp(min=1e-30)).clamp(*pace)
        self.put(name, torch.where(follows, value + share * miss, observation), where)
        seen.masked_fill_(where, 1)

    def inherit(self, stored: Mapping[str, Tensor], boundary: Literal["fold", "run"]) -> None:
        """Take from an earlier bus the slots that last over this boundary."""
        for name, gauge in self._gauges.items():
            if name in stored and gauge.resets not in ("fold", boundary):
                self[name].copy_(stored[name])
