"""Choosing what goes with the selected books: their trades, their best quotes and their funding."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from leadline.data.config import DataConfig
from leadline.data.crypto import pays_funding_of, perpetual_name, venue_name
from leadline.data.futures import root_of
from leadline.data.io.file_names import distinctive_words
from leadline.data.market import NANO, BookKey, Funding
from leadline.data.selection import Selection, depth_of, file_names, filter_surveys, is_named
from leadline.data.survey import Coverage, Survey
from leadline.data.timing import shows_every_change
from leadline.data.vendors.reader import FundingRate, Reader
from leadline.data.vendors.tables import TableReader
from leadline.runtime.messages import LeadlineError

_MIN_QUOTE_COVERAGE = 0.9  # of the depth's time. Where quotes are missing, orders would meet stale books.
_COVERAGE_SLACK_NS = 10 * NANO
_MAX_MARK_AGE_NS = 60 * NANO


def select_side_files(selection: Selection, surveys: Mapping[Reader, Survey], config: DataConfig) -> None:
    trades, quotes = ({r: survey for r, survey in surveys.items() if r.kind == kind} for kind in ("trades", "quotes"))
    _select_trades(selection, trades, config.default_symbol)
    _select_quotes(selection, quotes, merges=config.merge_quotes)
    _select_funding(selection, list(surveys), config.default_symbol)


def _is_of_instrument(book: BookKey, selection: Selection, default_symbol: str | None) -> bool:
    """Rows that name no instrument go by their file's name."""
    if not book.guessed:
        return book.symbol == selection.symbol
    if is_named(book, selection.symbol) or is_named(book, root_of(selection.symbol) or selection.symbol):
        return True
    book_files = {reader.inputs[0].symbol for reader in selection.books if reader.inputs}
    if not selection.other_symbols and (book.symbol in book_files or not distinctive_words(book.symbol)):
        return True
    return default_symbol == selection.symbol and book.symbol not in selection.other_symbols


def _select_trades(selection: Selection, surveys: Mapping[Reader, Survey], default_symbol: str | None) -> None:
    """Chooses the trades of the selected books."""
    if not surveys:
        return
    if any(reader.has_trades or reader.kind == "bars" for reader in selection.books):
        selection.notes.append("The files of trades were not needed: the other files hold what traded.")
        return
    symbol_days = {(book.symbol, day) for survey in selection.books.values() for book, day in survey}
    days = {day for _, day in symbol_days}
    publishers = set(selection.count_records(lambda book: book.publisher))

    def belongs(book: BookKey, day: int) -> bool:
        named = (book.symbol, day) in symbol_days or (
            day in days and _is_of_instrument(book, selection, default_symbol)
        )
        return named and (book.publisher in publishers or "" in (book.publisher, *publishers))

    matching = filter_surveys(surveys, belongs)
    if not matching:
        raise LeadlineError(
            f"{next(iter(surveys)).name}: it has no trades of {selection.symbol} on the days of the book. Give the "
            "matching trades, or none. If the book or the trades name no instrument, give --default-symbol."
        )
    # An aggregated trade repeats single ones, so it serves only on days that have none of those.
    single = {reader: survey for reader, survey in matching.items() if not reader.is_aggregated}
    aggregated = {reader: survey for reader, survey in matching.items() if reader.is_aggregated}
    covered = {day for survey in single.values() for _, day in survey}
    selection.trades = single | filter_surveys(aggregated, lambda book, day: day not in covered)
    if unused := [reader for reader in surveys if reader not in selection.trades]:
        selection.notes.append(f"Passed over as repeats, or as trades of another book or day: {file_names(unused)}.")


