"""Where a study is stored, and whether it may begin or resume there."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import optuna
import sqlalchemy
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from leadline.data.market import NANO
from leadline.research.database import Database
from leadline.research.request import ResearchRequest, require_same_fingerprint
from leadline.runs import versions
from leadline.runs.folder import RunFolder
from leadline.runs.versions import Document
from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError, note
from leadline.trading.quantities import QUANTITY_SETTINGS

_SCHEMA = "leadline_studies"  # Optuna and MLflow each have a table alembic_version, so they cannot share a schema
_HEADER_ATTRIBUTE = "leadline"
_TRIALS_BEFORE_PRUNING = 5


class StudyStorage:
    """The database that the user named for a request's study, if any, and the study's name."""

    def __init__(self, request: ResearchRequest, location: object, name: object) -> None:
        self.request, folder = request, request.output.destination
        self.database: Database | None = None
        self.name = "study"
        linked = linked_study(request.folder) if request.resume else {}
        if location is None:
            if linked.get("storage") or name is not None or (request.resume and not folder):
                where = f"The study is in {linked['storage']}" if linked.get("storage") else "That needs a database"
                raise LeadlineError(f"{where}. Give its URL with --storage.")
            return
        name = name or linked.get("name") or (folder and folder.path.resolve().name)
        if not isinstance(name, str) or len(name) > 200:
            raise LeadlineError("Give the study a --name, of up to 200 characters.")
        database = Database.named("--storage", location)
        if folder and database.file and database.file.resolve() in [file.resolve() for file in folder.files("study")]:
            raise LeadlineError(f"{database.file} is one of the folder's own files. Leave out --storage.")
        with database.connected():
            self.database, self.name = database, name

    @property
    def url(self) -> str | None:
        """The named database's URL, without its password."""
        return str(self.database) if self.database else None

    @property
    def working_database(self) -> Database | None:
        """The named database, unless the study replaces a finished one. Until it is whole, it has a file of its own."""
        return None if self.request.output.is_replacing else self.database

    def open_replaced(self, stack: ExitStack) -> "StudySession | None":
        """Locks the name that a replacement will take in the named database, if there is one."""
        output = self.request.output
        if not (self.database and output.is_replacing):
            return None
        session = stack.enter_context(open_session(self.database, self.name))
        if (header := session.header()) and header["id"] not in map(_linked_id, (output.destination, output.folder)):
            raise self._name_is_taken(session)
        return session

    def _name_is_taken(self, session: "StudySession") -> LeadlineError:
        taken = f"{session.location} already has a study named {self.name!r}"
        return LeadlineError(f"{taken}. Give --resume, or another --name.")

    def header_to_resume(self, session: "StudySession", current: Document) -> Document | None:
        """Returns the header of the study to resume, or None for a new one. --force replaces only the folder's own."""
        folder, header = self.request.folder, session.header()
        if not self.request.resume:
            if header and not (self.request.force and header["id"] == _linked_id(folder)):
                raise self._name_is_taken(session)
            return None
        linked, should_exist = linked_study(folder), self.working_database or (folder and folder.best.exists())
        has_moved = self.request.output.is_replacing and (linked["storage"], linked["name"]) != (self.url, self.name)
        if has_moved or (linked and (header["id"] != linked["id"] if header else should_exist)):
            raise LeadlineError(
                f"{self.url or session.location} does not hold this folder's study. Check --storage and --name."
            )
        if header:
            where, old, new = f"The study {self.name!r} in {session.location}", header["space"], current["space"]
            require_same_fingerprint(where, header, current, ("walk.folds", "walk.seeds", "walk.tried"))
            if changed := [name for name in {*old, *new} if old.get(name) != new.get(name)]:
                raise LeadlineError(f"{where}: cannot resume with another search space, at {min(changed)}.")
            in_lots = header.get("in_lots", [name for name in QUANTITY_SETTINGS if name in old])  # as all were at first
            if header["data"]["terms"][1] != NANO and (changed := sorted({*in_lots} ^ {*current["in_lots"]})):
                unit = 'lots, as in "10 lots"' if changed[0] in in_lots else "the instrument's units"
                raise LeadlineError(f"{where}: it searched {changed[0]} in {unit}. Give its values so.")
        elif self.working_database:
            note(f"{session.location} has no study named {self.name!r} to resume, so a new one begins.")
        return header


def linked_study(folder: RunFolder | None) -> Document:
    """Returns the `id`, `name` and `storage` of the study that the folder's manifest names, or nothing."""
    if not (folder and folder.manifest.exists()):
        return {}
    with parsing(folder.manifest):
        return dict(folder.read_manifest()["study"])


def _linked_id(folder: RunFolder | None) -> str | None:
    with suppress(LeadlineError):  # --force also replaces a study whose manifest is damaged
        return linked_study(folder).get("id")
    return None


@dataclass(frozen=True)
class StudySession:
    """Exclusive access to one name in an Optuna storage, whether or not a study has that name yet."""

    backend: BaseStorage
    name: str
    location: str  # for messages

    def header(self) -> Document | None:
        """Returns the id, fingerprint and search space that the study began with, or None if there is no study."""
        if self.name not in optuna.get_all_study_names(self.backend):
            return None
        study = optuna.load_study(study_name=self.name, storage=self.backend)
        header: Document | None = study.user_attrs.get(_HEADER_ATTRIBUTE)
        if header:
            header = versions.STUDY.upgrade(header, Path(self.location))
        elif study.trials:
            raise LeadlineError(f"{self.location}: the study {self.name!r} is not Leadline's. Choose another --name.")
        return header

    def load_or_create(self, header: Document) -> optuna.Study:
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING)
        study = optuna.create_study(
            storage=self.backend, study_name=self.name, direction="maximize", pruner=pruner, load_if_exists=True
        )
        if _HEADER_ATTRIBUTE not in study.user_attrs:
            study.set_user_attr(_HEADER_ATTRIBUTE, {"format_version": versions.STUDY.version, **header})
        return study

    def replace_study(self, source: "StudySession") -> None:
        """Gives this name a copy of the study in another storage."""
        if self.name in optuna.get_all_study_names(self.backend):
            optuna.delete_study(study_name=self.name, storage=self.backend)
        optuna.copy_study(from_study_name=self.name, from_storage=source.backend, to_storage=self.backend)

    def reopen_trial(self, study: optuna.Study, number: int) -> optuna.Trial:
        """Returns a trial that was still running when its process ended."""
        study_id = self.backend.get_study_id_from_name(self.name)
        return optuna.Trial(study, self.backend.get_trial_id_from_study_id_trial_number(study_id, number))


@contextmanager
def open_session(database: Database | None, name: str) -> Iterator[StudySession]:
    """Locks the study's name in the database for the block. Without a database, the study is in memory."""
    with ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        if database is None:
            yield StudySession(InMemoryStorage(), name, "memory")
            return
        engine = stack.enter_context(database.connected())
        if not stack.enter_context(database.lock(engine, f"study {name}", wait=False)):
            raise LeadlineError(f"{database}: another process runs the study {name!r}. To share work out, use --ray.")
        server_options = {"connect_args": {"options": f"-csearch_path={_SCHEMA}"}, "pool_pre_ping": True}
        with database.lock(engine, "study tables", wait=True):
            if not database.file and not sqlalchemy.inspect(engine).has_schema(_SCHEMA):
                with engine.begin() as connection:
                    connection.execute(sqlalchemy.schema.CreateSchema(_SCHEMA))
            backend = RDBStorage(str(database.url), {} if database.file else server_options)
        stack.callback(backend.engine.dispose)
        yield StudySession(backend, name, str(database))
