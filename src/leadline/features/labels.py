"""What is to be forecast: where the mid stands at a later point, against where it stands now."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Ints, Market, Mask
from leadline.runs.settings import duration_ns
from leadline.runtime.threads import chunks, thread_map

DOWN, FLAT, UP = -1, 0, 1
UNKNOWN = 2  # the horizon reaches past a break, a split or the end
Labels = NDArray[np.int8]
Horizon = int | str  # a count of events, or a duration

_CHUNK_EVENTS = 1 << 19  # with fewer, many threads mostly wait for the GIL
_SAMPLED_EVENTS = 100_000  # for a horizon's typical length


def as_horizon(value: object) -> Horizon:
    text = str(value).replace(" ", "")
    horizon = int(text) if re.fullmatch(r"-?\d+", text) else text
    if not (0 < horizon < 2**40 if isinstance(horizon, int) else duration_ns(horizon) > 0):
        raise ValueError("a horizon is a positive count of events, or a duration such as 500ms")
    return horizon


def labels_of(moves: NDArray[np.float64]) -> Labels:
    return np.nan_to_num(np.sign(moves), nan=UNKNOWN).astype(np.int8)


class Labeller:
    """Labels events. No label reaches across a boundary: a segment's start, or an event index in `cuts`."""

    def __init__(self, market: Market, cuts: Sequence[int] = ()) -> None:
        self._ts, self._mid, self._sample_ns = market.ts, market.mid_half_ticks(), market.sample_ns
        self._boundaries = np.union1d(market.segment_starts, [*cuts, len(market)])

    @property
    def mid_moves(self) -> bool:
        return bool(self._mid.min() < self._mid.max())

    def labels(self, events: Ints | range, horizons: Sequence[Horizon], latency_ns: int = 0) -> Labels:
        """Returns [events, horizons]. With a latency, the move starts at the book that an order sent now would meet."""
        out = np.empty((len(events), len(horizons)), dtype=np.int8)

        def fill(rows: slice) -> None:
            indices = _as_array(events[rows])
            begin, boundary = self._begins(indices, latency_ns)
            before = self._mid[begin]
            for h, horizon in enumerate(horizons):
                end, known = self._ends(indices, begin, boundary, horizon, latency_ns)
                after = self._mid.take(end, mode="clip")
                out[rows, h] = np.where(known, np.subtract(after > before, after < before, dtype=np.int8), UNKNOWN)

        thread_map(fill, chunks(len(events), _CHUNK_EVENTS))
        return out

    def move_table(self, events: Ints | range, horizons: Sequence[Horizon], latency_ns: int) -> NDArray[np.float64]:
        """Returns `moves_or_nan` at each horizon, as [events, horizons]."""
        indices, out = _as_array(events), np.empty((len(horizons), len(events)))
        begin, boundary = self._begins(indices, latency_ns)
        before = self._mid[begin]
        for h, horizon in enumerate(horizons):
            end, known = self._ends(indices, begin, boundary, horizon, latency_ns)
            np.divide(self._mid.take(end, mode="clip") - before, 2, out[h])
            out[h, ~known] = np.nan
        return out.T

    def moves_or_nan(self, events: Ints | range, horizon: Horizon, latency_ns: int) -> NDArray[np.float64]:
        """Returns each event's move of the mid in ticks, or NaN where it is unknown."""
        return self.move_table(events, [horizon], latency_ns)[:, 0]

    def moves(self, events: Ints | range, horizon: Horizon, latency_ns: int) -> tuple[NDArray[np.float64], Mask]:
        """Returns the known moves of the mid in ticks, and a mask of the events that they belong to."""
        begin, end, known = self._pairs(_as_array(events), horizon, latency_ns)
        return (self._mid[end[known]] - self._mid[begin[known]]) / 2, known

    def span(self, events: Ints | range, horizon: Horizon) -> int:
        """Returns how many events the horizon covers. For a duration this is the mean, which bursts dominate."""
        if isinstance(horizon, int):
            return horizon
        begin, end, _ = self._pairs(_sample(events), horizon)
        return max(int(np.ceil((end - begin).mean())), 1)

    def median_duration_ns(self, events: Ints | range, horizon: Horizon) -> float | None:
        if isinstance(horizon, str):
            return duration_ns(horizon)
        begin, end, known = self._pairs(_sample(events), horizon)
        return float(np.median(self._ts[end[known]] - self._ts[begin[known]])) if known.any() else None

    def _pairs(self, events: Ints, horizon: Horizon, latency_ns: int = 0) -> tuple[Ints, Ints, Mask]:
        """Returns the two events whose mids are compared, and whether the second lies before the next boundary."""
        begin, boundary = self._begins(events, latency_ns)
        return begin, *self._ends(events, begin, boundary, horizon, latency_ns)

    def _begins(self, events: Ints, latency_ns: int) -> tuple[Ints, Ints]:
        """Returns the event at which each move starts, and the index of the boundary that follows each event."""
        boundary = self._boundaries[np.searchsorted(self._boundaries, events, "right")]
        if not latency_ns:
            return events, boundary
        begin = self._last_event_at(arrival_ts := self._ts[events] + latency_ns)
        if self._sample_ns:  # an order that arrives between two samples meets the later
            wait_ns = self._ts.take(begin + 1, mode="clip") - arrival_ts
            begin += (self._ts[begin] < arrival_ts) & (wait_ns > 0) & (wait_ns <= self._sample_ns)
        return begin, boundary

    def _ends(self, events: Ints, begin: Ints, boundary: Ints, horizon: Horizon, latency_ns: int) -> tuple[Ints, Mask]:
        if isinstance(horizon, int):
            end = begin + horizon
            return end, end < boundary
        until = self._ts[events] + latency_ns + duration_ns(horizon)
        end = np.maximum(self._last_event_at(until), begin)
        # The last mid before a boundary may have changed unseen, so the segment must outlast the horizon.
        return end, (end < boundary) & (self._ts[boundary - 1] >= until)

    def _last_event_at(self, ts: Ints) -> Ints:
        first, stop = np.searchsorted(self._ts, [ts.min(), ts.max()], "right") if len(ts) else (0, 0)
        return np.searchsorted(self._ts[first:stop], ts, "right") + (first - 1)


def _as_array(events: Ints | range) -> Ints:
    return np.arange(events.start, events.stop, events.step) if isinstance(events, range) else events


def _sample(events: Ints | range) -> Ints:
    return _as_array(events[:: len(events) // _SAMPLED_EVENTS + 1])
