"""A paper account's live updates: checked, converted to ticks and lots, and passed to native/data/events.hpp."""

from dataclasses import dataclass
from operator import index
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from leadline.data.events import FIRST, NEW
from leadline.data.market import LATEST_NS, LEVELS, NANO, PRICES, SIZES, VOLUME, Ints, Trades, from_nanos
from leadline.native import _core
from leadline.runtime.messages import LeadlineError
from leadline.trading.contract import MAX_LOTS, Contract
from leadline.trading.simulator.structs import NEVER

_AGGRESSORS = {"buy": 1, "sell": -1, "": 0, None: 0, 1: 1, -1: -1, 0: 0}
_NO_BREAK = np.zeros(1, bool)


@dataclass(frozen=True)
class Event:
    ts: int
    values: Ints  # flat, in ticks and lots
    trades: Trades
    first: bool  # of its segment
    outage_ts: int  # the start of the outage that it ends, or NEVER


class EventBuilderState(TypedDict):
    """The keys under which a saved paper account holds its event builder."""

    status: str
    last_ts: int
    last_event_ts: int
    lapse_ts: int
    last_values: list[int]
    waiting: list[list[int]]


class PaperEventBuilder(_core.EventBuilder):
    """A bad argument raises, and changes nothing. An update that is no event gives None, and `status` says why."""

    def __init__(self, contract: Contract, gap_ns: int) -> None:
        super().__init__(gap_ns)
        self.contract, self.status = contract, "waiting"
        self.last_values: list[int] = []  # of the last event

    def book(self, ts: int, sides: dict[str, ArrayLike], trades: Any) -> Event | None:
        times = _times(ts)
        trade_rows = self._trade_rows(trades, int(times[0]))
        book = np.zeros((4, LEVELS))
        columns = [_numbers(name, values) for name, values in sides.items()]
        if len(columns[0]) != len(columns[1]) or len(columns[2]) != len(columns[3]):
            raise LeadlineError("A side's prices and sizes differ in their number of levels.")
        for row, column in zip(book, columns, strict=True):
            row[: len(column)] = column[:LEVELS]
        absent = (book[SIZES] == 0) | (np.isnan(book[SIZES]) & np.isnan(book[PRICES]))
        book[absent.repeat(2, axis=0)] = 0
        valid = np.isfinite(book).all() and (book[SIZES] >= 0).all()
        levels = np.zeros((1, 4, LEVELS), np.int64)
        if valid:
            levels[0, PRICES], levels[0, SIZES] = self._ticks(book[PRICES]), self._lots(book[SIZES])
        status, outage_ts = np.empty(1, np.uint8), np.empty(1, np.int64)
        assigned = self.add_books(times, levels, np.array([valid]), _NO_BREAK, trade_rows, False, status, outage_ts)
        return self._event(status[0], levels.ravel(), Trades(*assigned.T), int(outage_ts[0]))

    def bar(self, ts: int, bar: list[Any]) -> Event | None:
        times, numbers = _times(ts), _numbers("open, high, low, close and volume", bar)
        valid = np.isfinite(numbers).all() and numbers[VOLUME] >= 0
        values, status = np.zeros((1, 5), np.int64), np.empty(1, np.uint8)
        if valid:
            values[0] = np.append(self._ticks(numbers[:VOLUME]), self._lots(numbers[VOLUME:]))
        self.add_bars(times, values, np.array([valid]), _NO_BREAK, status)
        return self._event(status[0], values[0], Trades.none(), NEVER)

    def copy(self) -> "PaperEventBuilder":
        other = PaperEventBuilder(self.contract, self.gap_ns)
        other.widen_locked_by, other.keeps_repeats = self.widen_locked_by, self.keeps_repeats
        other.restore(self.state())
        return other

    def state(self) -> EventBuilderState:
        return EventBuilderState(
            status=self.status,
            last_ts=self.last_ts,
            last_event_ts=self.last_event_ts,
            lapse_ts=self.outage_ts,
            last_values=self.last_values,
            waiting=[trade[:4] for trade in self.waiting],  # live trades have no matches
        )

    def restore(self, state: EventBuilderState) -> None:
        self.status, self.last_ts, self.last_event_ts = state["status"], state["last_ts"], state["last_event_ts"]
        self.outage_ts, self.last_values = state["lapse_ts"], state["last_values"]
        self.waiting = [[*trade, 0, 0] for trade in state["waiting"]]
        if self.contract.kind == "book" and self.last_values:
            self.set_last_book(np.array(self.last_values).reshape(1, 4, LEVELS))

    def _event(self, status: int, values: Ints, trades: Trades, outage_ts: int) -> Event | None:
        self.status = _core.STATUSES[status]
        if status not in (FIRST, NEW):
            return None
        self.last_values = values.tolist()
        return Event(self.last_event_ts, values, trades, self.status == "first", outage_ts)

    def _trade_rows(self, trades: Any, now: int) -> Ints:
        try:
            timed = [trade if len(trade) == 4 else (*trade, now) for trade in (() if trades is None else trades)]
            rows = [(float(price), float(size), _AGGRESSORS[side], index(ts)) for price, size, side, ts in timed]
        except (TypeError, ValueError, KeyError) as error:
            raise LeadlineError(
                '`trades` is a list of (price, size, side), where the side is the aggressor: "buy", "sell" or None. '
                "Each may end with its own time."
            ) from error
        if not all(abs(price) * NANO < 2**62 and size > 0 and ts >= 0 for price, size, _, ts in rows):
            raise LeadlineError(f"`trades` holds a price, a size or a time that cannot be real: {rows}.")
        lots = self._lots(np.array([size for _, size, _, _ in rows])).tolist() if rows else []
        converted = [
            [0, self._nanos(price), size, side, max(now - ts, 0), 0, 0]
            for (price, _, side, ts), size in zip(rows, lots, strict=True)
        ]
        return np.array(converted, np.int64).reshape(-1, 7)

    def _nanos(self, price: float) -> int:
        """A trade may print between ticks, but one within float noise of a tick is on it."""
        tick = self.contract.tick_nanos
        ticks = price * NANO / tick
        return round(ticks) * tick if abs(ticks - round(ticks)) <= _tolerance(ticks) else round(price * NANO)

    def _ticks(self, prices: NDArray[np.float64]) -> Ints:
        return _to_units(prices, self.contract.tick_nanos, self.contract.most_ticks, "price", "tick_size")

    def _lots(self, sizes: NDArray[np.float64]) -> Ints:
        return _to_units(sizes, self.contract.lot_nanos, MAX_LOTS, "size", "lot_size")


