"""Telemetry: a learner's gauges in one tensor on the device, and their way to signals.jsonl and TensorBoard."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from leadline.runs.folder import TENSORBOARD_SUFFIX, RunFolder
from leadline.runtime.files import write_errors
from leadline.runtime.installation import require_extra
from leadline.runtime.messages import LeadlineError
from leadline.runtime.transfers import record_event

# The smallest and the largest share of its error by which one observation moves a smoothed gauge.
SLOW_SMOOTHING, FAST_SMOOTHING = (0.01, 1.0), (0.4, 1.0)
_ERROR_SMOOTHING = 0.02
_SMOOTHING_STATE = "seen", "error", "error_size"  # the hidden gauges behind a smoothed one
_ROWS = 128  # of a `TelemetryBuffer`

TelemetryRow = dict[str, Any]  # by the gauges' names: a number, None if it is not finite, or a list of those


@dataclass(frozen=True)
class Gauge:
    name: str
    producer: str
    shape: tuple[int, ...] = ()
    resets: Literal["fold", "run", "never"] = "fold"  # a run that goes on with new data starts a fold
    initial: float = 0.0
    smoothing: tuple[float, float] | None = None  # the bounds on its smoothing rate, if it is smoothed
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
            for name in (f"{gauge.name}.{suffix}" for suffix in _SMOOTHING_STATE if gauge.smoothing):
                self._gauges[name] = replace(gauge, name=name, initial=0.0, smoothing=None, logged=False)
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
        smoothing = self._gauges[name].smoothing
        assert smoothing is not None
        value = self[name]
        seen, mean_error, mean_size = (self[f"{name}.{suffix}"] for suffix in _SMOOTHING_STATE)
        where = torch.ones_like(seen, dtype=torch.bool) if where is None else where
        smooths, error = where & (seen > 0), observation - value
        torch.where(smooths, mean_error.lerp(error, _ERROR_SMOOTHING), mean_error, out=mean_error)
        torch.where(smooths, mean_size.lerp(error.abs(), _ERROR_SMOOTHING), mean_size, out=mean_size)
        rate = (mean_error.abs() / mean_size.clamp(min=1e-30)).clamp(*smoothing)
        self.put(name, torch.where(smooths, value + rate * error, observation), where)
        seen.masked_fill_(where, 1)

    def inherit(self, stored: Mapping[str, Tensor], boundary: Literal["fold", "run"]) -> None:
        """Takes from earlier telemetry the gauges that do not reset at this boundary."""
        for name, gauge in self._gauges.items():
            if name in stored and gauge.resets not in ("fold", boundary):
                self[name].copy_(stored[name])


class _HostCopy(NamedTuple):
    rows: Tensor
    counters: Tensor
    arrived: torch.cuda.Event | None


class TelemetryBuffer:
    """A ring buffer of the logged gauges over the last 128 steps. Drain it at least twice in as many."""

    def __init__(self, telemetry: Telemetry, updates: Tensor, counters: Sequence[Tensor] = ()) -> None:
        """`updates` numbers the rows. `counters` are copied to the host with them."""
        self._telemetry, self._counters = telemetry, [updates, *counters]
        self._rows = telemetry.values.new_zeros(_ROWS, len(telemetry.logged_values))
        self._unread: _HostCopy | None = None
        self.drained = 0  # the last update that the host has seen

    def record(self) -> None:
        """Appends the current values, on the device. Call it at the end of a step."""
        self._rows.index_copy_(0, (self._counters[0] % _ROWS)[None], self._telemetry.logged_values[None])

    def drain(self, *, wait: bool) -> tuple[list[TelemetryRow], list[int]] | None:
        """Returns the new rows and the counters. Without `wait`, these are from the previous call's copy, if any.

        That copy was queued before the latest steps, so the GPU has work while the host reads it.
        """
        # A non-blocking copy from a GPU lands in pinned memory, which PyTorch reuses.
        host_rows = self._rows.to("cpu", non_blocking=True, copy=True)
        host_counters = torch.stack(self._counters).to("cpu", non_blocking=True)
        latest = _HostCopy(host_rows, host_counters, record_event(self._rows.device))
        copy, self._unread = (latest, None) if wait else (self._unread, latest)
        if copy is None:
            return None
        if copy.arrived:
            copy.arrived.synchronize()
        updates, *counters = copy.counters.tolist()
        if updates - self.drained > _ROWS:
            raise RuntimeError("the telemetry buffer was not drained in time")
        values = copy.rows.numpy()
        rows = [self._row(step, values[step % _ROWS].tolist()) for step in range(self.drained + 1, updates + 1)]
        self.drained = updates
        return rows, counters

    def _row(self, step: int, values: list[float]) -> TelemetryRow:
        row: TelemetryRow = {"step": step}
        numbers = (float(f"{value:.7g}") if math.isfinite(value) else None for value in values)
        for gauge in self._telemetry.logged:
            items = [next(numbers) for _ in range(gauge.size)]
            row[gauge.name] = items if gauge.shape else items[0]
        return row


def require_tensorboard(folder: RunFolder | None) -> None:
    if folder is None:
        raise LeadlineError("TensorBoard's files go into the run's folder. Give one as `out`.")
    require_extra("tensorboard", "--tensorboard", "tensorboard")


class TelemetryLog:
    """Appends rows to signals.jsonl. A checkpoint notes its `size`, so that a resumed run can drop later rows."""

    def __init__(self, folder: RunFolder, size: int, next_step: int, labels: Sequence[str], tensorboard: bool) -> None:
        """`labels` name the items of a gauge that has several. Without them, those are numbered."""
        self._path, self.size, self._labels = folder.telemetry, size, labels
        if size > (self._path.stat().st_size if self._path.exists() else 0):
            raise LeadlineError(f"{self._path}: shorter than at the checkpoint. Restore it, or train again.")
        with write_errors(self._path), self._path.open("ab") as file:
            file.truncate(size)
        self._writer: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(
                str(folder.tensorboard), purge_step=next_step, filename_suffix=TENSORBOARD_SUFFIX
            )

    def append(self, rows: Sequence[TelemetryRow]) -> None:
        with write_errors(self._path), self._path.open("ab") as file:
            self.size += file.write("".join(json.dumps(row, allow_nan=False) + "\n" for row in rows).encode())
            file.flush()
            os.fsync(file.fileno())
        if self._writer:
            for row in rows:
                self._add_scalars(row)
            self._writer.flush()

    def _add_scalars(self, row: TelemetryRow) -> None:
        for name, value in row.items():
            scalars = {name: value}
            if isinstance(value, list):
                labels = self._labels or range(len(value))
                scalars = {f"{name}/{label}": item for label, item in zip(labels, value, strict=True)}
            for tag, number in scalars.items():
                if name != "step" and number is not None:
                    self._writer.add_scalar(tag, number, row["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
