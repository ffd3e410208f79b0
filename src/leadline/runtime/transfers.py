"""Copies from the host to a GPU."""

import functools
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.runtime.cores import chunks, on_threads

_STAGED_BYTES, _COPYING_THREADS = 16 << 20, 8


def as_tensor(column: NDArray[Any]) -> Tensor:
    """Without a copy, even of the cache's read-only columns. Never write to it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(column)


def uploaded(column: NDArray[Any], device: torch.device) -> Tensor:
    if device.type != "cuda" or column.nbytes <= _STAGED_BYTES:
        return as_tensor(column).to(device)
    out = torch.empty_like(as_tensor(column), device=device)
    _fill(out, lambda rows, there: np.copyto(there, column[rows]))
    return out


def queue_mark(device: torch.device) -> torch.cuda.Event | None:
    """The point at which the work that was queued so far has run. On a CPU it already has."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, since PyTorch keeps freed memory for each stream apart."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class Uploads:
    """Copies to the device that another thread makes, while it works for the thread that made this."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, None
        if device.type == "cuda":
            self._streams = _side_stream(device), torch.cuda.current_stream(device)

    def stacked(self, column: NDArray[Any], runs: Sequence[range], length: int) -> Tensor:
        """[runs, length, ...]: these rows of the column, padded with zeros. Returns once they are there."""
        with torch.cuda.stream(self._streams[0]) if self._streams else nullcontext():
            kind = torch.from_numpy(np.empty(0, column.dtype)).dtype
            out = torch.empty(len(runs), length, *column.shape[1:], dtype=kind, device=self._device)

            def fill(share: slice, there: NDArray[Any]) -> None:
                for rows, own in zip(runs[share], there, strict=True):
                    own[: len(rows)], own[len(rows) :] = column[rows.start : rows.stop], 0

            _fill(out, fill)
        if self._streams:
            out.record_stream(self._streams[1])
        return out


def _fill(out: Tensor, write: Callable[[slice, NDArray[Any]], None]) -> None:
    """`write` makes some rows in pinned memory. Several threads do so, since one core cannot keep the bus busy."""
    if not out.is_cuda:
        return write(slice(None), out.numpy())
    stream = torch.cuda.current_stream(out.device)

    def copy(rows: slice) -> None:
        with torch.cuda.stream(stream):
            staged = torch.empty(out[rows].shape, dtype=out.dtype, device="cpu", pin_memory=True)
            write(rows, staged.numpy())
            out[rows].copy_(staged)

    on_threads(copy, chunks(len(out), max(_STAGED_BYTES // out[0].nbytes, 1)), _COPYING_THREADS)
