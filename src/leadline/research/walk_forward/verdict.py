"""From the folds' results to a validation's statistics and its verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self, cast

import numpy as np
import pyarrow.compute as pc
from scipy.signal import lfilter

from leadline.data.market import NANO, Ints, Market
from leadline.features.splits import describe_span
from leadline.forecast.passages import tuning_in
from leadline.report.formatting import money, rounded_down
from leadline.research import statistics
from leadline.research.experiment import Experiment
from leadline.research.request import ResearchRequest
from leadline.research.statistics import mean_net_pnl, t_statistic
from leadline.research.walk_forward.folds import Fold, first_test_event, make_folds
from leadline.research.walk_forward.jobs import Candidate, FoldResult
from leadline.runs import schemas
from leadline.trading.contract import Float64Array
from leadline.trading.metrics import EquityCurve, return_metrics
from leadline.trading.simulator.structs import LIQUIDITY
from leadline.trading.verdict import (
    MIN_ROUND_TRIPS,
    NO_COSTS,
    TOO_FEW_LOSSES,
    break_even,
    independent_samples,
    without_fee_of,
    without_fees,
)

MIN_SAMPLES = 100
CONFIDENCE = 0.95
_REGIME_WINDOW_SAMPLES = 60
_TREND_THRESHOLD = 0.5  # in standard deviations of a random walk's mean move
_HOUR_NS = 3600 * NANO
_MAX_HOURLY_ROWS = 8  # with more, hours are grouped in threes


@dataclass(frozen=True)
class Walk:
    """One market's folds, and their results once they have run."""

    market: Market
    candidate: Candidate
    folds: Sequence[Fold]

    @classmethod
    def planned(cls, market: Market, experiment: Experiment, request: ResearchRequest) -> Self:
        experiment, market = experiment.with_read_settings(market), request.prepare_market(market)
        config, learns = experiment.config, experiment.uses_earlier_data
        test_start = first_test_event(market.ts, config.split, tuning_in(market, config.tuned), learns=learns)
        folds = make_folds(market.ts, test_start, config.walk.folds, config.walk, learns=learns)
        experiment = experiment.with_horizons_for([(market, folds[0].embargo_start)])
        return cls(market, Candidate(experiment, experiment.seeds(config.walk.seeds)), folds)


def pnl_statistics(
    ts: Ints, by_seed: Float64Array, equity: float, first_ts: int, experiment: Experiment, choices: int
) -> schemas.PnlStatistics:
    """`choices` counts what was chosen among here, such as a sweep's settings. They count as independent trials."""
    tuned, others = experiment.config.tuned, experiment.config.walk.tried + choices - 1
    trials = (tuned.trials or 1) + others
    correlation = statistics.diluted_correlation(tuned.correlation or 0, tuned.trials or 1, others)
    among_seeds = statistics.overfitting_probability(list(map(statistics.block_sums, by_seed)))
    return {
        **_sample_metrics(ts, by_seed, equity, first_ts),
        "max_drawdown": fmean(map(_max_drawdown, by_seed)),
        "t_statistic": t_statistic(by_seed),
        "independent_samples": round(fmean(map(independent_samples, by_seed))),
        "trials": trials,
        "trial_correlation": correlation,
        "luckiest_t_statistic": statistics.expected_max_sharpe(trials, correlation),
        **statistics.deflate(by_seed, trials, correlation),
        "overfitting": tuned.overfitting if tuned.trials else among_seeds,
        "overfitting_among": "trials" if tuned.trials else "seeds",
        "tuned_until": tuned.until,
    }


def validation_metrics(part: Walk, instruments: int = 1) -> schemas.ValidationMetrics:
    """The headline figures are means over the seeds, since no seed could have been chosen beforehand.

    Among several instruments some look good by luck, so each counts as a trial of the others' verdicts.
    """
    market, candidate, folds = part.market, part.candidate, part.folds
    experiment, results = candidate.experiment, candidate.ordered_results
    walk, first, choices = experiment.config.walk, results[0].metrics, instruments * experiment.settings_swept
    ts, by_seed = candidate.sample_times(), candidate.pnl_by_seed()
    metrics: schemas.OutOfSampleMetrics = {
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "subject": experiment.name,
        "strategy": experiment.strategy,
        "strategy_sha256": (sha256 := experiment.strategy_sha256),
        "strategy_params": experiment.backtest_config().strategy.model_dump(exclude={"name"}) if sha256 else None,
        **describe_span(market.ts, [slice(folds[0].test_start, folds[-1].stop)]),
        "costs": first["costs"],
        "equity": first["equity"],
        "sample": first["sample"],
        "walk": {"window": walk.window, "warm": walk.warm} if experiment.uses_earlier_data else None,
        **totals_of(results, len(candidate.seeds)),
        **pnl_statistics(ts, by_seed, first["equity"], market.ts[folds[0].test_start], experiment, choices),
        "break_even": break_even_of(results),
        "folds": [_fold_metrics(market, fold, candidate.of_fold(fold.number)) for fold in folds],
        "seeds": [
            seed_metrics(candidate.of_seed(seed), seed, pnl) for seed, pnl in zip(candidate.seeds, by_seed, strict=True)
        ],
        "regimes": by_regime(market, ts, by_seed),
        "notices": candidate.notices(),
    }
    return judged(metrics, experiment, by_seed, results)


