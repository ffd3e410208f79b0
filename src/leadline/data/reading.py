"""From whatever the user points at to a stored market, through the cache.

Converting surveys the files, selects an instrument, decodes in parallel, and forms the events in order.
"""

import re
from contextlib import AbstractContextManager, closing
from copy import deepcopy
from dataclasses import replace
from functools import partial, reduce
from itertools import compress
from pathlib import Path

import numpy as np

from leadline.data.cache import Cache, Reserve, make_key, without_cache
from leadline.data.config import DataConfig, Period, ReadConfig
from leadline.data.events import ReadStats, median_delay_ns
from leadline.data.futures import is_spread
from leadline.data.grid import are_noisy, noisy_lot_nanos, with_tick
from leadline.data.halts import trading_changes
from leadline.data.instruments import known_instrument
from leadline.data.io.row_block import SizeOverflowError
from leadline.data.market import DAY_NS, DECIMALS, NANO, BookKey, Instrument, Market, SourceFile, iso
from leadline.data.order_counts import OrderCounts
from leadline.data.quality import is_locked_by_rounding, likely_cause, require_mostly_usable
from leadline.data.repairs import Rounding, repair_notes
from leadline.data.replay import Replay
from leadline.data.selection import Selection, select_instrument
from leadline.data.side_files import funding_of, select_side_files
from leadline.data.sources import open_readers
from leadline.data.store import StoredMarket
from leadline.data.stream_selection import select_streams
from leadline.data.survey import FileSpan, spans_by_time, survey_files, total_coverage
from leadline.data.timing import shows_every_change, timing_of
from leadline.data.vendors.bars import printed_tick_nanos
from leadline.data.vendors.reader import Reader
from leadline.data.writer import MarketWriter
from leadline.runs.settings import Config
from leadline.runtime.messages import LeadlineError, progress
from leadline.runtime.threads import core_count, thread_map

_PEAK_EVENT_BYTES = {"book": 365, "bars": 150}
_QUIET_BYTES = 20 << 20  # inputs smaller than this convert in a moment, and need no progress bar


def open_market(
    source: object, config: ReadConfig, preferred_book: BookKey | None, caller_fingerprint: str, *, announce: bool
) -> AbstractContextManager[StoredMarket]:
    """Opens the source's cache entry for a `with` block, and converts the files first if there is none.

    The block may add columns to a new entry, which nobody else sees until the block ends. `caller_fingerprint` stands
    for the code that computes them, and is part of the entry's key.
    """
    readers = open_readers(source, config)
    inputs = [file for reader in readers for file in reader.inputs]
    # Names count too: they can give a symbol or a date.
    files = list({*inputs, *(file for reader in readers for file in reader.side_files)})
    contents = sorted(thread_map(lambda file: (file.name, file.symbol, file.sha256), files, worker_count(config.data)))
    contexts = sorted({(reader.inputs[0].sha256, reader.cache_key) for reader in readers if reader.inputs})

    build = partial(convert, readers, config.data, preferred_book)
    if not (config.cache.enabled and all(reader.inputs for reader in readers)):
        return without_cache(build)
    cache = Cache(config.cache)
    parts = caller_fingerprint, contents, contexts, config.data.model_dump(exclude={"workers"}), config.columns
    key = make_key(*parts)
    # The entry made with no preference serves if it holds the preferred book.
    if preferred_book and cache.instrument_of(key) != (preferred_book.symbol, preferred_book.publisher):
        key = make_key(*parts, preferred_book)
    return cache.open(key, build, announce=announce)


def symbols_in(source: object, config: ReadConfig) -> list[str]:
    """Returns every instrument that has a book or bars in the files, without the spreads between futures."""
    surveys = select_streams(survey_files(open_readers(source, config), worker_count(config.data), quiet=True))
    books = {book for reader, survey in surveys.items() if reader.kind in ("book", "bars") for book, _ in survey}
    return sorted({book.symbol for book in books if not is_spread(book.symbol)})


def with_read_settings(config: Config, market: Market) -> Config:
    """Returns the config with the settings that the market was read with, which a run stores."""
    read = market.read_with
    return config.model_copy(update={"data": read.data, "columns": read.columns}) if read else config


