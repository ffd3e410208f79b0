"""A live forecaster for many instruments. Books become inputs on the host, and the model is one graph on the device."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from leadline.data.events import FIRST, NEW, UNCHANGED, WAITING
from leadline.data.market import LEVELS, Market
from leadline.features.extra import checked_values
from leadline.features.labels import Horizon
from leadline.forecast.live.stream import StreamSpec, refuse_pickling, replay_feed, warn_of_feed
from leadline.forecast.outputs import EXPECTED_MOVE, MOVE_OUTPUT, UP_OUTPUT, require_finite
from leadline.forecast.predictor import ForecastModel, State
from leadline.native import _core
from leadline.runtime.device import default_precision, matmul_precision
from leadline.runtime.messages import LeadlineError
from leadline.runtime.transfers import record_event
from leadline.training.capture import capture


class _DeviceStep:
    """The part that is captured. It stands apart so that no cycle keeps a dropped stream's graph alive."""

    def __init__(self, model: ForecastModel, streams: int) -> None:
        self._model, self._coefficients = model, model.coefficients()
        with default_precision(), torch.no_grad():
            trial = model.factors.new_ones(1, 2, len(model.predictor.feature_set))
            require_finite(self.forecast(trial, trial[..., 0] == 0, model.predictor.initial_state(1))[0])
        self.state = model.predictor.initial_state(streams)
        self.inputs = model.factors.new_zeros(streams, len(model.predictor.feature_set))
        self.statuses = model.factors.new_zeros(streams, dtype=torch.uint8)
        self.forecasts = model.factors.new_full((streams, len(model.horizons), 3), torch.nan)  # of the last events
        self.results = self.forecasts.clone()  # NaN where the last update could not be used
        self.fault = model.factors.new_zeros(())  # NaN once any event's forecast was not finite

    def forecast(self, inputs: Tensor, resets: Tensor, state: State) -> tuple[Tensor, State]:
        outputs, state = self._model.predictor.predict(inputs, resets, state)
        return self._model.forecasts(inputs, outputs, self._coefficients), state

    def __call__(self) -> None:
        with default_precision(), torch.no_grad():
            statuses = self.statuses[:, None, None]
            forecasts, state = self.forecast(self.inputs[:, None], statuses[:, 0] == FIRST, self.state)
            is_event = (statuses == FIRST) | (statuses == NEW)
            for old, new in zip((*self.state, self.forecasts), (*state, forecasts[:, 0]), strict=True):
                torch.where(is_event.view(-1, *[1] * (old.dim() - 1)), new, old, out=old)
            fresh = self.forecasts.masked_fill(statuses > UNCHANGED, torch.nan)
            torch.where(statuses == WAITING, self.results, fresh, out=self.results)
            self.fault += 0 * torch.where(is_event, self.forecasts, 0).sum()


