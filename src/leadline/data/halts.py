"""Trading halts, from the exchange's status records."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from leadline.data.events import ReadStats, Updates
from leadline.data.market import DAY_NS, BookKey, Mask, iso
from leadline.data.selection import Selection
from leadline.data.vendors.databento import DbnReader
from leadline.data.vendors.reader import Reader, Rows, lag, take

# Databento's status actions. They count where a record does not say whether the instrument is trading.
_TRADING, _HALTS = 7, (8, 9, 10)  # a halt, a pause, a suspension
_CLOSURES = 1, 2, 3, 12, 13, 15  # before the open or an auction, quoting only, after the close, not available


class Status(NamedTuple):
    ts: int
    publisher: str
    is_stopped: bool
    is_halt: bool  # as opposed to the schedule's closures


def apply_halts(batches: Iterator[Updates], changes: list[int]) -> Iterator[Updates]:
    """Marks the updates as halted from when a stop of trading was received, and breaks the segment at each change."""
    if not changes:
        yield from batches
        return
    change_ts, last_count = np.array(changes), 0
    for updates in batches:
        count = np.searchsorted(change_ts, updates.ts, "right")
        breaks, last_count = updates.breaks | (count != lag(count, last_count)), count[-1]
        halted = (count % 2 == 1) | updates.unusable.get("halted", False)
        yield replace(updates, breaks=breaks, unusable={**updates.unusable, "halted": halted})


def trading_changes(selection: Selection, stats: ReadStats) -> list[int]:
    """Returns the times at which trading stops and resumes, in turn. Each day follows the contract that is read."""
    statuses = _statuses(selection, stats)
    if not statuses:
        return []
    symbols, traded_days = {}, set()
    for survey in selection.books.values():
        for (book, day), coverage in survey.items():
            symbols[day] = book.symbol
            traded_days |= {day} if coverage.volume else set()
    states, uncovered = list[tuple[int, bool]](), []
    for day, symbol in sorted(symbols.items()):
        history = statuses.get(symbol, [])
        first, stop = (bisect_left(history, (midnight * DAY_NS,)) for midnight in (day, day + 1))
        is_stopped = first > 0 and history[first - 1].is_stopped
        if is_stopped and first == stop and (day in traded_days or not history[first - 1].is_halt):
            is_stopped = False  # the records leave this day out, and with it the open
            uncovered.append(day)
        states += [(day * DAY_NS, is_stopped), *((status.ts, status.is_stopped) for status in history[first:stop])]
    if uncovered:
        stats.warnings.append(
            f"The status records say nothing of {selection.symbol} on {iso(uncovered[0] * DAY_NS)[:10]}, so it is "
            "taken to be trading. Halts on days without such records are not known."
        )
    changes: list[int] = []
    for ts, is_stopped in dict(states).items():  # of those at one time, the last holds
        if is_stopped != len(changes) % 2:
            changes.append(ts)
    return changes


def _statuses(selection: Selection, stats: ReadStats) -> dict[str, list[Status]]:
    """Returns each selected symbol's statuses by time. A book of several venues stops when they all have."""
    captures = [reader for reader in selection.books if isinstance(reader, DbnReader) and reader.statuses]
    if not (captures or selection.statuses):
        return {}
    book_days = [key for survey in selection.books.values() for key in survey]
    names = {selection.symbol: book_days[0][0].symbol} if all(book.guessed for book, _ in book_days) else {}
    names |= {book.symbol: book.symbol for book, _ in book_days}
    # An id holds for one day of one venue. It finds the contract behind a name like ES.c.0.
    by_id = {(book.instrument_id, book.publisher, day): book.symbol for book, day in book_days if book.instrument_id}
    ids = {instrument_id for instrument_id, _, _ in by_id}

    def symbol_of(book: BookKey, day: int) -> str | None:
        if book.publisher and selection.publisher not in ("", book.publisher):
            return None
        keys = [(book.instrument_id, publisher, day) for publisher in (book.publisher, "")]
        return names.get(book.symbol) or next(filter(None, map(by_id.get, keys)), None)

    statuses: dict[str, list[Status]] = defaultdict(list)
    for reader in *selection.statuses, *captures:
        wanted = np.array([book.symbol in names or book.instrument_id in ids for book in reader.books])
        for book, status in _read(reader, wanted):
            if symbol := symbol_of(book, status.ts // DAY_NS):
                statuses[symbol].append(status)
    for reader in selection.statuses:
        if any(file.truncated for file in reader.inputs):
            stats.warnings.append(
                f"{reader.inputs[0].name}: the file is cut off at its end. Later halts are not known."
            )
    if selection.statuses and not statuses:
        stats.notes.append(f"The status files hold nothing on {selection.symbol}, so they were not used.")
    for history in statuses.values():
        history.sort(key=lambda status: status.ts)
        stopped: dict[str, bool] = {}
        for index, status in enumerate(history):
            stopped[status.publisher] = status.is_stopped
            history[index] = status._replace(is_stopped=all(stopped.values()))
    return statuses


def _read(reader: Reader, wanted: Mask) -> Iterator[tuple[BookKey, Status]]:
    """Yields the wanted books' records that say whether they trade, as a change of short-sale rules may not."""
    if isinstance(reader, DbnReader) and reader.statuses:
        chunks: Iterator[Rows] = (take(rows, wanted[rows["book"]]) for rows in reader.statuses)
    else:
        chunks = reader.decode(lambda rows: wanted[rows["book"]], 0)
    for rows in chunks:
        columns = (rows[name].tolist() for name in ("ts", "book", "action", "is_trading"))
        for ts, index, action, is_trading in zip(*columns, strict=True):
            is_stated, book = chr(is_trading) in "YN", reader.books[index]
            if is_stated or action in (_TRADING, *_HALTS, *_CLOSURES):
                is_stopped = chr(is_trading) == "N" if is_stated else action != _TRADING
                yield book, Status(ts, book.publisher, is_stopped, action in _HALTS)