def worker_count(config: DataConfig) -> int:
    return config.workers or min(core_count(), 8)


def convert(
    readers: list[Reader], config: DataConfig, preferred_book: BookKey | None, folder: Path, reserve: Reserve
) -> None:
    """Write the market into `folder`."""
    quiet = sum(file.size for reader in readers for file in reader.inputs) < _QUIET_BYTES
    workers = worker_count(config)
    surveys = select_streams(survey_files(readers, workers, quiet=quiet))
    selection = select_instrument(surveys, config, preferred_book)
    select_side_files(selection, surveys, config)
    sources: dict[object, SourceFile] = {}
    for reader in *selection.books, *selection.trades, *selection.quotes, *selection.funding:
        first_ts = total_coverage(surveys[reader]).first_ts
        for file in reader.inputs:
            sources.setdefault(file.identity, SourceFile(file.name, reader.format, file.sha256, first_ts))

    def write_events(
        instrument: Instrument, rounding: Rounding | None, size_decimals: int, stats: ReadStats
    ) -> MarketWriter:
        spans = _spans_in_period(selection, Period(config), stats)
        updates = sum(span.coverage.updates for span in spans + spans_by_time(selection.quotes))
        reserve(min(updates, config.max_events or updates) * _PEAK_EVENT_BYTES[selection.kind] + 10_000)
        writer = MarketWriter(folder, selection.kind, size_decimals, instrument)
        total = total_coverage(*(span.survey for span in spans), *selection.trades.values(), *selection.quotes.values())
        counts = OrderCounts(selection.reader.name) if config.order_counts else None
        halts = trading_changes(selection, stats) if selection.kind == "book" else []
        replay = Replay(selection, config, instrument, size_decimals, rounding, counts, halts, folder)
        with (
            progress("Rounding" if rounding else "Converting", max(total.records, 1), quiet=quiet) as show_progress,
            closing(replay.packed_events(spans, writer, workers, stats)) as batches,
        ):
            for events in batches:
                writer.add(events)
                show_progress(min(replay.records_read, total.records), f"{writer.events:,} events")
        _collect_diagnostics(selection, stats)
        _warn_of_missing_trades(selection, Period(config), stats)
        if not writer.events:
            raise _no_events_error(selection, stats)
        if counts:
            writer.add_order_counts(counts)
        return writer

    def write_market(size_decimals: int) -> None:
        stats = ReadStats(+selection.dropped, notes=list(selection.notes))
        known = known_instrument(readers, selection, config, stats)
        known = replace(known, has_sizes=all(reader.has_sizes for reader in selection.books))
        first_stats = deepcopy(stats)
        writer = write_events(known, None, size_decimals, first_stats)
        instrument, rounding = _plan_repairs(selection, known, writer, first_stats)
        if rounding:  # it can change which updates are events, so they are formed again
            writer = write_events(instrument, rounding, size_decimals, stats)
        else:
            stats = first_stats
        if writer.events != config.max_events:
            require_mostly_usable(selection.reader, writer.events, stats, config.max_dropped)
        stats.notes += repair_notes(instrument, stats)
        quotes = next(iter(selection.quotes), None)
        top = quotes or selection.reader
        if top.has_receive_times and not shows_every_change(top) and (selection.quotes or writer.has_one_level):
            writer.place_late_trades()
        writer.add_funding(funding_of(selection))
        stats.counts["funding_files_unused"] = selection.unused_funding
        timing = timing_of(writer.timeline(), selection.reader, quotes, stats, config)
        if timing.sample_ns and (holes := stats.counts["holes_in_best_quotes"]):
            stats.notes.append(f"The best quotes stop {holes:,} times while the depth moves, so it counts as sampled.")
        writer.finish(instrument, tuple(sources.values()), stats, timing)

    # Sizes get all nine decimals, unless some are so large that they then overflow.
    for size_decimals in (DECIMALS, 6, 3, 0):
        try:
            return write_market(size_decimals)
        except SizeOverflowError as error:
            if size_decimals == 0:
                raise LeadlineError(str(error)) from error


