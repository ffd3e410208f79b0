"""What a user's strategy asks for is what is sent, and it sees only what was known then. Values are worked by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
from simulating import BUY, MS, SELL, START, at, backtest, bar_market, bids_market, book_market, listed, rough_market

import leadline

LIMIT, POST, CANCEL, CANCEL_ALL, MARKET, IOC = range(1, 7)
COLUMNS = "call", "slot", "side", "price", "qty"
BIDS, ASKS = {100: 5, 99: 7}, {101: 5, 102: 7}


def follow_script(ctx, params, state):
    call, slot, side, price, qty = ctx.features
    if call in (LIMIT, POST):
        ctx.limit(int(slot), side, price, qty, post_only=call == POST)
    elif call == CANCEL:
        ctx.cancel(int(slot))
    elif call == CANCEL_ALL:
        ctx.cancel_all()
    elif call == MARKET:
        ctx.market(side, qty)
    elif call == IOC:
        ctx.ioc(side, price, qty)


def with_script(market, calls):
    """`calls` holds each event's call, as the values of COLUMNS."""
    rows = np.array([(*calls.get(event, ()), 0, 0, 0, 0, 0)[:5] for event in range(len(market))], float)
    return leadline.Market.of(market).with_features(dict(zip(COLUMNS, rows.T, strict=True)))


@pytest.fixture(params=[True, False], ids=["compiled", "plain"])
def run(request):
    strategy = leadline.strategy(features=COLUMNS, slots=2, compile=request.param)(follow_script)
    return lambda market, calls, **named: backtest(with_script(market, calls), strategy=strategy, **named)


def seen_by(market, calls, look, **named):
    """Returns `look(ctx)` at each event of the first pass, after which come those for other costs."""
    seen = []

    @leadline.strategy(features=COLUMNS, slots=2, compile=False)
    def watcher(ctx, params, state):
        seen.append(look(ctx))
        follow_script(ctx, params, state)

    backtest(with_script(market, calls), strategy=watcher, **named)
    return seen[: len(market)]


def lives(result, *columns):
    rows = result.orders.to_pylist()
    return [
        tuple(row[name] and (row[name] - START) / MS if name.endswith("ts") else row[name] for name in columns)
        for row in rows
    ]


def test_same_order_keeps_its_place_and_another_replaces_it(run):
    books = [
        (0, BIDS, ASKS),
        (10, {100: 9}, ASKS),
        (20, {100: 6}, ASKS, (SELL, 100, 3)),
        (30, {100: 4}, ASKS, (SELL, 100, 3)),
    ]
    market = book_market(*books, (40, BIDS, ASKS), (50, {100: 1}, ASKS))
    bid = LIMIT, 0, BUY, 100, 2
    kept = run(market, dict.fromkeys(range(6), bid))
    assert listed(kept, "slot", "queue_ahead", "resting_ns")[0] == (30, 1, 100, 0, 5, 29 * MS)
    assert (
        lives(kept, "sent_ts", "filled_qty", "status")[:1] == [(0, 1, "cancelled")] and len(kept.orders) == 2
    )  # and the exit
    replaced = run(market, {0: bid, 1: (LIMIT, 0, BUY, 100, 3)})
    assert not len(replaced.fills)
    assert lives(replaced, "arrival_ts", "cancel_ts", "end_ts", "queue_ahead") == [(1, 10, 11, 5), (11, 50, 50, 9)]


def test_prices_are_rounded_away_from_the_market_unless_they_are_on_a_tick(run):
    calls = [(BUY, 99.9), (SELL, 102.1), (BUY, 98 - 1e-12), (SELL, 104 + 1e-12), (BUY, -0.5)]
    result = run(bids_market([100] * 6), {event: (LIMIT, 0, *call, 1) for event, call in enumerate(calls)})
    assert result.orders["price"].to_pylist() == [99, 103, 98, 104, -1]


