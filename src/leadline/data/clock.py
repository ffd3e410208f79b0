"""Dates, times and trading hours, as people write them."""

import datetime
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

UNIT_DECIMALS = {"ns": 0, "us": 3, "ms": 6, "s": 9}
MIN_EPOCH_COUNT = {"ns": 10**17, "us": 10**14, "ms": 10**11, "s": 10**8}
_SECOND_NS = 10**9
_DAY_S = 86_400
_QUARTER_HOUR_S = 900  # UTC offsets change only on a quarter hour
_EPOCH = datetime.datetime(1970, 1, 1)


def epoch_unit(count: int) -> str | None:
    """Returns the unit of a count since 1970. From 1973 to 2262, each unit gives another number of digits."""
    return next((unit for unit, min_count in MIN_EPOCH_COUNT.items() if count >= min_count), None)


def epoch_ns(text: str) -> int:
    if (count := Decimal(text)).adjusted() > 19:  # an exponent could ask for a number with billions of digits
        raise ValueError(f"{text} is too large for a time since 1970")
    if (unit := epoch_unit(int(count))) is None:
        raise ValueError(f"{text} is too small for a time since 1970")
    return int(count.scaleb(UNIT_DECIMALS[unit]))


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name.strip())
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone such as UTC or America/New_York") from None


def utc_readings(
    local: NDArray[np.int64], zone: ZoneInfo, abbreviation: str = ""
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns the UTC times that a zone's clock times may mean, [2, rows], and where `abbreviation` was in force.

    The first reading is the earlier in an hour that the clocks repeat, and the later in one that they skip. Elsewhere
    the two are equal, as they are where `abbreviation` tells them apart.
    """

    def offsets_s(second: int) -> list[int]:
        moments = [(_EPOCH + datetime.timedelta(seconds=second)).replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
        named = [moment for moment in moments if moment.tzname() == abbreviation]
        offsets = [second - int(moment.timestamp()) for moment in named or moments]
        return [offsets[0], offsets[-1], bool(named)]

    seconds = local // _SECOND_NS
    days, day_index = np.unique(seconds // _DAY_S * _DAY_S, return_inverse=True)
    starts, ends = (np.array([offsets_s(day + after) for day in days.tolist()]) for after in (0, _DAY_S - 1))
    found = starts[day_index]
    if (changing := (starts != ends).any(axis=1)[day_index]).any():
        quarters, quarter_index = np.unique(seconds[changing] // _QUARTER_HOUR_S, return_inverse=True)
        found[changing] = np.array([offsets_s(q * _QUARTER_HOUR_S) for q in quarters.tolist()])[quarter_index]
    return local - found[:, :2].T * _SECOND_NS, found[:, 2] == 1


def parse_time_ns(text: str) -> int:
    """Parses an ISO date or time. It is UTC unless it has an offset or ends in `@Zone`."""
    written, _, zone = text.strip().partition("@")
    try:
        moment = datetime.datetime.fromisoformat(written)
    except ValueError:
        raise ValueError("write it like 2024-03-01, 2024-03-01T14:30 or 2024-03-01T09:30@America/New_York") from None
    if not 1970 <= moment.year <= 2261:
        raise ValueError("the year must be from 1970 to 2261")
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=time_zone(zone or "UTC"))
    fraction = re.search(r"[.,](\d+)", written)  # `datetime` stops at microseconds
    fraction_ns = int(fraction[1][:9].ljust(9, "0")) if fraction else 0
    return int(moment.replace(microsecond=0).timestamp()) * _SECOND_NS + fraction_ns


@dataclass(frozen=True)
class Hours:
    """Trading hours, in seconds after local midnight. They exclude the close, and may run over midnight."""

    open_s: int
    close_s: int
    zone: ZoneInfo

    @classmethod
    def parse(cls, text: str) -> Self:
        clock = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)(?::([0-5]\d))?"
        if not (match := re.fullmatch(rf"\s*{clock}\s*-\s*{clock}\s*(?:@(.+))?", text)):
            raise ValueError("write it like 09:30-16:00@America/New_York")
        parts = [int(part or 0) for part in match.groups()[:6]]
        opens, closes = (hour * 3600 + minute * 60 + second for hour, minute, second in (parts[:3], parts[3:]))
        if opens == closes:
            raise ValueError("the hours open and close at the same time")
        return cls(opens, closes, time_zone(match[7] or "UTC"))

    def contain(self, ts: NDArray[np.int64]) -> NDArray[np.bool_]:
        seconds = ts // _SECOND_NS
        quarters, quarter_index = np.unique(seconds // _QUARTER_HOUR_S, return_inverse=True)
        offsets = [datetime.datetime.fromtimestamp(_QUARTER_HOUR_S * int(q), self.zone).utcoffset() for q in quarters]
        offsets_s = np.array([int(offset.total_seconds()) if offset else 0 for offset in offsets])
        local_s = (seconds + offsets_s[quarter_index]) % _DAY_S
        after, before = local_s >= self.open_s, local_s < self.close_s
        inside: NDArray[np.bool_] = after & before if self.open_s < self.close_s else after | before
        return inside
