"""Opening what the user points at: recognising each file's format by its content."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from leadline.data.config import ReadConfig
from leadline.data.io.file_names import distinctive_names, distinctive_words, listed
from leadline.data.io.files import InputFile, find_files
from leadline.data.io.row_block import ArrowTable, is_table
from leadline.data.io.text import DELIMITERS, CsvFile, first_lines, line_blocks, normalise_name
from leadline.data.vendors import FEEDS, bars, columns, databento, databento_tables, levels, lobster, tables, tardis
from leadline.data.vendors.databento_json import json_table
from leadline.data.vendors.funding import FundingTableReader
from leadline.data.vendors.reader import Reader, UnusedFile
from leadline.data.vendors.unread import unread_note
from leadline.data.vendors.vendor_tables import describe, is_known_record
from leadline.runtime.messages import LeadlineError, note

_TABLE_READERS: dict[columns.Content, Callable[[tables.Table, columns.Layout, ReadConfig], Reader]] = {
    "levels": levels.LevelTableReader,
    "diffs": tardis.IncrementalL2Reader,
    "bars": bars.BarTableReader,
    "trades": tables.TradeTableReader,
    "funding": FundingTableReader,
}
# What downloads put beside the data. A ticker may have such a name too, so the file's top decides.
_SIDE_FILE = re.compile(
    r"(?i)(condition|manifest|meta|metadata|symbology)\.(json|csv)|.*readme.*|licen[cs]e.*|.*\.(md|checksum)|dat_.*\.txt"
)
_NUMBER = r"[-+]?[\d.,]+([eE][-+]?\d+)?"


def _parquet(source: InputFile, head: bytes, config: ReadConfig) -> ArrowTable | None:
    return ArrowTable.parquet(source) if head.startswith(b"PAR1") else None


def _feather(source: InputFile, head: bytes, config: ReadConfig) -> ArrowTable | None:
    return ArrowTable.feather(source) if head.startswith(b"ARROW1") else None


def _json_export(source: InputFile, head: bytes, config: ReadConfig) -> ArrowTable | None:
    return json_table(source, head)


def _csv(source: InputFile, head: bytes, config: ReadConfig) -> CsvFile | None:
    """Opens a table whose header or first record Leadline knows, or else one that the user's mapping fits."""
    mapped = [(role, column.strip()) for role, column in config.columns.mapped()]
    names = {normalise_name(column) for _, column in mapped if not column.isdecimal()}
    indices = [(role, int(column) - 1) for role, column in mapped if column.isdecimal()]
    prices = [index for role, index in indices if role.endswith("price") or role in columns.BAR_PRICES]

    has_other_header = False  # if so, the records below it are no vendor's, whatever their shape

    def is_wide_enough(cells: list[str]) -> bool:
        return len(cells) > max([2, *(index for _, index in indices)])

    def is_header(cells: list[str]) -> bool:
        if cells and cells[0].startswith(("{", "[")):
            return False
        if names and is_wide_enough(cells) and names <= set(map(normalise_name, cells)):
            return True
        return columns.looks_like_header(cells, source.name)

    def is_record(cells: list[str]) -> bool:
        nonlocal has_other_header
        if not prices:
            is_known = is_known_record(cells, is_below_header=has_other_header)
            has_other_header |= sum(bool(re.match(r"[^-\d]", cell)) for cell in cells) > 3
            return is_known
        return not names and is_wide_enough(cells) and any(re.fullmatch(_NUMBER, cells[index]) for index in prices)

    return CsvFile.open(source, head, config.data.decimal, is_header, is_record)


Opened = Reader | lobster.Half | tables.Table
# Each opener, with the values of --format that allow it. They are tried in order until one does not return None.
_OPENERS: dict[Callable[[InputFile, bytes, ReadConfig], Opened | None], tuple[str, ...]] = {
    databento.open_dbn: ("dbn",),
    _parquet: ("parquet", "tardis"),
    _feather: ("feather",),
    _json_export: ("json",),
    **{opener: (name,) for name, opener in FEEDS.items()},
    lobster.open_named_half: ("lobster",),
    _csv: ("csv", "tardis", "binance", "bybit", "okx", "kraken"),
    lobster.open_half: ("lobster",),
}


def open_readers(source: object, config: ReadConfig) -> list[Reader]:
    """Returns a reader for each file, LOBSTER pair or in-memory table that `source` names."""
    items = source if isinstance(source, list | tuple) else [source]
    readers = [reader for item in filter(is_table, items) for reader in _open_table(ArrowTable.in_memory(item), config)]
    if readers and not (source := [item for item in items if not is_table(item)]):
        return readers
    halves, skipped = [], list[str]()
    files = find_files(source, skipped)
    for file in files:
        if len(files) > 1 and _is_side_file(file, config):
            skipped.append(file.name)
        elif isinstance(opened := _open_file(file, config), lobster.Half):
            halves.append(opened)
        else:
            readers += [opened] if isinstance(opened, Reader) else _open_table(opened, config)
    if skipped:
        note(f"Passed over as not market data: {listed(skipped)}.")
    readers += lobster.pair_up(halves, config)
    if not readers:
        raise LeadlineError(f"{files[0].path.parent}: there are no files of data.")
    _name_files([reader for reader in readers if reader.inputs])
    return readers


