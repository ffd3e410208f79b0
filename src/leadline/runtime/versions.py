"""Which versions of Leadline and its libraries are installed, found without importing them."""

import platform
from importlib import metadata

_LIBRARIES = (
    "leadline",
    "torch",
    "triton",
    "cuda-core",
    "numpy",
    "pyarrow",
    "scikit-learn",
    "databento-dbn",
    "safetensors",
)


def library_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions
