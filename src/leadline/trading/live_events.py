"""From raw live updates to the simulator's stretches, by the rules with which files become events."""

from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leadline.data.events import FAULTS, UNCHANGED
from leadline.data.market import CLOSE, HIGH, LATEST_NS, LEVELS, LOW, NANO, OPEN, Ints, from_nanos
from leadline.native import _core
from leadline.runtime.errors import LeadlineError
from leadline.trading.contract import Contract
from leadline.trading.simulator.structs import MAX_LOTS, NEVER

_AGGRESSORS = {"buy": 1, "sell": -1, "": 0, None: 0, 1: 1, -1: -1, 0: 0}
_FAULT_NAMES = {code: name for name, code in FAULTS.items()}


@dataclass(frozen=True)
class Event:
    ts: int
    values: Ints  # flat, in ticks and lots
    trades: Ints  # [trades, 3]: price in nanos, lots, side
    first: bool
    outage_ts: int


class EventBuilderState(TypedDict):
    """The keys under which a saved paper account holds an `EventBuilder`."""

    status: str
    last_ts: int
    last_event_ts: int
    lapse_ts: int
    last_values: list[int]
    waiting: list[list[int]]


@dataclass
class EventBuilder:
    """A mistake raises, and changes nothing. An update that is merely unusable gives None, and `status` says why."""

    contract: Contract
    gap_ns: int
    status: str = "waiting"
    last_ts: int = -1  # of any usable update
    last_event_ts: int = -1  # or -1 after a break
    outage_ts: int = NEVER  # of the first unusable book since the last usable one
    last_values: list[int] = field(default_factory=list)
    waiting: list[list[int]] = field(default_factory=list)  # trades that came with no usable book, after their time

    def book(self, ts: int, sides: dict[str, ArrayLike], trades: Any) -> Event | None:
        ts, fresh = _time(ts), self._trades(trades)
        book = np.zeros((4, LEVELS))
        columns = [_numbers(name, values) for name, values in sides.items()]
        if len(columns[0]) != len(columns[1]) or len(columns[2]) != len(columns[3]):
            raise LeadlineError("A side's prices and sizes differ in their number of levels.")
        for row, column in zip(book, columns, strict=True):
            row[: len(column)] = column[:LEVELS]
        absent = (book[1::2] == 0) | (np.isnan(book[1::2]) & np.isnan(book[::2]))
        book[absent.repeat(2, axis=0)] = 0
        sound = np.isfinite(book).all() and (book[1::2] >= 0).all()
        levels = np.zeros((1, 4, LEVELS), np.int64)
        if sound:
            levels[0, ::2], levels[0, 1::2] = self._ticks(book[::2]), self._lots(book[1::2])
        if ts < self.last_ts:
            return self._skip("time_backwards")

        self.waiting = [own for own in self.waiting if ts - own[0] <= self.gap_ns] + [[ts, *own] for own in fresh]
        if not sound:
            return self._lapse(ts, "bad_number")
        last, verdict = np.array(self.last_values or [0] * levels.size).reshape(4, LEVELS), np.empty(1, np.uint8)
        _core.judge_books(levels, np.ones(1, bool), last, verdict)
        if fault := _FAULT_NAMES.get(int(verdict[0])):
            return self._lapse(ts, fault)
        same = verdict[0] == UNCHANGED and not self.waiting and ts - self.last_ts <= self.gap_ns
        self.last_ts = ts
        if same and self.last_event_ts >= 0:
            self.outage_ts = NEVER
            return self._skip("unchanged")
        return self._event(ts, levels.ravel())

    def bar(self, ts: int, bar: list[Any]) -> Event | None:
        ts, numbers = _time(ts), _numbers("open, high, low, close and volume", bar)
        if not np.isfinite(numbers).all() or numbers[4] < 0:
            return self._skip("bad_number")
        values = np.append(self._ticks(numbers[:4]), self._lots(numbers[4:]))
        if ts <= self.last_ts:
            return self._skip("time_backwards")
        if values[HIGH] < max(values[OPEN], values[CLOSE]) or values[LOW] > min(values[OPEN], values[CLOSE]):
            return self._skip("inconsistent_bar")
        return self._event(ts, values)

    def copy(self) -> "EventBuilder":
        return replace(self)

    def state(self) -> EventBuilderState:
        return EventBuilderState(
            status=self.status,
            last_ts=self.last_ts,
            last_event_ts=self.last_event_ts,
            lapse_ts=self.outage_ts,
            last_values=self.last_values,
            waiting=self.waiting,
        )

    def restore(self, state: EventBuilderState) -> None:
        self.status, self.last_ts, self.last_event_ts = state["status"], state["last_ts"], state["last_event_ts"]
        self.outage_ts, self.last_values, self.waiting = state["lapse_ts"], state["last_values"], state["waiting"]

    def advance_clock(self, ts: int) -> None:
        self.last_ts = max(self.last_ts, ts)

    def mark_break(self) -> None:
        self.last_event_ts, self.waiting = -1, []

    def _event(self, ts: int, values: Ints) -> Event:
        first = self.last_event_ts < 0 or ts - self.last_event_ts > self.gap_ns
        trades = np.array(self.waiting, np.int64).reshape(-1, 4)[:, 1:]
        self.status, self.last_values, self.waiting = "first" if first else "new", values.tolist(), []
        self.last_ts = self.last_event_ts = ts
        outage_ts, self.outage_ts = self.outage_ts, NEVER
        return Event(ts, values, trades, first, outage_ts)

    def _lapse(self, ts: int, status: str) -> Event | None:
        self.outage_ts = min(self.outage_ts, ts)
        return self._skip(status)

    def _skip(self, status: str) -> Event | None:
        self.status = status
        return None

    def _trades(self, trades: Any) -> list[list[int]]:
        try:
            rows = [
                (float(price), float(size), _AGGRESSORS[side])
                for price, size, side in (() if trades is None else trades)
            ]
        except (TypeError, ValueError, KeyError) as error:
            raise LeadlineError(
                '`trades` is a list of (price, size, side), where the side is the aggressor: "buy", "sell" or None.'
            ) from error
        if not all(abs(price) * NANO < 2**62 and size > 0 for price, size, _ in rows):
            raise LeadlineError(f"`trades` holds a price or a size that cannot be: {rows}.")
        lots = self._lots(np.array([size for _, size, _ in rows])).tolist() if rows else []
        return [[self._nanos(price), own, side] for (price, _, side), own in zip(rows, lots, strict=True)]

    def _nanos(self, price: float) -> int:
        """A trade may print between ticks, but one within float noise of a tick is on it."""
        tick = self.contract.tick_nanos
        ticks = price * NANO / tick
        return round(ticks) * tick if abs(ticks - round(ticks)) <= _slack(ticks) else round(price * NANO)

    def _ticks(self, prices: NDArray[np.float64]) -> Ints:
        return _counted(prices, self.contract.tick_nanos, self.contract.most_ticks, "price", "tick_size")

    def _lots(self, sizes: NDArray[np.float64]) -> Ints:
        return _counted(sizes, self.contract.lot_nanos, MAX_LOTS, "size", "lot_size")


