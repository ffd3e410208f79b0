"""Checking that a user's function of a market uses nothing from the future."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from leadline.data.joining import Floats, join
from leadline.data.market import Market, iso
from leadline.runtime.messages import LeadlineError, silenced

AnyMarket = TypeVar("AnyMarket", bound=Market)
_CUTS = 8


def require_causal(make_features: Callable[[AnyMarket], object], market: AnyMarket) -> None:
    def columns(events: AnyMarket) -> dict[str, Floats]:
        table = make_features(events)
        if isinstance(table, np.ndarray):
            table = {f"column {at}": column for at, column in enumerate(table.reshape(len(table), -1).T)}
        elif hasattr(table, "to_frame") and not table.name:  # type: ignore[attr-defined]
            table = table.rename("feature")  # type: ignore[attr-defined]
        with silenced():
            return join(table, events, "features").columns

    whole = columns(market)
    for cut in _cuts(market):
        early = columns(market.window(0, cut))
        for name, values in whole.items():
            then, later = early.get(name, np.full(cut, np.nan)), values[:cut]
            scale = float(np.nan_to_num(later).std())
            if not (agrees := np.isclose(then, later, rtol=1e-6, atol=1e-6 * scale, equal_nan=True)).all():
                event = int(agrees.argmin())
                raise LeadlineError(
                    f"{name!r} looks ahead. At {iso(market.ts[event])} it is {later[event]:g}, but {then[event]:g} "
                    f"if the data ends at {iso(market.ts[cut - 1])}. Look for a negative shift, a centred window, a "
                    "bin stamped with its start, or a statistic of the whole column."
                )


def _cuts(market: Market) -> list[int]:
    """Returns even cuts, and cuts just before a move, where a glimpse of the next event shows."""
    even = np.linspace(0, len(market), _CUTS + 2)[1:-1].astype(np.int64)
    moves = np.flatnonzero(np.diff(market.mid_half_ticks())) + 1
    before_moves = moves.take(np.searchsorted(moves, even), mode="clip") if len(moves) else moves
    cuts = np.searchsorted(market.ts, market.ts[np.append(even, before_moves)])
    if not cuts.any():
        raise LeadlineError(f"{market.symbol}: there are too few events to cut the future off.")
    return list(np.unique(cuts[cuts > 0]).tolist())
