"""Tardis's incremental L2, where each row sets the size at one price. `levels.py` reads its other files."""

from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.events import ReadStats, Updates, forward_fill
from leadline.data.io.row_block import RowBlock
from leadline.data.market import Ints
from leadline.data.vendors.diffs import apply_diffs
from leadline.data.vendors.reader import Rows, lag, last_of_run, lead, take, whole_updates
from leadline.data.vendors.tables import TableReader


class IncrementalL2Reader(TableReader):
    schema = "incremental L2"
    is_incremental = True

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        return {"ends": last_of_run(ts)}

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        return {
            "snapshot": block.codes("is_snapshot", {"TRUE": 1, "FALSE": 0, "1": 1, "0": 0}) == 1,
            "side": block.codes("side", {"BID": 1, "BUY": 1, "ASK": -1, "SELL": -1}).astype(np.int8),
            "price": self.prices(block, "price", required=True),
            "size": block.sizes("size", size_decimals),
        }

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        def mark_ends(rows: Rows) -> Rows:
            return {"ends": last_of_run(rows["ts"]) | lead(rows["breaks"], False)}

        diffs = whole_updates(_from_first_snapshot(chunks, stats), mark_ends, stats)
        return apply_diffs(diffs, self.name, gap_ns, stats)


def _from_first_snapshot(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
    """Drop the diffs before a contract's first snapshot. A snapshot is one message, so its rows share one time."""
    in_snapshot, last_ts, has_book = False, -1, False
    for rows in chunks:
        snapshot, ts = rows["snapshot"], rows["ts"]
        wipe = snapshot & (~lag(snapshot, in_snapshot) | (ts != lag(ts, last_ts)) | rows["roll"])
        usable = forward_fill(snapshot, snapshot | rows["roll"], has_book)
        breaks = usable & (rows["roll"] | ~lag(usable, has_book))
        in_snapshot, last_ts, has_book = snapshot[-1], ts[-1], usable[-1]
        stats.drop("awaiting_snapshot", ~usable)
        if usable.any():
            yield take(rows | {"wipe": wipe, "breaks": breaks, "traded": np.zeros_like(wipe)}, usable)
