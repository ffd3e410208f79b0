"""A live forecaster for many instruments. Books become inputs on the host, and the model is one graph on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from leadline.data.market import LEVELS, Market
from leadline.features.labels import Horizon
from leadline.forecast.baselines import MOVE, RISE
from leadline.forecast.live.feed import (
    FIRST,
    NEW,
    STATUSES,
    UNCHANGED,
    WAITING,
    StreamSpec,
    refuse_pickling,
    replayed,
    warn_of,
)
from leadline.forecast.model import ForecastModel
from leadline.native import _core
from leadline.runtime.device import default_precision, matmul_precision
from leadline.runtime.errors import LeadlineError
from leadline.runtime.transfers import record_event
from leadline.training.capture import capture


class _DeviceStep:
    """The part that is captured. It stands apart so that no cycle keeps a dropped stream's graph alive."""

    def __init__(self, model: ForecastModel, lanes: int) -> None:
        self._model, self.state = model, model.initial_state(lanes)
        self.inputs = model.factors.new_zeros(lanes, len(model.features))
        self.statuses = model.factors.new_zeros(lanes, dtype=torch.uint8)
        # Of each instrument's last event; and the same with NaN where its last update could not be used.
        self.probabilities, self.shown = (
            model.factors.new_full((lanes, *model.factors.shape), torch.nan) for _ in range(2)
        )

    def __call__(self) -> None:
        with default_precision(), torch.no_grad():
            statuses = self.statuses[:, None, None]
            logits, state = self._model(self.inputs[:, None], statuses[:, 0] == FIRST, self.state)
            is_event = (statuses == FIRST) | (statuses == NEW)
            for old, new in zip((*self.state, self.probabilities), (*state, logits[:, 0].sigmoid()), strict=True):
                torch.where(is_event.view(-1, *[1] * (old.dim() - 1)), new, old, out=old)
            fresh = self.probabilities.masked_fill(statuses > UNCHANGED, torch.nan)
            torch.where(statuses == WAITING, self.shown, fresh, out=self.shown)


