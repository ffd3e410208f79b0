"""Selecting what to read from a survey: one instrument or a future's front month, its venue and its trades."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from leadline.data.cme import UNITS_OF_UNCLEAR_SCALE, cme_multiplier, looks_like_future
from leadline.data.config import DataConfig
from leadline.data.events import ReadStats
from leadline.data.futures import contract_of, front_months, is_spread, root_of
from leadline.data.grid import DEFAULT, FROM_CME, FROM_DEFINITION, FROM_SETTINGS, INFERRED
from leadline.data.io.file_names import distinctive_words, listed
from leadline.data.market import MISSING, NANO, UNKNOWN_MULTIPLIER, BookKey, Instrument, MarketKind, to_nanos
from leadline.data.survey import Coverage, Survey, total_coverage
from leadline.data.vendors.bars import share_interval
from leadline.data.vendors.databento import Definition, DefinitionReader
from leadline.data.vendors.reader import Reader
from leadline.runtime.messages import LeadlineError

_MAX_LISTED = 20


@dataclass
class Selection:
    """The books and days to take from each reader. Readers with none are left out."""

    symbol: str
    books: dict[Reader, Survey]
    publisher: str = ""
    trades: dict[Reader, Survey] = field(default_factory=dict)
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
        self.books = _filter_surveys(self.books, wanted)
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
        holds = " and ".join({reader.schema if reader.kind == "unused" else reader.kind: 0 for reader in surveys})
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
    _select_deepest(selection)
    first = selection.reader
    if other := next((reader for reader in selection.books if reader.schema != first.schema), None):
        formats = f"{first.format}, {other.format}"
        raise LeadlineError(f"{first.name} and {other.name} differ in kind ({formats}). Give one kind.")
    selection.statuses = [reader for reader in surveys if reader.kind == "status"]
    if selection.statuses and selection.kind == "bars":
        selection.notes.append(f"Passed over, since bars need no trading status: {_file_names(selection.statuses)}.")
    if selection.kind == "bars":
        coverages = {reader: total_coverage(survey) for reader, survey in selection.books.items()}
        share_interval({reader: (whole.first_ts, whole.last_ts) for reader, whole in coverages.items()})
    unused = [reader for reader in surveys if reader.kind == "unused"]
    for holds in dict.fromkeys(reader.schema for reader in unused):
        selection.notes.append(f"Passed over as {holds}: {_file_names(r for r in unused if r.schema == holds)}.")
    trades = {reader: survey for reader, survey in surveys.items() if reader.kind == "trades"}
    _select_trades(selection, trades, config.default_symbol)
    return selection


def _filter_surveys(surveys: Mapping[Reader, Survey], wanted: Callable[[BookKey, int], bool]) -> dict[Reader, Survey]:
    kept = {reader: {key: part for key, part in survey.items() if wanted(*key)} for reader, survey in surveys.items()}
    return {reader: survey for reader, survey in kept.items() if survey}


def _file_names(readers: Iterable[Reader]) -> str:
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


def _is_named(book: BookKey, symbol: str) -> bool:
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
        lambda book: _is_named(book, wanted),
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


def _select_deepest(selection: Selection) -> None:
    """Where one book is given at several depths, keeps the deepest, if that has all the days."""

    def depth(reader: Reader) -> float:
        levels = re.search(r"(?<=mbp-)\d+|\d+(?=-level)", reader.schema)
        return math.inf if reader.is_incremental else int(levels[0]) if levels else 0

    if any(reader.kind == "bars" for reader in selection.books):
        return
    max_depth = max(map(depth, selection.books))
    deepest = {reader: survey for reader, survey in selection.books.items() if depth(reader) == max_depth}
    days = {day for survey in deepest.values() for _, day in survey}
    shallow = [reader for reader in selection.books if reader not in deepest]
    if shallow and all(day in days for reader in shallow for _, day in selection.books[reader]):
        selection.books = deepest
        selection.notes.append(f"Passed over as the same book with fewer levels: {_file_names(shallow)}.")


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


def _select_trades(selection: Selection, surveys: Mapping[Reader, Survey], default_symbol: str | None) -> None:
    """Chooses the trades of the selected books. Trades that name no instrument go by their file's name."""
    if not surveys:
        return
    if any(reader.has_trades or reader.kind == "bars" for reader in selection.books):
        selection.notes.append("The files of trades were not needed: the other files hold what traded.")
        return
    symbol_days = {(book.symbol, day) for survey in selection.books.values() for book, day in survey}
    days = {day for _, day in symbol_days}
    publishers = set(selection.count_records(lambda book: book.publisher))
    book_files = {reader.inputs[0].symbol for reader in selection.books if reader.inputs}

    def is_of_instrument(book: BookKey) -> bool:
        if not book.guessed:
            return book.symbol == selection.symbol
        if _is_named(book, selection.symbol) or _is_named(book, root_of(selection.symbol) or selection.symbol):
            return True
        if not selection.other_symbols and (book.symbol in book_files or not distinctive_words(book.symbol)):
            return True
        return default_symbol == selection.symbol and book.symbol not in selection.other_symbols

    def belongs(book: BookKey, day: int) -> bool:
        named = (book.symbol, day) in symbol_days or (day in days and is_of_instrument(book))
        return named and (book.publisher in publishers or "" in (book.publisher, *publishers))

    matching = _filter_surveys(surveys, belongs)
    if not matching:
        raise LeadlineError(
            f"{next(iter(surveys)).name}: it has no trades of {selection.symbol} on the days of the book. Give the "
            "matching trades, or none. If the book or the trades name no instrument, give --default-symbol."
        )
    # An aggregated trade repeats single ones, so it serves only on days that have none of those.
    single = {reader: survey for reader, survey in matching.items() if not reader.is_aggregated}
    aggregated = {reader: survey for reader, survey in matching.items() if reader.is_aggregated}
    covered = {day for survey in single.values() for _, day in survey}
    selection.trades = single | _filter_surveys(aggregated, lambda book, day: day not in covered)
    if unused := [reader for reader in surveys if reader not in selection.trades]:
        selection.notes.append(f"Passed over as repeats, or as trades of another book or day: {_file_names(unused)}.")


