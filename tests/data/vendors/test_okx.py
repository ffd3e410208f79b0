import io
import json
import tarfile

from sample_data import T0

import leadline
from leadline.data.market import BID_SZ

MS = T0 // 10**6


def book(ms, size, depth=12, **ids):
    bids, asks = ([[str(100 + sign * level), str(size), "0", "2"] for level in range(1, depth + 1)] for sign in (-1, 1))
    return {"asks": asks, "bids": bids, "ts": str(MS + ms)} | ids


def line(channel, data, action=None):
    message = {"arg": {"channel": channel, "instId": "ABC-USDT"}, "data": [data]}
    return json.dumps(message | ({"action": action} if action else {})) + "\n"


def test_download_is_read_from_its_archive(tmp_path):
    books = [{"instId": "ABC-USDT", "action": "update" if i else "snapshot"} | book(i, i + 1) for i in range(4)]
    content = "".join(json.dumps(row) + "\n" for row in books).encode()
    with tarfile.open(path := tmp_path / "ABC-USDT-L2orderbook-400lv-2024-03-01.tar.gz", "w:gz") as archive:
        (entry := tarfile.TarInfo("ABC-USDT-L2orderbook-400lv-2024-03-01.data")).size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    market = leadline.read(path)
    assert (market.symbol, market.values[:, BID_SZ, 9].tolist(), market.ts[0]) == ("ABC-USDT", [1, 2, 3, 4], T0)


def test_ids_may_repeat_or_reset_and_a_gap_loses_the_book(read):
    ids = [(-1, 10), (10, 15), (15, 15), (15, 3), (3, 5), (7, 8), (8, 9), (-1, 20), (20, 21)]
    lines = [
        line("books", book(i, i + 1, prevSeqId=previous, seqId=last), "snapshot" if previous < 0 else "update")
        for i, (previous, last) in enumerate(ids)
    ]
    market = read(['{"event":"subscribe","arg":{"channel":"books","instId":"ABC-USDT"}}\n', *lines])
    assert (market.values[:, BID_SZ, 0].tolist(), market.segment_starts.tolist()) == ([1, 2, 3, 4, 5, 8, 9], [0, 5])


def test_deepest_channel_is_read_with_each_trade_once(read):
    trade = {"instId": "ABC-USDT", "px": "101", "sz": "2", "side": "buy", "ts": str(MS + 1)}
    trades = [line("trades", trade), line("trades-all", trade), line("trades-all", trade | {"source": "1"})]
    first, second = ([line("bbo-tbt", book(i, i + 1, 1)), line("books5", book(i, i + 1, 5))] for i in (0, 2))
    market = read(first + trades + second)
    assert market.values[:, BID_SZ, 4].tolist() == [1, 3]
    assert (market.tape.event.tolist(), market.tape.side.tolist()) == ([1], [1])
    assert read([first[0], second[0]]).values[:, BID_SZ, :2].tolist() == [[1, 0], [3, 0]]
