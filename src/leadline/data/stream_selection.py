"""Choosing among the streams that recordings hold of one book, such as several depths or speeds."""

from leadline.data.survey import Survey
from leadline.data.vendors.reader import Reader


def select_streams(surveys: dict[Reader, Survey]) -> dict[Reader, Survey]:
    """Return the surveys with only the streams to read."""
    return surveys
