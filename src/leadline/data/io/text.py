"""Text files, however they were saved: decoding them into lines, and parsing delimited lines into blocks of rows."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, product
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, InvalidRow, ParseOptions, ReadOptions, read_csv

from leadline.data.io.files import InputFile
from leadline.data.io.row_block import CURRENCY_SIGN, SPACE, RowBlock
from leadline.data.market import Mask
from leadline.runtime.messages import LeadlineError

CellTest = Callable[[list[str]], bool]  # takes the cells of one line

DELIMITERS = ",;\t|"
MAX_LINE_CHARS = 16 << 20
_BLOCK_CHARS, _READ_BYTES = 4 << 20, 128 << 10
_HEADER_SEARCH_LINES = 50
_SAMPLE_LINES = 500  # these show the decimal mark
_NOT_OF_A_NUMBER = re.compile(f"{CURRENCY_SIGN}|{SPACE}|['\u2019\ufffd]")


class _BlockStream(io.BufferedIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        return next(self._blocks, b"")


def _decode(blocks: Iterator[bytes]) -> io.TextIOWrapper:
    """Return the text of `blocks`, with every kind of line ending turned into a line feed."""
    head = next(blocks, b"")
    stream: Any = _BlockStream(chain([head], blocks))
    # This tells UTF-8, UTF-16 and UTF-32 apart by the first four bytes, so later text cannot mislead it. The cells that
    # matter are ASCII, so a file in Windows-1252 reads too, with its accented letters replaced.
    return io.TextIOWrapper(stream, json.detect_encoding(head), errors="replace")


def first_lines(head: bytes, count: int) -> list[str]:
    return _decode(iter([head])).read(len(head)).split("\n", count)[:count]


def line_blocks(source: InputFile, looks_truncated: Callable[[bytes, bytes], bool], skip: int = 0) -> Iterator[bytes]:
    """Yield blocks of whole lines as UTF-8, after the first `skip` lines.

    Many programs leave out the last line feed. `looks_truncated` then gets the last line and the one before it, and
    says whether the file was cut off instead.
    """
    stream = _decode(source.blocks(_READ_BYTES))
    for _ in range(skip):
        stream.readline()
    block = unfinished = b""
    while text := stream.read(_BLOCK_CHARS):
        text += stream.readline(MAX_LINE_CHARS + 1)
        end = text.rfind("\n") + 1
        if len(text) - end > MAX_LINE_CHARS:
            raise LeadlineError(f"{source}: a line is longer than the limit of {MAX_LINE_CHARS >> 20} MiB.")
        unfinished = text[end:].removesuffix("\ufffd").encode()  # a cut may leave half a character
        if end:
            block = text[:end].encode()
            yield block
    if unfinished.strip(b" \t\0\x1a"):
        source.truncated = source.truncated or looks_truncated(unfinished, block[:-1].rpartition(b"\n")[2])
        if not source.truncated:
            yield unfinished + b"\n"


@dataclass(frozen=True)
class CsvFile:
    source: InputFile
    delimiter: str
    decimal_mark: str
    header: list[str]  # the first record, where there is no header
    skipped_lines: int
    header_line: bytes  # as it was saved, or empty
    tickers: tuple[str, ...] = ()  # each column's, where the header has two levels
    first_row: tuple[str, ...] = ()
    trust_last_line: bool = False  # parse a last line with no line feed even if it looks cut off
    keeps_blank_rows: bool = False
    container = "CSV"

    @property
    def inputs(self) -> tuple[InputFile, ...]:
        return (self.source,)

    def __str__(self) -> str:
        return str(self.source)

    @classmethod
    def open(
        cls,
        source: InputFile,
        head: bytes,
        decimal_mark: str | None,
        is_header: CellTest = lambda cells: False,
        is_record: CellTest = lambda cells: False,
    ) -> Self | None:
        """Look near the top for the header, or else for the first record. Return None if there is neither."""
        lines = first_lines(head, _SAMPLE_LINES)
        for number, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
            for delimiter in [mark for mark in DELIMITERS if mark in line] or " ":
                cells = _split(line, delimiter)
                has_header = is_header(cells)
                if has_header or is_record(cells):
                    start, header_line = (number + 1, line.encode()) if has_header else (number, b"")
                    tickers: list[str] = []
                    while not has_header and start and _is_damaged_record(_split(lines[start - 1], delimiter), cells):
                        start -= 1
                    if has_header and (levels := _two_levels(lines, number, delimiter)):
                        start, cells, tickers = levels
                    sample = lines[start:-1] or lines[start:]  # the head may end within its last line
                    rows = [_split(row, delimiter) for row in sample if row != line or not has_header]
                    mark = decimal_mark or _infer_decimal_mark(source, delimiter, list(chain(*rows)))
                    header, first_row = _match_width(cells, rows), tuple(next(filter(any, rows), ()))
                    return cls(source, delimiter, mark, header, start, header_line, tuple(tickers), first_row)
        return None

    def blocks(self, columns: Mapping[str, int]) -> Iterator[RowBlock]:
        """Yield the columns at the given positions, under the given names, without blank rows."""
        line, indices = self.skipped_lines + 1, sorted(set(columns.values()))
        for text in line_blocks(self.source, self._looks_truncated, self.skipped_lines):
            table = self._parse(text, indices, line)
            lines = line + np.arange(len(table))
            line += len(table)
            if not self.keeps_blank_rows and (blank := _blank_rows(table)).any():
                table, lines = table.filter(~blank), lines[~blank]
            if len(table):
                cells = {name: table[str(index)] for name, index in columns.items()}
                yield RowBlock(cells, f"{self}, line", lines, self.decimal_mark)

    def _looks_truncated(self, line: bytes, line_before: bytes) -> bool:
        if self.trust_last_line:
            return False
        cells, before = (_split(text.decode(), self.delimiter) for text in (line, line_before))
        if len(cells) < len(self.header) or line.count(b'"') % 2 or cells[-1] == "-":
            return True
        if not before or cells[-1] == before[-1]:
            return False
        # A number may well be the start of the one above it, as 10 is of 100. Anything else is suspect.
        return before[-1].startswith(cells[-1]) and not cells[-1][-1:].isdigit()

    def _parse(self, text: bytes, columns: Sequence[int], first_line: int) -> pa.Table:
        ragged = []

        def on_ragged_row(row: InvalidRow) -> str:
            ragged.append(row)
            return "error"

        all_names, wanted = list(map(str, range(len(self.header)))), list(map(str, columns))
        # Arrow reads an empty line as empty cells, which keeps the line numbers true. It takes a quote only at the
        # very start of a cell.
        if b" \n" in text or b"#" in text:
            text = re.sub(rb"(?m)^([ \t]+|#.*)$", b"", text)
        if self.header_line and self.header_line in text:  # files that were joined with `cat`
            text = re.sub(rb"(?m)^(\xef\xbb\xbf)?%b$" % re.escape(self.header_line), b"", text)
        if b' "' in text:
            text = re.sub(rb'(?m)(^|%b) +"' % re.escape(self.delimiter.encode()), rb'\1"', text)
        try:
            return read_csv(
                pa.BufferReader(text),
                ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=all_names),
                ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False, invalid_row_handler=on_ragged_row),
                ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise LeadlineError(f"{self}: corrupt after line {first_line:,}: {str(error)[:200]}") from error
            row = ragged[0]
            raise LeadlineError(
                f"{self}, line {first_line + row.number - 1:,}: {row.actual_columns:,} cells, where the table "
                f"has {row.expected_columns} columns. Fix or remove that line: {row.text[:60]!r}"
            ) from error


def widest_line(head: bytes) -> list[str]:
    """Return the cells of the first line near the top that is filled furthest to the right, as a title is not."""
    rows = [_split(line, mark) for line in first_lines(head, _HEADER_SEARCH_LINES) for mark in DELIMITERS]
    return max(rows, key=lambda cells: max((at for at, cell in enumerate(cells) if cell), default=-1))


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _is_damaged_record(cells: list[str], record: list[str]) -> bool:
    """Returns whether the line above a table's first sound record is a record too, rather than a title or a header."""
    numbers = [cell for cell in cells if re.match(r"[-+]?\d", cell)]
    is_pandas_header = numbers == list(map(str, range(len(numbers))))
    return len(cells) == len(record) and 2 * len(numbers) >= len(cells) and not is_pandas_header


