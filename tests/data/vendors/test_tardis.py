import pytest
from sample_data import T0, tardis_text

from leadline import LeadlineError
from leadline.data.market import ASK_PX, BID_PX, BID_SZ

L2, TRADES = "is_snapshot,side,price,amount", "id,side,price,amount"
SNAPSHOT = [
    (0, "true", "bid", 100, 1),
    (0, "true", "bid", 99, 2),
    (0, "true", "ask", 101, 3),
    (0, "true", "ask", 102, 4),
]


def best(market, row=BID_SZ):
    return market.values[:, row, 0].tolist()


def test_rows_of_one_time_are_one_update_and_zero_removes(read):
    changes = [(1, "false", "bid", 100, 5), (1, "false", "bid", 100, 6), (2, "false", "bid", 100, 0)]
    market = read(tardis_text(L2, [(-9, "false", "bid", 50, 1), *SNAPSHOT, *changes]))
    assert (best(market), (market.ts - T0).tolist()) == ([1, 6, 2], [0, 1000, 2000])
    assert market.dropped == {"awaiting_snapshot": 1}


@pytest.mark.parametrize(
    "between", [[], [(1, "false", "ask", 101, 3)]], ids=["straight after another", "after changes"]
)
def test_snapshot_replaces_the_book_without_a_break(read, between):
    market = read(tardis_text(L2, [*SNAPSHOT, *between, (5, "true", "bid", 98, 7), (5, "true", "ask", 103, 7)]))
    assert market.values[-1, :, :2].tolist() == [[98, 0], [7, 0], [103, 0], [7, 0]]
    assert market.segment_starts.tolist() == [0]


def test_stale_level_is_evicted_by_the_newer_side(read):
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
def test_trades_join_the_first_update_at_or_after_them(read, book):
    trades = [
        (us, "id", side, 100.5, size)
        for us, side, size in [(-5, "buy", 1), (10, "sell", 2), (11, "buy", 3), (12, "unknown", 4), (21, "buy", 5)]
    ]
    market = read(tardis_text(TRADES, trades), book)
    assert best(market) == [1, 2, 3]
    assert [column.tolist() for column in (market.tape.event, market.tape.side, market.tape.size)] == [
        [1, 2, 2],
        [-1, 1, 0],
        [2, 3, 4],
    ]
    assert market.dropped == {"trade_without_book": 2}
    with pytest.raises(LeadlineError, match="no trades of BTC"):
        read(tardis_text(TRADES, trades).replace("BTC", "ETH"), book)
