"""`train --init`: going on from a finished run's weights, on new data."""

from pathlib import Path
from typing import Any

from leadline.data.market import Market, iso
from leadline.features.splits import Split
from leadline.forecast.config import ForecastConfig
from leadline.forecast.provenance import Provenance
from leadline.forecast.reading import INHERITED_READ_SETTINGS
from leadline.forecast.stored import checked_manifest
from leadline.runs import settings
from leadline.runs.folder import RunFolder
from leadline.runtime.errors import LeadlineError, warn

# These suit one run's data or one machine, and not the next.
_NOT_INHERITED = "steps", "lanes", "window", "validate_every", "data_memory", "init", "tensorboard", "route_at"


def refresh_config(given: settings.Settings, folder: RunFolder | None) -> ForecastConfig:
    """The parent's settings under the user's. Its model and its horizons cannot change."""
    if str(given["train.init"]).startswith("models:/"):
        raise LeadlineError(
            "--init takes a run's folder. Copy the registered run into one with `leadline models pull`."
        )
    parent = RunFolder(Path(str(given["train.init"])).expanduser())
    if not parent.manifest.is_file():
        raise LeadlineError(f"{parent.path}: no run here to start from. It was named by --init, or by train.init.")
    parent.require_finished()
    if folder and folder.path.resolve() == parent.path.resolve():
        raise LeadlineError(f"{parent.path}: a refreshed run needs a folder of its own, so that this one is kept.")
    manifest, name = checked_manifest(parent), parent.read_metrics().get("model")
    if name in ("blend", "logistic"):
        advice = "Refresh its members and blend them again." if name == "blend" else "Train it without --init."
        raise LeadlineError(f"{parent.path}: this {name} run has no network of its own to go on from. {advice}")
    inherited: dict[str, Any] = {
        name: value
        for name, value in settings.read_toml(parent.config).items()
        if name.startswith(("model.", "controllers.", "train.", "score.", "tuned.", *INHERITED_READ_SETTINGS))
        and name.split(".")[1] not in _NOT_INHERITED
    }
    inherited.setdefault("train.horizons", manifest["horizons"])
    if len(inherited.get("train.horizon_weights") or manifest["horizons"]) != len(inherited["train.horizons"]):
        del inherited["train.horizon_weights"]  # they were for the default horizons, of which some did not fit
    before, config = (settings.build_config(ForecastConfig, inherited, own) for own in ({}, given))
    changed = [f"model.{key}" for key, value in config.model if value != getattr(before.model, key)]
    changed += ["train.horizons"] * (set(config.train.horizons or ()) != set(before.train.horizons or ()))
    if changed:
        raise LeadlineError(
            f"A refreshed run keeps the model and the horizons of {parent.path}. Leave out {changed[0]}."
        )
    return config


def require_unseen_test(parent: Provenance, market: Market, split: Split) -> None:
    """`parent` describes what the starting weights learned from."""
    seen = parent.seen_events(market)
    if seen.stop > split.test.start:
        raise LeadlineError(
            f"The run to start from learned from events up to {iso(market.ts[seen.stop - 1])}, and the test part "
            f"starts at {iso(market.ts[split.test.start])}, so its scores would mean nothing. Give later data, or a "
            "later --test-from."
        )
    if parent.training_events(market).stop > split.validation.start:
        warn("The run to start from was trained on some of this validation part, which will favour its weights.")
    if (latest := parent.learned_until_ts) > market.ts[split.test.start] and not market.synthetic:
        warn(f"The run to start from learned up to {iso(latest)}, later than this test part starts.")
