"""Selecting what to read from a survey: one instrument or a future's front month, and its venue."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from leadline.data.config import DataConfig
from leadline.data.futures import front_months, is_spread, root_of
from leadline.data.io.file_names import distinctive_words, listed
from leadline.data.market import BookKey, MarketKind
from leadline.data.survey import Coverage, Survey, total_coverage
from leadline.data.vendors.bars import share_interval
from leadline.data.vendors.reader import FundingRate, Reader
from leadline.runtime.messages import LeadlineError

_MAX_LISTED = 20


@dataclass
class Selection:
    """The books and days to take from each reader. Readers with none are left out."""

    symbol: str
    books: dict[Reader, Survey]
    publisher: str = ""
    trades: dict[Reader, Survey] = field(default_factory=dict)
    quotes: dict[Reader, Survey] = field(default_factory=dict)  # best quotes, to merge into the books
    funding: dict[Reader, list[FundingRate]] = field(default_factory=dict)
    unused_funding: int = 0  # how many files have rates, of which none is paid
    shallow: dict[Reader, Survey] = field(default_factory=dict)  # the same book with fewer levels
    other_symbols: set[str] = field(default_factory=set)  # of the books that were not chosen
    statuses: list[Reader] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @property
    def reader(self) -> Reader:
        """The first reader of `books`. The others have the same schema, so its rules serve for all."""
        return next(iter(self.books))

    @property
    def kind(self) -> MarketKind:
        return "bars" if self.reader.kind == "bars" else "book"

    def keep(self, reason: str, wanted: Callable[[BookKey, int], bool]) -> None:
        """Keep the books and days that are `wanted`, and count the other records as dropped for `reason`."""
        before = self._records
        self.books = filter_surveys(self.books, wanted)
        self.dropped[reason] += before - self._records

    @property
    def _records(self) -> int:
        return sum(coverage.records for survey in self.books.values() for coverage in survey.values())

    def count_records(self, by: Callable[[BookKey], str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for survey in self.books.values():
            for (book, _), coverage in survey.items():
                counts[by(book)] += coverage.records
        return counts


def select_instrument(surveys: dict[Reader, Survey], config: DataConfig, preferred_book: BookKey | None) -> Selection:
    """Select what to read. `preferred_book` names the book to take if there are several and the settings name none."""
    first = next(iter(surveys))
    where = first.name + (f" and {len(surveys) - 1} more" if len(surveys) > 1 else "")
    priced = {reader: survey for reader, survey in surveys.items() if reader.kind in ("book", "bars")}
    if not priced:
        names = {"funding": "funding rates"}
        holds = " and ".join({r.schema if r.kind == "unused" else names.get(r.kind, r.kind): 0 for r in surveys})
        raise LeadlineError(f"{where}: this holds only {holds}, and no book or bars. Give those files too.")
    if not any(priced.values()):
        raise LeadlineError(f"{where}: the file holds no records.")

    selection = Selection("", {reader: survey for reader, survey in priced.items() if survey})
    all_symbols = set(selection.count_records(lambda book: book.symbol))
    _select_symbol(selection, config, preferred_book.symbol if preferred_book else None, where)
    _select_publisher(selection, config.publisher, preferred_book.publisher if preferred_book else "", where)
    symbols = selection.count_records(lambda book: book.symbol)
    selection.other_symbols = all_symbols - set(symbols)
    if len(symbols) > 1 and all(root_of(symbol) == selection.symbol for symbol in symbols):
        _follow_front_month(selection, where)
    _require_lasting_id(selection, config.default_symbol, where)
    _require_one_contract(selection, where)
    selection.shallow = _select_deepest(selection)
    first = selection.reader
    if other := next((reader for reader in selection.books if reader.schema != first.schema), None):
        formats = f"{first.format}, {other.format}"
        raise LeadlineError(f"{first.name} and {other.name} differ in kind ({formats}). Give one kind.")
    selection.statuses = [reader for reader in surveys if reader.kind == "status"]
    if selection.statuses and selection.kind == "bars":
        selection.notes.append(f"Passed over, since bars need no trading status: {file_names(selection.statuses)}.")
    if selection.kind == "bars":
        coverages = {reader: total_coverage(survey) for reader, survey in selection.books.items()}
        share_interval({reader: (whole.first_ts, whole.last_ts) for reader, whole in coverages.items()})
    unused = [reader for reader in surveys if reader.kind == "unused"]
    for holds in dict.fromkeys(reader.schema for reader in unused):
        selection.notes.append(f"Passed over as {holds}: {file_names(r for r in unused if r.schema == holds)}.")
    return selection


def filter_surveys(surveys: Mapping[Reader, Survey], wanted: Callable[[BookKey, int], bool]) -> dict[Reader, Survey]:
    kept = {reader: {key: part for key, part in survey.items() if wanted(*key)} for reader, survey in surveys.items()}
    return {reader: survey for reader, survey in kept.items() if survey}


def file_names(readers: Iterable[Reader]) -> str:
    return listed([Path(reader.name).name for reader in readers])


def _format_counts(counts: Counter[str]) -> str:
    top = counts.most_common(_MAX_LISTED)
    shown = [f"{name if name.isprintable() else repr(name)} ({count:,} records)" for name, count in top]
    return ", ".join(shown) + (f" and {len(counts) - _MAX_LISTED:,} more" if len(counts) > _MAX_LISTED else "")


def _only_choice(symbols: Counter[str], roots: Counter[str], preferred_book: str | None) -> str | None:
    if preferred_book in symbols or preferred_book in roots:
        return preferred_book
    if len(symbols) == 1:
        return next(iter(symbols))
    # Some stocks look like contracts, as KLBN3 and KLBN4 do, but they share their "month".
    several_months = len({symbol.rstrip("0123456789") for symbol in symbols}) > 1
    if len(roots) == 1 and several_months and all(root_of(symbol) or is_spread(symbol) for symbol in symbols):
        return next(iter(roots))
    return None


def is_named(book: BookKey, symbol: str) -> bool:
    """Returns whether a book that goes by its file's name, such as AAPL_quotes, has `symbol` in that name."""
    words = distinctive_words(book.symbol)
    return book.guessed and symbol.upper() in map(str.upper, [*words, "_".join(words)])


