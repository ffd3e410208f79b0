"""Delimited text, however it was saved: finding its layout, and cutting it into blocks of rows."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from leadline.data.config import DataConfig
from leadline.data.io.block import RowBlock
from leadline.data.io.inputs import InputFile
from leadline.data.io.lines import first_lines, whole_lines
from leadline.data.market import Mask
from leadline.runtime.errors import LeadlineError

_SEARCHED_LINES = 50  # for the header
_SAMPLED_LINES = 500  # for the decimal mark


@dataclass(frozen=True)
class TextFile:
    source: InputFile
    delimiter: str
    point: str  # the decimal mark
    header: list[str]  # the first record, where there is no header
    skipped_lines: int
    header_line: bytes  # as it was saved, or empty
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
        config: DataConfig,
        is_header: Callable[[list[str]], bool] = lambda cells: False,
        is_record: Callable[[list[str]], bool] = lambda cells: False,
    ) -> Self | None:
        """Look near the top for the header, or else for the first record. Return None if there is neither."""
        lines = first_lines(head, _SAMPLED_LINES)
        for number, line in enumerate(lines[:_SEARCHED_LINES]):
            for delimiter in [mark for mark in ",;\t|" if mark in line] or " ":
                cells = _cells(line, delimiter)
                if (named := is_header(cells)) or is_record(cells):
                    start = number + named
                    rows = [
                        _cells(row, delimiter) for row in lines[start:-1] or lines[start:] if row != line or not named
                    ]
                    point = config.decimal or _decimal_mark(source, delimiter, [cell for row in rows for cell in row])
                    return cls(source, delimiter, point, _as_wide_as(rows, cells), start, line.encode() * named)
        return None

    def blocks(self, columns: Mapping[str, int]) -> Iterator[RowBlock]:
        """The columns at the given positions, under the given names, without blank rows."""
        line, wanted = self.skipped_lines + 1, sorted(set(columns.values()))
        for text in whole_lines(self.source, self._looks_cut, self.skipped_lines):
            table = self._parse(text, wanted, line)
            lines = line + np.arange(len(table))
            line += len(table)
            if (blank := _blank_rows(table)).any():
                table, lines = table.filter(~blank), lines[~blank]
            if len(table):
                yield RowBlock(
                    {name: table[str(at)] for name, at in columns.items()}, f"{self}, line", lines, self.point
                )

    def _looks_cut(self, line: bytes, line_before: bytes) -> bool:
        cells, before = (_cells(text.decode(errors="replace"), self.delimiter) for text in (line, line_before))
        if len(cells) < len(self.header) or line.count(b'"') % 2:
            return True
        if not before or cells[-1] == before[-1]:
            return cells[-1] == "-"
        # A number may well be the start of the one above it, as 10 is of 100. Anything else is suspect.
        return cells[-1] == "-" or (before[-1].startswith(cells[-1]) and not cells[-1][-1:].isdigit())

    def _parse(self, text: bytes, columns: Sequence[int], first_line: int) -> pa.Table:
        ragged = []

        def on_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        every, wanted = list(map(str, range(len(self.header)))), list(map(str, columns))
        # Arrow reads an empty line as empty cells, which keeps the line numbers true. It takes a quote only at the
        # very start of a cell.
        if b" \n" in text or b"#" in text:
            text = re.sub(rb"(?m)^([ \t]+|#.*)$", b"", text)
        if self.header_line and self.header_line in text:  # files that were joined with `cat`
            text = re.sub(rb"(?m)^(\xef\xbb\xbf)?%b$" % re.escape(self.header_line), b"", text)
        if b' "' in text:
            text = re.sub(rb'(?m)(^|%b) +"' % re.escape(self.delimiter.encode()), rb'\1"', text)
        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=every),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, ignore_empty_lines=False, invalid_row_handler=on_ragged_row
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise LeadlineError(f"{self}: corrupt after line {first_line:,}: {str(error)[:200]}") from error
            row = ragged[0]
            raise LeadlineError(
                f"{self}, line {first_line + row.number - 1:,}: {row.actual_columns:,} cells, where the table "
                f"has {row.expected_columns} columns. Mend or remove that line: {row.text[:60]!r}"
            ) from error


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _as_wide_as(rows: Sequence[list[str]], header: list[str]) -> list[str]:
    """Some programs end only the rows with a delimiter, or only the header."""
    rows = [row for row in rows if any(row)]
    if rows and all(row[len(header) :] == [""] for row in rows):
        return [*header, ""]
    return header[:-1] if rows and all(header[len(row) :] == [""] for row in rows) else header


def _decimal_mark(source: InputFile, delimiter: str, cells: Sequence[str]) -> str:
    with_comma = [cell for cell in cells if "," in cell and re.fullmatch(r"-?\d+,\d+([eE].*)?", cell)]
    if any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        return ","
    with_point = [cell for cell in cells if re.fullmatch(r"-?[\d,]+\.\d+", cell)]
    doubtful = [] if with_point else with_comma
    # Semicolons come from the locales that write five thousand as 5.000.
    if delimiter == ";" and with_point and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell) for cell in with_point):
        doubtful = with_point
    if doubtful:
        raise LeadlineError(
            f"{source}: in {doubtful[0]!r}, the {'comma' if ',' in doubtful[0] else 'point'} may mark decimals or "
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
    return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFKC", name).lower())
