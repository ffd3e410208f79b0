"""What users have registered by name, and importing their files. Nothing here is ever read from a run."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from leadline.runtime.messages import LeadlineError

REGISTERED: dict[str, dict[str, Any]] = defaultdict(dict)  # by kind, such as "model", and then by name


def import_plugin(path: Path, settings: dict[str, object]) -> None:
    """Imports `--plugin FILE`. A strategy of that file wins over a built-in one of the same name."""
    module, function = _run_file(path, "--plugin"), str(settings.get("strategy.name"))
    if getattr(module, function, None) is REGISTERED["strategy"].get(name := f"{path.name}:{function}", ()):
        settings["strategy.name"] = name


def _run_file(path: Path, flag: str) -> ModuleType:
    """Runs a user's file. Workers get what it registers by value, so they need no copy of it."""
    import cloudpickle

    module = ModuleType(f"leadline_plugin_{path.stem}")
    module.__file__ = str(path)
    try:
        code = compile(path.read_bytes(), str(path), "exec")
    except (OSError, SyntaxError, ValueError) as error:
        raise LeadlineError(f"{flag} {path}: {getattr(error, 'strerror', None) or error}.") from error
    sys.modules[module.__name__] = module
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    cloudpickle.register_pickle_by_value(module)
    exec(code, vars(module))
    return module


def import_strategy(name: str | None) -> str | None:
    """Imports the file of `FILE.py:FUNCTION`, and returns the strategy's name. Any other name stays as it is."""
    file, _, function = (name or "").rpartition(":")
    if not file and function.endswith(".py"):
        raise LeadlineError(f"--strategy {name}: name the function too, as in {name}:FUNCTION.")
    if not file:
        return name
    found = vars(_run_file(Path(file).expanduser(), "--strategy")).get(function)
    if not (hasattr(found, "with_params") and (known := getattr(found, "name", None))):
        raise LeadlineError(f"--strategy {name}: {file} has no function {function} under @leadline.strategy.")
    REGISTERED["strategy"][known] = found
    return str(known)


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
