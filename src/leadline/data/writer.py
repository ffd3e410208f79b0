"""Writing a market's events into its columns, while its tick and its lot are still being found."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.events import Events, ReadStats
from leadline.data.grid import IS_PRICE, Sample, lot_of
from leadline.data.market import (
    DECIMALS,
    PRICES,
    VOLUME,
    Funding,
    Instrument,
    Ints,
    MarketKind,
    SourceFile,
    from_nanos,
)
from leadline.data.order_counts import OrderCounts
from leadline.data.store import FUNDING_COLUMNS, StoredMarket
from leadline.data.timing import Timeline, Timing
from leadline.native import _core
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import chunks

Units = NDArray[np.uint64]  # of each column

_CHUNK_EVENTS = 8192
_SAMPLE_CELLS = 1 << 16  # from which the tick is found


@dataclass(frozen=True)
class PackedEvents:
    """Events whose values count in the tick and the lot that they alone show."""

    events: Events
    units: Units
    divisor: Units  # the greatest common one of each column, in the readers' units
    largest: Units
    trade_size_divisor: int


class MarketWriter:
    """Takes events in the readers' units, and tracks the greatest common divisors of their prices and sizes.

    It stores their values in the tick and the lot that they show so far, and rewrites them if those change.
    """

    def __init__(self, folder: Path, kind: MarketKind, size_decimals: int, known: Instrument) -> None:
        self._stored, self._kind, self._is_price = StoredMarket(folder), kind, IS_PRICE[kind]
        self._is_size = ~self._is_price & known.has_sizes
        self._size_nanos: int = 10 ** (DECIMALS - size_decimals)
        self._divisor, self._largest = np.zeros((2, len(self._is_price)), np.uint64)
        self._trade_size_divisor = self.events = 0
        self._known, self._units, self._dtype = known, np.ones_like(self._divisor), "int32"

    def pack(self, events: Events) -> PackedEvents:
        """Readies events for `add`. It changes nothing, so any thread may call it, in any order."""
        divisor, largest = np.zeros((2, len(self._is_price)), np.uint64)
        _core.measure_columns(events.values.reshape(len(events.ts), -1), divisor, largest)
        trade_size_divisor = int(np.gcd.reduce(events.trades.size))
        units = self._likely_units(divisor, trade_size_divisor)
        values = _divided(events.values, units, _dtype_for(largest, units))
        return PackedEvents(replace(events, values=values), units, divisor, largest, trade_size_divisor)

    def add(self, packed: PackedEvents) -> None:
        stored, events, trades = self._stored, packed.events, packed.events.trades
        self._divisor, self._largest = np.gcd(self._divisor, packed.divisor), np.maximum(self._largest, packed.largest)
        self._trade_size_divisor = math.gcd(self._trade_size_divisor, packed.trade_size_divisor)
        self._store_in(self._likely_units(self._divisor, self._trade_size_divisor))
        values = events.values
        if values.dtype != self._dtype or (packed.units != self._units).any():
            values = _divided(_multiplied(values, packed.units), self._units, self._dtype)
        stored.append("ts", events.ts)
        stored.append("values", values)
        stored.append("segment_starts", self.events + np.flatnonzero(events.starts))
        stored.append("trade_event", self.events + trades.event)
        stored.append("trade_price", trades.price_nanos)
        stored.append("trade_size", trades.size)
        stored.append("trade_side", trades.side)
        stored.append("trade_lead", trades.lead_ns)
        stored.append("match_start", trades.match_start)
        stored.append("match_stop", trades.match_stop)
        stored.append("matches", events.matches)
        stored.append("outage_event", self.events + events.outages.event)
        stored.append("outage_ts", events.outages.ts)
        stored.index["gap_ns"] = events.gap_ns
        self.events += len(events.ts)

    def prices(self) -> Sample:
        """Samples the prices of the book or the bars. Those of trades may lie between ticks."""
        values = self._sample_values()
        prices = values[:, PRICES] if self._kind == "book" else values[:, :VOLUME]
        return Sample(prices, int(np.gcd.reduce(self._divisor[self._is_price])))

    def trade_prices(self) -> Ints:
        return self._sample("trade_price")

    def sizes(self) -> Ints:
        """Samples the sizes of levels, bars and trades, unless some are too large to count in units of 1e-9."""
        values = self._sample_values().reshape(-1, len(self._is_size))[:, self._is_size]
        sizes = np.append(values, self._sample("trade_size"))
        return sizes if self._size_nanos == 1 else sizes[:0]

    def timeline(self) -> Timeline:
        return Timeline(*map(self._stored.column, ("ts", "segment_starts", "trade_event")))

    @property
    def has_one_level(self) -> bool:
        return self._kind == "book" and not self._largest.reshape(4, -1)[:, 1:].any()

    def place_late_trades(self) -> None:
        """Moves the time of each trade that arrived after the quote that shows it. Its event stays the same."""
        names = "ts", "values", "trade_event", "trade_price", "trade_size", "trade_side"
        lead_ns = self._stored.column("trade_lead").copy()
        self._store_in(np.ones_like(self._units), "int64")  # as the trades are
        ts, values, event, price, size, side = map(self._stored.column, names)
        _core.place_trades(ts, values, event, price, size, side, lead_ns)
        self._stored.rewrite("trade_lead", [lead_ns])

    def add_funding(self, funding: Funding) -> None:
        for name, column in zip(FUNDING_COLUMNS, vars(funding).values(), strict=True):
            self._stored.append(name, column)

    def _sample(self, name: str) -> Ints:
        column = self._stored.column(name)
        return column[:: column.size // _SAMPLE_CELLS + 1].copy()

    def _sample_values(self) -> Ints:
        return _multiplied(self._sample("values"), self._units)

    def _units_of(self, tick_nanos: int, lot: int, divisor: Units) -> Units:
        """Returns each column's unit. A size that only stands in for a missing one becomes one lot."""
        units = np.where(self._is_size, np.uint64(lot), np.maximum(divisor, 1))
        units[self._is_price] = tick_nanos
        return units

    def _likely_units(self, divisor: Units, trade_size_divisor: int) -> Units:
        """Returns units that divide these divisors, and that are most likely the last."""
        known_lot = self._known.lot_nanos // self._size_nanos
        sizes = math.gcd(trade_size_divisor, *divisor[self._is_size].tolist())
        lot = math.gcd(sizes, known_lot) if known_lot else lot_of(sizes * self._size_nanos) // self._size_nanos
        return self._units_of(math.gcd(self._known.tick_nanos, *divisor[self._is_price].tolist()) or 1, lot, divisor)

    def _store_in(self, units: Units, dtype: str = "") -> None:
        dtype = dtype or _dtype_for(self._largest, units)
        if self.events and (dtype != self._dtype or (units != self._units).any()):
            old = self._stored.column("values")
            parts = (_multiplied(old[rows], self._units) for rows in chunks(len(old), _CHUNK_EVENTS))
            self._stored.rewrite("values", (_divided(part, units, dtype) for part in parts))
        self._units, self._dtype = units, dtype

    def _lot_nanos(self, known_nanos: int) -> int:
        divisor = math.gcd(self._trade_size_divisor, *self._divisor[self._is_size].tolist()) * self._size_nanos
        if known_nanos and (divisor % known_nanos or known_nanos % self._size_nanos):
            raise LeadlineError(
                f"Not every size is a multiple of the lot size {from_nanos(known_nanos)}: their greatest common "
                f"divisor is {from_nanos(divisor)}. Correct --lot-size or leave it out."
            )
        return known_nanos or lot_of(divisor)

    def add_order_counts(self, counts: OrderCounts) -> None:
        self._stored.append("order_counts", counts.at(self._stored.column("ts")))

    def finish(self, instrument: Instrument, sources: tuple[SourceFile, ...], stats: ReadStats, timing: Timing) -> None:
        """Converts to ticks and lots, and writes the index. A lot of 0 is inferred."""
        instrument = replace(instrument, lot_nanos=self._lot_nanos(instrument.lot_nanos))
        lot = instrument.lot_nanos // self._size_nanos
        self._store_in(self._units_of(instrument.tick_nanos, lot, self._divisor))
        if len(sizes := self._stored.column("trade_size")):
            parts = (sizes[rows] for rows in chunks(len(sizes), 32 * _CHUNK_EVENTS))
            self._stored.rewrite("trade_size", (_divided(part, np.array([lot], np.uint64), "int64") for part in parts))
        if len(matches := self._stored.column("matches").copy()):
            matches[:, 0] = np.rint(matches[:, 0] / lot)  # these may carry a float's noise
            self._stored.rewrite("matches", [matches])
        self._stored.index |= {
            "instrument": asdict(instrument),
            "feed_delay_ns": stats.feed_delay_ns,
            "bar_shift_ns": stats.bar_shift_ns,
            **timing._asdict(),
            "sources": [asdict(source) for source in sources],
            "dropped": dict(+stats.dropped),
            "counts": dict(+stats.counts),
            "notes": list(dict.fromkeys(stats.notes)),
            "warnings": list(dict.fromkeys(stats.warnings)),
        }
        self._stored.save_index()


def _dtype_for(largest: Units, units: Units) -> str:
    return "int32" if (largest // units).max() < 2**30 else "int64"


def _divided(values: Ints, units: Units, dtype: str) -> NDArray[Any]:
    quotients = np.empty(values.shape, dtype)
    _core.divide_columns(values.reshape(-1, len(units)), units, quotients.reshape(-1, len(units)))
    return quotients


def _multiplied(values: NDArray[Any], units: Units) -> Ints:
    return np.asarray(values * units.astype(np.int64).reshape(values.shape[1:]))
