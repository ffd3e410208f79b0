"""What every reader offers.

A reader only decodes, so files can be read side by side. What a record does to the book is up to its feed, which
takes the rows of all files in the order of time.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator

from leadline.data.io.inputs import InputFile
from leadline.data.market import BookKey, Ints, Mask
from leadline.data.stats import histogram
from leadline.data.vendors.rows import Rows
from leadline.runtime.errors import LeadlineError

MAX_BOOKS = 2_000_000

Keep = Callable[[Rows], Mask]  # from `ts` and `book`, which rows are wanted


class SizeOverflowError(Exception):
    """A size does not fit in 64 bits with this many decimals."""


class Reader(ABC):
    """One file or table, or the few files that only make sense together."""

    feed: str  # records, lobster, diffs, bars, trades or definitions
    schema: str  # readers join into one market only if this is the same; final after the survey
    has_trades = False  # in which case a separate file of trades would count them twice

    def __init__(self, inputs: tuple[InputFile, ...], name: str) -> None:
        self.inputs, self.name = inputs, name
        self.dropped: Counter[str] = Counter()  # by the latest pass
        self.delays: Ints | None = None  # a histogram of the wanted records' feed delays
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.books: list[BookKey] = []
        self._numbers: dict[BookKey, int] = {}

    @property
    @abstractmethod
    def format(self) -> str:
        """As shown to the user."""

    @abstractmethod
    def identities(self) -> Iterator[Rows]:
        """A quick pass over every record: `ts`, and `book` as an index into `books`.

        It adds `volume` if it knows what traded, and `ends` if many records make one update.
        """

    @abstractmethod
    def rows(self, keep: Keep, size_decimals: int) -> Iterator[Rows]:
        """The wanted records, with `ts`, `book` and the columns that the feed takes. No chunk is empty.

        Prices are in units of 1e-9, and sizes in units of 10^-size_decimals.
        """

    def count_delays(self, delays_ns: Ints) -> None:
        self.delays = histogram(delays_ns) + (0 if self.delays is None else self.delays)

    def number(self, book: BookKey) -> int:
        if book not in self._numbers:
            if len(self.books) == MAX_BOOKS:
                raise LeadlineError(f"{self.name}: there are more instruments than the limit of {MAX_BOOKS:,}.")
            self._numbers[book] = len(self.books)
            self.books.append(book)
        return self._numbers[book]
