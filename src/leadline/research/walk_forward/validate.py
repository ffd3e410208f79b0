"""A walk-forward validation from start to end: its jobs, the metrics over all folds and seeds, and the verdict."""

import json
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from scipy.signal import lfilter

from leadline.data.market import NANO, Ints, Market
from leadline.features.splits import describe_span
from leadline.forecast.passages import tuning_in
from leadline.report.formatting import money
from leadline.report.research import validation_report
from leadline.research import statistics
from leadline.research.experiment import SPACE_PREFIX
from leadline.research.request import ResearchRequest, fingerprint, require_same_fingerprint
from leadline.research.statistics import mean_net_pnl, t_statistic
from leadline.research.walk_forward.folds import Fold, first_test_event, make_folds
from leadline.research.walk_forward.jobs import Candidate, FoldResult, FoldRunner, JobCache
from leadline.runs import schemas
from leadline.runs.folder import RunFolder
from leadline.runs.settings import toml_text
from leadline.runtime.files import atomic_write, parsing, write_text
from leadline.runtime.messages import LeadlineError, note, progress, warn_all
from leadline.trading.contract import Float64Array
from leadline.trading.metrics import EquityCurve, return_metrics
from leadline.trading.verdict import (
    MIN_ROUND_TRIPS,
    NO_COSTS,
    TOO_FEW_LOSSES,
    break_even,
    independent_samples,
    without_fees,
)

MIN_SAMPLES = 100
CONFIDENCE = 0.95
_REGIME_WINDOW_SAMPLES = 60
_TREND_THRESHOLD = 0.5  # in standard deviations of a random walk's mean move
_HOUR_NS = 3600 * NANO
_MAX_HOURLY_ROWS = 8  # with more, hours are grouped in threes
_CHART_POINTS = 2000


def run_validation(market: Market, request: ResearchRequest) -> schemas.ValidationMetrics:
    """Validates, warns of the notices, and saves the result. Nothing is written until a job has finished."""
    experiment, folder = request.experiment.with_read_settings(market), request.folder
    market, config = request.prepare_market(market), experiment.config
    test_start = first_test_event(market.ts, config.split, tuning_in(market, config.tuned), learns=experiment.learns)
    folds = make_folds(market.ts, test_start, config.walk.folds, config.walk, learns=experiment.learns)
    candidate = Candidate(experiment, experiment.seeds(config.walk.seeds))
    request.warn_of_unused("tune.", SPACE_PREFIX)

    with request.output.locked(market.sources):
        if folder and request.resume and folder.manifest.exists():
            current = fingerprint(market, experiment)
            with parsing(folder.manifest):
                require_same_fingerprint(str(folder.path), folder.read_manifest(), current, ("tune.",))
            if folder.metrics.exists():
                note(f"{folder.path} is already finished.")
                return cast(schemas.ValidationMetrics, folder.read_metrics())
        elif folder:
            folder.start(request.kind, fingerprint(market, experiment), toml_text(experiment.settings_to_store))
        _run_folds(market, candidate, folds, request)
        metrics = _validation_metrics(market, candidate, folds)
        metrics["notices"] += request.notices
        if folder:
            _save(folder, candidate, metrics)
    warn_all(metrics["notices"])
    return metrics


def _run_folds(market: Market, candidate: Candidate, folds: Sequence[Fold], request: ResearchRequest) -> None:
    experiment, total = candidate.experiment, len(folds) * len(candidate.seeds)
    seeds = f" and {len(candidate.seeds)} seeds" if len(candidate.seeds) > 1 else ""
    note(f"{market.symbol}: validating {experiment.name} over {len(folds)} fold{'s' if folds[1:] else ''}{seeds}.")
    with (
        request.advising_resume(lambda: bool(request.folder and candidate.results)),
        request.executor.open(market) as executor,
        progress("Validating", total, quiet=not experiment.learns) as show,
    ):
        cache = JobCache(request.folder)
        runner = FoldRunner(folds, executor, cache, detailed=True, progress=lambda n: show(n, f"{n} of {total} jobs"))
        for stage in runner.stages(sequential=experiment.config.walk.warm):
            for _ in runner.run([candidate], stage):
                if candidate.failure:
                    raise LeadlineError(candidate.failure)


