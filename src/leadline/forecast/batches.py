"""Where each training step's events come from.

Lanes run round the training part and then round its mirror image, a window at a time. If the part fits, all of it
is held on the device. If not, the device holds two shards, each with every lane's next few windows, and one is
refilled while the other is used. Both ways give the same batches.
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
from leadline.forecast.plan import TrainingPlan
from leadline.runtime.threads import chunks, thread_map
from leadline.runtime.transfers import as_tensor, record_event, to_device

_LANES_A_THREAD = 128


class BatchSampler:
    def __init__(self, data: Dataset, plan: TrainingPlan, device: torch.device) -> None:
        self._events, self._plan = data.split.train.stop, plan
        self._host: list[NDArray[Any]] = [
            column[: self._events] for column in (data.features, data.resets, data.labels)
        ]
        self._signs = torch.from_numpy(data.feature_set.signs).to(device)
        self._offsets = torch.arange(plan.window, device=device)

        # One lane starts somewhere in each equal share of the data, and its twin in the mirror image. With both
        # in one batch, whatever the price happened to drift cancels out of the gradient.
        self._pairs = (plan.lanes + 1) // 2
        shares = torch.arange(self._pairs) + torch.rand(self._pairs, dtype=torch.float64)
        starts = (shares * self._events / self._pairs).long()
        self.starts = torch.cat([starts, starts + self._events])[: plan.lanes].to(device)
        self.taken = torch.zeros((), dtype=torch.int64, device=device)  # windows

        if plan.shard_steps:
            self._strip = plan.shard_steps * plan.window  # a pair of lanes' events in one shard
            self._strip_starts = (torch.arange(plan.lanes, device=device) % self._pairs * self._strip)[:, None]
            rows = 2 * self._pairs * self._strip
            self.held = [as_tensor(own).new_zeros(rows, *own.shape[1:], device=device) for own in self._host]
        else:
            self.held = [to_device(column, device) for column in self._host]

    def next(self) -> tuple[Tensor, Tensor, Tensor]:
        """The features, resets and labels of each lane's next window."""
        window, shard_steps = self._plan.window, self._plan.shard_steps
        positions = (self.starts[:, None] + (self.taken * window + self._offsets)) % (2 * self._events)
        if shard_steps:
            half = self.taken // shard_steps % 2 * self._pairs * self._strip
            rows = self._strip_starts + (half + self.taken % shard_steps * window + self._offsets)
        else:
            rows = positions % self._events
        self.taken += 1
        mirrored = (positions >= self._events)[..., None]
        if rows.is_cuda:
            from leadline.forecast import kernels

            return kernels.gathered(self.held, rows, mirrored, self._signs)
        features, resets, labels = (column[rows] for column in self.held)
        return (
            torch.where(mirrored, features * self._signs, features),
            resets,  # event 0 starts a segment, so state never crosses the ring's seams
            torch.where(mirrored & (labels != UNKNOWN), -labels, labels),
        )

    @contextmanager
    def feeding(self, step: Callable[[], None]) -> Iterator[Callable[[], None]]:
        """Yield `step`, made to wait for its shard. Capture it first: a copy in flight would break the capture."""
        if not self._plan.shard_steps:
            yield step
            return
        shard_steps, taken = self._plan.shard_steps, int(self.taken)
        loader = _ShardLoader(self._host, self.held, self.starts[: self._pairs].tolist(), self._strip)
        with ThreadPoolExecutor(1) as thread:
            loading, ready = thread.submit(loader.load, taken // shard_steps, record_event(self.taken.device)), -1

            def fed_step() -> None:
                nonlocal taken, loading, ready
                if taken // shard_steps > ready:
                    loading.result()
                    ready = taken // shard_steps
                    loading = thread.submit(loader.load, ready + 1, record_event(self.taken.device))
                step()
                taken += 1

            yield fed_step


class _ShardLoader:
    """Copies shards from the cache into pinned memory, and from there to the device on a stream of its own."""

    def __init__(self, host: list[NDArray[Any]], held: list[Tensor], starts: list[int], strip: int) -> None:
        self._host, self._starts, self._strip = host, starts, strip
        self._halves = [column.chunk(2) for column in held]
        device = held[0].device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        pinned = self._stream is not None
        self._staged = [torch.empty(own[0].shape, dtype=own[0].dtype, pin_memory=pinned) for own in self._halves]

    def load(self, shard: int, steps_done: torch.cuda.Event | None) -> None:
        def stage(lanes: slice) -> None:
            for column, staged in zip(self._host, self._staged, strict=True):
                strips = staged.numpy().reshape(len(self._starts), self._strip, *column.shape[1:])
                for start, strip in zip(self._starts[lanes], strips[lanes], strict=True):
                    at, filled = (start + shard * self._strip) % len(column), 0
                    while filled < self._strip:  # round the end of the data, as often as it takes
                        piece = column[at : at + self._strip - filled]
                        strip[filled : filled + len(piece)] = piece
                        at, filled = 0, filled + len(piece)

        thread_map(stage, chunks(len(self._starts), _LANES_A_THREAD))
        if self._stream and steps_done:
            self._stream.wait_event(steps_done)  # they may still be reading this half
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for halves, staged in zip(self._halves, self._staged, strict=True):
                halves[shard % 2].copy_(staged, non_blocking=True)
        if self._stream:
            self._stream.synchronize()
