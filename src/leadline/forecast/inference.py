"""Running a model over a market as live use would: every segment from its first event, in float32."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.market import Mask
from leadline.forecast.model import ForecastModel
from leadline.nn.heads import DEFAULT_OPTIONS, ForwardOptions
from leadline.runtime.device import gpu_memory_bytes, matmul_precision
from leadline.runtime.transfers import PendingUpload, copy_runs, record_event, upload_batch

Floats = NDArray[np.float32]
Keep = Callable[[list[range], Tensor, Tensor], None]
Finish = Callable[[Tensor, Tensor], Tensor]

_CHUNK_EVENTS = {"cpu": 2048, "cuda": 65_536}  # what stays in cache; what fits a small card
_CARD_BYTES_A_CHUNK, _FREE_BYTES_A_CHUNK, _MAX_CHUNKS_IN_ONE = 4 << 30, 1 << 30, 16
_DEFAULT_FLOATS = 4096  # an event; a network that needs more gets shorter chunks
_MAX_LANES = {"cpu": 1, "cuda": 128}
_CHUNKS_AHEAD = 2  # threads copy while the device works
_MIN_FUSED_EVENTS = 1 << 22  # fewer are over before the kernels would be compiled


def probabilities(model: ForecastModel, features: Floats, resets: Mask) -> Floats:
    """[horizons, 2, events]"""

    def finish(inputs: Tensor, terms: Tensor) -> Tensor:
        return model.combine(inputs, terms).sigmoid().flatten(2)

    found = collected(model, features, resets, 0, finish, model.factors.numel(), torch.device("cpu"))
    return found.numpy().reshape(*model.factors.shape, -1)


def collected(
    model: ForecastModel, features: Floats, resets: Mask, first: int, finish: Finish, rows: int, home: torch.device
) -> Tensor:
    """[rows, events from `first` on], on the device `home`. `finish` makes a chunk's [lanes, steps, rows]."""
    count = len(features) - first
    # NumPy asks for huge pages, which fill faster.
    out = (
        torch.as_tensor(np.empty((rows, count), np.float32))
        if home.type == "cpu"
        else torch.empty(rows, count, device=home)
    )

    def wanted(lanes: list[range]) -> list[tuple[int, int, int, int]]:
        """The lane, the step of its first wanted event, that event's place in `out`, and how many there are."""
        spans = ((lane, own.start, range(max(own.start, first), own.stop)) for lane, own in enumerate(lanes))
        return [(lane, own.start - start, own.start - first, len(own)) for lane, start, own in spans if own]

    def scatter(lanes: list[range], results: Floats, arrived: torch.cuda.Event | None) -> None:
        lane, step, place, length = np.array(wanted(lanes), np.int64).reshape(-1, 4).T
        row = np.arange(rows)[:, None]
        runs = np.dstack(
            np.broadcast_arrays((lane * rows + row) * results.shape[2] + step, row * count + place, length)
        )
        if arrived:
            arrived.synchronize()
        copy_runs(results.reshape(-1), out.numpy().reshape(-1), runs)

    def keep(lanes: list[range], inputs: Tensor, terms: Tensor) -> None:
        results = finish(inputs, terms).transpose(1, 2)
        if out.is_cuda:
            for lane, step, place, length in wanted(lanes):
                out[:, place : place + length] = results[lane, :, step : step + length]
            return
        arriving = results.contiguous().to("cpu", non_blocking=True).numpy()
        copying.append(thread.submit(scatter, lanes, arriving, record_event(model.device)))
        if len(copying) > _CHUNKS_AHEAD:
            copying.popleft().result()

    copying = deque[Future[None]]()
    with ThreadPoolExecutor(1) as thread:
        run_lanes(model, features, resets, first, keep)
    for own in copying:
        own.result()
    return out


@torch.no_grad()
def run_lanes(model: ForecastModel, features: Floats, resets: Mask, first: int, keep: Keep) -> None:
    """Shows `keep` each chunk: each lane's events, its inputs and its terms. A lane's later steps are padding."""
    device, columns = model.device, [np.ascontiguousarray(own) for own in (features, resets)]
    starts, stops = _lanes(resets, first, _MAX_LANES[device.type])
    floats = max([_DEFAULT_FLOATS, *(network.trunk.floats_per_event for network in model.networks)])
    steps = max(_chunk_events(device) * _DEFAULT_FLOATS // floats // len(starts), 1)
    steps -= steps % 16 * (steps > 16)  # Triton builds each kernel again for lengths that 16 does not divide
    whole = list(map(range, starts, stops))
    fused = device.type == "cuda" and sum(map(len, whole)) >= _MIN_FUSED_EVENTS
    options = (
        ForwardOptions(operands=torch.float32)
        if fused and all(own.fuses for own in model.networks)
        else DEFAULT_OPTIONS
    )

    def gather(span: slice) -> tuple[list[range], PendingUpload]:
        lanes = [own[span] for own in whole if span.start < len(own)]
        length = min(-(-len(lanes[0]) // 16) * 16, steps) if fused else len(lanes[0])
        return lanes, upload_batch(columns, lanes, length, device)

    # The device waits for the first chunk, so that is half as long.
    lead = steps // 64 * 32 if fused else 0
    cuts = sorted({0, *range(lead, len(whole[0]), steps), len(whole[0])})
    state, spans = model.initial_state(len(starts)), [slice(*own) for own in pairwise(cuts)]
    queued = deque[torch.cuda.Event | None]()
    with matmul_precision(tf32=False), ThreadPoolExecutor(1) as thread:
        ahead = deque(thread.submit(gather, span) for span in spans[:_CHUNKS_AHEAD])
        for index in range(len(spans)):
            lanes, upload = ahead.popleft().result()
            inputs, reset = upload.received()
            ahead.extend(thread.submit(gather, span) for span in spans[index + _CHUNKS_AHEAD :][:1])
            terms, state = model.term(inputs, reset, tuple(part[: len(lanes)] for part in state), options)
            keep(lanes, inputs, terms)
            queued.append(record_event(device))
            if len(queued) > _CHUNKS_AHEAD and (oldest := queued.popleft()):
                oldest.synchronize()  # or uploads would pile up on the device


def _chunk_events(device: torch.device) -> int:
    """A large card takes many at once, or it would wait for Python. Free memory counts only when it is short."""
    if device.type != "cuda":
        return _CHUNK_EVENTS[device.type]
    share, free = gpu_memory_bytes(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)  # emptying that cache is slow
    fitting = min(share // _CARD_BYTES_A_CHUNK, free // _FREE_BYTES_A_CHUNK, _MAX_CHUNKS_IN_ONE)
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
