import numpy as np
import pytest
from sample_data import assert_same_events, read_in_small_blocks, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import BID_SZ, iso

EMPTY = "9999999999,0,-9999999999,0"


def row(time, kind=1, size=10, price=1000000, direction=1, bid_size=10):
    return f"{time},{kind},7,{size},{price},{direction}", f"1000100,20,1000000,{bid_size},{EMPTY}"


def write_pair(folder, rows, name="ABC_2012-06-21_34200000_57600000_{}_2.csv"):
    halves = zip(("message", "orderbook"), zip(*rows, strict=True), strict=True)
    return [write(folder / name.format(half), "\n".join(lines) + "\n") for half, lines in halves]


def test_pair_is_read_with_exact_new_york_times_and_no_placeholders(tmp_path):
    market = leadline.read(write_pair(tmp_path, [row("34200.000000001"), row("57599.9", bid_size=20)]))
    assert (market.symbol, market.tick_size) == ("ABC", 0.01)
    assert [iso(ts) for ts in market.ts] == ["2012-06-21T13:30:00.000000001Z", "2012-06-21T19:59:59.900000000Z"]
    assert market.values[0, :, :2].tolist() == [[10000, 0], [10, 0], [10001, 0], [20, 0]]


def test_rows_of_one_time_are_one_event_and_the_aggressor_opposes_the_direction(tmp_path):
    rows = [row(1), row(2, 4, 3, bid_size=7), row(2, 4, 2, bid_size=5), row(3, 5, 1, 1000050, bid_size=5)]
    market = leadline.read(write_pair(tmp_path, rows))
    assert market.values[:, BID_SZ, 0].tolist() == [10, 5, 5]
    assert (market.tape.event.tolist(), market.tape.side.tolist()) == ([1, 1, 2], [-1, -1, 0])
    assert market.tick_size == 0.01


def test_halt_breaks_the_segment_and_its_books_are_dropped(tmp_path):
    halt, quoting, resume = (row(time, 7, 0, price, -1) for time, price in ((2, -1), (4, 0), (6, 1)))
    market = leadline.read(
        write_pair(tmp_path, [row(1), halt, row(3, bid_size=1), quoting, resume, row(7, bid_size=2)])
    )
    assert (market.segment_starts.tolist(), market.dropped) == ([0, 1], {"halted": 3})


def test_either_half_finds_the_other_and_days_join_in_order(tmp_path):
    later = write_pair(tmp_path, [row(1, bid_size=2)], "ABC_2012-06-22_{}_2.csv")
    earlier = write_pair(tmp_path, [row(1, bid_size=1)], "ABC_2012-06-21_{}_2.csv")
    for source in ([later[0], earlier[1]], tmp_path, [*later, *earlier]):
        assert leadline.read(source).values[:, BID_SZ, 0].tolist() == [1, 2]


def test_lone_half_is_refused(tmp_path):
    messages, books = write_pair(tmp_path, [row(1)])
    books.unlink()
    with pytest.raises(LeadlineError, match="Give its orderbook file too"):
        leadline.read(messages)


def test_missing_date_warns_unless_it_is_set(tmp_path):
    pair = write_pair(tmp_path, [row(34200)], "ABC_{}.csv")
    with pytest.warns(LeadlineWarning, match="1970-01-01"):
        assert iso(leadline.read(pair).ts[0]).startswith("1970-01-01T14:30")
    assert iso(leadline.read(pair, settings={"data.date": "2020-01-06"}).ts[0]).startswith("2020-01-06T14:30")


def test_shorter_half_is_a_cut_if_the_rows_agree_and_an_error_if_not(tmp_path):
    messages, books = write_pair(tmp_path, [row(time, bid_size=time) for time in range(1, 6)])
    books.write_text("".join(books.read_text().splitlines(keepends=True)[:3]))
    with pytest.warns(LeadlineWarning, match="cut off 2 rows"):
        assert len(leadline.read([messages, books])) == 3
    messages.write_text(messages.read_text().replace("1000000", "990000"))
    with pytest.raises(LeadlineError, match="not a pair"):
        leadline.read([messages, books])


