"""How often the verdicts and intervals are wrong, on synthetic data where the truth is known.

    python benchmarks/verdicts.py returns    `edge` and `profitable` on families of P&L, with no mean and with one
    python benchmarks/verdicts.py tuned      `edge` after a study, on random walks and on a planted edge
    python benchmarks/verdicts.py auc        the coverage of the AUC's intervals
    python benchmarks/verdicts.py maker      what resting orders earn on the synthetic market with no edge

With no argument it makes all four tables.
"""

import argparse
import sys
import warnings
from itertools import product
from pathlib import Path

import numpy as np

from leadline.runtime.messages import silenced

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "helpers"))
from overlapping_labels import SCORES, coverage
from planted import PULL, tuned_verdicts
from resting_orders import ticks_a_lot
from return_families import EDGE, NO_EDGE, edge_rate, profitable_rate

FIRST_SEED = 100  # not those of the tests


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def returns(args):
    """Cells are the percentages that get `edge` and `profitable`. Under 100 samples there is no `edge`."""
    sizes = 10, 30, 100, 200, 500, 1000, 3000, 10_000
    print_row("Samples", *sizes)
    for name, family in (NO_EDGE | EDGE).items():
        draws = (family(np.random.default_rng([FIRST_SEED, size]), (args.runs, size)) for size in sizes)
        rates = ((edge_rate(runs) if runs.shape[1] >= 100 else 0, profitable_rate(runs)) for runs in draws)
        print_row(name, *(f"{100 * edge:.1f} / {100 * profitable:.1f}" for edge, profitable in rates))


def tuned(args):
    seeds = range(FIRST_SEED, FIRST_SEED + args.markets)
    print_row("Markets", "Verdict `edge`", "Mean t-statistic", "The best policy's", "Mean probability of overfitting")
    for name, pull in ("random walks", 0), ("with a planted edge", PULL):
        results, ideal = zip(*tuned_verdicts(pull, seeds, strategy="momentum", sampler=args.sampler), strict=True)
        edges = sum(metrics["verdict"] == "edge" for metrics in results)
        t_statistics, overfitting = ([metrics[key] for metrics in results] for key in ("t_statistic", "overfitting"))
        means = (f"{np.mean(values):.2f}" for values in (t_statistics, ideal, overfitting))
        print_row(name, f"{edges} of {len(results)}", *means)


def auc(args):
    """Cells are the percentages covered: of the AUC, and of its gain over a baseline."""
    print_row("Events", "Horizon", *SCORES)
    for events, horizon in (4600, 300), (4600, 100), (4600, 30), (19_000, 300), (19_000, 100), (19_000, 10):
        covered = (100 * coverage(kind, events, horizon, args.runs) for kind in SCORES)
        print_row(f"{events:,}", horizon, *(f"{alone:.1f} / {gain:.1f}" for alone, gain in covered))


def maker(args):
    """Cells are ticks a lot, ± their standard error: the net P&L, and then the markout at 100 ms."""
    seeds, places = range(FIRST_SEED, FIRST_SEED + args.markets), (None, 0, 1, 2)
    print_row("Queue", "Latency", "Size", "The maker", "At the touch", "A tick behind", "Two behind")
    for queue, latency, size in product(("conservative", "probabilistic"), ("0ms", "1ms"), (1, 5)):
        found = (ticks_a_lot(seeds, 100_000, behind=ticks, size=size, queue=queue, latency=latency) for ticks in places)
        cells = ([f"{row.mean():.3f} ± {row.std(ddof=1) / len(row) ** 0.5:.3f}" for row in rows] for rows in found)
        print_row(queue, latency, size, *map(", ".join, cells))


def main():
    tables = {table.__name__: table for table in (returns, tuned, auc, maker)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", nargs="?", choices=tables)
    parser.add_argument("--runs", type=int, default=2000, help="for each cell of returns and auc")
    parser.add_argument("--markets", type=int, default=100, help="for each cell of tuned and maker")
    parser.add_argument("--sampler", default="tpe")
    args = parser.parse_args()
    with silenced(), warnings.catch_warnings(action="ignore"):
        for name in [args.table] if args.table else tables:
            tables[name](args)


if __name__ == "__main__":
    main()
