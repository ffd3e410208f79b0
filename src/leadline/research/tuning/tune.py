"""The whole study, from a market to the best settings in a folder."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import optuna

from leadline.data.clock import parse_time_ns
from leadline.data.market import Market, iso
from leadline.features.splits import describe_span, split_by_time
from leadline.report.numbers import moment
from leadline.report.study import study_report
from leadline.research.database import Database
from leadline.research.experiment import Experiment
from leadline.research.jobs import FoldJob, FoldResult
from leadline.research.request import SPACE, ResearchRequest, identity, prepared, resumable
from leadline.research.statistics import diluted
from leadline.research.tuning.results import findings
from leadline.research.tuning.search import Search
from leadline.research.tuning.space import Space, make_space, starting_point
from leadline.research.tuning.storage import KIND, StudyStorage, stored_home
from leadline.research.tuning.study import Store, open_store
from leadline.research.walk_forward.folds import make_folds, usual_test_start
from leadline.research.walk_forward.job_cache import JobCache
from leadline.research.walk_forward.walk import Candidate, Walk
from leadline.runs.settings import toml_text
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError, warn_all
from leadline.runtime.files import write_text

_MIN_POPULATION = 4


def checked_home(request: ResearchRequest, storage: object, name: object) -> StudyStorage:
    """After all that can be checked of a study before the data is read."""
    subject, config = request.subject, request.subject.config.tune
    if config.objective == "auc" and subject.kind != "forecaster":
        raise LeadlineError(f"The objective auc scores forecasts, and {subject.name} makes none.")
    if config.sampler != "tpe" and config.batch_size < _MIN_POPULATION:
        raise LeadlineError(f"For {config.sampler}, tune.batch is the population. Give {_MIN_POPULATION} or more.")
    subject.seeds(config.seeds)
    return StudyStorage.checked(request, storage, name)


def tune(market: Market, request: ResearchRequest, home: StudyStorage) -> dict[str, Any]:
    whole, folder = prepared(market, request.subject), request.folder
    subject, learns = request.subject.on(market), request.subject.kind != "script"
    config, space = subject.config, make_space(subject, request.space, market.kind)
    request.warn_of_idle("study", "walk.folds", "walk.seeds", "walk.tried")
    test = split_by_time(whole.ts, config.split).test
    seen = whole.window(0, test.start)  # all that any job gets
    folds = make_folds(seen.ts, usual_test_start(seen.ts, learns=learns), config.tune.folds, config.walk, learns=learns)
    now = identity(whole, subject) | {"space": space}

    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked())
            folder.require_writable(KIND, resume=request.resume, force=request.force)
        is_kept = False
        stack.enter_context(resumable(folder, lambda: is_kept))
        until = moment(iso(whole.ts[test.start]))
        note(f"{market.symbol}: tuning {len(space)} settings of {subject.name}, on events before {until} UTC.")
        walk = Walk(folds, stack.enter_context(request.place.open(seen)), JobCache(folder), in_full=False)
        if walk.workers.count > (at_once := config.tune.batch_size * config.tune.seeds):
            note(f"Only {at_once} jobs run at once. To use all the workers, start with a larger tune.batch.")
        store, study = _begin(stack, request, home, subject, now, walk)
        is_kept = bool(folder or home.database)
        Search(store, study, subject, space, walk).run()
        is_kept = False
        metrics = findings(study, subject, synthetic=market.synthetic)
        metrics |= {
            "symbol": market.symbol,
            "synthetic": market.synthetic,
            "subject": subject.name,
            "sampler": config.tune.sampler,
            "storage": home.database and str(home.database),
            "name": home.name,
            "folds": [fold.described(seen.ts) for fold in folds],
            "final_test": describe_span(whole.ts, [test]),
            "space": space,
        }
        metrics["best_settings"] = _best_settings(subject, metrics)
        if folder:
            write_text(folder.best, toml_text(metrics["best_settings"]))
            folder.finish(study_report(metrics), metrics)
    warn_all(metrics["notices"])
    return metrics


def _begin(
    stack: ExitStack,
    request: ResearchRequest,
    home: StudyStorage,
    subject: Experiment,
    now: Mapping[str, Any],
    walk: Walk,
) -> tuple[Store, optuna.Study]:
    """A new study writes nothing, and replaces nothing, until its first job has shown that the input is sound."""
    folder, store = request.folder, None
    stored = stored_home(folder) if request.resume else {}
    database = home.database or (Database.at(folder.study) if folder else None)
    if home.database or stored:
        store = stack.enter_context(open_store(database, home.name))
    before = store and home.continued(store, request, now)
    first = None if before else _first_job(subject, now["space"], walk)
    if store and not before and store.facts():
        store.delete()

    facts = {"id": (before or stored).get("id") or uuid.uuid4().hex, **now}
    if folder:
        toml = toml_text(subject.chosen | {SPACE + name: own for name, own in request.space.items()})
        if stored:
            for stale in folder.metrics, folder.best, folder.report:
                stale.unlink(missing_ok=True)
            write_text(folder.config, toml)
        else:
            where = {"id": facts["id"], "name": home.name, "storage": home.database and str(home.database)}
            folder.start(KIND, {"study": where, **now}, toml)
            folder.replace_earlier_run()
    if first:
        walk.shelf.put(*first)
    store = store or stack.enter_context(open_store(database, home.name))
    return store, store.open(facts)


def _first_job(subject: Experiment, space: Space, walk: Walk) -> tuple[FoldJob, FoldResult] | None:
    """Trial 0's. If that is refused, and so are the settings without the space's values, the input is at fault."""
    reasons = []
    for own in subject.changed(starting_point(subject, space)), subject:
        try:
            own.check()
        except LeadlineError as error:
            reasons.append(str(error))
            continue
        _, job = next(Candidate(own, own.seeds(1)).jobs(walk.folds, in_full=False))
        ((_, outcome),) = walk.workers.run(iter([(0, job)]))
        if isinstance(outcome, FoldResult):
            return job, outcome
        if not outcome.is_mistake:
            return None
        reasons.append(f"Fold 1: {outcome.reason}")
    raise LeadlineError(reasons[0])


def _best_settings(subject: Experiment, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """With what `validate` must know of the search. An earlier study's trials and events still count."""
    earlier, chosen = subject.config.tuned, subject.changed(metrics["best"]["settings"]).with_latency().chosen
    left_out = "tune.", "split.test", "data.end", "data.max_events"  # the settings are for later events too
    return {name: own for name, own in chosen.items() if not name.startswith(left_out)} | {
        "tuned.until": max(filter(None, (earlier.until, metrics["final_test"]["start"])), key=parse_time_ns),
        "tuned.trials": metrics["trials"] + (earlier.trials or 0),
        "tuned.correlation": diluted(metrics["trial_correlation"], metrics["trials"], earlier.trials or 0),
        "tuned.overfitting": metrics["overfitting"],
    }
