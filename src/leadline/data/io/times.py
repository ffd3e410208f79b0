"""A table's times as UTC nanoseconds, from typed columns, from text, or from counts since 1970."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.clock import MIN_EPOCH_COUNT, UNIT_DECIMALS, epoch_unit
from leadline.data.config import ReadConfig
from leadline.data.io.block import RowBlock
from leadline.data.market import DAY_NS, LATEST_NS, MISSING, NANO, Ints

_COMPACT = r"^(?P<a>(?:19|20)\d\d)(?P<b>0[1-9]|1[0-2])(?P<c>[0-3]\d)"
_DATES = {"year": r"^(?P<a>\d{4})[-/.](?P<b>\d\d?)[-/.](?P<c>\d\d?)", "compact": _COMPACT}
_DATES["year last"] = r"^(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<c>\d{4})"
_DATES["day, month's name"] = r"^(?P<c>\d\d?)[-/. ]*(?P<b>[A-Za-z]{3})[A-Za-z]*[-/., ]*(?P<a>\d{4})"
_DATES["month's name, day"] = r"^(?P<b>[A-Za-z]{3})[A-Za-z]*[-/. ]+(?P<c>\d\d?)[-/., ]+(?P<a>\d{4})"
_MONTHS = np.array(["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"])
_CLOCK = (
    r"(?:[T ,_-]*(?P<hour>\d\d?):?(?P<minute>\d\d)(?::?(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r" ?(?P<half>[AaPp][Mm])? ?(?P<utc>Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?$"
)
_EXAMPLE = "Write all times like 2024-03-01T14:30:00.123456789Z, or as counts since 1970"


class TimeReader:
    """Reads one column, with `date` before it and `time_offset` added where a block has them."""

    def __init__(self, config: ReadConfig, column: str = "time") -> None:
        self._column = column
        self._config, self._offset_unit = config.data, config.columns.time_offset_unit or "ms"
        self._day_first = config.data.day_first
        self._unit: str | None = config.data.time_unit

    def __call__(self, block: RowBlock) -> Ints:
        if "date" in block and re.match(r"\d\d?:\d\d|\d{1,6}$", block.text(self._column)[0].as_py()):
            date = pc.replace_substring_regex(block.text("date"), r"[ T]00:00.*", "")
            clock = block.text(self._column)
            clock = clock if ":" in clock[0].as_py() else pc.utf8_lpad(clock, 6, "0")  # 93000 is 09:30:00
            joined = pc.binary_join_element_wise(date, clock, " ")
            block = RowBlock({**block.columns, self._column: joined}, block.place, block.lines, block.point)
        times = self._times(block)
        if "time_offset" in block:
            times = times + block.numbers("time_offset", UNIT_DECIMALS[self._offset_unit], required=True)
        block.refuse(self._column, (times < 0) | (times > LATEST_NS), "is not between the years 1970 and 2200")
        return times

    def _times(self, block: RowBlock) -> Ints:
        cells = block.cells(self._column)
        if pa.types.is_timestamp(cells.type):
            block.refuse(self._column, cells.is_null().to_numpy(zero_copy_only=False), "is empty, and a time is needed")
            counts, per_count = cells.cast(pa.int64()).to_numpy(), 10 ** UNIT_DECIMALS[cells.type.unit]
            times: Ints = np.clip(counts, -1, LATEST_NS // per_count + 1) * per_count
            return times if cells.type.tz else self._from_local(block, times)

        first = block.where(np.arange(len(block)) == 0).text(self._column)[0].as_py()
        is_count = re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", first)
        # 202403011430 is no count: as one it would lie in 1976.
        if is_count and (self._unit or not re.fullmatch(_COMPACT + r"(\d{4}(\d\d)?)?", first)):
            return self._from_counts(block)
        zoned = re.search(r":\d\d.*(Z|[+-]\d\d(:?\d\d)?)$", first)
        try:
            times = (
                block.text(self._column).cast(pa.timestamp("ns", "UTC" if zoned else None)).cast(pa.int64()).to_numpy()
            )
        except pa.ArrowInvalid:
            return self._from_any_text(block, first)
        return times if zoned else self._from_local(block, times)

    def _from_counts(self, block: RowBlock) -> Ints:
        block.require_digits(self._column, at_least=10**11)
        counts, bad = block.parse(self._column, 0)
        if bad >= 0 or (counts == MISSING).any():
            raise block.error(
                self._column, bad if bad >= 0 else int(counts.argmax()), "is not a time like those above it"
            )
        self._unit = self._unit or epoch_unit(counts[0])
        if self._unit is None:
            raise block.error(
                self._column,
                0,
                "is too small for a time since 1973. Export a spreadsheet's day numbers as dates. If it does count "
                "from 1970, give its unit with data.time_unit",
            )
        if self._config.time_unit is None:
            block.refuse(self._column, counts < MIN_EPOCH_COUNT[self._unit], "is not a time like those above it")
        return block.numbers(self._column, UNIT_DECIMALS[self._unit])

    def _from_any_text(self, block: RowBlock, first: str) -> Ints:
        style = next((style for style, pattern in _DATES.items() if re.match(pattern, first)), "year")
        found = pc.extract_regex(block.text(self._column), _DATES[style] + _CLOCK)
        block.refuse(self._column, found.is_null().to_numpy(zero_copy_only=False), f"is not a time. {_EXAMPLE}")

        def text(name: str) -> np.typing.NDArray[np.str_]:
            return np.asarray(pc.utf8_upper(found.field(name)).to_numpy(zero_copy_only=False), str)

        def number(name: str, width: int = 0) -> Ints:
            digits = pc.utf8_slice_codeunits(pc.utf8_rpad(found.field(name), width, "0"), 0, 9)
            values: Ints = pc.utf8_lpad(digits, 1, "0").cast(pa.int64()).to_numpy()
            return values

        year, day = number("a"), number("c")
        month = (text("b")[:, None] == _MONTHS) @ np.arange(1, 13) if "name" in style else number("b")
        if style == "year last":
            year, month, day = (day, month, year) if self._is_day_first(block, year, month) else (day, year, month)
        hour, minute, second, half = number("hour"), number("minute"), number("second"), text("half")
        hour = np.where(half == "", hour, hour % 12 + 12 * (half == "PM"))
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        unreal = (month < 1) | (month > 12) | (days.astype("datetime64[M]") != months) | (year < 1970) | (year > 2200)
        block.refuse(
            self._column, unreal | (hour > 23) | (minute > 59) | (second > 60), "is no real time from 1970 to 2200"
        )

        local = days.astype(np.int64) * DAY_NS + ((hour * 60 + minute) * 60 + second) * NANO + number("fraction", 9)
        sign = text("sign")
        ahead = (number("zone_hour") * 60 + number("zone_minute")) * 60 * NANO * np.where(sign == "-", -1, 1)
        zoned = (sign != "") | (text("utc") != "")
        block.refuse(self._column, zoned != zoned[0], "and the times above it do not all name a time zone")
        times: Ints = local - ahead if zoned[0] else self._from_local(block, local)
        return times

    def _is_day_first(self, block: RowBlock, first: Ints, second: Ints) -> bool:
        if self._day_first is None:
            if (first > 12).any() == (second > 12).any():
                raise block.error(
                    self._column,
                    0,
                    "may have the day or the month first. Say which with --set data.day_first=true or false",
                )
            self._day_first = bool((first > 12).any())
        return self._day_first

    def _from_local(self, block: RowBlock, local: Ints) -> Ints:
        """Times with no zone are UTC, unless `data.timezone` says otherwise."""
        if not self._config.timezone:
            return local
        early, late = (
            pc.assume_timezone(
                pa.array(local, pa.timestamp("ns")), self._config.timezone, ambiguous=way, nonexistent=way
            )
            .cast(pa.int64())
            .to_numpy()
            for way in ("earliest", "latest")
        )
        block.refuse(
            self._column, early != late, f"falls in a change of the clocks in {self._config.timezone}. Export UTC times"
        )
        times: Ints = early
        return times
