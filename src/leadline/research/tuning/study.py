"""An Optuna study in its database: making it, and taking it up again."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from leadline.research.database import Database
from leadline.research.request import require_same
from leadline.runtime.errors import LeadlineError

FORMAT_VERSION = 1
SCHEMA = "leadline_studies"  # Optuna and MLflow each have a table alembic_version, so they cannot share a schema
_OURS = "leadline"
_TRIALS_BEFORE_PRUNING = 5


@dataclass(frozen=True)
class Store:
    storage: BaseStorage
    name: str
    place: str

    def facts(self) -> dict[str, Any] | None:
        """What the study began with, or None if there is none."""
        if self.name not in optuna.get_all_study_names(self.storage):
            return None
        study = self._load()
        if _OURS not in study.user_attrs:
            if study.trials:
                raise LeadlineError(f"{self.place}: the study {self.name!r} is not Leadline's. Choose another --name.")
            return None
        facts: dict[str, Any] = study.user_attrs[_OURS]
        if facts["format_version"] != FORMAT_VERSION:
            raise LeadlineError(
                f"{self.place}: the study has format version {facts['format_version']}. Upgrade Leadline."
            )
        return facts

    def require_same(self, now: Mapping[str, Any]) -> None:
        before, where = self.facts() or now, f"The study {self.name!r} in {self.place}"
        require_same(where, before, now, ("walk.folds", "walk.seeds", "walk.tried"))
        if other := [
            name for name in {*before["space"], *now["space"]} if before["space"].get(name) != now["space"].get(name)
        ]:
            raise LeadlineError(f"{where}: cannot resume with another search space, at {min(other)}.")

    def open(self, facts: Mapping[str, Any]) -> optuna.Study:
        """`facts` are stored if the study is new."""
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING)
        study = optuna.create_study(
            storage=self.storage, study_name=self.name, direction="maximize", pruner=pruner, load_if_exists=True
        )
        if _OURS not in study.user_attrs:
            study.set_user_attr(_OURS, {"format_version": FORMAT_VERSION, **facts})
        return study

    def delete(self) -> None:
        optuna.delete_study(study_name=self.name, storage=self.storage)

    def trial(self, study: optuna.Study, number: int) -> optuna.Trial:
        """One that was running when its process ended."""
        own = self.storage.get_study_id_from_name(self.name)
        return optuna.Trial(study, self.storage.get_trial_id_from_study_id_trial_number(own, number))

    def _load(self) -> optuna.Study:
        return optuna.load_study(study_name=self.name, storage=self.storage)


@contextmanager
def open_store(database: Database | None, name: str) -> Iterator[Store]:
    """Without a database the study is in memory."""
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        if database is None:
            yield Store(InMemoryStorage(), name, "memory")
            return
        engine = stack.enter_context(database.connected())
        if not stack.enter_context(database.claimed(engine, f"study {name}", wait=False)):
            raise LeadlineError(f"{database}: another process runs the study {name!r}. To share work out, use --ray.")
        options = (
            {} if database.file else {"connect_args": {"options": f"-csearch_path={SCHEMA}"}, "pool_pre_ping": True}
        )
        with database.claimed(engine, "study tables", wait=True):
            if not database.file and not sqlalchemy.inspect(engine).has_schema(SCHEMA):
                with engine.begin() as connection:
                    connection.execute(sqlalchemy.schema.CreateSchema(SCHEMA))
            storage = RDBStorage(str(database.url), options)
        stack.callback(storage.engine.dispose)
        yield Store(storage, name, str(database))
