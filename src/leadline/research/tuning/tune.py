"""A study from start to end: its folds and storage, the search, and the best settings in a folder.

The search draws trials in batches, runs them through the folds and prunes them. What a sampler or the pruner knows
never depends on which job finished first, so neither do the results.
"""

import uuid
import warnings
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from leadline.data.clock import parse_time_ns
from leadline.data.market import Market, iso
from leadline.features.splits import describe_span, split_by_time
from leadline.forecast.passages import study_passages
from leadline.report.formatting import timestamp
from leadline.report.research import study_report
from leadline.research import statistics
from leadline.research.database import Database
from leadline.research.experiment import Experiment
from leadline.research.request import ResearchRequest, fingerprint
from leadline.research.statistics import diluted_correlation
from leadline.research.tuning import samplers
from leadline.research.tuning.space import make_space, searched_in_lots, starting_point
from leadline.research.tuning.storage import StudySession, StudyStorage, linked_study, open_session
from leadline.research.walk_forward.folds import default_test_start, make_folds
from leadline.research.walk_forward.jobs import Candidate, FoldJob, FoldResult, FoldRunner, JobCache
from leadline.runs.schemas import SearchMetrics, SearchSpace, StudyMetrics, TrialMetrics
from leadline.runs.settings import toml_text
from leadline.runs.versions import Document
from leadline.runtime.files import write_text
from leadline.runtime.messages import LeadlineError, note, warn_all

_MIN_POPULATION = 4
_FIRST_FOLD_BLOCKS = 64
_MIN_TRIALS_FOR_IMPORTANCE = 5
_POPULATION_SAMPLERS = {"swarm": samplers.Swarm, "cma-es": samplers.CmaEs}
_OBJECTIVE_NAMES = {"sharpe": "t-statistic", "net_pnl": "net P&L", "auc": "mean AUC"}
_FINISHED_STATES = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


def check_study(request: ResearchRequest, storage: object, name: object) -> StudyStorage:
    """Makes the checks that only a study needs before the data is read, and returns where it is stored."""
    experiment, config = request.experiment, request.experiment.config.tune
    if config.objective == "auc" and experiment.kind != "forecaster":
        raise LeadlineError(f"The objective auc scores forecasts, and {experiment.name} makes none.")
    if config.sampler != "tpe" and config.batch_size < _MIN_POPULATION:
        raise LeadlineError(f"For {config.sampler}, tune.batch is the population. Give {_MIN_POPULATION} or more.")
    experiment.seeds(config.seeds)
    return StudyStorage(request, storage, name)


def run_study(market: Market, request: ResearchRequest, storage: StudyStorage) -> StudyMetrics:
    experiment, folder = request.experiment.with_read_settings(market), request.folder
    market, config, learns = request.prepare_market(market), experiment.config, experiment.learns
    began = folder.read_manifest() if folder and request.resume and folder.manifest.exists() else {}
    space = make_space(experiment, request.space, market.kind, began.get("space"))
    experiment = experiment.with_defaults_on(market.kind)
    experiment = replace(experiment, searched_in_lots=searched_in_lots(experiment, request.space, market.kind))
    request.warn_of_unused("walk.folds", "walk.seeds", "walk.tried", "walk.pooled")
    holdout = split_by_time(market.ts, config.split).test
    seen = market.window(0, holdout.start)  # all that any job gets
    test_start = default_test_start(seen.ts, learns=learns)
    folds = make_folds(seen.ts, test_start, config.tune.folds, config.walk, learns=learns)
    experiment = experiment.with_horizons_for([(seen, folds[0].embargo_start)])
    current = fingerprint(market, experiment) | {"space": space, "in_lots": sorted(experiment.searched_in_lots)}

    is_resumable = False
    with request.output.locked(market.sources), request.advising_resume(lambda: is_resumable), ExitStack() as stack:
        until = iso(market.ts[holdout.start])
        searched = f"{len(space)} settings of {experiment.name}"
        note(f"{market.symbol}: tuning {searched}, on events before {timestamp(until)} UTC.")
        runner = FoldRunner(folds, stack.enter_context(request.executor.open(seen)), JobCache(folder), detailed=False)
        if runner.executor.num_workers > (concurrent_jobs := config.tune.batch_size * config.tune.seeds):
            note(f"Only {concurrent_jobs} jobs run at once. To use all the workers, start with a larger tune.batch.")
        replaced = storage.open_replaced(stack)
        session, study = _begin_or_resume(stack, storage, experiment, current, runner)
        is_resumable = bool(folder or storage.database)
        _Search(session, study, experiment, space, runner).run()
        is_resumable = False
        search = _search_metrics(study, experiment, synthetic=market.synthetic)
        search["notices"] += request.notices
        metrics: StudyMetrics = {
            **search,
            "symbol": market.symbol,
            "synthetic": market.synthetic,
            "subject": experiment.name,
            "sampler": config.tune.sampler,
            "storage": storage.url,
            "name": storage.name,
            "folds": [fold.spans(seen.ts) for fold in folds],
            "final_test": describe_span(market.ts, [holdout]),
            "space": space,
            "best_settings": _best_settings(experiment, search, until, study_passages(market, int(holdout.start))),
        }
        if folder:
            write_text(folder.best, toml_text(metrics["best_settings"]))
            if replaced:
                replaced.replace_study(session)
            folder.finish(study_report(metrics), metrics)
            if replaced:
                folder.study.unlink()
    warn_all(metrics["notices"])
    return metrics


