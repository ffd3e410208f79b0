"""A run's files as one zip archive, for a database or for another machine."""

import io
import zipfile
from collections.abc import Iterable
from pathlib import Path

from leadline.runs.folder import RunFolder, parsing
from leadline.runtime.errors import LeadlineError
from leadline.runtime.files import atomic_write


def pack(folder: RunFolder, files: Iterable[Path]) -> bytes:
    """Equal files give equal bytes."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in files:
            with parsing(path):
                entry = zipfile.ZipInfo(path.relative_to(folder.path).as_posix())
                archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def unpack(bundle: bytes, folder: RunFolder) -> None:
    """The metrics come last, so that half a run never reads as finished."""
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        known = set(folder.files("agent"))
        if strange := [name for name in archive.namelist() if folder.path / name not in known]:
            raise LeadlineError(f"The stored run holds {strange[0]!r}, which is no file of a run. Upgrade Leadline.")
        for name in sorted(archive.namelist(), key=lambda own: own == folder.metrics.name):
            with atomic_write(folder.path / name) as file:
                file.write(archive.read(name))
