"""Versions and aliases in MLflow's registry. The runs' files are in the same database, so its URL is all that a
machine needs.
"""

import datetime
import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import sqlalchemy
from mlflow import MlflowClient

from leadline.research.addresses import NAME, SCHEME, NoRegistry, require_names
from leadline.research.database import Database
from leadline.runs.folder import RunFolder, RunKind
from leadline.runs.settings import read_toml
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import parsing

FORMAT_VERSION = 1
_SCORES = {"forecaster": ("auc", "auc_interval", "log_loss"), "agent": ("net_pnl", "fees", "sharpe", "max_drawdown")}
_SOURCE = "leadline-bundle:"
_BUNDLES = sqlalchemy.Table(
    "leadline_bundles",
    sqlalchemy.MetaData(),
    sqlalchemy.Column("sha256", sqlalchemy.String(64), primary_key=True),
    sqlalchemy.Column("content", sqlalchemy.LargeBinary, nullable=False),
)

Version = dict[str, Any]


@contextmanager
def connect(database: Database, *, create: bool) -> Iterator["Registry"]:
    """Only registering makes tables, so that a mistyped place gains none."""
    nothing = NoRegistry(str(database))
    if not create and database.file and not database.file.exists():
        raise nothing
    for name in "mlflow.store", "alembic":
        logging.getLogger(name).setLevel(logging.WARNING)
    with database.connected() as engine:
        if not create and not sqlalchemy.inspect(engine).has_table(_BUNDLES.name):
            raise nothing
        with database.claimed(engine, "registry", wait=True):
            url = str(database.url)
            client = MlflowClient(tracking_uri=url, registry_uri=url)
            client.search_registered_models(max_results=1)  # the first call makes MLflow's tables
            _BUNDLES.create(engine, checkfirst=True)
            yield Registry(client, engine, str(database))


class Registry:
    def __init__(self, client: MlflowClient, engine: sqlalchemy.Engine, place: str) -> None:
        self._client, self._engine, self.place = client, engine, place

    def register(self, folder: RunFolder, name: str) -> tuple[Version, bool]:
        """The run's version, and whether that is new."""
        tags = _tags(folder)
        left_out = folder.checkpoint, *folder.tensorboard.glob("*")
        files = [own for own in folder.files(cast(RunKind, tags["kind"])) if own.exists() and own not in left_out]
        bundle = folder.zip(dict.fromkeys([*folder.files_to_load, *files]))
        digest = hashlib.sha256(bundle).hexdigest()
        with self._engine.begin() as connection:  # written anew, which mends a damaged copy
            connection.execute(_BUNDLES.delete().where(_BUNDLES.c.sha256 == digest))
            connection.execute(_BUNDLES.insert().values(sha256=digest, content=bundle))
        if same := [own for own in self.versions(name) if own["sha256"] == digest]:
            return same[0], False
        if not self._models(name):
            self._client.create_registered_model(name)
        made = self._client.create_model_version(name, _SOURCE + digest, tags=tags, description=tags["summary"])
        return self.find(f"{name}/{made.version}"), True

    def versions(self, name: str | None = None) -> list[Version]:
        """Oldest first. What other tools registered in the same database is left out."""
        found = []
        for model in self._models(name):
            listed = _all_pages(self._client.search_model_versions, f"name = '{model.name}'")
            found += [_described(own, model.aliases) for own in listed if own.source.startswith(_SOURCE)]
        return sorted(found, key=lambda own: (own["name"], own["version"]))

    def find(self, address: str) -> Version:
        match = re.fullmatch(rf"({NAME})(?:@([\w-]+)|/(\d+|latest))", address.removeprefix(SCHEME))
        if not match:
            raise LeadlineError(
                f"{address}: write it as models:/NAME@ALIAS, models:/NAME/VERSION or models:/NAME/latest."
            )
        name, alias, number = match.groups()
        if not (versions := self.versions(name)):
            known = ", ".join(dict.fromkeys(own["name"] for own in self.versions())) or "none"
            raise LeadlineError(f"{self.place} has no model named {name!r}. It has: {known}.")
        for own in reversed(versions):
            if "latest" in (alias, number) or alias in own["aliases"] or (number and int(number) == own["version"]):
                return own
        known = ", ".join(str(key) for own in versions for key in (own["aliases"] if alias else [own["version"]]))
        raise LeadlineError(
            f"{name} has no {'alias' if alias else 'version'} {alias or number}. It has: {known or 'none'}."
        )

    def promote(self, version: Version, alias: str) -> str:
        """Says what changed."""
        name, number = version["name"], version["version"]
        before = [own["version"] for own in self.versions(name) if alias in own["aliases"] and own["version"] != number]
        self._client.set_registered_model_alias(name, alias, str(number))
        return f"{SCHEME}{name}@{alias} is version {number}{f', and was {before[0]}' if before else ''}."

    def bundle(self, version: Version) -> bytes:
        named = f"{version['name']} version {version['version']}"
        if version["format_version"] != FORMAT_VERSION:
            raise LeadlineError(f"{named} is stored in the format {version['format_version']}. Upgrade Leadline.")
        with self._engine.connect() as connection:
            content = connection.scalar(
                sqlalchemy.select(_BUNDLES.c.content).where(_BUNDLES.c.sha256 == version["sha256"])
            )
        if content is None or hashlib.sha256(content).hexdigest() != version["sha256"]:
            raise LeadlineError(f"{self.place}: the files of {named} are missing or damaged. Register its run again.")
        return bytes(content)

    def _models(self, name: str | None) -> list[Any]:
        if name is not None:
            require_names(name)
        models = _all_pages(self._client.search_registered_models, name and f"name = '{name}'")
        return [own for own in models if re.fullmatch(NAME, own.name)]


