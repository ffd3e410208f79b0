"""Choosing among the streams that recordings hold of one book, such as several depths or speeds.

Each is a view of the same book with its own ids and timing, so mixing them would make a book that never was.
Only best quotes are merged, by `best_quotes.py`.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from leadline.data.market import LEVELS, BookKey
from leadline.data.survey import Coverage, Survey
from leadline.data.vendors.messages import Stream
from leadline.data.vendors.reader import Reader
from leadline.data.vendors.streams import RecordingReader
from leadline.runtime.messages import LeadlineError


@dataclass
class _Channel:
    """What all the files hold of one stream."""

    stream: Stream
    coverage: Coverage
    has_snapshot: bool = False
    has_time: bool = False

    @property
    def depth(self) -> int:
        return min(self.stream.depth, LEVELS)

    def overlaps(self, other: "_Channel") -> bool:
        return self.coverage.first_ts <= other.coverage.last_ts and other.coverage.first_ts <= self.coverage.last_ts


def select_streams(surveys: dict[Reader, Survey]) -> dict[Reader, Survey]:
    """Return the surveys with only the streams to read, each under the book that it is of."""
    readers = [reader for reader in surveys if isinstance(reader, RecordingReader)]
    everywhere = _sure_publishers(stream for reader in readers for stream in reader.streams.values())
    books = {reader: _books_of(reader, everywhere) for reader in readers}

    channels: dict[BookKey, dict[tuple[str, int], _Channel]] = defaultdict(dict)
    for reader in readers:
        for (key, _), coverage in surveys[reader].items():
            stream = reader.streams[key]
            channel = channels[books[reader][stream]].setdefault(_name(stream), _Channel(stream, Coverage()))
            channel.coverage += coverage
            channel.has_snapshot |= stream in reader.with_snapshot
            channel.has_time |= stream in reader.with_time
    chosen = {book: _choose(list(by_name.values())) for book, by_name in channels.items()}
    quotes = {book: _choose_quotes(channels[book], chosen[book]) for book in channels}
    notes = {book: note for book in channels if (note := _note(channels[book], chosen[book]))}
    with_depth = {book for reader in readers for stream, book in books[reader].items() if not stream.is_trades}

    surveys = dict(surveys)
    for reader in readers:
        kept = {stream: book for stream, book in books[reader].items() if _name(stream) in chosen[book]}
        if depth_books := {book for stream, book in kept.items() if not stream.is_trades}:
            kept = {stream: book for stream, book in kept.items() if book in with_depth}  # not other markets' trades
        # Each note comes from one file, so that it is shown once.
        best = {stream: book for stream, book in books[reader].items() if _name(stream) in quotes[book]}
        reader.read_streams(kept, best, {book: notes.pop(book) for book in depth_books if book in notes})
        whole = surveys[reader]
        surveys[reader] = _survey_of(kept, reader, whole)
        if quote_reader := reader.best_quotes():
            surveys[quote_reader] = _survey_of(best, reader, whole)
    for other in [reader for reader in surveys if reader not in readers]:
        if quote_reader := other.best_quotes():
            surveys[quote_reader] = surveys[other]
    return surveys


def _survey_of(books: Mapping[Stream, BookKey], reader: RecordingReader, whole: Survey) -> Survey:
    survey: Survey = {}
    for (key, day), coverage in whole.items():
        if book := books.get(reader.streams[key]):
            survey[book, day] = survey.get((book, day), Coverage()) + coverage
    return survey


def _choose_quotes(channels: Mapping[tuple[str, int], _Channel], chosen: set[tuple[str, int]]) -> set[tuple[str, int]]:
    """Returns the name of the best quotes to merge into the chosen depth, if there are any."""
    is_deep = any(depth > 1 and not channels[name, depth].stream.is_trades for name, depth in chosen)
    return {name for name, channel in channels.items() if is_deep and channel.depth == 1 and channel.has_snapshot}


def _name(stream: Stream) -> tuple[str, int]:
    return stream.channel, stream.depth


def _sure_publishers(streams: Iterable[Stream]) -> dict[str, set[str]]:
    publishers: dict[str, set[str]] = {}
    for stream in streams:
        if stream.publisher_is_sure:
            publishers.setdefault(stream.symbol, set()).add(stream.publisher)
    return publishers


def _books_of(reader: RecordingReader, everywhere: Mapping[str, set[str]]) -> dict[Stream, BookKey]:
    """Return each stream's book. What its messages leave unsaid comes from other streams, first the file's own."""
    streams = reader.streams.values()
    publishers = {**everywhere, **_sure_publishers(streams)}
    books = {}
    for stream in streams:
        symbol, publisher = stream.symbol or _only_symbol(reader), stream.publisher
        if not stream.publisher_is_sure:
            venue = publisher.partition("-")[0]
            known = {other for other in publishers.get(symbol, ()) if other.startswith(venue)}
            publisher = known.pop() if len(known) == 1 else publisher
        books[stream] = BookKey(symbol, "", publisher, guessed=not stream.symbol and symbol not in publishers)
    return books


def _only_symbol(reader: RecordingReader) -> str:
    """Return the symbol of snapshots that name none: that of the diffs around them, or else the file's name."""
    named = [stream for stream in reader.streams.values() if stream.symbol]
    symbols = {stream.symbol for stream in named if stream.content == "diffs"} or {stream.symbol for stream in named}
    if len(symbols) > 1:
        raise LeadlineError(
            f"{reader.name}: a snapshot names no symbol, and the file has several. Record each symbol to its own "
            'file, or add "symbol" to the snapshots.'
        )
    return symbols.pop() if symbols else reader.inputs[0].symbol.upper()


