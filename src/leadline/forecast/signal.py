"""What forecasters tell a strategy: a column of expected moves for each horizon that it may use."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leadline.data.market import NANO, Market
from leadline.forecast.expected_move import signed_probability, signed_probability_of
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.inference import run_lanes
from leadline.forecast.live.chains import is_native
from leadline.forecast.suitability import require_kind
from leadline.runtime.console import progress
from leadline.runtime.device import default_precision

_QUIET_EVENTS = 500_000


@dataclass(frozen=True)
class Signal:
    """Some of one forecaster's horizons."""

    model: Forecaster
    keys: list[str]

    @property
    def places(self) -> list[int]:
        return [list(map(str, self.model.horizons)).index(key) for key in self.keys]

    def live(self, tick_size: float, lot_size: float) -> "LiveSignal":
        return LiveSignal(self, tick_size, lot_size)

    def ticks_per_lean(self, model_ticks_a_tick: float = 1) -> NDArray[np.float32]:
        fitted = self.model.run.expected_move.ticks_per_lean
        return np.array([fitted[key] / model_ticks_a_tick for key in self.keys], np.float32)


class LiveSignal:
    """A signal computed one update at a time, with the same bits as `expected_moves` gives on the CPU."""

    def __init__(self, signal: Signal, tick_size: float, lot_size: float) -> None:
        self.stream = signal.model.stream(tick_size=tick_size, lot_size=lot_size)
        self._columns, self._slopes = signal.places, signal.ticks_per_lean()

    def expected_moves(self, p_up: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns the expected move in ticks at each of the signal's horizons, given the stream's last result."""
        return signed_probability(p_up, self.stream.p_move)[self._columns] * self._slopes


def expected_moves(signals: Sequence[Signal], market: Market, first: int, threads: int) -> Tensor:
    """[events from `first` on, columns] in the market's ticks, on the first model's device."""
    columns = []
    for signal in signals:
        model = signal.model.run.model
        require_kind(model, market)
        tick_nanos = signal.model.provenance.tick_nanos_for(market) or market.instrument.tick_nanos
        if model.device.type == "cpu" and all(map(is_native, model.networks)):
            leans = torch.from_numpy(_live_leans(signal, market, first, tick_nanos, threads))
        else:
            leans = _batched_leans(signal, market, first)
        scale = signal.ticks_per_lean(market.instrument.tick_nanos / tick_nanos)
        columns.append(leans.mul_(torch.from_numpy(scale).to(leans.device)).to(signals[0].model.run.model.device))
    return torch.cat(columns, 1) if len(columns) > 1 else columns[0]


def _live_leans(signal: Signal, market: Market, first: int, tick_nanos: int, threads: int) -> NDArray[np.float32]:
    """By the live stream's own arithmetic, so that paper trading meets the same bits."""
    out, places = np.empty((len(market) - first, len(signal.keys)), np.float32), signal.places
    edges = [*market.segment_starts.tolist(), len(market)]
    segments = [own for own in map(range, edges[:-1], edges[1:]) if own.stop > first]
    total, done = sum(map(len, segments)), [0] * threads

    def run(thread: int) -> None:
        stream = signal.model.stream(tick_size=tick_nanos / NANO, lot_size=market.lot_size)
        for segment in segments[thread::threads]:
            stop = segment.start - first
            for probabilities in stream._replay(market, segment):
                start, stop = stop, stop + len(probabilities)
                out[max(start, 0) : max(stop, 0)] = signed_probability_of(probabilities)[max(-start, 0) :, places]
                done[thread] += len(probabilities)
                if given_up:
                    return
                if thread == 0:
                    show(sum(done), "")

    given_up = False
    with progress("Forecasting", total, quiet=total < _QUIET_EVENTS) as show, ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(run, range(min(threads, len(segments)))))
        finally:
            given_up = True
    return out


@default_precision()
def _batched_leans(signal: Signal, market: Market, first: int) -> Tensor:
    model = signal.model.run.model
    out = torch.empty(len(market) - first, len(signal.keys), device=model.device)

    def keep(lanes: list[range], inputs: Tensor, terms: Tensor) -> None:
        events = np.array([own.start for own in lanes])[:, None] + np.arange(inputs.shape[1])
        wanted = np.flatnonzero((events >= first) & (events < np.array([own.stop for own in lanes])[:, None]))
        rows, chosen = (torch.from_numpy(own).to(out.device) for own in (events.ravel()[wanted] - first, wanted))
        out[rows] = signed_probability_of(model.combine(inputs, terms).sigmoid()).flatten(0, 1)[chosen][
            :, signal.places
        ]

    run_lanes(model, signal.model.compute_features(market), market.resets(), first, keep)
    return out
