"""Working out what a table holds, and in which columns, from its header, its vendor and the user's mapping."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from leadline.data.config import ColumnsConfig
from leadline.data.io.text import find_columns, normalise_name
from leadline.data.io.time_text import SEASONAL_ZONE_NAMES, ZONE_NAMES
from leadline.data.market import LEVELS
from leadline.data.vendors.vendor_tables import VendorTable, describe
from leadline.runtime.messages import LeadlineError

MAX_COLUMNS, MAX_LEVELS = 10_000, 1000
LEVEL_PARTS = "bid_price", "bid_size", "ask_price", "ask_size"
BAR_PRICES = "open", "high", "low", "close"
Content = Literal["levels", "orders", "diffs", "bars", "trades", "funding", "definitions", "databento", "unused"]

# Names are compared in lower case, without anything but letters and digits. Earlier ones are preferred.
_DATE_NAMES = "date", "trad(e|ing)(date|day)", "(dt)?yyyymmdd"
_TIME_NAMES = (
    *("tsrecv", "localtimestamp", "localts", "(recv|received?|receipt)(time|timestamp|ts|at)"),
    *("closetime", "tsevent", "eventtime", "timestamp", "datetime", "ts", "time", "opentime", "starttime"),
    *("transact(ion)?time", "timem", "unix", "epoch", "indexlevel0", "(gmt|utc|local|created|trade|quote)time"),
    "participanttimestamp",
    *(*_DATE_NAMES, "index", "t", "(etc)?utc"),
)
_FUNDING_TIME = "(next)?funding(rate)?(time|timestamp|ts|date|datetime)(utc|[mun]s)?", "calctime", "settle(ment)?time"
_TIME_PATTERNS = *(f"{name}(utc|gmt|[mun]?s)?" for name in _TIME_NAMES), ""
_EXCHANGE_TIME = {"tsrecv": "tsevent", "localtimestamp": "timestamp"}  # by the receive time beside it
_SIZE = "size|siz|sz|amount|qty|quantity|volume|vol"
_RATE_UNIT = "(pct|percent(age)?|bps)?"
_NAMES = {
    "symbol": (
        *("rawsymbol", "symbol", "ticker", "instrument(name)?", "sym", "pair", "contract", "asset"),
        *("(product|inst|stock|security)id", "symroot", "ric", "(ts|stock|sec|security|wind)?code"),
        *("name", "[a-z]+symbol", "(symbol|stock|security|product)(name)?", "coin", "currencypair", "isin", "cusip"),
        *(
            "permno",
            "(orderbook|con|asset|sec|symbol|token)id",
        ),
    ),
    "symbol_suffix": ("symsuffix",),
    "expiry": ("expiry(date)?", "expiration(date)?", "exdate", "contractmonth"),
    "strike": ("strike(price)?",),
    "right": ("right", "cpflag", "putcall", "callput", "optiontype"),
    "exchange": ("exchange(id|code|name)?", "venue", "exch", "ex", "market"),
    **{name: (name, f"{name}price", name[0]) for name in BAR_PRICES},
    "last": ("last",),
    "adj_close": ("adj(usted)?close", "closeadj(usted)?", "adjusted"),
    "volume": ("volume", "tickvol(ume)?", "vol", "v", "(base|total)volume", "volume(?!usd|eur|quote).+", "volume.+"),
    "price": ("price", "px"),
    "size": tuple(_SIZE.split("|")),
    "buyer_is_maker": ("isbuyermaker", "buyerismaker"),
    "off_book": ("(is)?block(trade)?(id)?", "(is)?rpi(trade)?", "trfid"),
    "update_id": ("updateid",),
    "funding_rate": ("(relativefunding|reali[sz]ed)rate", f"(last)?fundingrate{_RATE_UNIT}", "funding"),
    **{name: (name.replace("_", ""),) for name in ("instrument_id", "publisher_id", "order_id", "is_snapshot")},
    **{name: (name.replace("_", ""),) for name in ("min_price_increment", "unit_of_measure_qty", "mark_price")},
    **{name: (name,) for name in ("action", "side", "flags", "sequence", "rtype")},
}
_LEVEL = re.compile(
    rf"(?:best|(?:level|lvl|l)(\d+))?(?P<side>bid|ask|offer|ofr|[ab](?=[psqv]\d|size|price|qty))s?(?:level|l)?(\d+)?"
    rf"(?:price|prc|px|p|(?P<size>{_SIZE}|(?:size)?shares|quantities|[qv]|(?<=[ab\d])s))?s?(?:level|l)?(\d+)?"
)
_SIDE_LAST = re.compile(rf"^(price|px|{_SIZE})(bid|ask)")
_ZONE_IN_NAME = re.compile(
    rf"(?i)(?:^|[ _(\[]+)((?:Africa|America|Asia|Australia|Europe|Pacific|US)/[\w/]+)[)\]]?$"
    rf"|[ _(\[]+(CST|IST|{'|'.join(sorted({*ZONE_NAMES, *SEASONAL_ZONE_NAMES} - {'Z', 'GMT'}))})[)\]]?$"
)
_OF_ACCOUNT = "income.*|payment|amount|.*balance|position.*|fee.*|.*pnl|change|qty|quantity|size|side"
_RATES_AS_BARS = "(?i)(?<!with.)(?<!and.)funding.?rate"
_OWN_ORDERS = "a trader's own orders or fills"
# Tables that look like trades, or like nothing that is read: a word in the file's name, or a column, gives them away.
_NOT_TRADES = {
    "liquidations": ("liquidations?|forceorders?", "liquidation(id|price)"),
    "block trades": ("block(trades?)?", "blockrfqid"),
    "funding rates": ("funding(rates?)?", "(last)?fundingrate"),
    "tickers": ("tickers?|open.?interest|mark.?prices?", "openinterest"),
    "trading status": ("status(es)?|halts?", "tradingstatus"),
    _OWN_ORDERS: (
        "(my|user)?(orders?(?!.book)|fills?|positions?)|(my|user).?trades?",
        "fees?|commission|(realized)?pnl|cl(ient)?ord(er)?id|cancelts|timeinforce|tif",
    ),
}


@dataclass(frozen=True)
class Layout:
    content: Content
    columns: dict[str, int]  # each role's column; a level's roles are named like "bid_price 1"
    depth: int
    time_name: str  # normalised
    header: list[str]
    vendor: VendorTable
    holds: str = ""  # what an unused table is

    @property
    def time_zone(self) -> str:
        """The zone that the time's column is named after, as `Time (EET)` is, or ""."""
        match = _ZONE_IN_NAME.search(self.header[self.columns["time"]]) if "time" in self.columns else None
        return (match[1] or match[2].upper()) if match else ""


