"""Putting one file's rows in order of time: by sorting where each stands alone, and otherwise by delaying late ones."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from leadline.data.market import NANO, iso
from leadline.data.survey import FileSpan
from leadline.data.vendors.reader import Rows, row_count
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import chunks

_MAX_STEP_BACK_NS = 60 * NANO  # more than a clock is ever corrected by
_CHUNK_ROWS = 1 << 15


def ordered_rows(span: FileSpan, size_decimals: int, scratch: Path) -> Iterator[Rows]:
    """Decodes a span, with times that never decrease. `late` marks the rows whose time was moved forward."""
    reader, coverage = span.reader, span.coverage
    decoded = reader.decode(span.row_filter(), size_decimals)
    is_newest_first = coverage.steps_back > coverage.steps_forward
    # In a recorder's file, a small step back is its clock's, and the order of the rows is the true one.
    allowed_step_back_ns = _MAX_STEP_BACK_NS if reader.is_in_receive_order else 0
    is_shuffled = is_newest_first or coverage.max_step_back_ns > allowed_step_back_ns
    # Contracts may follow each other by name, each in order.
    is_grouped = len({book for book, _ in span.survey}) > 1 and not reader.is_in_time_order
    if reader.is_sortable and (is_shuffled or (is_grouped and not reader.is_in_receive_order)):
        decoded = _sorted(decoded, scratch, is_newest_first=is_newest_first)
    return _delayed(decoded, reader.name)


def _sorted(blocks: Iterable[Rows], scratch: Path, *, is_newest_first: bool) -> Iterator[Rows]:
    """Sorts by time, and then by any `update_id`. Only those stay in memory, and the rest goes through a file."""
    layout, keys = np.dtype([]), []
    with tempfile.TemporaryFile(dir=scratch) as file:
        for rows in blocks:
            layout = np.dtype([(name, column.dtype, column.shape[1:]) for name, column in rows.items()])
            records = np.empty(row_count(rows), layout)
            for name, column in rows.items():
                records[name] = column
            file.write(records.data)
            keys.append(np.stack([rows[name] for name in ("update_id", "ts") if name in rows]))
        if not keys:
            return
        file.flush()
        direction = -1 if is_newest_first else 1  # which holds for rows that share a time too
        records = np.memmap(file, layout, "r")[::direction]
        order = np.lexsort(np.concatenate(keys, axis=1)[:, ::direction])
        del keys
        for part in chunks(len(order), _CHUNK_ROWS):
            picked = np.asarray(records[order[part]])
            yield {name: np.ascontiguousarray(picked[name]) for name in layout.names or ()}


def _delayed(blocks: Iterable[Rows], where: str) -> Iterator[Rows]:
    """A record that is stamped before the previous one cannot have been known sooner, so it takes that one's time."""
    last_ts = 0
    for rows in blocks:
        rows.pop("update_id", None)
        ts = rows["ts"]
        known_ts = np.maximum.accumulate(np.maximum(ts, last_ts))
        is_reversed = np.count_nonzero(ts[1:] < ts[:-1]) > max(int(np.count_nonzero(ts[1:] > ts[:-1])), 5)
        too_early = known_ts - ts > (0 if "bars" in rows or is_reversed else _MAX_STEP_BACK_NS)
        if too_early.any():
            raise LeadlineError(
                f"{where}: time runs backwards, from {iso(known_ts[too_early][0])} to {iso(ts[too_early][0])}. These "
                "records build on each other, so they must be in the order in which they were received, oldest first."
            )
        last_ts = known_ts[-1]
        yield rows | {"ts": known_ts, "late": known_ts != ts}
