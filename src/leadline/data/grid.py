"""Finding the tick and the lot that an instrument's prices and sizes lie on, under any float noise."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadline.data.market import (
    CLOSE,
    HIGH,
    LEVELS,
    LOW,
    NANO,
    OPEN,
    Instrument,
    Ints,
    Market,
    MarketKind,
    Mask,
    from_nanos,
)
from leadline.native import _core
from leadline.runtime.messages import LeadlineError
from leadline.runtime.threads import chunks

FROM_SETTINGS, FROM_DEFINITION, INFERRED, DEFAULT = "given", "from the definition", "inferred from the data", "default"
FROM_VENUE = "the venue's size for such contracts"
FROM_CME = "from the table of CME's contracts"
NO_GRID = "unknown: the prices lie on no grid"
IS_PRICE = {"book": np.repeat([True, False, True, False], LEVELS), "bars": np.array([True] * 4 + [False])}

_CENT = NANO // 100
_DECIMAL_UNITS = [10**power for power in range(9, 0, -1)]
_PRICE_UNITS = sorted({*_DECIMAL_UNITS, *(NANO >> halvings for halvings in range(1, 10))}, reverse=True)
# The most ticks in a real price, by the tick. Coins quoted in satoshis reach 1.5e7, and six decimals are what programs
# print by default. For any other tick under a cent, the limit is where float32 starts to show a grid of its own.
_MAX_TICKS_IN_PRICE = {10: 2 * 10**7, 100: 2 * 10**6, 1000: 2 * 10**6}
_MAX_CHANCE = 1e-4  # that numbers fit a grid by luck
_STRETCH_BARS = 20
RECENT_BARS = 200  # these show today's tick: a vendor may have divided older prices for a split
_MIN_EVIDENCE = 20  # prices that must agree before some are taken for strays


def infer_tick_nanos(market: Market, events: int) -> int:
    """Returns the tick that the first events alone would give, so that later prices have no say in it."""
    if market.instrument.origins.get("tick_size") not in (INFERRED, NO_GRID):
        return market.instrument.tick_nanos
    is_price = IS_PRICE[market.kind]
    divisor, largest = np.zeros((2, len(is_price)), np.uint64)
    for rows in chunks(events, 8192):
        values = market.values[rows]
        _core.measure_columns(values.reshape(len(values), -1).astype(np.int64), divisor, largest)
        if np.gcd.reduce(divisor[is_price]) == 1:
            break
    return market.instrument.tick_nanos * (int(np.gcd.reduce(divisor[is_price])) or 1)


def is_tick_uncertain(market: Market) -> bool:
    """Returns whether another file of the same instrument, or this one read otherwise, could have another tick."""
    return market.instrument.origins.get("tick_size") in (INFERRED, NO_GRID) or "rounded_prices" in market.counts


def is_plausible_tick(tick_nanos: int, price_nanos: float) -> bool:
    """Returns whether any market has so fine a tick at such a price."""
    return tick_nanos >= _CENT or abs(price_nanos) <= tick_nanos * _MAX_TICKS_IN_PRICE.get(tick_nanos, 2**23)


def nearest(values: Ints, unit: int) -> Ints:
    return (values + unit // 2) // unit * unit


def is_near(values: Ints, unit: int) -> Mask:
    """Marks the values that are no further from a multiple than a few operations in float32 can move them."""
    return np.asarray(np.abs(values - nearest(values, unit)) <= np.abs(values) >> 22)


def snap_tick_nanos(prices: Ints) -> int:
    """Returns the tick of traded prices, despite float noise and a few prints between ticks, or 0 if they have none."""
    tick = _denoised_divisor(prices, _PRICE_UNITS)
    return _usual_tick(prices.ravel(), tick) or (tick if _is_plausible_for(tick, prices) else 0)


@dataclass(frozen=True)
class Sample:
    """Evenly spread prices of a market, in units of 1e-9, and the greatest common divisor of all of them."""

    values: Ints  # the prices of bars are [bars, 4], and those of books [books, 2, LEVELS]
    divisor: int


def with_tick(known: Instrument, kind: MarketKind, prices: Sample, printed_tick_nanos: int) -> Instrument:
    """Returns the instrument with its tick, or raises if the prices lie on another grid than the known one.

    `known.tick_nanos` is 0 unless a setting or a definition gave it. Adjusted bars have a `printed_tick_nanos`.
    """
    tick, values = known.tick_nanos, prices.values
    if tick and not prices.divisor % tick:
        return known
    found = printed_tick_nanos or (_tick_of_bars if kind == "bars" else _tick_of_books)(prices)
    if not (tick or found):
        origins = {**known.origins, "tick_size": NO_GRID}
        return replace(known, tick_nanos=prices.divisor, spread_ticks=0, origins=origins)
    off = values[values % tick != 0] if tick else values[:0]
    if tick and found % tick and not (len(off) and _Noise(off).fits(tick, 0.5).all()):
        example = f"The price {from_nanos(off[0])} is not" if len(off) else "Not every price is"
        raise LeadlineError(
            f"{known.symbol}: {example} a multiple of the tick size {from_nanos(tick)} ({known.origins['tick_size']}): "
            f"the prices lie on a grid of {from_nanos(found)}. Give the right one with --tick-size."
        )
    step = tick = tick or found
    if kind == "bars" and prices.divisor % tick:
        # Prints at halves or eighths of a large tick cost nothing to keep.
        can_keep = not (known.tick_nanos or tick % prices.divisor) and prices.divisor > max(tick // 10, _CENT)
        step = prices.divisor if can_keep else _step_that_keeps_ranges(values, tick)
    if kind == "bars" and not (known.tick_nanos or printed_tick_nanos):
        recent = np.unique(nearest(values[-RECENT_BARS:], tick))
        tick = int(np.gcd.reduce(recent)) if len(recent) >= _MIN_EVIDENCE else tick
    return replace(known, tick_nanos=step, spread_ticks=tick // step)


def noisy_lot_nanos(sizes: Ints) -> int:
    """Returns the power of ten that sizes lay on before they went through a float, or 0 if they show no noise."""
    divisor = _denoised_divisor(sizes, _DECIMAL_UNITS)
    return lot_of(divisor) if divisor != np.gcd.reduce(sizes) else 0


def lot_of(size_divisor_nanos: int) -> int:
    return next(unit for unit in (*_DECIMAL_UNITS, 1) if not size_divisor_nanos % unit)


def are_noisy(prices: Ints, tick_nanos: int) -> bool:
    """Returns whether some prices are off the tick, and float noise explains them all."""
    return bool((prices % tick_nanos).any() and _Noise(prices).fits(tick_nanos, 0.5).all())


class _Noise:
    """How far printing, float64 and float32 can have moved each of some numbers, in units of 1e-9."""

    def __init__(self, values: Ints) -> None:
        self.values = values
        exact = np.abs(values) / NANO
        last_digit = 10 ** sum(values % 10**power == 0 for power in range(1, 7))
        self._printing = last_digit / 2 + np.abs(values) * 2.0**-36
        single = exact.astype(np.float32)
        self._ulp = np.where(np.abs(single - exact) * NANO <= self._printing, np.spacing(single) * float(NANO), 0)

    def tolerance(self, unit: int, ulps: float) -> NDArray[np.float64]:
        return np.asarray(np.minimum(self._printing, unit / 10) + ulps * self._ulp)

    def fits(self, unit: int, ulps: float) -> Mask:
        return np.asarray(np.abs(self.values - nearest(self.values, unit)) <= self.tolerance(unit, ulps))


def _denoised_divisor(values: Ints, units: list[int]) -> int:
    """Returns the greatest common divisor that the values had before they went through a float or were cut short."""
    if not (divisor := int(np.gcd.reduce(values, axis=None))) % _CENT:
        return divisor
    values = np.unique(values[values != 0])
    noise = _Noise(values)
    for unit in units:
        for ulps in (0.5, 2) if unit > divisor else ():  # stored as float32, or computed in it
            if noise.fits(unit, ulps).all():
                snapped, first = np.unique(nearest(values, unit), return_index=True)
                chances = np.minimum(2 * noise.tolerance(unit, ulps)[first] / unit, 1)
                if snapped.all() and np.log(chances).sum() < math.log(_MAX_CHANCE):
                    return int(np.gcd.reduce(snapped))
    return divisor


def _is_plausible_for(tick_nanos: int, prices: Ints) -> bool:
    return bool(prices.size) and is_plausible_tick(tick_nanos, float(np.quantile(np.abs(prices), 0.9)))


def _usual_tick(prices: Ints, divisor: int) -> int:
    """Returns a tick above `divisor` that all but some stray prices lie on, or 0. The prices are in order of time."""
    noise, stretch = _Noise(prices), 4 * _STRETCH_BARS
    for unit in _PRICE_UNITS:
        if unit <= divisor or not _is_plausible_for(unit, prices):
            break
        on = noise.fits(unit, 0.5)
        if np.median(noise.tolerance(unit, 0.5)) > unit / 5 or len(np.unique(prices[on])) < _MIN_EVIDENCE // 4:
            continue
        # A stretch that is far off is a time of a finer tick. Half of a US stock's prints may be in parts of a cent.
        scattered = on.mean() >= 0.9 and min(part.mean() for part in _stretches(on, stretch)) >= 0.75
        if on.sum() >= 4 * _MIN_EVIDENCE and (scattered or (unit == _CENT >= 10 * divisor and on.mean() >= 0.4)):
            return int(np.gcd.reduce(nearest(prices[on], unit)))
    return 0


def _stretches(rows: NDArray[Any], length: int) -> list[NDArray[Any]]:
    return np.array_split(rows, max(len(rows) // length, 1))


def _finest_tick(prices: Sample) -> int:
    """Returns the tick that every price lies on, plausible or not. It minds the prices that the sample missed."""
    tick = _denoised_divisor(prices.values, _PRICE_UNITS)
    is_clean = tick == np.gcd.reduce(prices.values, axis=None)
    return (prices.divisor if is_clean and _is_plausible_for(prices.divisor, prices.values) else tick) or NANO


def _tick_of_books(prices: Sample) -> int:
    tick, quoted = _finest_tick(prices), prices.values[prices.values != 0]
    return tick if _is_plausible_for(tick, prices.values[:, :, 0]) else _usual_tick(quoted, tick)


def _tick_of_bars(prices: Sample) -> int:
    tick, bars = _finest_tick(prices), prices.values
    if usual := _usual_tick(bars.ravel(), tick):
        return usual
    return tick if _is_plausible_for(tick, bars) and not _are_rescaled(bars, tick) else 0


def _are_rescaled(bars: Ints, tick: int) -> bool:
    """Returns whether the bars were adjusted and then printed with more decimals: they never move by just a few."""
    if tick >= _CENT or np.median(bars) < 10**4 * tick:
        return False
    pairs = (HIGH, OPEN), (HIGH, CLOSE), (OPEN, LOW), (CLOSE, LOW), (OPEN, CLOSE)
    moves = np.abs(np.concatenate([bars[:, first] - bars[:, second] for first, second in pairs]))
    moves = moves[moves > 1.5 * tick]  # one tick may come of printing
    return bool(len(moves) and moves.min() >= 8 * tick and np.sum(moves < 3.5 * moves.min()) >= _MIN_EVIDENCE)


def _step_that_keeps_ranges(bars: Ints, tick: int) -> int:
    """Returns the tick, or a tenth of it and so on if rounding would flatten bars, as those before large splits."""
    before = np.append(bars[0, OPEN], bars[:-1, CLOSE])
    ranges = np.maximum(bars[:, HIGH], before) - np.minimum(bars[:, LOW], before)
    moving = np.column_stack([ranges, bars[:, CLOSE]])[ranges > np.abs(bars[:, CLOSE]) >> 21]
    if len(moving):
        ranges, prices = np.transpose([np.median(part, axis=0) for part in _stretches(moving, _STRETCH_BARS)])
        coarsest = (ranges / np.where(prices < prices[-1] / 4, 10, 0.5)).min()
        while tick > coarsest and not tick % 10:
            tick //= 10
    return tick
