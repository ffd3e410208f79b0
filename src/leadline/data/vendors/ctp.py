"""The dates of CTP's ticks. A night session may carry the date of the next trading day."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from leadline.data.io.row_block import RowBlock
from leadline.data.market import DAY_NS, NANO, Ints
from leadline.data.vendors.reader import lag

_HOUR_NS = 3600 * NANO
_SHANGHAI_NS, _MORNING_NS, _EVENING_NS = 8 * _HOUR_NS, 6 * _HOUR_NS, 18 * _HOUR_NS


def with_dates(block: RowBlock) -> RowBlock:
    """Returns the block with the trading day in place of a blank date."""
    if not ("trading_day" in block and "date" in block):
        return block
    date = pc.if_else(pc.equal(block.text("date"), ""), block.text("trading_day"), block.text("date"))
    return replace(block, columns={**block.columns, "date": date})


def night_session_lead_ns(block: RowBlock, ts: Ints, dates_nights_ahead: Callable[[], bool]) -> Ints:
    """Returns by how much each row is dated ahead. A night opens on the weekday before, as none precedes a holiday.

    Zhengzhou, with symbols like SR405, dates its nights rightly, unless the order of the file's rows shows otherwise.
    """
    day, clock_ns = np.divmod(ts + _SHANGHAI_NS, DAY_NS)
    symbols, index = block.categories("symbol") if "symbol" in block else ([""], np.zeros(len(block), np.int64))
    is_right = np.array([bool(re.fullmatch(r"[A-Z]+\d{3}", name)) and not dates_nights_ahead() for name in symbols])
    has_trading_day = np.array(block.text("date")) == np.array(block.text("trading_day")) if "date" in block else False
    is_early, is_late = clock_ns < _MORNING_NS, clock_ns >= _EVENING_NS
    evening = np.busday_offset(day.astype("datetime64[D]"), -1, roll="forward").astype(np.int64)
    return np.where(has_trading_day & ~is_right[index] & (is_early | is_late), day - evening - is_early, 0) * DAY_NS


def has_night_before_its_day(times: Iterable[Ints]) -> bool:
    """Returns whether a night's rows come before those of the day session with the same date."""
    direction, first_crossing, last_ts = 0, 0, None
    for ts in times:
        before, last_ts = lag(ts, ts[0] if last_ts is None else last_ts), ts[-1]
        days, clocks_ns = np.divmod(np.stack([before, ts]) + _SHANGHAI_NS, DAY_NS)
        is_crossing = (days[0] == days[1]) & ((clocks_ns[0] >= _EVENING_NS) != (clocks_ns[1] >= _EVENING_NS))
        direction += np.sign(ts - before)[~is_crossing].sum()
        first_crossing = first_crossing or np.sign(ts - before)[is_crossing][:1].sum()
    return bool(first_crossing * direction < 0)
