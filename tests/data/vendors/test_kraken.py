import json

import pytest
from sample_data import T0

from leadline.data.market import BID_PX, BID_SZ

BIDS, ASKS = [(100 - level, 1) for level in range(10)], [(102 + level, 1) for level in range(10)]
# A better bid pushes 91 out of ten levels, where it is cancelled unseen. When the bid goes, 90 comes in.
CHANGES = [(101, 1)], [(101, 0), (90, 1)]


def lines(*messages):
    return [json.dumps(message) + "\n" for message in messages]


def objects(levels):
    return [{"price": float(price), "qty": float(size)} for price, size in levels]


def version_2(depth=None):
    def message(channel, kind, second, **data):
        data |= {"symbol": "BTC/USD", "timestamp": f"2024-03-01T14:30:0{second}.000000Z"}
        return {"channel": channel, "type": kind, "data": [data]}

    return lines(
        *[{"method": "subscribe", "result": {"channel": "book", "depth": depth, "symbol": "BTC/USD"}}] * bool(depth),
        message("book", "snapshot", 0, bids=objects(BIDS), asks=objects(ASKS)),
        *(message("trade", kind, 0, side="sell", price=100.0, qty=1.0) for kind in ("snapshot", "update")),
        {"channel": "heartbeat"},
        *(message("book", "update", i + 1, bids=objects(bids), asks=[]) for i, bids in enumerate(CHANGES)),
    )


def version_1():
    def timed(levels, second):
        return [[str(price), str(size), f"{T0 // 10**9 + second}.000000"] for price, size in levels]

    return lines(
        [1, {"as": timed(ASKS, -900), "bs": timed(BIDS, -900)}, "book-10", "XBT/USD"],
        [2, [[*timed([(100, 1)], 0)[0], "s", "l", ""]], "trade", "XBT/USD"],
        {"event": "heartbeat"},
        *([1, {"a": []}, {"b": timed(bids, i + 1), "c": "1"}, "book-10", "XBT/USD"] for i, bids in enumerate(CHANGES)),
    )


@pytest.mark.parametrize("recording", [version_1(), version_2()], ids=["version 1", "version 2"])
def test_book_is_cut_to_the_subscribed_depth(read, recording):
    market = read(recording)
    assert (market.values[:, BID_PX, 9].tolist(), market.ts[0]) == ([91, 92, 90], T0)
    assert (market.tape.event.tolist(), market.tape.side.tolist()) == ([1], [-1])


def test_depth_carries_over_files_and_an_acknowledgement_overrides_the_snapshots(read):
    assert read(version_2()[:-2], version_2()[-2:]).values[:, BID_PX, 9].tolist() == [91, 92, 90]
    assert read(version_2(25)).values[:, BID_PX, 9].tolist() == [91, 92, 91]


def test_futures_follow_their_ids_and_only_fills_are_trades(read):
    common = {"product_id": "PF_XBTUSD", "timestamp": T0 // 10**6, "time": T0 // 10**6, "side": "buy", "price": 100.0}
    market = read(
        lines(
            {"event": "subscribed", "feed": "book", "product_ids": ["PF_XBTUSD"]},
            common | {"feed": "book_snapshot", "seq": 7, "bids": objects(BIDS), "asks": objects(ASKS)},
            *(common | {"feed": "trade", "type": kind, "qty": 1.0} for kind in ("fill", "block", "liquidation")),
            *(common | {"feed": "book", "seq": sequence, "qty": float(sequence)} for sequence in (8, 10)),
        )
    )
    assert (market.values[:, BID_SZ, 0].tolist(), market.tape.side.tolist()) == ([1, 8], [1])
    assert market.counts["sequence_gaps"] == 1
