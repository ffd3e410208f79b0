"""Futures symbols, and following a root's front month."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from leadline.data.market import BookKey
from leadline.data.vendors.survey import Extent

_CONTRACT = r"([A-Z0-9]{1,5}?)[FGHJKMNQUVXZ](?:20\d\d|\d{1,2})"


def root_of(symbol: str) -> str | None:
    """ES for the outright contract ESH4, and None for anything else."""
    match = re.fullmatch(_CONTRACT, symbol)
    return match[1] if match else None


def is_spread(symbol: str) -> bool:
    """Such as ESH4-ESM4, or the exchange's own ES:BF H4-M4-U4."""
    return re.fullmatch(rf"{_CONTRACT}(-{_CONTRACT})+|[A-Z0-9]{{1,5}}:[A-Z0-9]{{2}}[ :].*", symbol) is not None


def contract_of(book: BookKey) -> tuple[str, str]:
    """What must change for a roll. Under a continuous symbol such as ES.c.0 only the id does.

    Elsewhere a new id means nothing: some venues number their stocks anew each day.
    """
    if book.guessed and not root_of(book.symbol):
        return "", ""
    return book.symbol, book.instrument_id if re.search(r"\.[cnv]\.\d+$", book.symbol) else ""


def front_months(places: Iterable[tuple[tuple[BookKey, int], Extent]]) -> Mapping[int, str]:
    """For each day but the first, the contract that traded most on the day with data before it.

    Today's volume would be a look ahead. Where the files show no trades, records are counted instead.
    """
    days: dict[int, dict[str, Extent]] = defaultdict(lambda: defaultdict(Extent))
    for (book, day), extent in places:
        days[day][book.symbol] += extent
    front = {}
    for before, today in zip(sorted(days), sorted(days)[1:], strict=False):
        # One that has expired since is out of the running.
        ranked = [(own.volume, own.records, symbol) for symbol, own in days[before].items() if symbol in days[today]]
        if ranked:
            front[today] = max(ranked)[2]
    return front
