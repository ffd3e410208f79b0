"""The agents' test results over five seeds, with the default settings.

    python benchmarks/agent_results.py planted no-edge FILE=MULTIPLIER... [--device cuda] [--workers 4]

`planted` and `no-edge` are the bars of tests/helpers/planted.py. Files are traded at a fee of 1.25 a contract.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

import leadline

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))
import planted

EDGES = {"planted": 3, "no-edge": 0}


def result(name, algo, seed, device):
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        if name not in EDGES:
            file, multiplier = name.rsplit("=", 1)
            costs = {"multiplier": multiplier, "maker_fee": 1.25, "taker_fee": 1.25}
            agent = leadline.train_agent(
                leadline.read(file), algo=algo, seed=seed, device=device, settings={"costs": costs}
            )
            return (
                f"{agent.metrics['net_pnl']:,.0f} ({agent.metrics['round_trips']:,} trips, {agent.metrics['verdict']})"
            )
        market = planted.planted_bars(100_000, EDGES[name], seed)
        agent = leadline.train_agent(market, algo=algo, seed=seed, device=device, settings=planted.SETTINGS)
        if not EDGES[name]:
            return f"{np.abs(leadline.backtest(market, agent, device='cpu').equity['position']).mean():.3f} lots held"
        targets = planted.best_positions(market)
        targets[: -agent.metrics["events"]] = 0
        best = leadline.backtest(market, positions=targets, device="cpu", settings=planted.SETTINGS).metrics["net_pnl"]
        return f"{agent.metrics['net_pnl'] / best:.1%} of the best"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("markets", nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        cases = itertools.product(args.markets, ("dqn", "ppo"))
        jobs = {case: [pool.submit(result, *case, seed, args.device) for seed in range(5)] for case in cases}
        for (name, algo), seeds in jobs.items():
            print(f"{Path(name).name} {algo}: {'; '.join(own.result() for own in seeds)}", flush=True)


if __name__ == "__main__":
    main()