def _spans_in_period(selection: Selection, period: Period, stats: ReadStats) -> list[FileSpan]:
    """Leave out files that cannot matter. An incremental book needs those before the start as well."""
    first_needed = period.start_ns - (40 * DAY_NS if selection.kind == "bars" else 0)
    if selection.reader.is_incremental:
        first_needed = -1
    spans = spans_by_time(selection.books)
    needed = [span.coverage.first_ts <= period.end_ns and span.coverage.last_ts >= first_needed for span in spans]
    stats.dropped["outside_dates"] += sum(span.coverage.updates for span in compress(spans, np.logical_not(needed)))
    return list(compress(spans, needed))


def _plan_repairs(
    selection: Selection, known: Instrument, writer: MarketWriter, stats: ReadStats
) -> tuple[Instrument, Rounding | None]:
    """Returns the instrument as its events show it, and the rounding that they need, if any."""
    prices = writer.prices()
    instrument = with_tick(known, selection.kind, prices, printed_tick_nanos(selection.books))
    instrument = replace(instrument, widens_locked=is_locked_by_rounding(writer.events, stats))
    tick, lot = instrument.tick_nanos, noisy_lot_nanos(writer.sizes())
    needed = prices.divisor % tick or lot or instrument.widens_locked or are_noisy(writer.trade_prices(), tick)
    return instrument, Rounding(tick, lot) if needed else None


def _collect_diagnostics(selection: Selection, stats: ReadStats) -> None:
    for reader in dict.fromkeys([*selection.books, *selection.trades, *selection.funding]):
        stats.dropped.update(reader.dropped)
        stats.notes += reader.notes
        stats.warnings += dict.fromkeys(reader.warnings)  # each pass over the file may add them again
        for file in reader.inputs:
            if file.truncated:
                stats.warnings.append(f"{file.name}: the file is cut off at its end. Its whole records were read.")
    has_whole_books = re.match(r"mbp|\d+-level", selection.reader.schema)
    if has_whole_books and 0 < 20 * stats.counts["updates"] < stats.counts["records"]:
        stats.warnings.append(
            f"{stats.counts['records']:,} rows share only {stats.counts['updates']:,} times, and each time is one "
            "event. If a finer time is in another column, name it with columns.time."
        )
    delays = [reader.delays for reader in selection.books if reader.delays is not None]
    stats.feed_delay_ns = median_delay_ns(reduce(np.add, delays)) if delays else None


def _warn_of_missing_trades(selection: Selection, period: Period, stats: ReadStats) -> None:
    """Warn if separate trades begin late or end early, by far more than their mean interval."""
    book = total_coverage(*selection.books.values())
    traded = total_coverage(*selection.trades.values())
    first, last = max(book.first_ts, period.start_ns), min(book.last_ts, period.end_ns)
    if not traded.records or last <= first:
        return
    covered = max(min(last, traded.last_ts) - max(first, traded.first_ts), 0)
    mean_interval_ns = (traded.last_ts - traded.first_ts) / traded.records
    overlaps = traded.first_ts <= last and traded.last_ts >= first
    if overlaps and last - first - covered < max((last - first) / 10, 20 * mean_interval_ns, 60 * NANO):
        return
    stats.warnings.append(
        f"The trades run from {iso(traded.first_ts)} to {iso(traded.last_ts)}, and the book from {iso(first)} to "
        f"{iso(last)}. Elsewhere the book has no trades. Check that the files are whole, and in one time zone."
    )


def _no_events_error(selection: Selection, stats: ReadStats) -> LeadlineError:
    dropped = +stats.dropped
    reasons = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in dropped.items())
    problem = "no bar is usable" if selection.kind == "bars" else "no update leaves a two-sided, uncrossed book"
    advice = likely_cause(stats)
    if dropped["outside_dates"] or dropped["outside_hours"]:
        whole = total_coverage(*selection.books.values())
        problem = "no event lies within the chosen dates and hours"
        advice = f"The data runs from {iso(whole.first_ts)} to {iso(whole.last_ts)}."
    elif dropped["awaiting_snapshot"]:
        problem = "there is no snapshot to start the book from"
        advice = "If it continues another file, give that one too."
    return LeadlineError(f"{selection.reader.name}: {problem} (dropped: {reasons or 'nothing'}). {advice}".strip())
