"""A user's table of forecasts: reading it, and laying it on a market, where strategies and agents find it."""

import re
from typing import NamedTuple

import numpy as np

from leadline.data.joining import Floats, join
from leadline.data.market import SIGNED, UNSIGNED, ExtraFeature, Ints, Market, Mask, iso, require_market
from leadline.features.extra import FORECAST_PREFIX
from leadline.features.labels import Horizon, Labeller, as_horizon
from leadline.features.leaks import leak_notices, likely_leaks
from leadline.features.resampled import require_bins_stamped_at_ends
from leadline.runtime.messages import LeadlineError, note

SEEN_UNTIL = "seen_until"  # in the metadata of `predict`'s table: the time of the last event that the run learned from
IN_SAMPLE = "in_sample"  # a column that says the same, and outlasts pandas and CSV
_COLUMN = re.compile(r"(expected_move|p_up|p_move)_(.+)")
_HOLE_STEPS = 10
_FITTED_SHARE = 0.25  # of the forecasts, to learn what a probability is worth in ticks
_MOVE_PREFIX = f"{FORECAST_PREFIX}expected_move_"
_MAY_BE_IN_SAMPLE = (
    "The forecasts cover the market from its start. Where their model learned from the events used here, this result "
    "is in-sample. Give only the rows that came after its training."
)


class ForecastTable(NamedTuple):
    by_horizon: dict[Horizon, dict[str, Floats]]  # `expected_move`, `p_up` and `p_move`, as far as they are given
    usable: slice  # the events that have forecasts, and that their model is not known to have learned from
    seen_events: int
    notices: list[str]


def read_forecasts(source: object, market: Market) -> ForecastTable:
    require_market(market)
    what = "forecasts (expected_move_<h> or p_up_<h>)"
    joined = join(source, market, what, lambda name: bool(_COLUMN.fullmatch(name)) or name == IN_SAMPLE)
    columns, _, first_events, metadata = joined
    is_marked = IN_SAMPLE in columns or SEEN_UNTIL.encode() in metadata
    in_sample = np.flatnonzero(columns.pop(IN_SAMPLE, np.zeros(0)) > 0)
    if not columns:
        raise LeadlineError(f"The table has no column of {what}.")
    require_bins_stamped_at_ends(joined, market)
    if len(first_events):
        is_stale = _is_stale(first_events, len(market))
        columns = {name: np.where(is_stale, np.nan, values) for name, values in columns.items()}
    by_horizon: dict[Horizon, dict[str, Floats]] = {}
    for name, values in columns.items():
        kind, written = _COLUMN.findall(name)[0]
        try:
            by_horizon.setdefault(as_horizon(written), {})[kind] = values
        except ValueError as error:
            raise LeadlineError(
                f"The forecasts' column {name!r} must end in a horizon, such as 30 or 500ms."
            ) from error
        if kind != "expected_move" and (outside := values[(values < 0) | (values > 1)]).size:
            raise LeadlineError(f"The forecasts' column {name!r} holds {outside[0]:g}, which is no probability.")
    if lacking := [horizon for horizon, given in by_horizon.items() if given.keys() == {"p_move"}]:
        raise LeadlineError(f"The forecasts need expected_move_{lacking[0]} or p_up_{lacking[0]} beside its p_move.")
    seen = int(np.searchsorted(market.ts, int(metadata.get(SEEN_UNTIL.encode(), -1)), "right"))
    seen = max(seen, int(in_sample.max(initial=-1)) + 1)
    known = seen + np.flatnonzero(np.any([~np.isnan(values[seen:]) for values in columns.values()], axis=0))
    if not len(known):
        cause = " that its run did not learn from" if seen else ""
        raise LeadlineError(
            f"The table has no forecast for any event{cause}, {iso(market.ts[0])} to {iso(market.ts[-1])}."
        )
    if seen:
        note(f"Leaving out {seen:,} events that the table's run learned from.")
    labeller = Labeller(market)
    ordered = sorted(by_horizon, key=lambda horizon: labeller.span(known, horizon))
    notices = [_MAY_BE_IN_SAMPLE] if known[0] < len(market) / 10 and not is_marked else []
    if (symbol := metadata.get(b"symbol", b"").decode(errors="replace")) not in ("", market.symbol):
        notices.append(f"The forecasts are of {symbol}, and are used on {market.symbol} here.")
    return ForecastTable({h: by_horizon[h] for h in ordered}, slice(int(known[0]), int(known[-1]) + 1), seen, notices)