def known_instrument(readers: list[Reader], selection: Selection, config: DataConfig, stats: ReadStats) -> Instrument:
    """Return the instrument as the settings give it, or else the definitions. A tick or a lot that neither has is 0."""
    books = {book for survey in selection.books.values() for book, _ in survey}
    symbols = {selection.symbol, *(book.symbol for book in books)}
    # Ids are reused, so they match only where the data has no contract's name.
    ids = {book.instrument_id for book in books if book.symbol == book.instrument_id or contract_of(book)[1]}
    sources = [reader for reader in readers if isinstance(reader, DefinitionReader)]
    rows = {row for reader in sources for row in reader.read() if row.symbol in symbols or row.instrument_id in ids}
    if sources and not rows:
        stats.warnings.append(f"The definitions hold nothing on {selection.symbol}, so they were not used.")

    defined_tick = math.gcd(*(row.tick_nanos for row in rows if 0 < row.tick_nanos < MISSING))
    multiplier, origin = _multiplier(rows, books, selection, config)
    tick = to_nanos(config.tick_size) if config.tick_size else defined_tick
    lot = to_nanos(config.lot_size) if config.lot_size else 0
    origins = {
        "tick_size": FROM_SETTINGS if config.tick_size else FROM_DEFINITION if defined_tick else INFERRED,
        "lot_size": FROM_SETTINGS if lot else INFERRED,
        "multiplier": origin,
    }
    return Instrument(selection.symbol, tick, lot, multiplier, origins, selection.publisher)


def _multiplier(
    rows: set[Definition], books: set[BookKey], selection: Selection, config: DataConfig
) -> tuple[float, str]:
    """Returns the money that a point of price is worth, and where that comes from."""
    if config.multiplier:
        return config.multiplier, FROM_SETTINGS
    clear = (row for row in rows if 0 < row.quantity_nanos < MISSING and row.unit not in UNITS_OF_UNCLEAR_SCALE)
    defined = sorted({row.quantity_nanos / NANO for row in clear})
    if len(defined) > 1:
        raise LeadlineError(f"The definitions give {selection.symbol} multipliers {defined}. Set data.multiplier.")
    symbols = {selection.symbol, *(book.symbol for book in books), *(row.symbol for row in rows)}
    listed = next(filter(None, (cme_multiplier(symbol, selection.publisher) for symbol in sorted(symbols))), None)
    # Without its unit, a quantity of a hundred times the multiplier is one that is quoted in cents or percent.
    if defined and not (listed and math.isclose(defined[0], 100 * listed)):
        return defined[0], FROM_DEFINITION
    if listed:
        return listed, FROM_CME
    first_ts = total_coverage(*selection.books.values()).first_ts
    is_future = selection.publisher == "1" or any(looks_like_future(symbol, first_ts) for symbol in symbols)
    return 1.0, UNKNOWN_MULTIPLIER if is_future else DEFAULT
