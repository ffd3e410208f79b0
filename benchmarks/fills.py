"""Random one-lot orders on a real book, through Leadline and through hftbacktest.

    python benchmarks/fills.py FILE --peer build/hftbacktest/bin/python [--orders 5000] [--seed 0]

hftbacktest treats each order as if it were the only one. So each is run alone here, and then all in one file.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
import pyarrow as pa
from peer_feed import ask_peer, records

import leadline
from leadline.data.market import NANO
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.replay import CpuEngine, ReplayInputs, SimOptions, replay, split_into_segments
from leadline.trading.simulator.structs import ORDER_TYPES, TABLE_ORDER, ParamsBuilder

LATENCY_NS = 1_000_000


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


def alone(market, orders):
    contract = Contract.of(market, 1.0)
    params, inputs = ParamsBuilder("orders", contract).build(BacktestConfig()), ReplayInputs(market)
    fills, segments = np.zeros((len(orders), 2), np.int64), split_into_segments(inputs.market, [slice(0, len(market))])
    for row in range(len(orders)):
        options = SimOptions(order_table=orders[row : row + 1], journal=True)
        for fill in replay(CpuEngine(), inputs, segments, params, options).journals[0]:
            fills[row] = fill["ts"], fill["price"] // 2
    return fills


def together(market, orders):
    columns = {
        "ts": orders["ts"].copy(),
        "cancel_ts": orders["cancel_ts"].copy(),
        "qty": orders["lots"] * market.lot_size,
    }
    columns |= {"side": np.where(orders["side"] > 0, "buy", "sell"), "type": np.array(ORDER_TYPES)[orders["type"]]}
    with warnings.catch_warnings(action="ignore"):
        table = pa.table(columns | {"price": orders["price"] * market.tick_size})
        filled = leadline.backtest(market, orders=table, device="cpu").fills
    fills, ticks = np.zeros((len(orders), 2), np.int64), np.rint(filled["price"].to_numpy() / market.tick_size)
    fills[filled["order"].to_numpy() - 1] = np.column_stack([filled["ts"].to_numpy(), ticks.astype(np.int64)])
    return fills


def outcome(ours, theirs):
    if (ours == theirs).all():
        return "the same fill" if ours[0] else "no fill in either"
    if not (ours[0] and theirs[0]):
        return "filled only here" if ours[0] else "filled only there"
    return "later here" if ours[0] > theirs[0] else "earlier here" if ours[0] < theirs[0] else "another price"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--peer", required=True, help="a Python that has hftbacktest")
    parser.add_argument("--orders", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    market = leadline.read(args.file)
    orders, rows = random_orders(market, args.orders, args.seed), np.arange(args.orders)
    actions = np.vstack(
        [np.column_stack([orders[name], rows, 0 * rows + i]) for i, name in enumerate(("ts", "cancel_ts"))]
    )
    table = np.column_stack([orders[name] for name in ("side", "type", "price")])
    feed, actions = records(market), actions[actions[:, 0].argsort()]
    theirs = ask_peer(args.peer, "orders", **feed, orders=table, latency_ns=LATENCY_NS, actions=actions)["fills"]
    rested = (theirs[:, 0] > orders["ts"] + LATENCY_NS).sum()
    print(
        f"{market}\n{len(orders):,} orders. hftbacktest fills {(theirs[:, 0] > 0).sum():,}, {rested:,} after resting."
    )
    for name, ours in ("Each alone", alone(market, orders)), ("All in one file", together(market, orders)):
        print(f"{name}: {', '.join(f'{n:,} {kind}' for kind, n in Counter(map(outcome, ours, theirs)).most_common())}")


if __name__ == "__main__":
    main()
