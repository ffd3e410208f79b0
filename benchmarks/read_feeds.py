"""Times reading a recording of JSON lines, beside a loop that only decompresses it and calls `json.loads`, on one core.

    python benchmarks/read_feeds.py [FILE.gz...]

With no file it makes a Binance and a Bybit recording of a synthetic market.
"""

import argparse
import gzip
import json
import tempfile
import uuid
from pathlib import Path

from read_dbn import keep_to_one_core, median_seconds, read_afresh
from table import record

from leadline.data.config import ReadConfig
from leadline.data.sources import open_readers
from leadline.data.synthetic import synthetic_market

_EVENTS_A_MESSAGE = 10


def changes(market):
    """Yields each message's time in ms, its number, its changed levels, and the trades before it."""
    books, shown = market.values * [[market.tick_size], [1], [market.tick_size], [1]], [{}, {}]
    for number, event in enumerate(range(0, len(market), _EVENTS_A_MESSAGE)):
        now = [
            {f"{px:.2f}": f"{sz:.3f}" for px, sz in zip(*side, strict=True)} for side in books[event].reshape(2, 2, -1)
        ]
        changed = [
            [[price, new.get(price, "0.000")] for price in old | new if old.get(price) != new.get(price)]
            for old, new in zip(shown, now, strict=True)
        ]
        tape, shown = market.tape.window(max(event - _EVENTS_A_MESSAGE, 0) + 1, event + 1), now
        trades = [
            (f"{px / 1e9:.2f}", f"{sz:.3f}", side > 0)
            for px, sz, side in zip(tape.price_nanos, tape.size, tape.side.tolist(), strict=True)
        ]
        yield 1_700_000_000_000 + 100 * number, number + 1, changed, trades


def binance(market):
    for ms, number, (bids, asks), trades in changes(market):
        for price, size, is_buy in trades:
            data = {"e": "trade", "E": ms, "T": ms, "s": "SYN", "t": number, "p": price, "q": size, "X": "MARKET"}
            yield ms, {"stream": "syn@trade", "data": data | {"m": not is_buy}}
        if number == 1:
            yield ms, {"lastUpdateId": 1, "E": ms, "T": ms, "bids": bids, "asks": asks}
        data = {"e": "depthUpdate", "E": ms, "T": ms, "s": "SYN", "U": number, "u": number, "pu": number - 1}
        yield ms, {"stream": "syn@depth@100ms", "data": data | {"b": bids, "a": asks}}


def bybit(market):
    for ms, number, (bids, asks), trades in changes(market):
        for price, size, is_buy in trades:
            data = {
                "T": ms,
                "s": "SYN",
                "S": "Buy" if is_buy else "Sell",
                "v": size,
                "p": price,
                "i": str(uuid.uuid4()),
            }
            yield ms, {"topic": "publicTrade.SYN", "type": "snapshot", "ts": ms, "data": [data | {"BT": False}]}
        data, kind = (
            {"s": "SYN", "b": bids, "a": asks, "u": number, "seq": number},
            "delta" if number > 1 else "snapshot",
        )
        yield ms, {"topic": "orderbook.50.SYN", "type": kind, "ts": ms, "data": data, "cts": ms}


def compare(path, scratch):
    def loads():
        with gzip.open(path) as file:
            for line in file:
                json.loads(line[line.index(b"{") :])

    def parse():
        for _ in open_readers(path, ReadConfig())[0].scan():
            pass

    megabytes = len(gzip.decompress(path.read_bytes())) / 1e6
    loop, parsing, whole = (megabytes / own for own in median_seconds(loads, parse, lambda: read_afresh(path, scratch)))
    print(f"{path.name}, {megabytes:.0f} MB; in MB/s: json.loads {loop:.0f}", end="")
    print(f", parsing {parsing:.0f} ({parsing / loop:.1f}x), to cached features {whole:.0f} ({whole / loop:.2f}x)")
    return loop, parsing


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    keep_to_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        for path in args.files:
            compare(path, scratch)
        for venue in () if args.files else (binance, bybit):
            with gzip.open(path := Path(scratch, f"{venue.__name__}.gz"), "wt", 6) as file:
                for ms, message in venue(synthetic_market(400_000)):
                    print(f"{ms + 2}000000", json.dumps(message, separators=",:"), file=file)
            loop, parsing = compare(path, scratch)
            record(venue.__name__, parsing)
            record(venue.__name__, loop, "json.loads")


if __name__ == "__main__":
    main()
