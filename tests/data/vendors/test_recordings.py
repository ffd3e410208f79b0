"""What all recorded streams share: the choice among depths and markets, times, and text as people save it."""

import json
import re
from unittest import mock

import numpy as np
import pytest
from sample_data import T0, assert_same_events, write

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.market import BID_PX, BID_SZ
from leadline.data.vendors.message_blocks import BlockParser

MS = T0 // 10**6


def ladder(depth, size=1, mid=100):
    bids = [[str(mid - level), str(size)] for level in range(1, depth + 1)]
    return bids, [[str(mid + level), "1"] for level in range(1, depth + 1)]


def text(messages):
    """Return messages as lines, in the order of the milliseconds that each comes with."""
    return "".join(json.dumps(message) + "\n" for _, message in sorted(messages, key=lambda pair: pair[0]))


def bybit(depth, count=9, start=0, every=100):
    def message(i):
        ms, is_snapshot = start + i * every + depth % 7, i == 0 or depth == 1
        bids, asks = ladder(min(depth, 20), 1 + i % 5)
        data = {"s": "BTCUSDT", "b": bids, "a": asks if is_snapshot else [], "u": 1000 * depth + i}
        kind = "snapshot" if is_snapshot else "delta"
        return ms, {"topic": f"orderbook.{depth}.BTCUSDT", "type": kind, "ts": MS + ms, "data": data}

    return [message(i) for i in range(count)]


def bybit_trade(ms, **more):
    data = [{"s": "BTCUSDT", "S": "Sell", "v": "1", "p": "99", "BT": False} | more]
    return ms, {"topic": "publicTrade.BTCUSDT", "type": "snapshot", "ts": MS + ms, "data": data}


def binance(channel, count=8, step=1, futures=True, mid=100):
    """Return a stream whose every message covers `step` changes, each 100 ms after the one before."""

    def message(u):
        depth = channel.partition("@")[0].removeprefix("depth")
        bids, asks = ladder(int(depth) if depth.isdigit() else 12, 1 + u % 5, mid)
        data = {"e": "depthUpdate", "E": MS + 100 * u, "s": "BTCUSDT", "U": u - step + 1, "u": u, "b": bids, "a": asks}
        data |= {"pu": u - step} if futures else {}
        if channel == "bookTicker":
            data = {"u": u, "s": "BTCUSDT", "b": bids[0][0], "B": bids[0][1], "a": asks[0][0], "A": "1"}
            data |= {"e": channel, "E": MS + 100 * u} if futures else {}
        elif depth and not futures:
            data = {"lastUpdateId": u, "bids": bids, "asks": asks}
        return 100 * u, {"stream": f"btcusdt@{channel}", "data": data}

    return [message(u) for u in range(step, count + 1, step)]


def fetched(futures=True, mid=100):
    bids, asks = ladder(12, mid=mid)
    return [(0, {"lastUpdateId": 0, "bids": bids, "asks": asks} | ({"E": MS} if futures else {}))]


def binance_trade(ms, event="trade", **more):
    return ms, {"e": event, "E": MS + ms, "s": "BTCUSDT", "p": "99", "q": "3", "m": True} | more


def depths(market):
    return set(np.count_nonzero(market.values[:, BID_SZ], axis=1).tolist())


def test_bybit_depths_in_one_file_keep_one_book_and_every_trade(read):
    trades = [bybit_trade(100 * i + 10) for i in range(1, 600)]
    market = read(text(bybit(1, 600) + bybit(50, 600) + bybit(500, 600) + trades))
    assert (len(market.segment_starts), len(market.tape.event), depths(market)) == (1, 599, {10})
    assert_same_events(market, read(text(bybit(1, 600) + bybit(500, 600) + trades)))


def test_faster_depth_is_read_and_a_note_says_so(tmp_path, capsys):
    fast = bybit(50, 40, every=20)
    market = leadline.read(write(tmp_path / "a.jsonl", text(fast + bybit(200))))
    assert len(market) == 40
    assert "Reading orderbook.50 (40 messages), and not orderbook.200 (9 messages)" in capsys.readouterr().err


def test_depths_in_separate_files_keep_one_book_and_the_trades_beside_any_of_them(read):
    trades = [bybit_trade(ms) for ms in (150, 450)]
    alone = read(text(bybit(50) + trades))
    assert_same_events(read(text(bybit(1) + trades), text(bybit(50)), text(bybit(500, 4, every=200))), alone)


def test_equal_depths_recorded_in_turn_are_both_read(read):
    assert len(read(text(bybit(50)), text(bybit(200, start=5000)))) == 18


