"""Instrument definitions, which supply a tick size and a multiplier."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from leadline.data.config import DataConfig
from leadline.data.grid import DEFAULT, DEFINED, GIVEN, INFERRED, Known
from leadline.data.io.inputs import InputFile
from leadline.data.market import MISSING, NANO, to_nanos
from leadline.data.stats import ReadStats
from leadline.data.vendors.choice import Choice
from leadline.data.vendors.futures import contract_of
from leadline.data.vendors.reader import Keep, Reader
from leadline.data.vendors.rows import Rows
from leadline.runtime.errors import LeadlineError


class Definition(NamedTuple):
    symbol: str
    instrument_id: str
    tick_nanos: int
    # From `unit_of_measure_qty`. Despite its name, `contract_multiplier` counts delivery periods.
    multiplier_nanos: int


class Definitions(Reader):
    """Holds no prices, so it has no rows."""

    feed = schema = "definitions"

    def __init__(self, inputs: tuple[InputFile, ...], read: Callable[[], Iterator[Definition]]) -> None:
        super().__init__(inputs, str(inputs[0]) if inputs else "The table")
        self.read = read

    @property
    def format(self) -> str:
        return "Databento definitions"

    def identities(self) -> Iterator[Rows]:
        return iter(())

    def rows(self, keep: Keep, size_decimals: int) -> Iterator[Rows]:
        return iter(())


def known_facts(readers: Sequence[Reader], choice: Choice, config: DataConfig, stats: ReadStats) -> Known:
    """A setting wins over a definition."""
    books = {book for survey in choice.books.values() for book, _ in survey}
    symbols = {choice.symbol, *(book.symbol for book in books)}
    # Ids are reused, so they match only where the data has no contract's name.
    ids = {book.instrument_id for book in books if book.symbol == book.instrument_id or contract_of(book)[1]}
    sources = [reader for reader in readers if isinstance(reader, Definitions)]
    own = {row for reader in sources for row in reader.read() if row.symbol in symbols or row.instrument_id in ids}
    if sources and not own:
        stats.warnings.append(f"The definitions hold nothing on {choice.symbol}, so they were not used.")

    defined_tick = math.gcd(*(row.tick_nanos for row in own if 0 < row.tick_nanos < MISSING))
    multipliers = sorted({row.multiplier_nanos / NANO for row in own if 0 < row.multiplier_nanos < MISSING})
    if len(multipliers) > 1 and not config.multiplier:
        raise LeadlineError(f"The definitions give {choice.symbol} the multipliers {multipliers}. Set data.multiplier.")
    return Known(
        to_nanos(config.tick_size) if config.tick_size else defined_tick,
        GIVEN if config.tick_size else DEFINED if defined_tick else INFERRED,
        to_nanos(config.lot_size) if config.lot_size else 0,
        config.multiplier or (multipliers[0] if multipliers else 1.0),
        GIVEN if config.multiplier else DEFINED if multipliers else DEFAULT,
    )
