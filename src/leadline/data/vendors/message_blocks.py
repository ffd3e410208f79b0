"""Parsing a block of a recording's JSON lines into columns, with a row for each message.

Native code splits the lines into shapes and numbers. The venue's `Feed` then parses each shape once, with placeholders
for its numbers, and what it makes of them holds for all lines of that shape. The other lines are parsed one by one.
"""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count, product
from typing import Any, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from leadline.data.clock import MIN_EPOCH_COUNT, UNIT_DECIMALS
from leadline.data.market import LATEST_NS, NANO, Ints, Mask
from leadline.data.vendors.messages import Feed, Kind, Levels, Message, Number, Placeholder, Stream, time_ns
from leadline.data.vendors.reader import Rows, places_in_runs
from leadline.native import _core
from leadline.runtime.messages import LeadlineError

KINDS = {kind: code for code, kind in enumerate(get_args(Kind))}
NO_TIME = 0
# What precedes the JSON: a receive time, if there is one. Files that were joined have a BOM within them.
LINE = re.compile(r"[\s\ufeff]*([\d.]*|\d{4}-\d\d-\d\d[T ]\d\d:[\d:.+Z-]*[\dZ])[\s,:]*(?=[{[])")
KEEP_ALIVE = re.compile(r'[\d\s\ufeff.,:TZ+-]*"?p[io]ng"?\s*|[\s\ufeff]*')
_SHAPE = re.compile(r"(NaN)?[\s,:]*(?=[{[])")
_PLACEHOLDERS = {"NaN": Number, "Infinity": Levels, "-Infinity": Placeholder}  # as in native/data/json_lines.hpp
# A recorder may put the receive time into the JSON: among the message's own keys, or beside the whole message.
_RECEIVE_TIMES = frozenset(map("_".join, product(("recv", "receive", "local"), ("ts", "time", "timestamp"))))
_DECODER = json.JSONDecoder(parse_float=str)  # a price must not pass through a float
_PARSE_ERRORS = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
_MAX_TEMPLATES = 10_000

# The columns. Each side has the indices of its first price and its first size among the cells, and its levels' number.
_TIMES, _IDS = ("received_ns", "exchange_ns"), ("first_id", "last_id", "previous_id", "order")
_SIDES = tuple(f"{side}_{part}" for side in ("bid", "ask") for part in ("price", "size", "levels"))
_COLUMNS = "stream", "kind", "max_depth", *_TIMES, *_IDS, *_SIDES
Template = Ints  # [messages, columns, 2]: the index of the line's value that a column takes, or -1 and a constant


@dataclass(frozen=True)
class MessageBlock:
    rows: Rows  # `_COLUMNS`; `line`, counted from the file's first; and `ts`, which may be NO_TIME
    cells: pa.Array  # the text of the prices and sizes. Those of a side's next level lie two further on.
    marked_lines: int  # that were skipped for their mark
    unused_lines: int  # that hold something else than messages


