"""A live forecaster for one instrument, and the units and native feed that a batch of streams also uses.

`Stream.step` is native, with no Python between the caller and the arithmetic.
"""

import copy
import hashlib
import json
import math
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import safetensors.numpy
import torch

from leadline.data.events import FIRST, NEW
from leadline.data.market import DAY_NS, NANO, Float32Array, Market, Mask
from leadline.features.extra import LIMIT, WithExtra, require_extra_features, scaled_as
from leadline.features.labels import Horizon
from leadline.features.sets import trade_volumes
from leadline.forecast.baselines import SIZE_OUTPUT
from leadline.forecast.inference import require_finite
from leadline.forecast.live.chains import baseline_chain
from leadline.forecast.predictor import ForecastModel, PythonStage
from leadline.forecast.provenance import Provenance
from leadline.native import _core
from leadline.runs import versions
from leadline.runtime.device import default_precision
from leadline.runtime.messages import LeadlineError, warn

_WARNINGS = (  # by the bits of `SanityCheck::Warning` in native/data/feed.hpp
    "got a price between its ticks, and uses it as it is. For another instrument, make it with that one's tick_size=.",
    "has had only prices on a coarser grid than its tick. Check their unit, or make it with the right tick_size=.",
    "gets books of another depth than the run learned from, which distorts its forecasts.",
    "has had no trade, and the run learned from trades. Give buy_volume, sell_volume and trade_count.",
    "gets times in the first months of 1970. `ts` counts nanoseconds.",
)
_CHUNK_EVENTS = 2048
_MAGIC = b"leadline"
_HEADER = struct.Struct("<8sI32s32s")  # the magic, the version, and digests of the stream's identity and of the body


@dataclass(frozen=True)
class StreamSpec:
    """A model, and the units of the instrument that it is to forecast."""

    model: ForecastModel
    provenance: Provenance
    tick_size: float | None  # None for the run's
    lot_size: float | None

    def __post_init__(self) -> None:
        for name, size in ("tick_size", self.tick_size), ("lot_size", self.lot_size):
            if size is not None and not (isinstance(size, int | float | np.number) and 0 < size < math.inf):
                raise LeadlineError(f"`{name}` must be a positive number, not {size!r}.")

    @property
    def units(self) -> tuple[float, float, int]:
        """The tick, the lot, and the silence in nanoseconds that starts a segment."""
        tick = self.tick_size or self.provenance.tick_nanos / NANO
        lot = self.lot_size or self.provenance.lot_nanos / NANO
        return float(tick), float(lot), self.provenance.gap_ns

    @cached_property
    def features(self) -> WithExtra:
        features = scaled_as(self.model.predictor.feature_set, self.provenance.extra)
        return features if isinstance(features, WithExtra) else WithExtra(features, ())

    def new_feed(self) -> _core.Feed:
        run, inputs = self.provenance, len(self.features.built_in)
        dated = run.first_ts > 365 * DAY_NS
        return _core.Feed(inputs, *self.units, run.depth, run.trading, dated, run.has_sizes, run.widens_locked)

    def require_compatible(self, market: Market) -> None:
        self.model.require_kind(market)
        self.provenance.check_quotes_alike(market)
        require_extra_features(market, self.features.extra)
        tick = (self.provenance.tick_nanos_for(market) or market.instrument.tick_nanos) / NANO
        if self.tick_size is None and market.kind == "book" and tick != self.units[0]:
            raise LeadlineError(
                f"{market.symbol} has the tick size {tick:g}, and the stream counts in the run's, {self.units[0]:g}. "
                "Give tick_size= when you make the stream."
            )


