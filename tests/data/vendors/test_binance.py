from functools import partial

import pytest
from sample_data import T0, assert_same_events, binance_line

from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import BID_SZ

BOOK = {"bids": [(100, 1)], "asks": [(101, 1)]}


def best(market, row=BID_SZ):
    return market.values[:, row, 0].tolist()


def change(ms, first, last, size, futures):
    return binance_line(ms, "change", first, last, first - 1, bids=[(100, size)], futures=futures)


@pytest.mark.parametrize(("futures", "sizes"), [(True, [1, 3, 4, 5]), (False, [1, 4, 5])], ids=["futures", "spot"])
def test_changes_before_the_snapshot_are_dropped_or_take_its_time(read, futures, sizes):
    diff = partial(change, futures=futures)
    market = read(
        [
            diff(0, 1, 5, 2),
            diff(1, 6, 10, 3),
            diff(2, 11, 15, 4),
            binance_line(3, "snapshot", 10, **BOOK),
            diff(4, 16, 20, 5),
        ]
    )
    assert best(market) == sizes
    assert ((market.ts - T0) // 10**6).tolist() == [3] * (len(sizes) - 1) + [4]


@pytest.mark.parametrize("futures", [True, False], ids=["futures", "spot"])
def test_gap_loses_the_book_until_the_next_snapshot(read, futures):
    diff = partial(change, futures=futures)
    lines = [binance_line(0, "snapshot", 10, **BOOK), diff(1, 9, 15, 2), diff(2, 30, 35, 3), diff(3, 36, 40, 4)]
    lost = read(lines)
    assert (best(lost), lost.counts["sequence_gaps"], lost.dropped) == ([1, 2], 1, {"awaiting_snapshot": 2})
    recovered = read([*lines, binance_line(4, "snapshot", 37, **BOOK), diff(5, 41, 45, 5)])
    assert (best(recovered), recovered.segment_starts.tolist()) == ([1, 2, 1, 4, 5], [0, 2])


def test_trades_join_the_next_message_once_and_files_continue_each_other(read):
    trades = [binance_line(2, kind, asks=[(100, 0.5)]) for kind in ("trade", "aggTrade")]
    lines = [binance_line(0, "snapshot", 10, **BOOK), change(1, 10, 15, 2, True), *trades, change(3, 16, 20, 3, True)]
    market = read(lines)
    assert (market.tape.event.tolist(), market.tape.side.tolist(), market.lot_size) == ([2], [-1], 0.1)
    assert_same_events(read(lines[2:], lines[:2]), market)
    assert_same_events(read(trades, lines[:2] + lines[4:]), market)
    assert_same_events(read(lines[1:], lines[:4]), market)
    with pytest.raises(LeadlineError, match="no snapshot"):
        read(lines[1:])


@pytest.mark.parametrize(
    "after",
    [[change(3, 30, 35, 3, True), binance_line(4, "snapshot", 40, **BOOK)], [change(60_000, 16, 20, 3, True)]],
    ids=["lost messages", "silence"],
)
def test_trade_never_crosses_a_break(read, after):
    before = [binance_line(0, "snapshot", 10, **BOOK), change(1, 10, 15, 2, True)]
    market = read([*before, binance_line(2, "trade", asks=[(100, 1)]), *after], settings={"data.max_gap": "10s"})
    assert market.segment_starts.tolist() == [0, 2]
    assert (len(market.tape.event), market.dropped["trade_without_book"]) == (0, 1)


def test_receive_times_are_optional_and_cut_or_corrupt_lines_are_reported(read):
    lines = [change(1, 5, 10, 2, False), binance_line(2, "snapshot", 10, **BOOK), change(9, 11, 12, 3, False)]
    assert ((read([line.partition(" ")[2] for line in lines]).ts - T0) // 10**6).tolist() == [-4, 4]
    with pytest.warns(LeadlineWarning, match="cut off"):
        assert len(read([*lines[:2], lines[2][:-9]])) == 1
    with pytest.raises(LeadlineError, match="line 2: not a Binance message"):
        read([lines[0], lines[1][:-9] + "\n", lines[2]])
