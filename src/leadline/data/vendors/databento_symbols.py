"""What Databento's instrument ids stand for, by a DBN header, a live session's mappings or a download's symbology."""

import datetime
import json
import struct
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from weakref import WeakValueDictionary

import databento_dbn

from leadline.data.io.files import InputFile
from leadline.data.io.text import CsvFile
from leadline.data.market import DAY_NS, LATEST_NS, BookKey
from leadline.data.vendors.reader import Reader
from leadline.runtime.messages import LeadlineError

_SYMBOLOGY_FILES = "symbology.json", "symbology.csv"
# A SymbolMappingMsg's id, requested and resolved symbols, start and end: in DBN version 1, and in later versions.
_MAPPING_V1, _MAPPING = struct.Struct("<4xI8x22s22s4xQQ"), struct.Struct("<4xI9x71sx71sQQ")
# The publishers whose ids last: CME, ICE, Eurex and EEX, and Databento's bundles of US equities. Nasdaq's and OPRA's do
# not, and Databento promises no more than a day of any other.
_LASTING_IDS = set(map(str, (1, *range(39, 43), *range(48, 61), *range(62, 81), 84, 85, 90, 94, 95, *range(97, 105))))


def _day(date: datetime.date | str) -> int:
    return (datetime.date.fromisoformat(str(date)[:10]) - datetime.date(1970, 1, 1)).days


class SymbolMap:
    """Tells which symbol an instrument id stood for on a given day."""

    def __init__(self) -> None:
        self._spans: dict[str, list[tuple[int, int, str]]] = {}  # the first day, the day after the last, the symbol

    def add(self, instrument_id: str, symbol: str, first_day: int, stop_day: int) -> None:
        if symbol and instrument_id:
            spans = self._spans.setdefault(instrument_id, [])
            if spans and spans[-1][2] == symbol and spans[-1][0] <= first_day <= spans[-1][1] <= stop_day:
                first_day = spans.pop()[0]
            spans.append((first_day, stop_day, symbol))

    def add_message(self, record: bytes) -> None:
        """Adds a live session's SymbolMappingMsg, whose start and end may be undefined."""
        layout = _MAPPING if len(record) >= _MAPPING.size else _MAPPING_V1
        number, *names, start_ts, end_ts = layout.unpack_from(record.ljust(layout.size, b"\0"))
        requested, resolved = (name.partition(b"\0")[0].decode(errors="replace") for name in names)
        first_day = start_ts // DAY_NS if start_ts < LATEST_NS else 0
        stop_day = ((end_ts or LATEST_NS) - 1) // DAY_NS + 1
        self.add(str(number), requested if resolved in ("", str(number)) else resolved, first_day, stop_day)

    def symbol(self, instrument_id: str, day: int, *, or_nearest: bool = False) -> str:
        """Returns the symbol of the latest mapping that covers `day`, or "" if there is none."""
        spans = self._spans.get(instrument_id, [])[::-1]
        for first, stop, symbol in spans:
            if first <= day < stop:
                return symbol
        return min(spans, key=lambda span: max(span[0] - day, day + 1 - span[1]))[2] if spans and or_nearest else ""


def header_symbols(metadata: databento_dbn.Metadata) -> SymbolMap:
    symbols, by_id = SymbolMap(), str(metadata.stype_in) == "instrument_id"
    for requested, intervals in metadata.mappings.items():
        for interval in intervals:
            pair = (requested, interval["symbol"]) if by_id else (interval["symbol"], requested)
            if pair[0] != pair[1] or not by_id:
                symbols.add(*pair, _day(interval["start_date"]), _day(interval["end_date"]))
    return symbols


class Symbology:
    """The symbology.json or symbology.csv of a download, which is parsed when it is first needed."""

    def __init__(self, source: InputFile) -> None:
        self.source = source

    @cached_property
    def symbols(self) -> SymbolMap:
        symbols = SymbolMap()
        try:
            for mapping in self._json_mappings() if self.source.name.endswith(".json") else self._csv_mappings():
                symbols.add(*mapping)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise LeadlineError(
                f"{self.source}: this is not Databento's symbology ({type(error).__name__}: {str(error)[:100]}). "
                "Download it again, or remove it."
            ) from error
        return symbols

    def _json_mappings(self) -> Iterator[tuple[str, str, int, int]]:
        document = json.loads(b"".join(self.source.blocks(1 << 20)))
        by_id = document.get("stype_in") == "instrument_id"
        for requested, intervals in document["result"].items():
            for interval in intervals:
                resolved = str(interval["s"])
                instrument_id, symbol = (requested, resolved) if by_id else (resolved, requested)
                yield instrument_id, symbol, _day(interval["d0"]), _day(interval["d1"])

    def _csv_mappings(self) -> Iterator[tuple[str, str, int, int]]:
        table = CsvFile.open(self.source, self.source.head(), ".", lambda cells: "instrument_id" in cells)
        if table is None:
            raise LookupError("no column instrument_id")
        symbol_column = next((name for name in table.header if name not in ("", "instrument_id", "date")), "raw_symbol")
        names = "instrument_id", symbol_column, "date"
        for block in table.blocks({name: table.header.index(name) for name in names}):
            for instrument_id, symbol, date in zip(*(block.text(name).to_pylist() for name in names), strict=True):
                yield instrument_id, symbol, (day := _day(date)), day + 1


_OPEN_SYMBOLOGIES: WeakValueDictionary[object, Symbology] = WeakValueDictionary()  # a download's files share theirs


def find_symbology(source: InputFile) -> Symbology | None:
    """Returns the symbology that lies beside a file, in its archive or else in its folder."""
    paths = [path for name in _SYMBOLOGY_FILES if (path := source.path.with_name(name)).is_file()]
    members = {Path(str(file)): file for file in source.siblings()} if source.member else {}
    inside = [members.get(Path(str(source)).with_name(name)) for name in _SYMBOLOGY_FILES]
    if file := next(filter(None, [*inside, *map(InputFile, paths)]), None):
        return _OPEN_SYMBOLOGIES.setdefault((file.identity, file.path.stat().st_mtime_ns), Symbology(file))
    return None


def book_of(reader: Reader, symbol: str, instrument_id: str, publisher: str, *, is_consolidated: bool) -> BookKey:
    """Returns a record's book, and tells the reader if it is known only by an id that may change overnight.

    A consolidated feed has one book, and its publishers only say where each trade took place.
    """
    book = BookKey(symbol or instrument_id, instrument_id, "" if is_consolidated else publisher)
    if not symbol and publisher not in _LASTING_IDS:
        reader.daily_ids.add(book)
    return book
