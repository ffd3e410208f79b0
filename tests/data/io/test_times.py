"""Times read right however they are written, and are asked about where the whole table does not settle them."""

import datetime

import numpy as np
import pyarrow as pa
import pytest

from leadline import LeadlineError
from leadline.data.config import ReadConfig
from leadline.data.io.row_block import RowBlock
from leadline.data.io.times import TimeParser


def parse(time, date=None, symbol=None, **settings):
    """Return the times, after checking that neither the size of the blocks nor a second pass changes them."""
    columns = {name: pa.array(cells) for name, cells in {"time": time, "date": date, "symbol": symbol}.items() if cells}
    results = []
    for size in (len(time), 1 + len(time) // 50):
        blocks = [
            RowBlock(
                {name: cells[i : i + size] for name, cells in columns.items()}, "row", np.arange(len(time))[i:][:size]
            )
            for i in range(0, len(time), size)
        ]
        parser = TimeParser(ReadConfig(data=settings), blocks=blocks.copy)
        results += [np.concatenate(list(map(parser, blocks))).tolist() for _ in range(2)]
    assert all(result == results[0] for result in results)
    return results[0]


def utc(*times):
    return np.array(times, "datetime64[ns]").astype(np.int64).tolist()


@pytest.mark.parametrize(
    ("cell", "right"),
    [
        ("20240305143100123", "2024-03-05T14:31:00.123"),
        (20240305143100123, "2024-03-05T14:31:00.123"),
        ("20240305143100.5", "2024-03-05T14:31:00.5"),
        ("20240305 143100 1234560", "2024-03-05T14:31:00.123456"),
        ("20240305 143100123", "2024-03-05T14:31:00.123"),
        ("20240305-14:31:00:123", "2024-03-05T14:31:00.123"),
        ("2024.03.05D14:31:00.000000001", "2024-03-05T14:31:00.000000001"),
        ("14.03.2024 09:00:00.487", "2024-03-14T09:00:00.487"),
        ("14.03.2024 09:00:00.487 GMT+0100", "2024-03-14T08:00:00.487"),
        ("14.03.2024 09:00:00.487 GMT-0500", "2024-03-14T14:00:00.487"),
        ("2024-03-14 09:00 UTC+5:30", "2024-03-14T03:30"),
        ("2024-03-14 09:00 Etc/GMT+5", "2024-03-14T14:00"),
        ("2024-03-14 09:00:00 +0100 CET", "2024-03-14T08:00"),
        ("2024-03-14T09:00+01:00[Europe/Paris]", "2024-03-14T08:00"),
        ("Thu Mar 14 2024 09:00:00 GMT+0100 (Central European Standard Time)", "2024-03-14T08:00"),
        ("20240307 09:30:00 US/Eastern", "2024-03-07T14:30"),
        ("20240312  09:30:00 America/New_York", "2024-03-12T13:30"),
        ("3/14/2024 1:30 PM ET", "2024-03-14T17:30"),
        ("2024-01-05 09:30:00 EST", "2024-01-05T14:30"),
        ("2024-11-03 01:30:00 EDT", "2024-11-03T05:30"),
        ("2024-11-03 01:30:00 EST", "2024-11-03T06:30"),
        ("3/13/24 14:30", "2024-03-13T14:30"),
        ("13/03/99", "1999-03-13"),
        ("5-Mar-24", "2024-03-05"),
        ("03/03/2024", "2024-03-03"),
    ],
)
def test_cell_reads_as_its_time(cell, right):
    assert parse([cell]) == utc(right)


@pytest.mark.parametrize(
    ("date", "clock", "right"),
    [
        ("2024.03.05", "00:00", "00:00"),
        ("2024/3/5", "14:30:00", "14:30"),
        ("2024-03-05", "9:30:00.081980000", "09:30:00.08198"),
        ("2024-03-05", "0 days 09:30:00", "09:30"),
        ("2024-03-04", "2400", "00:00"),
        (datetime.date(2024, 3, 5), datetime.time(9, 30), "09:30"),
        (datetime.datetime(2024, 3, 5), datetime.timedelta(hours=9.5), "09:30"),
        *((20240305, clock, "09:31") for clock in ("0931", 931, 931.0, "931.0", 93100, "093100", 93100000)),
        (20240305, "000931", "00:09:31"),
        (20240305, "0015", "00:15"),
        (20240305, 0, "00:00"),
        (20240305, "93100.25", "09:31:00.25"),
        (20240305, 130003000, "13:00:03"),
        (20240305, "093000081980000", "09:30:00.08198"),
        (20240305, 1709649000, "14:30"),
        (20240306, 20240305143000, "14:30"),
        ("5/3/24", 1709649000000, "14:30"),
    ],
)
def test_clock_joins_the_date_beside_it(date, clock, right):
    assert parse([clock], [date]) == utc(f"2024-03-05T{right}")


@pytest.mark.parametrize(("style", "step_s", "count"), [("%H%M", 60, 1440), ("%H%M%S", 60, 90), ("%H%M%S000", 3, 300)])
def test_numbers_that_start_at_midnight_show_their_width_further_down(style, step_s, count):
    times = [datetime.datetime(2024, 3, 5) + datetime.timedelta(seconds=step_s * i) for i in range(count)]
    assert parse([int(time.strftime(style)) for time in times], [20240305] * count) == utc(*times)


def test_count_from_before_2001_is_no_clock():
    assert parse([915148800], ["1999-01-01"]) == utc("1999-01-01")


def test_later_rows_settle_the_order_of_a_date():
    assert parse(["01/03/2024", "02/03/2024", "13/03/2024"]) == utc("2024-03-01", "2024-03-02", "2024-03-13")
    assert parse(["9:30", "9:30"], ["03/01/24", "03/13/24"]) == utc("2024-03-01T09:30", "2024-03-13T09:30")
    assert parse(["24/03/13", "24/03/14"]) == parse(["13/03/24", "14/03/24"]) == utc("2024-03-13", "2024-03-14")


@pytest.mark.parametrize(
    ("time", "date", "settings", "right"),
    [
        (["01/03/24"], None, {"day_first": True}, "2024-03-01"),
        (["24-03-13 09:30"], None, {"year_first": True}, "2024-03-13T09:30"),
        (["9:30"], ["13-03-24"], {"year_first": False}, "2024-03-13T09:30"),
        ([0, 100], [20240305] * 2, {"clock": "HHMMSS"}, "2024-03-05T00:01"),
        ([34200, 34260], [20240305] * 2, {"time_unit": "s"}, "2024-03-05T09:31"),
        ([34200000, 34260000], [20240305] * 2, {"time_unit": "ms"}, "2024-03-05T09:31"),
        ([1709649000], ["2030-01-01"], {"time_unit": "s"}, "2024-03-05T14:30"),
        (["2024-03-05 09:30 CST"], None, {"timezone": "Asia/Shanghai"}, "2024-03-05T01:30"),
        (["2024-11-03 01:30 CST"], None, {"timezone": "America/Chicago"}, "2024-11-03T07:30"),
        (["2024-07-05 09:30 EST"], None, {"timezone": "America/New_York"}, "2024-07-05T13:30"),
    ],
)
def test_ambiguous_time_asks_for_the_setting_that_settles_it(time, date, settings, right):
    with pytest.raises(LeadlineError, match=rf"data\.{next(iter(settings))}"):
        parse(time, date)
    assert parse(time, date, **settings)[-1:] == utc(right)


@pytest.mark.parametrize(
    "cell", ["1/20/62", "2024-03-05 09:30 Mars/Olympus", "2024-03-10 02:30 US/Eastern", "3/13/202"]
)
def test_impossible_time_is_refused(cell):
    with pytest.raises(LeadlineError, match=cell):
        parse([cell])


@pytest.mark.parametrize("step_minutes", [5, 60])
def test_order_of_rows_settles_the_hour_that_repeats(step_minutes):
    times = np.arange("2024-11-03T03:00", "2024-11-03T09:00", step_minutes, "datetime64[m]")
    local = [str(time - (240 if time < np.datetime64("2024-11-03T06:00") else 300)) for time in times]
    zone = {"timezone": "America/New_York"}
    assert parse(local, **zone) == parse([f"{time} US/Eastern" for time in local]) == utc(*times)
    assert parse(local[::-1], **zone) == utc(*times[::-1])
    assert parse(local * 2, symbol=["A"] * len(local) + ["B"] * len(local), **zone) == utc(*times) * 2
    with pytest.raises(LeadlineError, match="change of the clocks"):
        parse(local[: len(local) // 2], **zone)
