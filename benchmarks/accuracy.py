"""The accuracy tables. A market is NAME=FILE, or NAME=FILE@5,20,60 with its horizons.

    python benchmarks/accuracy.py models SYM0=SYM0.parquet@5,20,60 AIG=aig.parquet@30,100,300
    python benchmarks/accuracy.py ablation ...   # reads the validation parts alone
    python benchmarks/accuracy.py pooled ... --left-out SYM0

Each run's scores are kept under --out, so the job can be stopped and started again.
"""

import argparse
import json
import os
import statistics
import time
import warnings
from pathlib import Path

import loky

import leadline
from leadline.runtime.messages import silenced

MODELS = "ssm-cfc", "ssm", "cfc", "gru", "tft", "deeplob", "tlob", "lightgbm", "logistic"
CONTROLLERS = "uncertainty", "balance", "smoothness", "routing"
PLAIN = {"model.auxiliary": False}
FIRST_FEATURES = {"model.feature_version": 1, "model.size_head": False}
ABLATION = {
    "every part": {},
    "no mean with the mirror image": {"model.mirror": False},
    "no embedding": {"model.embedding": 0},
    "no skip": {"model.skip": False},
    "no size head": {"model.size_head": False},
    "no size head, features of version 1": FIRST_FEATURES,
    "no auxiliary heads": PLAIN,
    "with the attention pool": {"model.pool": True},
    "no auxiliary heads, and 24 passes": {**PLAIN, "train.epochs": 24},
    **{f"no auxiliary heads, with `{name}`": {**PLAIN, f"controllers.{name}": True} for name in CONTROLLERS},
    "the wide network": {
        **{"model.mirror": False, "model.embedding": 0, "model.skip": False, "model.pool": True, "train.epochs": 24},
        **{"model.width": 128, "model.cell": 128, "model.head": 64, **FIRST_FEATURES, **PLAIN},
    },
}
SCORES = {"AUC": "auc", "late AUC": "auc_late", "rank IC": "ic", "late IC": "ic_late"}


def run(path, specs, settings, seed, device, left_out=None):
    """Trains on the markets and writes the scores, with those on a market that is left out."""

    def read(spec):
        name, _, file = spec.partition("@")[0].partition("=")
        return leadline.read(file, default_symbol=name)

    with silenced(), warnings.catch_warnings(action="ignore"):
        markets, start = list(map(read, specs)), time.perf_counter()
        options = {"horizons": specs[0].partition("@")[2] or None, "seed": seed, "device": device, "settings": settings}
        model = leadline.train(markets if markets[1:] else markets[0], **options)
        metrics = model.metrics | {"seconds": time.perf_counter() - start}
        metrics["left_out"] = left_out and model.evaluate(read(left_out))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(metrics))


def results(args, jobs):
    """Returns each job's metrics for each seed. A job is (markets, settings, a market that is left out)."""
    paths = {}
    env = {"OMP_NUM_THREADS": str(max(os.cpu_count() // args.workers, 1)), "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    with loky.ProcessPoolExecutor(args.workers, env=env) as pool:
        running = []
        for key, (specs, settings, left_out) in jobs.items():
            changes = [f"{name}={value}" for name, value in settings.items() if value != MODELS[0]]
            folder = args.out / "+".join(map(name_of, specs)) / ("+".join(changes) or "default")
            paths[key] = [folder / f"{seed}.json" for seed in range(args.seeds)]
            missing = [(seed, path) for seed, path in enumerate(paths[key]) if not path.exists()]
            running += [pool.submit(run, path, specs, settings, seed, args.device, left_out) for seed, path in missing]
        for future in running:
            future.result()
    return {key: [json.loads(path.read_text()) for path in own] for key, own in paths.items()}


def name_of(spec):
    return spec.partition("=")[0]


def mean(runs, score):
    return statistics.mean(value for scores in runs for value in scores[score].values())


def by_horizon(runs, score="auc"):
    return " / ".join(short(statistics.mean(scores[score][key] for scores in runs)) for key in runs[0][score])


def short(value, digits=3):
    return f"{value:.{digits}f}".replace("0.", ".", 1)


def print_table(header, rows):
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def models_table(args):
    runs = results(args, {(m, spec): ([spec], {"model.name": m}, None) for m in args.models for spec in args.markets})

    def row(label, markets):
        means = [short(statistics.mean(mean(own, score) for own in markets)) for score in SCORES.values()]
        return label, *map(by_horizon, markets), *means

    rows = [row(f"`{model}`", [runs[model, spec] for spec in args.markets]) for model in args.models]
    baselines = [[own["baselines"]["lightgbm"] for own in runs[args.models[0], spec]] for spec in args.markets]
    print_table(["Model", *map(name_of, args.markets), *SCORES], [*rows, row("the LightGBM baseline", baselines)])


def ablation_table(args):
    settings = {label: {"model.auxiliary": True} | changes for label, changes in ABLATION.items()}
    jobs = {(label, spec): ([spec], settings[label], None) for label in ABLATION for spec in args.markets}
    runs, rows = results(args, jobs), []
    for label in ABLATION:
        aucs = [mean([own["validation"] for own in runs[label, spec]], "auc") for spec in args.markets]
        rows.append((label, *map(short, aucs), short(statistics.mean(aucs), 4)))
    print_table(["Variant", *map(name_of, args.markets), "Mean"], rows)


def pooled_table(args):
    left_out = [spec for spec in args.markets if name_of(spec) in args.left_out]
    jobs = {"all": (args.markets, {}, None)}
    jobs |= {("without", spec): ([other for other in args.markets if other != spec], {}, spec) for spec in left_out}
    runs, rows = results(args, jobs), []
    cut = {"split.test_from": runs["all"][0]["start"]}  # so that each is scored on the same events
    runs |= results(
        args,
        {(m, spec): ([spec], {"model.name": m, **cut}, None) for spec in args.markets for m in (MODELS[0], "logistic")},
    )
    for spec in args.markets:
        together = [own["instruments"][name_of(spec)] for own in runs["all"]]
        unseen = by_horizon([own["left_out"] for own in runs["without", spec]]) if spec in left_out else ""
        alone = by_horizon(runs["logistic", spec]), by_horizon(runs[MODELS[0], spec])
        rows.append((name_of(spec), *alone, by_horizon(together), unseen))
    print_table(["Instrument", "Its own logistic", "Its own model", "One model for all", "One for the others"], rows)


def main():
    tables = {"models": models_table, "ablation": ablation_table, "pooled": pooled_table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("markets", nargs="+")
    parser.add_argument("--models", type=lambda text: text.split(","), default=MODELS)
    parser.add_argument("--left-out", type=lambda text: text.split(","), default=[])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()
    tables[args.table](args)


if __name__ == "__main__":
    main()
