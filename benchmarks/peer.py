"""hftbacktest's half of the benchmarks. It runs in an environment of its own, since it needs an older NumPy.

    python benchmarks/peer.py whole|partial|maker|ladder INPUT.npz OUTPUT.npz

Prices count ticks, and sizes lots. A fill is an order's row, a time, a price and a size.
"""

import sys
import time

import hftbacktest as hft
import numpy as np
from hftbacktest.order import FILLED, GTC, GTX, IOC, LIMIT, MARKET, NEW, PARTIALLY_FILLED
from numba import njit

END_OF_DATA = 1
EVENTS = {
    "D": hft.DEPTH_EVENT,
    "T": hft.TRADE_EVENT,
    "R": hft.DEPTH_CLEAR_EVENT,
    "A": hft.ADD_ORDER_EVENT,
    "C": hft.CANCEL_ORDER_EVENT,
    "M": hft.MODIFY_ORDER_EVENT,
    "F": hft.FILL_EVENT,
}


def as_events(records):
    events = np.zeros(len(records["ts"]), hft.event_dtype)
    kind = np.select([records["action"] == action for action in EVENTS], list(EVENTS.values()))
    side = np.array([0, hft.BUY_EVENT, hft.SELL_EVENT])[records["side"]]
    events["ev"] = kind | side | hft.EXCH_EVENT | hft.LOCAL_EVENT
    events["exch_ts"] = events["local_ts"] = records["ts"]
    events["px"], events["qty"], events["order_id"] = records["price"], records["size"], records["order_id"]
    return events


def new_asset(events, latency_ns, response_ns):
    """The asset borrows the events, so the caller must keep them."""
    asset = hft.BacktestAsset().data([events]).linear_asset(1.0).constant_order_latency(latency_ns, response_ns)
    asset = asset.risk_adverse_queue_model().no_partial_fill_exchange().trading_value_fee_model(0.0, 0.0)
    return asset.tick_size(1.0).lot_size(1.0).roi_lb(events["px"].min() - 50).roi_ub(events["px"].max() + 50)


@njit
def advance(backtest, ts):
    if backtest.elapse(ts - backtest.current_timestamp) > END_OF_DATA:
        raise RuntimeError("hftbacktest refused a record")


@njit
def submit(backtest, row, order):
    time_in_force, order_type = (GTC, GTC, IOC, GTX)[order.type], MARKET if order.type == 0 else LIMIT
    if order.side > 0:
        backtest.submit_buy_order(0, row, order.price, order.lots, time_in_force, order_type, False)
    else:
        backtest.submit_sell_order(0, row, order.price, order.lots, time_in_force, order_type, False)


@njit
def replay_orders(backtest, orders, times):
    """`times` holds when each order is sent, and then when each is cancelled."""
    backtest.wait_next_feed(False, 10**15)
    for action in np.argsort(times, kind="mergesort"):
        advance(backtest, times[action])
        row = action % len(orders)
        if action == row:
            submit(backtest, row, orders[row])
        elif backtest.orders(0).get(row).cancellable:
            backtest.cancel(0, row, False)
    advance(backtest, times.max() + 10**15)
    fills = []
    for row in range(len(orders)):
        order = backtest.orders(0).get(row)
        if order.status == FILLED:
            fills.append((row, order.exch_timestamp, order.exec_price_tick, int(order.exec_qty)))
    return fills


@njit
def follow_order(backtest, row, order, latency_ns):
    """Returns one order's fills, from its reports, which must come with no delay."""
    backtest.wait_next_feed(False, 10**15)
    advance(backtest, order.ts)
    submit(backtest, row, order)
    advance(backtest, order.ts + latency_ns)
    fills = []
    report, depth, leaves_qty = backtest.orders(0).get(row), backtest.depth(0), order.lots
    if report.exec_qty:  # a taker's report names only its last price, so the levels before that come from the book
        touch = depth.best_ask_tick if order.side > 0 else depth.best_bid_tick
        for price in range(touch, report.exec_price_tick, order.side):
            lots = int(depth.ask_qty_at_tick(price) if order.side > 0 else depth.bid_qty_at_tick(price))
            if lots:
                fills.append((row, report.exch_timestamp, price, lots))
                leaves_qty -= lots
        assert leaves_qty >= report.leaves_qty + report.exec_qty
    status = 0
    while True:
        report, now = backtest.orders(0).get(row), backtest.current_timestamp
        if report.leaves_qty < leaves_qty:
            fills.append((row, report.exch_timestamp, report.exec_price_tick, leaves_qty - int(report.leaves_qty)))
            leaves_qty = int(report.leaves_qty)
        if report.status != NEW and report.status != PARTIALLY_FILLED:
            return fills
        assert status == 0
        if now == order.cancel_ts:
            backtest.cancel(0, row, False)
        status = backtest.wait_order_response(0, row, order.cancel_ts - now if now < order.cancel_ts else latency_ns)


