"""Tables whose columns have types: Parquet files, and pandas, Polars and Arrow tables in memory."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from leadline.data.io.block import RowBlock
from leadline.data.io.inputs import InputFile
from leadline.runtime.errors import LeadlineError

_BLOCK_ROWS = 32_768


def is_table(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__") or type(source).__name__ in ("DataFrame", "LazyFrame")


@dataclass(frozen=True)
class ArrowTable:
    name: str
    container: str
    inputs: tuple[InputFile, ...]
    header: list[str]
    batches: Callable[[list[int]], Iterable[pa.RecordBatch]]  # of the columns at these positions

    def __str__(self) -> str:
        return self.name

    @classmethod
    def in_memory(cls, source: Any) -> Self:
        with _arrow_errors("The table"):
            if type(source).__module__.startswith("pandas"):
                table = _from_pandas(source)
            else:
                table = pa.table(source.collect() if hasattr(source, "collect") else source)
        return cls("The table", "table", (), _header(table.schema), lambda at: table.select(at).to_batches(_BLOCK_ROWS))

    @classmethod
    def parquet(cls, source: InputFile) -> Self:
        import pyarrow.parquet

        @contextmanager
        def opened() -> Iterator[pyarrow.parquet.ParquetFile]:
            with _arrow_errors(source), source.path.open("rb") as file, tempfile.TemporaryFile() as unpacked:
                if packed := file.read(4) != b"PAR1":  # Parquet is read from its end, which a stream cannot offer
                    unpacked.writelines(source.blocks(1 << 20))
                yield pyarrow.parquet.ParquetFile(unpacked if packed else file, pre_buffer=False, buffer_size=1 << 20)

        def batches(at: list[int]) -> Iterator[pa.RecordBatch]:
            with opened() as file:
                names, done = [schema.names[index] for index in at], 0
                for batch in file.iter_batches(_BLOCK_ROWS, columns=names, use_threads=False):
                    done += len(batch)
                    source.position = source.size * done // max(file.metadata.num_rows, 1)
                    yield batch.select(names)

        with opened() as file:
            schema = file.schema_arrow
        return cls(str(source), "Parquet", (source,), _header(schema), batches)

    def blocks(self, columns: Mapping[str, int]) -> Iterator[RowBlock]:
        wanted, row = sorted(set(columns.values())), 1
        for batch in self.batches(wanted):
            if len(batch):
                cells = {name: batch.column(wanted.index(at)) for name, at in columns.items()}
                yield RowBlock(cells, f"{self}, row", row + np.arange(len(batch)))
            row += len(batch)


def _from_pandas(frame: Any) -> pa.Table:
    """With its index, which often holds the time."""
    try:
        return pa.Table.from_pandas(frame)
    except pa.ArrowException:
        return pa.Table.from_pandas(_with_mixed_columns_as_text(frame))


def _with_mixed_columns_as_text(frame: Any) -> Any:
    """Arrow refuses a column of both numbers and text. As text, it is read like a CSV file's."""
    mixed = []
    for name, column in frame.select_dtypes(include=object, exclude="string").items():
        try:
            pa.array(column, from_pandas=True)
        except pa.ArrowException:
            mixed.append(name)
    return frame.astype(dict.fromkeys(mixed, "string")) if mixed else frame


def _header(schema: pa.Schema) -> list[str]:
    """An unnamed pandas index counts as a time only if it has a time's type."""
    return [
        "row" if own.name.startswith("__index_level") and not pa.types.is_temporal(own.type) else own.name
        for own in schema
    ]


@contextmanager
def _arrow_errors(where: object) -> Iterator[None]:
    try:
        yield
    except LeadlineError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise LeadlineError(f"{where}: corrupt, cut off, or not a plain table ({str(error)[:200]}).") from error
