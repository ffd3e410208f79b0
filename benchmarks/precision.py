"""Test AUC after training in bf16, beside float32, on synthetic batches of 1,024 windows of 256. It needs a GPU."""

import argparse
import multiprocessing
from itertools import product

import numpy as np

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.runtime.messages import silenced

PRECISIONS = "bf16", "float32"


def scores(events, precision, seed):
    settings = {"train.precision": precision, "train.lanes": 1024, "train.window": 256}
    with silenced():
        return leadline.train(synthetic_market(events), seed=seed, device="cuda", settings=settings).metrics["auc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=3_000_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(args.workers) as pool:
        aucs = pool.starmap(scores, product([args.events], PRECISIONS, range(args.seeds)))
    for horizon in aucs[0]:
        ours, plain = np.reshape([run[horizon] for run in aucs], (2, -1))
        gaps = ", ".join(f"{gap:+.4f}" for gap in ours - plain)
        print(f"horizon {horizon:>5}: bf16 {ours.mean():.4f}, float32 {plain.mean():.4f}; by seed {gaps}")


if __name__ == "__main__":
    main()
