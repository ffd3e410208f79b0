"""Running a model over a market as live use would: every segment from its first event, in float32."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.market import Mask
from leadline.forecast.model import Model
from leadline.nn.heads import FREE, Steering
from leadline.runtime.cores import chunks
from leadline.runtime.device import card_bytes, matmul_precision
from leadline.runtime.transfers import Uploads, queue_mark

Floats = NDArray[np.float32]
Keep = Callable[[list[range], Tensor, Tensor], None]
Finish = Callable[[Tensor, Tensor], Tensor]

_CHUNK_EVENTS = {"cpu": 2048, "cuda": 65_536}  # what stays in cache; what fits a small card
_CARD_BYTES_A_CHUNK, _FREE_BYTES_A_CHUNK, _MOST_CHUNKS_IN_ONE = 4 << 30, 1 << 30, 16
_USUAL_FLOATS = 4096  # an event; a network that needs more gets shorter chunks
_MOST_LANES = {"cpu": 1, "cuda": 128}
_CHUNKS_AHEAD, _COPYING_THREADS = 2, 4  # threads copy while the device works
_LEAST_FUSED_EVENTS = 1 << 22  # fewer are over before the kernels would be compiled


def chances(model: Model, features: Floats, resets: Mask) -> Floats:
    """[horizons, 2, events]"""

    def finish(inputs: Tensor, terms: Tensor) -> Tensor:
        return model.combine(inputs, terms).sigmoid().flatten(2)

    found = collected(model, features, resets, 0, finish, model.factors.numel(), torch.device("cpu"))
    return found.numpy().reshape(*model.factors.shape, -1)


def collected(
    model: Model, features: Floats, resets: Mask, first: int, finish: Finish, rows: int, home: torch.device
) -> Tensor:
    """[rows, events from `first` on], on the device `home`. `finish` makes a chunk's [lanes, steps, rows]."""
    shape = rows, len(features) - first
    # NumPy asks for huge pages, which fill faster.
    out: Any = np.empty(shape, np.float32) if home.type == "cpu" else torch.empty(shape, device=home)

    def scatter(lanes: list[range], results: Any, arrived: torch.cuda.Event | None = None) -> None:
        if arrived:
            arrived.synchronize()
        for events, own in zip(lanes, results, strict=True):
            if wanted := range(max(events.start, first), events.stop):
                out[:, wanted.start - first : wanted.stop - first] = own[:, wanted.start - events.start : len(events)]

    def keep(lanes: list[range], inputs: Tensor, terms: Tensor) -> None:
        results = finish(inputs, terms).transpose(1, 2)
        if home == model.device:
            return scatter(lanes, results.numpy() if results.is_cpu else results)
        arriving, mark = results.contiguous().to("cpu", non_blocking=True).numpy(), queue_mark(model.device)
        shares = chunks(len(lanes), -(-len(lanes) // _COPYING_THREADS))
        copying.append([threads.submit(scatter, lanes[own], arriving[own], mark) for own in shares])
        if len(copying) > _CHUNKS_AHEAD:
            _finish(copying.popleft())

    copying = deque[list[Future[None]]]()
    with ThreadPoolExecutor(_COPYING_THREADS) as threads:
        run_lanes(model, features, resets, first, keep)
    for own in copying:
        _finish(own)
    return torch.as_tensor(out)


def _finish(copies: list[Future[None]]) -> None:
    for own in copies:
        own.result()


@torch.no_grad()
def run_lanes(model: Model, features: Floats, resets: Mask, first: int, keep: Keep) -> None:
    """Shows `keep` each chunk: each lane's events, its inputs and its terms. A lane's later steps are padding."""
    device = model.device
    starts, stops = _lanes(resets, first, _MOST_LANES[device.type])
    floats = max([_USUAL_FLOATS, *(network.trunk.floats_per_event for network in model.networks)])
    steps = max(_chunk_events(device) * _USUAL_FLOATS // floats // len(starts), 1)
    steps -= steps % 16 * (steps > 16)  # Triton builds each kernel again for lengths that 16 does not divide
    whole, uploads = list(map(range, starts, stops)), Uploads(device)
    fused = device.type == "cuda" and sum(map(len, whole)) >= _LEAST_FUSED_EVENTS
    steering = Steering(operands=torch.float32) if fused and all(own.fuses for own in model.networks) else FREE

    def gather(done: int) -> tuple[list[range], list[Tensor]]:
        lanes = [own[done : done + steps] for own in whole if done < len(own)]
        length = min(-(-len(lanes[0]) // 16) * 16, steps) if fused else len(lanes[0])
        return lanes, [uploads.stacked(column, lanes, length) for column in (features, resets)]

    state, firsts = model.initial_state(len(starts)), range(0, len(whole[0]), steps)
    with matmul_precision(tf32=False), ThreadPoolExecutor(1) as thread:
        ahead = deque(thread.submit(gather, done) for done in firsts[:_CHUNKS_AHEAD])
        for index in range(len(firsts)):
            lanes, (inputs, reset) = ahead.popleft().result()
            ahead.extend(thread.submit(gather, done) for done in firsts[index + _CHUNKS_AHEAD :][:1])
            terms, state = model.term(inputs, reset, tuple(part[: len(lanes)] for part in state), steering)
            keep(lanes, inputs, terms)


def _chunk_events(device: torch.device) -> int:
    """A large card takes many at once, or it would wait for Python. Free memory counts only when it is short."""
    if device.type != "cuda":
        return _CHUNK_EVENTS[device.type]
    share, free = card_bytes(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # emptying that cache is slow
    fitting = min(share // _CARD_BYTES_A_CHUNK, free // _FREE_BYTES_A_CHUNK, _MOST_CHUNKS_IN_ONE)
    return _CHUNK_EVENTS["cuda"] * max(fitting, 1)


def _lanes(resets: Mask, first: int, most: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Share whole segments among lanes. Returns where each lane starts and stops, longest lane first."""
    segments = np.flatnonzero(resets)
    segments = segments[np.searchsorted(segments, first, "right") - 1 :]
    even = np.linspace(segments[0], len(resets), most, endpoint=False)
    starts = np.unique(segments[np.searchsorted(segments, even, "right") - 1])
    stops = np.append(starts[1:], len(resets))
    order = np.argsort(starts - stops, kind="stable")
    return starts[order], stops[order]
