"""OHLCV bars: the reader of any vendor's table of them, and the rules that turn bars into events."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from leadline.data.config import Period, ReadConfig
from leadline.data.events import FIRST, Events, ReadStats, fault_masks
from leadline.data.io.row_block import RowBlock
from leadline.data.market import DAY_NS, MISSING, VOLUME, Ints, Trades, bar_gap_ns
from leadline.data.vendors.columns import BAR_PRICES, Layout
from leadline.data.vendors.databento import BAR_INTERVAL_NS
from leadline.data.vendors.reader import Rows, lag
from leadline.data.vendors.tables import Table, TableReader
from leadline.native import _core
from leadline.runs.settings import duration_ns
from leadline.runtime.messages import LeadlineError


class BarTableReader(TableReader):
    kind = schema = "bars"
    scan_columns = "volume", "rtype"

    def __init__(self, table: Table, layout: Layout, config: ReadConfig) -> None:
        super().__init__(table, layout, config)
        self._interval_ns = duration_ns(config.data.bar_interval) if config.data.bar_interval else 0
        self._stamps_close = config.data.bar_stamp == "close" if config.data.bar_stamp else "close" in layout.time_name
        if "volume" not in layout.columns:
            self.notes.append("The bars have no column of volume that Leadline knows. columns.volume can name one.")
        if not (config.data.bar_stamp or self.is_databento or re.match("open|start|close", layout.time_name)):
            self.notes.append(
                "Each bar's time is taken as its open, and moved to its close. "
                "If the times are closes already, add --set data.bar_stamp=close."
            )

    def scan_block(self, block: RowBlock, ts: Ints) -> Rows:
        if not self._interval_ns and "rtype" in block:
            self._interval_ns = BAR_INTERVAL_NS.get(int(block.parse("rtype", 0)[0][0]), 0)
        if not self._interval_ns and len(steps := np.diff(np.unique(ts)).astype(np.int64)):
            self._interval_ns = _infer_interval_ns(steps, self.name, allow_uneven=self._stamps_close)
        return {"volume": block.sizes("volume", 0)} if "volume" in block else {}

    def decode_block(self, block: RowBlock, size_decimals: int) -> Rows:
        if not (self._interval_ns or self._stamps_close):
            raise LeadlineError(
                f"{self.name}: one bar does not show how long bars are. Add --set data.bar_interval=1min."
            )
        volume = block.sizes("volume", size_decimals) if "volume" in block else np.zeros(len(block), np.int64)
        return {
            "bars": np.stack([*(self.prices(block, name) for name in BAR_PRICES), volume], axis=1),
            "interval": np.full(len(block), self._interval_ns),
            "stamps_close": np.full(len(block), self._stamps_close),
        }


def _infer_interval_ns(steps: Ints, where: str, *, allow_uneven: bool) -> int:
    """Return the commonest step between times. Too short a guess would stamp bars before they close."""
    lengths, counts = np.unique(steps, return_counts=True)
    mode = int(lengths[counts.argmax()])
    if 27 * DAY_NS < mode < 32 * DAY_NS:
        return 31 * DAY_NS
    if np.mean(steps % mode == 0) >= 0.8:
        return mode
    if allow_uneven:
        return 0
    raise LeadlineError(
        f"{where}: the bars are of uneven length, so when each one closed is unknown. If their times are closes, add "
        "--set data.bar_stamp=close; otherwise give their length with data.bar_interval."
    )


def bar_events(chunks: Iterable[Rows], period: Period, gap_ns: int | None, stats: ReadStats) -> Iterator[Events]:
    """Turn rows with `bars`, `interval` and `stamps_close` into events. A bar's time is its close, when it is known."""
    builder = _core.EventBuilder(0)
    last_ts, interval = -1, 0
    for rows in chunks:
        bars = rows["bars"]
        ts = rows["ts"] + np.where(rows["stamps_close"], 0, rows["interval"])
        interval = interval or int(rows["interval"][0])
        stats.bar_shift_ns = max(stats.bar_shift_ns, int(ts[0] - rows["ts"][0]))
        if not np.isin(rows["interval"], (0, interval)).all():
            raise LeadlineError("The files' bars differ in length. Give files of one length, or set data.bar_interval.")
        rejected = period.outside(ts - 1)  # the bar that closes at 16:00 is within hours that end then
        rejected["repeated_time"] = ts == lag(ts, last_ts)
        rejected["empty_bar"] = (bars[:, :VOLUME] == MISSING).any(axis=1)
        keep = stats.drop_faulty(np.ones(len(ts), dtype=bool), rejected)
        if np.count_nonzero(rejected["repeated_time"]) > max(len(ts) / 4, 5):
            raise LeadlineError(
                "Many bars share their time with another. If they are of several instruments, name that column with "
                "columns.symbol; if the time is in another column, with columns.time."
            )
        builder.gap_ns = gap_ns or bar_gap_ns(interval)
        builder.add_bars(ts, bars, keep, rows["roll"], status := np.empty(len(ts), np.uint8))
        keep, last_ts = stats.drop_faulty(keep, fault_masks(status)), ts[-1]
        if keep.any():
            gap_ns = builder.gap_ns
            yield Events(ts[keep], bars[keep], status[keep] == FIRST, Trades.none(), gap_ns)
        if last_ts > period.end_ns:
            return
