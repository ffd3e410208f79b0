"""What a file's name says of its instrument, for data that names none."""

import os
import re
from collections.abc import Sequence
from pathlib import PurePath

_EXTENSIONS = (
    r"(?i)(\.(csv|tsv|txt|dat|data|jsonl?|parquet|pq|snappy|feather|arrow|np[yz]|dbn|gz|zstd?|bz2|xz|zip|tar))+$"
)
_YEAR, _MONTH, _DAY = r"(?:19[7-9]\d|20\d\d)", r"(?:0[1-9]|1[0-2])", r"[0-3]\d"
_DATES_AND_PARTS = re.compile(
    rf"(?<!\d)(?:{_YEAR}[-_.]?{_MONTH}[-_.]?{_DAY}(?:[-_T ]?\d\d(?:[-_:.]?\d\d){{0,2}}Z?)?"
    rf"|{_DAY}[-_.]{_DAY}[-_.]{_YEAR}|20[1-3]\d{_MONTH})(?!\d)"
    r"|^(?:part|chunk)[-_.]\d.*|[0-9a-f]{32}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
)
_COUNT = re.compile(rf"\d{{1,3}}|0000\d|{_YEAR}|\d{{8,}}")  # a part, a year or a time; other numbers are stocks' codes
_ORDINARY_WORD = re.compile(
    r"(?i)(agg|order)?(data|book|orderbook|depth|level|quote|tick|snapshot|trade|print|tape|bar|candle|kline|ohlcv?|price"
    r"|(funding)?rate|funding"
    r"|lob|l|mbp|mbo|t?bbo|nbbo|market|table|file|part|chunk|day|date|week|month|year|q|h|am|pm|morning|afternoon|night"
    r"|train|val|valid|validation|test|copy|jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?"
    r"|sep(tember)?|oct(ober)?|nov(ember)?|dec(ember)?|daily|hourly|weekly|monthly|intraday|minute|history|historical"
    r"|\d+(s|sec|m|min|minute|h|hour|d|day|w|mo))s?\d*"
)
# Tickers that would pass for a count or a date: 2020.HK, 00005, and NinjaTrader's ES 03-24.
_NUMBERED_TICKER = re.compile(r"\d{1,6}\.[A-Z]{1,3}(?![A-Za-z\d])|\d{5}$|[A-Z\d]+ \d\d-\d\d(?![-\d])")


def symbol_in_name(path: str) -> str:
    """Returns the symbol in a folder such as symbol=AAPL, or else the name up to any dot, date or part number."""
    if folder := re.search(r"(?:^|/)(?:symbol|ticker)=([^/]+)/", path):
        return folder[1]
    name = re.sub(_EXTENSIONS, "", PurePath(re.sub(r"(?<=\.npz)/.*", "", path)).name)
    if ticker := _NUMBERED_TICKER.match(name) or re.match(r"[A-Z]+\.[A-Z]{1,2}(?![A-Za-z\d])", name):  # BRK.B
        return ticker[0]
    stem = name.split(".")[0]
    return re.split(r"[-_ ]\d", stem)[0] or stem


def distinctive_words(name: str) -> list[str]:
    """Returns the words of a name that may tell one instrument from another: no dates, parts, or words like "book"."""
    name, separated = re.sub(_EXTENSIONS, "", name), r"[^-_ .,()=]+"
    if numbered := _NUMBERED_TICKER.match(name):
        return re.findall(separated, numbered[0]) + distinctive_words(name[numbered.end() :])
    words = re.findall(separated, _DATES_AND_PARTS.sub(" ", name))
    ticker = words[:1] if words and words[0].isupper() else []  # PM and MAR are stocks
    return ticker + [
        word for word in words[len(ticker) :] if not (_COUNT.fullmatch(word) or _ORDINARY_WORD.fullmatch(word))
    ]


def distinctive_names(paths: Sequence[str]) -> list[str]:
    """Returns a name for each file, which files of one instrument share. It is empty if nothing tells the file apart.

    Where a file's own name says nothing, as in AAPL/2024-03-01.csv, or has no capitals while a folder's is in them, the
    folders below the common one count. If those say nothing, that one counts, if it is in capitals.
    """
    paths = [os.path.abspath(path) for path in paths]  # noqa: PTH100
    root = os.path.commonpath(paths) if paths else ""
    names = []
    for path in paths:
        *folders, name = PurePath(path).relative_to(root).parts or [PurePath(path).name]
        words, of_folders = distinctive_words(name), [word for part in folders for word in distinctive_words(part)]
        if not words or ("".join(words).islower() and any(map(str.isupper, of_folders))):
            words = of_folders
        names.append(symbol_in_name(path) if re.search("/(symbol|ticker)=", path) else "_".join(words))
    folder = PurePath(root).parent.name if len(set(paths)) == 1 else PurePath(root).name
    return [folder] * len(names) if folder.isupper() and not any(names) else names


def listed(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