class BatchStream:
    """What `Forecaster.stream_batch` returns. Each instrument is treated as by a `Stream` of its own.

    live = model.stream_batch(500, tick_size=0.01)
    p_up = live.step(ts, bid_px, bid_sz, ask_px, ask_sz)  # [500, horizons], on the model's device
    """

    @torch.inference_mode(False)  # or these tensors could only ever be changed in that mode
    def __init__(self, sources: Sequence[StreamSpec]) -> None:
        self._sources, self._feeds = sources, [source.new_feed() for source in sources]
        self._model = model = sources[0].model
        count, on_gpu = len(sources), model.device.type == "cuda"
        self._staged = (
            torch.zeros(count, len(model.features), dtype=torch.float32, pin_memory=on_gpu),
            torch.zeros(count, dtype=torch.uint8, pin_memory=on_gpu),
        )
        self._sent: torch.cuda.Event | None = None
        self._doubts, self._warned = np.zeros(count, np.uint8), 0
        self._lanes = lanes = _DeviceStep(model, count)
        with matmul_precision(tf32=False):
            self._advance = capture(lanes, [*lanes.state, lanes.probabilities, lanes.shown])

    __reduce__ = refuse_pickling

    def __repr__(self) -> str:
        return f"<BatchStream of {len(self._feeds):,} instruments at horizons {list(self.horizons)}>"

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        return self._model.horizons

    @property
    def status(self) -> list[str]:
        """What became of each instrument's last update."""
        return [STATUSES[feed.status] for feed in self._feeds]

    @property
    def p_move(self) -> Tensor:
        return self._lanes.shown[..., MOVE].clone(memory_format=torch.contiguous_format)

    def step(
        self,
        ts: ArrayLike,
        bid_px: ArrayLike,
        bid_sz: ArrayLike,
        ask_px: ArrayLike,
        ask_sz: ArrayLike,
        buy_volume: ArrayLike = 0,
        sell_volume: ArrayLike = 0,
        trade_count: ArrayLike = 0,
        *,
        active: ArrayLike = True,
    ) -> Tensor:
        """Books are [instruments, levels]; the rest hold a value for each instrument, or one for all.

        Instruments that are not `active` keep their last result. The call does not wait for the GPU.
        """
        if self._model.features.kind != "book":
            raise LeadlineError("This model learned from bars. Call step_bar.")
        rows = np.zeros((len(self._feeds), 4 * LEVELS + 3))
        sides = {"bid_px": bid_px, "bid_sz": bid_sz, "ask_px": ask_px, "ask_sz": ask_sz}
        levels = [self._levels(name, values) for name, values in sides.items()]
        if levels[0].shape != levels[1].shape or levels[2].shape != levels[3].shape:
            raise LeadlineError("A side's prices and sizes differ in their number of levels.")
        for index, own in enumerate(levels):
            rows[:, index * LEVELS :][:, : min(own.shape[1], LEVELS)] = own[:, :LEVELS]
        rows[:, -3:] = self._columns(buy_volume=buy_volume, sell_volume=sell_volume, trade_count=trade_count)
        return self._step(ts, rows, active)

    def step_bar(
        self,
        ts: ArrayLike,
        open: ArrayLike,
        high: ArrayLike,
        low: ArrayLike,
        close: ArrayLike,
        volume: ArrayLike = 0,
        *,
        active: ArrayLike = True,
    ) -> Tensor:
        """As `step`, for bars that closed at `ts`."""
        if self._model.features.kind != "bars":
            raise LeadlineError("This model learned from books. Call step.")
        return self._step(ts, self._columns(open=open, high=high, low=low, close=close, volume=volume), active)

    def reset(self, instrument: int | None = None) -> None:
        """Forget one instrument's past, or that of all."""
        for feed in self._feeds if instrument is None else [self._feeds[self._checked(instrument)]]:
            feed.reset()
        self._lanes.shown[slice(None) if instrument is None else instrument].fill_(torch.nan)

    def warm_up(self, instrument: int, market: Market) -> None:
        """Reset one instrument, then take in the last segment of its market."""
        self._sources[self._checked(instrument)].require_suits(market)
        model, state = self._model, self._model.initial_state(1)
        with default_precision(), torch.no_grad(), matmul_precision(tf32=False):
            for *chunk, taken in replayed(self._feeds[instrument], market):
                if not taken.any():
                    continue
                inputs, resets = (torch.from_numpy(own[None]).to(model.device) for own in chunk)
                logits, state = model(inputs, resets, state)
                self._lanes.probabilities[instrument] = self._lanes.shown[instrument] = logits[0, -1].sigmoid()
            for whole, own in zip(self._lanes.state, state, strict=True):
                whole[instrument] = own[0]

    def _step(self, ts: ArrayLike, rows: NDArray[np.float64], active: ArrayLike) -> Tensor:
        times, chosen = self._each("ts", ts, "iu", np.int64), self._each("active", active, "b", np.bool_)
        if self._sent:
            self._sent.synchronize()  # the staging memory may still be on its way
        inputs, statuses = self._staged
        _core.step_feeds(self._feeds, times, rows, chosen, inputs.numpy(), statuses.numpy(), self._doubts)
        self._lanes.inputs.copy_(inputs, non_blocking=True)
        self._lanes.statuses.copy_(statuses, non_blocking=True)
        self._sent = record_event(self._lanes.inputs.device)
        self._advance()
        while (fresh := self._doubts & ~np.uint8(self._warned)).any():  # each kind of doubt once
            instrument = int(fresh.argmax())
            self._warned |= int(fresh[instrument])
            warn_of(int(fresh[instrument]), f"The stream of instrument {instrument}")
        return self._lanes.shown[..., RISE].clone(memory_format=torch.contiguous_format)

    def _checked(self, instrument: int) -> int:
        if not (isinstance(instrument, int | np.integer) and 0 <= instrument < len(self._feeds)):
            raise LeadlineError(f"The instruments are numbered from 0 to {len(self._feeds) - 1}, not {instrument!r}.")
        return instrument

    def _levels(self, name: str, values: ArrayLike) -> NDArray[Any]:
        array = _on_host(name, values)
        if array.ndim != 2 or len(array) != len(self._feeds) or array.dtype.kind not in "iuf":
            raise LeadlineError(f"`{name}` must be numbers of the shape [{len(self._feeds)}, levels].")
        return array

    def _columns(self, **columns: ArrayLike) -> NDArray[np.float64]:
        return np.stack([self._each(name, values, "iuf", np.float64) for name, values in columns.items()], axis=1)

    def _each(self, name: str, values: ArrayLike, kinds: str, dtype: type) -> NDArray[Any]:
        array, count = _on_host(name, values), len(self._feeds)
        if array.shape not in ((), (count,)) or array.dtype.kind not in kinds:
            wanted = {"iu": "whole number of nanoseconds", "b": "boolean", "iuf": "number"}[kinds]
            raise LeadlineError(f"`{name}` must be one {wanted}, or one for each of the {count:,} instruments.")
        return np.full(count, array, dtype)


def _on_host(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise LeadlineError(f"`{name}` must be an array on the host: {error}") from error


def per_instrument(name: str, size: float | Sequence[float] | None, instruments: int) -> list[Any]:
    if not (isinstance(instruments, int | np.integer) and instruments > 0):
        raise LeadlineError(f"`instruments` is how many there are, not {instruments!r}.")
    sizes = np.asarray(size, dtype=object)
    if sizes.shape not in ((), (instruments,)):
        raise LeadlineError(f"`{name}` must be one number, or one for each of the {instruments:,} instruments.")
    return list(np.broadcast_to(sizes, instruments))
