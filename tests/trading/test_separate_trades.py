"""A book whose trades come from a file of their own."""

import warnings

import numpy as np
import pytest

import leadline

pytestmark = pytest.mark.filterwarnings("ignore")


def test_trades_between_updates_follow_the_gap_and_keep_their_times(tmp_path):
    seconds = 1_700_000_000 + 10_000 * np.arange(50)
    book, trades = tmp_path / "book.csv", tmp_path / "trades.csv"
    rows = (f"{ts},100,{5 + index % 2},101,5\n" for index, ts in enumerate(seconds))
    book.write_text("time,bid_price,bid_size,ask_price,ask_size\n" + "".join(rows))
    trades.write_text("time,side,price,size\n" + "".join(f"{ts - 500},sell,99,50\n" for ts in seconds[1:]))
    assert leadline.read([book, trades]).dropped["trade_without_book"] == 49
    market = leadline.read([book, trades], settings={"data.max_gap": "1d"})
    assert market.counts["trades_between_updates"] == len(market.tape.event) == 49
    assert set(market.tape.lead_ns) == {500 * 10**9}


@pytest.mark.parametrize(("shift", "count"), [(0, 25), (4 * 3600, 100), (0, 100)], ids=["short", "zone", "whole"])
def test_trades_that_miss_much_of_the_book_get_a_warning(tmp_path, shift, count):
    seconds, book, trades = 1_700_020_000 + np.arange(100), tmp_path / "book.csv", tmp_path / "trades.csv"
    book.write_text(
        "time,bid_price,bid_size,ask_price,ask_size\n" + "".join(f"{t},100,{t % 7 + 1},101,5\n" for t in seconds)
    )
    trades.write_text("time,side,price,size\n" + "".join(f"{t + shift},sell,100,1\n" for t in seconds[:count]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        leadline.read([book, trades])
    assert any("The trades run from" in str(warning.message) for warning in caught) == (count < 100 or shift > 0)
