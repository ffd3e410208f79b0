"""What each of the agents' components earns and costs.

python benchmarks/components.py ablation [--workers 2]    P&L on a weak planted edge, over three seeds
python benchmarks/components.py costs [--device cuda]     the time of an update, on a synthetic book
python benchmarks/components.py soak [--device cuda]      50,000 updates with all of them, as a whole run
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from agents import EVERYTHING, learner_of
from train_step import seconds_per_step

import leadline
from leadline.agents.algorithms import make_learner
from leadline.agents.component_registry import resolve_config
from leadline.agents.config import AgentConfig
from leadline.agents.env.factory import make_env_factory
from leadline.agents.trainer import AgentTrainer, ValidationRollout
from leadline.data.synthetic import synthetic_market
from leadline.runs.settings import build_config
from leadline.runtime.device import choose_device, matmul_precision, seeded
from leadline.training.capture import capture

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))
import planted

CASES = {
    "plain": {},
    **{name: {"agent.components": name} for name in EVERYTHING.split(",")},
    "an old replay": {"dqn.max_age": 0},
    "two rewards in a return": {"dqn.n_step": 2},
    "priorities": {"dqn.priority": 0.5},
    "all": {"agent.components": EVERYTHING},
    **{f"--algo {name}": {"agent.algo": name} for name in ("iql", "transformer")},
}
EDGES, BARS, SEEDS = (1.5,), 60_000, range(3)
SMALL = {"agent.steps": 2000, "agent.width": 64, "agent.validations": 5, "dqn.batch": 128, "offline.batch": 128}


def percent_of_best_pnl(case, edge, seed):
    """Trains an agent, and returns its P&L as a percentage of the best possible, on validation and on test."""
    torch.set_num_threads(1)
    market, device = planted.planted_bars(BARS, edge, seed), torch.device("cpu")
    config = resolve_config(build_config(AgentConfig, planted.SETTINGS, SMALL, CASES[case], {"agent.seed": seed}))
    factory = make_env_factory(market, config, None)
    with seeded(seed, device), contextlib.redirect_stderr(io.StringIO()):
        learner = make_learner(factory.training_env(128, device), factory.config)
        AgentTrainer(factory, learner, None).run()
    percentages = []
    for part in factory.split.validation, factory.split.test:
        targets = np.zeros(BARS)
        targets[part] = planted.best_positions(market)[part]
        best = leadline.backtest(market, positions=targets, device="cpu", settings=planted.SETTINGS).metrics["net_pnl"]
        on_part = replace(factory, split=replace(factory.split, validation=part))
        percentages.append(100 * ValidationRollout(on_part, learner.policy, device)().net_pnl / best)
    return percentages


def ablation(cases, workers):
    print(f"| Agent | {' | '.join(f'edge {edge}, {part}' for edge in EDGES for part in ('validation', 'test'))} |")
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = {
            case: [[pool.submit(percent_of_best_pnl, case, edge, seed) for seed in SEEDS] for edge in EDGES]
            for case in cases
        }
        for case, edges in jobs.items():
            columns = np.hstack([[job.result() for job in seeds] for seeds in edges]).T
            cells = [f"{round(column.mean())} ± {np.ptp(column) / 2:.0f}" for column in columns]
            print(f"| {case} | {' | '.join(cells)} |", flush=True)


def costs(cases, device):
    factory = make_env_factory(synthetic_market(100_000), AgentConfig(), None)
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    sizes = {"agent.lanes": 512, "dqn.batch": 512, "offline.batch": 512, "offline.decisions": 1 << 14}
    for case in cases:
        with matmul_precision(tf32=True):
            learner, _ = learner_of(factory, device, sizes | CASES[case])
            seconds = seconds_per_step(capture(learner, learner.state().values()), wait, 0.05)
            print(f"{case:12} {1e3 * seconds:6.2f} ms", flush=True)


def soak(device):
    market, steps = synthetic_market(200_000), 50_000
    with tempfile.TemporaryDirectory() as run:
        settings = {"dqn.batch": 512, "costs.maker_fee": 0.001, "costs.taker_fee": 0.001}
        start = time.perf_counter()
        agent = leadline.train_agent(market, run, components=EVERYTHING, steps=steps, device=device, settings=settings)
        seconds = time.perf_counter() - start
        rows = Path(run, "signals.jsonl").read_text().splitlines()
        tensors = safetensors.torch.load_file(Path(run, "checkpoint.safetensors")).values()
        print(
            f"{len(rows):,} updates in {seconds:.0f} s, from the market to the report: {steps / seconds:.0f} a second"
        )
        training = Path(run, "checkpoint.safetensors").stat().st_mtime - Path(run, "manifest.json").stat().st_mtime
        print(f"Training, with capture, validation and checkpoints: {training:.0f} s, {steps / training:.0f} a second")
        print(f"Skipped steps: {agent.metrics['training']['skipped_steps']}")
        print(f"Rows with a gauge that is not finite: {sum('null' in row for row in rows)}")
        print(f"Such tensors in the checkpoint: {sum(not tensor.isfinite().all() for tensor in tensors)}")
        print(agent.metrics["summary"], json.loads(rows[-1]), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["ablation", "costs", "soak"])
    parser.add_argument("--cases", type=lambda text: text.split(","), default=list(CASES))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    if args.what == "ablation":
        ablation(args.cases, args.workers)
    elif args.what == "costs":
        costs(args.cases, choose_device(args.device))
    else:
        soak(args.device)


if __name__ == "__main__":
    main()
