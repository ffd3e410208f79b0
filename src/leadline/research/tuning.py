"""The whole study, from a market to the best settings in a folder."""

import uuid
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from leadline.data.clock import moment_ns
from leadline.data.market import Market, iso
from leadline.data.splits import describe_span, split_by_time
from leadline.report.numbers import moment
from leadline.report.study import study_report
from leadline.research.database import Database
from leadline.research.findings import findings
from leadline.research.folds import make_folds, usual_test_start
from leadline.research.request import SPACE, Request, identity, prepared, resumable
from leadline.research.search import Mistake, Search
from leadline.research.shelf import Shelf
from leadline.research.space import make_space
from leadline.research.statistics import diluted
from leadline.research.study import Store, open_store
from leadline.research.subject import Subject
from leadline.research.walk import Walk
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import as_json, write_text
from leadline.runtime.run_folder import RunFolder, reading
from leadline.runtime.settings import toml_text
from leadline.trading.choices import warn_of

KIND = "study"
_LEAST_POPULATION = 4


@dataclass(frozen=True)
class Home:
    """Where the study lives, if the user named a database."""

    database: Database | None
    name: str

    @classmethod
    def checked(cls, request: Request, storage: object, name: object) -> "Home":
        folder, config = request.folder, request.subject.config.tune
        if config.objective == "auc" and request.subject.kind != "forecaster":
            raise LeadlineError(f"The objective auc scores forecasts, and {request.subject.name} makes none.")
        if config.sampler != "tpe" and config.batch_size < _LEAST_POPULATION:
            raise LeadlineError(
                f"For {config.sampler}, tune.batch is the population. Give {_LEAST_POPULATION} or more."
            )
        request.subject.seeds(config.seeds)
        stored = _stored_home(folder) if folder and request.resume else {}
        if storage is None and (stored.get("storage") or name is not None or (request.resume and not folder)):
            where = f"The study is in {stored['storage']}" if stored.get("storage") else "That needs a database"
            raise LeadlineError(f"{where}. Give its URL with --storage.")
        if storage is None:
            return cls(None, KIND)
        name = name or stored.get("name") or (folder and folder.path.resolve().name)
        if not isinstance(name, str) or len(name) > 200:
            raise LeadlineError("Give the study a --name, of up to 200 characters.")
        with (database := Database.named("--storage", storage)).connected():
            return cls(database, name)


def tune(market: Market, request: Request, home: Home) -> dict[str, Any]:
    whole, folder = prepared(market, request.subject), request.folder
    subject, learns = request.subject.on(market), request.subject.kind != "script"
    config, space = subject.config, make_space(subject, request.space, market.kind)
    test = split_by_time(whole.ts, config.split).test
    seen = whole.window(0, test.start)  # all that any job gets
    folds = make_folds(seen.ts, usual_test_start(seen.ts, learns=learns), config.tune.folds, config.walk, learns=learns)
    now = identity(whole, subject) | {"space": space}

    with ExitStack() as stack:
        if folder:
            stack.enter_context(folder.locked())
            folder.require_free(resume=request.resume, force=request.force, kind=KIND)
        is_kept = False
        stack.enter_context(resumable(lambda: is_kept))
        workers = stack.enter_context(request.place.open(seen))
        store, facts = _begin(stack, request, home, subject, now)
        study = store.open(facts)
        until = moment(iso(whole.ts[test.start]))
        note(f"{market.symbol}: tuning {len(space)} settings of {subject.name}, on events before {until} UTC.")
        if workers.count > (at_once := config.tune.batch_size * config.tune.seeds):
            note(f"Only {at_once} jobs run at once. To use all the workers, start with a larger tune.batch.")
        is_kept = bool(folder or home.database)
        try:
            Search(store, study, subject, space, Walk(folds, workers, Shelf(folder), in_full=False)).run()
        except Mistake:
            if not any("result" in own.user_attrs for own in study.trials):
                is_kept = False
                store.delete()
                for file in folder.files(KIND) if folder else ():
                    file.unlink(missing_ok=True)
            raise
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
            write_text(folder.report, study_report(metrics))
            write_text(folder.metrics, as_json(metrics))
    warn_of(metrics["notices"])
    return metrics


def _stored_home(folder: RunFolder) -> dict[str, Any]:
    with reading(folder.manifest):
        return dict(folder.read_manifest()["study"]) if folder.manifest.exists() else {}


def _begin(
    stack: ExitStack, request: Request, home: Home, subject: Subject, now: Mapping[str, Any]
) -> tuple[Store, dict[str, Any]]:
    """--force removes a study from a named database only if it is this folder's own."""
    folder, stored, before, store = request.folder, dict[str, Any](), None, None
    with suppress(LeadlineError):
        stored = _stored_home(folder) if folder else {}
    resumes = request.resume and bool(stored)
    database = home.database or (Database.at(folder.study) if folder else None)
    if home.database or resumes:
        store = stack.enter_context(open_store(database, home.name))
        before = store.facts()
        if before and request.force and before["id"] == stored.get("id"):
            store.delete()
            before = None
        elif before and not request.resume:
            raise LeadlineError(
                f"{store.place} already has a study named {home.name!r}. Give --resume, or another --name."
            )
        elif resumes and (
            before["id"] != stored["id"] if before else home.database or (folder and folder.best.exists())
        ):
            raise LeadlineError(f"{store.place} does not hold this folder's study. Check --storage and --name.")
        store.require_same(now)

    facts = {"id": before["id"] if before else stored["id"] if resumes else uuid.uuid4().hex, **now}
    if folder:
        toml = toml_text(subject.chosen | {SPACE + name: own for name, own in request.space.items()})
        if resumes:
            for stale in folder.metrics, folder.best, folder.report:
                stale.unlink(missing_ok=True)
            write_text(folder.config, toml)
        else:
            where = {"id": facts["id"], "name": home.name, "storage": home.database and str(home.database)}
            folder.start({"kind": KIND, "study": where, **now}, toml)
            folder.take_over()
    return store or stack.enter_context(open_store(database, home.name)), facts


def _best_settings(subject: Subject, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """With what `validate` must know of the search. An earlier study's trials and events still count."""
    earlier, chosen = subject.config.tuned, subject.changed(metrics["best"]["settings"]).chosen
    return {name: own for name, own in chosen.items() if not name.startswith(("tune.", "split.test"))} | {
        "tuned.until": max(filter(None, (earlier.until, metrics["final_test"]["start"])), key=moment_ns),
        "tuned.trials": metrics["trials"] + (earlier.trials or 0),
        "tuned.correlation": diluted(metrics["trial_correlation"], metrics["trials"], earlier.trials or 0),
        "tuned.overfitting": metrics["overfitting"],
    }