@njit
def make_market(backtest):
    """One post-only lot at the touch on each side, within a position of one lot, looked at on every event."""
    sent = 0
    while backtest.wait_next_feed(False, 10**15) == 2:
        backtest.clear_inactive_orders(0)
        depth, position, working = backtest.depth(0), backtest.position(0), backtest.orders(0).values()
        bids = asks = 0
        while working.has_next():
            order = working.get()
            bids, asks = bids + (order.side > 0), asks + (order.side < 0)
            if order.cancellable and order.price_tick != (
                depth.best_bid_tick if order.side > 0 else depth.best_ask_tick
            ):
                backtest.cancel(0, order.order_id, False)
        if not bids and position < 1:
            sent += 1
            backtest.submit_buy_order(0, sent, depth.best_bid, 1.0, GTX, LIMIT, False)
        if not asks and position > -1:
            sent += 1
            backtest.submit_sell_order(0, sent, depth.best_ask, 1.0, GTX, LIMIT, False)
    return sent, backtest.state_values(0).num_trades


@njit
def three_levels(backtest, event_ts, latency_ns, keeps_orders):
    """As in strategies.py. With `keeps_orders` it returns each order's time, side, price and fill time."""
    ids, sent_ts, sent, times = np.zeros(6, np.int64), np.zeros(6, np.int64), 0, [0]
    backtest.wait_next_feed(False, 10**15)
    for ts in event_ts:
        advance(backtest, ts)
        if not keeps_orders:
            backtest.clear_inactive_orders(0)
        depth, orders = backtest.depth(0), backtest.orders(0)
        for side in 1, -1:
            touch = depth.best_bid_tick if side > 0 else depth.best_ask_tick
            for level in range(3):
                ticks = touch - side * level
                slot = ticks % 3 + 3 * (side < 0)
                if ts - sent_ts[slot] <= 2 * latency_ns:
                    continue
                order = orders.get(ids[slot])
                if order is not None and order.cancellable:
                    if order.price_tick == ticks:
                        continue
                    backtest.cancel(0, ids[slot], False)
                sent += 1
                ids[slot], sent_ts[slot] = sent, ts
                if side > 0:
                    backtest.submit_buy_order(0, sent, ticks, 1.0, GTX, LIMIT, False)
                else:
                    backtest.submit_sell_order(0, sent, ticks, 1.0, GTX, LIMIT, False)
                if keeps_orders:
                    times.append(ts)
    rows = np.zeros((len(times) - 1, 4), np.int64)
    for row in range(len(rows)):
        order = backtest.orders(0).get(row + 1)
        rows[row] = (
            times[row + 1],
            np.int64(order.side),
            order.price_tick,
            order.exch_timestamp * (order.status == FILLED),
        )
    return rows


def time_ladder(events, inputs):
    seconds, latency_ns = [], int(inputs["latency_ns"])
    for turn in range(6):  # the first compiles, and keeps the orders
        backtest = hft.ROIVectorMarketDepthBacktest([new_asset(events, latency_ns, latency_ns)])
        start = time.perf_counter()
        rows = three_levels(backtest, inputs["event_ts"], latency_ns, turn == 0)
        seconds.append(time.perf_counter() - start)
        backtest.close()
        if turn == 0:
            orders = rows
    return {"seconds": np.median(seconds[1:]), "orders": orders}


def whole_fills(events, inputs):
    """All orders in one run, in which each fills as if it were the only one. With `contract` it is inverse."""
    orders, asset = inputs["orders"], new_asset(events, int(inputs["latency_ns"]), 0)
    if (inputs["action"] == "A").any():
        asset = asset.l3_fifo_queue_model()
    contract_size, *fee_rates = inputs.get("contract", (0, 0, 0))
    if contract_size:
        asset = asset.inverse_asset(contract_size).trading_value_fee_model(*fee_rates)
    backtest = hft.HashMapMarketDepthBacktest([asset])
    answer = {"fills": replay_orders(backtest, orders, np.append(orders["ts"], orders["cancel_ts"]))}
    if contract_size:
        state, depth = backtest.state_values(0), backtest.depth(0)
        equity = -state.balance - contract_size * state.position / ((depth.best_bid + depth.best_ask) / 2) - state.fee
        answer["account"] = state.position, state.fee, equity
    return answer


def partial_fills(events, inputs):
    """Each order gets a run of its own: one that a trade fills exactly stays in the book, and the next trade fails."""
    fills, latency_ns = [], int(inputs["latency_ns"])
    for row, order in enumerate(inputs["orders"]):
        backtest = hft.ROIVectorMarketDepthBacktest([new_asset(events, latency_ns, 0).partial_fill_exchange()])
        fills += follow_order(backtest, row, order, latency_ns)
        backtest.close()
    return {"fills": fills}


def time_maker(events, inputs):
    """Uses the vector book, which is the faster of hftbacktest's two."""
    seconds, latency_ns = [], int(inputs["latency_ns"])
    for _ in range(6):  # the first compiles
        backtest = hft.ROIVectorMarketDepthBacktest([new_asset(events, latency_ns, latency_ns)])
        start = time.perf_counter()
        counts = make_market(backtest)
        seconds.append(time.perf_counter() - start)
        backtest.close()
    return {"seconds": np.median(seconds[1:]), "counts": counts}


def main():
    job, source, target = sys.argv[1:]
    inputs = dict(np.load(source))
    run = {"whole": whole_fills, "partial": partial_fills, "maker": time_maker, "ladder": time_ladder}[job]
    np.savez(target, **run(as_events(inputs), inputs))


if __name__ == "__main__":
    main()
