"""Tardis, Binance and Bybit: books that are kept from changes."""

import json
from functools import partial

import pytest
from made_up import T0, assert_same_events, binance_line, read_in_small_blocks, tardis_text, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import ASK_PX, BID_PX, BID_SZ

L2, TRADES = "is_snapshot,side,price,amount", "id,side,price,amount"
SNAPSHOT = [
    (0, "true", "bid", 100, 1),
    (0, "true", "bid", 99, 2),
    (0, "true", "ask", 101, 3),
    (0, "true", "ask", 102, 4),
]
BOOK = {"bids": [(100, 1)], "asks": [(101, 1)]}


@pytest.fixture(params=["whole", "in small blocks"])
def read(request, tmp_path, monkeypatch):
    if request.param != "whole":
        read_in_small_blocks(monkeypatch, 101)
    return lambda *texts, **options: leadline.read(
        [write(tmp_path / f"{i}.gz", "".join(text)) for i, text in enumerate(texts)], **options
    )


def best(market, row=BID_SZ):
    return market.values[:, row, 0].tolist()


def test_tardis_rows_of_one_time_are_one_update_and_zero_removes(read):
    changes = [(1, "false", "bid", 100, 5), (1, "false", "bid", 100, 6), (2, "false", "bid", 100, 0)]
    market = read(tardis_text(L2, [(-9, "false", "bid", 50, 1), *SNAPSHOT, *changes]))
    assert (best(market), (market.ts - T0).tolist()) == ([1, 6, 2], [0, 1000, 2000])
    assert market.dropped == {"awaiting_snapshot": 1}


@pytest.mark.parametrize(
    "between", [[], [(1, "false", "ask", 101, 3)]], ids=["straight after another", "after changes"]
)
def test_tardis_snapshot_replaces_the_book_without_a_break(read, between):
    market = read(tardis_text(L2, [*SNAPSHOT, *between, (5, "true", "bid", 98, 7), (5, "true", "ask", 103, 7)]))
    assert market.values[-1, :, :2].tolist() == [[98, 0], [7, 0], [103, 0], [7, 0]]
    assert market.segment_starts.tolist() == [0]


def test_tardis_stale_level_is_evicted_by_the_newer_side(read):
    market = read(tardis_text(L2, [*SNAPSHOT, (1, "false", "bid", 101, 9)]))
    assert (best(market, BID_PX), best(market, ASK_PX), market.counts["stale_levels_evicted"]) == (
        [100, 101],
        [101, 102],
        1,
    )


@pytest.mark.parametrize(
    "book",
    [
        tardis_text(L2, [*SNAPSHOT, (10, "false", "bid", 100, 2), (20, "false", "bid", 100, 3)]),
        tardis_text("ask_amount,ask_price,bid_price,bid_amount", [(10 * i, 3, 101, 100, 1 + i) for i in range(3)]),
        tardis_text(
            "asks[0].price,asks[0].amount,bids[0].price,bids[0].amount",
            [(10 * i, 101, 3, 100, 1 + i) for i in range(3)],
        ),
    ],
    ids=["incremental", "quotes", "snapshots"],
)
def test_tardis_trades_join_the_first_update_at_or_after_them(read, book):
    trades = [
        (us, "id", side, 100.5, size)
        for us, side, size in [(-5, "buy", 1), (10, "sell", 2), (11, "buy", 3), (12, "unknown", 4), (21, "buy", 5)]
    ]
    market = read(tardis_text(TRADES, trades), book)
    assert best(market) == [1, 2, 3]
    assert [own.tolist() for own in (market.trades.event, market.trades.side, market.trades.size)] == [
        [1, 2, 2],
        [-1, 1, 0],
        [2, 3, 4],
    ]
    assert market.dropped == {"trade_without_book": 2}
    with pytest.raises(LeadlineError, match="no trades of BTC"):
        read(tardis_text(TRADES, trades).replace("BTC", "ETH"), book)


