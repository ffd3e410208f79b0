import json

from sample_data import T0

from leadline.data.market import BID_SZ


def test_gap_breaks_and_a_snapshot_may_restart_the_ids(read):
    def line(ms, kind, update_id, size):
        data = {"s": "XRPUSDT", "b": [["1.5", str(size)]], "a": [["1.6", "1"]], "u": update_id}
        return json.dumps({"topic": "orderbook.500.XRPUSDT", "type": kind, "ts": T0 // 10**6 + ms, "data": data}) + "\n"

    steps = [("snapshot", 50), ("delta", 51), ("snapshot", 1), ("delta", 2), ("delta", 4), ("snapshot", 9)]
    market = read([line(i, kind, update_id, i + 1) for i, (kind, update_id) in enumerate(steps)])
    assert (market.values[:, BID_SZ, 0].tolist(), market.segment_starts.tolist()) == ([1, 2, 3, 4, 6], [0, 4])