def _slack(count: Any) -> Any:
    """What a trip through float32 can do to a whole number."""
    return np.minimum(np.abs(count) * 2.0**-23, 0.25)


def _counted(values: NDArray[np.float64], unit_nanos: int, most: int, what: str, setting: str) -> Ints:
    exact = values * (NANO / unit_nanos)
    if (huge := np.abs(exact) > most).any():
        raise LeadlineError(f"The {what} {values[huge][0]:g} would overflow the integer accounts.")
    whole = np.rint(exact)
    if (off := np.abs(exact - whole) > _slack(exact)).any():
        raise LeadlineError(
            f"The {what} {values[off][0]:.12g} is no multiple of {from_nanos(unit_nanos)}. Give the right {setting}=."
        )
    return whole.astype(np.int64)


def _time(ts: Any) -> int:
    if not isinstance(ts, int | np.integer) or not 0 <= ts <= LATEST_NS:
        raise LeadlineError(f"`ts` must be a whole number of nanoseconds since 1970, not {ts!r}.")
    return int(ts)


def _numbers(name: str, values: Any) -> NDArray[np.float64]:
    try:
        numbers = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise LeadlineError(f"`{name}` must be numbers, not {values!r}.") from error
    if numbers.ndim != 1:
        raise LeadlineError(f"`{name}` must be a vector of numbers, not {values!r}.")
    return numbers
