"""Turns a training step into a CUDA graph, which may have parallel branches."""

import gc
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from leadline.runtime.device import random_state, set_random_state

_WARM_UP_STEPS = 2  # the first builds kernels and library handles, which may not happen during capture


def capture(step: Callable[[], None], state: Iterable[Tensor]) -> Callable[[], None]:
    """Returns a function that does what `step` does, as a single graph launch on a GPU.

    `state` must hold every tensor that `step` changes, and `step` must change them in place. Warm-up steps
    really run, so the state and the random generator are put back: no update is lost or repeated.
    """
    tensors = list(state)
    device = tensors[0].device
    if device.type != "cuda":
        return step

    saved = [tensor.clone() for tensor in tensors]
    rng_state = random_state(device)
    stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_STEPS):
            step()
    stream.synchronize()

    graph = torch.cuda.CUDAGraph()
    gc_was_enabled = gc.isenabled()
    gc.disable()  # collecting some earlier graph in the middle of this capture would invalidate it
    try:
        with torch.cuda.graph(graph, stream=stream):
            step()
    finally:
        if gc_was_enabled:
            gc.enable()

    for tensor, value in zip(tensors, saved, strict=True):
        tensor.copy_(value)
    set_random_state(rng_state, device)
    return partial(_replay, graph, step)


def _replay(graph: torch.cuda.CUDAGraph, step: Callable[[], None]) -> None:
    graph.replay()  # it holds bare addresses, and `step` keeps the tensors behind them alive


class SideBranch:
    """Runs the work under `fork` on a second stream, beside what follows it up to `join`. The CPU runs it in order.

    Until then, neither may change a tensor that the other uses. Small kernels leave most of a GPU idle, so two
    chains of them take little longer than one.
    """

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def fork(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return torch.cuda.stream(self._stream)

    def join(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
