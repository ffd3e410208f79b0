"""A study's loop: ask for a batch of trials, walk them through the folds, and prune on the way.

What a sampler or the pruner knows never depends on which job finished first, so neither do the results.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.distributions import CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from leadline.research import statistics
from leadline.research.experiment import SEEDS, Experiment
from leadline.research.jobs import FoldFailure
from leadline.research.tuning import samplers
from leadline.research.tuning.space import Space, distributions, starting_point
from leadline.research.tuning.study import Store
from leadline.research.walk_forward.verdict import notices_of
from leadline.research.walk_forward.walk import Candidate, Walk
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.trading.contract import Reals

_FIRST_FOLD_BLOCKS = 64
_POPULATIONS = {"swarm": samplers.Swarm, "cma-es": samplers.CmaEs}


@dataclass(frozen=True)
class Search:
    store: Store
    study: optuna.Study
    subject: Experiment
    space: Space
    walk: Walk

    def run(self) -> None:
        config, seed = self.subject.config.tune, self.subject.settings[SEEDS[self.subject.kind]]
        ranges, start, size = distributions(self.space), starting_point(self.subject, self.space), config.batch_size
        if config.sampler in _POPULATIONS:
            self.study.sampler = _POPULATIONS[config.sampler](ranges, start, size, seed)
        if not (count := len(self.study.get_trials(deepcopy=False))):
            self.study.enqueue_trial(start)
        if count > config.trials:
            note(f"The study has already begun {count} trials, and they all count. No more will begin.")
        while True:
            begun = [own for own in self.study.get_trials(deepcopy=False) if own.state != TrialState.WAITING]
            running = [own.number for own in begun if own.state == TrialState.RUNNING]
            first = min(running, default=len(begun)) // size * size
            if not (numbers := [*running, *range(len(begun), min(first + size, config.trials))]):
                return
            trials = []
            for number in numbers:
                trials.append(self.store.trial(self.study, number) if number < len(begun) else self.study.ask())
                if config.sampler == "tpe":
                    self.study.sampler = samplers.Tpe(seed, number)
                _fill(trials[-1], ranges)
            # Once one of a batch is complete, the others have passed the pruner before.
            self._batch(trials, prunes=config.prune and all(own.state != TrialState.COMPLETE for own in begun[first:]))
            self.walk.shelf.clear()

    def _batch(self, trials: list[optuna.Trial], *, prunes: bool) -> None:
        config, seeds = self.subject.config, self.subject.seeds(self.subject.config.tune.seeds)
        live = {Candidate(self.subject.changed(own.params), seeds): own for own in trials}
        for walker in list(live):
            try:
                walker.subject.check()
            except LeadlineError as error:  # values that are each allowed may not go together
                self._fail(live.pop(walker), FoldFailure(str(error), is_mistake=True))
        for stage in self.walk.stages(in_turn=config.tune.prune or config.walk.warm):
            for walker in self.walk.advance(list(live), stage):
                if walker.failure:
                    self._fail(live.pop(walker), walker.failure)
                elif stage[-1] is self.walk.folds[-1]:
                    self._complete(live.pop(walker), walker)
                elif self._trails(live[walker], walker, stage[-1].number) and prunes:
                    (trial := live.pop(walker)).set_user_attr("first_fold", _first_fold(walker))
                    self.study.tell(trial, state=TrialState.PRUNED)
                    note(f"Trial {trial.number}: pruned after fold {stage[-1].number}.")

    def _trails(self, trial: optuna.Trial, walker: Candidate, fold: int) -> bool:
        if fold not in self.study.get_trials(deepcopy=False)[trial.number].intermediate_values:
            trial.report(self._value(walker), fold)
        return trial.should_prune()

    def _fail(self, trial: optuna.Trial, failure: FoldFailure) -> None:
        trial.set_user_attr("failure", failure.reason)
        self.study.tell(trial, state=TrialState.FAIL)
        note(f"Trial {trial.number} failed. {failure.reason}")

    def _complete(self, trial: optuna.Trial, walker: Candidate) -> None:
        by_seed, results = walker.changes(), walker.in_order
        facts = {
            "net_pnl": _net_pnl(by_seed),
            "fills": sum(own.facts["fills"] for own in results) / len(walker.seeds),
            "blocks": statistics.block_sums(by_seed),
            "notices": notices_of(walker),
        }
        trial.set_user_attr("result", facts)
        trial.set_user_attr("first_fold", _first_fold(walker))
        self.study.tell(trial, value := self._value(walker))
        note(f"Trial {trial.number}: {value:,.3f}. The best so far is {self.study.best_value:,.3f}.")

    def _value(self, walker: Candidate) -> float:
        objective = self.subject.config.tune.objective
        if objective == "auc":
            scores = [auc for own in walker.in_order for auc in own.facts["auc"].values() if auc is not None]
            return float(np.mean(scores or [0.5]))
        return (statistics.t_statistic if objective == "sharpe" else _net_pnl)(walker.changes())


def _net_pnl(by_seed: Reals) -> float:
    return round(float(by_seed.mean(0).sum()), 9)


def _first_fold(walker: Candidate) -> list[float]:
    """Its returns in blocks. Pruned trials have these too, so they tell how alike all the trials are."""
    changes = np.mean([own.changes for own in walker.in_order[: len(walker.seeds)]], 0)
    return [round(float(own.sum()), 9) for own in np.array_split(changes, _FIRST_FOLD_BLOCKS)]


def _fill(trial: optuna.Trial, ranges: dict[str, Any]) -> None:
    """A value that the trial already has stays."""
    for name, own in ranges.items():
        if isinstance(own, CategoricalDistribution):
            trial.suggest_categorical(name, own.choices)
        elif isinstance(own, IntDistribution):
            trial.suggest_int(name, own.low, own.high, log=own.log)
        else:
            trial.suggest_float(name, own.low, own.high, log=own.log)