def _validation_metrics(market: Market, candidate: Candidate, folds: Sequence[Fold]) -> schemas.ValidationMetrics:
    """The headline figures are means over the seeds, since no seed could have been chosen beforehand."""
    experiment, results = candidate.experiment, candidate.ordered_results
    walk, tuned, first = experiment.config.walk, experiment.config.tuned, results[0].metrics
    ts, by_seed = candidate.sample_times(), candidate.pnl_by_seed()
    trials = (tuned.trials or 1) + walk.tried
    correlation = statistics.diluted_correlation(tuned.correlation or 0, tuned.trials or 1, walk.tried)
    among_seeds = statistics.overfitting_probability(list(map(statistics.block_sums, by_seed)))
    metrics: schemas.OutOfSampleMetrics = {
        "symbol": market.symbol,
        "kind": market.kind,
        "synthetic": market.synthetic,
        "subject": experiment.name,
        "strategy": experiment.strategy,
        **describe_span(market.ts, [slice(folds[0].test_start, folds[-1].stop)]),
        "costs": first["costs"],
        "equity": first["equity"],
        "sample": first["sample"],
        "walk": {"window": walk.window, "warm": walk.warm} if experiment.learns else None,
        **_totals(results, len(candidate.seeds)),
        **_sample_metrics(ts, by_seed, first["equity"], market.ts[folds[0].test_start]),
        "max_drawdown": fmean(map(_max_drawdown, by_seed)),
        "t_statistic": t_statistic(by_seed),
        "independent_samples": round(fmean(map(independent_samples, by_seed))),
        "trials": trials,
        "trial_correlation": correlation,
        "luckiest_t_statistic": statistics.expected_max_sharpe(trials, correlation),
        **statistics.deflate(by_seed, trials, correlation),
        "overfitting": tuned.overfitting if tuned.trials else among_seeds,
        "overfitting_among": "trials" if tuned.trials else "seeds",
        "break_even": _break_even(results),
        "tuned_until": tuned.until,
        "folds": [_fold_metrics(market, fold, candidate.of_fold(fold.number)) for fold in folds],
        "seeds": [_seed_metrics(candidate, seed, pnl) for seed, pnl in zip(candidate.seeds, by_seed, strict=True)],
        "regimes": by_regime(market, ts, by_seed),
        "notices": candidate.notices(),
    }
    if metrics["net_pnl"] > 0 and (round_trips := metrics["round_trips"]) < MIN_ROUND_TRIPS:
        metrics["notices"].append(f"The profit rests on {round_trips:.0f} round trips, which is few to judge by.")
    too_few_losses = statistics.has_too_few_losses(by_seed)
    return with_verdict(metrics, states_a_fee=experiment.config.costs.states_a_fee, too_few_losses=too_few_losses)


def with_verdict(
    metrics: schemas.OutOfSampleMetrics, *, states_a_fee: bool, too_few_losses: bool = False
) -> schemas.ValidationMetrics:
    net_pnl, probability = metrics["net_pnl"], metrics["deflated_sharpe"] or 0
    result = f"{'made' if net_pnl >= 0 else 'lost'} {money(abs(net_pnl))} out of sample"
    if not metrics["fills"]:
        result = "never traded"
    # Rounded down, so that a near miss never reads as 0.950.
    deflated = f"a deflated Sharpe probability of {int(1000 * probability) / 1000:.3f}"
    if metrics["trials"] > 1:
        deflated += f" after {metrics['trials']:,} trials"
    if metrics["samples"] < MIN_SAMPLES:
        verdict, why = "too little data", f", over {metrics['samples']} return samples. A verdict needs {MIN_SAMPLES}"
    elif metrics["fills"] and not states_a_fee:
        verdict, why = NO_COSTS, f" before fees, with {deflated}. {without_fees(metrics['break_even'])}"
    elif net_pnl <= 0:
        verdict, why = "no edge", ""
    elif too_few_losses:
        verdict, why = "too little data", f", with {TOO_FEW_LOSSES}"
    elif probability < CONFIDENCE:
        verdict, why = "no edge", f", which may well be luck: it has {deflated}, and an edge needs {CONFIDENCE}"
    else:
        verdict, why = "edge", f", with {deflated}"
    subject = f"on synthetic data, {metrics['subject']}" if metrics["synthetic"] else metrics["subject"]
    return {"verdict": verdict, "summary": f"{verdict.capitalize()}: {subject} {result}{why}.", **metrics}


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


