"""Some rows of a table, and the exact conversion of their cells."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.market import MISSING, Ints, Mask
from leadline.data.vendors.reader import SizeOverflowError
from leadline.native import _core
from leadline.runtime.errors import LeadlineError

_EXACT_FLOAT = 1e15  # below this, rounding a scaled float64 recovers the decimal that it stood for


@dataclass(frozen=True)
class RowBlock:
    columns: Mapping[str, pa.Array | pa.ChunkedArray]
    place: str  # such as "trades.csv, line"
    lines: Ints
    point: str = "."

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def where(self, keep: Mask) -> "RowBlock":
        if keep.all():
            return self
        return RowBlock(
            {name: cells.filter(keep) for name, cells in self.columns.items()}, self.place, self.lines[keep], self.point
        )

    def error(self, name: str, row: int, cause: str) -> LeadlineError:
        cell = self.text(name)[row].as_py()[:60]
        return LeadlineError(f"{self.place} {self.lines[row]:,}, column {name}: {cell!r} {cause}.")

    def refuse(self, name: str, wrong: Mask, cause: str) -> None:
        if wrong.any():
            raise self.error(name, int(wrong.argmax()), cause)

    def cells(self, name: str) -> pa.Array:
        cells = self.columns[name]
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells

    def text(self, name: str) -> pa.Array:
        """Trimmed, and empty where null."""
        cells = self.cells(name)
        try:
            cells = (
                cells.cast(pa.dictionary(cells.type.index_type, pa.string()))
                if pa.types.is_dictionary(cells.type)
                else cells
            )
            return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), " \t\0\u00a0")
        except pa.ArrowException as error:
            raise LeadlineError(
                f"{self.place} {self.lines[0]:,}: column {name} holds {cells.type}, not plain values."
            ) from error

    def parse(self, name: str, decimals: int) -> tuple[Ints, int]:
        """Each cell times 10^decimals, MISSING where it is empty; and the first row that is no number, or -1."""
        cells = self.cells(name)
        if pa.types.is_float64(cells.type) or pa.types.is_integer(cells.type):
            with np.errstate(over="ignore"):
                scaled = cells.to_numpy(zero_copy_only=False) * 10.0**decimals
            if not (np.abs(scaled) >= _EXACT_FLOAT).any():
                empty = np.isnan(scaled)
                return np.where(empty, MISSING, np.rint(np.where(empty, 0, scaled)).astype(np.int64)), -1
        if cells.type != pa.string() or cells.null_count:
            cells = self.text(name)
        values, bad = _parse(cells, decimals, self.point)
        return (values, bad) if bad < 0 else _parse(self._without_thousands(name), decimals, self.point)

    def numbers(self, name: str, decimals: int = 0, *, required: bool = False) -> Ints:
        values, bad = self.parse(name, decimals)
        if bad >= 0:
            raise self.error(name, bad, f"is not a number with the decimal mark {self.point!r}, or is too large")
        if required:
            self.refuse(name, values == MISSING, "is empty, and a number is needed")
        return values

    def sizes(self, name: str, decimals: int) -> Ints:
        """0 where empty."""
        sizes, bad = self.parse(name, decimals)
        if bad >= 0:
            self.numbers(name)
            raise SizeOverflowError(str(self.error(name, bad, "is too large a size")))
        self.refuse(name, sizes < 0, "is a negative size")
        return np.where(sizes == MISSING, 0, sizes)

    def identifiers(self, name: str) -> Ints:
        """Whole numbers that may need all 64 bits. Only whether two are equal means anything."""
        try:
            exact: Ints = self.text(name).cast(pa.uint64()).to_numpy().view(np.int64)
        except pa.ArrowInvalid:
            self.require_digits(name, at_least=10**11)
            return self.numbers(name)
        return exact

    def require_digits(self, name: str, at_least: int) -> None:
        """A spreadsheet saves a long number as 1.70930E+18, which must not pass for the number itself."""
        if not pa.types.is_string(self.cells(name).type):
            return
        short = pc.match_substring_regex(self.text(name), r"^\d([.,]\d{0,6})?[eE]").to_numpy(zero_copy_only=False)
        if short.all():
            self.refuse(
                name, self.numbers(name) >= at_least, "has lost digits, as in a spreadsheet. Export the file again"
            )

    def categories(self, name: str) -> tuple[list[str], Ints]:
        """The different texts in a column, and each row's index among them."""
        encoded = self.text(name).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)

    def codes(self, name: str, meanings: Mapping[str, int]) -> Ints:
        """Look each cell up in `meanings`, whose keys are in upper case."""
        texts, index = self.categories(name)
        codes: Ints = np.array([meanings.get(text.upper(), MISSING) for text in texts])[index]
        self.refuse(name, codes == MISSING, f"is not one of {', '.join(filter(None, meanings))}")
        return codes

    def _without_thousands(self, name: str) -> pa.Array:
        text, mark = self.text(name), "[ '\u00a0\u202f" + ("," if self.point == "." else ".") + "]"
        grouped = pc.match_substring_regex(text, rf"^-?[1-9]\d{{0,2}}({mark}\d{{3}})+({re.escape(self.point)}\d*)?$")
        return pc.if_else(grouped, pc.replace_substring_regex(text, mark, ""), text)


def _parse(cells: pa.Array, decimals: int, point: str) -> tuple[Ints, int]:
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1]
    values = np.empty(len(cells), np.int64)
    return values, _core.parse_decimals(bounds, np.frombuffer(text or b"", np.uint8), decimals, point, values)
