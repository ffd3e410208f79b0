"""A trial and its result as .npz files, with no pickle."""

import inspect
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from leadline.plasticity.events import prepare_events
from leadline.plasticity.result import Result
from leadline.plasticity.running import run
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import atomic_write

FORMAT_VERSION = 1
_OF_EVENTS = inspect.signature(prepare_events).parameters
_OF_RUN = {name: own for name, own in inspect.signature(run).parameters.items() if name not in ("prepared", "device")}


def run_file(path: Path, device: str) -> Result:
    given, known = _read(path), {**_OF_EVENTS, **_OF_RUN}
    if not np.array_equal(version := given.pop("format_version", FORMAT_VERSION), FORMAT_VERSION):
        raise LeadlineError(f"{path}: format version {version} is not known here. Upgrade Leadline.")
    if unknown := [name for name in given if name not in known]:
        raise LeadlineError(f"{path}: {unknown[0]!r} is no argument. They are: {', '.join(known)}.")
    if missing := [name for name, own in known.items() if own.default is own.empty and name not in given]:
        raise LeadlineError(f"{path} lacks {', '.join(missing)}.")
    try:
        prepared = prepare_events(**{name: own for name, own in given.items() if name in _OF_EVENTS})
        return run(prepared, **{name: own for name, own in given.items() if name in _OF_RUN}, device=device)
    except LeadlineError as error:
        raise LeadlineError(f"{path}: {error}") from error


def _read(path: Path) -> dict[str, Any]:
    """An array without axes stands for its one value."""
    place = str(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            found = {}
            for name in arrays:
                place = f"{path}: {name}"
                found[name] = own.item() if isinstance(own := arrays[name], np.ndarray) and not own.ndim else own
            return found
    except OSError as error:
        raise LeadlineError(f"{place}: cannot read it: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise LeadlineError(f"{place}: not plain arrays as numpy.savez writes them ({error}).") from error


def save(result: Result, path: Path) -> None:
    arrays = {name: getattr(result, name) for name in ("sampled_trace", "final_trace", "snapshots", "delta_after")}
    with atomic_write(path) as file:
        audit, timing = json.dumps(result.audit), json.dumps(result.timing)
        np.savez(file, format_version=FORMAT_VERSION, audit=audit, timing=timing, **arrays)
