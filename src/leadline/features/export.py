"""A market's features and labels as Arrow columns, and the table that holds them with its events."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from leadline.data.export import event_columns
from leadline.data.market import Float32Array, Market
from leadline.features.labels import Horizon, Labeller
from leadline.features.sets import FEATURE_SETS, compute_features
from leadline.runtime.files import atomic_write
from leadline.runtime.messages import progress
from leadline.runtime.threads import chunks

_CHUNK_EVENTS = 1 << 16


def feature_columns(market: Market, standard: Float32Array, rows: slice) -> dict[str, pa.Array]:
    by_column = np.empty_like(standard[rows].T, order="C")
    for part in chunks(len(standard[rows]), 2048):  # which stay in the processor's cache
        by_column[:, part] = standard[rows][part].T
    columns = dict(zip(FEATURE_SETS[market.kind].names, map(pa.array, by_column), strict=True))
    return columns | {name: pa.array(values[rows], from_pandas=True) for name, (values, _) in market.extra.items()}


def label_columns(labeller: Labeller, rows: slice, horizons: Sequence[Horizon], latency_ns: int) -> dict[str, pa.Array]:
    events = range(rows.start, rows.stop)
    return {f"move_{h}": pa.array(labeller.moves_or_nan(events, h, latency_ns), from_pandas=True) for h in horizons}


def write_table(path: Path, market: Market, horizons: Sequence[Horizon], latency_ns: int) -> None:
    """Writes the events with their features and labels. A feature that is named like another column gets a suffix."""
    from pyarrow.parquet import ParquetWriter

    depth, standard, labeller = market.depth(len(market)), compute_features(market), Labeller(market)

    def chunk(rows: slice) -> pa.Table:
        events, labels = event_columns(market, rows, depth), label_columns(labeller, rows, horizons, latency_ns)
        features = feature_columns(market, standard, rows)
        renamed = {name + "_feature" * (name in events or name in labels): column for name, column in features.items()}
        return pa.table(events | renamed | labels, metadata={"leadline": "table"})

    schema = chunk(slice(0, 1)).schema
    repetitive = [field.name for field in schema if field.type == pa.float64()]  # prices, sizes and moves
    with (
        atomic_write(path) as file,
        ParquetWriter(file, schema, use_dictionary=repetitive) as writer,
        progress("Writing", len(market), quiet=len(market) < 16 * _CHUNK_EVENTS) as show,
    ):
        for rows in chunks(len(market), _CHUNK_EVENTS):
            writer.write_table(chunk(rows))
            show(rows.stop, "")
