"""Copies between the host and a GPU."""

import functools
import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from leadline.native import _core
from leadline.runtime.threads import chunks, core_count, thread_map

_STAGED_BYTES, _COPYING_THREADS = 16 << 20, 8


def as_tensor(column: NDArray[Any]) -> Tensor:
    """Without a copy, even of the cache's read-only columns. Never write to it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(column)


def copy_runs(source: NDArray[Any], target: NDArray[Any], runs: ArrayLike) -> None:
    """Along the first axis of two contiguous arrays. Each run is: from which row, to which, and how many."""
    in_bytes = np.asarray(runs, np.int64).reshape(-1, 3) * (source.itemsize * math.prod(source.shape[1:]))
    here, there = (np.frombuffer(own.data, np.uint8) for own in (source, target))
    _core.copy_runs(here, there, in_bytes, min(core_count(), _COPYING_THREADS))


def to_device(column: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, which several threads fill, since one core cannot keep the bus busy."""
    if device.type != "cuda" or column.nbytes <= _STAGED_BYTES:
        return as_tensor(column).to(device)
    out, stream = torch.empty_like(as_tensor(column), device=device), torch.cuda.current_stream(device)

    def copy(rows: slice) -> None:
        with torch.cuda.stream(stream):
            staged = torch.empty(out[rows].shape, dtype=out.dtype, device="cpu", pin_memory=True)
            np.copyto(staged.numpy(), column[rows])
            out[rows].copy_(staged)

    thread_map(copy, chunks(len(out), max(_STAGED_BYTES // out[0].nbytes, 1)), _COPYING_THREADS)
    return out


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """The point at which the work that was queued so far has run. On a CPU it already has."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since PyTorch keeps freed memory for each stream apart."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def upload_batch(
    columns: Sequence[NDArray[Any]], runs: Sequence[range], length: int, device: torch.device
) -> "PendingUpload":
    """Of each contiguous column, these rows as [runs, length, ...], padded with zeros. Any thread may call it."""
    on_gpu, tensors = device.type == "cuda", []
    places = [(rows.start, lane * length, len(rows)) for lane, rows in enumerate(runs)]
    with torch.cuda.stream(_side_stream(device)) if on_gpu else nullcontext():
        for column in columns:
            kind, row = torch.from_numpy(np.empty(0, column.dtype)).dtype, column.shape[1:]
            staged = torch.empty(len(runs), length, *row, dtype=kind, device="cpu", pin_memory=on_gpu)
            copy_runs(column, (there := staged.numpy()).reshape(-1, *row), places)
            for lane, rows in enumerate(runs):
                if len(rows) < length:
                    there[lane, len(rows) :] = 0
            tensors.append(staged.to(device, non_blocking=True))
        return PendingUpload(tensors, record_event(device))


class PendingUpload:
    """Tensors that may still be on their way to the device."""

    def __init__(self, tensors: list[Tensor], arrived: torch.cuda.Event | None) -> None:
        self._tensors, self._arrived = tensors, arrived

    def received(self) -> list[Tensor]:
        """Work that this thread queues from now on waits for them."""
        if self._arrived:
            stream = torch.cuda.current_stream(self._tensors[0].device)
            stream.wait_event(self._arrived)
            for own in self._tensors:
                own.record_stream(stream)
        return self._tensors
