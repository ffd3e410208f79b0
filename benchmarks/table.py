"""Prints the table of `make bench`, from the file that LEADLINE_BENCH names. Each benchmark adds its rates there."""

import json
import os
from pathlib import Path

# Name: the work, its unit, and the target
WORKS = {
    "read": ("DBN to cached features, one core", "M records/s", ""),
    "train": ("forecaster training, 1024 x 256", "M events/s", "60"),
    "whole": ("leadline train from the cache", "M events/s", "80% of the step"),
    "predict": ("batch prediction, 64 segments", "M events/s", "50"),
    "live": ("live step from Python, one core", "µs", "1/60 of PyTorch"),
    "simulate": ("backtest, one core", "M events/s", ""),
    "sweep": ("sweep with queues and latency", "G account-events/s", "30"),
    "dqn": ("DQN at batch 512", "updates/s", "4,000"),
    "ppo": ("PPO", "M steps/s", "10"),
    "plasticity": ("plasticity, one trial", "ms", "1/3 of NumPy"),
}
OURS = "Leadline"


def record(work, value, who=OURS):
    if path := os.environ.get("LEADLINE_BENCH"):
        with Path(path).open("a") as file:
            print(json.dumps([WORKS[work][0], who, float(value)]), file=file)


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main():
    rows = list(map(json.loads, Path(os.environ["LEADLINE_BENCH"]).read_text().splitlines()))
    print("| Work | Unit | Target | Leadline | Beside |\n|---|---|---|---|---|")
    for work, unit, target in WORKS.values():
        found = {who: figure(value) for own, who, value in rows if own == work}
        ours = found.pop(OURS, "not run")
        print(f"| {work} | {unit} | {target} | {ours} | {'; '.join(f'{who} {own}' for who, own in found.items())} |")


if __name__ == "__main__":
    main()
