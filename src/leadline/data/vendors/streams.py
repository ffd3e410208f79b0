"""Recorded streams of level diffs: parsing their JSON lines, following their update ids, and keeping their book."""

import json
import re
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from leadline.data.clock import epoch_ns
from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates, any_in_update, update_of_row
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import first_lines, line_blocks
from leadline.data.market import DECIMALS, LATEST_NS, LEVELS, BookKey, Ints, Trades
from leadline.data.vendors.reader import Reader, RowFilter, Rows, concat, last_of_run, row_count, take, whole_updates
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

_LINE = re.compile(rb"\s*([\d.]*)[\s,:]*(\{.*)")
_DECODER = json.JSONDecoder(parse_float=str)  # a price must not pass through a float
_MS_NS = 1_000_000
_TRADE_KINDS = {"trade", "aggTrade"}
_MAX_BUFFERED = 20_000  # messages; a snapshot takes a second or so to arrive


class Message(NamedTuple):
    symbol: str
    exchange_ms: int | None
    kind: str  # diff, snapshot, restart (a snapshot whose id may be lower), trade or aggTrade
    bids: tuple[Any, ...]  # price, size, price, size. A buyer's trade is its one bid, and a seller's its one ask.
    asks: tuple[Any, ...]
    first_id: int = 0
    last_id: int = 0
    previous_id: int = -1

    @classmethod
    def depth(cls, symbol: str, exchange_ms: int | None, kind: str, bids: Any, asks: Any, *ids: int) -> Self:
        return cls(symbol, exchange_ms, kind, _flatten(bids), _flatten(asks), *ids)

    @classmethod
    def trade(cls, symbol: str, exchange_ms: Any, kind: str, is_buy: bool, price: Any, size: Any) -> Self:
        return cls(symbol, int(exchange_ms), kind, (price, size) if is_buy else (), () if is_buy else (price, size))


