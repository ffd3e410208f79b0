"""Parsing a table's times into UTC nanoseconds, from typed columns, from text, or from counts since 1970."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.clock import MIN_EPOCH_COUNT, UNIT_DECIMALS, epoch_unit
from leadline.data.config import ReadConfig
from leadline.data.io.row_block import RowBlock
from leadline.data.market import DAY_NS, LATEST_NS, MISSING, NANO, Ints

_COMPACT_DATE = r"^(?P<year>(?:19|20)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>[0-3]\d)"
_DATES = {
    "year first": r"^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    "compact": _COMPACT_DATE,
    "year last": r"^(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.](?P<year>\d{4})",  # or with the day first
    "day, month's name": r"^(?P<day>\d\d?)[-/. ]*(?P<month>[A-Za-z]{3})[A-Za-z]*[-/., ]*(?P<year>\d{4})",
    "month's name, day": r"^(?P<month>[A-Za-z]{3})[A-Za-z]*[-/. ]+(?P<day>\d\d?)[-/., ]+(?P<year>\d{4})",
}
_MONTHS = np.array(["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"])
_CLOCK = (
    r"(?:[T ,_-]*(?P<hour>\d\d?):?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r" ?(?P<am_pm>[AaPp][Mm])? ?(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_ADVICE = "Write all times like 2024-03-01T14:30:00.123456789Z, or as counts since 1970"
_INCONSISTENT = "is not a time like those above it"


class TimeParser:
    """Parses one column of times. If a block has them, `date` is put before it and `time_offset` is added."""

    def __init__(self, config: ReadConfig, column: str = "time") -> None:
        self._column = column
        self._config = config.data
        self._offset_unit = config.columns.time_offset_unit or "ms"
        self._day_first = config.data.day_first
        self._unit: str | None = config.data.time_unit

    def __call__(self, block: RowBlock) -> Ints:
        if "date" in block and re.match(r"\d\d?:\d\d|\d{1,6}$", block.text(self._column)[0].as_py()):
            date = pc.replace_substring_regex(block.text("date"), r"[ T]00:00.*", "")
            clock = block.text(self._column)
            clock = clock if ":" in clock[0].as_py() else pc.utf8_lpad(clock, 6, "0")  # 93000 is 09:30:00
            joined = pc.binary_join_element_wise(date, clock, " ")
            block = replace(block, columns={**block.columns, self._column: joined})
        times = self._parse(block)
        if "time_offset" in block:
            times = times + block.numbers("time_offset", UNIT_DECIMALS[self._offset_unit], required=True)
        block.reject(self._column, (times < 0) | (times > LATEST_NS), "is not between the years 1970 and 2200")
        return times

    def _parse(self, block: RowBlock) -> Ints:
        cells = block.cells(self._column)
        if pa.types.is_timestamp(cells.type):
            block.reject(self._column, cells.is_null().to_numpy(zero_copy_only=False), "is empty, and a time is needed")
            unit_ns = 10 ** UNIT_DECIMALS[cells.type.unit]
            times: Ints = np.clip(cells.cast(pa.int64()).to_numpy(), -1, LATEST_NS // unit_ns + 1) * unit_ns
            return times if cells.type.tz else self._from_local(block, times)

        first = block.where(np.arange(len(block)) == 0).text(self._column)[0].as_py()
        is_count = re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", first)
        # 202403011430 is a date and a time: as a count it would lie in 1976.
        if is_count and (self._unit or not re.fullmatch(_COMPACT_DATE + r"(\d{4}(\d\d)?)?", first)):
            return self._from_counts(block)
        zoned = re.search(r":\d\d.*(Z|[+-]\d\d(:?\d\d)?)$", first)
        try:
            parsed = block.text(self._column).cast(pa.timestamp("ns", "UTC" if zoned else None))
        except pa.ArrowInvalid:
            return self._from_non_iso_text(block, first)
        times = parsed.cast(pa.int64()).to_numpy()
        return times if zoned else self._from_local(block, times)

    def _from_counts(self, block: RowBlock) -> Ints:
        block.require_full_precision(self._column)
        counts, bad_row = block.parse(self._column, 0)
        if bad_row >= 0:
            raise block.error(self._column, bad_row, _INCONSISTENT)
        block.reject(self._column, counts == MISSING, _INCONSISTENT)
        self._unit = self._unit or epoch_unit(counts[0])
        if self._unit is None:
            cause = (
                "is too small for a time since 1973. Export a spreadsheet's day numbers as dates. If it does count "
                "from 1970, give its unit with data.time_unit"
            )
            raise block.error(self._column, 0, cause)
        if self._config.time_unit is None:
            block.reject(self._column, counts < MIN_EPOCH_COUNT[self._unit], _INCONSISTENT)
        return block.numbers(self._column, UNIT_DECIMALS[self._unit])

    def _from_non_iso_text(self, block: RowBlock, first: str) -> Ints:
        style = next((style for style, pattern in _DATES.items() if re.match(pattern, first)), "year first")
        parts = pc.extract_regex(block.text(self._column), _DATES[style] + _CLOCK)
        block.reject(self._column, parts.is_null().to_numpy(zero_copy_only=False), f"is not a time. {_ADVICE}")

        def text(name: str) -> np.typing.NDArray[np.str_]:
            return np.asarray(pc.utf8_upper(parts.field(name)).to_numpy(zero_copy_only=False), str)

        def number(name: str, width: int = 0) -> Ints:
            digits = pc.utf8_slice_codeunits(pc.utf8_rpad(parts.field(name), width, "0"), 0, 9)
            values: Ints = pc.utf8_lpad(digits, 1, "0").cast(pa.int64()).to_numpy()
            return values

        year, day = number("year"), number("day")
        month = (text("month")[:, None] == _MONTHS) @ np.arange(1, 13) if "name" in style else number("month")
        if style == "year last" and self._is_day_first(block, month, day):
            month, day = day, month
        hour, minute, second, am_pm = number("hour"), number("minute"), number("second"), text("am_pm")
        hour = np.where(am_pm == "", hour, hour % 12 + 12 * (am_pm == "PM"))
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        invalid = (month < 1) | (month > 12) | (days.astype("datetime64[M]") != months) | (year < 1970) | (year > 2200)
        invalid |= (hour > 23) | (minute > 59) | (second > 60)
        block.reject(self._column, invalid, "is not a valid time from 1970 to 2200")

        local = days.astype(np.int64) * DAY_NS + ((hour * 60 + minute) * 60 + second) * NANO + number("fraction", 9)
        sign = text("sign")
        utc_offset_ns = (number("zone_hour") * 60 + number("zone_minute")) * 60 * NANO * np.where(sign == "-", -1, 1)
        zoned = (sign != "") | (text("utc") != "")
        block.reject(self._column, zoned != zoned[0], "and the times above it do not all name a time zone")
        times: Ints = local - utc_offset_ns if zoned[0] else self._from_local(block, local)
        return times

    def _is_day_first(self, block: RowBlock, first: Ints, second: Ints) -> bool:
        if self._day_first is None:
            if (first > 12).any() == (second > 12).any():
                cause = "may have the day or the month first. Say which with --set data.day_first=true or false"
                raise block.error(self._column, 0, cause)
            self._day_first = bool((first > 12).any())
        return self._day_first

    def _from_local(self, block: RowBlock, local: Ints) -> Ints:
        """Convert times with no zone to UTC, which they are already unless `data.timezone` says otherwise."""
        zone = self._config.timezone
        if not zone:
            return local
        naive = pa.array(local, pa.timestamp("ns"))
        early, late = (
            pc.assume_timezone(naive, zone, ambiguous=rule, nonexistent=rule).cast(pa.int64()).to_numpy()
            for rule in ("earliest", "latest")
        )
        block.reject(self._column, early != late, f"falls in a change of the clocks in {zone}. Export UTC times")
        return np.asarray(early)
