"""Where each training step's events come from.

Each row of the batch runs through the training part and then through its mirror image, a window at a time. If the part
fits, all of it is held on the device. If not, the device holds two shards, each with every row's next few windows, and
one is refilled while the other is used. Both ways give the same batches.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.features.labels import UNKNOWN
from leadline.forecast.dataset import Dataset
from leadline.forecast.training.plan import TrainingPlan
from leadline.runtime.threads import chunks, thread_map
from leadline.runtime.transfers import as_tensor, record_event, to_device

_STRIPS_PER_THREAD = 128


class BatchSampler:
    def __init__(self, data: Dataset, plan: TrainingPlan, device: torch.device) -> None:
        self._events, self._plan = data.split.train.stop, plan
        self._host: list[NDArray[Any]] = [array[: self._events] for array in (data.features, data.resets, data.labels)]
        self._signs = torch.from_numpy(data.feature_set.signs).to(device)
        self._offsets = torch.arange(plan.window, device=device)

        # One row starts somewhere in each equal share of the data, and its twin in the mirror image. With both
        # in one batch, whatever the price happened to drift cancels out of the gradient.
        self._pairs = (plan.lanes + 1) // 2
        positions = torch.arange(self._pairs) + torch.rand(self._pairs, dtype=torch.float64)
        starts = (positions * self._events / self._pairs).long()
        self.starts = torch.cat([starts, starts + self._events])[: plan.lanes].to(device)
        self.batches_taken = torch.zeros((), dtype=torch.int64, device=device)

        if plan.shard_steps:
            self._strip = plan.shard_steps * plan.window  # the events that one shard holds for a row and its twin
            self._strip_starts = (torch.arange(plan.lanes, device=device) % self._pairs * self._strip)[:, None]
            rows = 2 * self._pairs * self._strip
            self.resident = [as_tensor(array).new_zeros(rows, *array.shape[1:], device=device) for array in self._host]
        else:
            self.resident = [to_device(column, device) for column in self._host]

    def next(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the features, resets and labels of each row's next window."""
        window, shard_steps = self._plan.window, self._plan.shard_steps
        positions = (self.starts[:, None] + (self.batches_taken * window + self._offsets)) % (2 * self._events)
        if shard_steps:
            half = self.batches_taken // shard_steps % 2 * self._pairs * self._strip
            rows = self._strip_starts + (half + self.batches_taken % shard_steps * window + self._offsets)
        else:
            rows = positions % self._events
        self.batches_taken += 1
        mirrored = (positions >= self._events)[..., None]
        if rows.is_cuda:
            from leadline.forecast import kernels

            return kernels.gathered(self.resident, rows, mirrored, self._signs)
        features, resets, labels = (column[rows] for column in self.resident)
        return (
            torch.where(mirrored, features * self._signs, features),
            resets,  # event 0 starts a segment, so state never passes into or out of the mirror image
            torch.where(mirrored & (labels != UNKNOWN), -labels, labels),
        )

    @contextmanager
    def feeding(self, step: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Yields `step`, made to wait for its shard. Capture it first: a copy in flight would break the capture."""
        if not self._plan.shard_steps:
            yield step
            return
        shard_steps, taken = self._plan.shard_steps, int(self.batches_taken)
        loader = _ShardLoader(self._host, self.resident, self.starts[: self._pairs].tolist(), self._strip)
        with ThreadPoolExecutor(1) as thread:
            loading = thread.submit(loader.load, taken // shard_steps, record_event(self.starts.device))
            ready = -1  # the last shard that has arrived

            def fed_step() -> None:
                nonlocal taken, loading, ready
                if taken // shard_steps > ready:
                    loading.result()
                    ready = taken // shard_steps
                    loading = thread.submit(loader.load, ready + 1, record_event(self.starts.device))
                step()
                taken += 1

            yield fed_step


class _ShardLoader:
    """Copies shards from the cache into pinned memory, and from there to the device on a stream of its own."""

    def __init__(self, host: list[NDArray[Any]], resident: list[Tensor], starts: list[int], strip: int) -> None:
        self._host, self._starts, self._strip = host, starts, strip
        self._halves = [column.chunk(2) for column in resident]
        device = resident[0].device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        pinned = self._stream is not None
        self._staged = [torch.empty(half.shape, dtype=half.dtype, pin_memory=pinned) for half, _ in self._halves]

    def load(self, shard: int, steps_done: torch.cuda.Event | None) -> None:
        def stage(pairs: slice) -> None:
            for column, staged in zip(self._host, self._staged, strict=True):
                strips = staged.numpy().reshape(len(self._starts), self._strip, *column.shape[1:])
                for start, strip in zip(self._starts[pairs], strips[pairs], strict=True):
                    event, filled = (start + shard * self._strip) % len(column), 0
                    while filled < self._strip:  # wrapping at the end of the data, as often as it takes
                        rows = column[event : event + self._strip - filled]
                        strip[filled : filled + len(rows)] = rows
                        event, filled = 0, filled + len(rows)

        thread_map(stage, chunks(len(self._starts), _STRIPS_PER_THREAD))
        if self._stream and steps_done:
            self._stream.wait_event(steps_done)  # they may still be reading this half
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for halves, staged in zip(self._halves, self._staged, strict=True):
                halves[shard % 2].copy_(staged, non_blocking=True)
        if self._stream:
            self._stream.synchronize()
