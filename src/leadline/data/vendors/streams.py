"""Recordings of a venue's streams: parsing their JSON lines into messages, and those into rows."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, product

import numpy as np
import pyarrow as pa

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import first_lines, line_blocks
from leadline.data.market import DECIMALS, LATEST_NS, BookKey, Ints
from leadline.data.vendors.diffs import LIMIT_DEPTH, apply_diffs, book_updates, synchronise
from leadline.data.vendors.messages import Feed, Message, Stream, time_ns
from leadline.data.vendors.reader import Reader, RowFilter, Rows, last_of_run, take
from leadline.runtime.messages import LeadlineError

# What precedes the JSON: a receive time, if there is one. Files that were joined have a BOM within them.
_LINE = re.compile(r"[\s\ufeff]*([\d.]*|\d{4}-\d\d-\d\d[T ]\d\d:[\d:.+Z-]*[\dZ])[\s,:]*(?=[{[])")
_KEEP_ALIVE = re.compile(r'[\d\s\ufeff.,:TZ+-]*"?p[io]ng"?\s*|[\s\ufeff]*')
# A recorder may put the receive time into the JSON: among the message's own keys, or beside the whole message.
_RECEIVE_TIMES = frozenset(map("_".join, product(("recv", "receive", "local"), ("ts", "time", "timestamp"))))
_DECODER = json.JSONDecoder(parse_float=str)  # a price must not pass through a float
_MAX_UNTIMED = 20_000  # messages that wait for a later one's time
NO_TIME = 0
_Line = tuple[int, int, Message]  # its number, its time, and one of its messages


def open_recording(feed: type[Feed], source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    if b"{" not in head and b"[" not in head:
        return None
    messages = "\n".join(filter(_LINE.match, first_lines(head, 1000)))
    return RecordingReader(source, feed) if re.search(feed.signature, messages) else None


class RecordingReader(Reader):
    """Reads a JSON message a line, perhaps after its receive time.

    `scan` gives each stream as a book of its own. `decode` reads those that `read_streams` was given.
    """

    is_incremental = True

    def __init__(self, source: InputFile, feed: type[Feed]) -> None:
        super().__init__((source,), str(source))
        self._source, self._feed = source, feed
        self.schema = self.order_key = f"{feed.venue} stream"
        self.streams: dict[BookKey, Stream] = {}  # by the book that `scan` gives for each
        self.with_snapshot: set[Stream] = set()
        self.with_time: set[Stream] = set()
        self._chosen: Mapping[Stream, BookKey] = {}
        self._quotes: Mapping[Stream, BookKey] = {}
        self._notes_by_book: Mapping[BookKey, str] = {}

    @property
    def format(self) -> str:
        is_futures = {book.publisher.endswith(("futures", "delivery")) for book in self._chosen.values()}
        return f"{self._feed.venue} futures stream" if is_futures == {True} else self.schema

    def read_streams(
        self, chosen: Mapping[Stream, BookKey], quotes: Mapping[Stream, BookKey], notes: Mapping[BookKey, str]
    ) -> None:
        """Reads these streams alone, each as part of its book. A book's note is shown if that book is read."""
        self._chosen, self._quotes, self._notes_by_book = chosen, quotes, notes
        for book in chosen.values():
            self.book_index(book)
        self.has_trades = any(stream.is_trades for stream in chosen)
        if not chosen:
            channels = ", ".join(sorted({stream.channel for stream in self.streams.values()}))
            self.kind = "quotes" if quotes else "funding" if self.funding else "unused"
            self.schema = f"a second view of one market ({channels})" if channels else "tickers or the like"
        elif all(stream.is_trades for stream in chosen):
            self.kind = "trades"

    def best_quotes(self) -> Reader | None:
        if not self._quotes:
            return None
        quotes = RecordingReader(self._source, self._feed)
        quotes.read_streams(self._quotes, {}, {})
        quotes.kind, quotes.has_receive_times = "quotes", self.has_receive_times
        return quotes

    def scan(self) -> Iterator[Rows]:
        index: dict[Stream, int] = {}
        feed = self._feed()
        self.funding = feed.funding
        for lines in self._lines(feed):
            books = []
            for _, _, message in lines:
                if (stream := message.stream) not in index:
                    book = BookKey(stream.symbol, str(len(index)))
                    index[stream], self.streams[book] = self.book_index(book), stream
                books.append(index[stream])
                if message.kind in ("snapshot", "restart"):
                    self.with_snapshot.add(stream)
            yield {"ts": np.array([ts for _, ts, _ in lines]), "book": np.array(books)}

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        index = {stream: self.book_index(book) for stream, book in self._chosen.items()}
        unused, books_read = 0, set[BookKey]()
        feed, skipped_mark = self._feed(), None
        if all(stream.depth > 1 for stream in self._chosen):
            skipped_mark = feed.quote_mark
        elif self.kind == "quotes" and self.has_receive_times:  # else a quote may take its time from the next line
            skipped_mark = feed.depth_mark
        for lines in self._lines(feed, skipped_mark):
            books = np.array([index.get(message.stream, -1) for _, _, message in lines])
            rows = {"ts": np.array([ts for _, ts, _ in lines]), "book": np.maximum(books, 0)}
            unused += sum(lines[index][2].stream not in self._quotes for index in np.flatnonzero(books < 0))
            if (kept := keep(rows) & (books >= 0)).any():
                lines, rows = list(compress(lines, kept)), take(rows, kept)
                books_read.update(self.books[book] for book in np.unique(rows["book"]))
                self.notes = [note for book, note in self._notes_by_book.items() if book in books_read]
                self._check_times(lines)
                yield self._level_rows(lines, rows, size_decimals)
        self.dropped["other_record_type"] += unused

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        """Make an update of each depth message. Trades join the next one."""
        diffs = book_updates(synchronise(chunks, stats), lambda rows: rows["ends"] & ~rows["traded"], stats)
        return apply_diffs(diffs, self.name, gap_ns, stats)

    def _check_times(self, lines: Sequence[_Line]) -> None:
        for number, ts, message in lines:
            if ts == NO_TIME:
                raise LeadlineError(
                    f"{self.name}, line {number:,}: its {message.stream.channel} messages have no time. Record the "
                    "receive time before each line, as a count since 1970."
                )
        delays = [ts - min(message.exchange_ns, ts) for _, ts, message in lines if message.exchange_ns]
        self.count_delays(np.array(delays, np.int64))

    def _level_rows(self, lines: Sequence[_Line], rows: Rows, size_decimals: int) -> Rows:
        """Return a row for each level, and one more for a message that has no levels or that limits the depth."""
        numbers, _, messages = zip(*lines, strict=True)
        extras = [(0, 0) if msg.max_depth or not (msg.bids or msg.asks) else () for msg in messages]
        parts = [part for msg, extra in zip(messages, extras, strict=True) for part in (msg.bids, msg.asks, extra)]
        counts = np.array(list(map(len, parts))) // 2
        owner = np.repeat(np.arange(len(parts)) // 3, counts)
        flat = list(map(str, chain.from_iterable(parts)))
        cells = {"price": pa.array(flat[::2]), "size": pa.array(flat[1::2])}
        block = RowBlock(cells, f"{self.name}, line", np.array(numbers)[owner])
        side = np.repeat(np.tile(np.array([1, -1, 0], np.int8), len(messages)), counts)
        price, size = block.numbers("price", DECIMALS, required=True), block.sizes("size", size_decimals)
        max_depth: Ints = np.array([msg.max_depth for msg in messages])[owner]
        limits = (side == 0) & (max_depth > 0)
        side[limits], price[limits], size[limits] = 1, max_depth[limits], LIMIT_DEPTH

        kinds = np.array([msg.kind for msg in messages])
        rows["first_id"], rows["last_id"], rows["previous_id"] = np.array([msg.ids for msg in messages]).T
        rows |= {"traded": kinds == "trade", "restarts": kinds == "restart"}
        if self.gives_exchange_order:
            rows["exchange_order"] = np.array([msg.order or msg.exchange_ns or ts for _, ts, msg in lines])
        rows["snapshot"] = rows["restarts"] | (kinds == "snapshot")
        return take(rows, owner) | {"side": side, "price": price, "size": size, "ends": last_of_run(owner)}

    def _lines(self, feed: Feed, skipped_mark: str | None = None) -> Iterator[list[_Line]]:
        """Yield blocks of messages. Lines with the mark near their start are not even parsed.

        One with no time takes that of the next, by when it was known. A fetched snapshot takes the previous one's, as
        the diffs that it starts are held back for it.
        """
        number, skipped, now = 0, 0, NO_TIME
        untimed: list[_Line] = []
        for text in line_blocks(self._source, _looks_truncated):
            lines: list[_Line] = []
            for line in text.decode().split("\n")[:-1]:
                number += 1
                if skipped_mark and skipped_mark in line[:120]:
                    skipped += not self._quotes
                    continue
                received_ns, messages = self._parse(feed, line, number)
                self.has_receive_times |= bool(received_ns)
                skipped += not messages and bool(line.strip())
                for message in messages:
                    if ts := received_ns or message.exchange_ns:
                        self.with_time.add(message.stream)
                        now = ts
                    elif now == NO_TIME or untimed or message.stream.content != "snapshots":
                        untimed.append((number, now, message))
                        continue
                    if untimed:
                        lines += [(place, now, waiting) for place, _, waiting in untimed]
                        untimed = []
                    lines.append((number, now, message))
                if len(untimed) > _MAX_UNTIMED:
                    lines += [(place, NO_TIME, waiting) for place, _, waiting in untimed]
                    untimed = []
            self.dropped = Counter(other_record_type=skipped)
            self.warnings = [f"{self._source.name}: {feed.warning}"] if feed.warning else []
            if lines:
                yield lines
        if untimed:
            yield untimed

    def _parse(self, feed: Feed, line: str, number: int) -> tuple[int | None, list[Message]]:
        """Return the line's receive time, if it has one, and its messages."""
        try:
            if not (match := _LINE.match(line)):
                if _KEEP_ALIVE.fullmatch(line):
                    return None, []
                raise ValueError("no JSON object")
            value, end = _DECODER.raw_decode(line, match.end())
            if line[end:].strip():
                raise ValueError("text follows the JSON")
            received = match[1]
            if isinstance(value, dict) and (keys := _RECEIVE_TIMES.intersection(value)):
                received = value.pop(min(keys))
                value = next(iter(value.values())) if len(value) == 1 else value
            messages = feed.parse(value)
            received_ns = time_ns(received) if messages else None
            for message in messages:
                if not isinstance(message.stream.symbol, str):
                    raise ValueError("the symbol is not text")
                if (received_ns or message.exchange_ns or 0) > LATEST_NS:
                    raise ValueError("the time is after the year 2200")
            return received_ns, messages
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise LeadlineError(
                f"{self.name}, line {number:,}: not a {feed.venue} message ({type(error).__name__}: "
                f"{str(error)[:80]}). Fix or remove that line."
            ) from error


def _looks_truncated(line: bytes, line_before: bytes) -> bool:
    try:
        json.loads(match.string[match.end() :] if (match := _LINE.match(line.decode())) else "")
    except (ValueError, RecursionError):
        return not _KEEP_ALIVE.fullmatch(line.decode())
    return False
