"""What every learner's `--resume` shares."""

from collections.abc import Mapping
from typing import Any

from leadline.runs import settings
from leadline.runs.folder import RunFolder
from leadline.runs.settings import Config
from leadline.runtime.console import note
from leadline.runtime.errors import LeadlineError

CHECKPOINT_SECONDS = 30


def note_fresh_start(folder: RunFolder) -> None:
    note(f"{folder.path} has no checkpoint, so training starts afresh.")


def note_stop(checkpointed_update: int) -> None:
    if checkpointed_update:
        note(
            f"Stopped. Repeat the command with --resume, and no --force, to go on from update {checkpointed_update:,}."
        )


def has_progress(folder: RunFolder) -> bool:
    return folder.checkpoint.exists() or folder.metrics.exists()


def resumed_config(kind: type[Config], folder: RunFolder, given: Mapping[str, Any]) -> Config:
    stored = settings.read_toml(folder.config)
    config = settings.build_config(kind, stored, given)
    before = settings.as_mapping(settings.build_config(kind, stored))
    for name, value in settings.as_mapping(config).items():
        # Reading is checked by its result, the events.
        if value != before[name] and not name.startswith(settings.READ_PREFIXES):
            began = "the default" if before[name] is None else before[name]
            raise LeadlineError(
                f"{folder.path}: cannot resume with {name} = {value}, since the run began with {began}. "
                "Leave the setting out, or start again with --force."
            )
    return config
