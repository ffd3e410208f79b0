"""A grid of settings, run as parallel accounts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from leadline.data.market import Ints
from leadline.runs.schemas import HeatMap, Span, SweepSummary
from leadline.runs.settings import as_mapping, duration_ns, duration_text, full_name, override
from leadline.runtime.messages import LeadlineError, warn
from leadline.trading.config import BacktestConfig, is_own
from leadline.trading.contract import Contract, Float64Array
from leadline.trading.quantities import lots_in, lots_text
from leadline.trading.simulator.accounts import CpuEngine, Engine
from leadline.trading.simulator.replay import ReplayResult
from leadline.trading.simulator.structs import Records, net_pnl
from leadline.trading.strategy import Simulation

_MAX_SETTINGS, _MAX_AXIS_VALUES = 10**7, 10**6
_MAX_CHART_VALUES, _MAX_CALMAR = 100, 100
_BATCH_BYTES = {False: 512 << 20, True: 1 << 30}  # of the accounts that run at once, by whether they are on a GPU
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
        is_whole = is_own(config.strategy.name or "") and name.startswith("strategy.") and type(axes[name][0]) is int
        if is_whole and len(axes[name]) < len(listed):
            key = name.split(".")[1]
            warn(
                f"{key} takes whole numbers, so its sweep has {len(axes[name])} values. For fractions, declare a float."
            )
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
        simulation = replace(self.simulation, options=replace(self.simulation.options, ranks_accounts=True))
        levels = (
            1 if simulation.options.program else max(self.axes.get("strategy.levels", [self.config.strategy.levels]))
        )
        size = _BATCH_BYTES[not isinstance(engine, CpuEngine)] // simulation.options.account_bytes(levels)
        parts, done = [], 0
        for batch in self.batches(max(size, 1)):
            order = self._z_order(np.arange(done, done + len(batch)))
            columns = _results(batch[order], simulation.run(engine, segments, batch[order]), simulation.params.contract)
            parts.append({name: column[order.argsort()] for name, column in columns.items()})
            done += len(batch)
        return SweepResult(self, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    def _z_order(self, indices: Ints) -> Ints:
        """Sorts settings along a Z-order curve, so that near ones share a GPU warp and mostly branch alike."""
        coordinates, keys = np.unravel_index(indices, self.shape), np.zeros_like(indices)
        for bit in range(20, -1, -1):
            for coordinate, size in zip(coordinates, self.shape, strict=True):
                if size > 1 << bit:
                    keys = 2 * keys + (coordinate >> bit & 1)
        return keys.argsort(kind="stable")


def _results(params: Records, replayed: ReplayResult, contract: Contract) -> dict[str, NDArray[Any]]:
    """Returns each account's results, as a backtest's metrics define them. A Sharpe ratio with no variance is NaN."""
    accounts, performance = replayed.accounts, replayed.performance
    assert performance is not None
    samples, mean = performance["samples"], performance["profit"] / np.maximum(performance["samples"], 1)
    variance = (performance["squares"] - samples * mean * mean) / np.maximum(samples - 1, 1)
    has_variance = (samples > 1) & (variance > 1e-12 * mean * mean)
    return {
        "net_pnl": net_pnl(params, accounts, contract),
        "fills": accounts["exchange"]["fills"],
        "sharpe": mean / np.sqrt(np.where(has_variance, variance, np.nan)),
        "max_drawdown": contract.money(performance["max_drawdown"]),
        "volume": contract.quantities(accounts["exchange"]["lots"].sum(-1)),
        "round_trips": performance["round_trips"],
        "max_position": contract.quantities(performance["max_position"]),
    }


@dataclass(frozen=True)
class SweepResult:
    """Each setting's results. The best is the first with the highest objective, of those that trade enough."""

    grid: SweepGrid
    columns: Mapping[str, NDArray[Any]]

    @cached_property
    def scores(self) -> Float64Array:
        """Each setting's objective, or NaN if it has too few round trips."""
        columns, objective = self.columns, self.grid.config.backtest.objective
        if objective == "calmar":
            drawdown = np.maximum(columns["max_drawdown"], np.abs(columns["net_pnl"]) / _MAX_CALMAR)
            scores = columns["net_pnl"] / np.where(drawdown, drawdown, 1)
        else:
            scores = np.nan_to_num(columns[objective])
        return np.where(columns["round_trips"] >= self.min_round_trips, scores, np.nan)

    @property
    def min_round_trips(self) -> int:
        """Where no setting has as many as were asked for, half of the busiest's will do."""
        wanted, most = self.grid.config.backtest.min_round_trips, int(self.columns["round_trips"].max())
        return wanted if most >= wanted else -(-most // 2)

    @property
    def best(self) -> int:
        return int(np.nanargmax(self.scores))

    @property
    def best_settings(self) -> dict[str, object]:
        return self.grid.settings(self.best)

    @property
    def notices(self) -> list[str]:
        if self.min_round_trips == (wanted := self.grid.config.backtest.min_round_trips):
            return []
        return [
            f"No setting of the sweep made {wanted:,} round trips (backtest.min_round_trips), so its choice is among "
            f"those with {self.min_round_trips:,} or more, and rests on little."
        ]

    @property
    def table(self) -> pa.Table:
        coordinates = np.unravel_index(np.arange(len(self.scores)), self.grid.shape)
        columns = {}
        for (name, values), rows in zip(self.grid.axes.items(), coordinates, strict=True):
            has_one_type = len({isinstance(value, int | float) or type(value) for value in values}) == 1
            columns[name] = pa.array(values if has_one_type else list(map(str, values))).take(rows)
        return pa.table(columns | {name: pa.array(column, from_pandas=True) for name, column in self.columns.items()})

    def summary(self, span: Span) -> SweepSummary:
        return {
            "tried": len(self.scores),
            "chosen": self.best_settings,
            "objective": self.grid.config.backtest.objective,
            "score": float(self.scores[self.best]),
            "min_round_trips": self.min_round_trips,
            "eligible": int((~np.isnan(self.scores)).sum()),
            "net_pnl": float(self.columns["net_pnl"][self.best]),
            "profitable": int((self.columns["net_pnl"] > 0).sum()),
            **span,
        }

    def heat_map(self) -> HeatMap:
        """Returns the plane of the first two axes through the best setting. Long axes are downsampled."""
        best = np.unravel_index(self.best, self.grid.shape)
        shown = [
            np.union1d(np.linspace(0, count - 1, min(count, _MAX_CHART_VALUES)).round().astype(np.int64), [best_index])
            for count, best_index in zip(self.grid.shape[:2], best, strict=False)
        ]
        plane = np.atleast_2d(np.ravel_multi_index((*np.ix_(*shown), *best[2:]), self.grid.shape).T)
        axes = zip(self.grid.axes.items(), shown, strict=False)
        return {
            "axes": {name: [values[at] for at in coordinates] for (name, values), coordinates in axes},
            "net_pnl": self.columns["net_pnl"][plane].tolist(),
            "score": [[None if math.isnan(score) else score for score in row] for row in self.scores[plane].tolist()],
        }