def test_each_call_sends_its_kind_of_order(run):
    calls = (POST, 0, BUY, 101, 1), (LIMIT, 1, BUY, 101, 6), (CANCEL, 1), (IOC, 0, SELL, 100, 8), (MARKET, 0, BUY, 0, 2)
    calls += (
        (LIMIT, 0, SELL, 105, 1),
        (LIMIT, 0, SELL, 105, 0),
        (LIMIT, 1, BUY, 90, 1),
        (CANCEL_ALL,),
        (MARKET, 0, BUY, 0, 0),
    )
    market = book_market(*((10 * i, BIDS | {98: 1 + i}, ASKS) for i in range(11)))
    assert lives(run(market, dict(enumerate(calls))), "type", "end_ts", "status", "filled_qty", "fill_price")[:6] == [
        ("post_only", 1, "rejected", 0, None),
        ("limit", 21, "cancelled", 5, 101),
        ("ioc", 31, "expired", 5, 100),
        ("market", 41, "filled", 2, 102),  # the five at 101 are still gone
        ("limit", 61, "cancelled", 0, None),
        ("limit", 81, "cancelled", 0, None),
    ]


def test_own_orders_never_trade_with_each_other(run):
    market = book_market(*((10 * i, {100: 5 + i}, {110: 5}) for i in range(5)))
    result = run(market, {0: (LIMIT, 0, BUY, 106, 1), 1: (LIMIT, 1, SELL, 104, 1), 2: (IOC, 0, SELL, 105, 1)})
    assert (len(result.orders), len(result.fills)) == (3, 0)


def test_position_limit_counts_open_orders_and_a_cut_order_is_not_sent_again(run):
    calls = {0: (LIMIT, 0, BUY, 99, 2), 1: (LIMIT, 1, BUY, 98, 5), 2: (LIMIT, 1, BUY, 98, 5), 3: (MARKET, 0, BUY, 0, 1)}
    result = run(bids_market([100] * 5), calls, settings={"risk.position_limit": 3})
    assert result.orders["qty"].to_pylist() == [2, 1] and "cut the size" in " ".join(result.metrics["notices"])


def test_order_that_finds_no_room_is_sent_once_there_is_some(run):
    market = book_market(*((i / 100, {100: 5 + i}, ASKS) for i in range(40)), (9, BIDS, ASKS), (20, {100: 1}, ASKS))
    result = run(market, {event: (LIMIT, 0, BUY, 50 + event, 1) for event in range(40)})
    assert lives(result, "sent_ts", "price")[-1] == (9, 89) and "waited" in " ".join(result.metrics["notices"])


def test_on_bars_an_order_meets_the_next_open(run):
    market = bar_market((100, 101, 99, 100), (103, 104, 97, 98), (98, 99, 95, 96), (96, 96, 96, 96))
    result = run(market, {0: (MARKET, 0, BUY, 0, 2), 1: (LIMIT, 0, BUY, 96, 1)}, settings={"costs.spread": 2})
    assert listed(result) == [(60_000, 2, 104), (120_000, 1, 96), (180_000, -3, 95)]


def test_fill_is_seen_only_after_the_response_latency():
    events = [
        (0, BIDS, ASKS),
        (5, {100: 8}, ASKS),
        (10, {100: 3}, ASKS, (SELL, 100, 6)),
        (12, {100: 4}, ASKS),
        (14, {100: 5}, ASKS),
    ]

    def look(ctx):
        order = ctx.orders[0]
        return ctx.position, ctx.pnl, order.open, order.leaves_qty, order.filled_qty, order.queue_ahead, ctx.sell_volume

    settings = {"costs.response_latency": "3ms", "costs.maker_fee": 0.25, "costs.multiplier": 2}
    assert seen_by(book_market(*events), {0: (LIMIT, 0, BUY, 100, 3)}, look, settings=settings) == [
        (0, 0, False, 0, 0, 0, 0),
        (0, 0, True, 3, 0, 5, 0),
        (0, 0, True, 3, 0, 0, 6),  # the feed shows the trade, and the exchange has not yet answered
        (0, 0, True, 3, 0, 0, 0),
        (1, 0.75, True, 2, 1, 0, 0),
    ]


