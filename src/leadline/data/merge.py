"""Decoding many files in parallel, and merging their records by time into one stream that has each record once."""

import pickle
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Generic

import numpy as np

from leadline.data.events import ReadStats, Updates
from leadline.data.futures import contract_of
from leadline.data.market import MISSING, Trades
from leadline.data.ordering import ordered_rows
from leadline.data.overlaps import merged, overlapping_groups, plan_overlaps
from leadline.data.survey import FileSpan
from leadline.data.vendors.reader import Rows, concat, lag, row_count, take
from leadline.runtime.threads import Item, thread_map

_MANY_FILES, _SMALL_RECORDS = 8, 8192


def merged_rows(
    spans: Sequence[FileSpan], size_decimals: int, workers: int, scratch: Path, stats: ReadStats
) -> Generator[Rows]:
    """Yields rows whose times never decrease, with `roll` set where a new contract begins."""
    contracts: dict[tuple[str, str], int] = {}

    def decode(span: FileSpan) -> Iterator[Rows]:
        by_book = np.array([contracts.setdefault(contract_of(book), len(contracts)) for book in span.reader.books])
        return (rows | {"book": by_book[rows["book"]]} for rows in ordered_rows(span, size_decimals, scratch))

    groups = thread_map(plan_overlaps, overlapping_groups(spans), workers)
    are_small = len(spans) >= _MANY_FILES and sum(span.coverage.records for span in spans) < _SMALL_RECORDS * len(spans)
    last_contract = None
    # Small files are decoded sooner than they are spooled.
    with closing(read_ahead(list(map(decode, spans)), 1 if are_small else workers, scratch)) as streams:
        in_order = chain.from_iterable(
            merged(plans, streams, stats) if plans[1:] else next(streams) for plans in groups
        )
        for rows in _coalesced(in_order) if are_small else in_order:
            contract = rows.pop("book")
            rows["roll"] = contract != lag(contract, contract[0] if last_contract is None else last_contract)
            last_contract = contract[-1]
            stats.count("times_moved_forward", rows.pop("late"))
            yield rows


def _coalesced(chunks: Iterable[Rows]) -> Iterator[Rows]:
    """Joins small chunks that have the same columns. Each costs the later steps as much as a thousand records."""
    for names, alike in groupby(chunks, tuple):
        small = list[Rows]()
        for rows in chain(alike, [{}]):
            if small and (not rows or sum(map(row_count, small)) + row_count(rows) > 2 * _SMALL_RECORDS):
                yield {name: np.concatenate([part[name] for part in small]) for name in names}
                small = []
            small.append(rows)


def join_trades(batches: Iterable[Updates], chunks: Iterator[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """Add separate trades, with `side`, `price` and `size`, each to the first update at or after its time."""
    pending: Rows = {}
    last_ts = -1
    for updates in batches:
        ts = updates.ts
        while not (row_count(pending) and pending["ts"][-1] > ts[-1]) and (rows := next(chunks, None)):
            pending = concat(pending, rows)
        if row_count(pending):
            due = int(np.searchsorted(pending["ts"], ts[-1], "right"))
            rows, pending = take(pending, slice(due)), take(pending, slice(due, None))
            update = np.searchsorted(ts, rows["ts"])
            # Before the first book, or in a gap between two, nobody can say which book a trade met.
            no_book = ((ts - lag(ts, last_ts) > gap_ns) | updates.breaks)[update] & (rows["ts"] < ts[update])
            faults = {"empty_trade": (rows["price"] == MISSING) | (rows["size"] == 0), "trade_without_book": no_book}
            trades = Trades(update, rows["price"], rows["size"], rows["side"], ts[update] - rows["ts"])
            kept = stats.drop_faulty(np.ones(due, dtype=bool), faults)
            stats.count("trades_between_updates", kept & (rows["ts"] < ts[update]))
            updates = replace(updates, trades=trades.where(kept))
        last_ts = ts[-1]
        yield updates
    stats.dropped["trade_without_book"] += row_count(pending) + sum(map(row_count, chunks))


def read_ahead(
    streams: Sequence[Iterator[Item]], workers: int, scratch: Path, stop: threading.Event | None = None
) -> Generator[Iterator[Item]]:
    """Yield the streams in order while threads run the next few. Those wait on disk, which bounds the memory.

    `stop` is set before the threads are awaited.
    """
    if workers == 1 or len(streams) < 2:
        yield from streams
        return
    stop = stop or threading.Event()
    with ThreadPoolExecutor(workers) as pool:
        try:
            ahead = deque(_Spool(stream, pool, stop, scratch) for stream in streams[1:workers])
            yield streams[0]
            for index in range(1, len(streams)):
                if index + workers - 1 < len(streams):
                    ahead.append(_Spool(streams[index + workers - 1], pool, stop, scratch))
                yield ahead.popleft().chunks()
        finally:
            stop.set()


class _Spool(Generic[Item]):
    """Writes a stream to a temporary file until its turn comes, and from then on passes it through."""

    def __init__(self, chunks: Iterator[Item], pool: ThreadPoolExecutor, stop: threading.Event, scratch: Path) -> None:
        self._chunks, self._stop = chunks, stop
        self._is_due, self._count = False, 0
        self._file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
        self._filling = pool.submit(self._fill)

    def __del__(self) -> None:
        self._file.close()

    def _fill(self) -> None:
        while not (self._is_due or self._stop.is_set()) and (rows := next(self._chunks, None)):
            pickle.dump(rows, self._file, pickle.HIGHEST_PROTOCOL)
            self._count += 1

    def chunks(self) -> Iterator[Item]:
        self._is_due = True
        self._filling.result()
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)
        self._file.close()
        yield from self._chunks
