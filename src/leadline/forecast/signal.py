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
from leadline.forecast.baselines import UP_OUTPUT, signed_probability_of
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
    with_p_up: bool = False  # whose columns follow those of the expected moves

    @property
    def width(self) -> int:
        return len(self.keys) * (1 + self.with_p_up)

    @property
    def horizon_indices(self) -> list[int]:
        return [list(map(str, self.model.horizons)).index(key) for key in self.keys]

    def slopes(self, model_ticks_per_tick: float = 1) -> Float32Array:
        """Returns each horizon's expected move per unit of signed probability, in the market's ticks."""
        fitted = self.model.run.expected_move.ticks_per_lean
        return np.array([fitted[key] / model_ticks_per_tick for key in self.keys], np.float32)

    def columns(self, probabilities: Any) -> list[Any]:
        """Returns the signed probabilities and any `p_up`, from an array or a tensor of [..., horizons, 2]."""
        chosen = probabilities[..., self.horizon_indices, :]
        return [signed_probability_of(chosen), *[chosen[..., UP_OUTPUT]] * self.with_p_up]


def expected_moves(signals: Sequence[Signal], market: Market, first: int, threads: int) -> Tensor:
    """Returns [events from `first` on, columns] in the market's ticks, on the first model's device."""
    columns = []
    for signal in signals:
        model = signal.model
        model.require_kind(market)
        tick_nanos = model.provenance.tick_nanos_for(market) or market.instrument.tick_nanos
        if model.device.type == "cpu" and streams_natively(model.run.model):
            signed = torch.from_numpy(_signed_by_streams(signal, market, first, tick_nanos, threads))
        else:
            signed = _signed_by_chunks(signal, market, first)
        slopes = torch.from_numpy(signal.slopes(market.instrument.tick_nanos / tick_nanos))
        signed[:, : len(slopes)] *= slopes.to(signed.device)
        columns.append(require_finite(signed).to(signals[0].model.device))
    return torch.cat(columns, 1) if len(columns) > 1 else columns[0]


def _signed_by_streams(signal: Signal, market: Market, first: int, tick_nanos: int, threads: int) -> Float32Array:
    """Returns the signed probabilities by the live stream's arithmetic, so that paper trading meets the same bits."""
    out = np.empty((len(market) - first, signal.width), np.float32)
    bounds = pairwise([*market.segment_starts.tolist(), len(market)])
    segments = [range(start, stop) for start, stop in bounds if stop > first]
    total, done = sum(map(len, segments)), [0] * threads

    def run(thread: int) -> None:
        stream = signal.model.stream(tick_size=tick_nanos / NANO, lot_size=market.lot_size)
        for segment in segments[thread::threads]:
            stop = segment.start - first
            for probabilities in stream.replay_segment(market, segment):
                start, stop = stop, stop + len(probabilities)
                out[max(start, 0) : max(stop, 0)] = np.hstack(signal.columns(probabilities[max(-start, 0) :]))
                done[thread] += len(probabilities)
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
def _signed_by_chunks(signal: Signal, market: Market, first: int) -> Tensor:
    """Returns the signed probabilities by `predict`'s arithmetic, on the model's device."""
    model = signal.model.run.model

    def columns(inputs: Tensor, outputs: Tensor) -> Tensor:
        return torch.cat(signal.columns(model.logits(inputs, outputs).sigmoid()), -1)

    features, on_gpu = signal.model.compute_features(market), model.device.type == "cuda"
    return predict_columns(model, features, market.resets(), first, columns, signal.width, on_gpu).T.contiguous()
