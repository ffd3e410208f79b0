"""Dates, times and trading hours, as people write them."""

import datetime
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np

from leadline.data.market import DAY_NS, NANO, Ints, Mask

UNIT_DECIMALS = {"ns": 0, "us": 3, "ms": 6, "s": 9}
MIN_EPOCH_COUNT = {"ns": 10**17, "us": 10**14, "ms": 10**11, "s": 10**8}
_QUARTER_HOUR_NS = 900 * NANO  # clocks change only on these


def epoch_unit(count: int) -> str | None:
    """From 1973 to 2262, a count since 1970 has a different number of digits in each unit."""
    return next((unit for unit, least in MIN_EPOCH_COUNT.items() if count >= least), None)


def epoch_ns(text: str) -> int:
    count = Decimal(text)
    if (unit := epoch_unit(int(count))) is None:
        raise ValueError(f"{text} is too small for a time since 1970")
    return int(count.scaleb(UNIT_DECIMALS[unit]))


def time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name.strip())
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{name!r} is not a time zone such as UTC or America/New_York") from None


def parse_time_ns(text: str) -> int:
    """An ISO date or time. It is UTC unless it has an offset or ends in `@Zone`."""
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
    return int(moment.replace(microsecond=0).timestamp()) * NANO + int(fraction[1][:9].ljust(9, "0") if fraction else 0)


@dataclass(frozen=True)
class Hours:
    """Local times of day, from `opens_ns` up to `closes_ns`. They may run over midnight."""

    opens_ns: int
    closes_ns: int
    zone: ZoneInfo

    @classmethod
    def parse(cls, text: str) -> Self:
        clock = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)(?::([0-5]\d))?"
        if not (match := re.fullmatch(rf"\s*{clock}\s*-\s*{clock}\s*(?:@(.+))?", text)):
            raise ValueError("write it like 09:30-16:00@America/New_York")
        parts = [int(part or 0) for part in match.groups()[:6]]
        opens, closes = ((hour * 3600 + minute * 60 + second) * NANO for hour, minute, second in (parts[:3], parts[3:]))
        if opens == closes:
            raise ValueError("the hours open and close at the same time")
        return cls(opens, closes, time_zone(match[7] or "UTC"))

    def contain(self, ts: Ints) -> Mask:
        quarters, which = np.unique(ts // _QUARTER_HOUR_NS, return_inverse=True)
        offsets = [datetime.datetime.fromtimestamp(900 * int(q), self.zone).utcoffset() for q in quarters]
        local = (
            ts + np.array([int(offset.total_seconds()) if offset else 0 for offset in offsets])[which] * NANO
        ) % DAY_NS
        after, before = local >= self.opens_ns, local < self.closes_ns
        inside: Mask = after & before if self.opens_ns < self.closes_ns else after | before
        return inside
