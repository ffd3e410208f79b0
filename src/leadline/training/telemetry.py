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
class Slot:
    name: str
    producer: str
    shape: tuple[int, ...] = ()
    resets: Literal["fold", "run", "never"] = "fold"  # a run that goes on with new data starts a fold
    initial: float = 0.0
    pace: tuple[float, float] | None = None  # if it is smoothed
    logged: bool = True


class Bus:
    """`bus[name]` is a view, to read or to change in place.

    All views share one version counter, so clone any that a loss is made from.
    """

    def __init__(self, slots: Iterable[Slot], device: torch.device) -> None:
        self._slots: dict[str, Slot] = {}
        for slot in slots:
            if slot.name in self._slots:
                raise ValueError(f"{self._slots[slot.name].producer} and {slot.producer} both produce {slot.name}")
            self._slots[slot.name] = slot
            for name in (f"{slot.name}.{helper}" for helper in _HELPERS if slot.pace):
                self._slots[name] = replace(slot, name=name, initial=0.0, pace=None, logged=False)
        self.logged = [slot for slot in self._slots.values() if slot.logged]
        self._order = self.logged + [slot for slot in self._slots.values() if not slot.logged]
        initial = [slot.initial for slot in self._order for _ in range(math.prod(slot.shape))]
        self.values = torch.tensor(initial, dtype=torch.float32, device=device)
        self.logged_values = self.values[: sum(math.prod(slot.shape) for slot in self.logged)]
        self._views = self.named(self.values)

    def __getitem__(self, name: str) -> Tensor:
        return self._views[name]

    def __contains__(self, name: str) -> bool:
        return name in self._views

    def span(self, names: Sequence[str]) -> Tensor:
        """One view of logged slots that were declared one after another, to set them all at once."""
        first = [slot.name for slot in self._order].index(names[0])
        assert [slot.name for slot in self._order[first : first + len(names)]] == list(names)
        start, size = (
            sum(math.prod(slot.shape) for slot in own)
            for own in (self._order[:first], self._order[first:][: len(names)])
        )
        return self.values[start : start + size]

    def named(self, values: Tensor) -> dict[str, Tensor]:
        """Each slot's view of a copy of `self.values`."""
        parts = values.split_with_sizes([math.prod(slot.shape) for slot in self._order])
        return {slot.name: part.view(slot.shape) for slot, part in zip(self._order, parts, strict=True)}

    def put(self, name: str, value: Tensor, where: Tensor) -> None:
        self[name].copy_(torch.where(where, value, self[name]))

    def observe(self, name: str, observation: Tensor, where: Tensor | None = None) -> None:
        """Smooth: slowly while the errors cancel out, and quickly while they lean one way."""
        pace = self._slots[name].pace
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
        for name, slot in self._slots.items():
            if name in stored and slot.resets not in ("fold", boundary):
                self[name].copy_(stored[name])
