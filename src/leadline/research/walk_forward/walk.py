"""Walking settings through the folds, over seeds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from leadline.research.executors import Workers
from leadline.research.experiment import SEEDS, Experiment
from leadline.research.jobs import FoldFailure, FoldJob, FoldOutcome, FoldResult
from leadline.research.walk_forward.folds import Fold
from leadline.research.walk_forward.job_cache import JobCache
from leadline.trading.contract import Reals


@dataclass(eq=False)
class Candidate:
    """One setting on its way."""

    subject: Experiment
    seeds: range
    results: dict[tuple[int, int], FoldResult] = field(default_factory=dict)  # by fold number and seed
    failure: FoldFailure | None = None

    def jobs(self, folds: Sequence[Fold], *, in_full: bool) -> Iterator[tuple[int, FoldJob]]:
        for fold in folds:
            for seed in self.seeds:
                before = self.results.get((fold.number - 1, seed))
                subject = self.subject.changed({SEEDS[self.subject.kind]: seed} if self.subject.is_random else {})
                yield seed, FoldJob(subject, fold, in_full, before.warm_start if before else None)

    @property
    def in_order(self) -> list[FoldResult]:
        """By fold, and within it by seed."""
        return [self.results[key] for key in sorted(self.results)]

    def changes(self) -> Reals:
        """[seeds, samples] over the folds so far."""
        results, count = self.in_order, len(self.seeds)
        return np.stack([np.concatenate([own.changes for own in results[row::count]]) for row in range(count)])


@dataclass(frozen=True)
class Walk:
    folds: Sequence[Fold]
    workers: Workers
    shelf: JobCache
    in_full: bool

    def stages(self, *, in_turn: bool) -> list[Sequence[Fold]]:
        """The folds that may run at once."""
        return [[fold] for fold in self.folds] if in_turn else [self.folds]

    def advance(
        self, walkers: Sequence[Candidate], folds: Sequence[Fold], on_job: Callable[[], None] = lambda: None
    ) -> Iterator[Candidate]:
        """Yields each walker once it has all its results of these folds, or a failure."""
        work = [(own, *pair) for own in walkers for pair in own.jobs(folds, in_full=self.in_full)]
        jobs, left = (
            {index: job for index, (*_, job) in enumerate(work)},
            {own: len(folds) * len(own.seeds) for own in walkers},
        )
        for index, outcome in self._outcomes(jobs, lambda index: work[index][0].failure is None):
            walker, seed, job = work[index]
            if walker.failure:
                continue
            if isinstance(outcome, FoldFailure):
                where = f"Fold {job.fold.number}" + f", seed {seed}" * (len(walker.seeds) > 1)
                walker.failure = FoldFailure(f"{where}: {outcome.reason}", outcome.is_mistake)
            else:
                walker.results[job.fold.number, seed] = outcome
                left[walker] -= 1
                on_job()
            if walker.failure or not left[walker]:
                yield walker

    def _outcomes(
        self, jobs: Mapping[int, FoldJob], wanted: Callable[[int], bool]
    ) -> Iterator[tuple[int, FoldOutcome]]:
        missing = []
        for index, job in jobs.items():
            if stored := self.shelf.get(job):
                yield index, stored
            else:
                missing.append(index)
        for index, outcome in self.workers.run((index, jobs[index]) for index in missing if wanted(index)):
            if isinstance(outcome, FoldResult):
                self.shelf.put(jobs[index], outcome)
            yield index, outcome
