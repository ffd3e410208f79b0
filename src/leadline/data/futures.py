"""Futures' symbols, and the front month."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise

from leadline.data.market import BookKey
from leadline.data.survey import Coverage, Survey

_CONTRACT = r"([A-Z0-9]{1,5}?)[FGHJKMNQUVXZ](?:20\d\d|\d{1,2})"


def root_of(symbol: str) -> str | None:
    """Return ES for the outright contract ESH4, and None for anything else."""
    match = re.fullmatch(_CONTRACT, symbol)
    return match[1] if match else None


def is_spread(symbol: str) -> bool:
    """Return whether `symbol` is like ESH4-ESM4, or the exchange's own ES:BF H4-M4-U4."""
    return re.fullmatch(rf"{_CONTRACT}(-{_CONTRACT})+|[A-Z0-9]{{1,5}}:[A-Z0-9]{{2}}[ :].*", symbol) is not None


def contract_of(book: BookKey) -> tuple[str, str]:
    """Return the key that changes at a roll. Under ES.c.0, or ES with a column of expiries, only the id does.

    Elsewhere a new id means nothing: some venues number their stocks anew each day.
    """
    if book.guessed and not root_of(book.symbol):
        return "", ""
    is_chain = re.search(r"\.[cnv]\.\d+$", book.symbol) or book.instrument_id.startswith(f"{book.symbol} ")
    return book.symbol, book.instrument_id if is_chain else ""


def front_months(surveys: Iterable[Survey]) -> Mapping[int, str]:
    """Return for each day but the first the contract that traded most on the previous day with data.

    Today's volume would be look-ahead. Where the files show no trades, records are counted instead.
    """
    days: dict[int, dict[str, Coverage]] = defaultdict(lambda: defaultdict(Coverage))
    for survey in surveys:
        for (book, day), coverage in survey.items():
            days[day][book.symbol] += coverage
    front = {}
    for before, today in pairwise(sorted(days)):
        # A contract that has expired since cannot be the front month.
        ranked = [(day.volume, day.records, symbol) for symbol, day in days[before].items() if symbol in days[today]]
        if ranked:
            front[today] = max(ranked)[2]
    return front
