"""Some rows of a table, and the exact conversion of their cells."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from leadline.data.market import DECIMALS, MISSING, Ints, Mask
from leadline.native import _core
from leadline.runtime.errors import LeadlineError

# Times from 1973 to 2262 have a different number of digits in each unit.
_EPOCH_UNITS = (10**17, 0), (10**14, 3), (10**11, 6), (10**8, 9)  # from this value on, this many decimals


@dataclass(frozen=True)
class Block:
    table: pa.Table
    path: Path
    lines: Ints
    point: str = "."

    def __len__(self) -> int:
        return len(self.table)

    def __contains__(self, name: str) -> bool:
        return name in self.table.column_names

    def where(self, keep: Mask) -> "Block":
        return self if keep.all() else Block(self.table.filter(keep), self.path, self.lines[keep], self.point)

    def error(self, name: str, row: int, cause: str) -> LeadlineError:
        cell = str(self.table[name][row].as_py())[:60]
        return LeadlineError(f"{self.path}, line {self.lines[row]:,}, column {name}: {cell!r} {cause}.")

    def refuse(self, name: str, wrong: Mask, cause: str) -> None:
        if wrong.any():
            raise self.error(name, int(wrong.argmax()), cause)

    def numbers(self, name: str, decimals: int = 0, *, required: bool = False) -> Ints:
        """Each cell times 10^decimals, and MISSING where it is empty."""
        values, bad = self._parse(name, decimals)
        if bad >= 0:
            raise self.error(name, bad, f"is not a number with the decimal mark {self.point!r}, or is too large")
        if required:
            self.refuse(name, values == MISSING, "is empty, and a number is needed")
        return values

    def sizes(self, name: str) -> Ints:
        """In units of 1e-9, and 0 where empty."""
        sizes = self.numbers(name, DECIMALS)
        self.refuse(name, sizes < 0, "is a negative size")
        return np.where(sizes == MISSING, 0, sizes)

    def identifiers(self, name: str) -> Ints:
        """Whole numbers that may need all 64 bits. Only whether two are equal means anything."""
        try:
            exact: Ints = self._text(name).cast(pa.uint64()).to_numpy().view(np.int64)
        except pa.ArrowInvalid:
            rounded = pc.match_substring(self._text(name), "e", ignore_case=True).to_numpy(zero_copy_only=False)
            self.refuse(name, rounded, "has lost digits, as in a spreadsheet. Export the file again")
            return self.numbers(name)
        return exact

    def categories(self, name: str) -> tuple[list[str], Ints]:
        """The different texts in a column, and each row's index among them."""
        encoded = self._text(name).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)

    def codes(self, name: str, meanings: Mapping[str, int]) -> NDArray[np.uint8]:
        """Look each cell up in `meanings`, whose keys are in upper case."""
        texts, index = self.categories(name)
        codes = np.array([meanings.get(text.upper(), -1) for text in texts])[index]
        self.refuse(name, codes < 0, f"is not one of {', '.join(filter(None, meanings))}")
        return codes.astype(np.uint8)

    def times(self, name: str) -> Ints:
        """UTC nanoseconds, from ISO text or from a count of seconds, ms, µs or ns since 1970."""
        counts, bad = self._parse(name, 0)
        if bad == 0:
            return self._iso_times(name)
        if bad > 0:
            raise self.error(name, bad, "is not a time like those above it")
        self.refuse(name, counts == MISSING, "is empty, and a time is needed")
        for least, decimals in _EPOCH_UNITS:
            if counts[0] >= least:
                self.refuse(name, counts < least, "is not a time like those above it")
                return self.numbers(name, decimals)
        raise self.error(name, 0, "is too small to count seconds, ms, µs or ns since 1970")

    def _iso_times(self, name: str) -> Ints:
        text = self._text(name)
        zoned = pc.match_substring_regex(text[:1], r":\d\d.*(Z|[+-]\d\d(:?\d\d)?)$")[0].as_py()
        kind = pa.timestamp("ns", "UTC" if zoned else None)
        try:
            times: Ints = text.cast(kind).cast(pa.int64()).to_numpy()
        except pa.ArrowInvalid:
            row = _first_refused(text, kind)
            raise self.error(
                name, row, "is not a time. Write all of them like 2024-03-01T14:30:00.123456789Z"
            ) from None
        self.refuse(name, times < 0, "is before 1970")
        return times

    def _text(self, name: str) -> pa.Array:
        return pc.utf8_trim_whitespace(self.table[name].combine_chunks())

    def _parse(self, name: str, decimals: int) -> tuple[Ints, int]:
        cells = self.table[name].combine_chunks()
        _, offsets, text = cells.buffers()
        bounds = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1]
        values = np.empty(len(cells), np.int64)
        return values, _core.parse_decimals(bounds, np.frombuffer(text or b"", np.uint8), decimals, self.point, values)


def _first_refused(cells: pa.Array, kind: pa.DataType) -> int:
    """Arrow does not say where a cast failed, so halve the range until one cell is left."""
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            cells[low:middle].cast(kind)
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
