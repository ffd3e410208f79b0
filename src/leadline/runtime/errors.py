"""How a user's mistake is reported."""

import re
import warnings
from collections.abc import Iterable

_PASSWORD = re.compile(r"(?i)(:/+[^\s/:@]*:)\S+@|(?<=password=)[^\s&]+")


def without_passwords(message: str) -> str:
    """A URL that was given in the wrong place is repeated in an error."""
    return _PASSWORD.sub(lambda found: f"{found[1]}***@" if found[1] else "***", message)


class LeadlineError(ValueError):
    """Bad input or settings. The message names the cause and what to try; the command exits with 2."""

    def __init__(self, message: str) -> None:
        super().__init__(without_passwords(message))


class TrainingError(LeadlineError):
    """These settings diverge, or do not fit in memory. A study goes on with others."""


class LeadlineWarning(UserWarning):
    """The work went on, but not on quite what the user may think."""


def warn(message: str) -> None:
    warnings.warn(message, LeadlineWarning, stacklevel=2)


def warn_all(messages: Iterable[str]) -> None:
    for message in messages:
        warn(message)
