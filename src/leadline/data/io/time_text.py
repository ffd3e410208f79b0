"""The ways in which dates, clocks and zones are written, and their fields as numbers."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.market import NANO, Ints, Mask

COMPACT_DATE = r"(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>[0-3]\d)"
_WEEKDAY = r"^(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +)?"
_YEAR = r"(?P<year>\d{4}|\d\d\b)"
_DATES = {
    "year first": r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    "compact": COMPACT_DATE,
    "any order": rf"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.]{_YEAR}",
    "day, month's name": rf"(?P<day>\d\d?)[-/. ]*(?P<month>[A-Za-z]{{3}})[A-Za-z]*[-/., ]*{_YEAR}",
    "month's name, day": rf"(?P<month>[A-Za-z]{{3}})[A-Za-z]*[-/. ]+(?P<day>\d\d?)[-/., ]+{_YEAR}",
}
_MONTHS = pa.array(["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"])
_CLOCK = (
    r"(?:[TD ,_-]*(?P<hour>\d\d?):?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?P<fraction>[.,]\d+|[: ]?\d{3,})?)?)?"
    r" *(?:(?P<am_pm>[AaPp][Mm])\b)? *\[?(?P<zone>Etc/GMT[+-]\d+|[A-Za-z][A-Za-z_/-]*)?\]?"
    r" ?(?:(?P<sign>[+-])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?(?: ?[A-Z\[(].*)?)?$"
)
_FIRST_SHORT_YEAR = 1950  # so that 62 is refused as 1962, and not read as 2062

# Names that stand for one place's time, whatever the season.
ZONE_NAMES = {
    **dict.fromkeys(("Z", "GMT"), "UTC"),
    **{"ET": "America/New_York", "CT": "America/Chicago", "PT": "America/Los_Angeles", "MSK": "Europe/Moscow"},
    **{"JST": "Asia/Tokyo", "KST": "Asia/Seoul", "HKT": "Asia/Hong_Kong", "SGT": "Asia/Singapore"},
}
# These hold only in their season: in July, EST may be New York's time or UTC-5. CST and IST each name several zones.
SEASONAL_ZONE_NAMES = {
    name: zone
    for zone, names in {
        "America/New_York": "EST EDT",
        "America/Chicago": "CDT",
        "America/Denver": "MST MDT",
        "America/Los_Angeles": "PST PDT",
        "Europe/London": "BST",
        "Europe/Paris": "CET CEST",
        "Europe/Athens": "EET EEST",
        "Australia/Sydney": "AEST AEDT",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class TimeFields:
    """The fields of a column of text, which is all written in the style of its first cell."""

    style: str
    parts: pa.StructArray  # null where a cell is no time

    @classmethod
    def split(cls, text: pa.Array) -> Self:
        first = text[0].as_py()
        style = next((style for style, date in _DATES.items() if re.match(_WEEKDAY + date, first)), "year first")
        return cls(style, pc.extract_regex(text, _WEEKDAY + _DATES[style] + _CLOCK))

    def has(self, name: str) -> Mask:
        return np.asarray(pc.not_equal(self.parts.field(name), ""))

    def date(self) -> Ints:
        """Return the year, month and day, [3, rows]. In "any order" they are the last, first and middle number."""
        if "name" not in self.style:
            return np.stack([self._number(name) for name in ("year", "month", "day")])
        month = pc.index_in(pc.utf8_upper(self.parts.field("month")), _MONTHS).fill_null(-1).to_numpy() + 1
        return np.stack([self._number("year"), month, self._number("day")])

    def clock_ns(self) -> tuple[Ints, Mask]:
        """Return the times since midnight, less any offset from UTC, and which are valid."""
        hour, minute, second = map(self._number, ("hour", "minute", "second"))
        if (has_am_pm := self.has("am_pm")).any():
            is_pm = np.asarray(pc.starts_with(self.parts.field("am_pm"), "p", ignore_case=True))
            hour = np.where(has_am_pm, hour % 12 + 12 * is_pm, hour)
        digits = pc.utf8_slice_codeunits(
            pc.utf8_rpad(pc.utf8_ltrim(self.parts.field("fraction"), ".,: "), 9, "0"), 0, 9
        )
        clock = ((hour * 60 + minute) * 60 + second) * NANO + digits.cast(pa.int64()).to_numpy()
        valid = ((hour < 24) | (clock == 24 * 3600 * NANO)) & (minute < 60) & (second <= 60)
        if self.has("sign").any():
            offset = (self._number("zone_hour") * 60 + self._number("zone_minute")) * 60 * NANO
            clock -= np.where(pc.equal(self.parts.field("sign"), "-"), -offset, offset)
        return clock, valid

    def zones(self) -> pa.Array:
        """Return the zone of each of `clock_ns`, which is empty where a cell names none."""
        return pc.if_else(self.has("sign"), "UTC", self.parts.field("zone"))

    def _number(self, name: str) -> Ints:
        return np.asarray(pc.utf8_lpad(self.parts.field(name), 1, "0").cast(pa.int64()))


def days_since_1970(year: Ints, month: Ints, day: Ints) -> tuple[Ints, Mask]:
    """Return the days, and which dates are valid. A year may have two digits."""
    year = np.where(year < 100, (year - _FIRST_SHORT_YEAR) % 100 + _FIRST_SHORT_YEAR, year)
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months) & (year >= 1970) & (year <= 2200)
    return days.astype(np.int64), valid


def fits_clock(numbers: Ints, width: int) -> Mask:
    """Mark the numbers that are times of day when padded to `width` digits: 4 for HHMM, 9 for HHMMSSmmm."""
    hhmmss = numbers * 100 if width == 4 else numbers // 10 ** (width - 6)
    return np.asarray((hhmmss <= 240_000) & (hhmmss % 10_000 < 6000) & (hhmmss % 100 < 60))
