"""Merging a stream of best quotes into a slower stream of depth, by the rules in native/data/best_quotes.hpp."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from leadline.data.events import ReadStats, Updates
from leadline.data.market import NANO, SIZES, Ints
from leadline.data.vendors.reader import Rows, concat, lag, lead, row_count, take
from leadline.native import _core

_FRESH_NS = NANO  # for so long, quotes may go on after the last depth
_SAMPLED_TIMES = 1 << 16


def merge_quotes(
    depths: Iterable[Updates], quotes: Iterator[Updates], gap_ns: int, stats: ReadStats
) -> Iterator[Updates]:
    """Yields the depth's updates, with one more for each newer quote. Quotes count only while the depth is known."""
    book, pending, last_ts = _core.BestQuotes(), Rows(), -1

    def quotes_until(until_ts: int) -> Rows:
        nonlocal pending
        while not (row_count(pending) and pending["ts"][-1] > until_ts) and (batch := next(quotes, None)):
            _keep_first(stats.quote_ts, batch.ts)
            is_two_sided = batch.levels[:, SIZES, 0].min(axis=1) > 0
            pending = concat(pending, take(_rows(batch, is_quote=True), is_two_sided))
        due = np.searchsorted(pending["ts"], until_ts, "right") if pending else 0
        rows, pending = take(pending, slice(due)), take(pending, slice(due, None))
        return rows

    def merged(rows: Rows) -> tuple[Updates, Ints]:
        """Returns the updates, and where the depth's own lie among them."""
        rows = take(rows, np.argsort(rows["ts"], kind="stable"))
        is_fresh = np.empty(row_count(rows), bool)
        book.merge(rows["order"], rows["is_quote"], rows["breaks"], rows["levels"], is_fresh)
        stats.counts["holes_in_best_quotes"] = book.holes
        is_hidden = (lead(rows["ts"], -1) == rows["ts"]) & ~lead(rows["is_quote"], True)  # by the depth of its time
        rows = take(rows, is_fresh & ~(rows["is_quote"] & is_hidden))
        stats.count("best_quotes_merged", rows["is_quote"])
        return Updates(rows["ts"], rows["levels"], rows["breaks"]), np.flatnonzero(~rows["is_quote"])

    for depth in depths:
        _keep_first(stats.depth_ts, depth.ts)
        rows = _rows(depth, is_quote=False)
        if row_count(due := quotes_until(depth.ts[-1])):
            follows_hole = depth.breaks | (depth.ts - lag(depth.ts, last_ts) > gap_ns)
            rows = concat(take(due, ~follows_hole[np.searchsorted(depth.ts, due["ts"])]), rows)
        updates, places = merged(rows)
        trades, last_ts = depth.trades, depth.ts[-1]
        trade_ts = depth.ts[trades.event] - trades.lead_ns
        event = np.searchsorted(updates.ts, trade_ts).clip(lag(places, -1)[trades.event] + 1, places[trades.event])
        yield replace(updates, trades=replace(trades, event=event, lead_ns=updates.ts[event] - trade_ts))
    if row_count(due := quotes_until(last_ts + _FRESH_NS)) and len((updates := merged(due)[0]).ts):
        yield updates


def _keep_first(kept: list[int], ts: Ints) -> None:
    kept += ts[: max(_SAMPLED_TIMES - len(kept), 0)].tolist()


def _rows(updates: Updates, *, is_quote: bool) -> Rows:
    return {
        "ts": updates.ts,
        "levels": updates.levels,
        "breaks": updates.breaks & (not is_quote),
        "order": updates.ts if updates.exchange_order is None else updates.exchange_order,
        "is_quote": np.full(len(updates.ts), is_quote),
    }
