"""Markouts: where the mid stood some time after each fill, and what that says of where the money went."""

from collections.abc import Mapping, Sequence

import numpy as np

from leadline.data.market import Ints, Market, Mask
from leadline.runs.schemas import MarkoutGroup, MarkoutMetrics
from leadline.runs.settings import duration_ns
from leadline.trading.config import events_in_lag
from leadline.trading.contract import Float64Array
from leadline.trading.order_log import OrderLog
from leadline.trading.simulator.structs import LIQUIDITY, REASONS, Records

_DEFAULT_LAGS = {"book": ("100ms", "1s", "10s", "1min"), "bars": ("1 bar", "5 bars", "20 bars")}
_ADVERSE_AT = {"book": "1s", "bars": "1 bar"}
_LEVELS = "at or inside the touch", "1 level behind", "2 levels behind", "3 or more behind"


def fill_markouts(log: OrderLog, lags: Sequence[str] | None) -> dict[str, Float64Array]:
    """Returns each fill's gain against the later mid, in ticks, or NaN where its segment ends sooner."""
    markouts, fills = {}, log.fills
    for lag in lags or _DEFAULT_LAGS[log.market.kind]:
        later, within = _later_events(log.market, log.segments, fills, lag)
        markouts[lag] = np.where(
            within, fills["side"] * (log.market.mid_half_ticks(later) - fills["price"]) / 2, np.nan
        )
    return markouts


def markout_metrics(
    log: OrderLog, markouts: Mapping[str, Float64Array], signals: Float64Array, gross: float, costs: Mapping[str, float]
) -> MarkoutMetrics:
    """`gross` and `costs` are in the cash unit. The parts of the P&L add up to its net."""
    market, fills, contract = log.market, log.fills, log.contract
    lots, worth = fills["lots"].astype(np.float64), contract.lot_worth

    def means(chosen: Mask) -> dict[str, float | None]:
        known = {lag: chosen & ~np.isnan(ticks) for lag, ticks in markouts.items()}
        return {
            lag: float(np.average(markouts[lag][rows], weights=lots[rows])) if rows.any() else None
            for lag, rows in known.items()
        }

    def groups(masks: Mapping[str, Mask]) -> dict[str, MarkoutGroup]:
        return {name: {"fills": int(rows.sum()), "markouts": means(rows)} for name, rows in masks.items() if rows.any()}

    levels = np.minimum(log.fill_levels, len(_LEVELS) - 1)
    splits = {
        "side": groups({"buy": fills["side"] > 0, "sell": fills["side"] < 0}),
        "level": groups({name: levels == level for level, name in enumerate(_LEVELS)}),
        "signal": groups(_thirds(fills["side"] * signals)),
    }
    later_mid = market.mid_half_ticks(_later_events(market, log.segments, fills, _ADVERSE_AT[market.kind])[0])
    spread = (fills["side"] * lots * (worth(fills["mid"]) - worth(fills["price"]))).sum()
    adverse = (fills["side"] * lots * (worth(later_mid) - worth(fills["mid"]))).sum()
    parts = {"spread": spread, "adverse_selection": adverse, "holding": gross - spread - adverse}
    parts |= {name: -paid for name, paid in costs.items() if paid or name == "fees"}
    return {
        "markouts": {name: means(fills["subtype"] == code) for code, name in enumerate(LIQUIDITY)},
        "markouts_by": {name: split for name, split in splits.items() if split},
        "pnl_parts": {name: float(contract.money(value)) for name, value in parts.items()},
        "adverse_selection_at": _ADVERSE_AT[market.kind],
    }


def _thirds(values: Float64Array) -> dict[str, Mask]:
    """Returns the lowest, the middle and the highest third of the known values, each named by its range."""
    if not len(known := values[~np.isnan(values)]):
        return {}
    third = np.searchsorted(np.quantile(known, [1 / 3, 2 / 3]), values)
    masks = [rows for index in range(3) if (rows := (third == index) & ~np.isnan(values)).any()]
    return {f"{values[rows].min():+z.3g} to {values[rows].max():+z.3g}": rows for rows in masks}


def _later_events(market: Market, segments: Sequence[range], fills: Records, lag: str) -> tuple[Ints, Mask]:
    """Returns the event `lag` after each fill, or its segment's last; and whether the segment lasts that long."""
    stops = np.array([segment.stop for segment in segments])
    last = stops[np.searchsorted(stops, fills["event"], "right")] - 1
    if count := events_in_lag(lag):
        later = fills["event"] + count - 1
        return np.minimum(later, last), (later <= last) & (fills["reason"] != REASONS.index("segment_end"))
    until = fills["ts"] + duration_ns(lag)
    return np.minimum(np.searchsorted(market.ts, until, "right") - 1, last), until <= market.ts[last]
