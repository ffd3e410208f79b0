"""Following a file of updates, or a pipe, with a paper account. docs/paper.md gives the format of its lines."""

import csv
import json
import math
import os
import re
import select
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from leadline.data.clock import epoch_ns, parse_time_ns
from leadline.data.io.file_names import listed
from leadline.data.market import LEVELS
from leadline.runtime.files import atomic_write
from leadline.runtime.messages import LeadlineError, note, warn
from leadline.trading.notices import NO_TRADES
from leadline.trading.paper import Paper
from leadline.trading.paper_steps import Step

_SIDES, _BAR = ("bid_px", "bid_sz", "ask_px", "ask_sz"), ("open", "high", "low", "close")
_LEVEL_KEYS = {side: [f"{side}_{level:02}" for level in range(LEVELS)] for side in _SIDES}
_TRADE = "trade_price", "trade_size", "trade_side"
_KNOWN = re.compile(r"(bid|ask)_(px|sz)(_\d\d)?|ts|mid|trades|trade_(price|size|side)|open|high|low|close|volume")
_COMMANDS = "end_segment", "halted", "funding_rate", "mark_price", "segment", "symbol"
_LINE_END = re.compile(rb"\r?\n|\r(?=[^\n])")
_BOOKS_WITHOUT_TRADES = 2000  # at the start, before a warning
_IDLE_S, _SAVE_EVERY_S, _MAX_LINE_BYTES = 0.002, 1.0, 1 << 20


@dataclass
class FeedPosition:
    """How far the input has been traded. Lines are told apart by their time, and by their count at that time."""

    ts: int = -1
    lines_at_ts: int = 0
    segment: str | None = None
    symbol: str | None = None


class PaperFeed:
    """Gives each line of the input to the account once, and saves the state every second."""

    def __init__(
        self, account: Paper, state_path: Path | None, emit: Callable[[str], None], *, edited: bool = False
    ) -> None:
        self._account, self._state_path, self._emit = account, state_path, emit
        self._position, self._header = FeedPosition(), list[str]()
        self._seen, self._saved_at, self._is_saved, self._unused = FeedPosition(), time.monotonic(), True, set[str]()
        self._is_catching_up, self._has_trades, self._books = False, False, 0
        if state_path and state_path.exists():
            try:
                account.restore_state(content := state_path.read_bytes(), edited=edited)
            except LeadlineError as error:
                raise LeadlineError(f"{state_path}: {error}") from error
            stored = json.loads(content).get("input") or {"ts": account.ts or -1, "lines_at_ts": 2**62}
            self._position, self._is_catching_up = FeedPosition(**stored), True
            note(f"Going on from {state_path}, with a position of {account.position:g}.")

    def follow(self, descriptor: int, name: str, *, waits_at_end: bool, stops: Callable[[], bool]) -> None:
        """Ends with the input, or once `stops` says so. The state is then saved, also after a bad line."""
        number = 0
        try:
            for line in _lines(descriptor, name, waits_at_end=waits_at_end):
                if stops():
                    break
                if line is not None:
                    number += 1
                    try:
                        self._take(line.decode("utf-8-sig").strip())
                    except (ValueError, TypeError, OverflowError, csv.Error) as error:
                        raise LeadlineError(f"{name}, line {number:,}: {str(error).rstrip('.')}.") from error
                if time.monotonic() - self._saved_at >= _SAVE_EVERY_S:
                    self.save()
            if self._seen.ts >= 0 and self._account.ts is None:
                warn(f"No update of {name} was usable. The last one's status is `{self._account.status}`.")
        finally:
            self.save()

    def save(self) -> None:
        if self._state_path and not self._is_saved:
            state = json.loads(self._account.save_state()) | {"input": asdict(self._position)}
            with atomic_write(self._state_path) as file:
                file.write(json.dumps(state).encode())
        self._saved_at, self._is_saved = time.monotonic(), True

    def _take(self, line: str) -> None:
        if not (update := self._parsed(line)):
            return
        if update.get("ts") is None:
            raise ValueError("an update needs `ts`, the time at which it was received")
        ts, seen, position = _time_ns(update["ts"]), self._seen, self._position
        seen.ts, seen.lines_at_ts = ts, seen.lines_at_ts + 1 if ts == seen.ts else 1
        self._is_catching_up &= (ts, seen.lines_at_ts) <= (position.ts, position.lines_at_ts)
        if self._is_catching_up:
            return
        if (symbol := update.get("symbol")) and position.symbol not in (None, str(symbol)):
            raise ValueError(f"this is {symbol}, and the account trades {position.symbol}. Give it one instrument")
        if unused := [key for key in update if key not in self._unused and not self._is_used(key)]:
            self._unused.update(unused)
            warn(f"These keys of the input are not used: {listed(unused)}.")
        segment = position.segment if update.get("segment") is None else str(update["segment"])
        if position.segment not in (None, segment):
            self._print(self._account.end_segment(halted=True))
        self._trade(ts, update)
        position.segment, position.symbol, self._is_saved = segment, str(symbol or "") or position.symbol, False
        if ts >= position.ts:
            position.ts, position.lines_at_ts = ts, seen.lines_at_ts

    def _is_used(self, key: str) -> bool:
        return bool(_KNOWN.fullmatch(key)) or key in _COMMANDS or key in self._account.extra_features

    def _parsed(self, line: str) -> dict[str, Any]:
        """Returns a line's values by name, with None for an empty cell. A CSV's header gives none."""
        if line.startswith("{"):
            return dict(json.loads(line))
        delimiter = next((mark for mark in ",;\t" if mark in line), ",")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        if "ts" in (names := [cell.lower() if _KNOWN.fullmatch(cell.lower()) else cell for cell in cells]):
            self._header = names
        elif any(cells) and not self._header:
            raise ValueError("this is neither a JSON object, nor a CSV header with `ts`. docs/paper.md has the format")
        elif any(cells):
            if len(cells) != len(self._header):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(self._header)}")
            return {name: cell or None for name, cell in zip(self._header, cells, strict=True)}
        return {}

    def _trade(self, ts: int, update: Mapping[str, Any]) -> None:
        account = self._account
        if update.get("funding_rate") is not None:
            mark_price = update.get("mark_price")
            account.settle_funding(float(update["funding_rate"]), None if mark_price is None else float(mark_price))
        elif _is_true(update.get("end_segment")):
            self._print(account.end_segment(halted=_is_true(update.get("halted"))))
        elif "close" in update:
            first, high, low, close = (_number(update.get(name)) for name in _BAR)
            volume = float(update.get("volume") or 0)
            self._print(account.step_bar(ts, first, high, low, close, volume, self._features(update)))
        elif any(key.startswith(_SIDES) for key in update):
            bid_px, bid_sz, ask_px, ask_sz = (_levels(update, side) for side in _SIDES)
            trades, (price, size, side) = update.get("trades") or [], map(update.get, _TRADE)
            if price is not None:
                trades = [*trades, (price, size, side.lower() if isinstance(side, str) else side)]
            self._has_trades, self._books = self._has_trades or bool(trades), self._books + 1
            if self._books == _BOOKS_WITHOUT_TRADES and not self._has_trades:
                warn(NO_TRADES)
            self._print(account.step(ts, bid_px, bid_sz, ask_px, ask_sz, trades, self._features(update)))
        else:
            raise ValueError("it holds no book, bar, funding or end of a segment. docs/paper.md has the format")

    def _features(self, update: Mapping[str, Any]) -> list[float]:
        if missing := [name for name in self._account.extra_features if name not in update]:
            raise ValueError(f"the account needs {listed(missing)}. Give each feature in every update, if only as null")
        return [_number(update[name]) for name in self._account.extra_features]

    def _print(self, step: Step) -> None:
        rows = [{"event": "fill", **fill._asdict()} for fill in step.fills]
        rows += [{"event": "order", **order._asdict()} for order in step.orders]
        if rows:
            self._emit("\n".join(json.dumps(row) for row in sorted(rows, key=lambda row: row["ts"])))


