"""A grid of settings, run as parallel accounts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from leadline.data.market import Ints
from leadline.runs.settings import as_mapping, duration_ns, duration_text, full_name, override
from leadline.runtime.errors import LeadlineError
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Reals
from leadline.trading.simulator.accounts import Engine, SimOptions
from leadline.trading.simulator.params import ParamsBuilder, net_pnl
from leadline.trading.simulator.replay import ReplayInputs, batch_size, replay
from leadline.trading.simulator.structs import Records

_MAX_SETTINGS, _MAX_ON_AN_AXIS = 10**7, 10**6
_DRAWN_VALUES = 100
_SECTIONS = "strategy.", "risk.", "costs."
_FIXED = "strategy.name", "costs.multiplier", "costs.linear"

SweepAxes = dict[str, list[Any]]


def parse_axes(given: Mapping[str, Any] | Sequence[str] | str, config: BacktestConfig) -> SweepAxes:
    """From `KEY=A:B:N` and `KEY=a,b,c`, or from a mapping of keys to such texts or to lists."""
    if not isinstance(given, Mapping):
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) and "=" in text for text in texts):
            raise LeadlineError(f"--sweep {given}: write each as KEY=A:B:N, such as threshold=0:1:11, or as KEY=a,b,c.")
    pairs = given.items() if isinstance(given, Mapping) else [text.split("=", 1) for text in texts]
    known = [name for name in as_mapping(config) if name.startswith(_SECTIONS) and name not in _FIXED]
    axes: SweepAxes = {}
    for key, values in pairs:
        name = full_name(key.strip().replace("-", "_"), known, "cannot be swept")
        if name in axes:
            raise LeadlineError(f"--sweep: {name} is given twice.")
        listed = _listed(name, values, config)
        axes[name] = list(dict.fromkeys(_value_of(override(config, {name: value}), name) for value in listed))
        if (count := math.prod(map(len, axes.values()))) > _MAX_SETTINGS:
            raise LeadlineError(f"--sweep: {count:,} settings are more than the limit of {_MAX_SETTINGS:,}.")
    return axes


def _value_of(config: BacktestConfig, name: str) -> Any:
    section, key = name.split(".")
    return getattr(getattr(config, section), key)


def _listed(name: str, values: Any, config: BacktestConfig) -> list[Any]:
    if not isinstance(values, str):
        if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
            raise LeadlineError(f"The sweep of {name} needs a list of values, or a text such as 0:1:11.")
        return [own.item() if isinstance(own, np.generic) else own for own in values]
    if ":" not in values:
        return [own.strip() for own in values.split(",")]
    *ends, count = (own.strip() for own in values.split(":"))
    if len(ends) != 2 or not count.isdecimal() or not 1 <= int(count) <= _MAX_ON_AN_AXIS:
        raise LeadlineError(f"--sweep {name}={values}: write it as A:B:N, for 1 to {_MAX_ON_AN_AXIS:,} values.")
    low, high = (_value_of(override(config, {name: end}), name) for end in ends)
    try:
        timed = isinstance(low, str)
        first, last = (duration_ns(end) if timed else float(end) for end in (low, high))
    except (ValueError, TypeError) as error:
        raise LeadlineError(f"--sweep {name}={values}: this has no values between. List them, as in a,b,c.") from error
    steps = np.linspace(first, last, int(count)).tolist()
    if timed:
        return [duration_text(round(step)) for step in steps]
    return [round(step) if isinstance(low, int) else float(f"{round(step, 15):.10g}") for step in steps]


@dataclass(frozen=True)
class SweepGrid:
    axes: SweepAxes
    config: BacktestConfig
    setup: ParamsBuilder

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def settings(self, index: int) -> dict[str, Any]:
        places = np.unravel_index(index, self.shape)
        return {name: values[place] for (name, values), place in zip(self.axes.items(), places, strict=True)}

    def batches(self, size: int) -> Iterator[Records]:
        """Every setting's terms. Each axis sets fields of its own, so they are worked out once a value."""
        base, total = override(self.config, self.settings(0)), math.prod(self.shape)
        first = self.setup.terms(base)
        along = [
            self.setup.terms(*(override(base, {name: own}) for own in values)) for name, values in self.axes.items()
        ]
        for start in range(0, total, size):
            places = np.unravel_index(np.arange(start, min(start + size, total)), self.shape)
            terms = first.repeat(len(places[0]))
            for axis, place in zip(along, places, strict=True):
                for field in axis.dtype.names or ():
                    if (differs := axis[field] != first[field]).any():
                        terms[field] = np.where(differs[place], axis[field][place], terms[field])
            yield terms

    def run(self, engine: Engine, tape: ReplayInputs, pieces: Sequence[range], team: SimOptions) -> "SweepResult":
        nets, fills, done = np.empty(total := math.prod(self.shape)), np.empty(total, np.int64), 0
        for batch in self.batches(batch_size(team)):
            order = self._neighbours_first(np.arange(done, done + len(batch)))
            accounts = replay(engine, tape, pieces, terms := batch[order], team).accounts
            nets[done + order] = net_pnl(terms, accounts, self.setup.contract)
            fills[done + order], done = accounts["ledger"]["fills"], done + len(batch)
        return SweepResult(self, nets, fills)

    def _neighbours_first(self, indices: Ints) -> Ints:
        """An order in which settings that are near on every axis stay together. On a GPU those share a warp, and
        mostly take the same branches.
        """
        places, keys = np.unravel_index(indices, self.shape), np.zeros_like(indices)
        bits = [
            (own, bit)
            for bit in range(20, -1, -1)
            for own, size in zip(places, self.shape, strict=True)
            if size > 1 << bit
        ]
        for own, bit in bits:
            keys = 2 * keys + (own >> bit & 1)
        return keys.argsort(kind="stable")


@dataclass(frozen=True)
class SweepResult:
    """Each setting's result. The best has the highest net P&L, and of equals the first."""

    grid: SweepGrid
    net_pnl: Reals
    fills: Ints

    @property
    def chosen(self) -> dict[str, Any]:
        return self.grid.settings(int(self.net_pnl.argmax()))

    @property
    def table(self) -> pa.Table:
        axes, places = self.grid.axes, np.unravel_index(np.arange(len(self.fills)), self.grid.shape)
        columns = {name: _column(values).take(own) for (name, values), own in zip(axes.items(), places, strict=True)}
        return pa.table(columns | {"net_pnl": self.net_pnl, "fills": self.fills})

    def summary(self) -> dict[str, Any]:
        return {
            "tried": len(self.fills),
            "chosen": self.chosen,
            "net_pnl": float(self.net_pnl.max()),
            "profitable": int((self.net_pnl > 0).sum()),
        }

    def heat_map(self) -> dict[str, Any]:
        """Over the first two axes, through the best setting. Long axes are thinned, and keep the best value."""
        best = np.unravel_index(self.net_pnl.argmax(), self.grid.shape)
        shown = [
            np.union1d(np.linspace(0, count - 1, min(count, _DRAWN_VALUES)).round().astype(np.int64), [own])
            for count, own in zip(self.grid.shape[:2], best, strict=False)
        ]
        plane = self.net_pnl[np.ravel_multi_index((*np.ix_(*shown), *best[2:]), self.grid.shape)]
        axes = zip(self.grid.axes.items(), shown, strict=False)
        return {
            "axes": {name: [values[place] for place in places] for (name, values), places in axes},
            "net_pnl": np.atleast_2d(plane.T).tolist(),
        }


def _column(values: list[Any]) -> pa.Array:
    return pa.array(values if len(set(map(type, values))) == 1 else list(map(str, values)))
