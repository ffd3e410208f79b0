"""Versions and aliases of trained models, in MLflow's registry. Only opening one imports MLflow.

Each version's files are a zipped bundle in the same database, so its URL is all that a machine needs.
"""

import atexit
import datetime
import hashlib
import json
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

import platformdirs

from leadline.runs import versions
from leadline.runs.checksum import read_checked
from leadline.runs.folder import RunFolder, RunKind
from leadline.runs.schemas import AucByHorizon
from leadline.runs.settings import read_toml
from leadline.runtime.files import parsing, scratch_folder
from leadline.runtime.installation import require_extra
from leadline.runtime.messages import LeadlineError

if TYPE_CHECKING:
    import mlflow
    import sqlalchemy

SCHEME = "models:/"
_NAME_PATTERN = r"[A-Za-z0-9][\w.-]{0,127}"
_SOURCE_PREFIX = "leadline-bundle:"
_SCORES = {"forecaster": ("auc", "auc_interval", "log_loss"), "agent": ("net_pnl", "fees", "sharpe", "max_drawdown")}


class ListedScores(TypedDict, total=False):
    """The scores that a listing shows: a forecaster has the first two, and an agent the others."""

    auc: AucByHorizon
    logistic_auc: AucByHorizon
    net_pnl: float
    buy_and_hold_net_pnl: float


class ModelVersion(TypedDict):
    name: str
    version: int
    aliases: list[str]
    created: str
    format_version: int
    kind: RunKind
    symbol: str
    summary: str
    sha256: str  # of the bundle
    config: dict[str, object]
    metrics: ListedScores
    data: dict[str, object]


class ModelListing(TypedDict):
    registry: str
    versions: list[ModelVersion]


class _NoRegistry(LeadlineError):
    def __init__(self, location: str) -> None:
        advice = "Name another registry, or use `leadline models register`."
        super().__init__(f"{location}: no model is registered here. {advice}")
        self.location = location


def require_valid_names(name: str, alias: str | None = None) -> None:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise LeadlineError(f"A model's name is letters, digits, dots, hyphens and underscores, unlike {name!r}.")
    if alias is not None and not re.fullmatch(r"(?i)(?!latest$|v?\d+$)[a-z0-9_-]{1,128}", alias):
        raise LeadlineError(
            f"An alias is letters, digits, hyphens and underscores, and neither a version nor latest, unlike {alias!r}."
        )


@contextmanager
def open_registry(location: object = None, *, create: bool = False) -> Iterator["Registry"]:
    """Locks the registry for the block. Only `create` makes tables, so that a mistyped location gains none."""
    require_extra("registry", "The model registry", "mlflow", "sqlalchemy", "alembic", "psycopg")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads it as it is imported
    import mlflow
    import sqlalchemy

    from leadline.research.database import Database

    default = os.environ.get("LEADLINE_REGISTRY") or platformdirs.user_data_path("leadline") / "registry.db"
    source = ("LEADLINE_REGISTRY", default) if location is None else ("--registry", location)
    database = Database.named(*source)
    if not create and database.file and not database.file.exists():
        raise _NoRegistry(str(database))
    for name in "mlflow.store", "alembic":
        logging.getLogger(name).setLevel(logging.WARNING)
    bundles = sqlalchemy.Table(
        "leadline_bundles",
        sqlalchemy.MetaData(),
        sqlalchemy.Column("sha256", sqlalchemy.String(64), primary_key=True),
        sqlalchemy.Column("content", sqlalchemy.LargeBinary, nullable=False),
    )
    with database.connected() as engine:
        if not create and not sqlalchemy.inspect(engine).has_table(bundles.name):
            raise _NoRegistry(str(database))
        with database.lock(engine, "registry", wait=True):
            client = mlflow.MlflowClient(tracking_uri=str(database.url), registry_uri=str(database.url))
            client.search_registered_models(max_results=1)  # the first call makes MLflow's tables
            bundles.create(engine, checkfirst=True)
            yield Registry(client, engine, bundles, str(database))


