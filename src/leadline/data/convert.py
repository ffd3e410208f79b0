"""Converting opened files into a stored market: survey, choose, decode in parallel, and form events in order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from leadline.data.config import DataConfig, Period
from leadline.data.events import book_events
from leadline.data.grid import Grid
from leadline.data.market import BOOK_GAP_NS, DAY_NS, DECIMALS, NANO, BookKey, MarketKind, SourceFile, iso
from leadline.data.stats import ReadStats, median_ns
from leadline.data.store import Events, MarketWriter
from leadline.data.vendors import bars, databento, diffs, lobster_feed, trades
from leadline.data.vendors.choice import Choice, choose
from leadline.data.vendors.definitions import known_facts
from leadline.data.vendors.merge import Piece, merged_rows, pieces_in_order
from leadline.data.vendors.reader import Reader, SizeOverflowError
from leadline.data.vendors.rows import Rows
from leadline.data.vendors.survey import Extent, survey
from leadline.runs.settings import duration_ns
from leadline.runtime.console import progress
from leadline.runtime.errors import LeadlineError
from leadline.runtime.threads import core_count

_BOOK_FEEDS = {"records": databento.updates, "lobster": lobster_feed.updates, "diffs": diffs.updates}
_PEAK_EVENT_BYTES = {"book": 340, "bars": 150}
_QUIET_BYTES = 20 << 20  # inputs smaller than this convert in a moment, and need no progress bar


def worker_count(config: DataConfig) -> int:
    return config.workers or min(core_count(), 8)


def convert(
    readers: Sequence[Reader], config: DataConfig, prefer: BookKey | None, folder: Path, reserve: Callable[[int], None]
) -> None:
    quiet = sum(own.size for reader in readers for own in reader.inputs) < _QUIET_BYTES
    surveys = survey(readers, worker_count(config), quiet=quiet)
    choice = choose(surveys, config, prefer)
    sources = tuple(
        SourceFile(own.name, reader.format, own.sha256, sum(surveys[reader].values(), Extent()).first_ts)
        for reader in (*choice.books, *choice.trades)
        for own in reader.inputs
    )
    # Sizes get all nine decimals, unless some are so large that they then overflow.
    for size_decimals in (DECIMALS, 6, 3, 0):
        try:
            return _Conversion(readers, choice, config, folder, size_decimals).run(sources, reserve, quiet)
        except SizeOverflowError as error:
            if size_decimals == 0:
                raise LeadlineError(str(error)) from error


def _whole(surveys: Mapping[Reader, Mapping[Any, Extent]]) -> Extent:
    return sum((extent for days in surveys.values() for extent in days.values()), Extent())


class _Conversion:
    def __init__(
        self, readers: Sequence[Reader], choice: Choice, config: DataConfig, folder: Path, size_decimals: int
    ) -> None:
        self._readers, self._choice, self._config = readers, choice, config
        self._folder, self._size_decimals = folder, size_decimals
        self._period, self._stats = Period(config), ReadStats(+choice.dropped, notes=list(choice.notes))
        self._first = next(iter(choice.books))
        self._kind: MarketKind = "bars" if self._first.feed == "bars" else "book"

    def run(self, sources: tuple[SourceFile, ...], reserve: Callable[[int], None], quiet: bool) -> None:
        config, stats = self._config, self._stats
        pieces = self._within_dates(pieces_in_order(self._choice.books))
        most_events = min(sum(piece.extent.updates for piece in pieces), config.max_events or 2**63)
        reserve(most_events * _PEAK_EVENT_BYTES[self._kind] + 10_000)

        grid = Grid(self._kind, known_facts(self._readers, self._choice, config, stats), self._size_decimals)
        writer = MarketWriter(self._folder, grid)
        total = max(sum(piece.extent.records for piece in pieces), 1)
        with ExitStack() as stack:
            show = stack.enter_context(progress("Converting", total, quiet=quiet))
            for events in self._events(self._counted(self._rows(pieces, stack)), stack):
                writer.add(events.first(config.max_events - writer.events) if config.max_events else events)
                show(min(stats.counts["records"], total), f"{writer.events:,} events")
                if writer.events == config.max_events:
                    break

        for reader in (*self._choice.books, *self._choice.trades):
            stats.dropped.update(reader.dropped)
            stats.notes += reader.notes
            stats.warnings += reader.warnings
            stats.warnings += [
                f"{own.name}: the file is cut off at its end. Its whole records were read."
                for own in reader.inputs
                if own.cut_off
            ]
        if self._first.schema.startswith("mbp") and 0 < 20 * stats.counts["updates"] < stats.counts["records"]:
            stats.warnings.append(
                f"{stats.counts['records']:,} rows share only {stats.counts['updates']:,} times, and each time is one "
                "event. If a finer time is in another column, name it with columns.time."
            )
        stats.warnings += self._missing_trades()
        if not writer.events:
            raise self._nothing_left()
        instrument = replace(grid.instrument(self._choice.symbol), publisher=self._choice.publisher)
        if self._kind == "book" and grid.looks_noisy():
            stats.warnings.append(
                "The prices were rounded to nine decimals. If their last digits are float noise, give --tick-size."
            )
        delays = [reader.delays for reader in self._choice.books if reader.delays is not None]
        stats.feed_delay_ns = median_ns(reduce(np.add, delays)) if delays else None
        writer.finish(instrument, sources, stats)

    def _missing_trades(self) -> list[str]:
        """Separate trades that begin late or end early, by far more than they usually pause."""
        book, traded = _whole(self._choice.books), _whole(self._choice.trades)
        first, last = max(book.first_ts, self._period.start_ns), min(book.last_ts, self._period.end_ns)
        if not traded.records or last <= first:
            return []
        covered = max(min(last, traded.last_ts) - max(first, traded.first_ts), 0)
        pause = (traded.last_ts - traded.first_ts) / traded.records
        overlaps = traded.first_ts <= last and traded.last_ts >= first
        if overlaps and last - first - covered < max((last - first) / 10, 20 * pause, 60 * NANO):
            return []
        return [
            f"The trades run from {iso(traded.first_ts)} to {iso(traded.last_ts)}, and the book from {iso(first)} to "
            f"{iso(last)}. Elsewhere the book has no trades. Check that the files are whole, and in one time zone."
        ]

    def _within_dates(self, pieces: list[Piece]) -> list[Piece]:
        """Leave out files that cannot matter. A book built from changes needs those before the start as well."""
        first_needed = self._period.start_ns - (40 * DAY_NS if self._kind == "bars" else 0)
        if self._first.schema == "mbo" or self._first.feed == "diffs":
            first_needed = -1
        kept = [p for p in pieces if p.extent.first_ts <= self._period.end_ns and p.extent.last_ts >= first_needed]
        self._stats.dropped["outside_dates"] += sum(p.extent.updates for p in pieces) - sum(
            p.extent.updates for p in kept
        )
        return kept

    def _rows(self, pieces: Sequence[Piece], stack: ExitStack) -> Iterator[Rows]:
        rows = merged_rows(pieces, self._size_decimals, worker_count(self._config), self._folder, self._stats)
        return stack.enter_context(closing(rows))

    def _counted(self, chunks: Iterable[Rows]) -> Iterator[Rows]:
        for rows in chunks:
            self._stats.counts["records"] += len(rows["ts"])
            yield rows

    def _events(self, rows: Iterator[Rows], stack: ExitStack) -> Iterator[Events]:
        gap_ns = duration_ns(self._config.max_gap) if self._config.max_gap else None
        if self._kind == "bars":
            return bars.bar_events(rows, self._period, gap_ns, self._stats)
        gap_ns = gap_ns or BOOK_GAP_NS
        updates = _BOOK_FEEDS[self._first.feed](rows, self._first, gap_ns, self._stats)
        if self._choice.trades:
            prints = self._rows(pieces_in_order(self._choice.trades), stack)
            updates = trades.joined(updates, prints, gap_ns, self._stats)
        return book_events(updates, self._period, gap_ns, self._stats)

    def _nothing_left(self) -> LeadlineError:
        dropped = +self._stats.dropped
        reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in dropped.items())
        problem = "no bar is usable" if self._kind == "bars" else "no update leaves a two-sided, uncrossed book"
        advice = ""
        if dropped["outside_dates"] or dropped["outside_hours"]:
            whole = _whole(self._choice.books)
            problem, advice = (
                "no event lies within the chosen dates and hours",
                f" The data runs from {iso(whole.first_ts)} to {iso(whole.last_ts)}.",
            )
        elif dropped["awaiting_snapshot"]:
            problem, advice = (
                "there is no snapshot to start the book from",
                " If it continues another file, give that one too.",
            )
        return LeadlineError(f"{self._first.name}: {problem} (dropped: {reasons or 'nothing'}).{advice}")