def _two_levels(lines: list[str], number: int, delimiter: str) -> tuple[int, list[str], list[str]] | None:
    """Returns the first line of data, the names and the tickers, if line `number` is in a header as yfinance saves it.

    That has a line of names and a line of tickers, in either order, and then one with only the index's name.
    Saved without its index, it has only the first two.
    """
    rows = {at: _split(lines[at], delimiter) for at in range(max(number - 1, 0), min(number + 5, len(lines)))}
    names, below = rows[number], [at for at in rows if at > number and any(rows[at])]
    for other, last in [*pairwise(below[:2]), *product([number - 1], below[:1])]:
        tickers, index = rows.get(other, []), rows[last]
        if len(tickers) == len(names) and tickers[0] in ("Ticker", "") and all(tickers[1:-1]) and not any(index[1:]):
            return last + 1, [index[0], *names[1:]], ["", *tickers[1:]]
    tickers = rows[below[0]] if below else []
    if len(tickers) == len(names) and not tickers[0] and all(re.search("[A-Z]", cell) for cell in tickers[1:]):
        return below[0] + 1, names, tickers
    return None


def _match_width(header: list[str], rows: Sequence[list[str]]) -> list[str]:
    """Return the header as wide as the rows. Some programs end only one of the two with a delimiter."""
    rows = [row for row in rows if any(row)]
    if rows and all(row[len(header) :] == [""] for row in rows):
        return [*header, ""]
    return header[:-1] if rows and all(header[len(row) :] == [""] for row in rows) else header


