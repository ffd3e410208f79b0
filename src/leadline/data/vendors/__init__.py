"""A reader per kind of file, and recognising which one a file needs by its content."""

from leadline.data.config import ReadConfig
from leadline.data.io.arrow import ArrowTable, is_table
from leadline.data.io.inputs import InputFile, find_files
from leadline.data.io.lines import require_short_lines
from leadline.data.io.text import TextFile
from leadline.data.vendors import dbn, lobster, streams, tables
from leadline.data.vendors.reader import Reader
from leadline.runtime.errors import LeadlineError

_TEXT_TABLES = None, "csv", "tardis"


def open_readers(source: object, config: ReadConfig) -> list[Reader]:
    if is_table(source):
        return [tables.open_table(ArrowTable.in_memory(source), config)]
    opened = [_open(own, config) for own in find_files(source)]
    halves = [own for own in opened if isinstance(own, TextFile)]
    return [*(own for own in opened if isinstance(own, Reader)), *lobster.pair_up(halves, config.data)]


def _open(source: InputFile, config: ReadConfig) -> Reader | TextFile:
    """A text file is half of a LOBSTER pair."""
    head, wanted = source.head(), config.data.format
    if not head.strip():
        raise LeadlineError(f"{source}: the file is empty.")
    if wanted in (None, "dbn") and dbn.recognises(head):
        return dbn.open_dbn(source)
    if wanted in (None, "parquet", "tardis") and head.startswith(b"PAR1"):
        return tables.open_table(ArrowTable.parquet(source), config)
    if (venue := streams.venue_of(head)) and wanted in (None, venue.lower()):
        return streams.StreamReader(source, venue)
    if wanted in _TEXT_TABLES and (table := tables.find_text_table(source, head, config)):
        return tables.open_table(table, config)
    if wanted in (None, "lobster") and (half := lobster.open_half(source, config.data)):
        return half

    require_short_lines(source)
    if wanted not in _TEXT_TABLES:
        raise LeadlineError(f"{source}: not in the format {wanted}. Leave --format out to have it recognised.")
    if ".frag" in source.name:
        raise LeadlineError(f"{source}: unknown format. A DBN fragment has no header to say what it holds.")
    if table := tables.any_text_table(source, head, config):
        return tables.open_table(table, config)  # which says what the table lacks
    raise LeadlineError(
        f"{source}: unknown format. Leadline reads Databento, LOBSTER, Tardis, Binance and Bybit files, and CSV or "
        "Parquet tables of levels or of bars."
    )
