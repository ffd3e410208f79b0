"""Opening what the user points at: recognising each file's format by its content."""

from collections.abc import Callable

from leadline.data.config import ReadConfig
from leadline.data.io.files import InputFile, find_files
from leadline.data.io.row_block import ArrowTable, is_table
from leadline.data.io.text import line_blocks
from leadline.data.vendors import FEEDS, bars, columns, databento, databento_tables, lobster, tables, tardis
from leadline.data.vendors.reader import Reader
from leadline.runtime.messages import LeadlineError

_TABLE_READERS: dict[columns.Content, Callable[[tables.Table, columns.Layout, ReadConfig], Reader]] = {
    "diffs": tardis.IncrementalL2Reader,
    "bars": bars.BarTableReader,
    "trades": tables.TradeTableReader,
}


def _open_table(table: tables.Table, config: ReadConfig) -> Reader:
    layout = columns.find_layout(table.header, config.columns, table)
    return databento_tables.open_export(table, layout, config) or _TABLE_READERS[layout.content](table, layout, config)


def _open_parquet(source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    return _open_table(ArrowTable.parquet(source), config) if head.startswith(b"PAR1") else None


def _open_json_export(source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    table = databento_tables.json_table(source, head)
    return _open_table(table, config) if table else None


def _open_csv(source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    table = tables.find_known_csv(source, head, config)
    return _open_table(table, config) if table else None


# Each opener, with the values of --format that allow it. They are tried in order until one does not return None.
_OPENERS: dict[Callable[[InputFile, bytes, ReadConfig], Reader | lobster.Half | None], tuple[str, ...]] = {
    databento.open_dbn: ("dbn",),
    _open_json_export: ("json",),
    _open_parquet: ("parquet", "tardis"),
    **{opener: (name,) for name, opener in FEEDS.items()},
    _open_csv: ("csv", "tardis"),
    lobster.open_half: ("lobster",),
}


def open_readers(source: object, config: ReadConfig) -> list[Reader]:
    """Return a reader for each file, LOBSTER pair or in-memory table that `source` names."""
    if is_table(source):
        return [_open_table(ArrowTable.in_memory(source), config)]
    opened = [_open_file(file, config) for file in find_files(source)]
    halves = [item for item in opened if isinstance(item, lobster.Half)]
    return [*(item for item in opened if isinstance(item, Reader)), *lobster.pair_up(halves, config)]


def _open_file(source: InputFile, config: ReadConfig) -> Reader | lobster.Half:
    head, required = source.head(), config.data.format
    if not head.strip():
        raise LeadlineError(f"{source}: the file is empty.")
    for opener, formats in _OPENERS.items():
        if required in (None, *formats) and (opened := opener(source, head, config)):
            return opened

    next(line_blocks(source, lambda line, line_before: False), None)  # raises if a line is too long to recognise
    if required not in (None, *_OPENERS[_open_csv]):
        raise LeadlineError(f"{source}: not in the format {required}. Leave --format out to have it recognised.")
    if ".frag" in source.name:
        raise LeadlineError(f"{source}: unknown format. A DBN fragment has no header to say what it holds.")
    if table := tables.find_any_csv(source, head, config):
        return _open_table(table, config)  # raises with what the table lacks
    raise LeadlineError(
        f"{source}: unknown format. Leadline reads Databento, LOBSTER, Tardis, Binance and Bybit files, and CSV or "
        "Parquet tables of levels or of bars."
    )
