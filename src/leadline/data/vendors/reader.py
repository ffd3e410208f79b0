"""The interface that every vendor's reader implements, and the operations on chunks of rows that they share."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates, delay_histogram
from leadline.data.io.files import InputFile
from leadline.data.market import BookKey, Ints, Mask, iso
from leadline.runtime.messages import LeadlineError

Rows = dict[str, NDArray[Any]]  # columns of one length
MAX_BOOKS = 2_000_000
MAX_UPDATE_RECORDS = 2_000_000
_RATE_ROUNDING = 1e-6  # some venues' pages show no more digits
RowFilter = Callable[[Rows], Mask]  # marks the rows to keep, by their `ts` and `book`


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values()), ()))


def take(rows: Rows, which: slice | Mask | Ints) -> Rows:
    return {name: column[which] for name, column in rows.items()}


def concat(first: Rows, second: Rows) -> Rows:
    if not row_count(first):
        return second
    return {name: np.concatenate([first[name], column]) for name, column in second.items()}


def lead(column: NDArray[Any], last: int) -> NDArray[Any]:
    """Return each row's next value, and `last` for the final row."""
    return np.concatenate([column[1:], np.array([last], column.dtype)])


def lag(column: NDArray[Any], first: int) -> NDArray[Any]:
    """Return each row's previous value, and `first` for the first row."""
    return np.concatenate([np.array([first], column.dtype), column[:-1]])


def last_of_run(column: Ints) -> Mask:
    """Mark the last row of each run of equal values, which must not be negative."""
    return np.asarray(lead(column, -1) != column)


def places_in_runs(column: Ints) -> Ints:
    """Returns each row's place in its run of equal values, which must not be negative."""
    indices = np.arange(len(column))
    return np.asarray(indices - np.maximum.accumulate(indices * (lag(column, -1) != column)))


class FundingRate(NamedTuple):
    """What was said at `ts` of the funding that is paid at `due_ts`."""

    ts: int
    due_ts: int
    rate: float
    mark_nanos: int  # or 0
    was_paid: bool = False  # rather than announced

    def add_to(self, by_due_ts: dict[int, "FundingRate"], where: str = "") -> None:
        """Keeps for each payment the last word before it. Just after one, a feed may show its time with a new rate."""
        known = by_due_ts.setdefault(self.due_ts, self)
        if self.was_paid and known.was_paid and abs(self.rate - known.rate) > _RATE_ROUNDING:
            raise LeadlineError(
                f"{where}: the funding at {iso(self.due_ts)} has two rates, {known.rate:g} and {self.rate:g}. Give "
                "those of one instrument and venue."
            )
        if (self.ts > self.due_ts, abs(self.ts - self.due_ts)) <= (known.ts > self.due_ts, abs(known.ts - self.due_ts)):
            by_due_ts[self.due_ts] = self


FundingByBook = dict[BookKey, dict[int, FundingRate]]


