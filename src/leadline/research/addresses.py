"""`models:/NAME@ALIAS` and `models:/NAME/VERSION`, which stand for a run. Only they need MLflow."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from leadline.runs.folder import RunFolder
from leadline.runtime.errors import LeadlineError
from leadline.runtime.installation import require_extra

if TYPE_CHECKING:
    from leadline.research.registry import Registry

SCHEME = "models:/"
NAME = r"[A-Za-z0-9][\w.-]{0,127}"


class NoRegistry(LeadlineError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"{place}: no model is registered here. Name another registry, or use `leadline models register`."
        )
        self.place = place


def require_names(name: str, alias: str | None = None) -> None:
    if not re.fullmatch(NAME, name):
        raise LeadlineError(f"A model's name is letters, digits, dots, hyphens and underscores, unlike {name!r}.")
    if alias is not None and not re.fullmatch(r"(?i)(?!latest$|v?\d+$)[a-z0-9_-]{1,128}", alias):
        raise LeadlineError(
            f"An alias is letters, digits, hyphens and underscores, and neither a version nor latest, unlike {alias!r}."
        )


@contextmanager
def open_registry(named: object = None, *, create: bool = False) -> Iterator["Registry"]:
    require_extra("registry", "The model registry", "mlflow", "sqlalchemy", "alembic", "psycopg")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # before MLflow is imported
    from leadline.research.database import Database
    from leadline.research.registry import connect

    usual = os.environ.get("LEADLINE_REGISTRY") or platformdirs.user_data_path("leadline") / "registry.db"
    database = Database.named("LEADLINE_REGISTRY", usual) if named is None else Database.named("--registry", named)
    with connect(database, create=create) as registry:
        yield registry


def is_address(run: object) -> bool:
    return isinstance(run, str | os.PathLike) and os.fspath(run).startswith(SCHEME)


def fetched(runs: Any, registry: object = None) -> Any:
    """An address becomes a folder that lasts as long as this process, also in a list. All else stays as it is."""
    if isinstance(runs, list | tuple):
        return [fetched(run, registry) for run in runs]
    if not is_address(runs):
        return runs
    with open_registry(registry) as opened:
        version = opened.find(os.fspath(runs))
        bundle = opened.bundle(version)
    atexit.register(shutil.rmtree, scratch := tempfile.mkdtemp(prefix="leadline-"), ignore_errors=True)
    folder = RunFolder(Path(scratch, f"model-{version['version']}"))
    folder.unzip(bundle)
    return folder.path
