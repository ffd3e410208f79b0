"""Random orders on real books, through Leadline and through hftbacktest, with the cause of each difference.

    python benchmarks/fills.py FILE... --peer build/hftbacktest/bin/python [--orders 5000] [--seed 0]

Each file or folder gets the comparisons that its data allows. docs/hftbacktest.md describes them.
"""

import argparse
import warnings
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pyarrow as pa
from peer_feed import ask_peer, order_records, records

import leadline
from leadline.data.market import NANO, SIZES
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, replay, split_into_segments
from leadline.trading.simulator.structs import ORDER_TYPES, TABLE_ORDER, ParamsBuilder

LATENCY_NS = 1_000_000
FEE_RATES = {"maker_rate": -0.0001, "taker_rate": 0.0005}


def random_orders(market, count, seed):
    """Half come just after an event, in the thick of trading. Prices lie from 2 ticks across to 12 behind the touch."""
    random, orders = np.random.default_rng(seed), np.zeros(count, TABLE_ORDER)
    segment = max(split_into_segments(market, [slice(0, len(market))]), key=len)  # hftbacktest knows no breaks
    start, stop = market.ts[segment[0]] + NANO, market.ts[segment[-1]] - 62 * NANO
    busy = random.choice(market.ts[(market.ts > start) & (market.ts < stop)], count) + random.integers(1, 10**5, count)
    orders["ts"] = np.sort(np.where(random.random(count) < 0.5, busy, random.integers(start, stop, count)))
    orders["side"], orders["lots"] = random.choice([1, -1], count), 1
    orders["type"] = random.choice(len(ORDER_TYPES), count, p=[0.1, 0.55, 0.1, 0.25])
    touch = market.values[np.searchsorted(market.ts, orders["ts"], "right") - 1, 1 - orders["side"], 0]
    orders["price"] = touch - orders["side"] * random.choice([-2, -1, -1, 0, 0, 0, 0, 0, 1, 1, 2, 3, 9, 12], count)
    orders["cancel_ts"] = orders["ts"] + (10 ** random.uniform(7, 10.77, count)).astype(np.int64)  # 10 ms to a minute
    return orders


def with_sizes(market, orders, seed):
    """Sizes lie from a thirtieth to five times the median size at the touch, and are at least two lots."""
    orders, scales = orders.copy(), 10 ** np.random.default_rng(seed).uniform(-1.5, 0.7, len(orders))
    orders["lots"] = np.maximum(np.median(market.values[:, SIZES, 0]) * scales, 2)
    return orders


def by_order(fills, count):
    """Returns each order's lots by time and price."""
    orders = [Counter() for _ in range(count)]
    for row, ts, price, lots in np.asarray(fills).tolist():
        orders[row][ts, price] += lots
    return orders


