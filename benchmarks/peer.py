"""hftbacktest's half of fills.py and simulate.py. It runs in an environment of its own, since it needs an older NumPy.

    python benchmarks/peer.py orders|maker INPUT.npz OUTPUT.npz

Prices count ticks, and sizes lots. It uses the vector book, which is the faster of hftbacktest's two.
"""

import sys
import time

import hftbacktest as hft
import numpy as np
from numba import njit

GTC, GTX, IOC, LIMIT, MARKET, FILLED = hft.GTC, hft.GTX, hft.order.IOC, hft.LIMIT, hft.MARKET, hft.FILLED


def open_backtest(inputs):
    events = np.zeros(len(inputs["ts"]), hft.event_dtype)
    kind = np.where(inputs["traded"], hft.TRADE_EVENT, hft.DEPTH_EVENT)
    events["ev"] = kind | np.where(inputs["side"] > 0, hft.BUY_EVENT, hft.SELL_EVENT) | hft.EXCH_EVENT | hft.LOCAL_EVENT
    events["exch_ts"] = events["local_ts"] = inputs["ts"]
    events["px"], events["qty"] = inputs["price"], inputs["size"]
    latency = int(inputs["latency_ns"])
    asset = hft.BacktestAsset().data([events]).linear_asset(1.0).constant_order_latency(latency, latency)
    asset = asset.risk_adverse_queue_model().no_partial_fill_exchange().trading_value_fee_model(0.0, 0.0)
    asset = asset.tick_size(1.0).lot_size(1.0).roi_lb(events["px"].min() - 50).roi_ub(events["px"].max() + 50)
    return hft.ROIVectorMarketDepthBacktest([asset]), events  # it borrows the events


@njit
def replay_orders(backtest, orders, actions, fills):
    """An action is a time, an order's row, and whether it cancels. An order is a side, a type and a price."""
    backtest.wait_next_feed(False, 10**15)
    for ts, row, cancels in actions:
        backtest.elapse(ts - backtest.current_timestamp)
        side, kind, price = orders[row]
        time_in_force, order_type = (GTC, GTC, IOC, GTX)[kind], MARKET if kind == 0 else LIMIT
        if cancels:
            if backtest.orders(0).get(row).cancellable:
                backtest.cancel(0, row, False)
        elif side > 0:
            backtest.submit_buy_order(0, row, price, 1.0, time_in_force, order_type, False)
        else:
            backtest.submit_sell_order(0, row, price, 1.0, time_in_force, order_type, False)
    backtest.elapse(10**10)
    for row in range(len(orders)):
        order = backtest.orders(0).get(row)
        if order.status == FILLED:
            fills[row] = order.exch_timestamp, order.exec_price_tick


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


def main():
    job, source, target = sys.argv[1:]
    inputs = dict(np.load(source))
    if job == "orders":
        (backtest, _events), fills = open_backtest(inputs), np.zeros((len(inputs["orders"]), 2), np.int64)
        replay_orders(backtest, inputs["orders"], inputs["actions"], fills)
        return np.savez(target, fills=fills)
    seconds = []
    for _ in range(6):  # the first compiles
        backtest, _events = open_backtest(inputs)
        start = time.perf_counter()
        counts = make_market(backtest)
        seconds.append(time.perf_counter() - start)
        backtest.close()
    np.savez(target, seconds=np.median(seconds[1:]), counts=counts)


if __name__ == "__main__":
    main()
