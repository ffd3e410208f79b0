"""The feed of OHLCV bars. Rows have `bars`, their `interval`, and whether the time `stamps_close` already."""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.config import Period
from leadline.data.market import CLOSE, DAY_NS, HIGH, LOW, MISSING, NANO, OPEN, VOLUME, Ints, Trades, bar_gap_ns
from leadline.data.stats import ReadStats
from leadline.data.store import Events
from leadline.data.vendors.rows import Rows, preceding
from leadline.runtime.errors import LeadlineError

INTERVAL_NS = {0x20: NANO, 0x21: 60 * NANO, 0x22: 3600 * NANO, 0x23: DAY_NS, 0x24: DAY_NS}  # by Databento's rtype


def usual_interval_ns(steps: Ints, where: str, *, uneven_ok: bool) -> int:
    """From the steps between times. Too short a guess would stamp bars before they close."""
    lengths, counts = np.unique(steps, return_counts=True)
    usual = int(lengths[counts.argmax()])
    if 27 * DAY_NS < usual < 32 * DAY_NS:
        return 31 * DAY_NS
    if np.mean(steps % usual == 0) >= 0.8:
        return usual
    if uneven_ok:
        return 0
    raise LeadlineError(
        f"{where}: the bars are of uneven length, so when each one closed is unknown. If their times are closes, add "
        "--set data.bar_stamp=close; otherwise give their length with data.bar_interval."
    )


def bar_events(chunks: Iterable[Rows], period: Period, gap_ns: int | None, stats: ReadStats) -> Iterator[Events]:
    """A bar is known when it closes, so that is its time."""
    last_ts, last_event_ts, rolls, last_rolls, interval = -1, 0, 0, -1, 0
    for rows in chunks:
        bars = rows["bars"]
        ts = rows["ts"] + rows["interval"] * ~rows["stamps_close"]
        interval = interval or int(rows["interval"][0])
        stats.bar_shift_ns = max(stats.bar_shift_ns, int(ts[0] - rows["ts"][0]))
        if not np.isin(rows["interval"], (0, interval)).all():
            raise LeadlineError("The files' bars differ in length. Give files of one length, or set data.bar_interval.")
        body = bars[:, [OPEN, CLOSE]]
        faults = (
            period.outside(ts - 1)
            | {  # the bar that closes at 16:00 is within hours that end then
                "repeated_time": ts == preceding(ts, last_ts),
                "empty_bar": (bars[:, :VOLUME] == MISSING).any(axis=1),
                "inconsistent_bar": (bars[:, HIGH] < body.max(axis=1)) | (bars[:, LOW] > body.min(axis=1)),
            }
        )
        keep = stats.sift(np.ones(len(ts), dtype=bool), faults)
        if np.count_nonzero(faults["repeated_time"]) > max(len(ts) / 4, 5):
            raise LeadlineError(
                "Many bars share their time with another. If they are of several instruments, name that column with "
                "columns.symbol; if the time is in another column, with columns.time."
            )
        contract = rolls + np.cumsum(rows["roll"])
        last_ts, rolls = ts[-1], contract[-1]
        if keep.any():
            ts, contract = ts[keep], contract[keep]
            gap_ns = gap_ns or bar_gap_ns(interval)
            starts = (ts - preceding(ts, last_event_ts) > gap_ns) | (contract != preceding(contract, last_rolls))
            yield Events(ts, bars[keep], starts, Trades.none(), gap_ns)
            last_event_ts, last_rolls = ts[-1], contract[-1]
        if last_ts > period.end_ns:
            return
