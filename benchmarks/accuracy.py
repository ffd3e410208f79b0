"""The ablation table and the model table: each variant trained with several seeds on each market.

    python benchmarks/accuracy.py ablation SOUN=soun.csv.gz ES=esh4.mbo.dbn.zst synthetic
    python benchmarks/accuracy.py models SOUN=soun.csv.gz synthetic [--seeds 3] [--device cpu]

Runs are kept under --out, so the job can be stopped and started again.
"""

import argparse
import json
import statistics
from pathlib import Path

import leadline
from leadline.data.synthetic import synthetic_market

CONTROLLERS = "uncertainty", "balance", "smoothness", "routing"
MODELS = "ssm-cfc", "ssm", "cfc", "logistic", "gru", "tft", "deeplob", "tlob"
VARIANTS = {
    "ablation": {
        "none": {},
        **{name: {f"controllers.{name}": True} for name in CONTROLLERS},
        "all four": {f"controllers.{name}": True for name in CONTROLLERS},
    },
    "models": {name: {"model.name": name} for name in MODELS},
}


def folder_of(out, market, settings, seed):
    changes = [str(value) if value is not True else name.split(".")[1] for name, value in settings.items()]
    return out / market / "+".join(changes or MODELS[:1]) / str(seed)


def gain(metrics):
    """Returns how far the network, at full strength, lowers the logistic baseline's validation loss, in thousandths."""
    training = metrics["training"]
    return 1000 * (training["logistic_validation_loss"] - training["validation_loss"]) if training else 0


def spread(values, digits):
    return f"{statistics.mean(values):z.{digits}f} ± {(max(values) - min(values)) / 2:.{digits}f}"


SCORES = {  # name: how to read it from a run, and its digits
    "ablation": {"gain": (gain, 1), "validation AUC at 30": (lambda run: run["validation"]["auc"]["30"], 3)},
    "models": {
        "gain": (gain, 1),
        **{f"test AUC at {key}": (lambda run, key=key: run["auc"][key], 3) for key in ("30", "100")},
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=VARIANTS)
    parser.add_argument("markets", nargs="+", help="NAME=FILE, or synthetic")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()

    variants, seeds = VARIANTS[args.table], range(args.seeds)
    files = dict(market.partition("=")[::2] for market in args.markets)
    for name, file in files.items():
        market = leadline.read(file) if file else synthetic_market(200_000)
        for settings in variants.values():
            for seed in seeds:
                folder = folder_of(args.out, name, settings, seed)
                if not (folder / "metrics.json").exists():
                    leadline.train(market, folder, seed=seed, device=args.device, resume=True, settings=settings)

    print(f"| | Score | {' | '.join(files)} |")
    for label, settings in variants.items():
        paths = [[folder_of(args.out, name, settings, seed) / "metrics.json" for seed in seeds] for name in files]
        markets = [[json.loads(path.read_text()) for path in seed_paths] for seed_paths in paths]
        for row, (score, (read, digits)) in enumerate(SCORES[args.table].items()):
            cells = (spread([read(run) for run in runs], digits) for runs in markets)
            print(f"| {'' if row else label} | {score} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