def _matching_books(books: set[BookKey], wanted: str) -> set[BookKey]:
    upper = wanted.upper()
    tests: list[Callable[[BookKey], bool]] = [
        lambda book: book.symbol == wanted,
        lambda book: book.symbol.upper() == upper,
        lambda book: book.instrument_id == wanted,
        lambda book: root_of(book.symbol) == upper.removesuffix(".FUT"),
        lambda book: is_named(book, wanted),
    ]
    return next(filter(None, (set(filter(test, books)) for test in tests)), set())


def _select_symbol(selection: Selection, config: DataConfig, preferred_book: str | None, where: str) -> None:
    books = {book for survey in selection.books.values() for book, _ in survey}
    nameless = {book for book in books if book.guessed}
    if len(id_days := _days_of_daily_ids(selection)) == len({day for _, day in id_days}):  # one id a day
        nameless |= {book for book, _ in id_days}
    wanted, given = config.symbol, config.default_symbol
    matches = _matching_books(books, wanted) if wanted else set()
    if given and nameless and wanted in (None, given) and not any(book.guessed for book in matches):
        matches = nameless | _matching_books(books, given)
        if wanted or matches == books:
            selection.keep("other_instrument", lambda book, day: book in matches)
            selection.symbol = given
            return

    symbols = selection.count_records(lambda book: book.symbol)
    roots: Counter[str] = Counter()
    for symbol, records in symbols.items():
        roots[root_of(symbol) or ""] += records
    del roots[""]
    listing = _format_counts(symbols)
    if len(roots) < sum(map(bool, map(root_of, symbols))):
        listing += f". A root follows its front month: {_format_counts(roots)}"
    if given and not (nameless or wanted or _matching_books(books, given)):
        selection.notes.append(f"The data names its instrument, so the default symbol {given} is not used.")
    wanted = wanted or _only_choice(symbols, roots, preferred_book)
    if wanted is None:
        joining = " If the files that name none are one instrument, name it with --default-symbol." if nameless else ""
        raise LeadlineError(f"{where}: several instruments: {listing}. Choose one with --symbol.{joining}")
    if not (matches := _matching_books(books, wanted)):
        naming = f" To give that name to data that has none, use --default-symbol {wanted}." if nameless else ""
        raise LeadlineError(f"{where}: --symbol {wanted} does not name an instrument. There are: {listing}.{naming}")

    names, root = {book.symbol for book in matches}, wanted.upper().removesuffix(".FUT")
    if all(root_of(name) == root for name in names):
        spreads = {symbol for symbol in symbols if is_spread(symbol) and symbol.startswith(root)}
        selection.keep("spread", lambda book, day: book.symbol not in spreads)
        selection.symbol = min(names) if len(names) == 1 else root
    elif len(names) > 1:
        raise LeadlineError(f"{where}: {wanted} stands for {' and '.join(sorted(names))}. Give one of those names.")
    else:
        is_part_of_name = all(book.guessed and book.symbol.upper() != root for book in matches)
        selection.symbol = wanted if is_part_of_name else min(names)
    selection.keep("other_instrument", lambda book, day: book in matches)


