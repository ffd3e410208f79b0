"""The reader of recorded Binance and Bybit streams: a JSON message a line, perhaps after its receive time."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from leadline.data.clock import epoch_ns
from leadline.data.io.block import RowBlock
from leadline.data.io.inputs import InputFile
from leadline.data.io.lines import first_lines, whole_lines
from leadline.data.market import DECIMALS, LATEST_NS, BookKey
from leadline.data.vendors.reader import Keep, Reader
from leadline.data.vendors.rows import Rows, following
from leadline.runtime.errors import LeadlineError

_SIGNS = {"Binance": r'"depthUpdate"|"lastUpdateId"|"stream"\s*:\s*"\w+@', "Bybit": r'"topic"\s*:\s*"orderbook\.'}
_LINE = re.compile(rb"\s*([\d.]*)[\s,:]*(\{.*)")
_DECODER = json.JSONDecoder(parse_float=str)  # a price must not pass through a float
_MS = 1_000_000


class _Message(NamedTuple):
    symbol: str
    sent_ms: int | None
    kind: str  # change, snapshot, restart (a snapshot whose id may be lower), trade or aggTrade
    bids: tuple[Any, ...]  # price, size, price, size. A buyer's trade is its one bid, and a seller's its one ask.
    asks: tuple[Any, ...]
    first_id: int = 0
    last_id: int = 0
    previous_id: int = -1


def venue_of(head: bytes) -> str | None:
    messages = "".join(line for line in first_lines(head, 1000) if re.match(r"\s*[\d.]*[\s,:]*\{", line))
    return next((venue for venue, sign in _SIGNS.items() if re.search(sign, messages)), None)


class StreamReader(Reader):
    feed = "diffs"

    def __init__(self, source: InputFile, venue: str) -> None:
        super().__init__((source,), str(source))
        self._source, self._venue, self.schema = source, venue, f"{venue} stream"
        self._parse = _binance if venue == "Binance" else _bybit
        self._kinds: set[str] = set()
        # Binance's snapshots may name no symbol, and belong to the changes around them.
        self._depth_symbols = set(re.findall(r'"s"\s*:\s*"(\w+)"', "".join(_depth_lines(source))))

    @property
    def format(self) -> str:
        return self.schema

    def identities(self) -> Iterator[Rows]:
        for messages, _, rows in self._chunks():
            self._kinds |= {message.kind for message in messages}
            self.has_trades = bool(self._kinds & {"trade", "aggTrade"})
            self.feed = "diffs" if self._kinds - {"trade", "aggTrade"} else "trades"
            if any(message.previous_id >= 0 for message in messages):
                self.schema = "Binance futures stream"  # which shares symbols with spot, but is another book
            yield rows

    def rows(self, keep: Keep, size_decimals: int) -> Iterator[Rows]:
        for messages, lines, rows in self._chunks():
            # A stream of both kinds reports each trade twice.
            own = keep(rows) & [message.kind != "aggTrade" or "trade" not in self._kinds for message in messages]
            if own.any():
                chosen = [message for message, wanted in zip(messages, own, strict=True) if wanted]
                stamped = zip(rows["ts"][own].tolist(), chosen, strict=True)
                delays = [ts - min(max(sent.sent_ms * _MS, 0), ts) for ts, sent in stamped if sent.sent_ms]
                self.count_delays(np.array(delays, np.int64))
                yield self._rows(
                    chosen, lines[own], {name: column[own] for name, column in rows.items()}, size_decimals
                )

    def _rows(
        self, messages: Sequence[_Message], lines: np.typing.NDArray[np.int64], rows: Rows, size_decimals: int
    ) -> Rows:
        """A row for each level, and one with no side for a message that has none."""
        counts = np.array([(len(own.bids) // 2, len(own.asks) // 2, not (own.bids or own.asks)) for own in messages])
        owner = np.repeat(np.arange(len(messages)), counts.sum(axis=1))
        flat = list(map(str, chain.from_iterable(own.bids + own.asks or (0, 0) for own in messages)))
        cells = {"price": pa.array(flat[::2]), "size": pa.array(flat[1::2])}
        block = RowBlock(cells, f"{self.name}, line", lines[owner])
        kinds = np.array([own.kind for own in messages])
        rows |= {
            name: np.array([getattr(own, name) for own in messages]) for name in ("first_id", "last_id", "previous_id")
        }
        rows |= {"traded": np.isin(kinds, ("trade", "aggTrade")), "restarts": kinds == "restart"}
        rows["snapshot"] = rows["restarts"] | (kinds == "snapshot")
        return {name: column[owner] for name, column in rows.items()} | {
            "side": np.repeat(np.tile(np.array([1, -1, 0], np.int8), len(messages)), counts.ravel()),
            "price": block.numbers("price", DECIMALS, required=True),
            "size": block.sizes("size", size_decimals),
            "ends": following(owner, -1) != owner,
        }

    def _chunks(self) -> Iterator[tuple[list[_Message], np.typing.NDArray[np.int64], Rows]]:
        number, now, dropped = 0, None, Counter[str]()
        for text in whole_lines(self._source, lambda line, before: not _is_whole(line)):
            messages, lines, times = [], [], []
            for line in text.split(b"\n")[:-1]:
                number += 1
                received, found = self._read_line(line, number)
                dropped["other_record_type"] += bool(line.strip()) and not found
                for message in found:
                    # A spot snapshot has no time of its own.
                    now = received or (message.sent_ms * _MS if message.sent_ms else now)
                    messages.append(message)
                    lines.append(number)
                    times.append(now)
            self.dropped = dropped
            if messages:
                first_known = next((ts for ts in times if ts is not None), -1)
                ts = [first_known if ts is None else ts for ts in times]
                if not 0 <= min(ts) <= max(ts) <= LATEST_NS:
                    raise LeadlineError(f"{self.name}: a message before line {number:,} has no valid time.")
                yield messages, np.array(lines), {"ts": np.array(ts), "book": self._book_numbers(messages)}

    def _read_line(self, line: bytes, number: int) -> tuple[int | None, list[_Message]]:
        if b"bookTicker" in line[:120] or not line.strip():  # the depth stream repeats it, and it is most lines
            return None, []
        try:
            if not (match := _LINE.match(line)):
                raise ValueError("no JSON object")
            messages = self._parse(_DECODER.decode(match[2].decode()))
            for message in messages:
                if not isinstance(message.symbol, str) or not all(-1 <= own < 2**63 for own in message[-3:]):
                    raise ValueError("bad symbol or id")
            return epoch_ns(match[1].decode()) if match[1] else None, messages
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            raise LeadlineError(
                f"{self.name}, line {number:,}: not a {self._venue} message ({type(error).__name__}: "
                f"{str(error)[:80]}). Mend or remove that line."
            ) from error

    def _book_numbers(self, messages: Sequence[_Message]) -> np.typing.NDArray[np.int64]:
        self._depth_symbols |= {own.symbol for own in messages if own.kind == "change"}
        if not all(own.symbol for own in messages) and len(self._depth_symbols) > 1:
            raise LeadlineError(
                f"{self.name}: a snapshot names no symbol, and the file has several. Record each symbol to its own "
                'file, or add "symbol" to the snapshots.'
            )
        only = next(iter(self._depth_symbols), self._source.name.split("_")[0].split(".")[0].upper())
        return np.array([self.number(BookKey(own.symbol or only)) for own in messages])


def _depth_lines(source: InputFile) -> list[str]:
    return [line for line in first_lines(source.head(), 1000) if "depthUpdate" in line]


def _is_whole(line: bytes) -> bool:
    try:
        json.loads(line[line.index(b"{") :])
    except (ValueError, RecursionError):
        return False
    return True


def _trade(symbol: str, sent_ms: Any, kind: str, bought: bool, price: Any, size: Any) -> _Message:
    return _Message(symbol, int(sent_ms), kind, (price, size) if bought else (), () if bought else (price, size))


def _flat(levels: list[list[Any]]) -> tuple[Any, ...]:
    """One tuple for a side: a block's million small lists would keep the garbage collector busy."""
    cells = tuple(chain.from_iterable(levels))
    if len(cells) != 2 * len(levels) or set(map(type, levels)) - {list}:
        raise ValueError("a level is not a price and a size")
    return cells


