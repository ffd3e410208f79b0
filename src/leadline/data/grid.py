"""Finding an instrument's tick and lot sizes, or checking the ones that are already known."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import DECIMALS, LEVELS, NANO, Instrument, Ints, Market, MarketKind, from_nanos, iso
from leadline.native import _core
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import chunks

FROM_SETTINGS, FROM_DEFINITION, INFERRED, DEFAULT = "given", "from the definition", "inferred from the data", "default"
_IS_PRICE = {"book": np.repeat([True, False, True, False], LEVELS), "bars": np.array([True] * 4 + [False])}


def infer_tick_nanos(market: Market, events: int) -> int:
    """Returns the tick that the first events alone would give, so that later prices have no say in it."""
    if market.instrument.origins.get("tick_size") != INFERRED:
        return market.instrument.tick_nanos
    is_price = _IS_PRICE[market.kind]
    divisor, largest = np.zeros((2, len(is_price)), np.uint64)
    for rows in chunks(events, 8192):
        values = market.values[rows]
        _core.measure_columns(values.reshape(len(values), -1).astype(np.int64), divisor, largest)
        if np.gcd.reduce(divisor[is_price]) == 1:
            break
    return market.instrument.tick_nanos * (int(np.gcd.reduce(divisor[is_price])) or 1)


class Grid:
    """Tracks the greatest common divisors of prices, in units of 1e-9, and of sizes, in units of 10^-size_decimals.

    `known` is what the settings or a definition say of the instrument. A tick or a lot of 0 is to be inferred.
    """

    def __init__(self, kind: MarketKind, known: Instrument, size_decimals: int) -> None:
        self._is_price, self._known = _IS_PRICE[kind], known
        self._size_nanos: int = 10 ** (DECIMALS - size_decimals)
        self._divisor, self._largest = np.zeros((2, len(self._is_price)), np.uint64)
        self._price_divisor = self._size_divisor = 0  # both in units of 1e-9

    def observe(self, ts: Ints, values: Ints, trade_sizes: Ints) -> None:
        """Takes in more events, and checks them. Trade prices are left out: they may lie between ticks."""
        values = values.reshape(len(ts), -1)
        _core.measure_columns(values, self._divisor, self._largest)
        self._price_divisor = int(np.gcd.reduce(self._divisor[self._is_price]))
        for sizes in self._divisor[~self._is_price], trade_sizes:
            self._size_divisor = math.gcd(self._size_divisor, int(np.gcd.reduce(sizes)) * self._size_nanos)
        tick, lot = self._known.tick_nanos, self._known.lot_nanos
        if tick and self._price_divisor % tick:
            self._require_near_ticks(ts, values[:, self._is_price])
        if lot and (self._size_divisor % lot or lot % self._size_nanos):
            raise LeadlineError(
                f"Not every size is a multiple of the lot size {from_nanos(lot)}: their greatest common divisor is "
                f"{from_nanos(self._size_divisor)}. Correct --lot-size or leave it out."
            )

    def instrument(self) -> Instrument:
        lot = self._known.lot_nanos or NANO
        while self._size_divisor % lot:
            lot //= 10
        return replace(self._known, tick_nanos=self._known.tick_nanos or self._price_divisor or NANO, lot_nanos=lot)

    def tick_is_float_noise(self) -> bool:
        """Returns whether the inferred tick is finer than any market's at such prices."""
        tick, highest = self._price_divisor, int(self._largest[self._is_price].max())
        return not self._known.tick_nanos and (tick == 1 or (tick < 100 and highest > tick * 10**7))

    def units(self) -> NDArray[np.uint64]:
        """Returns what to divide each column by, to get ticks and lots."""
        instrument = self.instrument()
        lot_units = instrument.lot_nanos // self._size_nanos
        return np.where(self._is_price, instrument.tick_nanos, lot_units).astype(np.uint64)

    def narrowest_type(self) -> str:
        return "int32" if (self._largest // self.units()).max() < 2**30 else "int64"

    def _require_near_ticks(self, ts: Ints, prices: Ints) -> None:
        """Allows what a trip through float32 does to a price, and no more."""
        tick, origin = self._known.tick_nanos, self._known.origins["tick_size"]
        distance = np.minimum(prices % tick, -prices % tick)
        if (off := distance > np.minimum(np.abs(prices) >> 23, tick // 10)).any():
            raise LeadlineError(
                f"The price {from_nanos(prices[off][0])} at {iso(ts[off.any(axis=1)][0])} is not a multiple of the "
                f"tick size {from_nanos(tick)} ({origin}). Give the right one with --tick-size."
            )