class BlockParser:
    """Parses one pass over a file. Lines with the `skipped_mark` near their start are not even split."""

    def __init__(self, feed: Feed, where: str, skipped_mark: str = "") -> None:
        self._feed, self._where, self._mark = feed, where, skipped_mark.encode()
        self._index_of_stream: dict[Stream, int] = defaultdict(count().__next__)
        self._templates: dict[bytes, Template | None] = {}
        self._lines_before = 0

    @property
    def streams(self) -> list[Stream]:
        """The streams so far, by their index."""
        return list(self._index_of_stream)

    def parse(self, text: bytes) -> MessageBlock:
        shapes, lines, values, offsets, numbers = _core.split_json_lines(text, self._mark)
        shape, first_value = lines[:, 2:].T
        uses = np.bincount(shape[shape >= 0], minlength=len(shapes)).tolist()
        templates = [self._template(own, is_repeated=used > 1) for own, used in zip(shapes, uses, strict=True)]
        # The two more entries serve the negative shapes.
        sizes = np.array([*(-1 if template is None else len(template) for template in templates), 0, 0])
        sizes[_core.NO_SHAPE] = -1
        counts, is_marked = sizes[shape], shape == _core.SKIPPED_LINE

        line = np.repeat(np.arange(len(lines)), np.maximum(counts, 0))
        first_rows = np.cumsum(np.maximum(sizes, 0)) - np.maximum(sizes, 0)
        table = np.concatenate([np.zeros((0, len(_COLUMNS), 2), np.int64), *(t for t in templates if t is not None)])
        columns, is_valid = _fill(table, first_rows[shape[line]] + places_in_runs(line), values, first_value[line])
        counts[line[~is_valid]] = -1
        cells = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(numbers))
        unused = int(np.count_nonzero((counts == 0) & ~is_marked))

        if len(others := np.flatnonzero(counts < 0)):
            texts = (text[begin:end].decode() for begin, end in lines[others, :2].tolist())
            parsed, more_cells, more_unused = self._parse_each(
                dict(zip(others.tolist(), texts, strict=True)), len(cells)
            )
            joined = np.hstack([np.vstack([line, columns])[:, counts[line] >= 0], parsed])
            joined = joined[:, np.argsort(joined[0], kind="stable")]
            line, columns = joined[0], joined[1:]
            cells, unused = pa.concat_arrays([cells, pa.array(more_cells, pa.string())]), unused + more_unused

        rows = dict(zip(_COLUMNS, columns, strict=True)) | {"line": self._lines_before + 1 + line}
        rows["ts"] = np.where(rows["received_ns"], rows["received_ns"], rows["exchange_ns"])
        self._lines_before += len(lines)
        return MessageBlock(rows, cells, int(is_marked.sum()), unused)

    def _template(self, shape: bytes, *, is_repeated: bool) -> Template | None:
        if shape not in self._templates and is_repeated and len(self._templates) < _MAX_TEMPLATES:
            try:
                self._templates[shape] = self._trace(shape.decode())
            except _PARSE_ERRORS:  # the feed needs a value, or the lines have a fault, which parsing each will name
                self._templates[shape] = None
        return self._templates.get(shape)

    def _trace(self, shape: str) -> Template | None:
        """Returns what the feed makes of a shape, or None if it must see each line to remember something of it."""
        if not (match := _SHAPE.match(shape)):
            return None
        indices, feed = count(), type(self._feed)()
        received = Number(next(indices)) if match[1] else ""
        value = json.loads(
            shape[match.end() :], parse_float=str, parse_constant=lambda name: _PLACEHOLDERS[name](next(indices))
        )
        received_ns, messages = _translate(feed, received, value)
        if vars(feed) != vars(type(feed)()):
            return None
        rows = [
            [
                *map(_source, self._fields(received_ns, message)),
                *_side_sources(message.bids),
                *_side_sources(message.asks),
            ]
            for message in messages
        ]
        return np.array(rows, np.int64).reshape(-1, len(_COLUMNS), 2)

    def _fields(self, received_ns: Any, message: Message) -> tuple[Any, ...]:
        """Returns the columns before the sides'."""
        stream, times = self._index_of_stream[message.stream], (received_ns or NO_TIME, message.exchange_ns or NO_TIME)
        return stream, KINDS[message.kind], message.max_depth, *times, *message.ids, message.order or 0

    def _parse_each(self, texts: dict[int, str], first_cell: int) -> tuple[Ints, list[str], int]:
        """Returns each message's line and columns, as [columns + 1, messages], their cells, and the unused lines."""
        numbers, cells, unused = list[int](), list[str](), 0
        for line, text in texts.items():
            received_ns, messages = self._parse_line(text, self._lines_before + 1 + line)
            unused += not messages and bool(text.strip())
            for message in messages:
                numbers += line, *self._fields(received_ns, message)
                for side in message.bids, message.asks:
                    numbers += first_cell + len(cells), first_cell + len(cells) + 1, len(side) // 2
                    cells += map(str, side)
        return np.array(numbers, np.int64).reshape(-1, 1 + len(_COLUMNS)).T, cells, unused

    def _parse_line(self, line: str, number: int) -> tuple[int | None, list[Message]]:
        try:
            if not (match := LINE.match(line)):
                if KEEP_ALIVE.fullmatch(line):
                    return None, []
                raise ValueError("no JSON object")
            value, end = _DECODER.raw_decode(line, match.end())
            if line[end:].strip():
                raise ValueError("text follows the JSON")
            return _translate(self._feed, match[1], value)
        except _PARSE_ERRORS as error:
            raise LeadlineError(
                f"{self._where}, line {number:,}: not a {self._feed.venue} message ({type(error).__name__}: "
                f"{str(error)[:80]}). Fix or remove that line."
            ) from error


