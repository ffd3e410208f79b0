"""Copies between the host and a GPU."""

import functools
import math
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike, NDArray
from torch import Tensor

from leadline.native import _core
from leadline.runtime.threads import chunks, core_count, thread_map

_STAGED_BYTES = 16 << 20
_COPY_THREADS = 8


def as_tensor(column: NDArray[Any]) -> Tensor:
    """Returns a tensor that shares the array's memory, even if that is read-only. Never write to it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(column)


def empty_host_tensor(shape: Sequence[int], dtype: DTypeLike, *, pinned: bool) -> Tensor:
    return torch.empty(shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, device="cpu", pin_memory=pinned)


def copy_ranges(source: NDArray[Any], target: NDArray[Any], ranges: ArrayLike) -> None:
    """Copies rows into a contiguous array. Each range is (first source row, first target row, rows)."""
    if not source.flags.c_contiguous:
        for start, place, count in np.reshape(ranges, (-1, 3)):
            target[place : place + count] = source[start : start + count]
        return
    in_bytes = np.asarray(ranges, np.int64).reshape(-1, 3) * (source.itemsize * math.prod(source.shape[1:]))
    source_bytes, target_bytes = (np.frombuffer(array.data, np.uint8) for array in (source, target))
    _core.copy_ranges(source_bytes, target_bytes, in_bytes, min(core_count(), _COPY_THREADS))


def to_device(column: NDArray[Any], device: torch.device) -> Tensor:
    """Uploads an array through pinned memory. Several threads fill that, since one core cannot saturate PCIe."""
    if device.type != "cuda" or column.nbytes <= _STAGED_BYTES:
        return as_tensor(column).to(device)
    out = torch.empty_like(as_tensor(column), device=device)
    stream = torch.cuda.current_stream(device)

    def copy(rows: slice) -> None:
        with torch.cuda.stream(stream):
            staged = torch.empty(out[rows].shape, dtype=out.dtype, device="cpu", pin_memory=True)
            np.copyto(staged.numpy(), column[rows])
            out[rows].copy_(staged)

    thread_map(copy, chunks(len(out), max(_STAGED_BYTES // out[0].nbytes, 1)), _COPY_THREADS)
    return out


def record_event(device: torch.device) -> torch.cuda.Event | None:
    """Returns an event that fires when the work queued so far has run, or None on a CPU, where it already has."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the one upload stream. A new one each time would waste memory, which PyTorch caches per stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@dataclass(frozen=True, eq=False)
class PendingUpload:
    """Tensors that may still be on their way to the device."""

    _tensors: list[Tensor]
    _arrived: torch.cuda.Event | None

    def received(self) -> list[Tensor]:
        """Returns the tensors, and makes the work that this thread queues from now on wait for them."""
        if self._arrived:
            stream = torch.cuda.current_stream(self._tensors[0].device)
            stream.wait_event(self._arrived)
            for tensor in self._tensors:
                tensor.record_stream(stream)
        return self._tensors


def upload_batch(
    columns: Sequence[NDArray[Any]], sequences: Sequence[range], seq_len: int, device: torch.device
) -> PendingUpload:
    """Uploads these rows of each column as [batch, seq_len, ...], zero-padded. Any thread may call it."""
    on_gpu = device.type == "cuda"
    ranges = [(rows.start, index * seq_len, len(rows)) for index, rows in enumerate(sequences)]
    tensors = []
    with torch.cuda.stream(_side_stream(device)) if on_gpu else nullcontext():
        for column in columns:
            staged = empty_host_tensor((len(sequences), seq_len, *column.shape[1:]), column.dtype, pinned=on_gpu)
            batch = staged.numpy()
            copy_ranges(column, batch.reshape(-1, *column.shape[1:]), ranges)
            for index, rows in enumerate(sequences):
                if len(rows) < seq_len:
                    batch[index, len(rows) :] = 0
            tensors.append(staged.to(device, non_blocking=True))
        return PendingUpload(tensors, record_event(device))
