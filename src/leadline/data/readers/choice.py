"""Choosing one instrument among those that the files hold, and putting its files in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import add

from leadline.data.config import DataConfig
from leadline.data.readers.reader import Book, Reader
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_LISTED = 20


@dataclass(frozen=True)
class Choice:
    symbol: str
    books: frozenset[Book]
    readers: list[Reader]
    other_records: int


def choose(readers: Sequence[Reader], config: DataConfig, prefer: str | None) -> Choice:
    surveys = {reader: reader.survey() for reader in readers}
    records: Counter[Book] = Counter()
    for survey in surveys.values():
        records.update({book: extent.records for book, extent in survey.items()})
    where = str(readers[0].paths[0]) + (f" and {len(readers) - 1} more" if len(readers) > 1 else "")
    if not records:
        raise LeadlineError(f"{where}: the file holds no records.")

    books = _of_one_publisher(_of_one_symbol(records, config.symbol, prefer, where), config.publisher, where)
    extents = {
        reader: reduce(add, own)
        for reader, survey in surveys.items()
        if (own := [extent for book, extent in survey.items() if book in books])
    }
    ordered = sorted(extents, key=lambda reader: (extents[reader].first_ts, extents[reader].last_ts))
    for earlier, later in pairwise(ordered):
        pair = f"{earlier.paths[0]} and {later.paths[0]}"
        if earlier.schema != later.schema:
            raise LeadlineError(
                f"{pair} hold different kinds of data ({earlier.format}, {later.format}). Give one kind."
            )
        if extents[later].first_ts < extents[earlier].last_ts:
            raise LeadlineError(f"{pair} overlap in time. Give files that follow one another.")
    return Choice(next(iter(books)).symbol, frozenset(books), ordered, records.total() - sum(books.values()))


def _of_one_symbol(records: Mapping[Book, int], wanted: str | None, prefer: str | None, where: str) -> dict[Book, int]:
    by_symbol: Counter[str] = Counter()
    for book, count in records.items():
        by_symbol[book.symbol] += count
    listing = ", ".join(f"{symbol} ({count:,} records)" for symbol, count in by_symbol.most_common(_LISTED))
    if len(by_symbol) > _LISTED:
        listing += f" and {len(by_symbol) - _LISTED:,} more"

    wanted = wanted or (prefer if prefer in by_symbol else None)
    if wanted is None:
        if len(by_symbol) > 1:
            raise LeadlineError(f"{where}: several instruments: {listing}. Choose one with --symbol.")
        return dict(records)
    for name_of in (lambda book: book.symbol, lambda book: book.symbol.upper(), lambda book: str(book.instrument_id)):
        for name in (wanted, wanted.upper()):
            found = {book: count for book, count in records.items() if name_of(book) == name}
            if len({book.symbol for book in found}) == 1:
                return found
    raise LeadlineError(f"{where}: --symbol {wanted} does not name one instrument. There are: {listing}.")


def _of_one_publisher(records: Mapping[Book, int], wanted: int | None, where: str) -> dict[Book, int]:
    """Each publisher is a venue with a book of its own, so they are never merged."""
    by_publisher: Counter[int | None] = Counter()
    for book, count in records.items():
        by_publisher[book.publisher] += count
    listing = ", ".join(f"{publisher} ({count:,} records)" for publisher, count in by_publisher.most_common())
    if wanted is None:
        wanted = by_publisher.most_common(1)[0][0]
        if len(by_publisher) > 1:
            note(f"Publishers: {listing}. Reading the busiest, {wanted}; --set data.publisher=N picks another.")
    elif wanted not in by_publisher:
        raise LeadlineError(f"{where}: no publisher {wanted}. There are: {listing}.")
    return {book: count for book, count in records.items() if book.publisher == wanted}