def _all_pages(search: Any, condition: str | None) -> list[Any]:
    found = list(page := search(filter_string=condition))
    while page.token:
        found += (page := search(filter_string=condition, page_token=page.token))
    return found


def _tags(folder: RunFolder) -> dict[str, str]:
    """A tag for each figure and setting, which MLflow's own pages show and search."""
    manifest, metrics = folder.read_manifest(), folder.read_metrics()
    with parsing(folder.path):
        kind, data = manifest["kind"], manifest["data"]
        scores = {name: metrics[name] for name in _SCORES[kind]}
        for name, own in metrics["baselines"].items():
            scores[f"{name}_{_SCORES[kind][0]}"] = own[_SCORES[kind][0]]
        hashes = {"events_sha256": data["events_sha256"]}
        hashes |= {f"file_{n}": {key: own[key] for key in ("name", "sha256")} for n, own in enumerate(data["files"], 1)}
        plain = {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "symbol": data["symbol"],
            "summary": metrics["summary"],
        }
    groups = {"config": read_toml(folder.config), "metrics": scores, "data": hashes}
    tags = {
        f"{group}.{name}": json.dumps(own, default=str)
        for group, values in groups.items()
        for name, own in values.items()
    }
    return {name: str(own) for name, own in plain.items()} | tags


def _tag_value(text: str) -> Any:
    """A tag that was added with MLflow's own tools need not be JSON."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def _described(version: Any, aliases: dict[str, Any]) -> Version:
    tags: dict[str, str] = version.tags
    config, metrics, data = (
        {name.removeprefix(group): _tag_value(own) for name, own in sorted(tags.items()) if name.startswith(group)}
        for group in ("config.", "metrics.", "data.")
    )
    created = datetime.datetime.fromtimestamp(version.creation_timestamp // 1000, datetime.UTC)
    return {
        "name": version.name,
        "version": int(version.version),
        "aliases": sorted(alias for alias, own in aliases.items() if int(own) == int(version.version)),
        "created": f"{created:%Y-%m-%dT%H:%M:%SZ}",
        "format_version": int(tags["format_version"]),
        **{name: tags[name] for name in ("kind", "symbol", "summary")},
        "sha256": version.source.removeprefix(_SOURCE),
        "config": config,
        "metrics": metrics,
        "data": {
            "events_sha256": data.pop("events_sha256"),
            "files": [data[f"file_{n + 1}"] for n in range(len(data)) if f"file_{n + 1}" in data],
        },
    }
