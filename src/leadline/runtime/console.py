"""Notes and progress. Both go to stderr, which leaves stdout to results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pydantic import ByteSize
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SILENT = ContextVar("silent", default=False)


def note(message: str) -> None:
    if not _SILENT.get():
        print(message, file=sys.stderr, flush=True)


@contextmanager
def silenced() -> Iterator[None]:
    """Suppresses notes and progress, for a job that is one of many."""
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)


def format_bytes(count: float) -> str:
    return ByteSize(count).human_readable(decimal=True, separator=" ")


@contextmanager
def progress(label: str, total: int, done: int = 0, *, quiet: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, status)`, which draws a bar on a terminal and writes a line per tenth in a log."""
    if quiet or _SILENT.get():
        yield lambda done, status: None
        return
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        tenths = 10 * done // total

        def log(done: int, status: str) -> None:
            nonlocal tenths
            if 10 * done // total > tenths:
                tenths = 10 * done // total
                note(f"{label} {done / total:4.0%}  {status}")

        yield log
        return

    columns = (label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done, status: bar.update(task, completed=done, description=status)
