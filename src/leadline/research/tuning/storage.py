"""Where a study lives, and whether it may begin or go on there."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final

from leadline.research.database import Database
from leadline.research.request import ResearchRequest
from leadline.research.tuning.study import Store
from leadline.runs.folder import RunFolder
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing

KIND: Final = "study"


@dataclass(frozen=True)
class StudyStorage:
    database: Database | None  # if the user named one
    name: str

    @classmethod
    def checked(cls, request: ResearchRequest, storage: object, name: object) -> "StudyStorage":
        folder = request.folder
        stored = stored_home(folder) if request.resume else {}
        if storage is None and (stored.get("storage") or name is not None or (request.resume and not folder)):
            where = f"The study is in {stored['storage']}" if stored.get("storage") else "That needs a database"
            raise LeadlineError(f"{where}. Give its URL with --storage.")
        if storage is None:
            return cls(None, KIND)
        name = name or stored.get("name") or (folder and folder.path.resolve().name)
        if not isinstance(name, str) or len(name) > 200:
            raise LeadlineError("Give the study a --name, of up to 200 characters.")
        database = Database.named("--storage", storage)
        if folder and database.file and database.file.resolve() in [own.resolve() for own in folder.files(KIND)]:
            raise LeadlineError(f"{database.file} is one of the folder's own files. Leave out --storage.")
        with database.connected():
            return cls(database, name)

    def continued(self, store: Store, request: ResearchRequest, now: Mapping[str, Any]) -> dict[str, Any] | None:
        """What the study to go on with began with. --force may replace one only if it is the folder's own."""
        folder, stored, before = request.folder, dict[str, Any](), store.facts()
        with suppress(LeadlineError):
            stored = stored_home(folder)
        if before and not request.resume and not (request.force and before["id"] == stored.get("id")):
            raise LeadlineError(
                f"{store.place} already has a study named {self.name!r}. Give --resume, or another --name."
            )
        if not request.resume:
            return None
        was_made = self.database or (folder and folder.best.exists())
        if stored and (before["id"] != stored["id"] if before else was_made):
            raise LeadlineError(f"{store.place} does not hold this folder's study. Check --storage and --name.")
        if before:
            store.require_same(now)
        elif self.database:
            note(f"{store.place} has no study named {self.name!r} to resume, so a new one begins.")
        return before


def stored_home(folder: RunFolder | None) -> dict[str, Any]:
    if not (folder and folder.manifest.exists()):
        return {}
    with parsing(folder.manifest):
        return dict(folder.read_manifest()["study"])
