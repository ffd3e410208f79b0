"""The version of each stored format, and the migrations that bring older files up to date.

To change a format, append a migration to its `Format`. That raises its version, and every reader then gets the new
layout. Files on disk are never rewritten. Add a folder of fixtures for the new version under tests/fixtures.
"""

import io
import json
import re
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadline.runtime.files import parsing
from leadline.runtime.messages import LeadlineError

Document = dict[str, Any]  # a file's content as it was parsed; its layout depends on the version
Migration = Callable[[Document, Path], Document]  # to the next version; the path is the file's


@dataclass(frozen=True)
class Format:
    name: str
    migrations: tuple[Migration, ...] = ()  # the first takes version 1 to version 2, and so on
    checksum_since: int = 1  # of a safetensors file: the first version that has one

    @property
    def version(self) -> int:
        return 1 + len(self.migrations)

    def require_known(self, version: object, where: object) -> int:
        """Returns the stored version, or raises if a later release wrote it."""
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise LeadlineError(
                f"{where}: the {self.name} has format version {version}, and this Leadline reads up to version "
                f"{self.version}. Upgrade Leadline."
            )
        return version

    def upgrade(self, document: Document, path: Path) -> Document:
        """Returns the document in the current version's layout."""
        for migrate in self.migrations[self.require_known(document["format_version"], path) - 1 :]:
            document = migrate(document, path)
        return document | {"format_version": self.version}


def _add_expected_move(metadata: Document, path: Path) -> Document:
    """Version 1 kept a forecaster's trading coefficients in the metrics.json beside its weights."""
    with parsing(metrics := path.with_name("metrics.json")):
        return metadata | {"expected_move": json.loads(metrics.read_bytes()).get("expected_move")}


def _unpack_warm_start(result: Document, path: Path) -> Document:
    """Version 1 kept the weights for the next fold as one blob: a zipped run folder, or an agent's safetensors."""
    import safetensors.numpy

    arrays = dict(result["arrays"])
    blob, warm_start = arrays.pop("lasting").tobytes(), None
    if blob.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(blob)) as run:
            manifest, blob = json.loads(run.read("manifest.json")), run.read("model.safetensors")
        warm_start = {"horizons": manifest["horizons"], "provenance": manifest["data"]}
    elif blob:
        warm_start = {"horizons": [], "provenance": None}
    if warm_start:
        arrays |= {f"warm_start.{name}": array for name, array in safetensors.numpy.load(blob).items()}
    return result | {"arrays": arrays, "warm_start": warm_start}


def _keep_meaning(settings: Document, path: Path) -> Document:
    """Version 1 had the risk rules on and no limit on a bar's volume, and `data.symbol` also named nameless files."""
    data, costs, risk = settings.get("data"), settings.get("costs", {}), settings.get("risk", {})
    if isinstance(data, dict) and "symbol" in data:
        settings = settings | {"data": {"default_symbol": data["symbol"], **data}}
    # A validation or a study stores only what the user gave, which may say nothing of trading.
    manifest = path.with_name("manifest.json")
    is_research = manifest.is_file() and re.search(rb'"kind": "(validation|study)"', manifest.read_bytes()[:100])
    trades = is_research or settings.keys() & {"costs", "strategy", "risk", "agent", "walk", "tune"}
    if trades and isinstance(costs, dict) and isinstance(risk, dict):
        settings = settings | {"costs": {"volume_share": 0, **costs}, "risk": {"enabled": True, **risk}}
    return settings


def _add_volume_share(document: Document, path: Path) -> Document:
    """In version 1 a bar's volume limited no fill of a paper account, which goes on under that rule."""
    state = document["paper"]
    state["identity"]["terms"]["volume_share"] = [0.0]
    counts = state["accounts"]["counts"]
    counts["cut_by_volume"] = [[[0] for _ in members] for members in counts["orders"]]
    return document | {"paper": state | {"has_volume": False, "sample_ns": 0}}


def _with_optional_keys(document: Document, path: Path) -> Document:
    """The next version only adds keys that readers can do without: a checksum, or more of a run's provenance."""
    return document


MANIFEST = Format("run", (_with_optional_keys,))
SETTINGS = Format("settings file", (_keep_meaning,))
MODEL = Format("model", (_add_expected_move, _with_optional_keys), checksum_since=3)
CHECKPOINT = Format("checkpoint", (_with_optional_keys,), checksum_since=2)
FOLD_RESULT = Format("fold's result", (_unpack_warm_start, _with_optional_keys), checksum_since=3)
STUDY = Format("study")
REGISTERED_MODEL = Format("registered model")
ACTION_LOG = Format("log")
STREAM_STATE = Format("stream's state")
PAPER_STATE = Format("paper account's state", (_add_volume_share,))
