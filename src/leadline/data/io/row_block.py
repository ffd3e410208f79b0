"""Blocks of table rows, from Parquet, Feather, memory or text, and the exact conversion of their cells to integers."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.io.files import InputFile
from leadline.data.market import MISSING, Ints, Mask
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

_MAX_EXACT_FLOAT = 1e15  # below this, rounding a scaled float64 recovers the decimal that it stood for
_BLOCK_ROWS = 32_768
SPACE, CURRENCY_SIGN = "[ \u00a0\u2009\u202f]", r"(?:US|[ACR]|HK)?\$|[€£¥₹₩]"
THOUSANDS_MARK = "[,.' \u00a0\u2009\u202f\u2019\ufffd]"  # in any locale
# Ways to write that there is no number. CTP fills an empty level with the largest double.
_NO_NUMBER = r"(?i)^(#?n/a|<na>|nan|none|null|--|-?1[.,]?79769\d*(e\+?308|\d{300}.*))$"


class SizeOverflowError(Exception):
    """A size does not fit in 64 bits with this many decimals."""


@dataclass(frozen=True)
class RowBlock:
    columns: Mapping[str, pa.Array | pa.ChunkedArray]
    location: str  # what precedes a line number in a message, such as "trades.csv, line"
    lines: Ints
    decimal_mark: str = "."

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def where(self, keep: Mask) -> "RowBlock":
        if keep.all():
            return self
        columns = {name: cells.filter(keep) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[keep])

    def error(self, name: str, row: int, cause: str) -> LeadlineError:
        cell = self.text(name)[row].as_py()[:60]
        return LeadlineError(f"{self.location} {self.lines[row]:,}, column {name}: {cell!r} {cause}.")

    def reject(self, name: str, invalid: Mask, cause: str) -> None:
        """Raise an error that quotes the first cell that `invalid` marks, if there is one."""
        if invalid.any():
            raise self.error(name, int(invalid.argmax()), cause)

    def cells(self, name: str) -> pa.Array:
        cells = self.columns[name]
        return cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells

    def text(self, name: str) -> pa.Array:
        """Return a column as trimmed strings, which are empty where it is null."""
        cells = self.cells(name)
        try:
            if pa.types.is_dictionary(cells.type):
                cells = cells.cast(pa.dictionary(cells.type.index_type, pa.string()))
            return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), " \t\0\u00a0\u202f")
        except pa.ArrowException as error:
            raise LeadlineError(
                f"{self.location} {self.lines[0]:,}: column {name} holds {cells.type}, not plain values."
            ) from error

    def parse(self, name: str, decimals: int) -> tuple[Ints, int]:
        """Return each cell times 10^decimals (MISSING if empty), and the first row that is not a number, or -1."""
        cells = self.cells(name)
        if pa.types.is_float64(cells.type) or pa.types.is_integer(cells.type):
            with np.errstate(over="ignore"):
                scaled = cells.to_numpy(zero_copy_only=False) * 10.0**decimals
            if not (np.abs(scaled) >= _MAX_EXACT_FLOAT).any():
                scaled[empty := np.isnan(scaled)] = 0
                values = np.rint(scaled, out=scaled).astype(np.int64)
                values[empty] = MISSING
                return values, -1
        if cells.type != pa.string() or cells.null_count:
            cells = self.text(name)
        values, bad_row = _parse(cells, decimals, self.decimal_mark)
        return (values, bad_row) if bad_row < 0 else _parse(self._bare_numbers(name), decimals, self.decimal_mark)

    def numbers(self, name: str, decimals: int = 0, *, required: bool = False) -> Ints:
        values, bad_row = self.parse(name, decimals)
        if bad_row >= 0:
            cause = f"is not a number with the decimal mark {self.decimal_mark!r} (data.decimal), or is too large"
            raise self.error(name, bad_row, cause)
        if required:
            self.reject(name, values == MISSING, "is empty, and a number is needed")
        return values

    def floats(self, name: str, advice: str = "") -> np.typing.NDArray[np.floating]:
        """Returns a column of any size and precision, with NaN where it is empty. True is 1, and false 0."""
        cells = self.cells(name)
        if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
            wide = cells if cells.type == pa.float32() else cells.cast(pa.float64(), safe=False)
            return np.asarray(wide.to_numpy(zero_copy_only=False))
        text = pc.utf8_lower(pc.replace_substring(self._bare_numbers(name), self.decimal_mark, "."))
        for word, number in ("^true$", "1"), ("^false$", "0"), ("^(|n/?a|null|none|<na>)$", "nan"):
            text = pc.replace_substring_regex(text, word, number)
        is_number = pc.match_substring_regex(text, r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf(inity)?)$")
        self.reject(name, ~is_number.to_numpy(zero_copy_only=False), f"is not a number{advice}")
        return np.asarray(text.cast(pa.float64()).to_numpy())

    def sizes(self, name: str, decimals: int, unknown: int = 0) -> Ints:
        """Return each cell times 10^decimals, or 0 where it is empty or `unknown`."""
        sizes, bad_row = self.parse(name, decimals)
        if bad_row >= 0:
            self.numbers(name)  # raises if fewer decimals would not help
            raise SizeOverflowError(str(self.error(name, bad_row, "is too large a size")))
        if unknown:
            sizes = np.where(sizes == unknown * 10**decimals, 0, sizes)
        self.reject(name, sizes < 0, "is a negative size")
        return np.where(sizes == MISSING, 0, sizes)

    def identifiers(self, name: str) -> Ints:
        """Return ids that may need all 64 bits. They wrap round, so compare them only for equality."""
        try:
            exact: Ints = self.text(name).cast(pa.uint64()).to_numpy().view(np.int64)
        except pa.ArrowInvalid:
            self.require_full_precision(name)
            return self.numbers(name)
        return exact

    def require_full_precision(self, name: str) -> None:
        """Reject long numbers that a spreadsheet has rounded, such as 1.70930E+18."""
        if not pa.types.is_string(self.cells(name).type):
            return
        short = pc.match_substring_regex(self.text(name), r"^\d([.,]\d{0,6})?[eE]").to_numpy(zero_copy_only=False)
        if short.all():
            is_long = self.numbers(name) >= 10**11
            self.reject(name, is_long, "has lost digits, as in a spreadsheet. Export the file again")

    def is_present(self, name: str) -> Mask:
        """Marks the cells that are not empty, and hold no word for that."""
        blank = pc.match_substring_regex(self.text(name), "(?i)^(|nan|nat|n/?a|null|none|<na>)$")
        return ~np.asarray(blank.to_numpy(zero_copy_only=False), bool)

    def categories(self, name: str) -> tuple[list[str], Ints]:
        """Return the distinct strings in a column, and each row's index among them."""
        encoded = self.text(name).dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy().astype(np.int64)

    def codes(self, name: str, meanings: Mapping[str, int]) -> Ints:
        """Look each cell up in `meanings`, whose keys are in upper case."""
        texts, index = self.categories(name)
        codes: Ints = np.array([meanings.get(text.upper(), MISSING) for text in texts])[index]
        self.reject(name, codes == MISSING, f"is not one of {', '.join(filter(None, meanings))}")
        return codes

    def _bare_numbers(self, name: str) -> pa.Array:
        """Returns a column's text without currency signs, thousands marks, or words for a missing value."""
        # Excel's one-byte no-break space and euro sign are both decoded as U+FFFD.
        signs = f"{SPACE}*(?:{CURRENCY_SIGN}){SPACE}*|[ \ufffd]\ufffd$"
        text = pc.replace_substring_regex(self.text(name), f"{signs}|{_NO_NUMBER}", "")
        text = pc.replace_substring_regex(text, "^\u2212(.+)$|^\\((.+)\\)$|^([^-]+)-$", r"-\1\2\3")  # negatives
        mark = THOUSANDS_MARK.replace(self.decimal_mark, "")
        grouped = rf"^-?[1-9]\d{{0,2}}(({mark})\d{{3}})+({re.escape(self.decimal_mark)}\d*)?$"
        return pc.if_else(pc.match_substring_regex(text, grouped), pc.replace_substring_regex(text, mark, ""), text)


