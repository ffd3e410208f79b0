"""Rows that stand alone are read in order of time, however they were saved."""

import numpy as np
import pytest
from sample_data import T0, assert_same_events, bars_text, random_bars, read_in_small_blocks

from leadline.data import ordering
from leadline.data.market import NANO

ORDERS = {
    "newest first": lambda rows: rows[::-1],
    "neighbours swapped": lambda rows: [rows[i ^ 1] if 40 <= i < 50 else rows[i] for i in range(len(rows))],
    "halves interleaved": lambda rows: [row for pair in zip(rows[:100], rows[100:], strict=True) for row in pair],
    "shuffled": lambda rows: [rows[i] for i in np.random.default_rng(0).permutation(len(rows))],
}


def quotes(rows, time="timestamp", more=""):
    lines = [f"{T0 + ns},100,{size},101,5{''.join(f',{cell}' for cell in rest)}\n" for ns, size, *rest in rows]
    return f"{time},bid,bid_size,ask,ask_size{more}\n" + "".join(lines)


def bid_sizes(market):
    return market.values[:, 1, 0].tolist()


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_bars_quotes_and_trades_read_the_same_in_any_order(read, monkeypatch, order):
    def trades(rows):
        return "time,side,price,size\n" + "".join(f"{T0 + ns},buy,101,{size}\n" for ns, size in rows)

    bars, rows = random_bars(200), [(i * NANO, 1 + i) for i in range(200)]
    expected = read(bars_text(bars)), read(quotes(rows), trades(rows))
    read_in_small_blocks(monkeypatch)
    monkeypatch.setattr(ordering, "_CHUNK_ROWS", 17)
    assert_same_events(read(bars_text(order(bars))), expected[0])
    assert_same_events(read(quotes(order(rows)), trades(order(rows))), expected[1])


def test_last_row_of_an_instant_wins_by_the_files_direction_or_its_update_id(read):
    rows = [(0, 1, 1), (NANO, 2, 2), (NANO, 3, 3), (2 * NANO, 4, 4), (3 * NANO, 5, 5)]
    assert bid_sizes(read(quotes(rows[::-1], more=",note"))) == [1, 3, 4, 5]
    assert bid_sizes(read(quotes([rows[i] for i in (0, 2, 3, 1, 4)], more=",update_id"))) == [1, 3, 4, 5]


def test_recorders_rows_keep_their_order_when_its_clock_steps_back(read):
    rows = [(0, 1), (2 * NANO, 2), (NANO, 3), (3 * NANO, 4)]
    market = read(quotes(rows, "local_timestamp"))
    assert (bid_sizes(market), market.counts["times_moved_forward"]) == ([1, 3, 4], 1)
    assert bid_sizes(read(quotes(sorted(rows, reverse=True), "local_timestamp"))) == [1, 3, 2, 4]


def test_contracts_listed_by_name_follow_the_front_month(read):
    def bars(symbol, volumes):
        return [(1440 * day, 100, 100, 100, 100, volume, symbol) for day, volume in enumerate(volumes)]

    text = bars_text(bars("ESH5", [1, 9, 9]) + bars("ESZ4", [8, 2, 2]), "time,open,high,low,close,volume,symbol")
    assert read(text).values[:, 4].tolist() == [2, 9]
