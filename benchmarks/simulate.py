"""The simulator's speed with the maker strategy, queues, latency and the risk rules on.

    python benchmarks/simulate.py [FILE] [--peer build/hftbacktest/bin/python] [--device cuda] [--accounts 65536]

Without a file the market is synthetic. With --peer, a Python that has hftbacktest, that is timed too.
On a GPU every account has settings of its own, and a noisy signal moves and pulls their quotes.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from peer_feed import ask_peer, records
from scipy.signal import lfilter
from table import record

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import build_config
from leadline.runtime.threads import core_count
from leadline.trading.config import BacktestConfig
from leadline.trading.contract import Contract
from leadline.trading.simulator.accounts import CpuEngine, SimOptions
from leadline.trading.simulator.replay import ReplayInputs, replay, split_into_segments
from leadline.trading.simulator.structs import ParamsBuilder
from leadline.trading.strategy import Simulation
from leadline.trading.sweep import SweepGrid, parse_axes

# Equity is ample, so that no account stops early and idles.
CONFIG = build_config(
    BacktestConfig, {"risk.enabled": True, "risk.equity": 1e9, "costs.maker_fee": 0.01, "costs.taker_fee": 0.02}
)


def timed(work, repeats=5):
    seconds = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:]), result


def one_core(inputs, builder, peer):
    events, params = len(inputs.market), builder.build(CONFIG)
    segments = split_into_segments(inputs.market, [slice(0, events)])
    seconds, result = timed(lambda: replay(CpuEngine(), inputs, segments, params, SimOptions(journal=True)))
    (account,) = result.accounts
    counts = f"{account['counts']['orders']:,} orders, {account['exchange']['fills']:,} fills"
    print(f"Leadline, one core     {events / seconds / 1e6:7.2f} M events/s  {counts}")
    record("simulate", events / seconds / 1e6)
    if peer:
        feed = records(inputs.market)
        answer = ask_peer(peer, "maker", **feed, latency_ns=params["latency_ns"][0])
        counts = "{:,} orders, {:,} fills".format(*answer["counts"])
        print(f"hftbacktest, one core  {events / answer['seconds'] / 1e6:7.2f} M events/s  {counts}")
        print(f"  as {len(feed['ts']):,} records, at {len(feed['ts']) / answer['seconds'] / 1e6:.2f} M a second")
        record("simulate", events / answer["seconds"] / 1e6, "hftbacktest")
        with ThreadPoolExecutor(cores := core_count()) as pool:
            each = pool.map(lambda _: ask_peer(peer, "maker", **feed, latency_ns=params["latency_ns"][0]), range(cores))
            rate = sum(events / result["seconds"] for result in each)
        print(f"hftbacktest, {cores} cores   {rate / 1e6:7.2f} M events/s, with a process on each")
        record("sweep", rate / 1e9, f"hftbacktest on {cores} cores")


def on_gpu(inputs, builder, accounts):
    import torch

    from leadline.runtime.device import choose_device
    from leadline.trading.simulator.gpu import GpuEngine

    engine, events = GpuEngine(choose_device("cuda")), len(inputs.market)
    noise = lfilter([0.1], [1, -0.95], np.random.default_rng(0).normal(size=events))  # about 0.3 ticks
    inputs = replace(inputs, moves=engine.to_device(noise.astype(np.float32)[:, None]))
    print(torch.cuda.get_device_name())
    for queue in "conservative", "probabilistic":
        config = CONFIG.model_copy(update={"costs": CONFIG.costs.model_copy(update={"queue": queue})})
        sweep = [
            "latency=0.1ms:20ms:16",
            "skew=0:3:16",
            "inventory_skew=0:2:16",
            f"pull=0.05:1:{max(accounts // 4096, 1)}",
        ]
        grid = SweepGrid(parse_axes(sweep, config), config, Simulation(inputs, builder))
        for length in events // 10, events:
            torch.cuda.reset_peak_memory_stats()
            segments = split_into_segments(inputs.market, [slice(0, length)])
            seconds, swept = timed(partial(grid.run, engine, segments), repeats=1)
            print(
                f"{queue:13} {len(swept.scores):,} accounts, {length:9,} events  "
                f"{len(swept.scores) * length / seconds / 1e9:6.1f} G account-events/s  "
                f"{torch.cuda.max_memory_allocated() / 1e6:5.0f} MB  "
                f"{swept.columns['fills'].mean():,.0f} fills an account",
                flush=True,
            )
        if queue == "conservative":
            record("sweep", len(swept.scores) * events / seconds / 1e9)


def arguments_and_market(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--peer")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--accounts", type=int, default=65_536)
    parser.add_argument("--events", type=int, default=1_000_000, help="of the synthetic market")
    args = parser.parse_args()

    market = leadline.read(args.file) if args.file else synthetic_market(args.events)
    market = replace(market, values=market.values.astype(np.int32) if market.synthetic else market.values)  # as cached
    print(market)
    return args, market


def main():
    args, market = arguments_and_market(__doc__)
    builder = ParamsBuilder("maker", Contract.of(market, 1.0))
    one_core(ReplayInputs(market), builder, args.peer)
    if args.device == "cuda":
        on_gpu(ReplayInputs(market), builder, args.accounts)


if __name__ == "__main__":
    main()