def flow(count=40):
    """Returns rows in which each message explains its book's change."""
    sizes = np.arange(1, count + 1) * np.where(np.arange(count) % 3 == 2, -1, 1)
    totals = 100 + sizes.cumsum()
    return [
        row(34200 + index, 1 if size > 0 else 2, abs(size), bid_size=totals[index]) for index, size in enumerate(sizes)
    ]


def edit(path, line, change):
    """Replaces a line, counted from 1, with the lines that `change` gives."""
    lines = path.read_text().splitlines()
    lines[line - 1 : line] = change(lines[line - 1])
    path.write_text("\n".join(lines) + "\n")


DAMAGE = {
    "empty first cell": lambda line: [line[line.index(",") :]],
    "word": lambda line: ["oops" + line[line.index(",") :]],
    "cut short": lambda line: [line[:9]],
    "blank": lambda line: [""],
    "blank cells": lambda line: ["," * line.count(",")],
    "commented": lambda line: ["#" + line],
    "missing": lambda line: [],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("line", [1, 20, 38])
@pytest.mark.parametrize("half", [0, 1], ids=["message", "orderbook"])
def test_bad_row_never_puts_a_pair_out_of_step(tmp_path, half, line, damage):
    pair = write_pair(tmp_path, flow())
    edit(pair[half], line, DAMAGE[damage])
    cause = f"line {line}, column" if damage in ("empty first cell", "word") else f"line ({line}|{line + 1}|{line + 2})"
    with pytest.raises(LeadlineError, match=cause):
        leadline.read(pair)


@pytest.mark.parametrize("size", [None, 61], ids=["whole", "in small blocks"])
def test_rows_missing_from_both_files_at_different_places_are_refused(tmp_path, monkeypatch, size):
    if size:
        read_in_small_blocks(monkeypatch, size)
    pair = write_pair(tmp_path, flow())
    edit(pair[0], 10, DAMAGE["missing"])
    edit(pair[1], 16, DAMAGE["missing"])
    with pytest.raises(LeadlineError, match="out of step by line 10 of the messages"):
        leadline.read(pair, max_events=20)


@pytest.mark.parametrize(
    "headers",
    [
        ("Time,Type,OrderID,Size,Price,Direction", ""),
        ("time,type,id,size,price,side", "ask_price_1,ask_size_1,bid_price_1,bid_size_1,ap2,as2,bp2,bs2"),
        ("0,1,2,3,4,5", "0,1,2,3,4,5,6,7"),
    ],
)
def test_added_headers_comments_and_blank_lines_change_nothing(tmp_path, headers):
    pair = write_pair(tmp_path, flow())
    expected = leadline.read(pair)
    edit(pair[0], 9, lambda line: ["", line])
    edit(pair[1], 20, lambda line: ["# checked", line])
    for path, header in zip(pair, headers, strict=True):
        path.write_text(f"{header}\n{path.read_text()}")
    assert_same_events(leadline.read(tmp_path), expected)


def test_pair_that_was_thinned_alike_is_read(tmp_path):
    assert len(leadline.read(write_pair(tmp_path, flow()[::2]))) == 20


def test_symbol_is_never_taken_from_the_request(tmp_path):
    settings = {"data.date": "2012-06-21"}
    pair = write_pair(tmp_path, flow(), "{}.csv")
    with pytest.raises(LeadlineError, match="MSFT does not name an instrument"):
        leadline.read(pair, symbol="MSFT", settings=settings)
    assert leadline.read(pair, default_symbol="MSFT", settings=settings).symbol == "MSFT"
    assert leadline.read(write_pair(tmp_path, flow(), "AMZN_{}_20k.csv"), settings=settings).symbol == "AMZN"
    assert leadline.read(write_pair(tmp_path, flow()), default_symbol="MSFT").symbol == "ABC"
