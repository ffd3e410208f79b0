"""A study's loop, which draws trials in batches, runs them through the folds and prunes them; and its result.

What a sampler or the pruner knows never depends on which job finished first, so neither do the results.
"""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from leadline.research import statistics
from leadline.research.experiment import Experiment
from leadline.research.tuning import samplers
from leadline.research.tuning.space import starting_point
from leadline.research.tuning.storage import StudySession
from leadline.research.walk_forward.runner import Candidate, FoldRunner
from leadline.runs.metrics import SearchMetrics, SearchSpace, TrialMetrics
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

_FIRST_FOLD_BLOCKS = 64
_MIN_TRIALS_FOR_IMPORTANCE = 5
_POPULATION_SAMPLERS = {"swarm": samplers.Swarm, "cma-es": samplers.CmaEs}
_OBJECTIVE_NAMES = {"sharpe": "t-statistic", "net_pnl": "net P&L", "auc": "mean AUC"}
_FINISHED_STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


@dataclass(frozen=True)
class StudyRunner:
    session: StudySession
    study: optuna.Study
    experiment: Experiment
    space: SearchSpace
    fold_runner: FoldRunner

    def run(self) -> None:
        config, seed = self.experiment.config.tune, self.experiment.first_seed
        start, size = starting_point(self.experiment, self.space), config.batch_size
        if config.sampler in _POPULATION_SAMPLERS:
            self.study.sampler = _POPULATION_SAMPLERS[config.sampler](self.space, start, size, seed)
        if not (count := len(self.study.get_trials(deepcopy=False))):
            self.study.enqueue_trial(start)
        if count > config.trials:
            note(f"The study has already begun {count} trials, and they all count. No more will begin.")
        while True:
            begun = [trial for trial in self.study.get_trials(deepcopy=False) if trial.state != TrialState.WAITING]
            running = [trial.number for trial in begun if trial.state == TrialState.RUNNING]
            batch_start = min(running, default=len(begun)) // size * size
            trials = []
            for number in *running, *range(len(begun), min(batch_start + size, config.trials)):
                trial = self.session.reopen_trial(self.study, number) if number < len(begun) else self.study.ask()
                if config.sampler == "tpe":
                    self.study.sampler = samplers.Tpe(seed, number)
                samplers.suggest_all(trial, self.space)
                trials.append(trial)
            if not trials:
                return
            # If a resumed batch has a complete trial, its others have already passed the pruner.
            has_complete = any(trial.state == TrialState.COMPLETE for trial in begun[batch_start:])
            self._run_batch(trials, may_prune=config.prune and not has_complete)
            self.fold_runner.cache.clear()

    def _run_batch(self, trials: list[optuna.Trial], *, may_prune: bool) -> None:
        config, seeds = self.experiment.config, self.experiment.seeds(self.experiment.config.tune.seeds)
        active = {Candidate(self.experiment.with_settings(trial.params), seeds): trial for trial in trials}
        for candidate in list(active):
            try:
                candidate.experiment.check()
            except LeadlineError as error:  # values that are each allowed may not go together
                self._fail(active.pop(candidate), str(error))
        for stage in self.fold_runner.stages(sequential=config.tune.prune or config.walk.warm):
            for candidate in self.fold_runner.run(list(active), stage):
                if candidate.failure:
                    self._fail(active.pop(candidate), candidate.failure.reason)
                elif stage[-1] is self.fold_runner.folds[-1]:
                    self._complete(active.pop(candidate), candidate)
                elif self._report_to_pruner(active[candidate], candidate, stage[-1].number) and may_prune:
                    trial = active.pop(candidate)
                    trial.set_user_attr("first_fold", _first_fold_blocks(candidate))
                    self.study.tell(trial, state=TrialState.PRUNED)
                    note(f"Trial {trial.number}: pruned after fold {stage[-1].number}.")

    def _report_to_pruner(self, trial: optuna.Trial, candidate: Candidate, fold: int) -> bool:
        """Reports the objective so far, and returns whether the pruner would stop the trial."""
        if fold not in self.study.get_trials(deepcopy=False)[trial.number].intermediate_values:
            trial.report(self._objective(candidate), fold)
        return trial.should_prune()

    def _fail(self, trial: optuna.Trial, reason: str) -> None:
        trial.set_user_attr("failure", reason)
        self.study.tell(trial, state=TrialState.FAIL)
        note(f"Trial {trial.number} failed. {reason}")

    def _complete(self, trial: optuna.Trial, candidate: Candidate) -> None:
        by_seed, value = candidate.pnl_by_seed(), self._objective(candidate)
        summary = {
            "net_pnl": statistics.mean_net_pnl(by_seed),
            "fills": sum(result.metrics["fills"] for result in candidate.ordered_results) / len(candidate.seeds),
            "blocks": statistics.block_sums(by_seed),
            "notices": candidate.notices(),
        }
        trial.set_user_attr("result", summary)
        trial.set_user_attr("first_fold", _first_fold_blocks(candidate))
        self.study.tell(trial, value)
        note(f"Trial {trial.number}: {value:,.3f}. The best so far is {self.study.best_value:,.3f}.")

    def _objective(self, candidate: Candidate) -> float:
        objective = self.experiment.config.tune.objective
        if objective == "auc":
            aucs = [auc for result in candidate.ordered_results for auc in result.metrics["auc"].values()]
            return float(np.mean([auc for auc in aucs if auc is not None] or [0.5]))
        return (statistics.t_statistic if objective == "sharpe" else statistics.mean_net_pnl)(candidate.pnl_by_seed())