@pytest.mark.parametrize("futures", [True, False], ids=["futures", "spot"])
@pytest.mark.parametrize(("other", "step"), [("depth5@100ms", 1), ("depth@500ms", 4), ("bookTicker", 1)])
def test_binance_diffs_are_not_mixed_with_another_view(read, futures, other, step):
    diffs, others = fetched(futures) + binance("depth@100ms", futures=futures), binance(other, 8, step, futures)
    alone = read(text(diffs))
    assert depths(alone) == {10}
    assert_same_events(read(text(others + diffs)), alone)
    assert_same_events(read(text(others), text(diffs)), alone)


def test_partial_depth_serves_where_diffs_have_no_snapshot_but_best_quotes_do_not(read):
    assert depths(read(text(binance("depth") + binance("depth5") + binance("depth20", step=2)))) == {10}
    assert depths(read(text(binance("depth") + binance("depth5", step=4)))) == {5}
    with pytest.raises(LeadlineError, match="no snapshot"):
        read(text(binance("depth") + binance("bookTicker")))


def test_unnamed_partial_depth_does_not_cut_the_book(read):
    bare = [(ms, message["data"]) for ms, message in binance("depth5", futures=False) + binance("depth", futures=False)]
    assert depths(read(text(fetched(False) + bare))) == {10}


def test_best_quotes_alone_are_a_book_of_one_level(read):
    for messages in binance("bookTicker"), bybit(1, 8):
        market = read(text(messages))
        assert (len(market), depths(market)) == (8, {1})


