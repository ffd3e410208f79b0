"""What is known of the selected instrument before its events are read: from settings, definitions or its symbol."""

import math

from leadline.data.cme import (
    PRO_RATA_ALGORITHMS,
    UNITS_OF_UNCLEAR_SCALE,
    cme_multiplier,
    looks_like_future,
    shares_trades_by_size,
)
from leadline.data.config import DataConfig
from leadline.data.crypto import crypto_contract
from leadline.data.events import ReadStats
from leadline.data.futures import contract_of
from leadline.data.grid import DEFAULT, FROM_CME, FROM_DEFINITION, FROM_SETTINGS, FROM_VENUE, INFERRED
from leadline.data.market import MISSING, NANO, UNKNOWN_MULTIPLIER, BookKey, Instrument, to_nanos
from leadline.data.selection import Selection
from leadline.data.survey import total_coverage
from leadline.data.vendors.databento import Definition, DefinitionReader
from leadline.data.vendors.reader import Reader
from leadline.runtime.messages import LeadlineError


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
    formats = (reader.format for reader in selection.books)
    crypto = crypto_contract(selection.symbol, " ".join([selection.publisher, *formats]))
    multiplier, origin = _multiplier(rows, books, selection, config)
    if crypto and origin in (DEFAULT, UNKNOWN_MULTIPLIER):
        multiplier, origin = (crypto.size, FROM_VENUE) if crypto.size else (1.0, UNKNOWN_MULTIPLIER)
    tick = to_nanos(config.tick_size) if config.tick_size else defined_tick
    lot = to_nanos(config.lot_size) if config.lot_size else 0
    origins = {
        "tick_size": FROM_SETTINGS if config.tick_size else FROM_DEFINITION if defined_tick else INFERRED,
        "lot_size": FROM_SETTINGS if lot else INFERRED,
        "multiplier": origin,
    }
    algorithms = {row.match_algorithm for row in rows} - {"", " "}
    is_pro_rata = any(shares_trades_by_size(symbol, selection.publisher) for symbol in symbols)
    return Instrument(
        selection.symbol,
        tick,
        lot,
        multiplier,
        origins,
        selection.publisher,
        is_inverse=bool(crypto and crypto.is_inverse) or any(row.is_inverse for row in rows),
        is_pro_rata=bool(algorithms & PRO_RATA_ALGORITHMS) if algorithms else is_pro_rata,
    )


def _multiplier(
    rows: set[Definition], books: set[BookKey], selection: Selection, config: DataConfig
) -> tuple[float, str]:
    """Returns the money that a point of price is worth, and where that comes from."""
    if config.multiplier:
        return config.multiplier, FROM_SETTINGS
    sized = (row for row in rows if 0 < row.quantity_nanos < MISSING)
    clear = (row for row in sized if row.is_inverse or row.unit not in UNITS_OF_UNCLEAR_SCALE)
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
