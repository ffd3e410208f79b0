import json

import pytest
from sample_data import T0

from leadline import LeadlineWarning
from leadline.data.market import ASK_SZ, BID_SZ

TRADE = {"product_id": "BTC-USD", "price": "100", "size": "2"}


def time(second):
    return f"2024-03-01T14:30:0{second}.000001Z"


def advanced(sequence, channel, *events):
    message = {"channel": channel, "timestamp": time(sequence), "sequence_num": sequence, "events": events}
    return json.dumps(message) + "\n"


def levels(sequence, kind="update"):
    sides = ("bid", "100"), ("offer", "101")
    updates = [{"side": side, "price_level": price, "new_quantity": str(sequence + 1)} for side, price in sides]
    return advanced(sequence, "l2_data", {"type": kind, "product_id": "BTC-USD", "updates": updates})


def test_exchange_feed_reports_the_makers_side(read):
    messages = [
        {"type": "snapshot", "bids": [["100", "5"]], "asks": [["101", "6"]]},
        {"type": "last_match", "time": "2024-03-01T10:00:00Z", "side": "sell"} | TRADE,
        {"type": "match", "time": time(1), "side": "buy"} | TRADE,
        {"type": "l2update", "time": time(2), "changes": [["buy", "100", "3"], ["sell", "101", "7"]]},
    ]
    market = read([json.dumps({"product_id": "BTC-USD"} | message) + "\n" for message in messages])
    assert market.values[:, [BID_SZ, ASK_SZ], 0].tolist() == [[5, 6], [3, 7]]
    assert ((market.ts - T0).tolist(), market.tape.side.tolist()) == ([10**9 + 1000, 2 * 10**9 + 1000], [-1])


def test_advanced_trade_reports_the_makers_side_and_old_trades_in_its_snapshot(read):
    old, new = ({"type": kind, "trades": [TRADE | {"side": "SELL"}]} for kind in ("snapshot", "update"))
    trades = advanced(1, "market_trades", old), advanced(2, "market_trades", new)
    market = read([levels(0, "snapshot"), *trades, levels(3)])
    assert (market.values[:, ASK_SZ, 0].tolist(), market.tape.side.tolist()) == ([1, 4], [1])


def test_gap_loses_the_book_if_the_recorder_kept_every_channel(read):
    lines = [levels(0, "snapshot"), advanced(1, "subscriptions"), levels(2), levels(4), levels(5)]
    market = read([*lines, levels(6, "snapshot"), levels(7)])
    assert (market.values[:, BID_SZ, 0].tolist(), market.segment_starts.tolist()) == ([1, 3, 7, 8], [0, 2])
    with pytest.warns(LeadlineWarning, match="sequence_num skips"):
        assert len(read([lines[0], *lines[2:]])) == 4