def _time_ns(value: object) -> int:
    with suppress(ArithmeticError):
        return epoch_ns(str(value))
    try:
        return parse_time_ns(str(value))
    except ValueError as error:
        raise ValueError(f"{value!r} is no time. Give a count since 1970, or {error}") from error


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1")


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


def _levels(update: Mapping[str, Any], side: str) -> list[float]:
    """A side is a list, one number, or a key for each level."""
    if (given := update.get(side)) is not None:
        return list(map(_number, given if isinstance(given, list) else [given]))
    if side not in update and _LEVEL_KEYS[side][0] not in update:
        raise ValueError(f"the book lacks `{side}`, or `{_LEVEL_KEYS[side][0]}`")
    return [_number(update.get(key)) for key in _LEVEL_KEYS[side]]


def _lines(descriptor: int, name: str, *, waits_at_end: bool) -> Iterator[bytes | None]:
    """Yields whole lines, and None while nothing comes. A file that may still grow keeps its unfinished line."""
    pending, offset = b"", 0
    while True:
        if not select.select([descriptor], [], [], 0.1)[0]:
            yield None
        elif block := os.read(descriptor, 1 << 16):
            *lines, pending = _LINE_END.split(pending + block)
            offset += len(block)
            yield from lines
            if len(pending) > _MAX_LINE_BYTES:
                raise LeadlineError(f"{name}: a line is longer than a megabyte. The input must be plain text.")
        elif not waits_at_end:
            yield pending
            return
        else:
            if os.fstat(descriptor).st_size < offset or not os.path.samestat(os.fstat(descriptor), Path(name).stat()):
                raise LeadlineError(f"{name} was cut short or replaced. Start again to follow the new file.")
            time.sleep(_IDLE_S)
            yield None
