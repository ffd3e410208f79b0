"""Computing the forecasts that a backtest's strategy reads, for every event."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from leadline.data.market import NANO, Float32Array, Market
from leadline.forecast.inference import predict_columns
from leadline.forecast.outputs import require_finite
from leadline.forecast.signal import Signal
from leadline.runtime.device import default_precision
from leadline.runtime.messages import progress

_QUIET_EVENTS = 500_000  # fewer show no progress bar


def expected_moves(signals: Sequence[Signal], market: Market, first: int, threads: int) -> Tensor:
    """Returns [events from `first` on, columns] in the market's ticks, on the first model's device."""
    columns = []
    for signal in signals:
        model = signal.model
        model.require_kind(market)
        tick_nanos = model.provenance.tick_nanos_for(market) or market.instrument.tick_nanos
        if model.device.type == "cpu" and model.run.source.streams_natively:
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
