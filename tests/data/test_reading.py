"""Conversion keeps only the chosen dates and hours."""

import pytest
from sample_data import dbn_bytes, record, ticking

from leadline import LeadlineError
from leadline.data.market import BID_SZ, DAY_NS, NANO, iso

HOUR_NS = 3600 * NANO


def test_start_is_kept_and_end_is_not(read):
    market = read(ticking(9), start="2024-03-01T14:30:00.000002", end="2024-03-01T09:30:00.000005@America/New_York")
    assert market.values[:, BID_SZ, 0].tolist() == [3, 4, 5]
    with pytest.raises(LeadlineError, match="The data runs from 2024-03-01T14:30"):
        read(ticking(9), start="2025-01-01")


def test_book_at_the_start_includes_orders_from_before_it(read):
    orders = [
        record(day * DAY_NS, action="A", side=side, price=price, size=5, order_id=day)
        for day, (side, price) in enumerate([("B", 1.0), ("A", 2.0), ("B", 1.0)])
    ]
    market = read(*(dbn_bytes([order], "mbo") for order in orders), start="2024-03-03")
    assert market.values[:, BID_SZ, 0].tolist() == [10]


def test_hours_follow_the_local_clock_and_each_session_is_a_segment(read):
    records = [
        record(hour * HOUR_NS, bids=((100.0, 1 + hour),), action="T", price=100.0, size=1)
        for hour in range(8 * 24 - 3, 10 * 24)
    ]
    market = read(records, hours="09:30-11:30@America/New_York", settings={"data.max_gap": "9d"})
    assert [iso(ts)[5:16] for ts in market.ts] == [
        "03-09T14:30",
        "03-09T15:30",
        "03-10T13:30",
        "03-10T14:30",
        "03-11T13:30",
    ]
    assert (market.segment_starts.tolist(), len(market.tape.event)) == ([0, 2, 4], 5)
    assert {iso(ts)[11:16] for ts in read(records, hours="23:00-01:00").ts} == {"23:30", "00:30"}


@pytest.mark.parametrize(
    "options",
    [
        {"hours": "9-16"},
        {"hours": "09:30-16:00@Mars"},
        {"start": "03/01/2024"},
        {"start": "2024-03-02", "end": "2024-03-01"},
    ],
    ids=str,
)
def test_bad_period_is_refused(read, options):
    with pytest.raises(LeadlineError, match="Setting data"):
        read(ticking(2), **options)