def _tolerance(count: Any) -> Any:
    """Returns how far a trip through float32 can move a whole number."""
    return np.abs(count) * 2.0**-23


def _to_units(values: NDArray[np.float64], unit_nanos: int, max_units: int, what: str, setting: str) -> Ints:
    exact = values * (NANO / unit_nanos)
    if (huge := np.abs(exact) > max_units).any():
        raise LeadlineError(f"The {what} {values[huge][0]:g} would overflow the integer accounts.")
    whole = np.rint(exact)
    if (off := np.abs(exact - whole) > _tolerance(exact)).any():
        unit = from_nanos(unit_nanos)
        raise LeadlineError(f"The {what} {values[off][0]:.12g} is no multiple of {unit}. Give the right {setting}=.")
    return whole.astype(np.int64)


def _times(ts: Any) -> Ints:
    if not isinstance(ts, int | np.integer) or not 0 <= ts <= LATEST_NS:
        raise LeadlineError(f"`ts` must be a whole number of nanoseconds since 1970, not {ts!r}.")
    return np.array([ts], np.int64)


def _numbers(name: str, values: Any) -> NDArray[np.float64]:
    try:
        numbers = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise LeadlineError(f"`{name}` must be numbers, not {values!r}.") from error
    if numbers.ndim != 1:
        raise LeadlineError(f"`{name}` must be a vector of numbers, not {values!r}.")
    return numbers
