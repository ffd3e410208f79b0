"""Delimited text, however it was saved: finding its layout, and cutting it into blocks of rows."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from leadline.data.config import DataConfig
from leadline.data.readers.block import Block
from leadline.data.readers.compression import Decompressed
from leadline.runtime.errors import LeadlineError, warn

MAX_LINE_BYTES = 1 << 20
_BLOCK_BYTES = 8 << 20
_SEARCHED_LINES = 50  # for the header
_SAMPLED_LINES = 500  # for the decimal mark


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    delimiter: str
    point: str  # the decimal mark
    first_row: list[str]  # the header in lower case, or the first record where there is none
    skipped_lines: int

    @classmethod
    def open(
        cls, path: Path, head: bytes, is_first: Callable[[list[str]], bool], config: DataConfig, *, header: bool = True
    ) -> Self | None:
        """Look near the top for a row that `is_first` accepts. Return None if there is none."""
        encoding = _encoding(head)
        lines = re.split("\r\n|\r|\n", head.decode(encoding, errors="replace"), maxsplit=_SAMPLED_LINES)
        for number, line in enumerate(lines[:_SEARCHED_LINES]):
            for delimiter in ",;\t|":
                if is_first(cells := [cell.lower() for cell in _cells(line, delimiter)]):
                    start = number + header
                    sample = [cell for line in lines[start:-1] or lines[start:] for cell in _cells(line, delimiter)]
                    return cls(path, encoding, delimiter, config.decimal or _decimal_mark(path, sample), cells, start)
        return None

    def blocks(self, columns: Sequence[int], names: Sequence[str], *, quiet: bool = False) -> Iterator[Block]:
        """The given columns under the given names, without blank rows. `quiet` holds back the warning of a cut."""
        line = self.skipped_lines + 1
        for text in self._whole_lines(quiet):
            table = self._parse(text, columns, line).rename_columns(list(names))
            lines = line + np.arange(len(table))
            line += len(table)
            if (blank := _blank_rows(table)).any():
                table, lines = table.filter(~blank), lines[~blank]
            if len(table):
                yield Block(table, self.path, lines, self.point)

    def _whole_lines(self, quiet: bool) -> Iterator[bytes]:
        source = Decompressed(self.path)
        rest, last_line, to_skip = b"", b"", self.skipped_lines
        for block in self._normalised(source):
            text, newline, rest = (rest + block).rpartition(b"\n")
            if len(rest) > MAX_LINE_BYTES:
                raise LeadlineError(
                    f"{self.path}: a line is longer than {MAX_LINE_BYTES:,} bytes, so this is no table."
                )
            text += newline
            while to_skip and text:
                text, to_skip = text.partition(b"\n")[2], to_skip - 1
            if text:
                last_line = text[text.rfind(b"\n", 0, -1) + 1 : -1]
                yield text

        unterminated = bool(rest.strip()) and not to_skip
        cut_off = source.cut_off or (unterminated and self._looks_cut(rest, last_line))
        if unterminated and not cut_off:
            yield rest + b"\n"
        if cut_off and not quiet:
            warn(f"{self.path}: the file is cut off at its end. Its whole rows were read.")

    def _normalised(self, source: Decompressed) -> Iterator[bytes]:
        """UTF-8, with every line ending in a line feed."""
        decoder = codecs.getincrementaldecoder(self.encoding)(errors="replace")
        after_return = False
        for block in source.blocks(_BLOCK_BYTES):
            if not (self.encoding == "utf-8-sig" and block.isascii()):
                block = decoder.decode(block).encode()
            if after_return:
                block = block.removeprefix(b"\n")
            after_return = block.endswith(b"\r")
            yield block.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in block else block

    def _looks_cut(self, line: bytes, line_before: bytes) -> bool:
        """Many programs leave the last line end off, so it takes a missing or shortened cell as well."""
        cells, before = (_cells(text.decode(errors="replace"), self.delimiter) for text in (line, line_before))
        if len(cells) < len(self.first_row) or line.count(b'"') % 2:
            return True
        return cells[-1] == "-" or (bool(before) and before[-1] != cells[-1] and before[-1].startswith(cells[-1]))

    def _parse(self, text: bytes, columns: Sequence[int], first_line: int) -> pa.Table:
        ragged = []

        def on_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        every, wanted = list(map(str, range(len(self.first_row)))), list(map(str, columns))
        # Arrow reads an empty line as empty cells, which keeps the line numbers true.
        text = re.sub(rb"(?m)^[ \t]+$", b"", text) if b" \n" in text else text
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
                raise LeadlineError(f"{self.path}: corrupt after line {first_line:,}: {error}") from error
            row = ragged[0]
            raise LeadlineError(
                f"{self.path}, line {first_line + row.number - 1:,}: {row.actual_columns} cells, where the table "
                f"has {row.expected_columns} columns. Mend or remove that line: {row.text[:60]!r}"
            ) from error


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for encoding, high_bytes in ("utf-16-le", head[1:16:2]), ("utf-16-be", head[0:16:2]):
        if not any(high_bytes):
            return encoding
    return "utf-8-sig"


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _decimal_mark(path: Path, cells: Sequence[str]) -> str:
    with_comma = [cell for cell in cells if re.fullmatch(r"-?\d+,\d+([eE].*)?", cell)]
    if any(not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        return ","
    if with_comma and not any(re.fullmatch(r"-?[\d,]+\.\d+", cell) for cell in cells):
        raise LeadlineError(
            f"{path}: in {with_comma[0]!r}, the comma may mark decimals or thousands. "
            "If it marks decimals, say so with --set data.decimal=,"
        )
    return "."


def _blank_rows(table: pa.Table) -> np.typing.NDArray[np.bool_]:
    blank = np.ones(len(table), dtype=bool)
    for column in table.columns:
        blank &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy()
        if not blank.any():
            break
    return blank
