"""Files, live feeds and paper accounts make the same events of the same rough updates."""

import warnings
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

import leadline
from leadline.data.config import DataConfig, Period
from leadline.data.events import FIRST, NEW, ReadStats, Updates, book_events
from leadline.data.market import ASK_PX, BID_PX, LEVELS, MISSING, NANO, Trades
from leadline.features.sets import BOOK, standard_set
from leadline.native import _core

GAP_NS, UPDATES = 100, 1500


def rough_updates(seed):
    """Returns times, books, breaks and trades, with repeated and unusable books, ties and gaps."""
    rng = np.random.default_rng(seed)
    ts = np.cumsum(rng.choice([0, 1, 30, GAP_NS, GAP_NS + 1], UPDATES, p=[0.2, 0.4, 0.3, 0.05, 0.05]))
    levels = np.zeros((UPDATES, 4, LEVELS), np.int64)
    levels[:, :, :2] = [[100, 99], [5, 5], [101, 102], [5, 5]]
    levels[:, 1, 0] += np.cumsum(rng.random(UPDATES) < 0.3) % 3
    fault = rng.integers(9, size=UPDATES)
    levels[fault == 0, :2], levels[fault == 1, 0, 0], levels[fault == 2, 0, 1] = 0, 101, 100
    update = np.repeat(np.arange(UPDATES), rng.choice(3, UPDATES, p=[0.7, 0.2, 0.1]))
    sizes, sides = rng.integers(1, 9, len(update)), rng.integers(-1, 2, len(update)).astype(np.int8)
    return ts, levels, rng.random(UPDATES) < 0.02, Trades(update, np.full(len(update), 100 * NANO), sizes, sides)


def file_events(ts, levels, breaks, trades, batch_size):
    """Returns each event as (time, starts a segment, book, trades, start of its outage), and what was dropped."""
    batches, stats, events = [], ReadStats(), []
    for start, stop in pairwise([*range(0, UPDATES, batch_size), UPDATES]):
        update, *columns = vars(trades.where((trades.event >= start) & (trades.event < stop))).values()
        batches.append(
            Updates(ts[start:stop], levels[start:stop], breaks[start:stop], Trades(update - start, *columns))
        )
    for batch in book_events(batches, Period(DataConfig()), _core.EventBuilder(GAP_NS), stats, None):
        rows, outages = (
            np.column_stack([*vars(batch.trades).values()]),
            dict(zip(*vars(batch.outages).values(), strict=True)),
        )
        for i, (time, first, book) in enumerate(zip(batch.ts, batch.starts, batch.values, strict=True)):
            events.append(
                (time, first, book.ravel().tolist(), rows[rows[:, 0] == i, 1:].tolist(), outages.get(i, MISSING))
            )
    return events, +stats.dropped


def paper_events(ts, levels, breaks, trades):
    """Returns each event's time, book, and buy and sell volume, as a strategy sees them."""
    events, statuses = [], []

    @leadline.strategy(compile=False)
    def watcher(ctx, params, state):
        book = np.nan_to_num([ctx.bid_px, ctx.bid_sz, ctx.ask_px, ctx.ask_sz]).ravel().tolist()
        events.append((ctx.ts, book, [ctx.buy_volume, ctx.sell_volume]))

    with warnings.catch_warnings(action="ignore"):
        account = leadline.paper(None, watcher, tick_size=1, lot_size=1, settings={"data.max_gap": f"{GAP_NS}ns"})
        for i, time in enumerate(ts):
            printed = trades.where(trades.event == i)
            if breaks[i]:
                account.end_segment()
            account.step(time, *levels[i], zip(printed.price_nanos / NANO, printed.size, printed.side, strict=True))
            statuses.append(account.status)
    return events, statuses


def totals(size, side):
    return [size[side > 0].sum(), size[side < 0].sum(), len(size)]


def feed_features(ts, levels, breaks, trades):
    """Returns the features of each event, and the status of each update."""
    feed = _core.Feed(len(BOOK), 1.0, 1.0, GAP_NS, 2, 0.0, False)
    traded = [totals(trades.size[trades.event == i], trades.side[trades.event == i]) for i in range(UPDATES)]
    rows = np.hstack([levels.reshape(UPDATES, -1), traded]).astype(float)
    features, status = np.empty((UPDATES, len(BOOK)), np.float32), np.empty(UPDATES, np.uint8)
    for start, stop in pairwise([0, *np.flatnonzero(breaks), UPDATES]):
        feed.reset()
        feed.replay(ts[start:stop], rows[start:stop], features[start:stop], status[start:stop])
    return features[np.isin(status, [FIRST, NEW])], [_core.STATUSES[code] for code in status]


@pytest.mark.parametrize("batch_size", [1, 7, UPDATES])
def test_files_feeds_and_paper_accounts_make_the_same_events(batch_size):
    updates = rough_updates(seed=batch_size)
    events, dropped = file_events(*updates, batch_size)
    from_paper, paper_statuses = paper_events(*updates)
    features, feed_statuses = feed_features(*updates)
    assert paper_statuses == feed_statuses

    ts, starts, books, trades, outages = zip(*events, strict=True)
    traded = np.array([totals(*np.reshape(rows, (-1, 6)).T[1:3]) for rows in trades], float)
    assert from_paper == list(zip(ts, books, traded[:, :2].tolist(), strict=True))
    books, starts = np.reshape(books, (-1, 4, LEVELS)), np.array(starts)
    of_books, of_mids = (part.copy() for part in np.hsplit(np.empty_like(features), [len(standard_set("book", 1))]))
    _core.BookFeatures(1).run(np.array(ts), books, traded, starts, of_books)
    _core.MidFeatures(True, 1).run((books[:, BID_PX, 0] + books[:, ASK_PX, 0]) / 2, starts, of_mids)
    np.testing.assert_array_equal(features, np.hstack([of_books, of_mids]))

    lost_trades = len(updates[3].event) - sum(map(len, trades))
    skipped = Counter(status for status in paper_statuses if status not in ("first", "new"))
    assert dropped == skipped + Counter(trade_without_book=lost_trades)
    assert len(dropped) == 5 and min(outages) < MISSING and sum(starts) > updates[2].sum()  # every rule came up
