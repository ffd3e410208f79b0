"""The traded contract: converting ticks and lots to money, and checking that the integer accounts can hold it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import BID_PX, LOW, NANO, PRICES, Market, MarketKind
from leadline.report.formatting import money
from leadline.runtime.messages import LeadlineError

Float64Array = NDArray[np.float64]

MAX_LOTS = 10**15  # of one order or position, which a float64 holds exactly
_MAX_COUNT = 2**53  # of ticks or lots
_QUOTE_ROOM_TICKS = 2 * 10**6  # how far from the market a strategy's price can lie


@dataclass(frozen=True)
class Contract:
    kind: MarketKind
    tick_nanos: int
    lot_nanos: int
    multiplier: float
    spread_ticks: int = 1  # the ticks in one unit of a bar's spread and slippage
    is_inverse: bool = False

    @classmethod
    def of(cls, market: Market, multiplier: float, *, is_inverse: bool = False) -> Self:
        require_tick(market)
        instrument = market.instrument
        grid = instrument.tick_nanos, instrument.lot_nanos
        return cls(market.kind, *grid, multiplier, instrument.spread_ticks, is_inverse)

    def __post_init__(self) -> None:
        if self.tick_nanos > 10**12:
            raise LeadlineError("A tick over 1,000 could overflow the integer accounts. Check --tick-size.")
        if not 1e-12 <= self.multiplier <= 1e12:
            raise LeadlineError(f"The multiplier {self.multiplier:g} is not from 1e-12 to 1e12. Give --multiplier.")

    @property
    def cash_unit(self) -> float:
        """The money in the simulator's unit of cash, which native/sim/money.hpp defines."""
        if self.is_inverse:
            return 2 * self.lot_nanos / self.tick_nanos * self.multiplier
        return self.tick_nanos * self.lot_nanos / (2 * NANO * NANO) * self.multiplier

    def lot_worth(self, half_ticks: Any) -> Any:
        """Returns what a long lot is worth at these prices, in the cash unit and up to a constant. Integers stay so."""
        return -1 / np.maximum(half_ticks, 1) if self.is_inverse else half_ticks

    def tick_value(self, half_ticks: int) -> float:
        """Returns the money that the least real spread is worth on one contract, near this price."""
        gain = self.lot_worth(half_ticks + 2 * self.spread_ticks) - self.lot_worth(half_ticks)
        return float(gain * self.cash_unit * NANO / self.lot_nanos)

    @property
    def most_ticks(self) -> int:
        """The largest price that the rules can work with."""
        return min(2**62 // self.tick_nanos, _MAX_COUNT) - _QUOTE_ROOM_TICKS

    def prices(self, half_ticks: NDArray[Any]) -> Float64Array:
        return half_ticks.astype(np.float64) * self.tick_nanos / (2 * NANO)

    def quantities(self, lots: NDArray[Any]) -> Float64Array:
        return lots.astype(np.float64) * self.lot_nanos / NANO

    def money(self, cash: Any) -> Any:
        """Converts from the cash unit, and rounds off the digits that only show floating-point error."""
        return np.round(cash * self.cash_unit, self.money_digits) + 0.0

    @property
    def money_digits(self) -> int:
        return 14 if self.is_inverse else max(9, 3 - int(np.log10(self.cash_unit)))

    def require_margin(self, equity: float, margin: float, mid_half_ticks: int) -> None:
        needed = margin * abs(self.lot_worth(mid_half_ticks)) * self.cash_unit
        if needed > equity:
            raise LeadlineError(
                f"The account is too small for one lot, whose margin is {money(needed)}: the equity is "
                f"{money(equity)}. Raise risk.equity, or check --multiplier and --lot-size."
            )


def require_tick(market: Market) -> None:
    if not market.instrument.spread_ticks:
        raise LeadlineError(
            f"{market.symbol}: its prices lie on no grid, as adjusted prices do, so the tick and what a trade costs "
            "are unknown. Give the real tick with --tick-size (0.01 for US shares), and the prices are rounded to it."
        )


def require_in_range(contract: Contract, market: Market) -> None:
    values = market.values
    if contract.is_inverse and (values[:, BID_PX, 0] if market.kind == "book" else values[:, LOW]).min() <= 0:
        raise LeadlineError(f"{market.symbol}: some prices are not above 0, so it cannot be an inverse contract.")
    if np.iinfo(values.dtype).max > contract.most_ticks:
        prices = values[:, PRICES] if market.kind == "book" else values[:, :4]
        if max(int(prices.max()), -int(prices.min())) > contract.most_ticks or values.max() > _MAX_COUNT:
            raise LeadlineError(
                f"{market.symbol}: its prices or sizes count so many ticks or lots that they would overflow the "
                "integer accounts. Give a larger --tick-size or --lot-size."
            )
    if market.tape.size.max(initial=0) > _MAX_COUNT:
        raise LeadlineError(f"{market.symbol}: a trade's size would overflow the integer accounts. Check --lot-size.")
