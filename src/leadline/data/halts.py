"""Trading halts, from the exchange's status records."""

from collections.abc import Iterator

from leadline.data.events import ReadStats, Updates
from leadline.data.selection import Selection


def apply_halts(batches: Iterator[Updates], selection: Selection, stats: ReadStats) -> Iterator[Updates]:
    return batches
