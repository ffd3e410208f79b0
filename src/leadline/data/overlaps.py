"""Merging files that overlap in time, so that each record is read once and one file's holes are filled from another.

An instant is all the rows of one file that share a time. Of two files, the one that starts earlier has the say.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from leadline.data.events import ReadStats
from leadline.data.market import MISSING, NANO, Ints, Mask, iso
from leadline.data.survey import FileSpan
from leadline.data.vendors.databento import is_live
from leadline.data.vendors.reader import Rows, concat, lag, lead, require_bounded_update, row_count, take
from leadline.runtime.messages import LeadlineError

_DIGEST_COLUMNS = "price", "size", "action", "side", "order_id", "sequence", "levels", "bars", "last_id"
_EARLIER, _LATER, _BOTH = 1, 2, 3  # which of two files has an instant
# Where two recordings have different clocks, only so long a silence, with so many instants in the other, is a hole.
_MIN_OUTAGE_NS, _MIN_OUTAGE_INSTANTS = 10 * NANO, 20


@dataclass
class Overlap:
    """How a span lies against all the earlier ones, as their times show."""

    span: FileSpan
    times: Ints  # of its instants, as far as they lie within another span
    refused: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # its instants that fill no hole
    # The shared instants that a file may have been cut in, each with who has the instants before and after it.
    edges: dict[int, tuple[int, int]] = field(default_factory=dict)
    is_reported: bool = False


def overlapping_groups(spans: Sequence[FileSpan]) -> list[list[FileSpan]]:
    groups: list[list[FileSpan]] = []
    last_ts = -1
    for span in spans:
        if span.coverage.first_ts > last_ts:
            groups.append([])
        groups[-1].append(span)
        last_ts = max(last_ts, span.coverage.last_ts)
    return groups


def plan_overlaps(spans: Sequence[FileSpan]) -> list[Overlap]:
    """Compares the times of a group's spans. Only those that share more than an instant are read for it."""
    plans, earlier, last_ts = [], np.zeros(0, np.int64), -1
    for index, span in enumerate(spans):
        next_ts = spans[index + 1].coverage.first_ts if index + 1 < len(spans) else MISSING
        plan = Overlap(span, _times_outside(span, last_ts, next_ts))
        # The instant before the span is kept: it shows how long a hole is.
        earlier = earlier[max(int(np.searchsorted(earlier, span.coverage.first_ts)) - 1, 0) :]
        if len(earlier):
            _compare(plan, earlier)
        earlier = np.union1d(earlier, np.setdiff1d(plan.times, plan.refused, assume_unique=True))
        last_ts, plan.times = max(last_ts, span.coverage.last_ts), plan.times[:0]
        plans.append(plan)
    return plans


def _times_outside(span: FileSpan, until_ts: int, from_ts: int) -> Ints:
    """Returns a span's distinct times up to `until_ts` and from `from_ts` on, and at least the next on either side."""
    times = [np.array([span.coverage.first_ts, span.coverage.last_ts])]
    is_wanted = span.row_filter()

    def note_times(rows: Rows) -> Mask:
        ts = rows["ts"][is_wanted(rows)]
        is_between = (ts > until_ts) & (ts < from_ts)
        ends = [ts[is_between].min(), ts[is_between].max()] if is_between.any() else []
        times.append(np.unique(np.append(ts[~is_between], np.array(ends, np.int64))))
        return np.zeros(len(rows["ts"]), bool)

    if until_ts > span.coverage.first_ts or from_ts < span.coverage.last_ts:
        deque(span.reader.decode(note_times, 0), maxlen=0)
    return np.unique(np.concatenate(times))


def _compare(plan: Overlap, earlier: Ints) -> None:
    times = np.union1d(earlier, plan.times)
    owner = _EARLIER * np.isin(times, earlier) + _LATER * np.isin(times, plan.times)
    before, after = lag(owner, 0), lead(owner, 0)
    is_inside = (times >= plan.times[0]) & (times <= min(earlier[-1], plan.times[-1]))
    is_new = is_inside & (owner == _LATER)
    # A patch meets the other file at a few places, or on its grid of times. A second recording does so everywhere.
    seams = np.flatnonzero((before ^ owner == _BOTH) & (before != 0) & is_inside)
    are_many = len(seams) > max(np.count_nonzero(is_inside) / 10, 4)
    if are_many and (times[seams] - times[seams - 1]).min() < np.median(np.diff(earlier)):
        gap = np.searchsorted(earlier, times[is_new])
        is_long = earlier[gap] - earlier[np.maximum(gap - 1, 0)] >= _MIN_OUTAGE_NS
        plan.refused = times[is_new][~(is_long & (np.bincount(gap)[gap] >= _MIN_OUTAGE_INSTANTS))]
    is_edge = (owner == _BOTH) & ((before != _BOTH) | (after != _BOTH))
    is_edge[np.flatnonzero(is_edge)[1:-1]] &= not len(plan.refused)
    is_edge |= (owner == _BOTH) & np.isin(times, [plan.times[0], plan.times[-1], earlier[-1]])
    plan.edges = dict(zip(times[is_edge].tolist(), zip(before[is_edge], after[is_edge], strict=True), strict=True))


class _Cursor:
    def __init__(self, plan: Overlap, chunks: Iterator[Rows]) -> None:
        self.plan, self._chunks = plan, chunks
        self._pending: Rows = {}
        self.is_exhausted = False

    def whole_until(self) -> int:
        """Reads on if it must, and returns a time before which all its instants are at hand."""
        while not self.is_exhausted and (self.is_empty or self._pending["ts"][0] == self._pending["ts"][-1]):
            require_bounded_update(self._pending)
            rows = next(self._chunks, None)
            self._pending, self.is_exhausted = concat(self._pending, rows) if rows else self._pending, not rows
        return MISSING if self.is_exhausted else int(self._pending["ts"][-1])

    @property
    def is_empty(self) -> bool:
        return not row_count(self._pending)

    def take_before(self, ts: int) -> Rows:
        count = 0 if self.is_empty else int(np.searchsorted(self._pending["ts"], ts))
        rows, self._pending = take(self._pending, slice(count)), take(self._pending, slice(count, None))
        return rows