def _begin_or_resume(
    stack: ExitStack, storage: StudyStorage, experiment: Experiment, current: Document, runner: FoldRunner
) -> tuple[StudySession, optuna.Study]:
    """Opens the study. A new one writes and replaces nothing until its first job has shown that the input is valid."""
    request, folder = storage.request, storage.request.folder
    linked = linked_study(folder) if request.resume else {}
    database = storage.working_database or (Database.at(folder.study) if folder else None)
    session = stack.enter_context(open_session(database, storage.name)) if storage.working_database or linked else None
    resume_from = storage.header_to_resume(session, current) if session else None
    first_job = None if resume_from else _run_first_job(experiment, current["space"], runner)
    if session and not resume_from and session.header():
        optuna.delete_study(study_name=session.name, storage=session.backend)

    study_id = (resume_from or linked).get("id") or uuid.uuid4().hex
    if folder:
        toml = toml_text(experiment.settings_to_store | request.space)
        if linked:
            for stale in folder.metrics, folder.best, folder.report:
                stale.unlink(missing_ok=True)
            write_text(folder.config, toml)
        else:
            link = {"id": study_id, "name": storage.name, "storage": storage.url}
            folder.start(request.kind, {"study": link, **current}, toml)
            folder.commit_start()
    if first_job:
        runner.cache.put(*first_job)
    session = session or stack.enter_context(open_session(database, storage.name))
    return session, session.load_or_create({"id": study_id, **current})


def _run_first_job(experiment: Experiment, space: SearchSpace, runner: FoldRunner) -> tuple[FoldJob, FoldResult] | None:
    """Runs trial 0's first job. If that is refused, and so are the settings without the space's values, it raises."""
    reasons = []
    for attempt in experiment.with_settings(starting_point(experiment, space)), experiment:
        if reason := attempt.problem():
            reasons.append(reason)
            continue
        job = Candidate(attempt, attempt.seeds(1)).job(runner.folds[0], attempt.first_seed, detailed=False)
        [(_, outcome)] = runner.executor.run(iter([(0, job)]))
        if isinstance(outcome, FoldResult):
            return job, outcome
        if not (outcome and outcome.is_input_error):
            return None
        reasons.append(f"Fold 1: {outcome.reason}")
    raise LeadlineError(reasons[0])


@dataclass(frozen=True)
class _Search:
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
            if reason := candidate.experiment.problem():  # values that are each allowed may not go together
                self._fail(active.pop(candidate), reason)
        for stage in self.fold_runner.stages(sequential=config.tune.prune or config.walk.warm):
            for candidate in self.fold_runner.run(list(active), stage):
                if candidate.failure:
                    self._fail(active.pop(candidate), candidate.failure)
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


def _search_metrics(study: optuna.Study, experiment: Experiment, *, synthetic: bool) -> SearchMetrics:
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


def _best_settings(experiment: Experiment, search: SearchMetrics, until: str, passages: str) -> dict[str, object]:
    """Adds what `validate` must know of the search to the best trial's settings. An earlier study still counts."""
    earlier, best = experiment.config.tuned, experiment.with_settings(search["best"]["settings"]).with_shared_latency()
    left_out = "tune.", "split.test", "data.end", "data.max_events"  # the settings are for later events too
    return {name: value for name, value in best.settings_to_store.items() if not name.startswith(left_out)} | {
        "tuned.until": max(filter(None, (earlier.until, until)), key=parse_time_ns),
        "tuned.passages": " ".join(filter(None, (earlier.passages, passages))),
        "tuned.trials": search["trials"] + (earlier.trials or 0),
        "tuned.correlation": diluted_correlation(search["trial_correlation"], search["trials"], earlier.trials or 0),
        "tuned.overfitting": search["overfitting"],
    }
