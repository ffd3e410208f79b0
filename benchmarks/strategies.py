"""A user's Python strategy: on one core beside hftbacktest, in a GPU sweep beside the built-in maker, and on paper.

    python benchmarks/strategies.py [FILE] [--peer build/hftbacktest/bin/python] [--device cuda] [--accounts 65536]

Without a file the market is synthetic. Compiling starts from an empty cache, and includes importing Numba.
"""

import os
import tempfile
import time
from collections import Counter
from functools import partial

import numpy as np
from fills import alone
from peer_feed import ask_peer, records
from scipy.signal import lfilter
from simulate import CONFIG, arguments_and_market, timed
from table import record

import leadline
from leadline import BUY, SELL
from leadline.runs.settings import build_config
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.own_strategy.program import Program
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, split_into_segments
from leadline.trading.simulator.structs import FILL, ORDER_TYPES, SENT, TABLE_ORDER, ParamsBuilder
from leadline.trading.strategy import Simulation
from leadline.trading.sweep import SweepGrid, parse_axes

LATENCY_NS = 1_000_000


@leadline.strategy(state={"sent_ts": np.zeros(6, np.int64)}, slots=6)
def three_levels(ctx, params, state):
    """As `three_levels` in peer.py. hftbacktest cannot cancel an order that is in flight, so both wait for it."""
    for side in BUY, SELL:
        touch = round((ctx.bid_px[0] if side == BUY else ctx.ask_px[0]) / ctx.tick_size)
        for level in range(3):
            ticks = touch - side * level
            slot = ticks % 3 + 3 * (side == SELL)  # so a price that stays on the ladder keeps its order
            order, price = ctx.orders[slot], ticks * ctx.tick_size
            is_there = order.open and abs(order.price - price) < ctx.tick_size / 2
            if not is_there and ctx.ts - state.sent_ts[slot] > 2 * LATENCY_NS:
                ctx.limit(slot, side, price, ctx.lot_size, post_only=True)
                state.sent_ts[slot] = ctx.ts


@leadline.strategy(params={"skew": 1.0, "inventory_skew": 0.5, "pull": 0.25})
def two_sided(ctx, params, state):
    """The built-in maker's rule at its defaults, so that both do the same work."""
    move = ctx.expected_move[0]
    shift = params.skew * move - params.inventory_skew * ctx.position
    back = int(abs(shift) + 0.5) * ctx.tick_size
    ctx.limit(0, BUY, ctx.bid_px[0] - back * (shift < 0), 1.0 * (move >= -params.pull), post_only=True)
    ctx.limit(1, SELL, ctx.ask_px[0] + back * (shift > 0), 1.0 * (move <= params.pull), post_only=True)


def simulation_of(strategy, inputs, horizons):
    contract = Contract.of(inputs.market, 1.0)
    options = SimOptions(program=Program(strategy, contract, horizons))
    return Simulation(inputs, ParamsBuilder(strategy.name, contract), options)


