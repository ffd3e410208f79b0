"""What a market's times show: whether its book is only sampled, and which of its breaks could be foreseen."""

import re
from typing import NamedTuple

import numpy as np

from leadline.data.clock import Hours
from leadline.data.config import DataConfig
from leadline.data.events import ReadStats
from leadline.data.market import DAY_NS, NANO, Ints, Mask
from leadline.data.vendors.reader import Reader

_SOON_NS = np.arange(30, 301, 30) * NANO  # a book that stops longer before the hours do was halted
_MIN_STEPS, _MAX_STEPS = 10, 1 << 16
_MAX_BURST_STEP_NS = 500_000  # a recorder takes in a burst at its own even pace
_EVERY_CHANGE = r"mbo|c?mbp-\d+|LOBSTER|hftbacktest L3"  # the schemas that leave none out


class Timeline(NamedTuple):
    ts: Ints
    segment_starts: Ints
    trade_event: Ints


class Timing(NamedTuple):
    """The fields of `Market` with these names."""

    sample_ns: int
    planned_breaks: list[int]
    rolls: list[int]


def shows_every_change(reader: Reader) -> bool:
    return bool(re.fullmatch(_EVERY_CHANGE, reader.schema))


def timing_of(timeline: Timeline, depth: Reader, quotes: Reader | None, stats: ReadStats, config: DataConfig) -> Timing:
    """Where best quotes are merged in, their times tell of sampling, unless they leave the depth alone for a while."""
    (breaks, rolls), reader = _planned_breaks(timeline, stats.roll_ts, config), depth
    if depth.kind == "bars":
        return Timing(0, sorted({*breaks, *_first_bars_of_days(timeline.ts, config)}), rolls)
    if quotes:
        has_holes, nothing = stats.counts["holes_in_best_quotes"], np.zeros(0, np.int64)
        reader, ts = (depth, stats.depth_ts) if has_holes else (quotes, stats.quote_ts)
        timeline = Timeline(np.array(ts), nothing, nothing)
    return Timing(0 if shows_every_change(reader) else _sample_ns(timeline, reader), breaks, rolls)


def _sample_ns(timeline: Timeline, reader: Reader) -> int:
    """Events come in bursts. Samples come no sooner than their interval after each other, or else only at trades."""
    if interval := re.fullmatch(r"c?bbo-1([sm])", reader.schema):
        return {"s": 1, "m": 60}[interval[1]] * NANO * 3 // 2
    if reader.schema in ("tbbo", "tcbbo") or reader.samples_at_trades:
        return DAY_NS
    rows = np.arange(1, len(timeline.ts), len(timeline.ts) // _MAX_STEPS + 1)
    steps = timeline.ts[rows] - timeline.ts[rows - 1]
    usual = _usual_step(steps) if len(steps := steps[steps > 0]) >= _MIN_STEPS else 0
    if usual and usual >= min(_MAX_BURST_STEP_NS, steps.mean() / 10):
        return int(np.clip(np.quantile(steps, 0.95), 1.5 * usual, 4 * usual))  # some samples come late
    traded = np.count_nonzero(np.diff(timeline.trade_event, prepend=-1))
    return DAY_NS if traded >= max(0.9 * len(timeline.ts), _MIN_STEPS) else 0


def _usual_step(steps: Ints) -> float:
    """Returns the interval of times that have no bursts, or that keep one pace for all their extra rows; or else 0."""
    low, quartile, median = np.quantile(steps, [0.05, 0.25, 0.5])
    if low >= quartile / 2:
        return float(np.median(steps[steps <= 1.5 * quartile]))
    return float(median) if np.mean(np.abs(steps - median) <= median / 10) > 0.5 else 0


def _planned_breaks(timeline: Timeline, roll_ts: list[int], config: DataConfig) -> tuple[list[int], list[int]]:
    """Returns the times that follow each planned break, and each roll among them."""
    before_ts, after_ts = timeline.ts[timeline.segment_starts[1:] - 1], timeline.ts[timeline.segment_starts[1:]]
    # A bar's event comes at its close, and its roll at its stamp, which may be the close of the bar before.
    is_roll = np.searchsorted(roll_ts, before_ts) < np.searchsorted(roll_ts, after_ts, "right")
    is_planned = is_roll | _hours_end(config.hours, before_ts, after_ts, _SOON_NS) if config.hours else is_roll
    return after_ts[is_planned].tolist(), after_ts[is_roll].tolist()


def _first_bars_of_days(ts: Ints, config: DataConfig) -> list[int]:
    """A night ends no segment of bars, since a model needs the days before. But it ends the trading."""
    steps = np.diff(ts)
    if not (config.hours and len(steps) and (bar_ns := steps.min()) < DAY_NS // 2):
        return []
    before_ts, after_ts = ts[:-1][steps > bar_ns], ts[1:][steps > bar_ns]
    return list(after_ts[_hours_end(config.hours, before_ts, after_ts, np.append(_SOON_NS, bar_ns - 1))].tolist())


def _hours_end(hours: str, before_ts: Ints, after_ts: Ints, soon_ns: Ints) -> Mask:
    soon_ts = np.minimum(before_ts[:, None] + soon_ns, after_ts[:, None] - 1)
    return np.asarray(~Hours.parse(hours).contain(soon_ts.ravel()).reshape(soon_ts.shape).all(axis=1))
