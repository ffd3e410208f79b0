"""Books that come as diffs: following their update ids, keeping their levels, and joining their trades."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leadline.data.events import ReadStats, Updates, any_in_update, forward_fill, update_of_row, with_matches
from leadline.data.market import LEVELS, NANO, Ints, Mask, Trades, no_matches
from leadline.data.vendors.reader import Rows, concat, row_count, take, whole_updates
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

CLEAR_THROUGH, LIMIT_DEPTH = -1, -2  # in place of a size, the commands of `LevelBook` in native/data/books.hpp
_MAX_BUFFERED = 20_000  # messages; a snapshot takes a second or so to arrive
_FRESH_NS = NANO  # the slowest depth streams send an update a second


class _Header(NamedTuple):
    start: int  # the range of its rows
    stop: int
    ts: int
    traded: bool
    snapshot: bool
    restarts: bool  # a snapshot that counts whatever its id
    roll: bool
    first_id: int
    last_id: int
    previous_id: int  # -1 where the ids count one by one instead, as on spot markets


def synchronise(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
    """Yield the rows of the messages to apply, in order, with `wipe` and `breaks`. `ends` marks a message's last row.

    A book starts from a snapshot, which arrives some messages after it was taken. So diffs are buffered until it comes;
    those that it already contains are dropped, and the rest take its time. A gap in the ids loses the book until the
    next snapshot.
    """
    sequencer = _Sequencer(stats)
    pending: Rows = {}
    for chunk in whole_updates(chunks, lambda rows: {"ends": rows["ends"]}, stats):
        rows = concat(pending, chunk)
        stops = row_count(pending) + np.flatnonzero(chunk["ends"]) + 1
        starts = np.r_[row_count(pending), stops[:-1]]
        columns = (starts, stops, *(rows[name][starts] for name in _Header._fields[2:]))
        for fields in zip(*(column.tolist() for column in columns), strict=True):
            sequencer.process(_Header(*fields))

        if applied := sequencer.applied:
            start, stop, ts, wipe, breaks = (np.array(column) for column in zip(*applied, strict=True))
            message = np.repeat(np.arange(len(start)), stop - start)
            within = np.arange(len(message)) - np.searchsorted(message, message)
            flags = {"wipe": wipe[message] & (within == 0), "breaks": breaks[message]}
            yield take(rows, start[message] + within) | flags | {"ts": ts[message]}
            applied.clear()
        first = sequencer.buffered[0].start if sequencer.buffered else row_count(rows)
        pending = take(rows, slice(first, None))
        sequencer.buffered = deque(
            diff._replace(start=diff.start - first, stop=diff.stop - first) for diff in sequencer.buffered
        )
    stats.dropped["awaiting_snapshot"] += len(sequencer.buffered)


class _Sequencer:
    def __init__(self, stats: ReadStats) -> None:
        self._stats = stats
        self.buffered: deque[_Header] = deque()
        self.applied: list[tuple[int, int, int, bool, bool]] = []  # start, stop, ts, wipe, breaks
        self._last_id: int | None = None  # None while there is no book
        self._after_snapshot = False

    def process(self, message: _Header) -> None:
        if message.roll:
            self._last_id = None
        if message.traded and self._last_id is None:
            self._stats.dropped["trade_without_book"] += 1
        elif message.traded:
            self._apply(message)
        elif message.snapshot:
            self._on_snapshot(message)
        else:
            self._on_diff(message)

    def _on_snapshot(self, message: _Header) -> None:
        if self._last_id is not None and message.last_id <= self._last_id and not message.restarts:
            self._stats.dropped["stale_message"] += 1
            return
        self.applied.append((message.start, message.stop, message.ts, True, self._last_id is None))
        self._last_id, self._after_snapshot = message.last_id, True
        pending, self.buffered = self.buffered, deque()
        if message.restarts:
            self._stats.dropped["awaiting_snapshot"] += len(pending)
        else:
            for diff in pending:
                self._on_diff(diff._replace(ts=message.ts))

    def _on_diff(self, message: _Header) -> None:
        last = self._last_id
        is_chained = message.previous_id >= 0
        if last is not None:
            # On Binance's futures, the diff that ends at the snapshot's id is the one that must come first.
            is_old = message.last_id < last or (message.last_id == last and not (is_chained and self._after_snapshot))
            if is_old and message.previous_id != last:  # OKX may repeat or reset its id, and keeps the chain
                self._stats.dropped["stale_message"] += 1
                return
            linked = message.previous_id <= last or (self._after_snapshot and message.first_id <= last)
            if linked if is_chained else message.first_id <= last + 1:
                self._apply(message)
                self._last_id, self._after_snapshot = message.last_id, False
                return
            self._stats.counts["sequence_gaps"] += 1
            self._last_id = None
        self.buffered.append(message)
        if len(self.buffered) > _MAX_BUFFERED:
            self.buffered.popleft()
            self._stats.dropped["awaiting_snapshot"] += 1

    def _apply(self, message: _Header) -> None:
        self.applied.append((message.start, message.stop, message.ts, False, False))


def book_updates(chunks: Iterable[Rows], find_ends: Callable[[Rows], Mask], stats: ReadStats) -> Iterator[Rows]:
    """Recut chunks as `whole_updates` does, for rows with trades. `find_ends` ends no update of trades alone.

    Trades that end the data have no next update to join. They make one of their own, if the book is still fresh.
    """
    book_ts = 0

    def mark(rows: Rows) -> Rows:
        nonlocal book_ts
        book_ts = rows["ts"][~rows["traded"]].max(initial=book_ts)
        ends = find_ends(rows)
        ends[-1] |= rows["ts"][-1] - book_ts <= _FRESH_NS
        return {"ends": ends}

    return whole_updates(chunks, mark, stats)


def apply_diffs(chunks: Iterable[Rows], where: str, gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """Keep a book from chunks of whole updates, and yield its levels at the end of each.

    The rows have `side` (+1 bid, -1 ask, 0 neither), `price` and `size`, and the masks `ends`, `traded`, `wipe` (the
    book is cleared first) and `breaks` (a new segment starts).
    """
    book = _core.LevelBook()

    def replay(rows: Rows, levels: Ints, match_counts: Ints) -> Ints:
        side = np.where(rows["traded"], 0, rows["side"])
        book.replay(side, rows["price"], rows["size"], rows["wipe"], rows["ends"], levels)
        stats.counts["stale_levels_evicted"] = book.evicted
        return no_matches()

    return replay_updates(chunks, replay, where, gap_ns, stats)


def replay_updates(
    chunks: Iterable[Rows], replay: Callable[[Rows, Ints, Ints], Ints], where: str, gap_ns: int, stats: ReadStats
) -> Iterator[Updates]:
    """Yield each chunk's updates with their trades. `replay` applies the rows to a book, as `OrderBook.replay`."""
    last_order = 0
    for rows in chunks:
        ends, traded = rows["ends"], rows["traded"]
        levels = np.empty((np.count_nonzero(ends), 4, LEVELS), np.int64)
        try:
            matches = replay(rows, levels, match_counts := np.zeros(len(ends), np.int64))
        except (ValueError, OverflowError) as error:
            raise LeadlineError(f"{where}: {error}, which is the limit.") from error
        ts, breaks = rows["ts"][ends], any_in_update(rows["breaks"], ends)
        trades = Trades(update_of_row(ends), rows["price"], rows["size"], rows["side"]).where(traded)
        wait_ns = ts[trades.event] - rows["ts"][traded]
        lost = breaks[trades.event] | (wait_ns > gap_ns)
        stats.drop("trade_without_book", lost)
        stats.count("trades_between_updates", (wait_ns > 0) & ~lost)
        trades = with_matches(replace(trades, lead_ns=wait_ns), match_counts, traded).where(~lost)
        order = None
        if "exchange_order" in rows:
            order = forward_fill(rows["exchange_order"], ~traded, last_order)[ends]
            last_order = order[-1]
        yield Updates(ts, levels, breaks, trades, matches=matches, exchange_order=order)
