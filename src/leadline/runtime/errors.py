"""How a user's mistake is reported."""

import re
import warnings
from collections.abc import Iterable

_PASSWORD = re.compile(r"(?i)(:/+[^\s/:@]*:)\S+@|(?<=password=)[^\s&]+")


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
        super().__init__(without_passwords(message))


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
    warnings.warn(message, LeadlineWarning, stacklevel=2)


def warn_all(messages: Iterable[str]) -> None:
    for message in messages:
        warn(message)
