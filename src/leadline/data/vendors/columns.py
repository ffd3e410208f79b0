"""Working out what a table holds, and in which columns, from its header and the user's mapping."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from leadline.data.config import ColumnsConfig
from leadline.data.io.text import find_columns, normalise_name
from leadline.data.market import LEVELS
from leadline.runtime.messages import LeadlineError

MAX_COLUMNS, MAX_LEVELS = 10_000, 1000
LEVEL_PARTS = "bid_price", "bid_size", "ask_price", "ask_size"
BAR_PRICES = "open", "high", "low", "close"
Content = Literal["levels", "orders", "diffs", "bars", "trades", "definitions"]

# Names are compared in lower case, without anything but letters and digits. Earlier ones are preferred.
_TIME_NAMES = (
    *("tsrecv", "localtimestamp", "localts", "(recv|received?|receipt)(time|timestamp|ts|at)"),
    *("closetime", "tsevent", "eventtime", "timestamp", "datetime", "ts", "time", "opentime", "starttime"),
    *("transactiontime", "timem", "unix", "epoch", "indexlevel0", "date", "index"),
)
_TIME_PATTERNS = *(f"{name}(utc|[mun]?s)?" for name in _TIME_NAMES), ""
_EXCHANGE_TIME = {"tsrecv": "tsevent", "localtimestamp": "timestamp"}  # by the receive time beside it
_SIZE = "size|sz|amount|qty|quantity|volume|vol"
_NAMES = {
    "symbol": (
        *("rawsymbol", "symbol", "ticker", "instrument", "sym", "pair", "contract", "asset"),
        *("(product|inst|stock|security)id", "symroot", "ric", "(ts|stock)?code", "name"),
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
    content: Content
    columns: dict[str, int]  # each role's column; a level's roles are named like "bid_price 1"
    depth: int
    time_name: str  # normalised


def find_layout(header: list[str], mapping: ColumnsConfig, where: object) -> Layout:
    """Return the table's layout, or raise an error that says what the table lacks."""
    if len(header) > MAX_COLUMNS:
        raise LeadlineError(f"{where}: {len(header):,} columns are more than the limit of {MAX_COLUMNS:,}.")
    names = list(map(normalise_name, header))
    # Of two columns with one name the first is taken: pandas writes its index, the receive time, there.
    columns = find_columns(header, _NAMES | {"time": _TIME_PATTERNS})
    if (time := columns.get("time")) is not None:
        if names[time] != "date" and "date" in names:
            columns["date"] = names.index("date")
        if _EXCHANGE_TIME.get(names[time]) in names and not mapping.time:
            columns["exchange_time"] = names.index(_EXCHANGE_TIME[names[time]])
    for role, mapped_to in mapping:
        if isinstance(mapped_to, str) and role != "time_offset_unit":
            columns[role] = _resolve(header, role, mapped_to, where)
    levels = _find_levels(header, names, mapping, where)
    for part, indices in levels.items():
        columns |= {f"{part} {level + 1}": index for level, index in enumerate(indices[:LEVELS])}

    content = _classify(set(columns), bool(levels))
    shown = ", ".join(name[:30] for name in header[:8]) + (", ..." if len(header) > 8 else "")
    shown = "".join(filter(str.isprintable, shown))
    if content is None and {"action", "price"} <= set(columns):
        raise LeadlineError(f"{where}: this is a log of orders ({shown}). Of those, only Databento's MBO is read.")
    if content is None or ("time" not in columns and content != "definitions"):
        lacking = "columns of levels or bars" if content is None else "time column"
        raise LeadlineError(
            f"{where}: unknown format: the table has no {lacking} "
            f"that Leadline knows by name ({shown}). Map them under [columns] in a --config file."
        )
    depth = min(len(levels.get("bid_price", ())), LEVELS)
    return Layout(content, columns, depth, names[columns["time"]] if "time" in columns else "")


def looks_like_header(cells: Sequence[str]) -> bool:
    names = list(map(normalise_name, cells[: MAX_COLUMNS + 1]))
    has_levels = sum(bool(_LEVEL.fullmatch(name)) for name in names) >= 4
    return len(cells) > 2 and _classify(set(find_columns(names, _NAMES)), has_levels) is not None


def _resolve(header: Sequence[str], role: str, mapped_to: str, where: object) -> int:
    """Return the index of a column that the user mapped, by name or by number from 1."""
    mapped_to = mapped_to.strip()
    if mapped_to.isdecimal() and 1 <= int(mapped_to) <= len(header):
        return int(mapped_to) - 1
    for names, name in (list(header), mapped_to), (list(map(normalise_name, header)), normalise_name(mapped_to)):
        if name and name in names and not mapped_to.isdecimal():
            return names.index(name)
    raise LeadlineError(f"{where}: columns.{role} names {mapped_to!r}, which is none of its {len(header)} columns.")


def _classify(roles: set[str], has_levels: bool) -> Content | None:
    if has_levels:
        return "levels"
    needs: dict[Content, set[str]] = {
        "definitions": {"min_price_increment", "symbol"},
        "bars": set(BAR_PRICES),
        "orders": {"action", "side", "price", "size", "order_id"},
        "diffs": {"is_snapshot", "side", "price", "size"},
        "trades": {"side", "price", "size", *(["rtype"] if "action" in roles else [])},
    }
    return next((content for content, needed in needs.items() if needed <= roles), None)


def _find_levels(header: list[str], names: list[str], mapping: ColumnsConfig, where: object) -> dict[str, list[int]]:
    """Return the indices of each part's columns, best level first, or nothing if the table has no levels."""
    matched: dict[str, dict[int, int]] = {part: {} for part in LEVEL_PARTS}
    for index, name in enumerate(names):
        if match := _LEVEL.fullmatch(name):
            part = f"{'bid' if match['side'][0] == 'b' else 'ask'}_{'size' if match['size'] else 'price'}"
            level = int((match[1] or match[3] or match[5] or "-1")[:9])
            if matched[part].setdefault(level, index) != index and not getattr(mapping, part):
                earlier = header[matched[part][level]]
                raise LeadlineError(f"{where}: the columns {earlier} and {header[index]} mean the same.")
    numbers = sorted({level for by_level in matched.values() for level in by_level} - {-1}) or [-1]  # -1: no number
    if len(numbers) > MAX_LEVELS:
        raise LeadlineError(f"{where}: {len(numbers):,} levels are more than the limit of {MAX_LEVELS:,}.")
    mapped = any(getattr(mapping, part) for part in LEVEL_PARTS)
    is_bars = mapping.close or set(BAR_PRICES) <= set(names)
    if not mapped and (not any(matched.values()) or (is_bars and not all(matched.values()))):
        return {}

    levels = {}
    for part, by_level in matched.items():
        if mapped_to := getattr(mapping, part):
            levels[part] = [_resolve(header, part, column, where) for column in mapped_to]
            continue
        first = min(numbers[0], 1)
        wanted = range(first, min(numbers[-1] + 1, first + LEVELS))
        if missing := [level for level in wanted if level not in by_level]:
            which = f" of level {missing[0]}" if missing[0] >= 0 else ""
            raise LeadlineError(
                f"{where}: the column for the {part.replace('_', ' ')}{which} is missing. Map it with columns.{part}."
            )
        levels[part] = [by_level[level] for level in wanted]
    if len({min(len(indices), LEVELS) for indices in levels.values()}) > 1:
        raise LeadlineError(f"{where}: columns.{', '.join(LEVEL_PARTS)} must list the same number of columns.")
    return levels