def test_cancelled_order_is_open_until_the_exchange_has_answered():
    market = book_market(*((ms, {100: 5 + i, 99: 2}, ASKS) for i, ms in enumerate([0, 0.5, 5, 6, 7])))
    calls = {0: (LIMIT, 0, BUY, 100, 1), 2: (CANCEL, 0), 3: (LIMIT, 1, BUY, 90, 1)}
    seen = seen_by(market, calls, lambda ctx: [(o.open, o.cancelling, o.queue_ahead) for o in ctx.orders])
    assert [first for first, _ in seen[1:]] == [(True, False, 6), (True, False, 6), (True, True, 6), (False, False, 0)]
    assert seen[4][1] == (True, False, math.inf)  # beyond the depth


def test_entry_price_is_the_mean_of_what_is_held_and_pending_qty_what_is_on_its_way():
    market = book_market(*((ms, {100: 9 + i}, {101: 1, 102: 9}) for i, ms in enumerate([0, 1, 5, 10, 15, 20])))
    calls = {0: (MARKET, 0, BUY, 0, 4), 2: (MARKET, 0, SELL, 0, 1), 3: (MARKET, 0, SELL, 0, 5)}
    seen = seen_by(market, calls, lambda ctx: (ctx.position, ctx.pending_qty, ctx.entry_price))
    np.testing.assert_equal(seen[:5], [(0, 0, np.nan), (0, 4, np.nan), (4, 0, 101.75), (3, 0, 101.75), (-2, 0, 100)])


@pytest.mark.parametrize("kind", ["book", "bars"])
def test_market_is_shown_in_the_instruments_units_as_it_was_received(kind):
    market = rough_market(2, kind, 200)
    names = ("bid_px", "bid_sz", "ask_px", "ask_sz") if kind == "book" else ("open", "high", "low", "close", "volume")
    seen = seen_by(market, {}, lambda ctx: (ctx.ts, ctx.mid, [getattr(ctx, name) for name in names]))
    ts, mids, values = zip(*seen, strict=True)
    assert (list(ts), list(mids)) == (market.ts.tolist(), market.mid.tolist())
    np.testing.assert_array_equal(np.nan_to_num(values), market.values)


def test_trade_that_was_received_late_is_not_seen_early():
    market = book_market((0, BIDS, ASKS), (10, {100: 2}, ASKS), (20, {100: 3}, ASKS, (SELL, 100, 3)))
    market = replace(market, tape=replace(market.tape, lead_ns=np.array([15 * MS])))
    assert seen_by(market, {}, lambda ctx: (ctx.ts, ctx.sell_volume)) == [(at(0), 0), (at(10), 0), (at(20), 3)]


@pytest.mark.parametrize("compiles", [True, False])
@pytest.mark.parametrize(("cancels", "orders"), [(0, 1), (1, 5)])
def test_last_call_for_a_slot_counts_and_keeps_a_partly_filled_order_unless_it_was_cancelled(compiles, cancels, orders):
    @leadline.strategy(params={"cancels": cancels}, compile=compiles)
    def overrides_a_default(ctx, params, state):
        if not params.cancels and ctx.orders[0].filled_qty != ctx.position:
            raise AssertionError
        if params.cancels:
            ctx.cancel(0)
        ctx.limit(0, BUY, 99.0, 1)
        ctx.limit(0, BUY, 100.0, 3)

    books = [(ms, {100: 5 + ms}, ASKS) for ms in range(0, 50, 10)]
    books[2] += ((SELL, 100, 6),)
    result = backtest(book_market(*books), strategy=overrides_a_default)
    assert lives(result, "price", "qty")[:orders] == [(100, 3)] * orders
    assert result.orders["type"].to_pylist().count("limit") == orders and bool(result.metrics["fills"]) != cancels
