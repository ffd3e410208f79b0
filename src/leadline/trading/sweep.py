"""A grid of settings, run as parallel accounts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from leadline.data.market import Ints
from leadline.runs.schemas import HeatMap, Span, SweepSummary
from leadline.runs.settings import as_mapping, duration_ns, duration_text, full_name, override
from leadline.runtime.messages import LeadlineError
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Float64Array
from leadline.trading.quantities import lots_in, lots_text
from leadline.trading.simulator.replay import Engine
from leadline.trading.simulator.structs import Records, net_pnl
from leadline.trading.strategy import Simulation

_MAX_SETTINGS, _MAX_AXIS_VALUES = 10**7, 10**6
_MAX_CHART_VALUES = 100
_BATCH_BYTES = 512 << 20  # of the accounts that run at once
_SECTIONS = "strategy.", "risk.", "costs."
_FIXED = "strategy.name", "costs.multiplier", "costs.contract"

SweepSpec = Mapping[str, object] | Sequence[str] | str
SweepAxes = dict[str, list[Any]]  # each swept setting's values, of that setting's type


def parse_axes(spec: SweepSpec, config: BacktestConfig) -> SweepAxes:
    """Parses `KEY=A:B:N` and `KEY=a,b,c`, or a mapping of keys to such texts or to lists."""
    if not isinstance(spec, Mapping):
        texts = [spec] if isinstance(spec, str) else spec
        if not isinstance(texts, Sequence) or not all(isinstance(text, str) and "=" in text for text in texts):
            raise LeadlineError(f"--sweep {spec}: write each as KEY=A:B:N, such as threshold=0:1:11, or as KEY=a,b,c.")
    pairs = spec.items() if isinstance(spec, Mapping) else [text.split("=", 1) for text in texts]
    known = [name for name in as_mapping(config) if name.startswith(_SECTIONS) and name not in _FIXED]
    axes: SweepAxes = {}
    for key, values in pairs:
        name = full_name(key.strip().replace("-", "_"), known, "cannot be swept")
        if name in axes:
            raise LeadlineError(f"--sweep: {name} is given twice.")
        listed = _axis_values(name, values, config)
        axes[name] = list(dict.fromkeys(_value_of(override(config, {name: value}), name) for value in listed))
        if (count := math.prod(map(len, axes.values()))) > _MAX_SETTINGS:
            raise LeadlineError(f"--sweep: {count:,} settings are more than the limit of {_MAX_SETTINGS:,}.")
    return axes


def _value_of(config: BacktestConfig, name: str) -> Any:
    section, key = name.split(".")
    return getattr(getattr(config, section), key)


def _axis_values(name: str, values: Any, config: BacktestConfig) -> list[Any]:
    if not isinstance(values, str):
        if not isinstance(values, list | tuple | range | np.ndarray) or not len(values):
            raise LeadlineError(f"The sweep of {name} needs a list of values, or a text such as 0:1:11.")
        return [value.item() if isinstance(value, np.generic) else value for value in values]
    if ":" not in values:
        return [part.strip() for part in values.split(",")]
    *ends, count = (part.strip() for part in values.split(":"))
    if len(ends) != 2 or not count.isdecimal() or not 1 <= int(count) <= _MAX_AXIS_VALUES:
        raise LeadlineError(f"--sweep {name}={values}: write it as A:B:N, for 1 to {_MAX_AXIS_VALUES:,} values.")
    low, high = (_value_of(override(config, {name: end}), name) for end in ends)
    if (fewest := lots_in(low)) and (most := lots_in(high)):
        return [lots_text(round(step)) for step in np.linspace(fewest, most, int(count)).tolist()]
    try:
        is_duration = isinstance(low, str)
        first, last = (duration_ns(end) if is_duration else float(end) for end in (low, high))
    except (ValueError, TypeError) as error:
        raise LeadlineError(f"--sweep {name}={values}: this has no values between. List them, as in a,b,c.") from error
    steps = np.linspace(first, last, int(count)).tolist()
    if is_duration:
        return [duration_text(round(step)) for step in steps]
    return [round(step) if type(low) is type(high) is int else float(f"{round(step, 15):.10g}") for step in steps]


@dataclass(frozen=True)
class SweepGrid:
    axes: SweepAxes
    config: BacktestConfig
    simulation: Simulation

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes.values()))

    def settings(self, index: int) -> dict[str, object]:
        coordinates = np.unravel_index(index, self.shape)
        return {name: values[at] for (name, values), at in zip(self.axes.items(), coordinates, strict=True)}

    def batches(self, size: int) -> Iterator[Records]:
        """Yields every setting's parameters. Axes set separate fields, so those are built once for each value."""
        base, total = override(self.config, self.settings(0)), math.prod(self.shape)
        first = self.simulation.params.build(base)
        along = [
            self.simulation.params.build(*(override(base, {name: value}) for value in values))
            for name, values in self.axes.items()
        ]
        for start in range(0, total, size):
            coordinates = np.unravel_index(np.arange(start, min(start + size, total)), self.shape)
            params = first.repeat(len(coordinates[0]))
            for axis, at in zip(along, coordinates, strict=True):
                for field in axis.dtype.names or ():
                    if (differs := axis[field] != first[field]).any():
                        params[field] = np.where(differs[at], axis[field][at], params[field])
            yield params

    def run(self, engine: Engine, segments: Sequence[range]) -> "SweepResult":
        total, done = math.prod(self.shape), 0
        nets, fills = np.empty(total), np.empty(total, np.int64)
        for batch in self.batches(max(_BATCH_BYTES // self.simulation.options.account_bytes, 1)):
            order = self._z_order(np.arange(done, done + len(batch)))
            params = batch[order]
            accounts = self.simulation.run(engine, segments, params).accounts
            nets[done + order] = net_pnl(params, accounts, self.simulation.params.contract)
            fills[done + order] = accounts["exchange"]["fills"]
            done += len(batch)
        return SweepResult(self, nets, fills)

    def _z_order(self, indices: Ints) -> Ints:
        """Sorts settings along a Z-order curve, so that near ones share a GPU warp and mostly branch alike."""
        coordinates, keys = np.unravel_index(indices, self.shape), np.zeros_like(indices)
        for bit in range(20, -1, -1):
            for coordinate, size in zip(coordinates, self.shape, strict=True):
                if size > 1 << bit:
                    keys = 2 * keys + (coordinate >> bit & 1)
        return keys.argsort(kind="stable")


@dataclass(frozen=True)
class SweepResult:
    """Each setting's result. The best has the highest net P&L, and of equals the first."""

    grid: SweepGrid
    net_pnl: Float64Array
    fills: Ints

    @property
    def best_settings(self) -> dict[str, object]:
        return self.grid.settings(int(self.net_pnl.argmax()))

    @property
    def table(self) -> pa.Table:
        coordinates = np.unravel_index(np.arange(len(self.fills)), self.grid.shape)
        columns = {}
        for (name, values), rows in zip(self.grid.axes.items(), coordinates, strict=True):
            has_one_type = len({isinstance(value, int | float) or type(value) for value in values}) == 1
            columns[name] = pa.array(values if has_one_type else list(map(str, values))).take(rows)
        return pa.table(columns | {"net_pnl": self.net_pnl, "fills": self.fills})

    def summary(self, span: Span) -> SweepSummary:
        return {
            "tried": len(self.fills),
            "chosen": self.best_settings,
            "net_pnl": float(self.net_pnl.max()),
            "profitable": int((self.net_pnl > 0).sum()),
            **span,
        }

    def heat_map(self) -> HeatMap:
        """Returns the plane of the first two axes through the best setting. Long axes are downsampled."""
        best = np.unravel_index(self.net_pnl.argmax(), self.grid.shape)
        shown = [
            np.union1d(np.linspace(0, count - 1, min(count, _MAX_CHART_VALUES)).round().astype(np.int64), [best_index])
            for count, best_index in zip(self.grid.shape[:2], best, strict=False)
        ]
        plane = self.net_pnl[np.ravel_multi_index((*np.ix_(*shown), *best[2:]), self.grid.shape)]
        axes = zip(self.grid.axes.items(), shown, strict=False)
        return {
            "axes": {name: [values[at] for at in coordinates] for (name, values), coordinates in axes},
            "net_pnl": np.atleast_2d(plane.T).tolist(),
        }
