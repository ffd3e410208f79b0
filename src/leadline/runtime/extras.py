"""The optional parts of an installation."""

import importlib.util

from leadline.runtime.errors import LeadlineError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise LeadlineError(
            f"{purpose} needs {' and '.join(missing)}. In Leadline's source folder, run: pip install '.[{extra}]'"
        )