def _first_fold_blocks(candidate: Candidate) -> list[float]:
    """Returns the first fold's P&L in blocks. Pruned trials have it too, so it tells how alike all the trials are."""
    pnl = np.mean([result.pnl for result in candidate.of_fold(1)], 0)
    return [round(float(block.sum()), 9) for block in np.array_split(pnl, _FIRST_FOLD_BLOCKS)]


def search_metrics(study: optuna.Study, experiment: Experiment, *, synthetic: bool) -> SearchMetrics:
    trials = [trial for trial in study.get_trials(deepcopy=False) if trial.state in _FINISHED_STATES]
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE]
    if not complete:
        raise LeadlineError(f"All {len(trials)} trials failed. The first: {trials[0].user_attrs.get('failure')}")
    best, objective = max(complete, key=lambda trial: trial.value or 0), experiment.config.tune.objective
    start = "failed" if trials[0].value is None else f"have {trials[0].value:,.3f}"
    summary = (
        f"{'On synthetic data, the' if synthetic else 'The'} best of {len(trials):,} trials of {experiment.name} has a "
        f"{_OBJECTIVE_NAMES[objective]} of {best.value:,.3f} on the tuning folds, where the starting settings {start}."
    )
    notices = list(best.user_attrs["result"]["notices"])
    if not best.user_attrs["result"]["fills"] and objective != "auc":
        notices.append("The best trial never trades. Not trading is what wins when every other setting loses.")
    blocks = [trial.user_attrs["result"]["blocks"] for trial in complete]
    first_folds = [trial.user_attrs["first_fold"] for trial in trials if trial.state != TrialState.FAIL]
    correlation = statistics.mean_correlation(first_folds, len(trials))
    counts = Counter(trial.state for trial in trials)
    return {
        "summary": summary,
        "objective": objective,
        "objective_name": _OBJECTIVE_NAMES[objective],
        "trials": len(trials),
        "complete": len(complete),
        "pruned": counts[TrialState.PRUNED],
        "failed": counts[TrialState.FAIL],
        "best": _trial_metrics(best),
        "trial_correlation": correlation,
        "luckiest_t_statistic": statistics.expected_max_sharpe(len(trials), correlation),
        "overfitting": statistics.overfitting_probability(blocks) if objective != "auc" else None,
        "importance": _importance(study, complete),
        "history": list(map(_trial_metrics, trials)),
        "notices": notices,
    }


def _trial_metrics(trial: FrozenTrial) -> TrialMetrics:
    result = trial.user_attrs.get("result", {})
    return {
        "trial": trial.number,
        "state": _FINISHED_STATES[trial.state],
        "value": trial.value,
        "net_pnl": result.get("net_pnl"),
        "fills": result.get("fills"),
        "failure": trial.user_attrs.get("failure"),
        "settings": dict(sorted(trial.params.items())),
    }


def _importance(study: optuna.Study, complete: list[FrozenTrial]) -> dict[str, float] | None:
    if len(complete) < _MIN_TRIALS_FOR_IMPORTANCE or len({trial.value for trial in complete}) == 1:
        return None
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator()
        shares = optuna.importance.get_param_importances(study, evaluator=evaluator)
    return {name: round(float(share), 4) for name, share in shares.items()}
