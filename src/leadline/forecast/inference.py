"""Running a model over a market as live use would: every segment from its first event, in float32."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.market import Mask
from leadline.forecast.model import Model
from leadline.runtime.device import Uploads, card_bytes, matmul_precision, queue_mark

Floats = NDArray[np.float32]
Keep = Callable[[list[range], Tensor, Tensor], None]

_CHUNK_EVENTS = {"cpu": 2048, "cuda": 65_536}  # what stays in cache; what fits a small card
_CARD_BYTES_A_CHUNK, _FREE_BYTES_A_CHUNK, _MOST_CHUNKS_IN_ONE = 4 << 30, 1 << 30, 16
_USUAL_FLOATS = 4096  # an event; a network that needs more gets shorter chunks
_MOST_LANES = {"cpu": 1, "cuda": 128}
_CHUNKS_AHEAD = 4  # that threads copy while the device works


def network_terms(model: Model, features: Floats, resets: Mask, first: int = 0) -> Floats:
    """The network's term for each event from `first` on: [events, horizons, 2]."""
    return _collected(model, features, resets, first, lambda inputs, terms: terms)


def chances(model: Model, features: Floats, resets: Mask) -> Floats:
    """[events, horizons, 2]"""
    return _collected(model, features, resets, 0, lambda inputs, terms: model.combine(inputs, terms).sigmoid())


def _collected(
    model: Model, features: Floats, resets: Mask, first: int, finish: Callable[[Tensor, Tensor], Tensor]
) -> Floats:
    """Each output's events lie next to each other, as a table's column needs them."""
    out = np.empty((*model.factors.shape, len(features) - first), np.float32)

    def scatter(lanes: list[range], results: Tensor, arrived: torch.cuda.Event | None) -> None:
        if arrived:
            arrived.synchronize()
        for events, own in zip(lanes, results.numpy(), strict=True):
            if wanted := range(max(events.start, first), events.stop):
                out[..., wanted.start - first : wanted.stop - first] = own[
                    ..., wanted.start - events.start : len(events)
                ]

    def keep(lanes: list[range], inputs: Tensor, terms: Tensor) -> None:
        results = finish(inputs, terms).permute(0, 2, 3, 1).contiguous().to("cpu", non_blocking=True)
        copying.append(threads.submit(scatter, lanes, results, queue_mark(model.device)))
        if len(copying) > _CHUNKS_AHEAD:
            copying.popleft().result()

    copying = deque[Future[None]]()
    with ThreadPoolExecutor(_CHUNKS_AHEAD) as threads:
        run_lanes(model, features, resets, first, keep)
    for own in copying:
        own.result()
    return out.transpose(2, 0, 1)


@torch.no_grad()
def run_lanes(model: Model, features: Floats, resets: Mask, first: int, keep: Keep) -> None:
    """Shows `keep` each chunk: each lane's events, its inputs and its terms. A lane's later steps are padding."""
    device = model.device
    starts, stops = _lanes(resets, first, _MOST_LANES[device.type])
    floats = max([_USUAL_FLOATS, *(network.trunk.floats_per_event for network in model.networks)])
    events = _chunk_events(device)
    steps, whole = max(events * _USUAL_FLOATS // floats // len(starts), 1), list(map(range, starts, stops))

    def gather(done: int) -> tuple[list[range], list[Tensor]]:
        lanes, columns = [own[done : done + steps] for own in whole if done < len(own)], []
        for column, kind in (features, torch.float32), (resets, torch.bool):
            shape = len(lanes), len(lanes[0]), *column.shape[1:]
            columns.append(torch.empty(shape, dtype=kind, device="cpu", pin_memory=device.type == "cuda"))
            for own, staged in zip(lanes, columns[-1].numpy(), strict=True):
                staged[: len(own)] = column[own.start : own.stop]
                if len(own) < len(staged):
                    staged[len(own) :] = 0
        return lanes, [uploads.brought(own) for own in columns]

    uploads = Uploads(device)
    state, chunks = model.initial_state(len(starts)), range(0, len(whole[0]), steps)
    with matmul_precision(tf32=False), ThreadPoolExecutor(_CHUNKS_AHEAD) as threads:
        ahead = deque(threads.submit(gather, done) for done in chunks[:_CHUNKS_AHEAD])
        for index in range(len(chunks)):
            lanes, (inputs, reset) = ahead.popleft().result()
            ahead.extend(threads.submit(gather, done) for done in chunks[index + _CHUNKS_AHEAD :][:1])
            terms, state = model.term(inputs, reset, tuple(part[: len(lanes)] for part in state))
            keep(lanes, inputs, terms)


def _chunk_events(device: torch.device) -> int:
    """A large card takes many at once, or it would wait for Python. Free memory counts only when it is short."""
    if device.type != "cuda":
        return _CHUNK_EVENTS[device.type]
    share, free = card_bytes(device)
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


@torch.no_grad()
def per_event(function: Callable[..., Tensor], device: torch.device, *columns: Floats) -> Floats:
    """Apply a function with no state to columns of any length."""
    out, chunk = None, _CHUNK_EVENTS["cuda"]
    with matmul_precision(tf32=False):
        for start in range(0, len(columns[0]), chunk):
            part = function(*(torch.tensor(column[start : start + chunk], device=device) for column in columns))
            if out is None:
                out = np.empty((len(columns[0]), *part.shape[1:]), np.float32)
            out[start : start + chunk] = part.cpu().numpy()
    assert out is not None
    return out
