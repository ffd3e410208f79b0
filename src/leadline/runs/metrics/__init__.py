"""The layouts of metrics.json and charts.json for each kind of run. The user docs define every key."""

from typing import TypedDict


class Span(TypedDict):
    """A range of events: how many, and the times of the first and the last."""

    events: int
    start: str
    end: str
