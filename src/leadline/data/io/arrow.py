"""Tables whose columns have types: Parquet files, and pandas, Polars and Arrow tables in memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.runtime.errors import LeadlineError

_BLOCK_ROWS = 32_768


def is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") or type(source).__name__ in ("DataFrame", "LazyFrame")


@dataclass(frozen=True)
class ArrowTable:
    """A typed table, which is read through the same attributes and `blocks` method as a `CsvFile`."""

    name: str
    container: str  # as the name of the format shows it
    inputs: tuple[InputFile, ...]
    header: list[str]
    batches: Callable[[list[int]], Iterable[pa.RecordBatch]]  # reads the columns at the given positions

    def __str__(self) -> str:
        return self.name

    @classmethod
    def in_memory(cls, source: Any) -> Self:
        with _arrow_errors("The table"):
            if type(source).__module__.startswith("pandas"):
                table = _from_pandas(source)
            else:
                table = pa.table(source.collect() if hasattr(source, "collect") else source)
        header = _header(table.schema)
        return cls("The table", "table", (), header, lambda indices: table.select(indices).to_batches(_BLOCK_ROWS))

    @classmethod
    def parquet(cls, source: InputFile) -> Self:
        import pyarrow.parquet

        @contextmanager
        def open_file() -> Iterator[pyarrow.parquet.ParquetFile]:
            with _arrow_errors(source), source.path.open("rb") as file, tempfile.TemporaryFile() as unpacked:
                compressed = file.read(4) != b"PAR1"
                if compressed:  # Parquet is read from its end, which a stream cannot offer
                    unpacked.writelines(source.blocks(1 << 20))
                yield pyarrow.parquet.ParquetFile(
                    unpacked if compressed else file, pre_buffer=False, buffer_size=1 << 20
                )

        def batches(indices: list[int]) -> Iterator[pa.RecordBatch]:
            with open_file() as file:
                names, rows_read = [schema.names[index] for index in indices], 0
                for batch in file.iter_batches(_BLOCK_ROWS, columns=names, use_threads=False):
                    rows_read += len(batch)
                    source.position = source.size * rows_read // max(file.metadata.num_rows, 1)
                    yield batch.select(names)

        with open_file() as file:
            schema = file.schema_arrow
        return cls(str(source), "Parquet", (source,), _header(schema), batches)

    def blocks(self, columns: Mapping[str, int]) -> Iterator[RowBlock]:
        indices, row = sorted(set(columns.values())), 1
        for batch in self.batches(indices):
            if len(batch):
                cells = {name: batch.column(indices.index(index)) for name, index in columns.items()}
                yield RowBlock(cells, f"{self}, row", row + np.arange(len(batch)))
            row += len(batch)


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


def _header(schema: pa.Schema) -> list[str]:
    """Return the column names. An unnamed pandas index is renamed unless it holds times, so as not to pass for them."""
    return [
        "row" if field.name.startswith("__index_level") and not pa.types.is_temporal(field.type) else field.name
        for field in schema
    ]


@contextmanager
def _arrow_errors(where: object) -> Iterator[None]:
    try:
        yield
    except LeadlineError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LeadlineError(f"{where}: corrupt, cut off, or not a plain table ({str(error)[:200]}).") from error
