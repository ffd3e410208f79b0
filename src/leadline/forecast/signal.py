"""What forecasters tell a strategy: a column of expected moves for each horizon that it may use."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import NANO, Float32Array, Market
from leadline.forecast.baselines import EXPECTED_MOVE, MOVE_OUTPUT, UP_OUTPUT
from leadline.forecast.forecaster import Forecaster
from leadline.forecast.inference import predict_columns, require_finite
from leadline.forecast.live.stream import streams_natively
from leadline.runtime.device import default_precision
from leadline.runtime.messages import progress

_QUIET_EVENTS = 500_000  # fewer show no progress bar


@dataclass(frozen=True)
class Signal:
    """Some of one forecaster's horizons."""

    model: Forecaster
    keys: list[str]
    outputs: int = 1  # the columns of the expected moves come first, then any of `p_up`, and then of `p_move`

    @property
    def width(self) -> int:
        return len(self.keys) * self.outputs

    @property
    def horizon_indices(self) -> list[int]:
        return [list(map(str, self.model.horizons)).index(key) for key in self.keys]

    def columns(self, forecasts: Any) -> list[Any]:
        """Returns each output, from an array or a tensor of [..., horizons, 3]."""
        chosen = forecasts[..., self.horizon_indices, :]
        return [chosen[..., output] for output in (EXPECTED_MOVE, UP_OUTPUT, MOVE_OUTPUT)[: self.outputs]]


def expected_moves(signals: Sequence[Signal], market: Market, first: int, threads: int) -> Tensor:
    """Returns [events from `first` on, columns] in the market's ticks, on the first model's device."""
    columns = []
    for signal in signals:
        model = signal.model
        model.require_kind(market)
        tick_nanos = model.provenance.tick_nanos_for(market) or market.instrument.tick_nanos
        if model.device.type == "cpu" and streams_natively(model.run.model):
            moves = torch.from_numpy(_columns_by_streams(signal, market, first, tick_nanos, threads))
        else:
            moves = _columns_by_chunks(signal, market, first)
        moves[:, : len(signal.keys)] *= tick_nanos / market.instrument.tick_nanos
        columns.append(require_finite(moves).to(signals[0].model.device))
    return torch.cat(columns, 1) if len(columns) > 1 else columns[0]


def _columns_by_streams(signal: Signal, market: Market, first: int, tick_nanos: int, threads: int) -> Float32Array:
    """Returns the signal's columns by the live stream's arithmetic, so that paper trading meets the same bits."""
    out = np.empty((len(market) - first, signal.width), np.float32)
    bounds = pairwise([*market.segment_starts.tolist(), len(market)])
    segments = [range(start, stop) for start, stop in bounds if stop > first]
    total, done = sum(map(len, segments)), [0] * threads

    def run(thread: int) -> None:
        stream = signal.model.stream(symbol=market.symbol, tick_size=tick_nanos / NANO, lot_size=market.lot_size)
        for segment in segments[thread::threads]:
            stop = segment.start - first
            for forecasts in stream.replay_segment(market, segment):
                start, stop = stop, stop + len(forecasts)
                out[max(start, 0) : max(stop, 0)] = np.hstack(signal.columns(forecasts[max(-start, 0) :]))
                done[thread] += len(forecasts)
                if cancelled:
                    return
                if thread == 0:
                    show(sum(done), "")

    cancelled = False
    with progress("Forecasting", total, quiet=total < _QUIET_EVENTS) as show, ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(run, range(min(threads, len(segments)))))
        finally:
            cancelled = True
    return out


@default_precision()
def _columns_by_chunks(signal: Signal, market: Market, first: int) -> Tensor:
    """Returns the signal's columns by `predict`'s arithmetic, on the model's device."""
    model = signal.model.run.model
    coefficients = model.coefficients()

    def columns(inputs: Tensor, outputs: Tensor) -> Tensor:
        return torch.cat(signal.columns(model.forecasts(inputs, outputs, coefficients)), -1)

    features, on_gpu = signal.model.compute_features(market), model.device.type == "cuda"
    return predict_columns(model, features, market.resets(), first, columns, signal.width, on_gpu).T.contiguous()
