"""How a user's mistake is reported."""

import warnings


class LeadlineError(ValueError):
    """Bad input or settings. The message names the cause and what to try; the command exits with 2."""


class LeadlineWarning(UserWarning):
    """The work went on, but not on quite what the user may think."""


def warn(message: str) -> None:
    warnings.warn(message, LeadlineWarning, stacklevel=2)