def find_layout(header: list[str], mapping: ColumnsConfig, vendor: VendorTable, file_name: str, where: str) -> Layout:
    """Returns the table's layout, or raises an error that says what the table lacks."""
    if len(header) > MAX_COLUMNS:
        raise LeadlineError(f"{where}: {len(header):,} columns are more than the limit of {MAX_COLUMNS:,}.")
    names = list(map(normalise_name, header))
    if "funding" in f"{file_name} {names}".lower() and len(names) < 8 and _lacks_mapped(names, mapping):
        mapping = ColumnsConfig()  # which describes the prices that come with these rates
    chosen = _chosen_columns(header, mapping, vendor, where)
    # Of two columns with one name the first is taken: pandas writes its index, the receive time, there.
    columns = find_columns(header, _NAMES | {"time": _TIME_PATTERNS, "date": _DATE_NAMES})
    if columns.get("time") == columns.get("date"):  # which may both be missing
        unzoned = [_ZONE_IN_NAME.sub("", name) or ("time" if name else "") for name in header]
        columns |= find_columns(unzoned, {"time": _TIME_PATTERNS, "date": _DATE_NAMES})
    if "time" in columns and _EXCHANGE_TIME.get(names[columns["time"]]) in names and "time" not in chosen:
        columns["exchange_time"] = names.index(_EXCHANGE_TIME[names[columns["time"]]])
    for role, indices in chosen.items():
        columns.pop(role, None)
        columns |= {role: indices[0]} if indices and role not in LEVEL_PARTS else {}
    if columns.get("date") == columns.get("time"):
        columns.pop("date", None)
    levels = _find_levels(header, chosen, is_bars=_has_bars(columns, header) or "close" in chosen, where=where)
    for part, indices in levels.items():
        columns |= {f"{part} {level + 1}": index for level, index in enumerate(indices[:LEVELS])}
    if "last" in columns and _has_bars(columns, header):
        columns.setdefault("close", columns["last"])

    content = _classify(set(columns), bool(levels), file_name, vendor)
    if content == "bars" and "funding_rate" not in columns and re.search(_RATES_AS_BARS, file_name):
        content, columns = None, columns | {"funding_rate": columns["open"]}  # laid out as bars, as Freqtrade does
    if content is None and not vendor.holds and (funding := _funding_columns(columns, names, file_name)):
        content, columns = "funding", funding
    time_name = names[columns["time"]] if "time" in columns else ""
    telling = [] if "off_book" in vendor.columns else names  # that column tells each row apart
    if holds := vendor.holds or (_other_content(telling, file_name) if content in ("trades", None) else ""):
        return Layout("unused", columns, 0, time_name, header, vendor, holds)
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
    return Layout(content, columns, min(len(levels.get("bid_price", ())), LEVELS), time_name, header, vendor)


