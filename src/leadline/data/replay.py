"""Replaying the selected records into events. Files that a long gap separates are replayed side by side."""

import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from leadline.data.best_quotes import merge_quotes
from leadline.data.config import DataConfig, Period
from leadline.data.events import Events, ReadStats, book_events, event_builder
from leadline.data.futures import contract_of
from leadline.data.halts import apply_halts
from leadline.data.market import BOOK_GAP_NS, Instrument
from leadline.data.merge import join_trades, merged_rows, read_ahead
from leadline.data.order_counts import OrderCounts, no_order_counts
from leadline.data.overlaps import overlapping_groups
from leadline.data.repairs import Rounding
from leadline.data.selection import Selection
from leadline.data.survey import FileSpan, spans_by_time
from leadline.data.vendors.bars import bar_events
from leadline.data.vendors.reader import Rows, lag
from leadline.data.writer import MarketWriter, PackedEvents
from leadline.runs.settings import duration_ns
from leadline.runtime.threads import one_ahead

_MIN_THREAD_RECORDS = 1 << 16  # fewer are not worth a thread


@dataclass
class Replay:
    """One pass over the selected records."""

    selection: Selection
    config: DataConfig
    instrument: Instrument
    size_decimals: int
    rounding: Rounding | None
    counts: OrderCounts | None
    halt_ts: list[int]  # when trading stops and resumes, in turn
    scratch: Path
    records_read: int = 0  # by all threads, for a progress bar
    _stop: threading.Event = field(default_factory=threading.Event)

    def packed_events(
        self, spans: Sequence[FileSpan], writer: MarketWriter, workers: int, stats: ReadStats
    ) -> Generator[PackedEvents]:
        """Yields the events in order. They do not depend on the number of workers."""
        if workers > 1 and len(parts := self._independent_parts(spans)) > 1:
            yield from self._side_by_side(parts, writer, workers, stats)
            return
        room = self.config.max_events
        with ExitStack() as stack:
            batches = stack.enter_context(closing(self._events(spans, workers, stats)))
            if workers > 1 and not room and _records(spans) >= _MIN_THREAD_RECORDS:  # nothing past a limit is counted
                batches = stack.enter_context(closing(one_ahead(batches, self._stop)))
            for events in batches:
                yield writer.pack(events.first(room) if room else events)
                if room and (room := room - len(events.ts)) <= 0:
                    break

    @property
    def _gap_ns(self) -> int | None:
        return duration_ns(self.config.max_gap) if self.config.max_gap else None

    def _independent_parts(self, spans: Sequence[FileSpan]) -> list[list[FileSpan]]:
        """Cuts the spans where a gap ends the segment anyway. No cut is at a roll, which takes both sides to see."""
        selection, groups = self.selection, overlapping_groups(spans)
        has_more_state = selection.trades or selection.quotes or self.counts or self.config.max_events
        if has_more_state or not selection.reader.forgets_at_gaps:
            return [list(spans)]
        parts = [list(group) for group in groups[:1]]
        for before, after in pairwise(groups):
            silence_ns = after[0].coverage.first_ts - max(span.coverage.last_ts for span in before)
            contracts = {contract_of(book) for span in before + after for book, _ in span.survey}
            is_gap = silence_ns > max(self._gap_ns or 0, BOOK_GAP_NS)
            if is_gap and len(contracts) == 1 and _records(parts[-1]) >= _MIN_THREAD_RECORDS:
                parts.append([])
            parts[-1] += after
        return parts

    def _side_by_side(
        self, parts: list[list[FileSpan]], writer: MarketWriter, workers: int, stats: ReadStats
    ) -> Iterator[PackedEvents]:
        part_stats, workers_each = [ReadStats() for _ in parts], max(workers // len(parts), 1)
        with ExitStack() as stack:
            streams = []
            for spans, counted in zip(parts, part_stats, strict=True):
                events = self._events(spans, workers_each, counted, precedes_gap=spans is not parts[-1])
                streams.append(map(writer.pack, stack.enter_context(closing(events))))
            in_order = stack.enter_context(closing(read_ahead(streams, workers, self.scratch, self._stop)))
            for stream, counted in zip(in_order, part_stats, strict=True):
                yield from stream
                stats.add(counted)

    def _events(
        self, spans: Sequence[FileSpan], workers: int, stats: ReadStats, *, precedes_gap: bool = False
    ) -> Generator[Events]:
        selection = self.selection
        with ExitStack() as stack:
            books, trades, quotes = (
                stack.enter_context(closing(merged_rows(files, self.size_decimals, workers, self.scratch, stats)))
                for files in (spans, spans_by_time(selection.trades), spans_by_time(selection.quotes))
            )
            books, trades, quotes = (self._until_stopped(chunks) for chunks in (books, trades, quotes))
            rows = _counted(_ending_an_update(books) if precedes_gap else books, stats)
            if selection.kind == "bars":
                yield from self._bar_events(rows, stats)
            else:
                yield from self._book_events(rows, trades, quotes, stats)

    def _until_stopped(self, chunks: Iterable[Rows]) -> Generator[Rows]:
        """Lets Ctrl-C end a thread that would read on for long with no event to show, as before the start."""
        for rows in chunks:
            if self._stop.is_set():
                raise CancelledError
            self.records_read += len(rows["ts"])
            yield rows

    def _bar_events(self, rows: Iterator[Rows], stats: ReadStats) -> Iterator[Events]:
        if self.counts:
            raise no_order_counts(self.selection.reader.name)
        bars = (self.rounding.bars(chunk, stats) for chunk in rows) if self.rounding else rows
        return bar_events(bars, Period(self.config), self._gap_ns, stats)

    def _book_events(
        self, rows: Iterator[Rows], trades: Iterator[Rows], quotes: Iterator[Rows], stats: ReadStats
    ) -> Iterator[Events]:
        selection, gap_ns = self.selection, self._gap_ns or BOOK_GAP_NS
        updates = selection.reader.updates(rows, gap_ns, stats)
        if self.counts:
            updates = self.counts.noting(updates)
        if selection.trades:
            updates = join_trades(updates, trades, gap_ns, stats)
        if selection.quotes:
            quote_updates = next(iter(selection.quotes)).updates(quotes, gap_ns, ReadStats())
            updates = merge_quotes(updates, quote_updates, gap_ns, stats)
        if self.rounding:
            updates = (self.rounding.book(batch, stats) for batch in updates)
        builder = event_builder(gap_ns, self.instrument)
        builder.keeps_all = selection.reader.rows_are_events
        updates = apply_halts(updates, self.halt_ts)
        return book_events(updates, Period(self.config), builder, stats, self.config.max_events)


def _records(spans: Iterable[FileSpan]) -> int:
    return sum(span.coverage.records for span in spans)


def _ending_an_update(chunks: Iterator[Rows]) -> Iterator[Rows]:
    """Has the last row end its update, as the gap after it would. At the end of all data, one may be unfinished."""
    rows = next(chunks, None)
    while rows:
        if not (following := next(chunks, None)):
            rows["standalone"][-1] = True
        yield rows
        rows = following


def _counted(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
    """A table's own segments then break the market as rolls do, but are not foreseen."""
    segment = 0
    for rows in chunks:
        stats.counts["records"] += len(rows["ts"])
        stats.roll_ts += rows["ts"][rows["roll"]].tolist()
        if "segment" in rows:
            rows = rows | {"roll": rows["roll"] | (rows["segment"] != lag(rows["segment"], segment))}
            segment = rows["segment"][-1]
        yield rows