def test_messages_with_no_time_need_a_receive_time(read):
    quotes = binance("bookTicker", futures=False)
    with pytest.raises(LeadlineError, match="line 1: its bookTicker messages have no time"):
        read(text(quotes))
    assert len(read([f"{MS + ms} {json.dumps(message['data'])}\n" for ms, message in quotes])) == 8
    # Beside messages that have a time, each takes the next one's, and so is never known early.
    market = read(text([*quotes[:2], binance_trade(50, M=True), binance_trade(250, M=True)]))
    assert ((market.ts - T0) // 10**6).tolist()[:2] == [250, 250]


def test_spot_and_futures_of_one_symbol_are_two_books(read):
    spot = [*fetched(False, 200), *binance("depth", 6, futures=False, mid=200), binance_trade(150, M=True)]
    futures = [*fetched(), *binance("depth"), binance_trade(150, "aggTrade"), binance_trade(250, "aggTrade")]
    for files in [text(spot + futures)], [text(spot), text(futures)]:
        for publisher, bid, trades in ("binance", 199, 1), ("binance-futures", 99, 2):
            market = read(*files, settings={"data.publisher": publisher})
            assert set(market.values[:, BID_PX, 0] * market.tick_size) == {bid}
            assert len(market.tape.event) == trades


def test_another_markets_trades_are_not_joined(read):
    market = read(text([*fetched(), *binance("depth"), *(binance_trade(ms, M=True) for ms in range(20))]))
    assert (len(market), len(market.tape.event)) == (9, 0)


def test_trades_off_the_book_are_not_trades(read):
    liquidation = {"topic": "allLiquidation.BTCUSDT", "ts": MS, "data": [{"s": "BTCUSDT", "v": "1", "p": "9"}]}
    market = read(text([*bybit(50), bybit_trade(110, BT=True), bybit_trade(210, RPI=True), (310, liquidation)]))
    assert len(market.tape.event) == 0
    forced = {"e": "forceOrder", "E": MS, "o": {"s": "BTCUSDT", "p": "9", "q": "1"}}
    aggregated = [binance_trade(110, "aggTrade", nq="0"), binance_trade(210, "aggTrade", nq="2")]
    assert read(text([*fetched(), *binance("depth"), (50, forced), *aggregated])).tape.size.tolist() == [2]


@pytest.mark.parametrize(
    "message",
    [
        {"e": "forceOrder", "E": MS, "o": {"s": "BTCUSDT"}},
        {"stream": "!markPrice@arr", "data": [{"e": "markPriceUpdate", "s": "BTCUSDT"}]},
        [{"e": "24hrMiniTicker", "E": MS, "s": "BTCUSDT"}],
        {"e": "kline", "E": MS, "s": "BTCUSDT", "k": {}},
        {"topic": "tickers.BTCUSDT", "ts": MS, "data": {}},
        {"arg": {"channel": "funding-rate", "instId": "BTC-USDT-SWAP"}, "data": [{}]},
        {"type": "ticker", "product_id": "BTC-USD", "price": "1"},
        {"channel": "ticker", "type": "update", "data": [{"symbol": "BTC/USD"}]},
    ],
)
def test_recording_of_neither_depth_nor_trades_is_passed_over(read, capsys, message):
    assert len(read(text(bybit(50)), text([(0, message)]))) == 9
    assert "Passed over as tickers or the like" in capsys.readouterr().err


def test_trades_that_end_the_data_make_an_event_only_while_the_book_is_fresh(read):
    assert len(read(text([*bybit(50), bybit_trade(900)])).tape.event) == 1
    assert len(read(text([*bybit(50), bybit_trade(9000)])).tape.event) == 0


def test_times_in_microseconds_equal_those_in_milliseconds(read):
    diffs = binance("depth", futures=False)
    finer = [(ms, message["data"] | {"E": message["data"]["E"] * 1000}) for ms, message in diffs]
    assert_same_events(read(text(fetched(False) + finer)), read(text(fetched(False) + diffs)))


@pytest.mark.parametrize(
    "save",
    [
        lambda lines: lines.encode("utf-8-sig"),
        lambda lines: lines.encode("utf-16"),
        lambda lines: lines.replace("\n", "\r\n"),
        lambda lines: "\n" + lines.replace("\n", "\n \n"),
        lambda lines: lines.replace("\n", "\n\ufeff"),
        lambda lines: lines.replace("\n", "\npong\n").rstrip(),
        str.rstrip,
    ],
)
def test_text_as_people_save_it_reads_as_the_clean_file(tmp_path, read, save):
    assert_same_events(leadline.read(write(tmp_path / "saved", save(text(bybit(50))))), read(text(bybit(50))))


def test_cut_off_last_line_is_left_out(read):
    with pytest.warns(LeadlineWarning, match="cut off"):
        assert_same_events(read(text(bybit(50))[:-20]), read(text(bybit(50, 8))))


def test_receive_time_may_be_iso_text(read):
    market = read([f"2024-03-01T14:30:0{i}.1234567Z {json.dumps(pair[1])}\n" for i, pair in enumerate(bybit(50, 2))])
    assert (market.ts - T0).tolist() == [123_456_700, 1_123_456_700]


def read_outcome(path):
    try:
        market = leadline.read(path, settings={"cache.enabled": False})
    except LeadlineError as error:
        return str(error)
    return market.to_arrow(), market.trades(), market.dropped, market.counts, market.feed_delay_ns


def binance_with_trades():
    def trade(ms, size):
        data = {"e": "trade", "E": MS + ms, "s": "BTCUSDT", "t": 7 + ms, "p": "99", "q": size, "X": "MARKET", "m": True}
        return ms, {"stream": "btcusdt@trade", "data": data}

    trades = [trade(150 + 100 * index, size) for index, size in enumerate(["1", "0.5", "0.000", "0.000", "2"])]
    return [*fetched(), *binance("depth@0ms"), *binance("bookTicker"), *trades]


EDITS = {
    "none": ("", ""),
    "compact": (r"(?<=[,:]) ", ""),
    "receive times in seconds": (r'(?m)^(?=.*?"(?:E|ts)": (\d{10})(\d{3}))', r"\1.\g<2>5001239 "),
    "receive times among the keys": (r'(?m)^\{(?=.*?"(?:E|ts)": (\d{13}))', r'{"recv_ts": \g<1>700, '),
    "bare numbers": (r'"([\d.]+)"', r"\1"),
    "exponents": (r'"99"', '"9.9e1"'),
    "leading zeros": (r'"99"', '"099"'),
    "negative sizes": (r'"3"', '"-3"'),
    "levels of three": (r'"99", "(\d)"', r'"99", "\1", "4"'),
    "ids with a point": (r'("u": [45])', r"\1.5"),
    "ids too large": (r'("u": \d+)', r"\g<1>00000000000000000000"),
    "times too small": (r'("(E|ts)": \d{5})\d+', r"\1"),
    "times too large": (r'("(E|ts)": )\d', r"\g<1>8"),
    "times with a vast exponent": (r'("(E|ts)": \d)', r"\1e"),
    "constants": (r'"s": ', '"x": NaN, "y": -Infinity, "s": '),
    "escapes": (r'"s": ', r'"x": "a\\"1", "s": '),
    "unused values": (r'"s": ', '"x": [-7, "20f43950-d8dd-5b31-9112-a178eb6023af", [[1, 2]]], "s": '),
    "digits for a symbol": ("BTCUSDT", "1234"),
    "a lost bracket": (r'\]\], "a"', '], "a"'),
}


@pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("venue", ["Binance", "Bybit"])
def test_lines_parsed_by_their_shape_read_as_they_do_one_by_one(tmp_path, monkeypatch, venue, edit):
    messages = binance_with_trades() if venue == "Binance" else [*bybit(50), bybit_trade(150), bybit_trade(250)]
    path = write(tmp_path / "feed.gz", re.sub(*EDITS[edit], text(messages)))
    with mock.patch.object(BlockParser, "_parse_line", autospec=True, side_effect=BlockParser._parse_line) as parse:
        by_shape, lines_by_shape = read_outcome(path), parse.call_count
        monkeypatch.setattr(BlockParser, "_trace", lambda self, shape: None)
        assert by_shape == read_outcome(path)
    if edit in list(EDITS)[:5]:
        assert not isinstance(by_shape, str) and 6 * lines_by_shape < parse.call_count
