"""The agents' test results over five seeds, with the default settings, beside the best policy or a swept rule.

    python benchmarks/agent_results.py planted --edges 1.5,0
    python benchmarks/agent_results.py taker SYM2.parquet --set costs.taker_rate=0.0001
    python benchmarks/agent_results.py maker FILE... --set costs.maker_fee=0.25

`planted` takes the bars of tests/helpers/planted.py. The others train a forecaster first, which the rule and the agents
then share, as they do the costs, the position limit and the test part. No other risk rule is on.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import leadline
from leadline.runs.settings import parse_assignments
from leadline.runtime.messages import silenced

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))
import planted

SEEDS = range(5)
LEARNERS = {"adaptive": {"components": "adaptive"}, "DQN": {}, "PPO": {"algo": "ppo"}}
SWEEPS = {
    "taker": {"threshold": "0:1:11", "exit_threshold": "-0.5:0.5:5"},
    "maker": {"pull": [0.05, 0.1, 0.25, 0.5, "off"], "skew": [0, 1, 2, 4], "inventory_skew": [0, 0.5, 1, 2]},
}


def quietly(function, *arguments):
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"), silenced():
        return function(*arguments)


def on_planted_edge(edge, options, seed, device):
    """Returns the percentage of the best policy's P&L, or with no edge the number of round trips."""
    market = planted.planted_bars(100_000, edge, seed)
    metrics = leadline.train_agent(market, seed=seed, device=device, settings=planted.SETTINGS, **options).metrics
    if not edge:
        return metrics["round_trips"]
    targets = planted.best_positions(market)
    targets[: -metrics["events"]] = 0
    best = leadline.backtest(market, positions=targets, device="cpu", settings=planted.SETTINGS).metrics["net_pnl"]
    return 100 * metrics["net_pnl"] / best


def on_files(files, run, options, settings, seed, device):
    return leadline.train_agent(
        leadline.read(files), run=run, seed=seed, device=device, settings=settings, **options
    ).metrics


def print_row(label, values):
    print(f"| {label} | {' | '.join(f'{value:.4g}' for value in [*values, statistics.mean(values)])} |", flush=True)


def planted_table(args, pool):
    jobs = {
        f"edge {edge:g} | {name}": [
            pool.submit(quietly, on_planted_edge, edge, options, seed, args.device) for seed in SEEDS
        ]
        for name, options in LEARNERS.items()
        if name in args.learners.split(",")
        for edge in map(float, args.edges.split(","))
    }
    for label, seeds in jobs.items():
        print_row(label, [job.result() for job in seeds])


def rule_table(args, pool, run):
    rule, market = args.table, leadline.read(args.files)
    settings = {"risk.kelly": "off", "risk.trailing_stop": "off", "risk.margin": "off", "risk.breaker": "off"}
    settings |= {"risk.position_limit": "1 lot"} | parse_assignments(args.set)
    model = leadline.train(market, run, device=args.device)
    sweep = SWEEPS[rule] | {"horizon": list(model.horizons)}
    swept = leadline.backtest(market, model, strategy=rule, sweep=sweep, device="cpu", settings=settings).metrics[
        "sweep"
    ]
    print(f"The sweep chose {swept['chosen']}.")
    own = {name: value for name, value in settings.items() if not name.startswith("strategy.")}
    learners = {
        "DQN": ({"actions": "quotes" if rule == "maker" else "positions"}, own),
        "PPO, from the swept rule": ({"algo": "ppo", "strategy": rule}, settings | swept["chosen"]),
    }
    jobs = {
        name: [pool.submit(quietly, on_files, args.files, run, *given, seed, args.device) for seed in SEEDS]
        for name, given in learners.items()
    }
    for name, seeds in jobs.items():
        results = [job.result() for job in seeds]
        print_row(name, [metrics["net_pnl"] for metrics in results])
        print([(metrics["round_trips"], metrics["verdict"]) for metrics in results])
    print(f"The swept {rule}, on the same {results[0]['events']:,} events: {results[0]['baselines']['imitated']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["planted", *SWEEPS])
    parser.add_argument("files", nargs="*")
    parser.add_argument("--edges", default="1.5,0")
    parser.add_argument("--learners", default=",".join(LEARNERS), help="for the planted edges")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        if args.table == "planted":
            return planted_table(args, pool)
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"), silenced():
            rule_table(args, pool, Path(scratch, "forecaster"))


if __name__ == "__main__":
    main()
