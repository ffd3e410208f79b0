"""Putting prices and sizes on their grid before they become events, so that events follow the same rules as ever."""

from dataclasses import dataclass, replace

import numpy as np

from leadline.data.events import ReadStats, Updates
from leadline.data.grid import is_near, nearest
from leadline.data.market import MISSING, PRICES, SIZES, VOLUME, Instrument, Ints, from_nanos
from leadline.data.vendors.reader import Rows


@dataclass(frozen=True)
class Rounding:
    tick_nanos: int
    lot_nanos: int  # or 0 to leave the sizes alone

    def bars(self, rows: Rows, stats: ReadStats) -> Rows:
        prices, volume = rows["bars"][:, :VOLUME], rows["bars"][:, VOLUME]
        rounded = np.where(prices == MISSING, MISSING, nearest(prices, self.tick_nanos))
        stats.count("rounded_prices", rounded != prices)
        return rows | {"bars": np.column_stack([rounded, _denoised(volume, self.lot_nanos)])}

    def book(self, updates: Updates, stats: ReadStats) -> Updates:
        """Rounds a quote that is truly between ticks away from the other side, so that no taker gains by it."""
        tick, levels, trades = self.tick_nanos, updates.levels.copy(), updates.trades
        prices = updates.levels[:, PRICES]
        outward = (prices + np.array([[0], [tick - 1]])) // tick * tick
        is_noise = is_near(prices, tick) | (np.abs(prices - nearest(prices, tick)) <= tick // 20)
        levels[:, PRICES] = np.where(is_noise, nearest(prices, tick), outward)
        stats.count("rounded_prices", levels[:, PRICES] != prices)
        levels[:, SIZES] = _denoised(levels[:, SIZES], self.lot_nanos)
        _merge_equal_levels(levels.reshape(2 * len(levels), 2, -1))
        price, size = _denoised(trades.price_nanos, tick), _denoised(trades.size, self.lot_nanos)
        return replace(updates, levels=levels, trades=replace(trades, price_nanos=price, size=size))


def _denoised(values: Ints, unit: int) -> Ints:
    return np.where(is_near(values, unit), nearest(values, unit), values) if unit else values


def _merge_equal_levels(sides: Ints) -> None:
    """Adds up, in place, neighbouring levels that have one price. `sides` is [sides, 2, LEVELS]: prices, then sizes."""
    prices, sizes = sides[:, 0], sides[:, 1]
    repeats = (prices[:, 1:] == prices[:, :-1]) & (sizes[:, 1:] > 0)
    rows = np.flatnonzero(repeats.any(axis=1))
    target = np.arange(len(rows))[:, None], np.cumsum(np.insert(~repeats[rows], 0, False, axis=1), axis=1)
    merged = np.zeros_like(sides[rows])
    merged[:, 0][target] = prices[rows]
    np.add.at(merged[:, 1], target, sizes[rows])
    sides[rows] = merged


def repair_notes(instrument: Instrument, stats: ReadStats) -> list[str]:
    """Tells what was done to the prices, and what could not be."""
    notes, tick = [], from_nanos(instrument.tick_nanos)
    if rounded := stats.counts["rounded_prices"]:
        notes.append(f"{rounded:,} prices were rounded to multiples of {tick}.")
    if not instrument.spread_ticks:
        notes.append(
            "The prices lie on no grid, as adjusted ones do. To trade them, give the real tick with --tick-size."
        )
    elif instrument.spread_ticks > 1:
        real = from_nanos(instrument.tick_nanos * instrument.spread_ticks)
        notes.append(f"Costs count in ticks of {real}. Some bars move by less, so prices are held in steps of {tick}.")
    if widened := stats.counts["widened_locked_books"]:
        notes.append(
            f"{widened:,} books were locked, so many that the prices must have been rounded. They are kept, with "
            "the bid and the ask each a tick further out."
        )
    return notes