def _select_quotes(selection: Selection, within_files: Mapping[Reader, Survey], *, merges: bool) -> None:
    """Chooses best quotes that are on the depth's clock, and were recorded for all of its time."""
    depth, book_days = selection.reader, {key for survey in selection.books.values() for key in survey}
    found = filter_surveys(within_files, lambda book, day: (book, day) in book_days)
    found = found or {r: survey for r, survey in selection.shallow.items() if depth_of(r) == 1 and r.has_sizes}
    found = {reader: survey for reader, survey in found.items() if reader.schema == next(iter(found)).schema}
    if found and merges and not shows_every_change(depth):
        if any(reader.has_receive_times != depth.has_receive_times for reader in found):
            selection.notes.append("The best quotes are not merged into the depth: only one of them has receive times.")
        elif not _cover(found, selection.books):
            selection.notes.append("The best quotes are not merged into the depth: they cover only part of its time.")
        else:
            selection.quotes, readers = found, [*selection.books, *found]
            shares_key = bool(depth.order_key) and all(reader.order_key == depth.order_key for reader in readers)
            for reader in readers:
                reader.gives_exchange_order = shares_key
    if unused := [reader for reader in selection.shallow if reader not in selection.quotes]:
        selection.notes.append(f"Passed over as the same book with fewer levels: {file_names(unused)}.")


def _cover(quotes: Mapping[Reader, Survey], depth: Mapping[Reader, Survey]) -> bool:
    quoted, days = _by_day(quotes), _by_day(depth)
    shared_ns = (
        min(day.last_ts, quoted[key].last_ts) - max(day.first_ts, quoted[key].first_ts) for key, day in days.items()
    )
    total_ns = sum(day.last_ts - day.first_ts for day in days.values())
    return sum(max(length, 0) for length in shared_ns) + _COVERAGE_SLACK_NS >= _MIN_QUOTE_COVERAGE * total_ns


def _by_day(surveys: Mapping[Reader, Survey]) -> dict[int, Coverage]:
    by_day: dict[int, Coverage] = defaultdict(Coverage)
    for survey in surveys.values():
        for (_, day), coverage in survey.items():
            by_day[day] += coverage
    return by_day


def _select_funding(selection: Selection, readers: list[Reader], default_symbol: str | None) -> None:
    venues = set()
    for reader in readers:
        if reader.kind == "funding" and reader.warnings:  # so that they are shown
            selection.funding[reader] = []
        for book, rates in reader.funding.items():
            is_same = perpetual_name(book.symbol) == perpetual_name(selection.symbol)
            if pays_funding_of(selection.publisher, book.publisher) and (
                is_same or _is_of_instrument(book, selection, default_symbol)
            ):
                selection.funding.setdefault(reader, []).extend(rates.values())
                venues.add(venue_name(book.publisher))
    if len(venues := venues - {""}) > 1:
        raise LeadlineError(
            f"The funding rates of {selection.symbol} are of several venues ({', '.join(sorted(venues))}), and its "
            "prices name none. Give the rates of one."
        )
    if unused := [reader for reader in readers if reader.kind == "funding" and reader not in selection.funding]:
        selection.notes.append(
            f"Passed over as funding rates, but not of {selection.symbol} here: {file_names(unused)}."
        )
    beside_prices = [r for r in selection.books if isinstance(r, TableReader) and "funding_rate" in r.layout.columns]
    if beside_prices and not selection.funding:
        selection.notes.append("A column of funding rates beside prices is not paid. Give a table of the payments.")
    given = [reader for reader in readers if reader.kind == "funding" or reader.schema == "funding rates"]
    selection.unused_funding = sum(not selection.funding.get(reader) for reader in given + beside_prices)


def funding_of(selection: Selection) -> Funding:
    """Returns one payment for each funding time, however many files tell of it."""
    by_due_ts: dict[int, FundingRate] = {}
    for reader, rates in selection.funding.items():
        for rate in rates:
            rate.add_to(by_due_ts, reader.name)
    rates = [by_due_ts[due_ts] for due_ts in sorted(by_due_ts)]
    marks = np.array([rate.mark_nanos * (abs(rate.due_ts - rate.ts) <= _MAX_MARK_AGE_NS) for rate in rates], np.int64)
    return Funding(np.array(sorted(by_due_ts), np.int64), np.array([rate.rate for rate in rates], np.float64), marks)