def merged(plans: Sequence[Overlap], streams: Iterator[Iterator[Rows]], stats: ReadStats) -> Iterator[Rows]:
    """Yields a group's rows. It takes one of `streams` for each plan, once that span's time has come."""
    waiting, cursors = deque(plans), list[_Cursor]()
    while waiting or cursors:
        until_ts = min((cursor.whole_until() for cursor in cursors), default=MISSING)
        if waiting and waiting[0].span.coverage.first_ts < until_ts:
            cursors.append(_Cursor(waiting.popleft(), next(streams)))
            continue
        rows: Rows = {}
        for cursor in cursors:
            if row_count(later := cursor.take_before(until_ts)):
                rows = _union(rows, later, cursor.plan, stats)
        if row_count(rows):
            yield rows
        cursors = [cursor for cursor in cursors if not (cursor.is_exhausted and cursor.is_empty)]


def _union(earlier: Rows, later: Rows, plan: Overlap, stats: ReadStats) -> Rows:
    total = row_count(earlier) + row_count(later)
    if len(plan.refused) and (is_refused := np.isin(later["ts"], plan.refused)).any():
        _report_mismatch(plan, later["ts"][is_refused][0], stats)
        later = take(later, ~is_refused)
    if row_count(earlier) and "bars" in earlier:  # a blank bar is a hole
        earlier = take(earlier, (earlier["bars"][:, 0] != MISSING) | ~np.isin(earlier["ts"], later["ts"]))
    parts = [rows for rows in (earlier, later) if row_count(rows)]
    if len(parts) == 2:
        shared = np.intersect1d(earlier["ts"], later["ts"])
        parts[1], joined = take(later, ~np.isin(later["ts"], shared)), []
        for ts in shared[(_checksums(earlier, shared) != _checksums(later, shared)).any(axis=1)].tolist():
            if ts in plan.edges and (instant := _join(_instant(earlier, ts), _instant(later, ts), *plan.edges[ts])):
                parts.append(instant)
                joined.append(ts)
            elif not plan.is_reported:
                _report_mismatch(plan, ts, stats)
        parts[0] = take(earlier, ~np.isin(earlier["ts"], joined))
        rows = {name: np.concatenate([part[name] for part in parts]) for name in earlier}
        parts = [take(rows, np.argsort(rows["ts"], kind="stable"))]
    rows = parts[0] if parts else {}
    stats.dropped["overlap"] += total - row_count(rows)
    return rows


def _instant(rows: Rows, ts: int) -> Rows:
    return take(rows, slice(*np.searchsorted(rows["ts"], [ts, ts + 1])))


def _join(earlier: Rows, later: Rows, before: int, after: int) -> Rows:
    """Returns an instant of which two files may each hold a part, or {} if they contradict each other."""
    pair = (later, earlier) if before == _LATER else (earlier, later)
    for first, second in pair, pair[::-1]:
        if repeated := _count_repeated(first, second):
            return concat(first, take(second, slice(repeated, None)))
    is_handover = _BOTH not in (before, after) and (before != after or not before)
    return concat(*pair) if is_handover else {}


def _report_mismatch(plan: Overlap, ts: int, stats: ReadStats) -> None:
    name, problem = plan.span.reader.name, f"overlaps another file, and their records differ at {iso(ts)}"
    if any(book.guessed for book, _ in plan.span.survey):
        raise LeadlineError(
            f"{name} {problem}. If they are of two instruments, give only one. Otherwise cut the overlap from one."
        )
    if not plan.is_reported:
        stats.warnings.append(f"{Path(name).name} {problem}. Where they do, the one that starts earlier is read.")
    plan.is_reported = True


def _checksums(rows: Rows, times: Ints) -> Ints:
    """Returns the count and a sum of the rows at each time, without snapshots, which differ between downloads."""
    live = is_live(rows["flags"]) if "flags" in rows else ~rows.get("snapshot", np.zeros(row_count(rows), bool))
    cells = rows["levels"][:, :, 0] if "levels" in rows else rows["bars"] if "bars" in rows else rows["price"][:, None]
    sums = np.zeros((row_count(rows) + 1, 2), np.int64)
    totals = cells.sum(axis=1) + rows.get("size", 0) + rows.get("action", 0)
    np.cumsum(np.stack([live, live * totals], axis=1), axis=0, out=sums[1:])
    return np.asarray(sums[np.searchsorted(rows["ts"], times, "right")] - sums[np.searchsorted(rows["ts"], times)])


def _count_repeated(before: Rows, after: Rows) -> int:
    """Returns how many of the first rows of `after` repeat rows of `before`. All share one time."""
    old, new = _digests(before), _digests(after)
    for start in np.flatnonzero(old == new[0]):
        count = min(len(old) - int(start), len(new))
        if np.array_equal(old[start : start + count], new[:count]):
            return count
    return 0


def _digests(rows: Rows) -> Ints:
    columns = [rows[name].reshape(row_count(rows), -1).astype(np.int64) for name in _DIGEST_COLUMNS if name in rows]
    cells = np.column_stack(columns)
    digests: Ints = cells @ (np.random.default_rng(0).integers(2**62, size=cells.shape[1]) * 2 + 1)  # wraps round
    return digests
