"""Addresses such as `models:/NAME@ALIAS`, which stand for a run wherever one is taken."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from leadline.research.registry import SCHEME, open_registry
from leadline.runs.folder import RunFolder


def is_address(run: object) -> bool:
    return isinstance(run, str | os.PathLike) and os.fspath(run).startswith(SCHEME)


def fetched(runs: Any, registry: object = None) -> Any:
    """Replaces an address, or each one in a list, with a folder that lasts as long as this process."""
    if isinstance(runs, list | tuple):
        return [fetched(run, registry) for run in runs]
    if not is_address(runs):
        return runs
    with open_registry(registry) as opened:
        version = opened.find(os.fspath(runs))
        bundle = opened.read_bundle(version)
    scratch = tempfile.mkdtemp(prefix="leadline-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    folder = RunFolder(Path(scratch, f"model-{version['version']}"))
    folder.unzip(bundle)
    return folder.path
