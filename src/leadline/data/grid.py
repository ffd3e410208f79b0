"""Finding an instrument's tick and lot sizes, or checking the ones that the user gave."""

import math

import numpy as np

from leadline.data.config import DataConfig
from leadline.data.market import NANO, PRICES, SIZES, Instrument, Ints, from_nanos, iso, to_nanos
from leadline.runtime.errors import LeadlineError

GIVEN, INFERRED = "given", "inferred from the data"


class Grid:
    def __init__(self, config: DataConfig) -> None:
        self._given_tick = to_nanos(config.tick_size) if config.tick_size else None
        self._given_lot = to_nanos(config.lot_size) if config.lot_size else None
        self._tick, self._lot = self._given_tick or 0, self._given_lot or NANO

    def observe(self, ts: Ints, levels: Ints, trade_sizes: Ints) -> None:
        """Trade prices are left out: they may lie between ticks."""
        prices = levels[:, PRICES]
        off_grid = prices % self._tick != 0 if self._tick else prices != 0
        if off_grid.any():
            if self._given_tick:
                raise LeadlineError(
                    f"The price {from_nanos(prices[off_grid][0])} at {iso(ts[off_grid.any(axis=(1, 2))][0])} is "
                    f"not a multiple of the tick size {from_nanos(self._tick)}. Correct --tick-size or leave it out."
                )
            self._tick = math.gcd(self._tick, int(np.gcd.reduce(prices[off_grid])))

        for sizes in (levels[:, SIZES], trade_sizes):
            while (uneven := sizes % self._lot != 0).any():
                if self._given_lot:
                    raise LeadlineError(
                        f"The size {from_nanos(sizes[uneven][0])} is not a multiple of the lot size "
                        f"{from_nanos(self._lot)}. Correct --lot-size or leave it out."
                    )
                self._lot //= 10

    def instrument(self, symbol: str) -> Instrument:
        origins = {
            "tick_size": GIVEN if self._given_tick else INFERRED,
            "lot_size": GIVEN if self._given_lot else INFERRED,
            "multiplier": "default",
        }
        return Instrument(symbol, self._tick, self._lot, origins=origins)
