"""The base of the readers of recorded streams, which have a JSON message a line, perhaps after its receive time."""

import json
import re
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from leadline.data.clock import epoch_ns
from leadline.data.config import ReadConfig
from leadline.data.events import Updates
from leadline.data.io.files import InputFile
from leadline.data.io.row_block import RowBlock
from leadline.data.io.text import first_lines, line_blocks
from leadline.data.market import DECIMALS, LATEST_NS, BookKey, Ints
from leadline.data.stats import ReadStats
from leadline.data.vendors.level_diffs import apply_diffs, synchronise
from leadline.data.vendors.reader import Reader, RowFilter
from leadline.data.vendors.rows import Rows, last_of_run, take, whole_updates
from leadline.runtime.errors import LeadlineError

_LINE = re.compile(rb"\s*([\d.]*)[\s,:]*(\{.*)")
_DECODER = json.JSONDecoder(parse_float=str)  # a price must not pass through a float
_MS_NS = 1_000_000
_TRADE_KINDS = {"trade", "aggTrade"}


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
        diffs = whole_updates(synchronise(chunks, stats), lambda rows: {"ends": rows["ends"] & ~rows["traded"]}, stats)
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
