"""Books that come as diffs: following their update ids, keeping their levels, and joining their trades."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from leadline.data.events import ReadStats, Updates, any_in_update, forward_fill, update_of_row, with_matches
from leadline.data.market import LEVELS, NANO, Ints, Mask, Trades, no_matches
from leadline.data.vendors.reader import Rows, concat, places_in_runs, row_count, take, whole_updates
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

CLEAR_THROUGH, LIMIT_DEPTH = -1, -2  # in place of a size, the commands of `LevelBook` in native/data/books.hpp
# After the range of its rows, the fields of `MessageHeader` in native/data/sequencer.hpp.
_HEADER = "ts", "traded", "snapshot", "restarts", "roll", "first_id", "last_id", "previous_id"
_FRESH_NS = NANO  # the slowest depth streams send an update a second


def synchronise(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
    """Yield the rows of the messages to apply, in order, with `wipe` and `breaks`. `ends` marks a message's last row.

    A book starts from a snapshot, which arrives some messages after it was taken. So diffs are buffered until it comes;
    those that it already contains are dropped, and the rest take its time. A gap in the ids loses the book until the
    next snapshot.
    """
    sequencer = _core.Sequencer()
    pending: Rows = {}
    for chunk in whole_updates(chunks, lambda rows: {"ends": rows["ends"]}, stats):
        rows = concat(pending, chunk)
        stops = row_count(pending) + np.flatnonzero(chunk["ends"]) + 1
        starts = np.r_[row_count(pending), stops[:-1]]
        applied = sequencer.process(np.column_stack([starts, stops, *(rows[name][starts] for name in _HEADER)]))
        *dropped, gaps = sequencer.take_counts()
        stats.dropped.update(
            dict(zip(("trade_without_book", "stale_message", "awaiting_snapshot"), dropped, strict=True))
        )
        stats.counts["sequence_gaps"] += gaps
        if len(applied):
            start, stop, ts, wipe, breaks = applied.T
            message = np.repeat(np.arange(len(start)), stop - start)
            within = places_in_runs(message)
            flags = {"wipe": (wipe != 0)[message] & (within == 0), "breaks": (breaks != 0)[message], "ts": ts[message]}
            columns = {name: column for name, column in rows.items() if name not in _HEADER or name == "traded"}
            is_unbroken = (start[1:] == stop[:-1]).all()
            yield take(columns, slice(start[0], stop[-1]) if is_unbroken else start[message] + within) | flags
        pending = take(rows, slice(sequencer.forget_rows(row_count(rows)), None))
    stats.dropped["awaiting_snapshot"] += sequencer.num_buffered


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
