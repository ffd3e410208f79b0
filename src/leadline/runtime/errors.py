"""How a user's mistake is reported."""

import re
import warnings

_PASSWORD = re.compile(r"(:/+[^\s/:@]*:)\S+@|(?<=password=)[^\s&]+")


class LeadlineError(ValueError):
    """Bad input or settings. The message names the cause and what to try; the command exits with 2."""

    def __init__(self, message: str) -> None:
        # A URL that was given in the wrong place is repeated in the message.
        super().__init__(_PASSWORD.sub(lambda found: f"{found[1]}***@" if found[1] else "***", message))


class TrainingError(LeadlineError):
    """These settings diverge, or do not fit in memory. A study goes on with others."""


class LeadlineWarning(UserWarning):
    """The work went on, but not on quite what the user may think."""


def warn(message: str) -> None:
    warnings.warn(message, LeadlineWarning, stacklevel=2)
