"""OHLCV bars: the reader of any vendor's table of them, and the rules that turn bars into events."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from leadline.data.config import Period, ReadConfig
from leadline.data.events import FIRST, Events, ReadStats, fault_masks
from leadline.data.grid import RECENT_BARS, snap_tick_nanos
from leadline.data.io.row_block import RowBlock, SizeOverflowError
from leadline.data.market import CLOSE, DAY_NS, MISSING, NANO, VOLUME, Ints, Trades, bar_gap_ns
from leadline.data.vendors.columns import BAR_PRICES, Layout
from leadline.data.vendors.reader import Reader, Rows, last_of_run, lead, whole_updates
from leadline.data.vendors.tables import Table, TableReader
from leadline.native import _core
from leadline.runs.settings import duration_ns, duration_text
from leadline.runtime.messages import LeadlineError

_MAX_SAMPLED_TIMES = 200_000
_MIN_STEPS = 5


class BarTableReader(TableReader):
    kind = schema = "bars"
    is_sortable = True

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self.interval_ns = duration_ns(config.data.bar_interval) if config.data.bar_interval else 0
        self.stamps_close = config.data.bar_stamp == "close" if config.data.bar_stamp else "close" in layout.time_name
        self.scan_columns = ("volume", "adj_close", *BAR_PRICES) if "adj_close" in layout.columns else ("volume",)
        self._is_adjusted = self.is_uneven = False
        self._parse_time.allows_before_1970 = True
        self.latest_printed = np.zeros((0, 5), np.int64)  # of adjusted bars: the last decoded times and printed prices
        self.steps = 0  # between the times that show `interval_ns`, where no setting or format gives it
        self._times = np.zeros(0, np.int64)  # distinct and sorted, to show how long a bar is
        if "volume" not in layout.columns:
            self.notes.append("The bars have no column of volume that Leadline knows. columns.volume can name one.")
        if not (config.data.bar_stamp or self.vendor or re.match("open|start|close", layout.time_name)):
            self.notes.append(
                "Each bar's time is taken as its open, and moved to its close. "
                "If the times are closes already, add --set data.bar_stamp=close."
            )

    def scan(self) -> Iterator[Rows]:
        yield from super().scan()
        if len(self._times) > 1:
            self.interval_ns, self.steps = _commonest_step_ns(np.diff(self._times)), len(self._times) - 1
            self.is_uneven = not self.interval_ns
        self._times = np.zeros(0, np.int64)
        if self._is_adjusted:
            self.notes.append("The bars are scaled by Adj Close / Close, so splits and dividends make no gain or loss.")

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        if not self.interval_ns and len(self._times) < _MAX_SAMPLED_TIMES:
            times = np.sort(np.append(self._times, ts), kind="stable")  # which is quick on runs that are in order
            self._times = times[last_of_run(times)]
        if "adj_close" in block:
            self._is_adjusted |= bool((np.abs(self._adjustment(block, self._printed_prices(block)) - 1) > 0).any())
        return {"volume": self._volume(block, 0)}

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        if not (self.interval_ns or self.stamps_close):
            raise LeadlineError(
                f"{self.name}: one bar does not show how long bars are. Add --set data.bar_interval=1min."
            )
        prices, volume = self._printed_prices(block), self._volume(block, size_decimals)
        if self._is_adjusted:
            self.latest_printed = _latest([self.latest_printed, np.column_stack([self._parse_time(block), prices])])
            factor, unit = self._adjustment(block, prices), 10**size_decimals
            is_empty = (prices == MISSING) | np.isnan(factor)[:, None]
            factor = np.nan_to_num(factor, nan=1)
            prices = np.where(is_empty, MISSING, np.rint(prices * ~is_empty * factor[:, None]).astype(np.int64))
            # The value traded stays what it was. Whole shares stay whole.
            if (volume / factor).max() >= MISSING:
                raise SizeOverflowError(f"{self.name}: an adjusted volume is too large.")
            step = np.where(volume % unit == 0, unit, 1)
            volume = np.rint(volume / step / factor).astype(np.int64) * step
        return {
            "bars": np.column_stack([prices, volume]),
            "interval": np.full(len(block), self.interval_ns),
            "stamps_close": np.full(len(block), self.stamps_close),
        }

    def _times_and_books(self, block: RowBlock) -> Rows:
        rows = super()._times_and_books(block)
        if self.stamps_close:  # Binance closes a bar at its last millisecond or microsecond, 14:30:59.999
            short_ns = -rows["ts"] % NANO
            rows["ts"] = rows["ts"] + np.where(np.isin(short_ns, (1000, 1_000_000)), short_ns, 0)
        return rows

    def _printed_prices(self, block: RowBlock) -> Ints:
        return np.stack([self.prices(block, name) for name in BAR_PRICES], axis=1)

    def _adjustment(self, block: RowBlock, prices: Ints) -> NDArray[np.float64]:
        """Returns Adj Close / Close. It is 1 where the close is empty or they agree to float32's precision."""
        adjusted, close = self.prices(block, "adj_close"), prices[:, CLOSE]
        has_close = (close != MISSING) & (close > 0)
        factor = np.divide(adjusted, close, out=np.ones(len(block)), where=has_close)
        factor[has_close & ((adjusted == MISSING) | (adjusted <= 0))] = np.nan
        return np.where(np.abs(factor - 1) < 2.0**-22, 1, factor)

    def _volume(self, block: RowBlock, decimals: int) -> Ints:
        if "volume" not in block:
            return np.zeros(len(block), np.int64)
        return block.sizes("volume", decimals, unknown=-1)  # as IBKR writes it in bars of quotes