def _parse(cells: pa.Array, decimals: int, decimal_mark: str) -> tuple[Ints, int]:
    _, offsets, text = cells.buffers()
    bounds = np.frombuffer(offsets, np.int32)[cells.offset : cells.offset + len(cells) + 1]
    values = np.empty(len(cells), np.int64)
    return values, _core.parse_decimals(bounds, np.frombuffer(text or b"", np.uint8), decimals, decimal_mark, values)


def is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") or type(source).__name__ in ("DataFrame", "LazyFrame", "Series")


@dataclass(frozen=True)
class ArrowTable:
    """A typed table, which is read through the same attributes and `blocks` method as a `CsvFile`."""

    name: str
    container: str  # as the name of the format shows it
    inputs: tuple[InputFile, ...]
    batches: Callable[[list[int]], Iterable[pa.RecordBatch]]  # reads the columns at the given positions
    header: list[str]
    tickers: tuple[str, ...] = ()  # each column's, where the header has two levels
    metadata: Mapping[bytes, bytes] | None = None

    def __str__(self) -> str:
        return self.name

    @classmethod
    def in_memory(cls, source: Any) -> Self:
        with _arrow_errors("The table"):
            if type(source).__module__.startswith("pandas"):
                table = _from_pandas(source.to_frame() if source.ndim == 1 else source)
            else:
                table = pa.table(source.collect() if hasattr(source, "collect") else source)

        def batches(indices: list[int]) -> Iterator[pa.RecordBatch]:
            yield from table.select(indices).to_batches(_BLOCK_ROWS)

        return cls("The table", "table", (), batches, *_header(table.schema))

    @classmethod
    def parquet(cls, source: InputFile) -> Self:
        import pyarrow.parquet

        @contextmanager
        def open_file() -> Iterator[pyarrow.parquet.ParquetFile]:
            with _seekable(source, b"PAR1") as file:
                yield pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20)

        def batches(indices: list[int]) -> Iterator[pa.RecordBatch]:
            with open_file() as file:
                names, rows_read = [schema.names[index] for index in indices], 0
                for batch in file.iter_batches(_BLOCK_ROWS, columns=names, use_threads=False):
                    rows_read += len(batch)
                    source.position = source.size * rows_read // max(file.metadata.num_rows, 1)
                    yield batch.select(names)

        with open_file() as file:
            schema = file.schema_arrow
        return cls(str(source), "Parquet", (source,), batches, *_header(schema))

    @classmethod
    def feather(cls, source: InputFile) -> Self:
        def batches(indices: list[int]) -> Iterator[pa.RecordBatch]:
            with _seekable(source, b"ARROW1") as file:
                options = pa.ipc.IpcReadOptions(included_fields=indices, use_threads=False)
                reader = pa.ipc.open_file(file, options=options)
                for number in range(reader.num_record_batches):
                    source.position = source.size * number // reader.num_record_batches
                    yield from pa.table(reader.get_batch(number)).to_batches(_BLOCK_ROWS)

        with _seekable(source, b"ARROW1") as file:
            schema = pa.ipc.open_file(file).schema
        return cls(str(source), "Feather", (source,), batches, *_header(schema))

    def blocks(self, columns: Mapping[str, int]) -> Iterator[RowBlock]:
        indices, row = sorted(set(columns.values())), 1
        for batch in self.batches(indices):
            if len(batch):
                cells = {name: batch.column(indices.index(index)) for name, index in columns.items()}
                yield RowBlock(cells, f"{self}, row", row + np.arange(len(batch)))
            row += len(batch)


