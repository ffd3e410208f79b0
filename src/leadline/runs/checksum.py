"""The header of Leadline's safetensors files: their format's version, their metadata and their checksum.

The checksum is the SHA-256 of the whole file as it is with zeros in the checksum's place.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors

from leadline.runs.versions import Document, Format
from leadline.runtime.files import atomic_write

_BLANK = "0" * 64
_HEAD_BYTES = 256  # the metadata leads the file, and the checksum leads the metadata


def write_checked(
    path: Path, format: Format, metadata: Mapping[str, object], serialize: Callable[[dict[str, str]], bytes]
) -> None:
    """Writes the file that `serialize` makes, given the header."""
    # One metadata key: safetensors orders several at random, and equal runs should be equal files.
    content = serialize({"leadline": json.dumps({"sha256": _BLANK, "format_version": format.version, **metadata})})
    with atomic_write(path) as file:
        file.write(content[:_HEAD_BYTES].replace(_BLANK.encode(), hashlib.sha256(content).hexdigest().encode(), 1))
        file.write(memoryview(content)[_HEAD_BYTES:])


def read_checked(path: Path, format: Format) -> Document:
    """Returns the metadata, in its stored version. Raises `ValueError` if the file is not as it was written."""
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            metadata = dict(json.loads(stored.metadata()["leadline"]))
    except safetensors.SafetensorError as error:
        raise ValueError(error) from error
    if format.require_known(metadata["format_version"], path) >= format.checksum_since or "sha256" in metadata:
        checksum = str(metadata.pop("sha256"))
        with path.open("rb") as file:
            digest = hashlib.sha256(file.read(_HEAD_BYTES).replace(checksum.encode(), _BLANK.encode(), 1))
            if hashlib.file_digest(file, lambda: digest).hexdigest() != checksum:
                raise ValueError("its content does not match its checksum")
    return metadata