def _choose(channels: Sequence[_Channel]) -> set[tuple[str, int]]:
    """Return the names of one book's best depth and best trades, and of the snapshots that its diffs need."""
    fetched = [channel for channel in channels if channel.stream.content == "snapshots"]
    snapshots = [max(fetched, key=lambda channel: channel.depth)] if fetched else []

    def merit(channel: _Channel) -> tuple[object, ...]:
        # Diffs with no snapshot still beat best quotes: a missing file is to be reported, not hidden by one level.
        can_start = channel.has_snapshot or bool(snapshots)
        # Whole books outlive a lost message, which is worth half the speed.
        speed = channel.coverage.records * (2 if channel.stream.content == "books" else 1)
        return channel.depth > 1, can_start, channel.has_time, channel.depth, speed, channel.stream.depth

    depths = [channel for channel in channels if channel.stream.content in ("diffs", "books")]
    chosen = _in_turn(sorted(depths, key=merit, reverse=True))
    if not chosen or (snapshots and chosen[0].depth == 1 and snapshots[0].coverage.records > 1):
        chosen = snapshots  # they are polled, or are a partial depth stream that was recorded without its name
    elif any(channel.stream.content == "diffs" for channel in chosen):
        chosen += snapshots
    trades = [channel for channel in channels if channel.stream.is_trades]
    trades.sort(key=lambda channel: (channel.stream.content == "trades", channel.coverage.records), reverse=True)
    return {_name(channel.stream) for channel in chosen + _in_turn(trades)}


def _in_turn(ranked: Sequence[_Channel]) -> list[_Channel]:
    """Return the first channel, and those as deep that were recorded only at other times."""
    chosen: list[_Channel] = []
    for channel in ranked:
        if channel.depth == ranked[0].depth and not any(map(channel.overlaps, chosen)):
            chosen.append(channel)
    return chosen


def _note(channels: Mapping[tuple[str, int], _Channel], chosen: set[tuple[str, int]]) -> str | None:
    """Say which depth is read, if another is left out."""
    depths = {name: channel for name, channel in channels.items() if not channel.stream.is_trades and channel.depth > 1}
    read, left = (
        ", ".join(f"{name[0]} ({depths[name].coverage.records:,} messages)" for name in sorted(names))
        for names in (depths.keys() & chosen, depths.keys() - chosen)
    )
    return f"The files hold several views of one book. Reading {read}, and not {left}." if read and left else None