def _break_even(results: Sequence[FoldResult]) -> schemas.BreakEven | None:
    fills = pa.concat_tables(result.fills for result in results if result.fills is not None)
    qty, price = (fills[name].to_numpy() for name in ("qty", "price"))
    gross_pnl = sum(result.metrics["net_pnl"] + result.metrics["fees"] for result in results)
    costs = results[0].metrics["costs"]
    worth = 1 / price if costs.get("contract") == "inverse" else np.abs(price)
    return break_even(gross_pnl, float(qty.sum()), float(qty @ worth) * cast(float, costs["multiplier"]))


def _totals(results: Sequence[FoldResult], num_seeds: int) -> schemas.Totals:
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
        **_totals(results, len(results)),
        "net_pnl_by_seed": [result.metrics["net_pnl"] for result in results],
        "samples": by_seed.shape[1],
        "t_statistic": t_statistic(by_seed),
        "auc": _mean_auc([result.metrics.get("auc", {}) for result in results]),
        "logistic_auc": _mean_auc([result.metrics.get("logistic_auc", {}) for result in results]),
    }


def _seed_metrics(candidate: Candidate, seed: int, pnl: Float64Array) -> schemas.SeedMetrics:
    totals = _totals(candidate.of_seed(seed), 1)
    return {"seed": seed, **totals, "t_statistic": t_statistic(pnl), "max_drawdown": _max_drawdown(pnl)}


def _mean_auc(seeds: Sequence[schemas.AucByHorizon]) -> schemas.AucByHorizon | None:
    by_horizon = {horizon: np.array([seed[horizon] for seed in seeds]) for horizon in seeds[0]}
    return {horizon: None if aucs[0] is None else float(aucs.mean()) for horizon, aucs in by_horizon.items()} or None


def _max_drawdown(pnl: Float64Array) -> float:
    profit = np.cumsum(np.append(0, pnl))
    return round(float((np.maximum.accumulate(profit) - profit).max()), 9)


def _save(folder: RunFolder, candidate: Candidate, metrics: schemas.ValidationMetrics) -> None:
    ts, profits = candidate.sample_times(), candidate.pnl_by_seed().cumsum(1)
    equity = {
        "ts": ts,
        "fold": np.concatenate([np.full(fold["samples"], fold["fold"]) for fold in metrics["folds"]]),
        "equity": metrics["equity"] + profits.mean(0),
        **{f"equity_seed_{seed}": metrics["equity"] + profits[row] for row, seed in enumerate(candidate.seeds)},
    }
    fills = []
    for (fold, seed), result in sorted(candidate.results.items()):
        if result.fills is not None:
            with_fold = result.fills.append_column("fold", [np.full(len(result.fills), fold)])
            fills.append(with_fold.append_column("seed", [np.full(len(result.fills), seed)]))
    for path, table in (folder.equity, pa.table(equity)), (folder.fills, pa.concat_tables(fills)):
        with atomic_write(path) as file:
            pyarrow.parquet.write_table(table, file)
    points = np.unique(np.linspace(0, len(ts) - 1, _CHART_POINTS).astype(np.int64))
    charts = schemas.ValidationCharts(ms=(ts[points] // 10**6).tolist(), profits=profits[:, points].round(9).tolist())
    write_text(folder.charts, json.dumps(charts))
    folder.finish(validation_report(metrics, charts), metrics)
    JobCache(folder).clear()