def _recognise(source: InputFile, head: bytes, config: ReadConfig) -> Opened | None:
    allowed = (opener for opener, formats in _OPENERS.items() if config.data.format in (None, *formats))
    return next((opened for opener in allowed if (opened := opener(source, head, config))), None)


def _is_side_file(source: InputFile, config: ReadConfig) -> bool:
    if not _SIDE_FILE.fullmatch(source.name):
        return False
    opened = _recognise(source, source.head(), config)
    return opened is None or (isinstance(opened, CsvFile) and opened.skipped_lines > 3)  # a read-me may show a table


def _open_file(source: InputFile, config: ReadConfig) -> Opened:
    head, required = source.head(), config.data.format
    if not head.strip():
        raise LeadlineError(f"{source}: the file is empty.")
    if opened := _recognise(source, head, config):
        return opened

    next(line_blocks(source, lambda line, line_before: False), None)  # raises if a line is too long to recognise
    if required not in (None, "csv", "tardis"):
        raise LeadlineError(f"{source}: not in the format {required}. Leave --format out to have it recognised.")
    if ".frag" in source.name:
        raise LeadlineError(f"{source}: unknown format. A DBN fragment has no header to say what it holds.")
    if head[257:262] == b"ustar":
        raise LeadlineError(
            f"{source}: this is a compressed tar archive. Unpack it, or if it is gzip, name it .tar.gz."
        )
    if table := _any_csv(source, head, config):
        return table  # its layout will say what it lacks
    raise LeadlineError(
        f"{source}: unknown format. Leadline reads tables (CSV, Parquet or Feather), and the files of Databento, "
        "LOBSTER, Binance, Bybit, OKX, Coinbase, Kraken and hftbacktest."
    )


def _any_csv(source: InputFile, head: bytes, config: ReadConfig) -> CsvFile | None:
    """Opens anything that has cells, so that an error can say what is wrong with it."""

    def has_cells(cells: list[str]) -> bool:
        return len(cells) > 2 and " ".join(cells).replace("\0", "").isprintable() and "\ufffd" not in "".join(cells)

    top = first_lines(head, 1)[0]
    is_text_table = any(mark in top for mark in DELIMITERS) and not re.match(r"\s*[\[{]", top)
    return CsvFile.open(source, head, config.data.decimal, has_cells) if is_text_table else None


def _open_table(table: tables.Table, config: ReadConfig) -> Iterator[Reader]:
    """Yields the table's reader, or one for each ticker where they stand side by side."""
    file_name, header = table.inputs[0].name if table.inputs else "", table.header
    is_headless = isinstance(table, CsvFile) and not table.header_line
    by_shape = is_headless and not (config.columns.close or config.columns.bid_price)
    path = str(table.inputs[0].path.absolute() / (table.inputs[0].member or "")) if table.inputs else ""
    record = header if by_shape else []
    if names := describe(path, (), record).header:
        header = names.split(",")[: len(header)]
    vendor = describe(path, header, record, table.first_row if isinstance(table, CsvFile) else ())
    defaults = {name: value for name, value in vendor.settings.items() if getattr(config.data, name) is None}
    config = config.model_copy(update={"data": config.data.model_copy(update=defaults)})

    for ticker in dict.fromkeys(filter(None, table.tickers)) or [""]:
        others = {index for index, owner in enumerate(table.tickers) if owner not in (ticker, "")}
        shown = ["other" if index in others else name for index, name in enumerate(header)]
        known = replace(vendor, symbol=ticker or vendor.symbol)
        layout = columns.find_layout(shown, config.columns, known, file_name, str(table))
        if layout.content == "unused":
            yield UnusedFile(table.inputs, layout.holds)
        else:
            export = databento_tables.open_export(table, layout, config)
            reader = export or _TABLE_READERS[layout.content](table, layout, config)
            reader.notes += unread_note(layout) if reader.kind in ("book", "bars") and not is_headless else []
            yield reader


def _name_files(readers: Sequence[Reader]) -> None:
    """Gives the files of one instrument one symbol, and those of two instruments two, as far as their names show."""
    files = [reader.inputs[0] for reader in readers if reader.kind in ("book", "bars")]
    priced = len(files)
    files += [reader.inputs[0] for reader in readers if reader.kind in ("trades", "funding")]
    names = distinctive_names(list(map(str, files)))
    candidates: dict[str, list[str]] = defaultdict(list)
    for file, name in zip(files[:priced], names, strict=False):
        candidates[name].append(file.symbol)
    symbols = {
        name: min((symbol for symbol in found if _is_part_of(symbol, name)), default=name or min(found))
        for name, found in candidates.items()
    }
    uses = Counter(symbols.values())
    for file, name in zip(files, names, strict=True):
        file.symbol = symbols[name] if uses[symbols.get(name, "")] == 1 else name or file.symbol


def _is_part_of(symbol: str, name: str) -> bool:
    words = distinctive_words(symbol)
    return bool(words) and words[0] in name