def change(ms, first, last, size, futures):
    return binance_line(ms, "change", first, last, first - 1, bids=[(100, size)], futures=futures)


@pytest.mark.parametrize(("futures", "sizes"), [(True, [1, 3, 4, 5]), (False, [1, 4, 5])], ids=["futures", "spot"])
def test_binance_changes_before_the_snapshot_are_dropped_or_take_its_time(read, futures, sizes):
    own = partial(change, futures=futures)
    market = read(
        [
            own(0, 1, 5, 2),
            own(1, 6, 10, 3),
            own(2, 11, 15, 4),
            binance_line(3, "snapshot", 10, **BOOK),
            own(4, 16, 20, 5),
        ]
    )
    assert best(market) == sizes
    assert ((market.ts - T0) // 10**6).tolist() == [3] * (len(sizes) - 1) + [4]


@pytest.mark.parametrize("futures", [True, False], ids=["futures", "spot"])
def test_binance_gap_loses_the_book_until_the_next_snapshot(read, futures):
    own = partial(change, futures=futures)
    lines = [binance_line(0, "snapshot", 10, **BOOK), own(1, 9, 15, 2), own(2, 30, 35, 3), own(3, 36, 40, 4)]
    lost = read(lines)
    assert (best(lost), lost.counts["sequence_gaps"], lost.dropped) == ([1, 2], 1, {"awaiting_snapshot": 2})
    found = read([*lines, binance_line(4, "snapshot", 37, **BOOK), own(5, 41, 45, 5)])
    assert (best(found), found.segment_starts.tolist()) == ([1, 2, 1, 4, 5], [0, 2])


def test_binance_trades_join_the_next_message_once_and_files_continue_each_other(read):
    trades = [binance_line(2, kind, asks=[(100, 0.5)]) for kind in ("trade", "aggTrade")]
    lines = [binance_line(0, "snapshot", 10, **BOOK), change(1, 10, 15, 2, True), *trades, change(3, 16, 20, 3, True)]
    market = read(lines)
    assert (market.trades.event.tolist(), market.trades.side.tolist(), market.lot_size) == ([2], [-1], 0.1)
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
def test_binance_trade_never_crosses_a_break(read, after):
    before = [binance_line(0, "snapshot", 10, **BOOK), change(1, 10, 15, 2, True)]
    market = read([*before, binance_line(2, "trade", asks=[(100, 1)]), *after], settings={"data.max_gap": "10s"})
    assert market.segment_starts.tolist() == [0, 2]
    assert (len(market.trades.event), market.dropped["trade_without_book"]) == (0, 1)


def test_binance_without_receive_times_and_cut_or_corrupt(read):
    lines = [change(1, 5, 10, 2, False), binance_line(2, "snapshot", 10, **BOOK), change(9, 11, 12, 3, False)]
    assert ((read([line.partition(" ")[2] for line in lines]).ts - T0) // 10**6).tolist() == [-4, 4]
    with pytest.warns(LeadlineWarning, match="cut off"):
        assert len(read([*lines[:2], lines[2][:-9]])) == 1
    with pytest.raises(LeadlineError, match="line 2: not a Binance message"):
        read([lines[0], lines[1][:-9] + "\n", lines[2]])


def test_bybit_gap_breaks_and_a_snapshot_may_restart_the_ids(read):
    def line(ms, kind, update_id, size):
        data = {"s": "XRPUSDT", "b": [["1.5", str(size)]], "a": [["1.6", "1"]], "u": update_id}
        return json.dumps({"topic": "orderbook.500.XRPUSDT", "type": kind, "ts": T0 // 10**6 + ms, "data": data}) + "\n"

    steps = [("snapshot", 50), ("delta", 51), ("snapshot", 1), ("delta", 2), ("delta", 4), ("snapshot", 9)]
    market = read([line(i, kind, update_id, i + 1) for i, (kind, update_id) in enumerate(steps)])
    assert (best(market), market.segment_starts.tolist()) == ([1, 2, 3, 4, 6], [0, 4])