class BatchStream:
    """A live forecaster for many instruments, each treated as by a `Stream`. `Forecaster.stream_batch` opens one.

    Examples:
        >>> batch = model.stream_batch(2)
    """

    @torch.inference_mode(False)  # or these tensors could only ever be changed in that mode
    def __init__(self, model: ForecastModel, specs: Sequence[StreamSpec]) -> None:
        self._specs, self._model = specs, model
        self._feeds = [spec.new_feed() for spec in specs]
        self._features = copy.copy(specs[0].features)  # with a row of centres and of scales for each instrument
        for name in "centres", "inverse_scales":
            setattr(self._features, name, np.array([getattr(spec.features, name) for spec in specs]))
        count, on_gpu = len(specs), self._model.device.type == "cuda"
        self._staged_inputs = torch.zeros(count, len(self._features), dtype=torch.float32, pin_memory=on_gpu)
        self._staged_statuses = torch.zeros(count, dtype=torch.uint8, pin_memory=on_gpu)
        self._fault = torch.zeros((), pin_memory=on_gpu)
        self._sent: torch.cuda.Event | None = None
        self._warning_flags, self._warned = np.zeros(count, np.uint8), 0
        self._device_step = step = _DeviceStep(self._model, count)
        with matmul_precision(tf32=False):
            state = [*step.state, step.forecasts, step.results, step.fault]
            self._advance = capture(step, state) if self._model.predictor.is_capturable else step

    __reduce__ = refuse_pickling

    def __repr__(self) -> str:
        return f"<BatchStream of {len(self._feeds):,} instruments at horizons {list(self.horizons)}>"

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """The horizons of each result, shortest first."""
        return self._model.horizons

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The names of your own features, in the order that `step` takes them as `features`."""
        return tuple(column.name for column in self._features.extra)

    @property
    def status(self) -> list[str]:
        """What became of each instrument's last update, such as `new`, `unchanged` or `crossed`."""
        return [_core.STATUSES[feed.status] for feed in self._feeds]

    @property
    def p_move(self) -> Tensor:
        """The probability of a move from the last call, as a new tensor of [instruments, horizons]."""
        return self._device_step.results[..., MOVE_OUTPUT].clone(memory_format=torch.contiguous_format)

    @property
    def expected_move(self) -> Tensor:
        """The ticks that are left to gain after the latency, from the last call, as [instruments, horizons]."""
        return self._device_step.results[..., EXPECTED_MOVE].clone(memory_format=torch.contiguous_format)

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
        features: ArrayLike | None = None,
    ) -> Tensor:
        """Takes one book for each instrument, without waiting for the GPU.

        Books are [instruments, levels], best level first. The rest hold a value for each instrument, or one for all.

        Args:
            ts: When the update was received, in UTC nanoseconds.
            bid_px: The bid prices.
            bid_sz: The size at each bid.
            ask_px: The ask prices.
            ask_sz: The size at each ask.
            buy_volume: What buyers took since the last call.
            sell_volume: What sellers took since the last call.
            trade_count: The number of trades since the last call.
            active: False for an instrument that has no update, and keeps its last result.
            features: The latest values of `extra_features`, as [instruments, features].

        Returns:
            `p_up` as [instruments, horizons] on the model's device, with NaN where a book could not be used.

        Examples:
            >>> p_up = batch.step(ts, [bid_px] * 2, [bid_sz] * 2, [ask_px] * 2, [ask_sz] * 2)
        """
        if self._features.kind != "book":
            raise LeadlineError("This model learned from bars. Call step_bar.")
        rows = np.zeros((len(self._feeds), 4 * LEVELS + 3))
        sides = {"bid_px": bid_px, "bid_sz": bid_sz, "ask_px": ask_px, "ask_sz": ask_sz}
        levels = [self._levels(name, values) for name, values in sides.items()]
        if levels[0].shape != levels[1].shape or levels[2].shape != levels[3].shape:
            raise LeadlineError("A side's prices and sizes differ in their number of levels.")
        for index, side in enumerate(levels):
            rows[:, index * LEVELS :][:, : min(side.shape[1], LEVELS)] = side[:, :LEVELS]
        rows[:, -3:] = self._columns(buy_volume=buy_volume, sell_volume=sell_volume, trade_count=trade_count)
        return self._step(ts, rows, active, features)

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
        features: ArrayLike | None = None,
    ) -> Tensor:
        """Takes one finished bar for each instrument. Each argument holds a value for each, or one for all.

        Args:
            ts: When the bar closed, in UTC nanoseconds.
            open: Its first price.
            high: Its highest price.
            low: Its lowest price.
            close: Its last price.
            volume: The quantity traded in it.
            active: False for an instrument that has no new bar, and keeps its last result.
            features: The latest values of `extra_features`, as [instruments, features].

        Returns:
            `p_up` as [instruments, horizons], as from `step`.

        Examples:
            >>> if model.metrics["kind"] == "bars":
            ...     p_up = batch.step_bar(ts, [100, 50], [101, 52], [99, 50], [101, 51], volume=1200)
        """
        if self._features.kind != "bars":
            raise LeadlineError("This model learned from books. Call step.")
        return self._step(
            ts, self._columns(open=open, high=high, low=low, close=close, volume=volume), active, features
        )

    def reset(self, instrument: int | None = None) -> None:
        """Forgets an instrument's past. Call it at a halt, at a roll, or when updates were lost.

        Args:
            instrument: Its number, from 0. By default all are reset.

        Examples:
            >>> batch.reset(1)
        """
        for feed in self._feeds if instrument is None else [self._feeds[self._checked(instrument)]]:
            feed.reset()
        self._device_step.results[slice(None) if instrument is None else instrument].fill_(torch.nan)

    def warm_up(self, instrument: int, market: Market) -> None:
        """Resets one instrument, then takes in the last segment of its market.

        Args:
            instrument: Its number, from 0.
            market: Its latest events.

        Examples:
            >>> batch.warm_up(0, earlier_today)
        """
        self._specs[self._checked(instrument)].require_compatible(market)
        model, step = self._model, self._device_step
        state = model.predictor.initial_state(1)
        with default_precision(), torch.no_grad(), matmul_precision(tf32=False):
            for *chunk, is_event in replay_feed(self._feeds[instrument], self._specs[instrument].features, market):
                if not is_event.any():
                    continue
                inputs, resets = (torch.from_numpy(array[None]).to(model.device) for array in chunk)
                forecasts, state = step.forecast(inputs, resets, state)
                step.forecasts[instrument] = step.results[instrument] = forecasts[0, -1]
            for of_all, of_one in zip(step.state, state, strict=True):
                of_all[instrument] = of_one[0]

    def _step(self, ts: ArrayLike, rows: NDArray[np.float64], active: ArrayLike, features: ArrayLike | None) -> Tensor:
        values = checked_values(features, self.extra_features, len(self._feeds))
        times, is_active = self._broadcast("ts", ts, "iu", np.int64), self._broadcast("active", active, "b", np.bool_)
        if self._sent:
            self._sent.synchronize()  # the staging memory may still be on its way
        inputs, statuses = self._staged_inputs, self._staged_statuses
        built_in = np.zeros((len(rows), len(self._features.built_in)), np.float32) if values.size else inputs.numpy()
        _core.step_feeds(self._feeds, times, rows, is_active, built_in, statuses.numpy(), self._warning_flags)
        if values.size:
            inputs.numpy()[:] = self._features.merged(built_in, values)
        self._device_step.inputs.copy_(inputs, non_blocking=True)
        self._device_step.statuses.copy_(statuses, non_blocking=True)
        self._sent = record_event(self._device_step.inputs.device)
        self._advance()
        while (unreported := self._warning_flags & ~np.uint8(self._warned)).any():  # each kind of warning once
            instrument = int(unreported.argmax())
            self._warned |= int(unreported[instrument])
            warn_of_feed(int(unreported[instrument]), f"The stream of instrument {instrument}")
        self._fault.copy_(self._device_step.fault, non_blocking=True)  # from a GPU it comes within two more calls
        if not math.isfinite(self._fault):
            fault = self._device_step.fault.clone()
            self._fault.copy_(self._device_step.fault.zero_())
            require_finite(fault)
        return self._device_step.results[..., UP_OUTPUT].clone(memory_format=torch.contiguous_format)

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
        return np.stack([self._broadcast(name, values, "iuf", np.float64) for name, values in columns.items()], axis=1)

    def _broadcast(self, name: str, values: ArrayLike, kinds: str, dtype: type) -> NDArray[Any]:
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


def per_instrument(name: str, size: object, instruments: int) -> list[Any]:
    if not (isinstance(instruments, int | np.integer) and instruments > 0):
        raise LeadlineError(f"`instruments` is how many there are, not {instruments!r}.")
    sizes = np.asarray(size, dtype=object)
    if sizes.shape not in ((), (instruments,)):
        raise LeadlineError(f"`{name}` must be one value, or one for each of the {instruments:,} instruments.")
    return list(np.broadcast_to(sizes, instruments))
