"""The traded contract: converting ticks and lots to money, and checking that the integer accounts can hold it."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import NANO, PRICES, Market, MarketKind
from leadline.runtime.messages import LeadlineError

Float64Array = NDArray[np.float64]

MAX_LOTS = 10**15  # of one order or position, which a float64 holds exactly
_MAX_COUNT = 2**53  # of ticks or lots
_QUOTE_ROOM_TICKS = 2 * 10**6  # how far from the market a strategy's price can lie
# Symbols of contracts that are worth a fixed sum of dollars and settle in the coin, and the venues where that holds.
_INVERSE = {
    r"[A-Z0-9]+USD_(PERP|\d{6})": "",  # Binance
    r"XBT(USD|EUR|[FGHJKMNQUVXZ]\d\d)": "^(?!.*kraken)",  # BitMEX
    r"(BTC|ETH)-(PERPETUAL|\d\d?[A-Z]{3}\d\d)": "^(?!.*bybit)",  # Deribit
    r"[A-Z0-9]+-USD-(SWAP|\d{6})": "",  # OKX
    r"[PF]I_[A-Z]+USD(_\d{6})?": "",  # Kraken
    r"[A-Z0-9]+USD([FGHJKMNQUVXZ]\d\d)?": "bybit",
    r"[A-Z0-9]+(-USD|_[CN][WQ])": "huobi-dm",
}


@dataclass(frozen=True)
class Contract:
    kind: MarketKind
    tick_nanos: int
    lot_nanos: int
    multiplier: float
    spread_ticks: int = 1  # the ticks in one unit of a bar's spread and slippage

    @classmethod
    def of(cls, market: Market, multiplier: float) -> Self:
        require_tick(market)
        instrument = market.instrument
        return cls(market.kind, instrument.tick_nanos, instrument.lot_nanos, multiplier, instrument.spread_ticks)

    def __post_init__(self) -> None:
        if self.tick_nanos > 10**12:
            raise LeadlineError("A tick over 1,000 could overflow the integer accounts. Check --tick-size.")
        if not 1e-12 <= self.multiplier <= 1e12:
            raise LeadlineError(f"The multiplier {self.multiplier:g} is not from 1e-12 to 1e12. Give --multiplier.")

    @property
    def cash_unit(self) -> float:
        """The simulator's unit of cash: the money that half a tick is worth on one lot."""
        return self.tick_nanos * self.lot_nanos / (2 * NANO * NANO) * self.multiplier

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
        return np.round(cash * self.cash_unit, max(9, 3 - int(np.log10(self.cash_unit)))) + 0.0

    def require_margin(self, equity: float, margin: float, mid_half_ticks: int) -> None:
        needed = margin * abs(mid_half_ticks) * self.cash_unit
        if needed > equity:
            raise LeadlineError(
                f"The account is too small for one lot, whose margin is {needed:,.2f}: the equity is "
                f"{equity:,.2f}. Raise risk.equity, or check --multiplier and --lot-size."
            )


def require_tick(market: Market) -> None:
    if not market.instrument.spread_ticks:
        raise LeadlineError(
            f"{market.symbol}: its prices lie on no grid, as adjusted prices do, so the tick and what a trade costs "
            "are unknown. Give the real tick with --tick-size (0.01 for US shares), and the prices are rounded to it."
        )


def require_linear(symbol: str, venue: str) -> None:
    for pattern, venues in _INVERSE.items():
        if re.fullmatch(pattern, symbol.upper()) and re.search(venues, venue.lower()):
            raise LeadlineError(
                f"{symbol} is an inverse contract, whose profit is not linear in its price, and Leadline's accounts "
                "are linear. Use the linear contract's data. If this one is linear, add --set costs.linear=true."
            )


def require_in_range(contract: Contract, market: Market) -> None:
    values = market.values
    if np.iinfo(values.dtype).max > contract.most_ticks:
        prices = values[:, PRICES] if market.kind == "book" else values[:, :4]
        if max(int(prices.max()), -int(prices.min())) > contract.most_ticks or values.max() > _MAX_COUNT:
            raise LeadlineError(
                f"{market.symbol}: its prices or sizes count so many ticks or lots that they would overflow the "
                "integer accounts. Give a larger --tick-size or --lot-size."
            )
    if market.trades.size.max(initial=0) > _MAX_COUNT:
        raise LeadlineError(f"{market.symbol}: a trade's size would overflow the integer accounts. Check --lot-size.")
