"""Recordings of a venue's streams: giving their messages times, and turning them into rows of levels."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress, pairwise

import numpy as np
import pyarrow as pa

from leadline.data.config import ReadConfig
from leadline.data.events import ReadStats, Updates
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import first_lines, line_blocks
from leadline.data.market import DECIMALS, BookKey, Ints, Mask
from leadline.data.vendors.diffs import LIMIT_DEPTH, apply_diffs, book_updates, synchronise
from leadline.data.vendors.message_blocks import KEEP_ALIVE, KINDS, LINE, NO_TIME, BlockParser, MessageBlock
from leadline.data.vendors.messages import Feed, Stream
from leadline.data.vendors.reader import Reader, RowFilter, Rows, last_of_run, places_in_runs, take
from leadline.runtime.messages import LeadlineError

_MAX_UNTIMED = 20_000  # messages that wait for a later one's time


def open_recording(feed: type[Feed], source: InputFile, head: bytes, config: ReadConfig) -> Reader | None:
    if b"{" not in head and b"[" not in head:
        return None
    messages = "\n".join(filter(LINE.match, first_lines(head, 1000)))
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
        feed = self._feed()
        self.funding, book_of_stream = feed.funding, dict[int, int]()
        for block, streams in self._blocks(feed):
            stream, kind = block.rows["stream"], block.rows["kind"]
            indices, firsts = np.unique(stream, return_index=True)
            for index in indices[np.argsort(firsts)].tolist():
                if index not in book_of_stream:
                    book = BookKey(streams[index].symbol, str(len(book_of_stream)))
                    book_of_stream[index], self.streams[book] = self.book_index(book), streams[index]
            self.with_snapshot.update(_among(streams, stream[_is_snapshot(kind)]))
            books = np.array([book_of_stream.get(index, -1) for index in range(len(streams))])
            yield {"ts": block.rows["ts"], "book": books[stream]}

    def decode(self, keep: RowFilter, size_decimals: int) -> Iterator[Rows]:
        index = {stream: self.book_index(book) for stream, book in self._chosen.items()}
        unused, books_read = 0, set[BookKey]()
        feed, skipped_mark = self._feed(), ""
        if all(stream.depth > 1 for stream in self._chosen):
            skipped_mark = feed.quote_mark
        elif self.kind == "quotes" and self.has_receive_times:  # else a quote may take its time from the next line
            skipped_mark = feed.depth_mark
        for block, streams in self._blocks(feed, skipped_mark):
            books = np.array([index.get(stream, -1) for stream in streams])[block.rows["stream"]]
            is_unused = np.array([stream not in index and stream not in self._quotes for stream in streams])
            unused += int(is_unused[block.rows["stream"]].sum())
            messages = block.rows | {"book": np.maximum(books, 0)}
            if (kept := keep(messages) & (books >= 0)).any():
                messages = messages if kept.all() else take(messages, kept)
                books_read.update(self.books[book] for book in np.unique(messages["book"]))
                self.notes = [note for book, note in self._notes_by_book.items() if book in books_read]
                self._check_times(messages, streams)
                yield self._level_rows(messages, block.cells, size_decimals)
        self.dropped["other_record_type"] += unused

    def updates(self, chunks: Iterable[Rows], gap_ns: int, stats: ReadStats) -> Iterator[Updates]:
        """Make an update of each depth message. Trades join the next one."""
        diffs = book_updates(synchronise(chunks, stats), lambda rows: rows["ends"] & ~rows["traded"], stats)
        return apply_diffs(diffs, self.name, gap_ns, stats)

    def _check_times(self, messages: Rows, streams: Sequence[Stream]) -> None:
        ts, exchange_ns = messages["ts"], messages["exchange_ns"]
        if ts[first := ts.argmin()] == NO_TIME:
            raise LeadlineError(
                f"{self.name}, line {messages['line'][first]:,}: its {streams[messages['stream'][first]].channel} "
                "messages have no time. Record the receive time before each line, as a count since 1970."
            )
        self.count_delays(np.maximum(ts - exchange_ns, 0)[exchange_ns != NO_TIME])

    def _level_rows(self, messages: Rows, cells: pa.Array, size_decimals: int) -> Rows:
        """Returns a row for each level, and one more for a message that has no levels or that limits the depth."""
        has_extra = (messages["max_depth"] > 0) | (messages["bid_levels"] + messages["ask_levels"] == 0)
        counts = np.column_stack([messages["bid_levels"], messages["ask_levels"], has_extra]).ravel()
        part = np.repeat(np.arange(len(counts)), counts)
        owner, side = part // 3, np.repeat(np.tile(np.array([1, -1, 0], np.int8), len(has_extra)), counts)
        steps, is_extra = 2 * places_in_runs(part), side == 0
        columns = {}
        for name in "price", "size":
            firsts = np.column_stack([messages[f"bid_{name}"], messages[f"ask_{name}"], 0 * has_extra]).ravel()
            column = cells.take(pa.array(np.repeat(firsts, counts) + steps, mask=is_extra if has_extra.any() else None))
            columns[name] = column.fill_null("0")
        block = RowBlock(columns, f"{self.name}, line", messages["line"][owner])
        price, size = block.numbers("price", DECIMALS, required=True), block.sizes("size", size_decimals)
        limits = np.flatnonzero(is_extra)[messages["max_depth"][has_extra] > 0]
        side[limits], price[limits], size[limits] = 1, messages["max_depth"][owner[limits]], LIMIT_DEPTH

        rows = {name: messages[name] for name in ("ts", "book", "first_id", "last_id", "previous_id")}
        kind, exchange_ns, order = messages["kind"], messages["exchange_ns"], messages["order"]
        rows |= {"traded": kind == KINDS["trade"], "restarts": kind == KINDS["restart"], "snapshot": _is_snapshot(kind)}
        if self.gives_exchange_order:
            rows["exchange_order"] = np.where(order, order, np.where(exchange_ns, exchange_ns, rows["ts"]))
        return take(rows, owner) | {"side": side, "price": price, "size": size, "ends": last_of_run(owner)}

    def _blocks(self, feed: Feed, skipped_mark: str = "") -> Iterator[tuple[MessageBlock, list[Stream]]]:
        """Yields blocks of messages, and the streams that they index.

        A message with no time takes that of the next, by when it was known. A fetched snapshot takes the previous
        one's, as the diffs that it starts are held back for it.
        """
        parser, skipped, now = BlockParser(feed, self.name, skipped_mark), 0, NO_TIME
        untimed: list[Ints] = []  # views of the times that wait for a later message's
        held: list[tuple[MessageBlock, list[Stream]]] = []  # the blocks of those
        for text in line_blocks(self._source, _looks_truncated):
            block, streams = parser.parse(text), parser.streams
            skipped += block.unused_lines + (0 if self._quotes else block.marked_lines)
            self.dropped = Counter(other_record_type=skipped)
            self.warnings = [f"{self._source.name}: {feed.warning}"] if feed.warning else []
            if not len(ts := block.rows["ts"]):
                continue
            self.has_receive_times |= bool(block.rows["received_ns"].any())
            self.with_time.update(_among(streams, block.rows["stream"][is_timed := ts != NO_TIME]))
            is_fetched = np.array([stream.content == "snapshots" for stream in streams])[block.rows["stream"]]
            for start, stop in pairwise([0, *(np.flatnonzero(np.diff(is_timed)) + 1).tolist(), len(ts)]):
                if not is_timed[start]:
                    ts[start:stop] = now
                    while start < stop and is_fetched[start] and now != NO_TIME and not untimed:
                        start += 1
                    untimed += [ts[start:stop]] if start < stop else []
                    if sum(map(len, untimed)) <= _MAX_UNTIMED:
                        continue
                for waiting in untimed:
                    waiting[:] = ts[start] if is_timed[start] else NO_TIME
                yield from held
                untimed, held, now = [], [], ts[stop - 1] if is_timed[start] else now
            held.append((block, streams))
            if not untimed:
                yield held.pop()
        yield from held


def _is_snapshot(kind: Ints) -> Mask:
    return np.asarray((kind == KINDS["snapshot"]) | (kind == KINDS["restart"]))


def _among(streams: Sequence[Stream], indices: Ints) -> Iterator[Stream]:
    return compress(streams, np.bincount(indices))


def _looks_truncated(line: bytes, line_before: bytes) -> bool:
    try:
        json.loads(match.string[match.end() :] if (match := LINE.match(line.decode())) else "")
    except (ValueError, RecursionError):
        return not KEEP_ALIVE.fullmatch(line.decode())
    return False
