"""The version of each stored format, and the migrations that bring older files up to date.

To change a format, append a migration to its `Format`. That raises its version, and every reader then gets the new
layout. Files on disk are never rewritten. Add a folder of fixtures for the new version under tests/fixtures.
"""

import io
import json
import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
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


_QUANTITY = re.compile(r"(\w+\.)*(size|position_limit)(\.low|\.high)?")


def _respelled(settings: Document) -> Document:
    """Version 1 counted quantities in lots, and had a switch for linear contracts. Keys are bare or `section.key`."""

    def in_lots(value: object) -> object:
        if isinstance(value, dict):
            return {end: in_lots(count) if end in ("low", "high") else count for end, count in value.items()}
        if isinstance(value, list):
            return list(map(in_lots, value))
        return f"{value} lot{'s' * (str(value) != '1')}" if re.fullmatch(r"[1-9]\d*", str(value)) else value

    settings = {
        key: in_lots(value) if _QUANTITY.fullmatch(key) else _respelled(value) if isinstance(value, dict) else value
        for key, value in settings.items()
    }
    for key in settings.keys() & {"linear", "costs.linear"}:
        if settings.pop(key):
            settings[key.replace("linear", "contract")] = "linear"
    return settings


_FIRST_NETWORK = {
    "auxiliary": False,
    "embedding": 0,
    "pool": True,
    "skip": False,
    "mirror": False,
    "size_head": False,
    "feature_version": 1,
}
_FIRST_TRAINING = {"shortest_horizon": 30, "epochs": 24}
_FIRST_SIZES = {"tft": {"width": 32}, "deeplob": {"width": 16, "cell": 64}, "tlob": {"width": 8}}
_LATER_CONTROLLERS = ["balance", "divergence", "homeostasis", "levels", "noise", "spacing"]
_AS_IN_VERSION_1 = [  # the settings that came later, at the values that change nothing
    ("costs.volume_share", 0),
    *[("strategy.half_spread", None), ("strategy.levels", 1), ("strategy.level_spacing", 1), ("strategy.requote", 0)],
    *[
        ("walk.pooled", False),
        ("backtest.markouts", None),
        ("backtest.objective", "sharpe"),
        ("backtest.min_round_trips", 30),
    ],
    *((f"model.{name}", value) for name, value in _FIRST_NETWORK.items()),
    *((f"train.{name}", value) for name, value in _FIRST_TRAINING.items()),
    *[("agent.actions", None), ("dqn.max_age", 0), ("components.hidden", 0), ("components.expectile", 0.8)],
    *[("components.without", []), ("components.without", _LATER_CONTROLLERS)],
]


def as_in_job_keys(settings: Document) -> Document:
    """Spells settings as version 1 did, wherever it could say the same: a finished job is found by their hash."""
    spelled = {
        name: int(value.split()[0]) if re.fullmatch(r"\d+ lots?", str(value)) else value
        for name, value in settings.items()
    }
    if spelled["costs.contract"] != "inverse":
        spelled["costs.linear"] = bool(spelled.pop("costs.contract"))
    if spelled.get("model.name") != "lightgbm":
        spelled = {name: value for name, value in spelled.items() if not name.startswith("lightgbm.")}
    if "agent.algo" in spelled and not spelled["strategy.name"]:
        spelled = {name: value for name, value in spelled.items() if not name.startswith("strategy.")}
    return {name: value for name, value in spelled.items() if (name, value) not in _AS_IN_VERSION_1}


def _respell_settings(document: Document, path: Path) -> Document:
    """A validation and a study hold their settings, to check a resumed run against."""
    return document | {"settings": _respelled(document["settings"])} if "settings" in document else document


def _keep_meaning(settings: Document, path: Path) -> Document:
    """Writes out the defaults of version 1, where `data.symbol` also named nameless files."""
    manifest: Document = {}
    with suppress(OSError, ValueError, TypeError):
        manifest |= json.loads(path.with_name("manifest.json").read_bytes())
    defaults: dict[str, Document] = {"data": {}}
    if isinstance(data := settings.get("data"), dict) and "symbol" in data:
        defaults["data"]["default_symbol"] = data["symbol"]
    if re.search(r"(Binance|Bybit)[ \w]* stream'", str(manifest.get("data"))):
        defaults["data"]["merge_quotes"] = False
    # A validation or a study stores only what the user gave, which may say nothing of trading.
    trading = {"costs", "strategy", "risk", "agent", "walk", "tune"}
    if settings.keys() & trading or manifest.get("kind") in ("validation", "study"):
        defaults |= {"costs": {"volume_share": 0, "queue": "conservative"}, "risk": {"enabled": True}}
    for name in *defaults, "strategy", "space":
        if isinstance(section := settings.get(name, {}), dict) and (section := defaults.get(name, {}) | section):
            settings = settings | {name: section if name == "data" else _respelled(section)}
    return settings


def _keep_forecaster(settings: Document, path: Path) -> Document:
    """Writes out the network, the features, the horizons and the length of training that were the defaults."""
    model, train = settings.get("model"), settings.get("train", {})
    if not (isinstance(model, dict) and isinstance(train, dict)):
        return settings
    sizes = {"width": 128, "cell": 128, "head": 64} | _FIRST_SIZES.get(str(model.get("name")), {})
    return settings | {"model": sizes | _FIRST_NETWORK | model, "train": _FIRST_TRAINING | train}