def replay_feed(
    feed: _core.Feed, features: WithExtra, market: Market, events: range | None = None
) -> Iterator[tuple[Float32Array, Mask, Mask]]:
    """Resets the feed and passes it a segment, by default the last.

    Yields, in chunks, the inputs and the resets of the rows that it took as events, and a mask of those rows.
    """
    feed.reset()
    tick, lot = market.tick_size, market.lot_size
    events = events or range(market.segment_starts[-1], len(market))
    for start in events[::_CHUNK_EVENTS]:
        part = slice(start, min(start + _CHUNK_EVENTS, events.stop))
        if market.kind == "book":
            books = market.values[part] * np.array([[tick], [lot], [tick], [lot]])
            rows = np.hstack([books.reshape(len(books), -1), trade_volumes(market, part) * [lot, lot, 1]])
        else:
            rows = market.values[part] * np.array([tick] * 4 + [lot])
        inputs, status = np.empty((len(rows), feed.width), np.float32), np.empty(len(rows), np.uint8)
        feed.replay(market.ts[part], rows, inputs, status)
        inputs = features.merged(inputs, features.values_of(market, part)) if features.extra else inputs
        is_event = (status == FIRST) | (status == NEW)
        yield inputs[is_event], status[is_event] == FIRST, is_event


def warn_of_feed(flags: int, subject: str = "The stream") -> None:
    for bit, text in enumerate(_WARNINGS):
        if flags >> bit & 1:
            warn(f"{subject} {text}")


def refuse_pickling(stream: object) -> NoReturn:
    raise TypeError("A stream cannot be copied or pickled. Make another, and use warm_up() or save_state().")


class Stream(_core.Stream):
    """A live forecaster for one instrument, which takes one update at a time. `Forecaster.stream` opens one.

    Examples:
        >>> live = model.stream()
        >>> p_up = live.step(ts, bid_px, bid_sz, ask_px, ask_sz)
    """

    def __init__(self, spec: StreamSpec) -> None:
        model = copy.deepcopy(spec.model).cpu()
        self._spec = replace(spec, model=model)
        stages = model.predictor.stream(model.output_factors())
        chains = [baseline_chain(model), *(stage for stage in stages if isinstance(stage, _core.Chain))]
        self._python = _PythonStages([stage for stage in stages if isinstance(stage, PythonStage)], len(model.horizons))
        own, names = spec.features, self.extra_features
        extra = _core.ExtraInputs(names, own.place.start, own.sources, own.centres, own.inverse_scales, LIMIT)
        column, has_size_head = model.volatility_column, model.predictor.outputs > SIZE_OUTPUT
        slopes, size_weights = model.coefficients().numpy()
        expected_move = _core.ExpectedMove(slopes, size_weights, -1 if column is None else column, has_size_head)
        python_outputs = self._python.step if self._python.stages else None
        super().__init__(spec.new_feed(), extra, chains, expected_move, python_outputs, warn_of_feed)
        # By value alone, so that renaming a layer does not strand saved states.
        weights = [
            *(tensor.numpy().tobytes() for tensor in model.tensors().values()),
            *model.predictor.files().values(),
        ]
        digests = sorted(hashlib.sha256(content).digest() for content in weights)
        self._identity = hashlib.sha256(json.dumps(spec.units).encode() + b"".join(digests)).digest()

    __reduce__ = refuse_pickling

    def __repr__(self) -> str:
        return f"<Stream at horizons {list(self.horizons)}: {self.status}>"

    @property
    def horizons(self) -> tuple[Horizon, ...]:
        """The horizons of each result, shortest first."""
        return self._spec.model.horizons

    @property
    def extra_features(self) -> tuple[str, ...]:
        """The names of your own features, in the order that `step` takes them as `features`."""
        return tuple(column.name for column in self._spec.features.extra)

    @property
    def status(self) -> str:
        """What the last call made of its update, such as `new`, `unchanged` or `crossed`."""
        return _core.STATUSES[self._feed.status]

    def reset(self) -> None:
        """Forgets everything, the clock too. Call it at a halt, at a roll, or when updates were lost.

        Examples:
            >>> live.reset()
        """
        self._feed.reset()

    def warm_up(self, market: Market) -> None:
        """Resets, then takes in a market's last segment, so that the next `step` goes on from its end.

        Args:
            market: The instrument's latest events.

        Examples:
            >>> live.warm_up(earlier_today)
        """
        self._spec.require_compatible(market)
        deque(self.replay_segment(market), maxlen=0)

    def replay_segment(self, market: Market, events: range | None = None) -> Iterator[Float32Array]:
        """Resets, then yields the forecasts after each event of a segment, in chunks of [events, horizons, 3]."""
        last = np.tile(np.array([0.5, 0.5, 0], np.float32), (1, len(self.horizons)))
        for inputs, resets, is_event in replay_feed(self._feed, self._spec.features, market, events):
            forecasts = self._python.run(inputs, resets)  # outputs, until the native call adds the rest in place
            self._catch_up(inputs, resets, forecasts)
            require_finite(torch.from_numpy(forecasts))
            results = np.concatenate([last, forecasts])[np.cumsum(is_event)]
            last = results[-1:]
            yield results.reshape(len(results), -1, 3)

    def save_state(self) -> bytes:
        """Saves all that the stream remembers.

        Returns:
            Bytes for `restore_state`, on a stream of the same run, tick size and lot size.

        Examples:
            >>> Path("stream.state").write_bytes(live.save_state())
        """
        floats, ints = self._export_state()
        parts = [np.array(floats), np.array(ints, np.int64)]
        parts += [part.numpy() for state in self._python.states for part in state]
        body = safetensors.numpy.save({str(index): np.ascontiguousarray(part) for index, part in enumerate(parts)})
        return _HEADER.pack(_MAGIC, versions.STREAM_STATE.version, self._identity, hashlib.sha256(body).digest()) + body

    def restore_state(self, state: bytes) -> None:
        """Goes on from a saved state. If that is refused, the stream stays as it was.

        Args:
            state: What `save_state` returned.

        Examples:
            >>> model.stream().restore_state(live.save_state())
        """
        if not isinstance(state, bytes | bytearray) or len(state) < _HEADER.size or not state.startswith(_MAGIC):
            raise LeadlineError("This is not a stream's state. Give the bytes that save_state() returned.")
        _, version, identity, digest = _HEADER.unpack_from(state)
        versions.STREAM_STATE.require_known(version, "restore_state")
        body = bytes(state[_HEADER.size :])
        if hashlib.sha256(body).digest() != digest:
            raise LeadlineError("The state is damaged or cut off. Use warm_up() instead.")
        if identity != self._identity:
            raise LeadlineError("The state is from another run, tick size or lot size. Use warm_up() instead.")
        parts = safetensors.numpy.load(body)
        self._import_state(parts["0"].tolist(), parts["1"].tolist())
        tensors = (torch.tensor(parts[str(index)]) for index in range(2, len(parts)))
        self._python.states = [tuple(next(tensors) for _ in old) for old in self._python.states]


