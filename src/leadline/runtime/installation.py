"""What is installed: the optional extras, and the versions of Leadline and its libraries."""

import importlib.util
import platform
from importlib import metadata

from leadline.runtime.messages import LeadlineError

_LIBRARIES = (
    "torch",
    "triton",
    "cuda-core",
    "cuda-bindings",
    "numpy",
    "numba",
    "pyarrow",
    "scikit-learn",
    "lightgbm",
    "databento-dbn",
    "safetensors",
)


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise LeadlineError(
            f"{purpose} needs {' and '.join(missing)}. In Leadline's source folder, run: pip install '.[{extra}]'"
        )


def library_versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {"python": platform.python_version()}
    for name in "leadline", *_LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = None
    return versions
