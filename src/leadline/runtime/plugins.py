"""What users have registered by name, and importing their files. Nothing here is ever read from a run."""

import sys
import types
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leadline.runtime.messages import LeadlineError

REGISTERED: dict[str, dict[str, Any]] = defaultdict(dict)  # by kind, such as "model", and then by name


def import_plugin(path: Path) -> None:
    """Runs a user's file. Workers get what it registers by value, so they need no copy of it."""
    import cloudpickle

    module = types.ModuleType(f"leadline_plugin_{path.stem}")
    module.__file__ = str(path)
    try:
        code = compile(path.read_bytes(), str(path), "exec")
    except (OSError, SyntaxError, ValueError) as error:
        raise LeadlineError(f"--plugin {path}: {getattr(error, 'strerror', None) or error}.") from error
    sys.modules[module.__name__] = module
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    cloudpickle.register_pickle_by_value(module)
    exec(code, vars(module))


@contextmanager
def registered(kind: str, name: str, thing: object) -> Iterator[None]:
    """Registers something for the block alone."""
    before = dict(REGISTERED[kind])
    REGISTERED[kind][name] = thing
    try:
        yield
    finally:
        del REGISTERED[kind][name]
        REGISTERED[kind].update(before)


def file_of(thing: object) -> str:
    """Returns the name of the file that defines a function or a class, or "" if it has none."""
    return Path(getattr(sys.modules.get(getattr(thing, "__module__", "")), "__file__", None) or "").name