def judged(
    metrics: schemas.OutOfSampleMetrics, experiment: Experiment, by_seed: Float64Array, results: Sequence[FoldResult]
) -> schemas.ValidationMetrics:
    if metrics["net_pnl"] > 0 and (round_trips := metrics["round_trips"]) < MIN_ROUND_TRIPS:
        metrics["notices"].append(f"The profit rests on {round_trips:.0f} round trips, which is few to judge by.")
    too_few_losses = statistics.has_too_few_losses(by_seed)
    costs, volume = experiment.config.costs, dict.fromkeys(LIQUIDITY, 0.0)
    for fills in filter(None, (result.fills for result in results)):
        for kind in volume:
            volume[kind] += pc.sum(fills["qty"].filter(pc.equal(fills["liquidity"], kind)), min_count=0).as_py()
    result = with_verdict(
        metrics, states_a_fee=costs.states_a_fee, unpriced=costs.unpriced(volume), too_few_losses=too_few_losses
    )
    if experiment.has_table and result["net_pnl"] > 0:
        result["summary"] += " That holds only if the forecasts' model learned from none of these events."
    return result


def with_verdict(
    metrics: schemas.OutOfSampleMetrics,
    *,
    states_a_fee: bool,
    unpriced: str | None = None,
    too_few_losses: bool = False,
) -> schemas.ValidationMetrics:
    net_pnl, probability = metrics["net_pnl"], metrics["deflated_sharpe"] or 0
    result = f"{'made' if net_pnl >= 0 else 'lost'} {money(abs(net_pnl))} out of sample"
    if not metrics["fills"]:
        result = "never traded"
    deflated = f"a deflated Sharpe probability of {rounded_down(probability)}"
    if metrics["trials"] > 1:
        deflated += f" after {metrics['trials']:,} trials"
    if metrics["samples"] < MIN_SAMPLES:
        verdict, why = "too little data", f", over {metrics['samples']} periods of P&L. A verdict needs {MIN_SAMPLES}"
    elif metrics["fills"] and not states_a_fee:
        verdict, why = NO_COSTS, f" before fees, with {deflated}. {without_fees(metrics['break_even'])}"
    elif net_pnl <= 0:
        verdict, why = "no edge", ""
    elif too_few_losses:
        verdict, why = "too little data", f", with {TOO_FEW_LOSSES}"
    elif probability < CONFIDENCE:
        verdict, why = "no edge", f", which may well be luck: it has {deflated}, and an edge needs {CONFIDENCE}"
    elif unpriced:
        verdict, why = NO_COSTS, f", {without_fee_of(unpriced)}"
    else:
        verdict, why = "edge", f", with {deflated}"
    subject = f"on synthetic data, {metrics['subject']}" if metrics["synthetic"] else metrics["subject"]
    return {
        "verdict": verdict,
        "summary": f"{verdict.capitalize()}: {subject} {result}{why}.",
        **metrics,
        "instruments": None,
    }


