"""Notes and progress. Both go to stderr, which leaves stdout to results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `show(done, status)`, which draws a bar on a terminal and writes a line per tenth in a log."""
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        tenths = 10 * done // total

        def log(done: int, status: str) -> None:
            nonlocal tenths
            if 10 * done // total > tenths:
                tenths = 10 * done // total
                note(f"{label} {done:,}/{total:,}  {status}")

        yield log
        return

    columns = (label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda done, status: bar.update(task, completed=done, description=status)
