"""Parsing a table's times into UTC nanoseconds, from typed columns, from text, or from counts since 1970."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from leadline.data.clock import MIN_EPOCH_COUNT, UNIT_DECIMALS, epoch_unit, time_zone, utc_readings
from leadline.data.config import ReadConfig
from leadline.data.io.row_block import THOUSANDS_MARK, RowBlock
from leadline.data.io.time_text import (
    COMPACT_DATE,
    SEASONAL_ZONE_NAMES,
    ZONE_NAMES,
    TimeFields,
    days_since_1970,
    fits_clock,
)
from leadline.data.market import DAY_NS, LATEST_NS, MISSING, NANO, Ints, Mask
from leadline.runtime.messages import LeadlineError

# 202403011430 is a date and a time: as a count it would lie in 1976.
_COMPACT_TIME = COMPACT_DATE + r"(\d{4}|\d{6}([.,]\d+|(\d{3})*))?"
_CLOCK_WIDTHS = 4, 6, 9, 12, 15  # HHMM, HHMMSS, and that with ms, µs or ns
_MONTH_FIRST, _DAY_FIRST, _YEAR_FIRST = [0, 1, 2], [0, 2, 1], [1, 2, 0]  # as rows of `TimeFields.date`
_MAX_JITTER_NS = 60 * NANO
_ADVICE = "Write all times like 2024-03-01T14:30:00.123456789Z, or as counts since 1970"
_CLOCK_ADVICE = (
    "Say how the clock is written with --set data.clock=HHMM, HHMMSS or HHMMSSmmm. If it counts from midnight, give "
    "its unit with data.time_unit"
)
_INCONSISTENT = "is not a time like those above it"
_OUT_OF_RANGE = "is not between the years 1970 and 2200"


class TimeParser:
    """Parses one column of times. If a block has them, `date` is put before it and `time_offset` is added.

    `blocks` reads the table from its top, for what one block cannot settle: the order of day and month, the width of
    a clock, and the hour that repeats when the clocks go back. What is settled holds for every later pass.
    """

    def __init__(
        self,
        config: ReadConfig,
        column: str = "time",
        blocks: Callable[[], Iterable[RowBlock]] | None = None,
        zone: str = "",
    ) -> None:
        self._column, self._blocks = column, blocks
        self._zone = zone  # as the header names it, for the cells that name none
        self.allows_before_1970 = False
        self._config = config.data
        self._offset_unit = config.columns.time_offset_unit or "ms"
        self._unit: str | None = config.data.time_unit
        self._date_order = {None: None, True: _DAY_FIRST, False: _MONTH_FIRST}[config.data.day_first]
        if config.data.year_first:
            self._date_order = _YEAR_FIRST
        self._clock_width = len(config.data.clock or "")
        self._needs_date: bool | None = None
        self._second_pass_lines: Ints | None = None

    def __call__(self, block: RowBlock) -> Ints:
        readings = self._readings(block)
        times: Ints = readings[0]
        if len(readings) > 1 and (times != readings[1]).any():
            if self._second_pass_lines is None or not self._blocks:
                self._second_pass_lines = self._find_second_passes(block)
            times = np.where(np.isin(block.lines, self._second_pass_lines), readings[1], times)
        if "time_offset" in block:
            times = times + block.numbers("time_offset", UNIT_DECIMALS[self._offset_unit], required=True)
        block.reject(self._column, ((times < 0) & (not self.allows_before_1970)) | (times > LATEST_NS), _OUT_OF_RANGE)
        return times

    def _whole_table(self, block: RowBlock) -> Iterable[RowBlock]:
        return (_ungrouped(part, self._column, "date") for part in self._blocks()) if self._blocks else [block]

    def _readings(self, block: RowBlock) -> Ints:
        """Return the UTC times as [1, rows], or as [2, rows] with both readings of any hour that the clocks repeat."""
        block = _ungrouped(block, self._column, "date")
        cells = block.cells(self._column)
        if pa.types.is_timestamp(cells.type):
            times = self._from_typed(block)
            return times[None] if cells.type.tz else self._from_local(block, times)
        if self._needs_date is None:
            self._needs_date = "date" in block and self._is_time_of_day(block)
        if self._needs_date:
            return self._from_date_and_clock(block)
        first = _first_cell(block, self._column)
        if not self._unit and re.fullmatch(COMPACT_DATE + r"([01]\d|2[0-3])", first):  # a date and an hour
            block = replace(block, columns={self._column: pc.utf8_rpad(block.text(self._column), 12, "0")})
            first = _first_cell(block, self._column)
        is_count = re.fullmatch(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", first)
        if is_count and (self._unit or not re.fullmatch(_COMPACT_TIME, first)):
            return self._from_counts(block)[None]
        return self._from_local(block, *self._from_text(block, self._column))

    def _from_typed(self, block: RowBlock) -> Ints:
        cells = block.cells(self._column)
        block.reject(self._column, np.asarray(cells.is_null()), "is empty, and a time is needed")
        unit_ns = 10 ** UNIT_DECIMALS[cells.type.unit]
        times: Ints = np.clip(cells.cast(pa.int64()).to_numpy(), -1, LATEST_NS // unit_ns + 1) * unit_ns
        return times

    def _from_counts(self, block: RowBlock) -> Ints:
        block.require_full_precision(self._column)
        counts, bad_row = block.parse(self._column, 0)
        if bad_row >= 0:
            raise block.error(self._column, bad_row, _INCONSISTENT)
        block.reject(self._column, counts == MISSING, _INCONSISTENT)
        self._unit = self._unit or epoch_unit(counts[0])
        if self._unit is None:
            cause = (
                "is too small for a time since 1973. Export a spreadsheet's day numbers as dates. If it is a time of "
                "day, name the dates with columns.date. If it does count from 1970, give its unit with data.time_unit"
            )
            raise block.error(self._column, 0, cause)
        if self._config.time_unit is None:
            block.reject(self._column, counts < MIN_EPOCH_COUNT[self._unit], _INCONSISTENT)
            if counts[0] > LATEST_NS // 10 ** UNIT_DECIMALS[self._unit]:
                cause = "is no time from 1973 to 2200 in any unit. If it is earlier, give its unit with data.time_unit"
                raise block.error(self._column, 0, cause)
        return block.numbers(self._column, UNIT_DECIMALS[self._unit])

    def _from_text(self, block: RowBlock, column: str) -> tuple[Ints, pa.Array | None]:
        """Return the times as they are written, and the names of their zones if they have any."""
        text = block.text(column)
        if re.match(r"\d{4}-\d\d-\d\d", first := text[0].as_py()):
            has_offset = re.search(r":\d\d.*(Z|[+-]\d\d(:?\d\d)?)$", first)
            try:
                times = text.cast(pa.timestamp("ns", "UTC" if has_offset else None)).cast(pa.int64()).to_numpy()
            except pa.ArrowInvalid:
                pass  # not ISO 8601 throughout
            else:
                return times, pa.array(["UTC"]) if has_offset else None
        fields = self._split(block, column)
        date = fields.date()
        if fields.style == "any order":
            self._date_order = self._date_order or self._find_date_order(block)
            date = date[self._date_order]
        (days, is_date), (clock, is_clock) = days_since_1970(*date), fields.clock_ns()
        block.reject(column, ~(is_date & is_clock), "is not a valid time from 1970 to 2200")
        zoned = fields.has("sign") | fields.has("zone")
        block.reject(column, zoned != zoned[0], "and the times above it do not all name a time zone")
        return days * DAY_NS + clock, fields.zones() if zoned[0] else None

    def _split(self, block: RowBlock, column: str) -> TimeFields:
        fields = TimeFields.split(block.text(column))
        block.reject(column, np.asarray(fields.parts.is_null()), f"is not a time. {_ADVICE}")
        return fields

    def _find_date_order(self, block: RowBlock) -> list[int]:
        column, dates = "date" if self._needs_date else self._column, np.empty((3, 0), np.int64)
        for part in self._whole_table(block):
            fields = self._split(part, column).date()
            dates = np.unique(np.c_[dates, fields[:, np.diff(fields, prepend=-1).any(axis=0)]], axis=1)
            if (dates[1:] > 12).any() and (dates[0, 0] >= 100 or dates.shape[1] > 1):
                break
        _, first, middle = dates
        order = _DAY_FIRST if (first > 12).any() else _MONTH_FIRST
        # 24/03/13 and 24/03/14 are a day apart, and not a year.
        days, valid = days_since_1970(*dates[_YEAR_FIRST])
        if valid.all() and self._config.year_first is None:
            other_days = days_since_1970(*dates[order])[0]
            if np.ptp(days) < np.ptp(other_days):
                return _YEAR_FIRST
            if len(days) == 1 and days != other_days and re.match(r"\d\d-", _first_cell(block, column)):
                cause = "may have the year first or last. Say which with --set data.year_first=true or false"
                raise block.error(column, 0, cause)
        if not ((dates[1:] > 12).any() or (self._blocks and (first == middle).all())):
            cause = "may have the day or the month first. Say which with --set data.day_first=true or false"
            raise block.error(column, 0, cause)
        return order

    def _is_time_of_day(self, block: RowBlock) -> bool:
        """Return whether the column holds a clock, and not a whole time that the date beside it only repeats."""
        first = _first_cell(block, self._column)
        if not (number := re.fullmatch(r"(\d{1,25})([.,]\d*)?", first)):
            return bool(re.match(r"(0 days |0D)?\d\d?:\d\d", first))
        digits, count = number[1], int(number[1])
        if self._clock_width or pa.types.is_duration(block.cells(self._column).type):
            return True
        if self._unit:
            return bool(count * 10 ** UNIT_DECIMALS[self._unit] < 2 * DAY_NS)
        if not (unit := epoch_unit(count)) and not re.fullmatch(_COMPACT_TIME, first):
            return True
        year = 1970 + count * 10 ** UNIT_DECIMALS[unit or "s"] // (DAY_NS * 1461 // 4)
        year = int(digits[:4]) if re.fullmatch(_COMPACT_TIME, first) else year
        date = _first_cell(block, "date")
        years = [] if re.fullmatch(r"\d{9,}", date) else re.findall(r"^\d{4}|\d{4}\b|\b\d\d\b", date)
        if not years or any((int(written) - year + 1) % 100 <= 2 for written in years):
            return False
        if len(digits) in (10, 13) or len(digits) > _CLOCK_WIDTHS[-1]:
            cause = f"lies in {year}, but the date beside it is {date[:30]!r}. Give its unit with data.time_unit"
            raise block.error(self._column, 0, cause)
        return True

    def _from_date_and_clock(self, block: RowBlock) -> Ints:
        dates = block.text("date").dictionary_encode()
        midnight = r"[ T](0?0:00|12:00(:00)? ?AM).*|\.0$"
        date = pc.replace_substring_regex(dates.dictionary, midnight, "").take(dates.indices)
        clock, is_duration = block.text(self._column), pa.types.is_duration(block.cells(self._column).type)
        if ":" in (first := clock[0].as_py()):
            clock = pc.replace_substring_regex(clock, "^(0 days |0D)", "") if first[1] in " D" else clock
        elif is_duration or (self._unit and not self._clock_width):
            days, _ = self._from_text(replace(block, columns={"date": date}), "date")
            return self._from_local(block, days + (self._from_typed if is_duration else self._from_counts)(block))
        else:
            self._clock_width = self._clock_width or self._find_clock_width(block)
            digits, fraction = self._clock_digits(block)
            fits = fits_clock(digits.cast(pa.int64()).to_numpy(), self._clock_width)
            block.reject(self._column, ~fits, f"is not a clock of {self._clock_width} digits. {_CLOCK_ADVICE}")
            clock = pc.binary_join_element_wise(pc.utf8_lpad(digits, self._clock_width, "0"), fraction, "")
        joined = replace(block, columns={"date": date, self._column: pc.binary_join_element_wise(date, clock, " ")})
        return self._from_local(joined, *self._from_text(joined, self._column))

    def _clock_digits(self, block: RowBlock) -> tuple[pa.Array, pa.Array]:
        """Return the digits of clocks without colons, and what follows them."""
        parts = pc.extract_regex(block.text(self._column), r"^(?P<digits>\d{1,15})(?:\.0|(?P<fraction>[.,]\d+))?$")
        block.reject(self._column, np.asarray(parts.is_null()), _INCONSISTENT)
        return parts.field("digits"), parts.field("fraction")

    def _find_clock_width(self, block: RowBlock) -> int:
        """Return the fewest digits with which all clocks are valid. Numbers lose their zeros, so 931 may be either."""
        numbers, dates, longest, is_padded = np.empty(0, np.int64), set(), 0, False
        for part in self._whole_table(block):
            digits = self._clock_digits(part)[0].unique()
            numbers = np.union1d(numbers, digits.cast(pa.int64()).to_numpy())
            dates.update(part.categories("date")[0])
            longest = max(longest, pc.max(pc.utf8_length(digits)).as_py())
            is_padded |= pc.any(pc.match_substring_regex(digits, r"^0\d")).as_py()
            if len(numbers) > 24 * 60 + 1 or (len(dates) > 2 and len(numbers) > 1):
                break
        width = next((width for width in _CLOCK_WIDTHS if width >= longest and fits_clock(numbers, width).all()), 0)
        # Seconds since midnight would pass for the first minute of a finer clock.
        is_count = not width or 0 < numbers[-1] < 10 ** (width - 4)
        # From midnight, 0, 100 and 200 are hours, or else minutes.
        is_short = width == 4 and len(dates) == 1 and numbers[0] <= 100 and 0 < numbers[-1] <= 2300
        if (is_count or is_short) and not (is_padded and width == longest):
            raise block.error(self._column, 0, f"and the times below it can be read in several ways. {_CLOCK_ADVICE}")
        return width

    def _from_local(self, block: RowBlock, local: Ints, zones: pa.Array | None = None) -> Ints:
        """Return the readings of times in the zones that they name, or else in `data.timezone`, or else in UTC."""
        names = [self._zone] if zones is None else zones.unique().to_pylist()
        if names == ["UTC"] or (names == [""] and not self._config.timezone):
            return local[None]
        block.reject(self._column, (local < -DAY_NS) | (local > LATEST_NS + DAY_NS), _OUT_OF_RANGE)
        readings = np.empty((2, len(block)), np.int64)
        for name in names:
            rows = np.ones(len(block), dtype=bool) if zones is None else np.asarray(pc.equal(zones, name))
            readings[:, rows] = self._in_zone(block.where(rows), local[rows], name)
        cause = "does not exist: the change of the clocks skips it. Check data.timezone, or export UTC times"
        block.reject(self._column, readings[0] > readings[1], cause)
        return readings

    def _in_zone(self, block: RowBlock, local: Ints, name: str) -> Ints:
        readings, is_known = np.stack([local, local]), np.zeros(len(local), dtype=bool)
        if name in SEASONAL_ZONE_NAMES:
            readings, is_known = utc_readings(local, time_zone(SEASONAL_ZONE_NAMES[name]), name)
        elif name:
            try:
                return utc_readings(local, time_zone(ZONE_NAMES.get(name, name)))[0]
            except ValueError:
                if not re.fullmatch("[A-Z]{2,5}", name):
                    raise block.error(self._column, 0, f"is not a time. {_ADVICE}") from None
        if self._config.timezone:
            return np.where(is_known, readings, utc_readings(local, time_zone(self._config.timezone), name)[0])
        cause = f"is in {name}, which may mean several zones. Name the zone, as in --set data.timezone=America/Chicago"
        block.reject(self._column, ~is_known, cause)
        return readings

    def _find_second_passes(self, block: RowBlock) -> Ints:
        """Return the lines that lie in the second pass of a repeated hour, where each symbol's clock starts again."""
        hours: dict[tuple[str, int], list[Ints]] = defaultdict(list)  # lines and times, by symbol and year
        errors: dict[tuple[str, int], LeadlineError] = {}
        direction, last_ts = 0, None
        for part in self._whole_table(block):
            readings = self._readings(part)
            ts, repeats = readings[0], readings[0] != readings[-1]
            direction += np.sign(np.diff(ts, prepend=ts[0] if last_ts is None else last_ts)).sum()
            last_ts = ts[-1]
            symbols, symbol = part.categories("symbol") if "symbol" in part else ([""], np.zeros_like(ts))
            years = ts.astype("datetime64[ns]").astype("datetime64[Y]").astype(np.int64)
            for code, year in np.unique(np.stack([symbol, years])[:, repeats], axis=1).T.tolist():
                rows: Mask = repeats & (symbol == code) & (years == year)
                hours[symbols[code], year].append(np.stack([part.lines[rows], ts[rows]]))
                cause = "falls in a change of the clocks, and the rows' order does not show when. Export UTC times"
                errors.setdefault((symbols[code], year), part.error(self._column, int(rows.argmax()), cause))
        second_passes = []
        for key, parts in hours.items():
            lines, ts = np.concatenate(parts, axis=1)[:, :: -1 if direction < 0 else 1]
            steps = np.diff(ts)
            restarts = np.flatnonzero((steps < -_MAX_JITTER_NS) | ((steps == 0) & (len(steps) == 1)))
            if len(restarts) != 1:
                raise errors[key]
            second_passes.append(lines[restarts[0] + 1 :])
        return np.concatenate(second_passes)


def _first_cell(block: RowBlock, name: str) -> str:
    first = replace(block, columns={name: block.columns[name][:1]})
    return str(first.text(name)[0].as_py())


def _ungrouped(block: RowBlock, *names: str) -> RowBlock:
    """Returns the block without the thousands marks that a spreadsheet has put into these columns of whole numbers."""
    for name in names:
        if name in block and re.fullmatch(rf"[1-9]\d{{0,2}}({THOUSANDS_MARK}\d{{3}}){{2,}}", _first_cell(block, name)):
            digits = pc.replace_substring_regex(block.text(name), THOUSANDS_MARK, "")
            block = replace(block, columns={**block.columns, name: digits})
    return block