def by_regime(market: Market, ts: Ints, by_seed: Float64Array) -> dict[str, list[schemas.RegimeMetrics]]:
    """Splits the P&L by time of day, and by running means of the mid's moves over earlier samples alone."""
    events = np.searchsorted(market.ts, ts, "right") - 1
    segments, mids = np.searchsorted(market.segment_starts, events, "right"), market.mid_half_ticks(events)
    moves = np.diff(mids, prepend=mids[0]) * (np.diff(segments, prepend=segments[0]) == 0).astype(np.float64)
    decay, ones = 1 - 1 / _REGIME_WINDOW_SAMPLES, np.ones(len(ts))
    total, squares, weight = (lfilter([0, 1], [1, -decay], series) for series in (moves, moves**2, ones))
    squared_weight = lfilter([0, 1], [1, -(decay**2)], ones)
    variance = squares / np.maximum(weight, 1)
    trend = np.sign(total) * (np.abs(total) > _TREND_THRESHOLD * np.sqrt(variance * squared_weight))
    terciles = np.searchsorted(np.quantile(variance, [1 / 3, 2 / 3]), variance)

    hours = (ts - 1) // _HOUR_NS % 24  # a sample's time is the end of its interval
    span = 3 if len(np.unique(hours)) > _MAX_HOURLY_ROWS else 1
    times = [f"{hour:02}:00 to {hour + span:02}:00" for hour in range(0, 24, span)]
    return {
        "volatility": _regime_rows(("low", "middle", "high"), terciles, by_seed),
        "trend": _regime_rows(("falling", "sideways", "rising"), trend.astype(np.int64) + 1, by_seed),
        "time_of_day": _regime_rows(times, hours // span, by_seed),
    }


def _regime_rows(names: Sequence[str], regimes: Ints, by_seed: Float64Array) -> list[schemas.RegimeMetrics]:
    groups = {name: np.atleast_2d(by_seed)[:, regimes == index] for index, name in enumerate(names)}
    return [
        {"regime": name, "samples": pnl.shape[1], "net_pnl": mean_net_pnl(pnl), "t_statistic": t_statistic(pnl)}
        for name, pnl in groups.items()
        if pnl.size
    ]


def _sample_metrics(ts: Ints, by_seed: Float64Array, equity: float, first_ts: int) -> schemas.SampleMetrics:
    mean, *seeds = (
        return_metrics(EquityCurve(ts, np.cumsum(pnl), np.zeros(0, np.int64), 0, 0, {}), equity, first_ts)
        for pnl in (by_seed.mean(0), *by_seed)
    )
    return {
        "samples": mean["samples"],
        "sharpe": None if mean["sharpe"] is None else fmean(seed["sharpe"] or 0 for seed in seeds),
        "annual_sharpe": None if mean["annual_sharpe"] is None else fmean(seed["annual_sharpe"] or 0 for seed in seeds),
        "net_pnl_interval": mean["net_pnl_interval"],
    }


def break_even_of(results: Sequence[FoldResult]) -> schemas.BreakEven | None:
    quantity = turnover = 0.0
    for result in results:
        if result.fills is not None:
            costs, (qty, price) = result.metrics["costs"], (result.fills[name].to_numpy() for name in ("qty", "price"))
            worth = 1 / price if costs.get("contract") == "inverse" else np.abs(price)
            quantity += float(qty.sum())
            turnover += float(qty @ worth) * cast(float, costs["multiplier"])
    return break_even(sum(result.metrics["net_pnl"] + result.metrics["fees"] for result in results), quantity, turnover)


def totals_of(results: Sequence[FoldResult], num_seeds: int) -> schemas.Totals:
    def per_seed(values: Iterable[float]) -> float:
        return round(sum(values) / num_seeds, 9)

    jobs = [result.metrics for result in results]
    names = [name for name in jobs[0]["baselines"] if all(name in job["baselines"] for job in jobs)]
    return {
        "net_pnl": per_seed(job["net_pnl"] for job in jobs),
        "fees": per_seed(job["fees"] for job in jobs),
        "funding": per_seed(job.get("funding", 0) for job in jobs),
        "fills": per_seed(job["fills"] for job in jobs),
        "round_trips": per_seed(job["round_trips"] for job in jobs),
        "baselines": {name: {"net_pnl": per_seed(job["baselines"][name]["net_pnl"] for job in jobs)} for name in names},
    }


def _fold_metrics(market: Market, fold: Fold, results: Sequence[FoldResult]) -> schemas.FoldMetrics:
    by_seed = np.stack([result.pnl for result in results])
    return {
        "fold": fold.number,
        **fold.spans(market.ts),
        **totals_of(results, len(results)),
        "net_pnl_by_seed": [result.metrics["net_pnl"] for result in results],
        "samples": by_seed.shape[1],
        "t_statistic": t_statistic(by_seed),
        "auc": _mean_auc([result.metrics.get("auc", {}) for result in results]),
        "logistic_auc": _mean_auc([result.metrics.get("logistic_auc", {}) for result in results]),
        "sweeps": [result.metrics["sweep"] for result in results if "sweep" in result.metrics],
    }


def seed_metrics(results: Sequence[FoldResult], seed: int, pnl: Float64Array) -> schemas.SeedMetrics:
    return {"seed": seed, **totals_of(results, 1), "t_statistic": t_statistic(pnl), "max_drawdown": _max_drawdown(pnl)}


def _mean_auc(seeds: Sequence[schemas.AucByHorizon]) -> schemas.AucByHorizon | None:
    by_horizon = {horizon: np.array([seed[horizon] for seed in seeds]) for horizon in seeds[0]}
    return {horizon: None if aucs[0] is None else float(aucs.mean()) for horizon, aucs in by_horizon.items()} or None


def _max_drawdown(pnl: Float64Array) -> float:
    profit = np.cumsum(np.append(0, pnl))
    return round(float((np.maximum.accumulate(profit) - profit).max()), 9)
