"""What the user is told: errors, warnings, notes and progress. They go to stderr, and only results to stdout."""

import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PASSWORD = re.compile(r"(?i)(:/+[^\s/:@]*:)\S+@|(?<=password=)[^\s&]+")
# Controls, line separators, the marks that reorder text, and the surrogates that stand for a file name's bad bytes
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SILENT = ContextVar("silent", default=False)


def printable(text: str) -> str:
    """Writes control characters as escapes, so that no symbol, name or cell can steer the terminal or forge a line."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_lines(*lines: str) -> None:
    """Prints a command's results on stdout."""
    print(*map(printable, lines), sep="\n")


def without_passwords(message: str) -> str:
    """Masks passwords, since an error may repeat a URL that was given in the wrong place."""
    return _PASSWORD.sub(lambda match: f"{match[1]}***@" if match[1] else "***", message)


class LeadlineError(ValueError):
    """Bad input or settings. The message names the cause and what to try; a command exits with 2.

    Examples:
        >>> try:
        ...     leadline.read("no-such-file.csv")
        ... except leadline.LeadlineError as error:
        ...     print(error)
    """

    def __init__(self, message: str) -> None:
        super().__init__(printable(without_passwords(message)))


class TrainingError(LeadlineError):
    """These settings diverge, or do not fit in memory. A study goes on with others."""


class LeadlineWarning(UserWarning):
    """The category of Leadline's warnings: the work went on, but not on quite what the user may think.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("error", leadline.LeadlineWarning)  # a file that is cut off now raises
        ...     market = leadline.read("ESH4.mbp-10.dbn.zst")
    """


def warn(message: str) -> None:
    warnings.warn(printable(message), LeadlineWarning, stacklevel=2)


def warn_all(messages: Iterable[str]) -> None:
    for message in messages:
        warn(message)


def note(message: str) -> None:
    if not _SILENT.get():
        print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def silenced() -> Iterator[None]:
    """Suppresses notes and progress, for a job that is one of many."""
    token = _SILENT.set(True)
    try:
        yield
    finally:
        _SILENT.reset(token)


def format_bytes(count: float) -> str:
    from pydantic import ByteSize

    return ByteSize(count).human_readable(decimal=True, separator=" ")


@contextmanager
def progress(label: str, total: int, done: int = 0, *, quiet: bool = False) -> Iterator[Callable[[int, str], None]]:
    """Yields `show(done, status)`, which draws a bar on a terminal and writes a line per tenth in a log."""
    if quiet or _SILENT.get():
        yield lambda done, status: None
        return
    from rich.console import Console  # here, so that `leadline --help` stays instant
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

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
