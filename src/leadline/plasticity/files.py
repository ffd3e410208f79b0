"""Reads a trial from an .npz file and writes its result to another, with no pickle."""

import inspect
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from leadline.plasticity.inputs import prepare_events
from leadline.plasticity.trials import Result, run
from leadline.runtime.files import atomic_write
from leadline.runtime.messages import LeadlineError

FORMAT_VERSION = 1
_EVENT_PARAMETERS = inspect.signature(prepare_events).parameters
_ALL_PARAMETERS = {**_EVENT_PARAMETERS, **inspect.signature(run).parameters}
_FILE_PARAMETERS = {name: value for name, value in _ALL_PARAMETERS.items() if name not in ("prepared", "device")}


def run_file(path: Path, device: str) -> Result:
    arguments = _read_arguments(path)
    if not np.array_equal(version := arguments.pop("format_version", FORMAT_VERSION), FORMAT_VERSION):
        raise LeadlineError(f"{path}: format version {version} is not known here. Upgrade Leadline.")
    if unknown := [name for name in arguments if name not in _FILE_PARAMETERS]:
        raise LeadlineError(f"{path}: {unknown[0]!r} is no argument. They are: {', '.join(_FILE_PARAMETERS)}.")
    required = [name for name, parameter in _FILE_PARAMETERS.items() if parameter.default is parameter.empty]
    if missing := [name for name in required if name not in arguments]:
        raise LeadlineError(f"{path} lacks {', '.join(missing)}.")
    try:
        prepared = prepare_events(**{name: arguments.pop(name) for name in _EVENT_PARAMETERS if name in arguments})
        return run(prepared, **arguments, device=device)
    except LeadlineError as error:
        raise LeadlineError(f"{path}: {error}") from error


def _read_arguments(path: Path) -> dict[str, Any]:
    """Returns the file's arrays by name. An array without axes becomes its one value."""
    location = str(path)
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            arguments = {}
            for name in arrays:
                location = f"{path}: {name}"
                value = arrays[name]
                arguments[name] = value.item() if isinstance(value, np.ndarray) and not value.ndim else value
            return arguments
    except OSError as error:
        raise LeadlineError(f"{location}: cannot read it: {error.strerror or error}.") from error
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise LeadlineError(f"{location}: not plain arrays as numpy.savez writes them ({error}).") from error


def save_result(result: Result, path: Path) -> None:
    arrays = {name: getattr(result, name) for name in ("sampled_trace", "final_trace", "snapshots", "delta_after")}
    with atomic_write(path) as file:
        audit, timing = json.dumps(result.audit), json.dumps(result.timing)
        np.savez(file, format_version=FORMAT_VERSION, audit=audit, timing=timing, **arrays)