@contextmanager
def _seekable(source: InputFile, magic: bytes) -> Iterator[IO[bytes]]:
    """Opens a file that is read from its end. If it is compressed or in an archive, it is unpacked first."""
    with _arrow_errors(source), source.path.open("rb") as file, tempfile.TemporaryFile() as unpacked:
        is_packed = file.read(len(magic)) != magic
        if is_packed:
            unpacked.writelines(source.blocks(1 << 20))
        yield unpacked if is_packed else file


def _from_pandas(frame: Any) -> pa.Table:
    """Convert a frame together with its index, which often holds the time."""
    try:
        return pa.Table.from_pandas(frame)
    except pa.ArrowException:
        mixed = []
    # Arrow refuses a column of both numbers and text. As text, it is read like a CSV file's.
    for name, column in frame.select_dtypes(include=object, exclude="string").items():
        try:
            pa.array(column, from_pandas=True)
        except pa.ArrowException:
            mixed.append(name)
    return pa.Table.from_pandas(frame.astype(dict.fromkeys(mixed, "string")) if mixed else frame)


def _header(schema: pa.Schema) -> tuple[list[str], tuple[str, ...], Mapping[bytes, bytes] | None]:
    """Returns the columns' names, their tickers where pandas had two levels of names (yfinance), and the metadata."""
    # An unnamed pandas index is renamed unless it holds times, so as not to pass for them.
    header = [
        "row" if field.name.startswith("__index_level") and not pa.types.is_temporal(field.type) else field.name
        for field in schema
    ]
    pairs = [match.groups() if (match := re.fullmatch(r"\('(.*)', '(.*)'\)", name)) else (name, "") for name in header]
    if any(second.lower() == "close" for _, second in pairs):
        pairs = [(second, first) if second else (first, "") for first, second in pairs]
    return [name for name, _ in pairs], tuple(ticker for _, ticker in pairs), schema.metadata


@contextmanager
def _arrow_errors(where: object) -> Iterator[None]:
    try:
        yield
    except LeadlineError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LeadlineError(f"{where}: corrupt, cut off, or not a plain table ({str(error)[:200]}).") from error
