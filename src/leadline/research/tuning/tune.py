"""A study from start to end: its folds, its storage, the search, and the best settings in a folder."""

import uuid
from contextlib import ExitStack

import optuna

from leadline.data.clock import parse_time_ns
from leadline.data.market import Market, iso
from leadline.features.splits import describe_span, split_by_time
from leadline.report.formatting import timestamp
from leadline.report.study import study_report
from leadline.research.database import Database
from leadline.research.experiment import Experiment
from leadline.research.request import SPACE_PREFIX, ResearchRequest, fingerprint
from leadline.research.statistics import diluted_correlation
from leadline.research.tuning.search import StudyRunner, search_metrics
from leadline.research.tuning.space import make_space, starting_point
from leadline.research.tuning.storage import StudySession, StudyStorage, linked_study, open_session
from leadline.research.walk_forward.folds import default_test_start, make_folds
from leadline.research.walk_forward.jobs import FoldJob, FoldResult
from leadline.research.walk_forward.runner import Candidate, FoldRunner, JobCache
from leadline.runs.formats import Document
from leadline.runs.metrics import SearchMetrics, SearchSpace, StudyMetrics
from leadline.runs.settings import toml_text
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError, warn_all
from leadline.runtime.files import write_text

_MIN_POPULATION = 4


def check_study(request: ResearchRequest, storage: object, name: object) -> StudyStorage:
    """Makes the checks that only a study needs before the data is read, and returns where it is stored."""
    experiment, config = request.experiment, request.experiment.config.tune
    if config.objective == "auc" and experiment.kind != "forecaster":
        raise LeadlineError(f"The objective auc scores forecasts, and {experiment.name} makes none.")
    if config.sampler != "tpe" and config.batch_size < _MIN_POPULATION:
        raise LeadlineError(f"For {config.sampler}, tune.batch is the population. Give {_MIN_POPULATION} or more.")
    experiment.seeds(config.seeds)
    return StudyStorage.checked(request, storage, name)


def run_study(market: Market, request: ResearchRequest, storage: StudyStorage) -> StudyMetrics:
    experiment, folder = request.experiment.with_read_settings(market), request.folder
    market, config, learns = request.prepare_market(market), experiment.config, experiment.learns
    space = make_space(experiment, request.space, market.kind)
    request.warn_of_unused("walk.folds", "walk.seeds", "walk.tried")
    holdout = split_by_time(market.ts, config.split).test
    seen = market.window(0, holdout.start)  # all that any job gets
    test_start = default_test_start(seen.ts, learns=learns)
    folds = make_folds(seen.ts, test_start, config.tune.folds, config.walk, learns=learns)
    current = fingerprint(market, experiment) | {"space": space}

    is_resumable = False
    with request.locked(), request.advising_resume(lambda: is_resumable), ExitStack() as stack:
        until = iso(market.ts[holdout.start])
        searched = f"{len(space)} settings of {experiment.name}"
        note(f"{market.symbol}: tuning {searched}, on events before {timestamp(until)} UTC.")
        runner = FoldRunner(folds, stack.enter_context(request.executor.open(seen)), JobCache(folder), detailed=False)
        if runner.executor.num_workers > (concurrent_jobs := config.tune.batch_size * config.tune.seeds):
            note(f"Only {concurrent_jobs} jobs run at once. To use all the workers, start with a larger tune.batch.")
        session, study = _begin_or_resume(stack, request, storage, experiment, current, runner)
        is_resumable = bool(folder or storage.database)
        StudyRunner(session, study, experiment, space, runner).run()
        is_resumable = False
        search = search_metrics(study, experiment, synthetic=market.synthetic)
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
            "best_settings": _best_settings(experiment, search, until),
        }
        if folder:
            write_text(folder.best, toml_text(metrics["best_settings"]))
            folder.finish(study_report(metrics), metrics)
    warn_all(metrics["notices"])
    return metrics


def _begin_or_resume(
    stack: ExitStack,
    request: ResearchRequest,
    storage: StudyStorage,
    experiment: Experiment,
    current: Document,
    runner: FoldRunner,
) -> tuple[StudySession, optuna.Study]:
    """Opens the study. A new one writes and replaces nothing until its first job has shown that the input is valid."""
    folder = request.folder
    linked = linked_study(folder) if request.resume else {}
    database = storage.database or (Database.at(folder.study) if folder else None)
    session = stack.enter_context(open_session(database, storage.name)) if storage.database or linked else None
    resumed = storage.header_to_resume(session, request, current) if session else None
    first_job = None if resumed else _run_first_job(experiment, current["space"], runner)
    if session and not resumed and session.header():
        optuna.delete_study(study_name=session.name, storage=session.backend)

    study_id = (resumed or linked).get("id") or uuid.uuid4().hex
    if folder:
        space = {SPACE_PREFIX + name: value for name, value in request.space.items()}
        toml = toml_text(experiment.settings_to_store | space)
        if linked:
            for stale in folder.metrics, folder.best, folder.report:
                stale.unlink(missing_ok=True)
            write_text(folder.config, toml)
        else:
            link = {"id": study_id, "name": storage.name, "storage": storage.url}
            folder.start(request.kind, {"study": link, **current}, toml)
            folder.replace_earlier_run()
    if first_job:
        runner.cache.put(*first_job)
    session = session or stack.enter_context(open_session(database, storage.name))
    return session, session.load_or_create({"id": study_id, **current})


def _run_first_job(experiment: Experiment, space: SearchSpace, runner: FoldRunner) -> tuple[FoldJob, FoldResult] | None:
    """Runs trial 0's first job. If that is refused, and so are the settings without the space's values, it raises."""
    reasons = []
    for attempt in experiment.with_settings(starting_point(experiment, space)), experiment:
        try:
            attempt.check()
        except LeadlineError as error:
            reasons.append(str(error))
            continue
        job = Candidate(attempt, attempt.seeds(1)).job(runner.folds[0], attempt.first_seed, detailed=False)
        [(_, outcome)] = runner.executor.run(iter([(0, job)]))
        if isinstance(outcome, FoldResult):
            return job, outcome
        if not (outcome and outcome.is_input_error):
            return None
        reasons.append(f"Fold 1: {outcome.reason}")
    raise LeadlineError(reasons[0])


def _best_settings(experiment: Experiment, search: SearchMetrics, until: str) -> dict[str, object]:
    """Adds what `validate` must know of the search to the best trial's settings. An earlier study still counts."""
    earlier, best = experiment.config.tuned, experiment.with_settings(search["best"]["settings"]).with_shared_latency()
    left_out = "tune.", "split.test", "data.end", "data.max_events"  # the settings are for later events too
    return {name: value for name, value in best.settings_to_store.items() if not name.startswith(left_out)} | {
        "tuned.until": max(filter(None, (earlier.until, until)), key=parse_time_ns),
        "tuned.trials": search["trials"] + (earlier.trials or 0),
        "tuned.correlation": diluted_correlation(search["trial_correlation"], search["trials"], earlier.trials or 0),
        "tuned.overfitting": search["overfitting"],
    }
