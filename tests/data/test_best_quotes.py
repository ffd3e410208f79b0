"""Best quotes are merged into slower depth, so that an order meets the freshest book."""

import json

import numpy as np
import pandas as pd
import pytest
from sample_data import T0, assert_same_events, read_in_small_blocks, write
from simulating import MS, backtest

import leadline
from leadline.data.market import NANO


def line(ms, channel, **data):
    return f"{T0 + round(ms * MS)} {json.dumps({'stream': f'btcusdt@{channel}', 'data': {'s': 'BTCUSDT', **data}})}\n"


def depth(ms, update_id, bids, asks=((101, 5), (102, 5))):
    sides = {key: [[str(price), str(size)] for price, size in levels] for key, levels in (("b", bids), ("a", asks))}
    return line(ms, "depth20@100ms", e="depthUpdate", E=T0 // MS, U=update_id, u=update_id, pu=0, **sides)


def quote(ms, update_id, bid, size, ask=101):
    return line(ms, "bookTicker", e="bookTicker", E=T0 // MS, u=update_id, b=str(bid), B=str(size), a=str(ask), A="5")


def sale(ms, price, size):
    return line(ms, "trade", e="trade", E=T0 // MS, p=str(price), q=str(size), m=True, X="MARKET")


def bids(market):
    return [{price: size for price, size in zip(*book[:2].tolist(), strict=True) if size} for book in market.values]


LADDER = (100, 9), (99, 8), (98, 7)
RECORDING = [
    quote(-5, 9, 100, 1),  # before any depth
    depth(0, 10, LADDER),
    quote(10, 12, 98, 3),
    quote(20, 14, 100, 2),
    depth(30, 13, [(98, 4), (97, 6)]),  # made before the last quote
    quote(40, 11, 99, 1),  # older than all that is known
    depth(130, 20, [(99, 1), (97, 6)]),
    quote(140, 21, 99, 2),
]
MERGED = [dict(LADDER), {98: 3}, {100: 2, 98: 3}, {100: 2, 98: 4, 97: 6}, {99: 1, 97: 6}, {99: 2, 97: 6}]


@pytest.mark.parametrize("block_bytes", [None, 101])
def test_newer_quotes_lie_over_the_depth_in_the_exchanges_order(tmp_path, monkeypatch, block_bytes):
    if block_bytes:
        read_in_small_blocks(monkeypatch, block_bytes)
    market = leadline.read(write(tmp_path / "both.gz", "".join(RECORDING)))
    assert (bids(market), ((market.ts - T0) // MS).tolist()) == (MERGED, [0, 10, 20, 30, 130, 140])
    apart = [
        write(tmp_path / f"{name}.gz", "".join(row for row in RECORDING if name in row)) for name in ("depth", "book")
    ]
    assert_same_events(market, leadline.read(apart))
    assert len(leadline.read(apart, settings={"data.merge_quotes": False})) == 3


def table(rows, levels):
    """Rows of (received ms, exchange ms, bid), as Tardis lays them out."""
    local, exchange, bid = np.array(rows).T
    columns = {"exchange": "x", "symbol": "A", "timestamp": T0 + exchange * MS, "local_timestamp": T0 + local * MS}
    for i in range(levels):
        columns |= {
            f"bids[{i}].price": bid - i,
            f"bids[{i}].amount": 5,
            f"asks[{i}].price": 200 + i,
            f"asks[{i}].amount": 5,
        }
    return pd.DataFrame(columns)


def test_table_of_quotes_is_merged_if_it_shares_the_depths_clock_and_time(capsys):
    deep, quotes = table([(5, 0, 100), (105, 90, 101)], 2), table([(50, 49, 101), (100, 99, 102)], 1)
    assert bids(leadline.read([deep, quotes]))[-1] == {102: 5, 101: 5, 100: 5}
    longer = pd.concat([deep, table([(60_000, 59_990, 103)], 2)])
    for source, cause in (
        ([deep, quotes.drop(columns="local_timestamp")], "receive times"),
        ([longer, quotes], "part of"),
    ):
        assert (len(leadline.read(source)), cause in capsys.readouterr().err) == (len(source[0]), True)


def test_merged_book_is_sampled_only_if_its_quotes_are():
    deep = table([(ms, ms, 100 + ms % 7) for ms in range(0, 20_000, 1000)], 2)
    bursts = np.cumsum(np.random.default_rng(0).exponential(100, 200)).astype(int)
    for times, sampled in (bursts, False), (range(30, 20_000, 100), True):
        quotes = table([(ms, ms, 100 + i % 3) for i, ms in enumerate(times)], 1)
        assert leadline.read([deep, quotes]).summary()["sampled"] == sampled


def test_book_counts_as_sampled_if_the_depth_moves_in_a_hole_of_the_quotes():
    deep = table([(ms, ms, 100 + ms % 7) for ms in range(0, 60_000, 1000)], 2)
    bursts = np.cumsum(np.random.default_rng(0).exponential(100, 600)).astype(int)
    quotes = table([(ms, ms, 100 + i % 3) for i, ms in enumerate(bursts)], 1)
    with_hole = quotes[(bursts < 20_000) | (bursts > 25_000)]
    always_older = quotes.assign(timestamp=quotes["timestamp"] - 5 * NANO)
    for source, sample_ns in (quotes, 0), (with_hole, 1.5 * NANO), (always_older, 1.5 * NANO):
        assert leadline.read([deep, source]).sample_ns == sample_ns


def test_quote_from_the_future_does_not_freeze_the_book():
    quotes = table([(10, 9, 101), (20, 10**6, 102), (30, 29, 103), (40, 39, 104), (110, 109, 106)], 1)
    market = leadline.read([table([(5, 0, 100), (105, 90, 105)], 2), quotes])
    assert market.values[:, 0, 0].tolist() == [100, 101, 102, 104, 105, 106]


def resting_bid(tmp_path, rows, cancel_ms=900):
    recording = [depth(0, 10, LADDER), *rows, depth(1000, 99, LADDER)]
    market = leadline.read(write(tmp_path / "a.gz", "".join(recording)))
    order = {
        "ts": T0 + 10 * MS,
        "side": "buy",
        "qty": 5,
        "type": "limit",
        "price": 100,
        "cancel_ts": T0 + cancel_ms * MS,
    }
    return market, backtest(market, orders=pd.DataFrame([order])).fills["qty"].to_pylist()


def test_trade_that_arrives_after_its_quote_counts_once_against_the_queue(tmp_path):
    market, fills = resting_bid(tmp_path, [quote(100, 11, 100, 3), sale(102, 100, 6)])
    assert (fills, (market.ts[market.tape.event] >= T0 + 102 * MS).all()) == ([], True)  # features learn of it late


def test_cancel_cannot_escape_a_trade_that_the_quote_has_shown(tmp_path):
    assert resting_bid(tmp_path, [quote(100, 11, 99, 6), sale(105, 100, 9), sale(105, 99, 2)], cancel_ms=100)[1] == [2]


def test_real_takers_get_no_better_than_the_files_own_best_quotes(real):
    path, rng = real("binance/usdm/btcusdt_20240808.gz"), np.random.default_rng(0)
    market = leadline.read(path)
    rows = pd.read_csv(path, sep=" ", names=["ts", "text"], quoting=3)
    rows = rows[rows["text"].str.contains("bookTicker")]
    asks = np.array([float(json.loads(text)["data"]["a"]) for text in rows["text"]])
    jumps = rng.choice(rows["ts"].to_numpy()[1:][np.diff(asks) > 1], 100, replace=False)  # when the depth is stale
    orders = pd.DataFrame(
        {"ts": np.sort(jumps[jumps > market.ts[0] + NANO]), "side": "buy", "qty": 0.001, "type": "market"}
    )
    fills = backtest(market, orders=orders, latency="5ms").fills.to_pandas()
    assert (
        len(fills) > 90
        and (fills["price"] >= asks[np.searchsorted(rows["ts"], fills["ts"], "right") - 1]).mean() > 0.97
    )


def test_run_on_depth_alone_says_so_when_it_gets_merged_quotes():
    walk = 100 + np.cumsum(np.random.default_rng(0).integers(-1, 2, 3000)) % 50
    deep, quotes = (table([(10 * i + lag, 10 * i + lag, bid) for i, bid in enumerate(walk)], 2 - lag) for lag in (0, 1))
    model = leadline.train(leadline.read(deep), model="logistic", horizons=[5], device="cpu")
    with pytest.warns(leadline.LeadlineWarning, match="merge_quotes=false"):
        model.predict(leadline.read([deep, quotes]))