def _translate(feed: Feed, received: Any, value: Any) -> tuple[Any, list[Message]]:
    """Returns a line's receive time, if it has one, and its messages."""
    if isinstance(value, dict) and (keys := _RECEIVE_TIMES.intersection(value)):
        received = value.pop(min(keys))
        value = next(iter(value.values())) if len(value) == 1 else value
    messages = feed.parse(value)
    received_ns = time_ns(received) if messages else None
    for message in messages:
        if not isinstance(message.stream.symbol, str):
            raise ValueError("the symbol is not text")
        if any(isinstance(ts, int) and ts > LATEST_NS for ts in (received_ns, message.exchange_ns)):
            raise ValueError("the time is after the year 2200")
    return received_ns, messages


def _source(field: Any) -> tuple[int, int]:
    return (field.index, 0) if isinstance(field, Number) else (-1, int(field))


def _side_sources(side: tuple[Any, ...]) -> list[tuple[int, int]]:
    """A size's constant counts on from its value's first cell."""
    match side:
        case ():
            return [(-1, 0)] * 3
        case (Levels(index=index),):
            return [(index, 0), (index, 1), (index, 0)]
        case Number(index=price), Number(index=size):
            return [(price, 0), (size, 0), (-1, 1)]
    raise TypeError("the side's cells are not all numbers of the line")


def _fill(table: Template, row: Ints, values: Ints, first_value: Ints) -> tuple[Ints, Mask]:
    """Returns the columns of messages with these rows of the templates, and marks those whose numbers are in range."""
    columns, is_valid = np.empty((len(_COLUMNS), len(row)), np.int64), np.ones(len(row), dtype=bool)
    for name, column, (sources, constants) in zip(_COLUMNS, columns, table.transpose(1, 2, 0), strict=True):
        column[:] = constants[row]
        if not len(varies := np.flatnonzero(sources[row] >= 0)):
            continue
        first_cell, cell_count, whole, fraction = values.take(first_value[varies] + sources[row[varies]], axis=0).T
        if name in _SIDES:
            column[varies] += cell_count // 2 if name.endswith("levels") else first_cell
        else:
            column[varies] = found = _epoch_ns(whole, fraction) if name in _TIMES else np.where(fraction < 0, whole, -1)
            is_valid[varies] &= found >= 0
    return columns, is_valid


def _epoch_ns(whole: Ints, fraction: Ints) -> NDArray[np.int64]:
    """Returns what `time_ns` does for counts since 1970, or -1 where that would raise."""
    units = sorted(MIN_EPOCH_COUNT, key=MIN_EPOCH_COUNT.__getitem__)
    place = np.searchsorted([MIN_EPOCH_COUNT[unit] for unit in units], whole, "right")
    scale = np.array([1, *(10 ** UNIT_DECIMALS[unit] for unit in units)])[place]
    is_valid = (place > 0) & (whole < LATEST_NS // scale)
    return np.where(is_valid, whole * scale + np.maximum(fraction, 0) * scale // NANO, -1)