def _funding_columns(columns: Mapping[str, int], names: Sequence[str], file_name: str) -> dict[str, int]:
    """Returns the columns of a table of funding rates, or none. A ticker's rate needs the time that it is due."""
    found = find_columns(names, {"funding_rate": [f"rate{_RATE_UNIT}"]}) if "funding" in file_name.lower() else {}
    found |= find_columns(names, {"symbol": ["contracts"], "funding_hours": ["fundingintervalhours"]})
    found |= {**columns, **find_columns(names, {"funding_time": _FUNDING_TIME})}
    if (
        "funding" in names
        and find_columns(names, {"own": [_OF_ACCOUNT]})
        and found["funding_rate"] == names.index("funding")
    ):
        return {}  # what an account paid, in money
    is_ticker = bool({"openinterest", "lastprice", "indexprice"} & set(names))
    if "time" not in found and "funding_time" in found:
        found["time"] = found.pop("funding_time")
    return found if {"time", "funding_rate"} <= set(found) and ("funding_time" in found or not is_ticker) else {}


def looks_like_header(cells: Sequence[str], file_name: str) -> bool:
    if len(cells) < 2 or not any(map(str.isalpha, "".join(cells))):
        return False
    names = list(map(normalise_name, cells[: MAX_COLUMNS + 1]))
    if _funding_columns(
        find_columns(names, {"time": _TIME_NAMES, "funding_rate": _NAMES["funding_rate"]}), names, file_name
    ):
        return True
    if len(cells) < 3:
        return False
    columns, vendor = find_columns(names, _NAMES), describe("", names, ())
    has_levels = len({match["side"][0] for name in names if (match := match_level(name))}) > 1
    if vendor.holds or vendor.columns or _has_bars(columns, names):
        return True
    is_other = bool(_other_content(names, file_name) and find_columns(names, {"time": [".*time(stamp)?|ts|date"]}))
    return is_other or _classify(set(columns), has_levels, file_name, vendor) is not None


def _chosen_columns(
    header: Sequence[str], mapping: ColumnsConfig, vendor: VendorTable, where: str
) -> dict[str, list[int]]:
    """Returns the columns of each role that the user or the vendor's description names. The user's choice wins."""
    names = list(map(normalise_name, header))
    chosen = {role: [names.index(name)] if name in names and name else [] for role, name in vendor.columns.items()}
    mapped: dict[str, list[int]] = {}
    for role, column in mapping.mapped():
        mapped.setdefault(role, []).append(_resolve(header, role, column, where))
    if "time" in mapped and mapped["time"] != chosen.get("time"):
        chosen = {role: chosen[role] for role in chosen if role not in ("date", "time_offset", "trading_day")}
    return chosen | mapped


def _lacks_mapped(names: Sequence[str], mapping: ColumnsConfig) -> bool:
    return any(normalise_name(column) not in names for _, column in mapping.mapped())


