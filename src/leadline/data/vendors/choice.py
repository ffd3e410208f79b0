"""Choosing one instrument among those that the files hold."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from leadline.data.config import DataConfig
from leadline.data.market import BookKey
from leadline.data.vendors.futures import front_months, is_spread, root_of
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.survey import Survey
from leadline.runtime.errors import LeadlineError

_LISTED = 20


@dataclass
class Choice:
    """The books and days to take from each reader. Readers with none are left out."""

    symbol: str
    books: dict[Reader, Survey]
    publisher: str = ""
    trades: dict[Reader, Survey] = field(default_factory=dict)
    dropped: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def keep(self, reason: str, wanted: Callable[[BookKey, int], bool]) -> None:
        before = self.records(lambda book: "").total()
        self.books = _only(self.books, wanted)
        self.dropped[reason] += before - self.records(lambda book: "").total()

    def records(self, by: Callable[[BookKey], str]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for survey in self.books.values():
            for (book, _), extent in survey.items():
                counts[by(book)] += extent.records
        return counts


def choose(surveys: Mapping[Reader, Survey], config: DataConfig, prefer: BookKey | None) -> Choice:
    first = next(iter(surveys))
    where = first.name + (f" and {len(surveys) - 1} more" if len(surveys) > 1 else "")
    priced = {reader: survey for reader, survey in surveys.items() if reader.feed not in ("trades", "definitions")}
    if not priced:
        raise LeadlineError(f"{where}: there are only {first.feed} here, and no book or bars. Give those files too.")
    if not any(priced.values()):
        raise LeadlineError(f"{where}: the file holds no records.")

    choice = Choice("", _only(priced, lambda book, day: True))
    _choose_symbol(choice, config.symbol, prefer.symbol if prefer else None, where)
    _choose_publisher(choice, config.publisher, prefer.publisher if prefer else "", where)
    if len(symbols := choice.records(lambda book: book.symbol)) > 1 and all(map(root_of, symbols)):
        _follow_front_month(choice, where)
    first = next(iter(choice.books))
    for other in choice.books:
        if (other.feed, other.schema) != (first.feed, first.schema):
            raise LeadlineError(
                f"{first.name} and {other.name} differ in kind ({first.format}, {other.format}). Give one kind."
            )
    _choose_trades(choice, {reader: survey for reader, survey in surveys.items() if reader.feed == "trades"})
    return choice


def _only(surveys: Mapping[Reader, Survey], wanted: Callable[[BookKey, int], bool]) -> dict[Reader, Survey]:
    kept = {
        reader: {place: own for place, own in survey.items() if wanted(*place)} for reader, survey in surveys.items()
    }
    return {reader: survey for reader, survey in kept.items() if survey}


def _listing(counts: Counter[str]) -> str:
    shown = [
        f"{name if name.isprintable() else repr(name)} ({count:,} records)"
        for name, count in counts.most_common(_LISTED)
    ]
    return ", ".join(shown) + (f" and {len(counts) - _LISTED:,} more" if len(counts) > _LISTED else "")


def _obvious_symbol(symbols: Counter[str], roots: Counter[str], prefer: str | None) -> str | None:
    if prefer in symbols or prefer in roots:
        return prefer
    if len(symbols) == 1:
        return next(iter(symbols))
    # Some stocks look like contracts, as KLBN3 and KLBN4 do, but they share their "month".
    several_months = len({symbol.rstrip("0123456789") for symbol in symbols}) > 1
    if len(roots) == 1 and several_months and all(root_of(symbol) or is_spread(symbol) for symbol in symbols):
        return next(iter(roots))
    return None


def _choose_symbol(choice: Choice, wanted: str | None, prefer: str | None, where: str) -> None:
    books = {book for survey in choice.books.values() for book, _ in survey}
    symbols = choice.records(lambda book: book.symbol)
    roots = choice.records(lambda book: root_of(book.symbol) or "")
    del roots[""]
    names_one = (wanted or "").upper().removesuffix(".FUT") in {*map(str.upper, symbols), *roots}
    if all(book.guessed for book in books) and not names_one and (len(symbols) == 1 or not roots):
        choice.symbol = wanted or min(symbols)
        if len(symbols) > 1:
            choice.notes.append(f"These files name no instrument, and are read as one: {_listing(symbols)}.")
        return

    wanted = wanted or _obvious_symbol(symbols, roots, prefer)
    listing = _listing(symbols)
    if len(roots) < sum(map(bool, map(root_of, symbols))):
        listing += f". A root follows its front month: {_listing(roots)}"
    if wanted is None:
        raise LeadlineError(f"{where}: several instruments: {listing}. Choose one with --symbol.")

    upper = wanted.upper()
    tests: list[Callable[[BookKey], bool]] = [
        lambda book: book.symbol == wanted,
        lambda book: book.symbol.upper() == upper,
        lambda book: book.instrument_id == wanted,
    ]
    found = next((own for test in tests if (own := set(filter(test, books)))), set())
    if len(names := {book.symbol for book in found}) > 1:
        raise LeadlineError(f"{where}: {wanted} stands for {' and '.join(sorted(names))}. Give one of those names.")
    root = upper.removesuffix(".FUT")
    if not found and root in roots:
        found = {book for book in books if root_of(book.symbol) == root}
        names = {book.symbol for book in found}
        choice.keep("spread", lambda book, day: not (is_spread(book.symbol) and book.symbol.startswith(root)))
    if not found:
        raise LeadlineError(f"{where}: --symbol {wanted} does not name an instrument. There are: {listing}.")
    choice.keep("other_instrument", lambda book, day: book in found)
    choice.symbol = names.pop() if len(names) == 1 else root


def _choose_publisher(choice: Choice, wanted: str | None, prefer: str, where: str) -> None:
    """Each publisher is a venue with a book of its own, so they are never merged."""
    publishers = choice.records(lambda book: book.publisher)
    del publishers[""]  # a file that names none may belong to any
    if wanted is None and prefer in publishers:
        wanted = prefer
    if wanted is None and len(publishers) > 1:
        wanted = publishers.most_common(1)[0][0]
        choice.notes.append(
            f"Publishers: {_listing(publishers)}. Reading the busiest, {wanted}; data.publisher picks another."
        )
    choice.publisher = wanted or next(iter(publishers), "")
    if wanted is not None:
        if wanted not in publishers:
            raise LeadlineError(f"{where}: no publisher {wanted}. There are: {_listing(publishers) or 'none'}.")
        choice.keep("other_instrument", lambda book, day: book.publisher in (wanted, ""))


def _follow_front_month(choice: Choice, where: str) -> None:
    front = front_months(item for survey in choice.books.values() for item in survey.items())
    if not front:
        raise LeadlineError(
            f"{where}: the front month follows the previous day's volume, so it takes two days of data. "
            f"Choose a contract with --symbol: {_listing(choice.records(lambda book: book.symbol))}."
        )
    choice.keep("first_day", lambda book, day: day in front)
    choice.keep("back_month", lambda book, day: book.symbol == front[day])
    choice.notes.append(f"Following the front month of {choice.symbol}, through {len(set(front.values()))} contracts.")


def _choose_trades(choice: Choice, surveys: Mapping[Reader, Survey]) -> None:
    if not surveys:
        return
    if any(reader.has_trades or reader.feed == "bars" for reader in choice.books):
        choice.notes.append("The files of trades were not needed: the other files hold what traded.")
        return
    places = {(book.symbol, day) for survey in choice.books.values() for book, day in survey}
    days = {day for _, day in places}
    publishers = set(choice.records(lambda book: book.publisher))

    def belongs(book: BookKey, day: int) -> bool:
        named = (book.symbol, day) in places or (day in days and (book.guessed or book.symbol == choice.symbol))
        return named and (book.publisher in publishers or "" in (book.publisher, *publishers))

    choice.trades = _only(surveys, belongs)
    if not choice.trades:
        raise LeadlineError(
            f"{next(iter(surveys)).name}: it has no trades of {choice.symbol} on the days of the book. "
            "Give the matching trades, or none. If the book names no instrument, give --symbol."
        )