@dataclass(frozen=True)
class Registry:
    client: "mlflow.MlflowClient"
    engine: "sqlalchemy.Engine"
    bundles: "sqlalchemy.Table"
    location: str

    def register(self, folder: RunFolder, name: str) -> tuple[ModelVersion, bool]:
        """Stores a run, and returns its version and whether that is new."""
        with parsing(folder.model):
            read_checked(folder.model, versions.MODEL)
        tags, left_out = _run_tags(folder), (folder.checkpoint, *folder.tensorboard.glob("*"))
        files = [file for file in folder.files(folder.read_manifest()["kind"]) if file.exists()]
        bundle = folder.zip(file for file in dict.fromkeys(folder.files_to_load + files) if file not in left_out)
        digest = hashlib.sha256(bundle).hexdigest()
        with self.engine.begin() as connection:  # always written anew, which repairs a damaged copy
            connection.execute(self.bundles.delete().filter_by(sha256=digest))
            connection.execute(self.bundles.insert().values(sha256=digest, content=bundle))
        if same := [version for version in self.versions(name) if version["sha256"] == digest]:
            return same[0], False
        if not self._models(name):
            self.client.create_registered_model(name)
        new = self.client.create_model_version(name, _SOURCE_PREFIX + digest, tags=tags, description=tags["summary"])
        return self.find(f"{name}/{new.version}"), True

    def versions(self, name: str | None = None) -> list[ModelVersion]:
        """Returns the versions by name, oldest first, without what other tools registered in the same database."""
        versions = [
            _parse_version(entry, model.aliases)
            for model in self._models(name)
            for entry in _all_pages(self.client.search_model_versions, f"name = '{model.name}'")
            if entry.source.startswith(_SOURCE_PREFIX)
        ]
        return sorted(versions, key=lambda version: (version["name"], version["version"]))

    def find(self, address: str) -> ModelVersion:
        match = re.fullmatch(rf"({_NAME_PATTERN})(?:@([\w-]+)|/(\d+|latest))", address.removeprefix(SCHEME))
        if not match:
            forms = "models:/NAME@ALIAS, models:/NAME/VERSION or models:/NAME/latest"
            raise LeadlineError(f"{address}: write it as {forms}.")
        name, alias, number = match.groups()
        if not (versions := self.versions(name)):
            known = ", ".join(dict.fromkeys(version["name"] for version in self.versions())) or "none"
            raise LeadlineError(f"{self.location} has no model named {name!r}. It has: {known}.")
        if "latest" in (alias, number):
            return versions[-1]
        by_alias = {name: version for version in versions for name in version["aliases"]}
        by_key = by_alias if alias else {str(version["version"]): version for version in versions}
        if (key := alias or str(int(number))) not in by_key:
            known = ", ".join(by_key) or "none"
            raise LeadlineError(f"{name} has no {'alias' if alias else 'version'} {key}. It has: {known}.")
        return by_key[key]

    def promote(self, version: ModelVersion, alias: str) -> str:
        """Points the alias at the version, and returns a sentence that says what changed."""
        name, number = version["name"], version["version"]
        before = {other["version"] for other in self.versions(name) if alias in other["aliases"]} - {number}
        self.client.set_registered_model_alias(name, alias, str(number))
        return f"{SCHEME}{name}@{alias} is version {number}{f', and was {before.pop()}' if before else ''}."

    def read_bundle(self, version: ModelVersion) -> bytes:
        what = f"{version['name']} version {version['version']}"
        versions.REGISTERED_MODEL.require_known(version["format_version"], what)
        with self.engine.connect() as connection:
            row = connection.execute(self.bundles.select().filter_by(sha256=version["sha256"])).first()
        if row is None or hashlib.sha256(row.content).hexdigest() != version["sha256"]:
            raise LeadlineError(f"{self.location}: the files of {what} are missing or damaged. Register its run again.")
        return bytes(row.content)

    def _models(self, name: str | None) -> list[Any]:
        if name is not None:
            require_valid_names(name)
        models = _all_pages(self.client.search_registered_models, name and f"name = '{name}'")
        return [model for model in models if re.fullmatch(_NAME_PATTERN, model.name)]


