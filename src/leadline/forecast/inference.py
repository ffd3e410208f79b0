"""Running a model over a market as live use would: every segment from its first event, in float32."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.market import Mask
from leadline.forecast.model import Model
from leadline.runtime.device import matmul_precision

Floats = NDArray[np.float32]

_CHUNK_EVENTS = {"cpu": 2048, "cuda": 65_536}  # what stays in cache; what fits a small card
_USUAL_FLOATS = 4096  # an event; a network that needs more gets shorter chunks
_MOST_LANES = {"cpu": 1, "cuda": 256}


def network_terms(model: Model, features: Floats, resets: Mask, first: int = 0) -> Floats:
    """The network's term for each event from `first` on: [events, horizons, 2]."""
    out = np.empty((len(features) - first, *model.factors.shape), np.float32)

    def keep(events: NDArray[np.intp], wanted: Mask, inputs: Tensor, terms: Tensor) -> None:
        out[events[wanted] - first] = terms.cpu().numpy()[wanted]

    run_lanes(model, features, resets, first, keep)
    return out


@torch.no_grad()
def run_lanes(
    model: Model,
    features: Floats,
    resets: Mask,
    first: int,
    keep: Callable[[NDArray[np.intp], Mask, Tensor, Tensor], None],
) -> None:
    """Shows `keep` each chunk: its events by lane, which are new and from `first` on, their inputs and their terms."""
    device = model.device
    starts, stops = _lanes(resets, first, _MOST_LANES[device.type])
    floats = max([_USUAL_FLOATS, *(network.trunk.floats_per_event for network in model.networks)])
    offsets = np.arange(max(_CHUNK_EVENTS[device.type] * _USUAL_FLOATS // floats // len(starts), 1))
    state = model.initial_state(len(starts))
    with matmul_precision(tf32=False):
        for done in range(0, int(stops[0] - starts[0]), len(offsets)):
            running = np.count_nonzero(starts + done < stops)
            events = starts[:running, None] + done + offsets[: stops[0] - starts[0] - done]
            wanted = (events >= first) & (events < stops[:running, None])
            events = np.minimum(events, stops[:running, None] - 1)  # a finished lane idles on its last event
            inputs, reset = (torch.from_numpy(column[events]).to(device) for column in (features, resets))
            terms, state = model.term(inputs, reset, tuple(part[:running] for part in state))
            keep(events, wanted, inputs, terms)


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
