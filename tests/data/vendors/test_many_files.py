"""Files in any order, overlapping or not; front months; definitions; dates and hours."""

import threading
from itertools import pairwise

import numpy as np
import pytest
from made_up import LAST, T0, assert_same_events, bars_text, csv_text, dbn_bytes, record, ticking, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import BID_SZ, DAY_NS, NANO, iso
from leadline.data.vendors.parallel import read_ahead

HOUR_NS, DAY_MINUTES = 3600 * NANO, 1440


@pytest.fixture
def read(tmp_path):
    def read(*contents, **options):
        files = [dbn_bytes(own) if isinstance(own, list) else own for own in contents]
        return leadline.read([write(tmp_path / str(i), own) for i, own in enumerate(files)], **options)

    return read


@pytest.mark.parametrize("seed", range(12))
def test_any_cover_of_a_file_reads_as_that_file(read, seed):
    rng = np.random.default_rng(seed)
    fields = [{}, {"flags": 0}, {"action": "T", "side": "A", "price": 100.0, "size": 1, "flags": 0}, {"flags": LAST}]
    records = [record(i // 4, bids=((100.0, 1 + i),), sequence=i, **fields[rng.integers(4)]) for i in range(120)]
    cuts = [0, *np.sort(rng.choice(np.arange(8, 120, 9), 4, replace=False)), 120]
    parts = [records[max(start - rng.integers(2) * rng.integers(8), 0) : stop] for start, stop in pairwise(cuts)]
    parts += [records[50:70], parts[0]]
    files = [rng.choice([dbn_bytes, csv_text])(parts[i]) for i in rng.permutation(len(parts))]
    joined = read(*files, settings={"data.workers": 1 + seed % 3})
    assert_same_events(joined, read(records))
    assert joined.dropped["overlap"] == sum(map(len, parts)) - 120


def test_file_may_fill_a_hole_in_another(read):
    days = [ticking(3, day * DAY_NS) for day in range(3)]
    assert_same_events(read(days[0] + days[2], days[1]), read(days[0] + days[1] + days[2]))


def test_overlap_that_is_no_repeat_is_flagged(read):
    whole = ticking(9)
    for first, second in (
        (ticking(5), ticking(9, start=500)),
        (whole[:2] + whole[7:], whole[1:8]),
        (whole, ticking(5, 2000)),
    ):
        with pytest.warns(LeadlineWarning, match="their records differ"):
            read(first, second)


def test_files_with_no_symbol_column_go_by_their_names(tmp_path):
    def bars(name, price, minutes):
        return write(tmp_path / name, bars_text([(minute, *[price] * 4, 1) for minute in minutes]))

    early, late = bars("AAPL_2024-03-01.csv", 100, range(9)), bars("AAPL_2024-03-02.csv", 100, range(5, 12))
    other = bars("MSFT.csv", 400, range(12))
    assert (leadline.read([late, early]).symbol, len(leadline.read([late, early]))) == ("AAPL", 12)
    assert leadline.read(tmp_path, symbol="MSFT").mid.tolist() == [400] * 12
    assert leadline.read(other, symbol="Mine").symbol == "Mine"
    for symbol in (None, "TSLA"):
        with pytest.raises(LeadlineError, match="their records differ"):
            leadline.read(tmp_path, symbol=symbol)


def test_short_file_with_its_newest_row_first_is_refused(read):
    with pytest.raises(LeadlineError, match="oldest first"):
        read(ticking(20)[::-1])


def test_different_kinds_are_refused(read):
    with pytest.raises(LeadlineError, match="differ in kind"):
        read(ticking(3), dbn_bytes(ticking(3, DAY_NS), "mbp-1"))


def test_later_files_are_decoded_while_the_first_is_in_use(tmp_path):
    done = threading.Event()

    def second():
        yield from ({"ts": np.array([i])} for i in (1, 2))
        done.set()

    streams = read_ahead([lambda: iter([{"ts": np.array([0])}]), second], 2, tmp_path)
    first = next(streams)
    assert done.wait(30)
    assert [rows["ts"][0] for chunks in (first, next(streams)) for rows in chunks] == [0, 1, 2]


# By day, each contract's volume. ESM4 overtakes on day 2, so it is the front month from day 3.
VOLUMES = [{"ESH4": 9, "ESM4": 1}, {"ESH4": 9, "ESM4": 2}, {"ESH4": 3, "ESM4": 8}, {"ESH4": 1, "ESM4": 9}]
PRICES = {"ESH4": 100, "ESM4": 200, "ESH4-ESM4": 1, "NQH4": 900}


def test_bars_follow_the_front_month_by_the_previous_days_volume(read):
    rows = [
        (day * DAY_MINUTES, *[PRICES[symbol]] * 4, volume, symbol)
        for day, volumes in enumerate(VOLUMES)
        for symbol, volume in (volumes | {"ESH4-ESM4": 99}).items()
    ]
    text = bars_text(rows, "time,open,high,low,close,volume,symbol")
    market = read(text)
    assert (market.symbol, market.mid.tolist(), market.segment_starts.tolist()) == ("ES", [100, 100, 200], [0, 2])
    assert market.dropped == {"spread": 4, "first_day": 2, "back_month": 3}
    assert read(text, symbol="ESM4").mid.tolist() == [200] * 4
    with pytest.raises(LeadlineError, match="two days of data"):
        read("\n".join(text.splitlines()[:4]))


def test_books_follow_it_too_and_a_root_must_be_chosen_among_several(read):
    days = [
        [
            record(
                day * DAY_NS + number,
                [(PRICES[symbol], 1)],
                [(PRICES[symbol] + 2, 1)],
                "T",
                "B",
                1.0,
                volume,
                symbol=symbol,
                instrument_id=number,
            )
            for number, (symbol, volume) in enumerate((volumes | {"NQH4": 50}).items())
        ]
        for day, volumes in enumerate(VOLUMES)
    ]
    with pytest.raises(LeadlineError, match=r"root follows its front month: ES \(8 records\), NQ"):
        read(*days)
    market = read(*days[::-1], symbol="ES", settings={"data.max_gap": "9d"})
    assert (market.mid.tolist(), market.segment_starts.tolist()) == ([101, 101, 201], [0, 2])
    assert read(*days, symbol="ES.FUT", start="2024-03-04").mid.tolist() == [201]


@pytest.mark.parametrize("numbers", ["0.05,50.0", "50000000,50000000000"], ids=["decimal", "fixed point"])
def test_definition_supplies_tick_and_multiplier_unless_a_setting_does(read, numbers):
    definitions = (
        f"ts_recv,raw_symbol,contract_multiplier,min_price_increment,unit_of_measure_qty\n{T0},ABC,7,{numbers}\n"
    )
    summary = read(definitions, ticking(3)).summary()
    assert (summary["tick_size"], summary["multiplier"], summary["origins"]["multiplier"]) == (
        0.05,
        50,
        "from the definition",
    )
    assert read(definitions, ticking(3), tick_size=0.25).tick_size == 0.25
    with pytest.warns(LeadlineWarning, match="nothing on ABC"):
        assert read(definitions.replace("ABC", "XYZ"), ticking(3)).tick_size == 0.25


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
    market = read(*(dbn_bytes([own], "mbo") for own in orders), start="2024-03-03")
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
    assert (market.segment_starts.tolist(), len(market.trades.event)) == ([0, 2, 4], 5)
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
