"""A live forecaster for one instrument, and the units and native feed that a batch of streams also uses.

`Stream.step` is native, with no Python between the caller and the arithmetic.
"""

import hashlib
import json
import math
import struct
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NoReturn, Protocol

import numpy as np
import safetensors.numpy

from leadline.data.events import FIRST, NEW
from leadline.data.market import DAY_NS, NANO, Float32Array, Market, Mask
from leadline.features.extra import LIMIT, WithExtra, require_extra_features, scaled_as
from leadline.features.labels import Horizon
from leadline.features.sets import FeatureSet, require_kind, trade_volumes
from leadline.forecast.outputs import require_finite
from leadline.forecast.provenance import Provenance
from leadline.forecast.stages.chains import LiveModel
from leadline.native import _core
from leadline.runs import versions
from leadline.runtime.messages import LeadlineError, warn

WARNINGS = {  # by the bits of `SanityCheck::Warning` in native/data/feed.hpp
    "off_grid_price": "got a price between its ticks, and uses it as it is. For another instrument, make it with that "
    "one's tick_size=.",
    "coarser_tick": "has had only prices on a coarser grid than its tick. Check their unit, or make it with the right "
    "tick_size=.",
    "other_depth": "gets books of another depth than the run learned from, which distorts its forecasts.",
    "no_trades": "has had no trade, and the run learned from trades. Give buy_volume, sell_volume and trade_count.",
    "time_unit": "gets times in the first months of 1970. `ts` counts nanoseconds.",
}
_CHUNK_EVENTS = 2048
_MAGIC = b"leadline"
_HEADER = struct.Struct("<8sI32s32s")  # the magic, the version, and digests of the stream's identity and of the body


class Streamable(Protocol):
    """A model in PyTorch, or a stored one that has not been loaded into it."""

    @property
    def horizons(self) -> tuple[Horizon, ...]: ...
    @property
    def feature_set(self) -> FeatureSet: ...
    @property
    def streams_natively(self) -> bool: ...
    def live_model(self) -> LiveModel: ...


@dataclass(frozen=True)
class StreamSpec:
    """A model, and the units of the instrument that it is to forecast."""

    model: Streamable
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
        features = scaled_as(self.model.feature_set, self.provenance.extra)
        return features if isinstance(features, WithExtra) else WithExtra(features, ())

    @property
    def feed_arguments(self) -> tuple[int, float, float, int, int, float, bool, bool, bool]:
        run, inputs = self.provenance, len(self.features.built_in)
        dated = run.first_ts > 365 * DAY_NS
        return inputs, *self.units, run.depth, float(run.trading), dated, run.has_sizes, run.widens_locked

    def new_feed(self) -> _core.Feed:
        return _core.Feed(*self.feed_arguments)

    def expected_move_arguments(self, model: LiveModel) -> tuple[Float32Array, Float32Array, int, bool]:
        column = self.model.feature_set.volatility_column
        return model.coefficients[0], model.coefficients[1], -1 if column is None else column, model.has_size_head

    def require_compatible(self, market: Market) -> None:
        require_kind(self.model.feature_set, market)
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
    for bit, text in enumerate(WARNINGS.values()):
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
        model, own = spec.model.live_model(), spec.features
        self._spec, self._python = spec, model.python
        extra = _core.ExtraInputs(
            self.extra_features, own.place.start, own.sources, own.centres, own.inverse_scales, LIMIT
        )
        chains, expected_move = [chain.make() for chain in model.chains], spec.expected_move_arguments(model)
        python_outputs = model.python.step if model.python else None
        super().__init__(
            spec.new_feed(), extra, chains, _core.ExpectedMove(*expected_move), python_outputs, warn_of_feed
        )
        self._identity = hashlib.sha256(json.dumps(spec.units).encode() + model.digest).digest()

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
            # These are outputs, until the native call adds the rest in place.
            forecasts = self._python.run(inputs, resets) if self._python else np.zeros((len(inputs), last.size), "f")
            self._catch_up(inputs, resets, forecasts)
            require_finite(forecasts)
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
        parts += self._python.saved() if self._python else []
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
        if self._python:
            self._python.restore(parts[str(index)] for index in range(2, len(parts)))