def _resolve(header: Sequence[str], role: str, mapped_to: str, where: str) -> int:
    """Returns the index of a column that the user mapped, by name or by number from 1."""
    mapped_to = mapped_to.strip()
    if mapped_to.isdecimal() and 1 <= int(mapped_to) <= len(header):
        return int(mapped_to) - 1
    for names, name in (list(header), mapped_to), (list(map(normalise_name, header)), normalise_name(mapped_to)):
        if name and name in names and not mapped_to.isdecimal():
            return names.index(name)
    raise LeadlineError(f"{where}: columns.{role} names {mapped_to!r}, which is none of its {len(header)} columns.")


def _has_bars(columns: Mapping[str, int], header: Sequence[str]) -> bool:
    """`Last` is a bar's close, unless a bid stands beside it: then the rows are quotes, with the day's range."""
    if not {"open", "high", "low"} <= set(columns):
        return False
    return "close" in columns or ("last" in columns and not find_columns(header, {"bid": ["(best)?bid(price)?1?"]}))


def _classify(roles: set[str], has_levels: bool, file_name: str, vendor: VendorTable) -> Content | None:
    if has_levels:
        return "levels"
    needs: dict[Content, set[str]] = {
        "definitions": {"min_price_increment", "symbol"},
        "bars": set(BAR_PRICES),
        "orders": {"action", "side", "price", "size", "order_id"},
        "diffs": {"is_snapshot", "side", "price", "size"},
        "trades": {"price", "size", *(["rtype"] if "action" in roles else [])},
        "databento": {"rtype"},
    }
    if not (roles & {"side", "buyer_is_maker"} or "trade" in file_name.lower() or vendor.vendor in ("Polygon", "TAQ")):
        del needs["trades"]
    return next((content for content, needed in needs.items() if needed <= roles), None)


def _other_content(names: Sequence[str], file_name: str) -> str:
    """Returns what a table holds, if its name or its columns show that it is not the market's trades."""
    if "action" in names:
        return ""
    words = re.sub(r"^[A-Z]+\W*_", "", file_name).lower()  # BLOCK_trades.csv holds a ticker's trades
    for holds, (in_name, in_header) in _NOT_TRADES.items():
        if re.search(f"(?<![a-z])({in_name})(?![a-z])", words) or any(re.fullmatch(in_header, name) for name in names):
            return holds
    # An exchange's trades may have a type too, but then they have an id, or their name says what they are.
    is_traded = "trade" in file_name.lower() or bool({"id", "tradeid"} & set(names))
    return _OWN_ORDERS if {"type", "ordertype"} & set(names) and "side" in names and not is_traded else ""


def match_level(name: str) -> re.Match[str] | None:
    return _LEVEL.fullmatch(_SIDE_LAST.sub(r"\2\1", name))


def _find_levels(
    header: list[str], chosen: Mapping[str, list[int]], *, is_bars: bool, where: str
) -> dict[str, list[int]]:
    """Returns the indices of each part's columns, best level first. A table may have no levels, or no sizes."""
    matched: dict[str, dict[int, int]] = {part: {} for part in LEVEL_PARTS}
    for index, name in enumerate(map(normalise_name, header)):
        if match := match_level(name):
            part = f"{'bid' if match['side'][0] == 'b' else 'ask'}_{'size' if match['size'] else 'price'}"
            level = int((match[1] or match[3] or match[5] or "-1")[:9])
            if matched[part].setdefault(level, index) != index and part not in chosen:
                earlier = header[matched[part][level]]
                raise LeadlineError(
                    f"{where}: the columns {earlier} and {header[index]} mean the same. Choose with columns.{part}."
                )
    numbers = sorted({level for by_level in matched.values() for level in by_level} - {-1}) or [-1]  # -1: no number
    if len(numbers) > MAX_LEVELS:
        raise LeadlineError(f"{where}: {len(numbers):,} levels are more than the limit of {MAX_LEVELS:,}.")
    is_mapped = any(part in chosen for part in LEVEL_PARTS)
    if not is_mapped and (not any(matched.values()) or (is_bars and not all(matched.values()))):
        return {}
    if not any(chosen.get(part, matched[part]) for part in ("bid_size", "ask_size")):
        del matched["bid_size"], matched["ask_size"]

    levels = {}
    for part, by_level in matched.items():
        if part in chosen:
            levels[part] = chosen[part]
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
