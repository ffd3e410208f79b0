"""Telling from a header, and from the user's mapping, what a table holds and where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from leadline.data.config import ColumnsConfig
from leadline.data.io.text import normalise_name
from leadline.data.market import LEVELS
from leadline.runtime.errors import LeadlineError

MAX_COLUMNS, MAX_LEVELS = 10_000, 1000
LEVEL_PARTS = "bid_price", "bid_size", "ask_price", "ask_size"
BAR_PRICES = "open", "high", "low", "close"
Holding = Literal["levels", "orders", "changes", "bars", "trades", "definitions"]

# Names are compared in lower case, without anything but letters and digits. Earlier ones are preferred.
_TIMES = (
    *("tsrecv", "localtimestamp", "localts", "(recv|received?|receipt)(time|timestamp|ts|at)"),
    *("closetime", "tsevent", "eventtime", "timestamp", "datetime", "ts", "time", "opentime", "starttime"),
    *("transactiontime", "timem", "unix", "epoch", "indexlevel0", "date", "index", ""),
)
_SENT = {"tsrecv": "tsevent", "localtimestamp": "timestamp"}  # the exchange's time, beside a vendor's receive time
_SIZE = "size|sz|amount|qty|quantity|volume|vol"
_NAMES = {
    "symbol": (
        "rawsymbol",
        "symbol",
        "ticker",
        "instrument",
        "sym",
        "pair",
        "contract",
        "asset",
        "(product|inst|stock|security)id",
        "symroot",
        "ric",
        "(ts|stock)?code",
        "name",
    ),
    **{name: (name, f"{name}price", name[0]) for name in BAR_PRICES},
    "volume": ("volume", "tickvol(ume)?", "vol", "v", "(base|total)volume", "volume.+"),
    "price": ("price", "px"),
    "size": tuple(_SIZE.split("|")),
    **{name: (name.replace("_", ""),) for name in ("instrument_id", "publisher_id", "order_id", "is_snapshot")},
    **{name: (name.replace("_", ""),) for name in ("min_price_increment", "unit_of_measure_qty")},
    **{name: (name,) for name in ("action", "side", "flags", "sequence", "rtype", "exchange")},
}
_LEVEL = re.compile(
    rf"(?:best|(?:level|lvl|l)(\d+))?(?P<side>bid|ask|offer|[ab](?=[psqv]\d))s?(?:level|l)?(\d+)?"
    rf"(?:price|prc|px|p|(?P<size>{_SIZE}|[qv]|(?<=[ab\d])s))?s?(?:level|l)?(\d+)?"
)


@dataclass(frozen=True)
class Layout:
    holds: Holding
    columns: dict[str, int]  # a level's are named like "bid_price 1"
    depth: int
    time_name: str


def recognise(header: Sequence[str], mapping: ColumnsConfig, where: object) -> Layout:
    """Raises with what the table lacks."""
    if len(header) > MAX_COLUMNS:
        raise LeadlineError(f"{where}: {len(header):,} columns are more than the limit of {MAX_COLUMNS:,}.")
    names = list(map(normalise_name, header))
    # Of two columns with one name the first is taken: pandas writes its index, the receive time, there.
    columns = {role: at for role, patterns in _NAMES.items() if (at := _find(names, patterns)) is not None}
    if (time := _find(names, [f"{pattern}(utc|[mun]?s)?" if pattern else "" for pattern in _TIMES])) is not None:
        columns["time"] = time
        if names[time] != "date" and "date" in names:
            columns["date"] = names.index("date")
        if _SENT.get(names[time]) in names and not mapping.time:
            columns["sent"] = names.index(_SENT[names[time]])
    for role, given in mapping:
        if isinstance(given, str) and role != "time_offset_unit":
            columns[role] = position(header, role, given, where)
    levels = _levels(header, names, mapping, where)
    columns |= {f"{part} {level + 1}": at for part, own in levels.items() for level, at in enumerate(own[:LEVELS])}

    holds = _holding(set(columns), bool(levels))
    shown = ", ".join(name[:30] for name in header[:8]) + (", ..." if len(header) > 8 else "")
    shown = "".join(filter(str.isprintable, shown))
    if holds is None and {"action", "price"} <= set(columns):
        raise LeadlineError(f"{where}: this is a log of orders ({shown}). Of those, only Databento's MBO is read.")
    if holds is None or ("time" not in columns and holds != "definitions"):
        lacking = "columns of levels or bars" if holds is None else "time column"
        raise LeadlineError(
            f"{where}: unknown format: the table has no {lacking} "
            f"that Leadline knows by name ({shown}). Map them under [columns] in a --config file."
        )
    depth = min(len(levels.get("bid_price", ())), LEVELS)
    return Layout(holds, columns, depth, names[columns["time"]] if "time" in columns else "")


def looks_like_header(cells: Sequence[str]) -> bool:
    names = list(map(normalise_name, cells[: MAX_COLUMNS + 1]))
    roles = {role for role, patterns in _NAMES.items() if _find(names, patterns) is not None}
    return _holding(roles, sum(bool(_LEVEL.fullmatch(name)) for name in names) >= 4) is not None and len(cells) > 2


def position(header: Sequence[str], role: str, given: str, where: object) -> int:
    given = given.strip()
    if given.isdecimal() and 1 <= int(given) <= len(header):
        return int(given) - 1
    for names, name in (list(header), given), (list(map(normalise_name, header)), normalise_name(given)):
        if name and name in names and not given.isdecimal():
            return names.index(name)
    raise LeadlineError(f"{where}: columns.{role} names {given!r}, which is none of its {len(header)} columns.")


def _find(names: Sequence[str], patterns: Sequence[str]) -> int | None:
    for pattern in patterns:
        # A column with no name counts only in first place, where an index stands.
        for at, name in enumerate(names if pattern else names[:1]):
            if re.fullmatch(pattern, name):
                return at
    return None


def _holding(roles: set[str], has_levels: bool) -> Holding | None:
    if has_levels:
        return "levels"
    needs: dict[Holding, set[str]] = {
        "definitions": {"min_price_increment", "symbol"},
        "bars": set(BAR_PRICES),
        "orders": {"action", "side", "price", "size", "order_id"},
        "changes": {"is_snapshot", "side", "price", "size"},
        "trades": {"side", "price", "size", *(["rtype"] if "action" in roles else [])},
    }
    return next((holds for holds, needed in needs.items() if needed <= roles), None)


def _levels(header: Sequence[str], names: Sequence[str], mapping: ColumnsConfig, where: object) -> dict[str, list[int]]:
    """The positions of each part's columns, best level first. Empty if the table has no levels."""
    found: dict[str, dict[int, int]] = {part: {} for part in LEVEL_PARTS}
    for at, name in enumerate(names):
        if match := _LEVEL.fullmatch(name):
            part = f"{'bid' if match['side'][0] == 'b' else 'ask'}_{'size' if match['size'] else 'price'}"
            level = int((match[1] or match[3] or match[5] or "-1")[:9])
            if found[part].setdefault(level, at) != at and not getattr(mapping, part):
                raise LeadlineError(
                    f"{where}: the columns {header[found[part][level]]} and {header[at]} mean the same."
                )
    numbers = sorted({level for own in found.values() for level in own} - {-1}) or [-1]
    if len(numbers) > MAX_LEVELS:
        raise LeadlineError(f"{where}: {len(numbers):,} levels are more than the limit of {MAX_LEVELS:,}.")
    mapped = any(getattr(mapping, part) for part in LEVEL_PARTS)
    is_bars = mapping.close or set(BAR_PRICES) <= set(names)
    if not mapped and (not any(found.values()) or (is_bars and not all(found.values()))):
        return {}

    levels = {}
    for part, own in found.items():
        if given := getattr(mapping, part):
            levels[part] = [position(header, part, column, where) for column in given]
            continue
        first = min(numbers[0], 1)
        wanted = range(first, min(numbers[-1] + 1, first + LEVELS))
        if missing := [level for level in wanted if level not in own]:
            which = f" of level {missing[0]}" if missing[0] >= 0 else ""
            raise LeadlineError(
                f"{where}: the column for the {part.replace('_', ' ')}{which} is missing. Map it with columns.{part}."
            )
        levels[part] = [own[level] for level in wanted]
    if len({min(len(own), LEVELS) for own in levels.values()}) > 1:
        raise LeadlineError(f"{where}: columns.{', '.join(LEVEL_PARTS)} must list the same number of columns.")
    return levels
