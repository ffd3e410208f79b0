"""Prints the table of `make bench`, from the file that LEADLINE_BENCH names. Each benchmark adds its rates there."""

import json
import os
from pathlib import Path

# By name: the description and the unit
BENCHMARKS = {
    "read": ("DBN to cached features, one core", "M records/s"),
    "cores": ("daily DBN files to cached features, every core", "M records/s"),
    "files": ("one of many small DBN files", "ms"),
    "binance": ("parsing a Binance recording, one core", "MB/s"),
    "bybit": ("parsing a Bybit recording, one core", "MB/s"),
    "train": ("forecaster training, 1024 x 256", "M events/s"),
    "whole": ("leadline train from the cache", "M events/s"),
    "predict": ("batch prediction, 64 segments", "M events/s"),
    "one segment": ("batch prediction, one segment", "M events/s"),
    "live": ("live step from Python, one core", "µs"),
    "simulate": ("backtest, one core", "M events/s"),
    "sweep": ("sweep with queues and latency", "G account-events/s"),
    "strategy": ("a three-level maker in Python, one core", "M events/s"),
    "own sweep": ("sweep of a maker in Python", "G account-events/s"),
    "paper": ("paper step with the default model", "µs"),
    "dqn": ("DQN at batch 512", "updates/s"),
    "ppo": ("PPO", "M steps/s"),
    "plasticity": ("plasticity, one trial", "ms"),
}
OURS = "Leadline"


def record(benchmark, value, implementation=OURS):
    if path := os.environ.get("LEADLINE_BENCH"):
        with Path(path).open("a") as file:
            print(json.dumps([BENCHMARKS[benchmark][0], implementation, float(value)]), file=file)


def format_value(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main():
    rows = list(map(json.loads, Path(os.environ["LEADLINE_BENCH"]).read_text().splitlines()))
    print("| Benchmark | Unit | Leadline | Peers |\n|---|---|---|---|")
    for description, unit in BENCHMARKS.values():
        results = {implementation: format_value(value) for name, implementation, value in rows if name == description}
        ours = results.pop(OURS, "not run")
        peers = "; ".join(f"{peer} {value}" for peer, value in results.items())
        print(f"| {description} | {unit} | {ours} | {peers} |")


if __name__ == "__main__":
    main()