def one_core(market, peer):
    simulation, events = simulation_of(three_levels, ReplayInputs(market), 0), len(market)
    start = time.perf_counter()
    _ = simulation.options.program.address
    print(f"first compile, CPU     {time.perf_counter() - start:7.1f} s")
    settings = {"strategy.name": three_levels.name, "costs.queue": "conservative", "risk.flat_at_end": False}
    params = simulation.params.build(build_config(BacktestConfig, settings))
    run = partial(simulation.run, CpuEngine(), split_into_segments(market, [slice(0, events)]), params)
    seconds, _ = timed(partial(run, journal=True))  # with its fills. The peer keeps no log at all.
    logged_seconds, result = timed(partial(run, journal=True, orders=True))
    (journal,) = result.journals
    sent, fills = journal[journal["kind"] == SENT], journal[journal["kind"] == FILL]
    print(
        f"Leadline, one core     {events / seconds / 1e6:7.2f} M events/s  {len(sent):,} orders, {len(fills):,} fills"
    )
    print(f"  logging every order  {events / logged_seconds / 1e6:7.2f} M events/s")
    record("strategy", events / seconds / 1e6)
    if peer:
        answer = ask_peer(peer, "ladder", **records(market), event_ts=market.ts, latency_ns=LATENCY_NS)
        counts = f"{len(answer['orders']):,} orders, {(answer['orders'][:, 3] > 0).sum():,} fills"
        print(f"hftbacktest, one core  {events / answer['seconds'] / 1e6:7.2f} M events/s  {counts}")
        print(f"ratio                  {answer['seconds'] / seconds:7.1f}")
        record("strategy", events / answer["seconds"] / 1e6, "hftbacktest")
        fill_ts = np.zeros(len(sent), np.int64)
        fill_ts[fills["order"] - 1] = fills["ts"]
        compare(market, np.column_stack([sent["ts"], sent["side"], sent["price"] // 2, fill_ts]), answer["orders"])


def fills_alone(market, ts, side, price, fill_ts):
    order = np.zeros(1, TABLE_ORDER)
    order["ts"], order["side"], order["price"], order["lots"] = ts, side, price, 1
    order["type"], order["cancel_ts"] = ORDER_TYPES.index("post_only"), fill_ts
    return list(alone(market, order, "conservative")[0]) == [(fill_ts, price)]


def compare(market, ours, theirs):
    """Each order is its time, side and price, and when it filled or 0. Differences are counted by their cause."""
    ours, theirs = ({tuple(order): fill_ts for *order, fill_ts in orders.tolist()} for orders in (ours, theirs))
    shared_ts, causes, has_diverged = set(market.ts[1:][np.diff(market.ts) == 0].tolist()), Counter(), set()
    trades, segment_ts = market.tape, market.ts[market.segment_starts]
    trade_ts, trade_ticks = market.ts[trades.event] - trades.lead_ns, trades.price_nanos / market.instrument.tick_nanos
    for order in sorted({*ours, *theirs}):
        ts, side, price = order
        slot, fills = (side, price % 3), (ours.get(order), theirs.get(order))
        first_fill_ts = min(filter(None, fills), default=ts)
        if fills[0] == fills[1]:
            has_diverged.discard(slot)
            causes["the same"] += bool(fills[0])
            continue
        event = np.searchsorted(market.ts, first_fill_ts, "right") - 1
        is_through = (trade_ts == first_fill_ts) & (side * (price - trade_ticks) > 0)
        is_reached = side * (price - market.values[event, 2 if side > 0 else 0, 0]) >= 0
        has_met = (ts < trade_ts) & (trade_ts <= first_fill_ts) & (side * (price - trade_ticks) >= 0)
        if ts in segment_ts or np.ptp(np.searchsorted(segment_ts, [ts, first_fill_ts], "right")):
            cause = "a break in the data ends every order here"
        elif slot in has_diverged:
            cause = "follows another difference in its slot"
        elif ts in shared_ts:
            cause = "sent where events share a time, of which hftbacktest shows the last alone"
        elif first_fill_ts == fills[0] and (trades.side[has_met] == 0).any():
            cause = "more here: a trade with no side, which hftbacktest ignores"
        elif first_fill_ts == fills[1] and (is_through.any() or is_reached):
            cause = "less here: a trade or a quote beyond its price has too little size left for it"
        elif first_fill_ts == fills[1] and fills_alone(market, *order, first_fill_ts):
            cause = "less here: another order of the ladder took that size, and alone it fills alike"
        else:
            cause = "unexplained"
            print("  ", order, fills)
        has_diverged.add(slot)
        causes[cause] += any(fills)
    for cause, count in causes.items():
        print(f"  {count:7,} fills: {cause}")


def on_gpu(market, accounts):
    import torch

    from leadline.runtime.device import choose_device
    from leadline.trading.simulator.gpu import GpuEngine

    engine, rates = GpuEngine(choose_device("cuda")), []
    noise = lfilter([0.1], [1, -0.95], np.random.default_rng(0).normal(size=len(market)))  # about 0.3 ticks
    inputs = ReplayInputs(market, np.column_stack([noise, noise]).astype(np.float32))
    sweep = ["latency=0.1ms:20ms:16", "skew=0:3:16", "inventory_skew=0:2:16", f"pull=0.05:1:{max(accounts // 4096, 1)}"]
    built_in = Simulation(inputs, ParamsBuilder("maker", Contract.of(market, 1.0)))
    print(torch.cuda.get_device_name())
    for label, simulation in (
        ("the built-in maker", built_in),
        ("the user's maker", simulation_of(two_sided, inputs, 1)),
    ):
        config = build_config(BacktestConfig, CONFIG.stated(), {"strategy.name": simulation.params.strategy})
        grid, start = SweepGrid(parse_axes(sweep, config), config, simulation), time.perf_counter()
        grid.run(engine, [range(10)])
        compile_seconds, segments = time.perf_counter() - start, split_into_segments(market, [slice(0, len(market))])
        start = time.perf_counter()
        fills = grid.run(engine, segments).columns["fills"]
        rates.append(len(fills) * len(market) / (time.perf_counter() - start) / 1e9)
        print(
            f"{label:18} {len(fills):,} accounts  {rates[-1]:5.1f} G account-events/s  {fills.mean():,.0f} fills an "
            f"account  first compile {compile_seconds:.1f} s",
            flush=True,
        )
    print(f"ratio              {rates[1] / rates[0]:.0%}")
    record("own sweep", rates[1])
    record("own sweep", rates[0], "the built-in maker")


def on_paper(market, events=200_000):
    from live import build, median_and_tail

    forecaster, market = build("ssm-cfc", market)[1], market.window(0, events)
    books = market.values * [[market.tick_size], [1], [market.tick_size], [1]]
    forecaster.run.expected_move.typical_ticks.update(forecaster.run.expected_move.ticks_per_lean)
    trades = [[] for _ in market.ts]
    for event, price, size, side in zip(*list(vars(market.tape).values())[:4], strict=True):
        trades[event].append((price / 1e9, float(size), "buy" if side > 0 else "sell"))
    for label, strategy in ("built-in maker", "maker"), ("user's maker", two_sided):
        account, times, clock = leadline.paper(forecaster, strategy, maker_fee=0, taker_fee=0), [], time.perf_counter_ns
        for ts, book, printed in zip(market.ts.tolist(), books, trades, strict=True):
            bid_px, bid_sz, ask_px, ask_sz = book
            start = clock()
            account.step(ts, bid_px, bid_sz, ask_px, ask_sz, printed)
            times.append(clock() - start)
        median, tail = median_and_tail(times[events // 10 :])
        print(f"paper.step, {label:14} {median:5.1f} µs, and {tail:.1f} at the 99th percentile")
    record("paper", median)


def main():
    args, market = arguments_and_market(__doc__)
    with tempfile.TemporaryDirectory() as os.environ["LEADLINE_CACHE_DIR"]:
        one_core(market, args.peer)
        if args.device == "cuda":
            on_gpu(market, args.accounts)
        if not args.file:
            on_paper(market)


if __name__ == "__main__":
    main()