def _infer_decimal_mark(source: InputFile, delimiter: str, cells: Sequence[str]) -> str:
    text = "\n".join(cells)
    if "," not in text and delimiter != ";":
        return "."
    cells = _NOT_OF_A_NUMBER.sub("", text).split("\n")
    with_comma = [
        cell for cell in cells if "," in cell and re.fullmatch(r"-?(\d+|\d{1,3}(\.\d{3})+),\d+([eE].*)?", cell)
    ]
    with_point = [cell for cell in cells if re.fullmatch(r"-?[\d,]+\.\d+", cell)]
    has_sure_point = any(not re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for cell in with_point)
    if delimiter == "," and has_sure_point:  # then a quoted "1,81" is a list
        return "."
    if any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        return ","
    ambiguous = [] if with_point else with_comma
    # Semicolons come from the locales that write five thousand as 5.000.
    if delimiter == ";" and with_point and not has_sure_point:
        ambiguous = with_point
    if ambiguous:
        raise LeadlineError(
            f"{source}: in {ambiguous[0]!r}, the {'comma' if ',' in ambiguous[0] else 'point'} may mark decimals or "
            "thousands. Name the decimal mark with --set data.decimal=, or --set data.decimal=."
        )
    return "."


def _blank_rows(table: pa.Table) -> Mask:
    blank = np.ones(len(table), dtype=bool)
    for column in table.columns:
        blank &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy()
        if not blank.any():
            break
    return blank


def normalise_name(name: str) -> str:
    """Return a column's name in lower case, with only its letters and digits."""
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFKC", name).lower())


def find_columns(header: Sequence[str], patterns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Return for each role the first column whose normalised name matches its earliest possible pattern."""
    names = list(map(normalise_name, header))
    columns: dict[str, int] = {}
    for role, alternatives in patterns.items():
        for pattern in alternatives:
            # A column with no name counts only in the first position, where an index stands.
            if (name := next(filter(re.compile(pattern).fullmatch, names if pattern else names[:1]), None)) is not None:
                columns[role] = names.index(name)
                break
    return columns
