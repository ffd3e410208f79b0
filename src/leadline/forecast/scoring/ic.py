"""Scores in ticks: the rank IC, and the later move by decile of forecast, with their decay by latency and by day."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import ASK_PX, BID_PX, Ints, Market
from leadline.features.labels import Horizon, Labeller
from leadline.runs.schemas import Decay, Decile
from leadline.runs.settings import duration_text

Floats = NDArray[np.float64]
MAX_EVENTS = 200_000  # evenly spread; neighbours share most of their move, so more would add little
_HORIZONS_PER_BLOCK, _MAX_BLOCKS, _MIN_BLOCKS = 3, 100, 5
_DEFAULT_LATENCY_NS = 1_000_000


@dataclass(frozen=True)
class LaterMoves:
    """One horizon's moves after some events, at once and after each latency. An unknown move is NaN."""

    by_delay: Mapping[int, Floats]  # by nanoseconds
    latency_ns: int
    spreads: Floats
    blocks: int

    @classmethod
    def of(cls, market: Market, labeller: Labeller, events: Ints, horizon: Horizon, latency_ns: int) -> Self:
        longer = (
            [(latency_ns or _DEFAULT_LATENCY_NS) * 10**power for power in range(4)] if market.kind == "book" else []
        )
        by_delay = {delay: labeller.moves_or_nan(events, horizon, delay) for delay in sorted({0, latency_ns, *longer})}
        length = int(events[-1] - events[0]) + 1
        blocks = min(length // (_HORIZONS_PER_BLOCK * labeller.span(events, horizon)), _MAX_BLOCKS)
        spreads = np.full(len(events), float(market.instrument.spread_ticks))
        if market.kind == "book":
            spreads[:] = market.values[events, ASK_PX, 0] - market.values[events, BID_PX, 0]
        return cls(by_delay, latency_ns, spreads, blocks)

    @classmethod
    def joined(cls, parts: Sequence[Self], order: Ints) -> Self:
        """Returns the moves of several instruments over one period, in this order of all their events."""
        by_delay = {ns: np.concatenate([part.by_delay[ns] for part in parts])[order] for ns in parts[0].by_delay}
        spreads = np.concatenate([part.spreads for part in parts])[order]
        return cls(by_delay, parts[0].latency_ns, spreads, int(np.median([part.blocks for part in parts])))

    @property
    def now(self) -> Floats:
        return self.by_delay[0]

    @property
    def late(self) -> Floats:
        return self.by_delay[self.latency_ns]

    def late_ic(self, forecasts: Floats) -> float | None:
        return _correlation(_rank_moments(forecasts, self.late).sum(1))

    def ic_with_interval(self, forecasts: Floats) -> tuple[float | None, list[float] | None]:
        """The 95% interval is the jackknife's over blocks of time, alone or in pairs, whichever is wider."""
        from scipy import stats

        moments, count = _rank_moments(forecasts, self.now), self.blocks
        if (ic := _correlation(total := moments.sum(1))) is None or not _MIN_BLOCKS <= count <= moments.shape[1]:
            return ic, None
        blocks = np.add.reduceat(moments, np.arange(count) * moments.shape[1] // count, axis=1)
        variances = []
        for size, left_out in (1, blocks), (2, blocks + np.roll(blocks, 1, 1)):
            others = np.array([_correlation(total - sums) or 0 for sums in left_out.T])
            variances.append((count / size - 1) * np.square(others - ic).mean())
        bias = (count / 2 - 1) * (others.mean() - ic)  # as in the AUC of a short sample
        half_width = stats.t.ppf(0.975, count - 1) * np.sqrt(max(variances))
        return ic, list(np.clip([ic - half_width - max(bias, 0), ic + half_width - min(bias, 0)], -1, 1).tolist())

    def deciles(self, forecasts: Floats) -> list[Decile]:
        return [
            {
                "events": len(rows),
                "move": float(self.now[rows].mean()),
                "move_late": _mean(self.late[rows]),
                "spread": float(self.spreads[rows].mean()),
            }
            for rows in _decile_rows(forecasts, self.now)
        ]

    def by_latency(self, forecasts: Floats) -> dict[str, Decay]:
        return {duration_text(delay_ns): _decay(forecasts, moves) for delay_ns, moves in self.by_delay.items()}

    def by_day(self, forecasts: Floats, days: Mapping[str, list[int]]) -> dict[str, Decay]:
        return {day: _decay(forecasts[start:stop], self.now[start:stop]) for day, (start, stop) in days.items()}


def _decay(forecasts: Floats, moves: Floats) -> Decay:
    rows = _decile_rows(forecasts, moves)
    outer = float(moves[rows[-1]].mean() - moves[rows[0]].mean()) / 2 if rows else None
    return {"ic": _correlation(_rank_moments(forecasts, moves).sum(1)), "outer_move": outer}


def _decile_rows(forecasts: Floats, moves: Floats) -> list[Ints]:
    """Returns the rows of each tenth, lowest forecasts first, or none if the forecasts give no order."""
    known = np.flatnonzero(~np.isnan(moves))
    if len(known) < 10 or not np.ptp(forecasts[known]):
        return []
    known = np.random.default_rng(0).permutation(known)  # or equal forecasts would be sorted by time
    return np.array_split(known[np.argsort(forecasts[known])], 10)


def _rank_moments(forecasts: Floats, moves: Floats) -> Floats:
    """Returns 1, x, y, x², y² and xy for each known move, where x and y are ranks. Their sums give a correlation."""
    known = ~np.isnan(moves)
    x, y = _ranks(forecasts[known]), _ranks(moves[known])
    return np.stack([np.ones(len(x)), x, y, x * x, y * y, x * y])


def _ranks(values: Floats) -> Floats:
    """Returns ranks that are centred on 0. Ties share their mean."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts + len(values)) / 2)[index])


def _correlation(sums: Floats) -> float | None:
    count, x, y, xx, yy, xy = sums
    spread = (count * xx - x * x) * (count * yy - y * y)
    return float((count * xy - x * y) / np.sqrt(spread)) if spread > 0 else None


def _mean(values: Floats) -> float | None:
    return float(known.mean()) if len(known := values[~np.isnan(values)]) else None