def _select_publisher(selection: Selection, wanted: str | None, preferred_book: str, where: str) -> None:
    """Keep one publisher. Each is a venue with a separate book, so they are never merged."""
    publishers = selection.count_records(lambda book: book.publisher)
    del publishers[""]  # a file that names none may belong to any
    wanted = wanted and wanted.lower()
    if wanted is None and preferred_book in publishers:
        wanted = preferred_book
    if wanted is None and len(publishers) > 1:
        wanted = publishers.most_common(1)[0][0]
        selection.notes.append(
            f"Each venue has its own book: {_format_counts(publishers)}. Reading the busiest, {wanted}; "
            "data.publisher picks another."
        )
    selection.publisher = wanted or next(iter(publishers), "")
    if wanted is not None:
        if wanted not in publishers:
            raise LeadlineError(f"{where}: no publisher {wanted}. There are: {_format_counts(publishers) or 'none'}.")
        selection.keep("other_instrument", lambda book, day: book.publisher in (wanted, ""))


def _days_of_daily_ids(selection: Selection) -> set[tuple[BookKey, int]]:
    return {
        key
        for reader, survey in selection.books.items()
        if reader.daily_ids
        for key in survey
        if key[0] in reader.daily_ids
    }


def _require_lasting_id(selection: Selection, default_symbol: str | None, where: str) -> None:
    days = {day for _, day in _days_of_daily_ids(selection)}
    if days and default_symbol:
        selection.symbol = default_symbol
    elif len(days) > 1:
        raise LeadlineError(
            f"{where}: the files give only the id {selection.symbol}, on {len(days)} days, and this venue may number "
            "its instruments anew each day. Put the download's symbology.json beside them. If it is one instrument "
            "throughout, name it with --default-symbol."
        )


def _require_one_contract(selection: Selection, where: str) -> None:
    """Refuses ids that share a symbol and trade at the same time, as the options on one stock do."""
    by_day: dict[int, dict[str, Coverage]] = defaultdict(lambda: defaultdict(Coverage))
    for survey in selection.books.values():
        for (book, day), coverage in survey.items():
            if book.instrument_id:
                by_day[day][book.instrument_id] += coverage
    for by_id in by_day.values():
        ranges = sorted((coverage.first_ts, coverage.last_ts) for coverage in by_id.values())
        if any(later[0] <= earlier[1] for earlier, later in pairwise(ranges)):
            listing = _format_counts(selection.count_records(lambda book: book.instrument_id))
            raise LeadlineError(
                f"{where}: {selection.symbol} stands for several instruments: {listing}. Choose one with --symbol."
            )


def depth_of(reader: Reader) -> float:
    levels = re.search(r"(?<=mbp-)\d+|\d+(?=-level)", reader.schema)
    return math.inf if reader.is_incremental else int(levels[0]) if levels else 0


def _select_deepest(selection: Selection) -> dict[Reader, Survey]:
    """Where one book is given at several depths, keeps the deepest, if that has all the days. Returns the others."""
    if any(reader.kind == "bars" for reader in selection.books):
        return {}
    max_depth = max(map(depth_of, selection.books))
    deepest = {reader: survey for reader, survey in selection.books.items() if depth_of(reader) == max_depth}
    days = {day for survey in deepest.values() for _, day in survey}
    shallow = {reader: survey for reader, survey in selection.books.items() if reader not in deepest}
    if not all(day in days for survey in shallow.values() for _, day in survey):
        return {}
    selection.books = deepest
    return shallow


def _follow_front_month(selection: Selection, where: str) -> None:
    front = front_months(selection.books.values())
    if not front:
        raise LeadlineError(
            f"{where}: the front month follows the previous day's volume, so it takes two days of data. "
            f"Choose a contract with --symbol: {_format_counts(selection.count_records(lambda book: book.symbol))}."
        )
    selection.keep("first_day", lambda book, day: day in front)
    selection.keep("back_month", lambda book, day: book.symbol == front[day])
    contracts = set(front.values())
    selection.notes.append(f"Following the front month of {selection.symbol}, through {len(contracts)} contracts.")