def _binance(line: dict[str, Any]) -> list[_Message]:
    data, stream = line.get("data", line), line.get("stream", "")
    if not isinstance(data, dict):
        return []
    kind, sent_ms = data.get("e"), int(data["E"]) if "E" in data else None
    if "lastUpdateId" in data:
        symbol = data.get("symbol") or stream.partition("@")[0].upper()
        return [
            _Message(
                symbol, sent_ms, "snapshot", _flat(data["bids"]), _flat(data["asks"]), last_id=int(data["lastUpdateId"])
            )
        ]
    if kind == "depthUpdate":
        kind = "snapshot" if re.search(r"@depth\d", stream) else "change"  # @depth20 sends its levels whole
        return [
            _Message(
                data["s"],
                sent_ms,
                kind,
                _flat(data["b"]),
                _flat(data["a"]),
                int(data["U"]),
                int(data["u"]),
                int(data.get("pu", -1)),
            )
        ]
    # Other values of X are the insurance fund's trades and the like, which never met the book.
    if kind in ("trade", "aggTrade") and data.get("X", "MARKET") == "MARKET" and float(data["q"]) > 0:
        return [_trade(data["s"], sent_ms, kind, not data["m"], data["p"], data["q"])]
    return []


def _bybit(line: dict[str, Any]) -> list[_Message]:
    topic, data = line.get("topic", ""), line.get("data")
    if topic.startswith("orderbook."):
        kind, update_id = "restart" if line["type"] == "snapshot" else "change", int(line["data"]["u"])
        return [
            _Message(
                line["data"]["s"],
                int(line["ts"]),
                kind,
                _flat(line["data"]["b"]),
                _flat(line["data"]["a"]),
                update_id,
                update_id,
            )
        ]
    if topic.startswith("publicTrade.") and data:
        return [_trade(own["s"], line["ts"], "trade", own["S"] == "Buy", own["p"], own["v"]) for own in data]
    return []
