"""From a finished walk to its metrics and its verdict."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from leadline.data.market import Ints, Market
from leadline.features.splits import describe_span
from leadline.report.numbers import money
from leadline.research import statistics
from leadline.research.jobs import FoldResult
from leadline.research.walk_forward.folds import Fold
from leadline.research.walk_forward.regimes import by_regime
from leadline.research.walk_forward.walk import Candidate
from leadline.trading.contract import Reals
from leadline.trading.equity_curve import EquityCurve
from leadline.trading.metrics import MIN_ROUND_TRIPS, return_metrics

MIN_SAMPLES = 100
CONFIDENCE = 0.95
_ADDED_UP = "net_pnl", "fees", "fills", "round_trips"


def sample_times(walker: Candidate) -> Ints:
    return np.concatenate([own.ts for own in walker.in_order[:: len(walker.seeds)]])


def describe(market: Market, walker: Candidate, folds: Sequence[Fold]) -> dict[str, Any]:
    """The headline figures are means over the seeds, since no seed could have been chosen beforehand."""
    subject, results, count = walker.subject, walker.in_order, len(walker.seeds)
    config, ts, by_seed, first = subject.config, sample_times(walker), walker.changes(), results[0].facts
    trials = (config.tuned.trials or 1) + config.walk.tried
    correlation = statistics.diluted(config.tuned.correlation or 0, config.tuned.trials or 1, config.walk.tried)
    among_seeds = statistics.overfitting(list(map(statistics.block_sums, by_seed)))
    metrics = {
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "subject": subject.name,
        "strategy": subject.strategy,
        **describe_span(market.ts, [slice(folds[0].test_start, folds[-1].stop)]),
        **{name: first[name] for name in ("costs", "equity", "sample")},
        "walk": None if subject.kind == "script" else {"window": config.walk.window, "warm": config.walk.warm},
        **_totals(results, count),
        **_returns(ts, by_seed, first["equity"], market.ts[folds[0].test_start]),
        "max_drawdown": fmean(map(_drawdown, by_seed)),
        "t_statistic": statistics.t_statistic(by_seed),
        "independent_samples": round(fmean(map(statistics.independent_samples, by_seed))),
        "trials": trials,
        "trial_correlation": correlation,
        "luckiest_t_statistic": statistics.luckiest(trials, correlation),
        **statistics.deflation(by_seed, trials, correlation),
        "overfitting": config.tuned.overfitting if config.tuned.trials else among_seeds,
        "overfitting_among": "trials" if config.tuned.trials else "seeds",
        "tuned_until": config.tuned.until,
        "folds": [_fold(market, fold, results[count * row : count * (row + 1)]) for row, fold in enumerate(folds)],
        "seeds": [
            {"seed": seed, **_totals(results[row::count], 1), "t_statistic": statistics.t_statistic(by_seed[row])}
            | {"max_drawdown": _drawdown(by_seed[row])}
            for row, seed in enumerate(walker.seeds)
        ],
        "regimes": by_regime(market, ts, by_seed),
        "notices": notices_of(walker),
    }
    return judge(metrics) | metrics | {"notices": metrics["notices"] + _cautions(metrics)}


def judge(metrics: Mapping[str, Any]) -> dict[str, str]:
    net, probability, trials = metrics["net_pnl"], metrics["deflated_sharpe"], metrics["trials"]
    made = f"{'made' if net >= 0 else 'lost'} {money(abs(net))} out of sample" if metrics["fills"] else "never traded"
    # Rounded down, so that a near miss never reads as 0.950.
    deflated = f"a deflated Sharpe probability of {int(1000 * (probability or 0)) / 1000:.3f}"
    deflated += f" after {trials:,} trials" * (trials > 1)
    if metrics["samples"] < MIN_SAMPLES:
        verdict, reason = (
            "too little data",
            f"{made}, over {metrics['samples']} return samples. A verdict needs {MIN_SAMPLES}",
        )
    elif net <= 0:
        verdict, reason = "no edge", made
    elif (probability or 0) < CONFIDENCE:
        verdict, reason = (
            "no edge",
            f"{made}, which may well be luck: it has {deflated}, and an edge needs {CONFIDENCE}",
        )
    else:
        verdict, reason = "edge", f"{made}, with {deflated}"
    where = "on synthetic data, " * metrics["synthetic"]
    return {"verdict": verdict, "summary": f"{verdict.capitalize()}: {where}{metrics['subject']} {reason}."}


def notices_of(walker: Candidate) -> list[str]:
    """Those that differ only in their numbers are told once, by the first fold that had one."""
    alike: dict[str, list[tuple[int, str]]] = {}
    for (fold, _), result in sorted(walker.results.items()):
        for text in dict.fromkeys(result.facts["notices"]):
            alike.setdefault(re.sub(r"-?\d[\d,.:T-]*", "", text), []).append((fold, text))
    told = []
    for found in alike.values():
        (fold, text), others = found[0], len({own for own, _ in found}) - 1
        everywhere = [own for _, own in found] == [text] * len(walker.results)
        told.append(text if everywhere else f"Fold {fold}{f', and {others} more alike' * bool(others)}: {text}")
    return told


def _cautions(metrics: Mapping[str, Any]) -> list[str]:
    if metrics["net_pnl"] <= 0 or metrics["round_trips"] >= MIN_ROUND_TRIPS:
        return []
    return [f"The profit rests on {metrics['round_trips']:.0f} round trips, which is few to judge by."]


def _returns(ts: Ints, by_seed: Reals, equity: float, first_ts: int) -> dict[str, Any]:
    joint, *each = (
        return_metrics(EquityCurve(ts, np.cumsum(own), np.zeros(0, np.int64), 0, 0, {}), equity, first_ts)
        for own in (by_seed.mean(0), *by_seed)
    )
    ratios = {
        name: None if joint[name] is None else fmean(own[name] or 0 for own in each)
        for name in ("sharpe", "annual_sharpe")
    }
    return {"samples": joint["samples"], **ratios, "net_pnl_interval": joint["net_pnl_interval"]}


def _totals(results: Sequence[FoldResult], seeds: int) -> dict[str, Any]:
    def mean(values: list[float]) -> float:
        return round(sum(values) / seeds, 9)

    totals: dict[str, Any] = {name: mean([own.facts[name] for own in results]) for name in _ADDED_UP}
    beside = [own.facts["baselines"] for own in results]
    names = [name for name in beside[0] if all(name in own for own in beside)]
    return totals | {"baselines": {name: {"net_pnl": mean([own[name]["net_pnl"] for own in beside])} for name in names}}


def _fold(market: Market, fold: Fold, results: Sequence[FoldResult]) -> dict[str, Any]:
    by_seed = np.stack([own.changes for own in results])
    scores = {name: _mean_scores([own.facts.get(name) for own in results]) for name in ("auc", "logistic_auc")}
    return {
        "fold": fold.number,
        **fold.described(market.ts),
        **_totals(results, len(results)),
        "net_pnl_by_seed": [own.facts["net_pnl"] for own in results],
        "samples": by_seed.shape[1],
        "t_statistic": statistics.t_statistic(by_seed),
        **scores,
    }


def _mean_scores(seeds: Sequence[Any]) -> dict[str, float | None] | None:
    if seeds[0] is None:
        return None
    return {
        key: None if first is None else float(np.mean([own[key] for own in seeds])) for key, first in seeds[0].items()
    }


def _drawdown(changes: Reals) -> float:
    profit = np.cumsum(np.append(0, changes))
    return round(float((np.maximum.accumulate(profit) - profit).max()), 9)