def list_models(location: str | None, name: str | None) -> ModelListing:
    """Returns the versions of one model, which must exist, or of all. A registry that is not there yet has none."""
    try:
        with open_registry(location) as registry:
            if name is not None:
                registry.find(f"{name}/latest")
            return {"registry": registry.location, "versions": registry.versions(name)}
    except _NoRegistry as error:
        if name is not None:
            raise
        return {"registry": error.location, "versions": []}


def _all_pages(search: Callable[..., Any], condition: str | None) -> list[Any]:
    pages = [search(filter_string=condition)]
    while pages[-1].token:
        pages.append(search(filter_string=condition, page_token=pages[-1].token))
    return [entry for page in pages for entry in page]


def _run_tags(folder: RunFolder) -> dict[str, str]:
    """Returns a tag for each score and setting, which MLflow's own pages show and search."""
    manifest, metrics = folder.read_manifest(), folder.read_metrics()
    with parsing(folder.path):
        kind, data = manifest["kind"], manifest["data"]
        scores, headline = {name: metrics[name] for name in _SCORES[kind]}, _SCORES[kind][0]
        scores |= {f"{name}_{headline}": baseline[headline] for name, baseline in metrics["baselines"].items()}
        hashes = {"events_sha256": data["events_sha256"]}
        for number, file in enumerate(data["files"], 1):
            hashes[f"file_{number}"] = {"name": file["name"], "sha256": file["sha256"]}
        tags = {"kind": kind, "symbol": data["symbol"], "summary": metrics["summary"]}
    for group, values in ("config", read_toml(folder.config)), ("metrics", scores), ("data", hashes):
        tags |= {f"{group}.{name}": json.dumps(value, default=str) for name, value in values.items()}
    return {"format_version": str(versions.REGISTERED_MODEL.version), **tags}


def _parse_tags(tags: dict[str, str], prefix: str) -> Any:
    """Returns the JSON object that `_run_tags` spread over the tags with this prefix."""
    values = {name.removeprefix(prefix): tags[name] for name in sorted(tags) if name.startswith(prefix)}
    for name, text in values.items():
        with suppress(ValueError):  # a tag that was added with MLflow's own tools need not be JSON
            values[name] = json.loads(text)
    return values


def _parse_version(entry: Any, aliases: dict[str, str]) -> ModelVersion:
    tags = entry.tags
    data = _parse_tags(tags, "data.")
    files = [data[f"file_{number}"] for number in range(1, len(data)) if f"file_{number}" in data]
    created = datetime.datetime.fromtimestamp(entry.creation_timestamp // 1000, datetime.UTC)
    return {
        "name": entry.name,
        "version": int(entry.version),
        "aliases": sorted(alias for alias, number in aliases.items() if int(number) == int(entry.version)),
        "created": f"{created:%Y-%m-%dT%H:%M:%SZ}",
        "format_version": int(tags["format_version"]),
        "kind": tags["kind"],
        "symbol": tags["symbol"],
        "summary": tags["summary"],
        "sha256": entry.source.removeprefix(_SOURCE_PREFIX),
        "config": _parse_tags(tags, "config."),
        "metrics": _parse_tags(tags, "metrics."),
        "data": {"events_sha256": data["events_sha256"], "files": files},
    }


def is_address(run: object) -> bool:
    return isinstance(run, str | os.PathLike) and os.fspath(run).startswith(SCHEME)


@contextmanager
def fetching(runs: Any, registry: object = None) -> Iterator[Any]:
    """Replaces an address, or each one in a list, with a folder that lasts for the block."""
    with ExitStack() as stack:
        if isinstance(runs, list | tuple):
            runs = [stack.enter_context(fetching(run, registry)) for run in runs]
        elif is_address(runs):
            with open_registry(registry) as opened:
                version = opened.find(os.fspath(runs))
                bundle = opened.read_bundle(version)
            runs = stack.enter_context(scratch_folder()) / f"model-{version['version']}"
            RunFolder(runs).unzip(bundle)
        yield runs


def fetch_runs(runs: Any) -> Any:
    """Like `fetching`, for a command: the folders last as long as its process."""
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(fetching(runs))