class Reader(ABC):
    """Reads one file or table, or the few files that only make sense together.

    `scan` and `decode` keep no book, so files can be read in parallel. `updates` holds the vendor's rules.
    """

    kind: Literal["book", "bars", "trades", "quotes", "funding", "definitions", "status", "unused"] = "book"
    schema: str  # readers join into one market only if this is the same; final after `scan`, as `kind` is
    has_trades = False  # if so, a separate file of trades would count them twice
    is_sortable = False  # if so, each row stands alone
    is_in_receive_order = False  # if so, a recorder stamped and wrote each row as it arrived
    is_in_time_order = True  # across all its books, as far as it has been surveyed
    is_aggregated = False  # if so, one of its trades stands for several, and a file of single trades is preferred
    side_files: tuple[InputFile, ...] = ()  # these hold no records, but decide what the records mean
    cache_key = ""  # what else decides how the files are read, besides their names, contents and the settings
    has_sizes = True  # if not, every quoted level is given a size of 1
    samples_at_trades = False  # the table says that its books were only recorded with trades
    rows_are_events = False  # as in Leadline's own tables, so that a repeated book or time is kept
    is_incremental = False  # if so, the book at any time depends on all earlier files
    # If so, no update depends on the rows across a long gap, and `standalone` can mark a row as the end of one.
    forgets_at_gaps = False
    has_receive_times = False  # rather than the exchange's, or times that do not say which they are
    order_key = ""  # what its records' `exchange_order` counts, if they can have one
    gives_exchange_order = False  # set where two streams that share an `order_key` are merged

    def __init__(self, inputs: tuple[InputFile, ...], name: str) -> None:
        self.inputs, self.name = inputs, name
        self.dropped: Counter[str] = Counter()  # by the latest pass
        self.delays: Ints | None = None  # a histogram of the decoded records' feed delays
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.books: list[BookKey] = []
        self.daily_ids: set[BookKey] = set()  # books known only by an id that may mean another the next day
        self.funding: FundingByBook = {}  # found by `scan`
        self._index_of_book: dict[BookKey, int] = {}

    @property
    def format(self) -> str:
        """The name of the format, as shown to the user."""
        return self.schema

    @abstractmethod
    def scan(self) -> Iterator[Rows]:
        """Make a quick pass over every record, and yield `ts`, and `book` as an index into `books`.

        Add `volume` if the file shows what traded, and `ends` if many records make one update.
        """

    @abstractmethod
    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        """Yield the records that `keep` marks, with `ts`, `book` and the columns that `updates` takes.

        Prices are in units of 1e-9, and sizes in units of 10^-size_decimals. No chunk is empty.
        """

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        """Turn the rows of all files of this schema, merged by time, into book updates. Only books need this."""
        raise NotImplementedError

    def best_quotes(self) -> "Reader | None":
        """Returns a reader of the best quotes that lie among a scanned file's depth, if there are any."""
        return None

    def count_delays(self, delays_ns: Ints) -> None:
        self.delays = delay_histogram(delays_ns) + (0 if self.delays is None else self.delays)

    def book_index(self, book: BookKey) -> int:
        """Return the index of `book` in `books`, adding it if it is new."""
        if book not in self._index_of_book:
            if len(self.books) == MAX_BOOKS:
                raise LeadlineError(f"{self.name}: there are more instruments than the limit of {MAX_BOOKS:,}.")
            self._index_of_book[book] = len(self.books)
            self.books.append(book)
        return self._index_of_book[book]


class UnusedFile(Reader):
    """A file that Leadline knows and has no use for. It is passed over, with a note of what it holds."""

    kind = "unused"

    def __init__(self, inputs: tuple[InputFile, ...], holds: str) -> None:
        super().__init__(inputs, str(inputs[0]) if inputs else "The table")
        self.schema = holds  # such as "liquidations" or "funding rates"

    def scan(self) -> Iterator[Rows]:
        return iter(())

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        return iter(())


# Takes a file and its first decompressed bytes. Returns None if the file is in another format.
Opener = Callable[[InputFile, bytes, ReadConfig], Reader | None]


def whole_updates(chunks: Iterable[Rows], mark: Callable[[Rows], Rows], stats: ReadStats) -> Iterator[Rows]:
    """Recut chunks so that each stops at the end of an update.

    `mark` returns more columns, and may look one row ahead. Its `ends` marks the last row of each update.
    """
    pending: Rows = {}
    for chunk in chunks:
        rows = concat(pending, chunk)
        marks = mark(rows)
        cut = _last_end(marks["ends"][:-1])
        pending = take(rows, slice(cut, None))
        require_bounded_update(pending)
        if cut:
            yield take(rows | marks, slice(cut))
    if pending:
        marks = mark(pending)
        cut = _last_end(marks["ends"])
        stats.dropped["unfinished_update"] += int(cut < len(marks["ends"]))
        if cut:
            yield take(pending | marks, slice(cut))


def require_bounded_update(rows: Rows) -> None:
    if row_count(rows) > MAX_UPDATE_RECORDS:
        raise LeadlineError(
            f"One update has more than the limit of {MAX_UPDATE_RECORDS:,} records. Check the time column."
        )


def _last_end(ends: Mask) -> int:
    """Return how many rows there are up to the end of the last update."""
    return len(ends) - int(ends[::-1].argmax()) if ends.any() else 0