def _is_stale(first_events: Ints, events: int) -> Mask:
    """Marks the events in a hole of the table, and those beyond its last row's usual reach."""
    steps, index = np.diff(np.unique(first_events)), np.arange(events)
    usual, longest = np.quantile(steps, [0.5, 0.9]) if len(steps) else (1, 1)
    age = index - first_events[np.searchsorted(first_events, index, "right") - 1]
    return np.asarray((age >= _HOLE_STEPS * longest) | (index >= first_events[-1] + usual))


def with_forecasts(market: Market, source: object, latency_ns: int | None) -> tuple[Market, list[str]]:
    """Returns the events that have forecasts, with those as extra features, and notices.

    With a latency they are to be traded, and so need expected moves.
    """
    table, extra = read_forecasts(source, market), {}
    for horizon, given in table.by_horizon.items():
        for kind, values in given.items():
            centred = values - 0.5 if kind == "p_up" else values
            extra[f"{FORECAST_PREFIX}{kind}_{horizon}"] = ExtraFeature(
                centred, UNSIGNED if kind == "p_move" else SIGNED
            )
    market = market.with_extra(extra).window(table.usable.start, table.usable.stop)
    leaks = likely_leaks(market, slice(0, len(market)), list(table.by_horizon), list(extra))
    if latency_ns is not None and not expected_moves_of(market):
        market = _with_fitted_moves(market, list(table.by_horizon), latency_ns)
    return market, table.notices + leak_notices(leaks)


def has_forecasts(market: Market) -> bool:
    return any(name.startswith(FORECAST_PREFIX) for name in market.extra)


def expected_moves_of(market: Market) -> dict[str, Floats]:
    """Returns the market's forecasts in ticks by horizon, shortest first."""
    columns = market.extra.items()
    return {name.removeprefix(_MOVE_PREFIX): values for name, (values, _) in columns if name.startswith(_MOVE_PREFIX)}


def _with_fitted_moves(market: Market, horizons: list[Horizon], latency_ns: int) -> Market:
    """Fits the slope on the first events, as training does on the validation part, and returns the rest."""
    from leadline.forecast.scoring.scores import shrunk_slope

    if not (fitted := int(np.searchsorted(market.ts, market.ts[int(len(market) * _FITTED_SHARE)]))):
        raise LeadlineError("There are too few forecasts to learn what p_up is worth. Give expected_move_<h> in ticks.")
    note(
        f"The table has no expected moves, so its first {fitted:,} events show what p_up is worth, and are not traded."
    )
    labeller, extra = Labeller(market, [fitted]), {}
    for horizon in horizons:
        p_move = market.extra.get(f"{FORECAST_PREFIX}p_move_{horizon}")
        signed = np.nan_to_num(
            market.extra[f"{FORECAST_PREFIX}p_up_{horizon}"].values * (p_move.values if p_move else 1)
        )
        moves, known = labeller.moves(range(fitted), horizon, latency_ns)
        slope = shrunk_slope(
            signed[:fitted][known].astype(np.float64), moves, known, labeller.span(range(fitted), horizon)
        )
        extra[f"{_MOVE_PREFIX}{horizon}"] = ExtraFeature(signed * slope, SIGNED)
    return market.with_extra(extra).window(fitted, len(market))