def _keep_agent(settings: Document, path: Path) -> Document:
    """Writes out the defaults that an agent had, and leaves out the controllers that would change its network."""
    if not isinstance(agent := settings.get("agent"), dict):
        return settings
    components = str(agent.get("components"))
    defaults: dict[str, Document] = {
        "agent": {"discount": 0.8},
        "dqn": {"n_step": 1 if re.search(r"(?<![\w-])her(?![\w-])", components) else 2, "priority": 0.5, "max_age": 0},
        "components": {"cvar": 0.9, "hidden": 0, "without": _LATER_CONTROLLERS if "adaptive" in components else []},
    }
    sections = {name: settings.get(name, {}) for name in defaults}
    return settings | {name: defaults[name] | own for name, own in sections.items() if isinstance(own, dict)}


def _keep_blended_networks(manifest: Document, path: Path) -> Document:
    if "blended" not in manifest:
        return manifest
    return manifest | {"blended": [_FIRST_NETWORK | network for network in manifest["blended"]]}


def _add_account_fields(document: Document, path: Path) -> Document:
    """What a paper account of version 1 lacks is zero, so it goes on under the rules that it had."""
    state = document["paper"]
    state["identity"]["terms"] |= {"volume_share": [0.0], "order_level": [0], "inverse": [0]}
    accounts = state["accounts"]
    zeros = [[[0] for _ in members] for members in accounts["working"]]
    accounts |= {"parked_bids": zeros, "parked_asks": zeros}
    accounts["counts"]["cut_by_volume"] = zeros
    accounts["ledger"] |= {"funding": zeros, "coin_cash": zeros, "coin_value": [zeros, zeros]}
    for report in "first_news", "later_news":
        state["orders"][report]["fees"] = state["orders"][report].pop("fee")
    return document | {"paper": state | {"has_volume": False, "sample_ns": 0}}


def _add_ladder(document: Document, path: Path) -> Document:
    """The maker had one level, at the touch."""
    ladder = {"levels": [1], "level_spacing": [1], "requote": [0], "quote_half_spread": [-1.0]}
    document["paper"]["identity"]["terms"] |= ladder
    return document


def _count_cuts_by_rule(document: Document, path: Path) -> Document:
    """One count stood for all the rules that cut a size. It was never shown, so the new ones start at zero."""
    counts = document["paper"]["accounts"]["counts"]
    zeros = [[[0] for _ in members] for members in counts.pop("capped")]
    counts |= dict.fromkeys(("cut_by_limit", "cut_by_kelly", "cut_by_margin"), zeros)
    return document


def _widen_accounts(checkpoint: Document, path: Path) -> Document:
    """An agent's checkpoint holds its accounts as rows of words, and version 1 had fewer."""
    import torch

    if (accounts := checkpoint["tensors"].get("env.accounts")) is None:
        return checkpoint
    exchange, counts, rest = accounts.tensor_split([17, 25], dim=1)
    padded = [torch.nn.functional.pad(part, (0, added)) for part, added in ((exchange, 4), (counts, 1), (rest, 2))]
    return checkpoint | {"tensors": checkpoint["tensors"] | {"env.accounts": torch.cat(padded, 1)}}


def _widen_counts(checkpoint: Document, path: Path) -> Document:
    """Version 2 had one count of cut sizes, which agents left at zero. Three now follow the other counts."""
    if (accounts := checkpoint["tensors"].get("env.accounts")) is None:
        return checkpoint
    words = [*range(26), 27, 28, 29, 26, 26, 26, *range(30, accounts.shape[1])]
    return checkpoint | {"tensors": checkpoint["tensors"] | {"env.accounts": accounts[:, words]}}


def _restart_gauges(checkpoint: Document, path: Path) -> Document:
    """Agents have gauges that version 3 lacked, or had in other shapes. Those start anew."""
    regrouped = "beta1", "beta2", "adam_epsilon", "weight_decay", "weight_bound", "moment_bound"
    dropped = {f"signals.{name}" for name in regrouped}
    tensors = {name: tensor for name, tensor in checkpoint["tensors"].items() if name not in dropped}
    return checkpoint | {"tensors": tensors, "lacks_gauges": True}


def _with_optional_keys(document: Document, path: Path) -> Document:
    """The next version only adds keys that readers can do without: a checksum, provenance or coefficients."""
    return document


MANIFEST = Format("run", (_respell_settings, _keep_blended_networks))
SETTINGS = Format("settings file", (_keep_meaning, _keep_forecaster, _keep_agent))
MODEL = Format("model", (_add_expected_move, _with_optional_keys, _with_optional_keys), checksum_since=3)
CHECKPOINT = Format("checkpoint", (_widen_accounts, _widen_counts, _restart_gauges), checksum_since=2)
FOLD_RESULT = Format("fold's result", (_unpack_warm_start, _with_optional_keys), checksum_since=3)
STUDY = Format("study", (_respell_settings,))
REGISTERED_MODEL = Format("registered model")
ACTION_LOG = Format("log")
STREAM_STATE = Format("stream's state")
PAPER_STATE = Format("paper account's state", (_add_account_fields, _add_ladder, _count_cuts_by_rule))