def _latest(parts: Sequence[Ints]) -> Ints:
    rows = np.concatenate(parts)
    return np.asarray(rows[np.unique(rows[:, 0], return_index=True)[1][-RECENT_BARS:]])


def printed_tick_nanos(readers: Iterable[Reader]) -> int:
    """Returns the tick that adjusted bars were last printed on, once they are decoded, or else 0."""
    parts = [reader.latest_printed for reader in readers if isinstance(reader, BarTableReader)]
    prices = _latest(parts)[:, 1:] if parts else np.zeros(0, np.int64)
    return snap_tick_nanos(prices[prices != MISSING]) if prices.size else 0


def share_interval(spans: Mapping[Reader, tuple[int, int]]) -> None:
    """Settles the length of the bars in files that are too short to show it. `spans` has their first and last times.

    A day's file of daily bars has only one, and a file that patches another's holes has a few, far apart.
    """
    readers = [reader for reader in spans if isinstance(reader, BarTableReader)]
    longest = max(readers, key=lambda reader: reader.steps * (not reader.is_uneven), default=None)
    interval_ns = (longest.interval_ns if longest else 0) or max((reader.interval_ns for reader in readers), default=0)
    if not interval_ns and len(steps := np.diff(np.unique([spans[reader][0] for reader in readers]))) > 2:
        interval_ns = _commonest_step_ns(steps.astype(np.int64))
    sure = [spans[reader] for reader in readers if reader.steps >= _MIN_STEPS and not reader.is_uneven]
    for reader in readers:
        first_ts, last_ts = spans[reader]
        is_unsure = reader.is_uneven or 0 < reader.steps < _MIN_STEPS
        if is_unsure and any(start < first_ts and last_ts < end for start, end in sure):
            reader.interval_ns = interval_ns
        elif not reader.is_uneven:
            reader.interval_ns = reader.interval_ns or interval_ns
        elif not reader.stamps_close:
            raise LeadlineError(
                f"{reader.name}: the bars are of uneven length, so when each one closed is unknown. If their times are "
                "closes, add --set data.bar_stamp=close; otherwise give their length with data.bar_interval."
            )


def _commonest_step_ns(steps: Ints) -> int:
    """Returns 0 if the steps are uneven. Too short a guess would stamp bars before they close."""
    lengths, counts = np.unique(steps, return_counts=True)
    mode = int(lengths[counts.argmax()])
    if 27 * DAY_NS < mode < 32 * DAY_NS:
        return 31 * DAY_NS
    return mode if np.mean(steps % mode == 0) >= 0.8 else 0


def bar_events(chunks: Iterable[Rows], period: Period, gap_ns: int | None, stats: ReadStats) -> Iterator[Events]:
    """Turn rows with `bars`, `interval` and `stamps_close` into events. A bar's time is its close, when it is known."""
    builder = _core.EventBuilder(0)
    interval = 0
    for rows in whole_updates(chunks, lambda rows: {"ends": last_of_run(rows["ts"])}, ReadStats()):
        bars = rows["bars"]
        ts = rows["ts"] + np.where(rows["stamps_close"], 0, rows["interval"])
        interval = interval or int(rows["interval"][0])
        stats.bar_shift_ns = max(stats.bar_shift_ns, int(ts[0] - rows["ts"][0]))
        if (is_other := ~np.isin(rows["interval"], (0, interval))).any():
            lengths = f"{duration_text(interval)} and {duration_text(int(rows['interval'][is_other][0]))}"
            raise LeadlineError(
                f"The files' bars differ in length: {lengths}. Give files of one length. If some only lack many of "
                "their bars, give the true length with data.bar_interval."
            )
        rejected = period.outside(ts - 1)  # the bar that closes at 16:00 is within hours that end then
        # A downloader appends a bar again once it is finished, so the last of those at one time holds.
        is_empty = (bars[:, :VOLUME] == MISSING).any(axis=1)
        next_ts = lead(np.minimum.accumulate(np.where(is_empty, MISSING, ts)[::-1])[::-1], MISSING)
        rejected |= {"repeated_time": ts == next_ts, "empty_bar": is_empty}
        is_outside = rejected["outside_dates"] | rejected.get("outside_hours", False) | rejected["repeated_time"]
        stats.blank_bars += int(np.count_nonzero(~is_outside & (bars[:, :VOLUME] == MISSING).all(axis=1)))
        keep = stats.drop_faulty(np.ones(len(ts), dtype=bool), rejected)
        if np.count_nonzero(rejected["repeated_time"]) > max(len(ts) / 4, 5):
            raise LeadlineError(
                "Many bars share their time with another. If they are of several instruments, name that column with "
                "columns.symbol; if the time is in another column, with columns.time."
            )
        builder.gap_ns = gap_ns or bar_gap_ns(interval)
        builder.add_bars(ts, bars, keep, rows["roll"], status := np.empty(len(ts), np.uint8))
        keep = stats.drop_faulty(keep, fault_masks(status))
        if keep.any():
            gap_ns = builder.gap_ns
            yield Events(ts[keep], bars[keep], status[keep] == FIRST, Trades.none(), gap_ns)
        if ts[-1] > period.end_ns:
            return