class JsonStreamReader(Reader):
    """Reads a JSON message a line, perhaps after its receive time."""

    venue: str
    signature: str  # a pattern that only this venue's messages match
    is_incremental = True

    @classmethod
    def open(cls, source: InputFile, head: bytes, config: ReadConfig) -> Self | None:
        lines = first_lines(head, 1000)
        messages = "".join(line for line in lines if re.match(r"\s*[\d.]*[\s,:]*\{", line))
        return cls(source, lines) if re.search(cls.signature, messages) else None

    def __init__(self, source: InputFile, head_lines: list[str]) -> None:
        super().__init__((source,), str(source))
        self._source = source
        self.schema = f"{self.venue} stream"
        self._kinds: set[str] = set()
        # Binance's snapshots may name no symbol, and belong to the diffs around them.
        diffs = "".join(line for line in head_lines if "depthUpdate" in line)
        self._depth_symbols = set(re.findall(r'"s"\s*:\s*"(\w+)"', diffs))

    @abstractmethod
    def parse(self, line: dict[str, Any]) -> list[Message]:
        """Return the messages in one line's JSON object, or none if it is of no use."""

    def scan(self) -> Iterator[Rows]:
        for messages, _, rows in self._chunks():
            self._kinds |= {message.kind for message in messages}
            self.has_trades = bool(self._kinds & _TRADE_KINDS)
            self.kind = "book" if self._kinds - _TRADE_KINDS else "trades"
            if any(message.previous_id >= 0 for message in messages):
                self.schema = f"{self.venue} futures stream"  # it shares symbols with spot, but is another book
            yield rows

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        for messages, lines, rows in self._chunks():
            # A stream of both kinds reports each trade twice.
            kept = keep(rows) & [message.kind != "aggTrade" or "trade" not in self._kinds for message in messages]
            if kept.any():
                messages, rows = list(compress(messages, kept)), take(rows, kept)
                times = zip(rows["ts"].tolist(), (message.exchange_ms for message in messages), strict=True)
                delays = [ts - min(max(exchange_ms * _MS_NS, 0), ts) for ts, exchange_ms in times if exchange_ms]
                self.count_delays(np.array(delays, np.int64))
                yield self._level_rows(messages, lines[kept], rows, size_decimals)

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        """Make an update of each depth message. Trades join the next one."""
        diffs = whole_updates(_synchronise(chunks, stats), lambda rows: {"ends": rows["ends"] & ~rows["traded"]}, stats)
        return apply_diffs(diffs, self.name, gap_ns, stats)

    def _level_rows(self, messages: Sequence[Message], lines: Ints, rows: Rows, size_decimals: int) -> Rows:
        """Return a row for each level, and one with no side for a message that has no levels."""
        counts = np.array([(len(msg.bids) // 2, len(msg.asks) // 2, not (msg.bids or msg.asks)) for msg in messages])
        owner = np.repeat(np.arange(len(messages)), counts.sum(axis=1))
        flat = list(map(str, chain.from_iterable(msg.bids + msg.asks or (0, 0) for msg in messages)))
        cells = {"price": pa.array(flat[::2]), "size": pa.array(flat[1::2])}
        block = RowBlock(cells, f"{self.name}, line", lines[owner])
        kinds = np.array([msg.kind for msg in messages])
        for name in "first_id", "last_id", "previous_id":
            rows[name] = np.array([getattr(msg, name) for msg in messages])
        rows |= {"traded": np.isin(kinds, list(_TRADE_KINDS)), "restarts": kinds == "restart"}
        rows["snapshot"] = rows["restarts"] | (kinds == "snapshot")
        return take(rows, owner) | {
            "side": np.repeat(np.tile(np.array([1, -1, 0], np.int8), len(messages)), counts.ravel()),
            "price": block.numbers("price", DECIMALS, required=True),
            "size": block.sizes("size", size_decimals),
            "ends": last_of_run(owner),
        }

    def _chunks(self) -> Iterator[tuple[list[Message], Ints, Rows]]:
        """Yield blocks of messages, with their line numbers, and their `ts` and `book`."""
        number, now = 0, None
        dropped = Counter[str]()
        for text in line_blocks(self._source, _looks_truncated):
            messages, lines, times = [], [], []
            for line in text.split(b"\n")[:-1]:
                number += 1
                received_ns, parsed = self._read_line(line, number)
                dropped["other_record_type"] += bool(line.strip()) and not parsed
                for message in parsed:
                    # A spot snapshot has no time of its own.
                    now = received_ns or (message.exchange_ms * _MS_NS if message.exchange_ms else now)
                    messages.append(message)
                    lines.append(number)
                    times.append(now)
            self.dropped = dropped
            if messages:
                first_known = next((ts for ts in times if ts is not None), -1)
                ts = [first_known if ts is None else ts for ts in times]
                if not 0 <= min(ts) <= max(ts) <= LATEST_NS:
                    raise LeadlineError(f"{self.name}: a message before line {number:,} has no valid time.")
                yield messages, np.array(lines), {"ts": np.array(ts), "book": self._book_indices(messages)}

    def _read_line(self, line: bytes, number: int) -> tuple[int | None, list[Message]]:
        """Return the line's receive time, if it has one, and its messages."""
        if b"bookTicker" in line[:120] or not line.strip():  # the depth stream repeats it, and it is most lines
            return None, []
        try:
            if not (match := _LINE.match(line)):
                raise ValueError("no JSON object")
            messages = self.parse(_DECODER.decode(match[2].decode()))
            for message in messages:
                if not isinstance(message.symbol, str) or not all(-1 <= id_ < 2**63 for id_ in message[-3:]):
                    raise ValueError("bad symbol or id")
            return epoch_ns(match[1].decode()) if match[1] else None, messages
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise LeadlineError(
                f"{self.name}, line {number:,}: not a {self.venue} message ({type(error).__name__}: "
                f"{str(error)[:80]}). Fix or remove that line."
            ) from error

    def _book_indices(self, messages: Sequence[Message]) -> Ints:
        self._depth_symbols |= {msg.symbol for msg in messages if msg.kind == "diff"}
        if not all(msg.symbol for msg in messages) and len(self._depth_symbols) > 1:
            raise LeadlineError(
                f"{self.name}: a snapshot names no symbol, and the file has several. Record each symbol to its own "
                'file, or add "symbol" to the snapshots.'
            )
        default = next(iter(self._depth_symbols), self._source.name.split("_")[0].split(".")[0].upper())
        return np.array([self.book_index(BookKey(msg.symbol or default)) for msg in messages])


def _looks_truncated(line: bytes, line_before: bytes) -> bool:
    try:
        json.loads(line[line.index(b"{") :])
    except (ValueError, RecursionError):
        return True
    return False


def _flatten(levels: list[list[Any]]) -> tuple[Any, ...]:
    """Return a side as one tuple: a block's million small lists would keep the garbage collector busy."""
    cells = tuple(chain.from_iterable(levels))
    if len(cells) != 2 * len(levels) or set(map(type, levels)) - {list}:
        raise ValueError("a level is not a price and a size")
    return cells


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


def _synchronise(chunks: Iterable[Rows], stats: ReadStats) -> Iterator[Rows]:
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
            # On futures, the diff that ends at the snapshot's id is the one that must come first.
            if message.last_id < last or (message.last_id == last and not (is_chained and self._after_snapshot)):
                self._stats.dropped["stale_message"] += 1
                return
            linked = message.previous_id == last or (self._after_snapshot and message.first_id <= last)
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


def apply_diffs(chunks: Iterable[Rows], where: str, gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
    """Keep a book from chunks of whole updates, and yield its levels at the end of each.

    The rows have `side` (+1 bid, -1 ask, 0 neither), `price` and `size`, and the masks `ends`, `traded`, `wipe` (the
    book is cleared first) and `breaks` (a new segment starts).
    """
    book = _core.LevelBook()
    for rows in chunks:
        ends, traded = rows["ends"], rows["traded"]
        levels = np.empty((np.count_nonzero(ends), 4, LEVELS), np.int64)
        try:
            book.replay(np.where(traded, 0, rows["side"]), rows["price"], rows["size"], rows["wipe"], ends, levels)
        except ValueError as error:
            raise LeadlineError(f"{where}: {error}, which is the limit.") from error
        stats.counts["stale_levels_evicted"] = book.evicted
        ts, breaks = rows["ts"][ends], any_in_update(rows["breaks"], ends)
        trades = Trades(update_of_row(ends), rows["price"], rows["size"], rows["side"]).where(traded)
        wait_ns = ts[trades.event] - rows["ts"][traded]
        lost = breaks[trades.event] | (wait_ns > gap_ns)
        stats.drop("trade_without_book", lost)
        stats.count("trades_between_updates", (wait_ns > 0) & ~lost)
        yield Updates(ts, levels, breaks, trades.where(~lost))