def streams_natively(model: ForecastModel) -> bool:
    """Returns whether every stage of a model on the CPU is native, even those that its factors switch off."""
    stages = model.predictor.stream(torch.ones_like(model.output_factors()))
    return all(isinstance(stage, _core.Chain) for stage in stages)


class _PythonStages:
    """Runs the stages that have no native code, and holds their states."""

    def __init__(self, stages: list[PythonStage], horizons: int) -> None:
        self.stages, self._horizons = stages, horizons
        self.states = [stage.initial_state for stage in stages]

    def step(self, inputs: Float32Array, reset: bool) -> Float32Array:
        return self.run(inputs[None], np.array([reset])).ravel()

    def run(self, inputs: Float32Array, resets: Mask) -> Float32Array:
        """Returns their part of the outputs, as [events, horizons * 3]."""
        total = torch.zeros(len(inputs), self._horizons, 3, dtype=torch.float32, device="cpu")
        batch = torch.from_numpy(inputs[None]), torch.from_numpy(resets[None])
        with default_precision(), torch.no_grad():
            for index, stage in enumerate(self.stages if len(inputs) else ()):
                outputs, self.states[index] = stage.predict(*batch, self.states[index])
                total[..., : outputs.shape[-1]] += stage.weights * outputs[0]
        return total.flatten(1).numpy()
