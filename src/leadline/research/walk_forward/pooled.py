"""Walking several instruments forward at the same times, with one forecaster for them all in each fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from leadline.data.market import Market, iso
from leadline.research.request import ResearchRequest
from leadline.research.walk_forward import jobs
from leadline.research.walk_forward.folds import Fold
from leadline.research.walk_forward.jobs import Candidate, FoldFailure, FoldJob, FoldResult, JobCache
from leadline.research.walk_forward.verdict import Walk
from leadline.runtime.messages import LeadlineError, note, progress

if TYPE_CHECKING:
    from leadline.forecast.forecaster import Forecaster


def planned(markets: Sequence[Market], request: ResearchRequest) -> list[Walk]:
    """The instrument with the most events sets the folds' times."""
    lead = Walk.planned(max(markets, key=len), request.experiment, request)
    markets = [
        lead.market if market.symbol == lead.market.symbol else request.prepare_market(market) for market in markets
    ]
    folds = [[_at_same_times(fold, lead.market, market) for fold in lead.folds] for market in markets]
    learning = [(market, own[0].embargo_start) for market, own in zip(markets, folds, strict=True)]
    shared = request.experiment.with_horizons_for(learning)
    experiments = [replace(shared, instrument=market.symbol).with_read_settings(market) for market in markets]
    return [
        Walk(market, Candidate(experiment, lead.candidate.seeds), own)
        for market, experiment, own in zip(markets, experiments, folds, strict=True)
    ]


def _at_same_times(fold: Fold, lead: Market, market: Market) -> Fold:
    def place(event: int) -> int:
        return (
            0 if event == 0 else len(market) if event == len(lead) else int(np.searchsorted(market.ts, lead.ts[event]))
        )

    own = Fold(fold.number, *map(place, (fold.start, fold.embargo_start, fold.test_start, fold.stop)))
    if own.stop - own.test_start < 2 or own.start == own.embargo_start:
        raise LeadlineError(
            f"{market.symbol} has too few events before or after {iso(lead.ts[fold.test_start])}, where fold "
            f"{fold.number} starts. Give instruments that cover the same period."
        )
    return own


@dataclass(frozen=True)
class PooledJob:
    """One fold and seed of every instrument. The first result holds what the next fold of a warm walk starts from."""

    parts: Sequence[FoldJob]

    def run(self, markets: Sequence[Market], device: str) -> list[FoldResult] | FoldFailure:
        first, config = self.parts[0], self.parts[0].experiment.config
        windows = [job.fold.events_of(market) for job, market in zip(self.parts, markets, strict=True)]
        embargo_ts = min(market.ts[job.fold.embargo_start] for job, market in zip(self.parts, markets, strict=True))
        split = {"split.validation": config.split.validation, "split.test_from": iso(embargo_ts)}

        @cache
        def model() -> "Forecaster":
            return jobs.train_fold_forecaster(windows, first, split, device)

        def trained(job: FoldJob, symbol: str) -> jobs.Trained:
            warm_start = model().warm_start() if config.walk.warm and job is first else None
            return [model()], jobs.auc_of(model().run.metrics["instruments"][symbol]), warm_start

        def trade_each() -> list[FoldResult]:
            return [
                jobs.trade(market, job, device, partial(trained, job, market.symbol))
                for job, market in zip(self.parts, windows, strict=True)
            ]

        return jobs.attempt(first, device, trade_each)


def run_folds(walks: Sequence[Walk], request: ResearchRequest) -> None:
    lead, finished = walks[0].candidate, JobCache(request.folder)
    numbers = range(len(walks[0].folds))
    total = len(numbers) * len(lead.seeds)
    note(f"Validating {lead.experiment.name} over {len(numbers)} folds, with one model for {len(walks):,} instruments.")
    with (
        request.advising_resume(lambda: bool(request.folder and lead.results)),
        request.executor.open([walk.market for walk in walks]) as executor,
        progress("Validating", total) as show,
    ):

        def keep(fold: int, seed: int, results: Sequence[FoldResult]) -> None:
            for walk, result in zip(walks, results, strict=True):
                walk.candidate.results[walk.folds[fold].number, seed] = result
            show(len(lead.results), f"{len(lead.results)} of {total} jobs")

        for stage in [[fold] for fold in numbers] if lead.experiment.config.walk.warm else [numbers]:
            missing = []
            for fold, seed in product(stage, lead.seeds):
                parts = [walk.candidate.job(walk.folds[fold], seed, detailed=True) for walk in walks]
                if len(results := list(filter(None, map(finished.get, parts)))) == len(parts):
                    keep(fold, seed, results)
                else:
                    missing.append((fold, seed, PooledJob(parts)))
            for index, outcome in executor.run(enumerate(job for _, _, job in missing)):
                fold, seed, job = missing[index]
                if not isinstance(outcome, list):
                    raise LeadlineError(f"Fold {fold + 1}, seed {seed}: {(outcome or jobs.KILLED).reason}")
                for part, result in zip(job.parts, outcome, strict=True):
                    finished.put(part, result)
                keep(fold, seed, outcome)
