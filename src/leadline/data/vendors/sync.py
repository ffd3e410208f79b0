"""Keeping a stream's book in step with the exchange's, by the ids on its messages.

A book starts from a snapshot, which arrives some messages after it was taken. So changes are held until it comes;
those that it already contains are dropped, and the rest take its time. A hole in the ids loses the book until the
next snapshot.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from leadline.data.stats import ReadStats
from leadline.data.vendors.rows import Rows, join, length, take, whole_updates

_MAX_HELD = 20_000  # messages; a snapshot takes a second or so to arrive


class _Message(NamedTuple):
    start: int  # its rows
    stop: int
    ts: int
    traded: bool
    snapshot: bool
    restarts: bool  # a snapshot that counts whatever its id
    roll: bool
    first_id: int
    last_id: int
    previous_id: int  # -1 where the ids count one by one instead, as on spot markets


def in_sync(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
    """The rows to apply, in order, with `wipe` and `broken`. `ends` marks each message's last row."""
    state = _Sync(stats)
    held: Rows = {}
    for chunk in whole_updates(chunks, lambda rows: {"ends": rows["ends"]}, stats):
        rows = join(held, chunk)
        stops = length(held) + np.flatnonzero(chunk["ends"]) + 1
        starts = np.r_[length(held), stops[:-1]]
        columns = (starts, stops, *(rows[name][starts] for name in _Message._fields[2:]))
        for fields in zip(*(column.tolist() for column in columns), strict=True):
            state.take(_Message(*fields))

        if applied := state.applied:
            start, stop, ts, wipe, broken = (np.array(column) for column in zip(*applied, strict=True))
            message = np.repeat(np.arange(len(start)), stop - start)
            within = np.arange(len(message)) - np.searchsorted(message, message)
            flags = {"wipe": wipe[message] & (within == 0), "broken": broken[message]}
            yield take(rows, start[message] + within) | flags | {"ts": ts[message]}
            applied.clear()
        first = state.held[0].start if state.held else length(rows)
        held = take(rows, slice(first, None))
        state.held = deque(own._replace(start=own.start - first, stop=own.stop - first) for own in state.held)
    stats.dropped["awaiting_snapshot"] += len(state.held)


class _Sync:
    def __init__(self, stats: ReadStats) -> None:
        self._stats = stats
        self.held: deque[_Message] = deque()
        self.applied: list[tuple[int, int, int, bool, bool]] = []  # rows, time, wipe, broken
        self._last_id: int | None = None  # None while there is no book
        self._just_snapped = False

    def take(self, message: _Message) -> None:
        if message.roll:
            self._last_id = None
        if message.traded and self._last_id is None:
            self._stats.dropped["trade_without_book"] += 1
        elif message.traded:
            self._apply(message)
        elif message.snapshot:
            self._snapshot(message)
        else:
            self._change(message)

    def _snapshot(self, message: _Message) -> None:
        if self._last_id is not None and message.last_id <= self._last_id and not message.restarts:
            self._stats.dropped["stale_message"] += 1
            return
        self.applied.append((message.start, message.stop, message.ts, True, self._last_id is None))
        self._last_id, self._just_snapped = message.last_id, True
        held, self.held = self.held, deque()
        if message.restarts:
            self._stats.dropped["awaiting_snapshot"] += len(held)
        else:
            for change in held:
                self._change(change._replace(ts=message.ts))

    def _change(self, message: _Message) -> None:
        last, by_link = self._last_id, message.previous_id >= 0
        if last is not None:
            # On futures, the change that ends at the snapshot's id is the one that must come first.
            if message.last_id < last or (message.last_id == last and not (by_link and self._just_snapped)):
                self._stats.dropped["stale_message"] += 1
                return
            linked = message.previous_id == last or (self._just_snapped and message.first_id <= last)
            if linked if by_link else message.first_id <= last + 1:
                self._apply(message)
                self._last_id, self._just_snapped = message.last_id, False
                return
            self._stats.counts["sequence_gaps"] += 1
            self._last_id = None
        self.held.append(message)
        if len(self.held) > _MAX_HELD:
            self.held.popleft()
            self._stats.dropped["awaiting_snapshot"] += 1

    def _apply(self, message: _Message) -> None:
        self.applied.append((message.start, message.stop, message.ts, False, False))