def alone(market, orders, queue):
    """Returns the fills of each order in a run of its own, since hftbacktest lets none take from another."""
    config = build_config(BacktestConfig, {"costs.queue": queue})
    params = ParamsBuilder("orders", Contract.of(market, 1.0)).build(config)
    inputs, fills = ReplayInputs(market), []
    for row, order in enumerate(orders):
        first, last = np.searchsorted(market.ts, [order["ts"], order["cancel_ts"] + LATENCY_NS + 1])
        options = SimOptions(order_table=orders[row : row + 1], journal=True)
        (journal,) = replay(CpuEngine(), inputs, [range(first - 1, last + 1)], params, options).journals
        fills += [(row, fill["ts"], fill["price"] // 2, fill["lots"]) for fill in journal if fill["lots"]]
    return by_order(fills, len(orders))


def together(market, orders, **costs):
    """Returns the fills and the metrics of one backtest of all the orders."""
    columns = {name: orders[name].copy() for name in ("ts", "cancel_ts")}
    columns |= {"side": np.where(orders["side"] > 0, "buy", "sell"), "type": np.array(ORDER_TYPES)[orders["type"]]}
    columns |= {"price": orders["price"] * market.tick_size, "qty": orders["lots"] * market.lot_size}
    with warnings.catch_warnings(action="ignore"):
        result = leadline.backtest(market, orders=pa.table(columns), queue="conservative", device="cpu", **costs)
    row, ts, price, qty = (result.fills[name].to_numpy() for name in ("order", "ts", "price", "qty"))
    ticks, lots = np.rint([price / market.tick_size, qty / market.lot_size]).astype(np.int64)
    return by_order(np.column_stack([row - 1, ts.astype(np.int64), ticks, lots]), len(orders)), result.metrics


class Difference:
    """The first moment at which the two fill an order differently, with the feed's records of that moment."""

    def __init__(self, market, feed, order, ours, theirs):
        self.market, self.feed, self.order = market, feed, order
        differing = [fill for fill in ours | theirs if ours[fill] != theirs[fill]]
        self.ts = min(differing)[0]
        self.prices = np.array([price for ts, price in differing if ts == self.ts])
        self.our_lots, self.their_lots = (sum(n for (ts, _), n in f.items() if ts == self.ts) for f in (ours, theirs))
        self.arrival_ts = order["ts"] + LATENCY_NS
        self.now = feed[slice(*np.searchsorted(feed["ts"], [self.ts, self.ts + 1]))]
        self.trades = self.now[self.now["action"] == "T"]
        is_beyond = order["side"] * (order["price"] - self.trades["price"]) > 0
        self.traded_through = self.trades["size"][is_beyond & (self.trades["side"] == -order["side"])].sum()

    def cause_on_levels(self):
        if self.ts == self.arrival_ts:
            return self._cause_on_arrival()
        if self.our_lots > self.their_lots:
            return "more here: a trade with no side" if (self.trades["side"] == 0).any() else None
        if 0 < self.traded_through <= self.our_lots:
            return "less here: a trade beyond its price is smaller than the order"
        events = range(*np.searchsorted(self.market.ts, [self.ts, self.ts + 1]))
        if any(0 < self._offered(event) <= self.our_lots for event in events):
            return "less here: a quote that reaches its price is smaller than the order"

    def cause_on_orders(self):
        side, price = self.order["side"], self.order["price"]
        fills = self.now[(self.now["action"] == "F") & (self.now["side"] == side)]
        at_price = fills[fills["price"] == price]
        if self.our_lots > self.their_lots:
            if self.traded_through:
                return "more here: a trade beyond an order that is alone at the best price"
            if any(map(self._is_iceberg, at_price["order_id"])):
                return "more here: an iceberg's hidden size trades, which is behind it"
            return "more here: a trade with no side" if (self.trades["side"] == 0).any() else None
        aggressors = np.intersect1d(fills["order_id"], self.trades["order_id"])
        if any(self._resting_price(order_id) == price for order_id in aggressors):
            return "less here: an order behind it is modified to cross, and its fill is the aggressor's"

    def cause_in_company(self):
        """For an order that fills otherwise when it is alone."""
        if self.our_lots > self.their_lots:
            was_rejected = ORDER_TYPES[self.order["type"]] == "post_only" and self._offered(self._arrival_event())
            return "more here: a post-only order rests, since others took all it would cross" if was_rejected else None
        if self.ts == self.arrival_ts:
            return "less here: an earlier order took the level"
        return "less here: another order got the trade or the quote"

    def _cause_on_arrival(self):
        side, event = self.order["side"], self._arrival_event()
        prices, _ = self._opposite(event)
        if self.our_lots > self.their_lots:
            return (
                "more here: hftbacktest walks only 100 ticks" if (abs(self.prices - prices[0]) >= 100).all() else None
            )
        if ORDER_TYPES[self.order["type"]] == "limit" and self.our_lots == self._offered(event):
            return "less here: a crossing limit order is larger than the book up to its price"
        if (side * (self.prices - prices[-1]) > 0).all():
            return "less here: a taker is larger than the visible levels"

    def _arrival_event(self):
        return np.searchsorted(self.market.ts, self.arrival_ts, "right") - 1

    def _opposite(self, event):
        prices, sizes = self.market.values[event, 1 + self.order["side"] :][:2]
        return prices[sizes > 0], sizes[sizes > 0]

    def _offered(self, event):
        """Returns the opposite size within the order's limit."""
        prices, sizes = self._opposite(event)
        return sizes[self.order["side"] * (self.order["price"] - prices) >= 0].sum()

    def _history(self, order_id):
        return self.feed[(self.feed["order_id"] == order_id) & (self.feed["ts"] <= self.ts)]

    def _resting_price(self, order_id):
        """Returns the order's price before it last took."""
        history = self._history(order_id)
        before = history[: np.flatnonzero(history["action"] == "T")[-1]]
        prices = before["price"][np.isin(before["action"], ["A", "M"])]
        return prices[-1] if len(prices) else None

    def _is_iceberg(self, order_id):
        """Whether the order has filled for more than it showed, or shown more straight after a fill."""
        shown, last_action = 0, None
        for action, size in self._history(order_id)[["action", "size"]].tolist():
            if size > shown and "F" in (action, last_action):
                return True
            shown, last_action = shown - size if action == "F" else size, action
        return False


def report(title, market, feed, orders, ours, theirs, find_cause):
    feed, causes = np.rec.fromarrays(list(feed.values()), names=list(feed)), defaultdict(list)
    for row, order in enumerate(orders):
        if ours[row] == theirs[row]:
            rested = any(ts > order["ts"] + LATENCY_NS for ts, _ in ours[row])
            cause = (
                f"the same fills, {'after resting' if rested else 'on arrival'}" if ours[row] else "no fill in either"
            )
        else:
            cause = find_cause(row, Difference(market, feed, order, ours[row], theirs[row])) or "UNEXPLAINED"
        causes[cause].append(row)
    print(f"  {title}")
    for cause, rows in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"    {len(rows):6,}  {cause}" + f" (first: order {rows[0]})" * (ours[rows[0]] != theirs[rows[0]]))
    for name, fills in ("Leadline", ours), ("hftbacktest", theirs):
        prices, lots = np.array([(price, n) for order in fills for (_, price), n in order.items()]).reshape(-1, 2).T
        print(f"    {name:11} {lots.sum():9,} lots, and {prices @ lots:,} lots times ticks")


def compare_accounts(market, orders, ask):
    """Runs all the orders, and then those that both fill alike, so that only the accounting can differ."""
    contract = market.instrument.multiplier * market.lot_size / market.tick_size, *FEE_RATES.values()
    for title in "All orders", "Those that both fill alike":
        ours, metrics = together(market, orders, **FEE_RATES)
        answer = ask(orders=orders, contract=contract)
        is_alike = np.array([a == b for a, b in zip(ours, by_order(answer["fills"], len(orders)), strict=True)])
        print(f"  Inverse contract. {title}: {len(orders):,}, of which {np.count_nonzero(~is_alike):,} differ")
        account = metrics["final_position"] / market.lot_size, metrics["fees"], metrics["net_pnl"]
        for name, (position, fees, pnl) in ("Leadline", account), ("hftbacktest", answer["account"]):
            print(f"    {name:11} position {position:.0f} lots, fees {fees:.14f} and P&L {pnl:.14f} in the coin")
        orders = orders[is_alike]


def compare(path, python, count, seed):
    market = leadline.read(path)
    print(market)
    levels, orders = records(market), random_orders(market, count, seed)
    ask = partial(ask_peer, python, latency_ns=LATENCY_NS)

    def peer_fills(job, feed, orders):
        return by_order(ask(job, **feed, orders=orders)["fills"], count)

    def on_levels(_, difference):
        return difference.cause_on_levels()

    def in_company(row, difference):
        return difference.cause_on_levels() if shared[row] == single[row] else difference.cause_in_company()

    single, theirs = alone(market, orders, "conservative"), peer_fills("whole", levels, orders)
    report("Levels, one lot, each alone", market, levels, orders, single, theirs, on_levels)
    shared, _ = together(market, orders)
    report("Levels, one lot, all in one file", market, levels, orders, shared, theirs, in_company)
    if len(market.matches) and "Databento" in market.venue:
        mbo = order_records(path, market)
        fills = alone(market, orders, "order-level"), peer_fills("whole", mbo, orders)
        report("Order-level queues, one lot", market, mbo, orders, *fills, lambda _, found: found.cause_on_orders())
    large = with_sizes(market, orders, seed)
    fills = alone(market, large, "conservative"), peer_fills("partial", levels, large)
    report(f"Partial fills, up to {large['lots'].max():,} lots", market, levels, large, *fills, on_levels)
    if market.instrument.is_inverse:
        compare_accounts(market, orders, partial(ask, "whole", **levels))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--peer", required=True, help="a Python that has hftbacktest")
    parser.add_argument("--orders", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for path in args.files:
        compare(path, args.peer, args.orders, args.seed)


if __name__ == "__main__":
    main()
