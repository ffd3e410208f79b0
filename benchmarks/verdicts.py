"""How often a tuned strategy gets the verdict `edge`, on synthetic markets with none and with a planted one."""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np

from leadline.runtime.messages import silenced

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))
from planted import PULL, tuned_verdicts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--markets", type=int, default=100)
parser.add_argument("--sampler", default="tpe")
arguments = parser.parse_args()
seeds = range(100, 100 + arguments.markets)  # not those of the tests

for name, pull in ("no edge", 0), ("planted", PULL):
    with silenced(), warnings.catch_warnings(action="ignore"):
        runs = tuned_verdicts(pull, seeds, strategy="momentum", sampler=arguments.sampler)
        results, ideal_t_statistics = zip(*runs, strict=True)
    edges = sum(metrics["verdict"] == "edge" for metrics in results)
    means = {key: np.mean([metrics[key] for metrics in results]) for key in ("t_statistic", "overfitting")}
    print(
        f"{name}: edge on {edges} of {len(results)}; mean t-statistic {means['t_statistic']:.2f}, "
        f"the best policy's {np.mean(ideal_t_statistics):.2f}; overfitting {means['overfitting']:.2f}"
    )
