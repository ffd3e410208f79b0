"""Writing files atomically, and reporting failures to write or parse them by the file's name."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from leadline.runtime.messages import LeadlineError
from leadline.runtime.termination import unwinding_on_sigterm


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Reports a full disk, and the like, with the file's name."""
    try:
        yield
    except OSError as error:
        raise LeadlineError(f"{path}: cannot write it: {error.strerror or error}.") from error


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file beside `path`, and renames it into place once it is complete and on disk."""
    partial = path.parent / f".{path.name}.{os.getpid()}.partial"
    with unwinding_on_sigterm(), write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def remove_partials(folder: Path, names: str) -> None:
    """Removes what a killed `atomic_write` left of the files whose names match this regular expression."""
    for path in folder.glob(".*.partial"):
        if re.fullmatch(rf"\.({names})\.\d+\.partial", path.name):
            path.unlink(missing_ok=True)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with unwinding_on_sigterm(), tempfile.TemporaryDirectory(prefix="leadline-") as folder:
        yield Path(folder)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def cache_folder() -> Path:
    override = os.environ.get("LEADLINE_CACHE_DIR")
    return Path(override).expanduser() if override else platformdirs.user_cache_path("leadline")


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Reports any failure to make sense of a stored file as damage to that file."""
    try:
        yield
    except LeadlineError:
        raise
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise LeadlineError(
            f"{path}: missing or damaged ({type(error).__name__}: {error}). Restore it, or make it again."
        ) from error
