"""What is to be forecast: where the mid stands some events later, against where it stands now."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import Ints, Market

DOWN, FLAT, UP = -1, 0, 1
UNKNOWN = 2  # the horizon reaches past a break, a split or the end
Labels = NDArray[np.int8]

_CHUNK_EVENTS = 1 << 20


class Labeller:
    """No label reaches across a segment's start, nor across any event index in `cuts`."""

    def __init__(self, market: Market, cuts: Sequence[int] = ()) -> None:
        self._ts, self._mid = market.ts, market.mid_half_ticks()
        self._walls = np.union1d(market.segment_starts, [*cuts, len(market)])

    def labels(self, horizons: Sequence[int], rows: slice) -> Labels:
        """[events, horizons]."""
        out = np.empty((rows.stop - rows.start, len(horizons)), dtype=np.int8)
        for start in range(0, len(out), _CHUNK_EVENTS):
            events = rows.start + np.arange(start, min(start + _CHUNK_EVENTS, len(out)))
            for column, horizon in enumerate(horizons):
                out[start : start + len(events), column] = self.at(events, horizon)
        return out

    def at(self, events: Ints, horizon: int, latency_ns: int = 0) -> Labels:
        """With a latency, the move is measured from the book that an order sent now would meet."""
        begin = np.searchsorted(self._ts, self._ts[events] + latency_ns, "right") - 1 if latency_ns else events
        known = begin + horizon < self._wall(events)
        move = np.sign(self._mid[np.where(known, begin + horizon, begin)] - self._mid[begin])
        return np.where(known, move, UNKNOWN).astype(np.int8)

    def median_duration_ns(self, events: Ints, horizon: int) -> float | None:
        events = events[events + horizon < self._wall(events)]
        return float(np.median(self._ts[events + horizon] - self._ts[events])) if len(events) else None

    def _wall(self, events: Ints) -> Ints:
        """For each event, the first one that its label may not see."""
        return self._walls[np.searchsorted(self._walls, events, "right")]
