"""Tables as vendors and programs write them, read with no mapping."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
from sample_data import T0, assert_same_events, write

import leadline
from leadline import LeadlineError
from leadline.data.market import BID_SZ, CLOSE, VOLUME, iso

MS = T0 // 10**6
BAR = "10.5,10.75,10.25,10.5"


@pytest.fixture
def read(tmp_path):
    """Reads files given as alternating names and lines."""

    def read(*files, **options):
        for name, lines in zip(files[::2], files[1::2], strict=True):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            write(tmp_path / name, "".join(f"{line}\n" for line in lines))
        return leadline.read([tmp_path / name for name in files[::2]], **options)

    return read


def times(market):
    return [iso(ts)[:23] for ts in market.ts]


def klines(unit=1):
    opens = [(MS + 60_000 * minute) * unit for minute in range(2)]
    return [f"{at},{BAR},3.5,{at + 60_000 * unit - 1},36.75,7,1.5,15.75,0" for at in opens]


KLINES = "open_time,open,high,low,close,volume,close_time,quote_volume,count,taker_buy_volume,taker_buy_quote,ignore"
QUOTES = [f"{at},10.25,{at + 1},10.5,2,{MS + 100 * at},{MS + 100 * at + 4}" for at in range(3)]
TWO_MINUTES = ["2024-03-01T14:31:00.000", "2024-03-01T14:32:00.000"]


@pytest.mark.parametrize(
    ("name", "lines", "symbol"),
    [
        ("ETHUSD_240329-1m-2024-03-01.zip", [KLINES, *klines()], "ETHUSD_240329"),
        ("1000SHIBUSDT-1m-2024-03.csv", klines(), "1000SHIBUSDT"),
        ("renamed.csv", klines(1000), "renamed"),
        ("EURUSD1.csv", [f"2024.03.01,14:3{minute},{BAR},5" for minute in (0, 1)], "EURUSD1"),
        ("EURUSD_M1.csv", [f"2024.03.01 14:3{minute},{BAR},5,0" for minute in (0, 1)], "EURUSD_M1"),
        ("DAT_MT_EURUSD_M1_2024.csv", [f"2024.03.01,09:3{minute},{BAR},0" for minute in (0, 1)], "EURUSD"),
        ("DAT_ASCII_EURUSD_M1_2024.csv", [f"20240301 093{m}00;{BAR.replace(',', ';')};0" for m in (0, 1)], "EURUSD"),
        ("ES 03-24.Last.txt", [f"20240301 143{m}00;10,5;10,75;10,25;10,5;5" for m in (1, 2)], "ES 03-24"),
        ("XBTUSD_1.csv", [f"{MS // 1000 + seconds},{BAR},0.5,3" for seconds in (0, 60)], "XBTUSD"),
        (
            "X.csv",
            ["Gmt time,Open,High,Low,Close,Volume", *(f"01.03.2024 14:3{m}:00.000,{BAR},1" for m in (0, 1))],
            "X",
        ),
        ("X.csv", ["date,open,high,low,close,volume", *(f"2024-03-01 14:3{m}:00,{BAR},-1.0" for m in (0, 1))], "X"),
        ("X.csv", ["v,o,h,l,c,t", *(f"5,{BAR},{MS + ms}" for ms in (0, 60_000))], "X"),
        ("X.csv", ["Date,Time,Open,High,Low,Last", *(f"2024/3/1,14:3{m}:00,{BAR}" for m in (0, 1))], "X"),
    ],
)
def test_bars_have_their_symbol_and_their_close(read, name, lines, symbol):
    market = read(name, lines)
    assert (market.symbol, times(market), market.mid.tolist()) == (symbol, TWO_MINUTES, [10.5, 10.5])
    assert market.values[0, :4].tolist() == [42, 43, 41, 42]


def test_krakens_name_gives_the_length_of_sparse_bars(read):
    market = read("XBTUSD_1.csv", [f"{MS // 1000 + 60 * minute},{BAR},0.5,3" for minute in (0, 7, 9, 20)])
    assert times(market)[0] == TWO_MINUTES[0]


def test_files_of_one_daily_bar_each_show_the_length_together(read):
    header = "ticker,volume,open,close,high,low,window_start,transactions"
    files = [
        (f"2024-03-0{day + 1}.csv.gz", [header, f"A,5,10,11,12,9,{T0 + day * 86_400 * 10**9},1"]) for day in range(4)
    ]
    assert times(read(*(item for file in files for item in file)))[0] == "2024-03-02T14:30:00.000"


def test_rows_under_an_unknown_header_are_not_taken_for_a_vendors(read):
    with pytest.raises(LeadlineError, match=r"Map them under \[columns\]"):
        read("X.csv", ["zeit,tief,hoch,erster,letzter,umsatz,anzahl", f"{MS // 1000},{BAR},0.5,3"])


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("trades", [f"1,10.5,2.0,21.0,{MS + 50},False,True", f"2,10.25,3.0,30.75,{MS + 150},True,True"]),
        ("trades", [f"1,10.5,2.0,21.0,{MS + 50}000,false", f"2,10.25,3.0,30.75,{MS + 150}000,true"]),
        ("aggTrades", [f"1,10.5,2.0,7,8,{MS + 50},False,True", f"2,10.25,3.0,9,9,{MS + 150},True,True"]),
        ("aggTrades", [f"1,10.5,2,7,8,{MS + 50},false", f"2,10.25,3,9,9,{MS + 150},true"]),
    ],
)
def test_binances_trades_need_no_header_and_the_taker_is_the_aggressor(read, kind, lines):
    market = read("BTCUSD_PERP-bookTicker-2024-03-01.zip", QUOTES, f"BTCUSD_PERP-{kind}-2024-03-01.zip", lines)
    assert (market.symbol, times(market)[0]) == ("BTCUSD_PERP", "2024-03-01T14:30:00.004")
    trades = market.tape
    assert (trades.event.tolist(), trades.size.tolist(), trades.side.tolist()) == ([1, 2], [2, 3], [1, -1])


def test_aggregated_trades_do_not_repeat_single_ones_and_another_symbols_are_refused(read):
    quotes = "BTCUSDT-bookTicker-2024-03-01.zip", QUOTES
    single = "BTCUSDT-trades-2024-03-01.zip", [f"{n},10.5,1.0,10.5,{MS + 50},false" for n in (1, 2)]
    aggregated = [f"1,10.5,2.0,1,2,{MS + 50},false"]
    assert read(*quotes, *single, "BTCUSDT-aggTrades-2024-03-01.zip", aggregated).tape.size.tolist() == [1, 1]
    with pytest.raises(LeadlineError, match="no trades of BTCUSDT"):
        read(*quotes, "ETHUSDT-aggTrades-2024-03-01.zip", aggregated)


def test_binances_folders_tell_spot_from_futures_and_mark_prices_from_trades(read):
    name = "BTCUSDT/1m/BTCUSDT-1m-2024-03-01.zip"
    files = f"spot/daily/klines/{name}", klines(), f"futures/um/daily/klines/{name}", klines()[:1]
    assert (len(read(*files)), len(read(*files, settings={"data.publisher": "binance-futures"}))) == (2, 1)
    with pytest.raises(LeadlineError, match="several instruments"):
        read(*files, f"futures/um/daily/markPriceKlines/{name}", klines())


def test_metatraders_blank_side_is_unchanged(read):
    header = "<DATE>\t<TIME>\t<BID>\t<ASK>\t<LAST>\t<VOLUME>\t<FLAGS>"
    quotes = ["1.1\t1.3", "1.2\t", "\t1.4"]
    market = read("X.csv", [header, *(f"2024.03.01\t14:30:0{n}.000\t{q}\t\t\t6" for n, q in enumerate(quotes))])
    assert market.values[:, ::2, 0].tolist() == [[11, 13], [12, 13], [12, 14]]


@pytest.mark.parametrize(
    ("symbol", "night", "after_midnight"),
    [("au2406", "20240301", "20240302"), ("m2405", "20240304", "20240304"), ("SR405", "20240301", "20240302")],
    ids=["Shanghai", "Dalian, which dates a night by its trading day", "Zhengzhou"],
)
def test_ctps_night_session_gets_its_calendar_day(read, symbol, night, after_midnight):
    trading_day = {"SR405": night}.get(symbol, "20240304")
    header = "TradingDay,ActionDay,InstrumentID,UpdateTime,UpdateMillisec," + ",".join(
        f"{side}{part}{level}" for level in (1, 2) for side in ("Bid", "Ask") for part in ("Price", "Volume")
    )
    stamps = [
        (trading_day, night, "21:00:00"),
        ("20240304", after_midnight, "00:30:00"),
        ("20240304",) * 2 + ("09:00:00",),
    ]
    empty = "1.7976931348623157e+308,0"
    rows = [
        f"{day},{action},{symbol},{at},500,10,{n + 1},11,1,{empty},{empty}"
        for n, (day, action, at) in enumerate(stamps)
    ]
    market = read("ticks.csv", [header, *rows])
    assert times(market) == ["2024-03-01T13:00:00.500", "2024-03-01T16:30:00.500", "2024-03-04T01:00:00.500"]
    assert (market.symbol, market.summary()["levels"]) == (symbol, 1)


def test_taqs_venues_and_share_classes_are_separate_books(read):
    header = "DATE,TIME_M,EX,BID,BIDSIZ,ASK,ASKSIZ,SYM_ROOT,SYM_SUFFIX"
    quotes = [("Q", 10, "B"), ("P", 9, "B"), ("Q", 10, "B"), ("Q", 500, "A")]
    lines = [
        header,
        *(f"2024-03-01,09:30:0{n},{ex},{bid},{n + 1},{bid + 1},1,BRK,{c}" for n, (ex, bid, c) in enumerate(quotes)),
    ]
    market = read("q.csv", lines, symbol="BRK.B")
    assert (market.mid.tolist(), times(market)[0]) == ([10.5, 10.5], "2024-03-01T14:30:00.000")
    assert read("q.csv", lines, symbol="BRK.B", settings={"data.publisher": "P"}).mid.tolist() == [9.5]


BOOKS = [([[10.25, 1 + n], [10.0, 2]], [[10.5, 3]]) for n in range(3)]


@pytest.mark.parametrize(
    "cell",
    [
        lambda side: side,
        lambda side: [{"size": float(size), "price": price} for price, size in side],
        json.dumps,
        lambda side: json.dumps([[str(price), str(size), "0", "4"] for price, size in side]),
        lambda side: json.dumps([{"price": price, "amount": size} for price, size in side]),
        lambda side: str([(np.float64(price), size) for price, size in side]),
        lambda side: str(np.array(side)),
    ],
)
def test_levels_may_be_lists_in_one_cell(cell):
    table = {"timestamp": [T0, T0 + 1, T0 + 2]}
    market = leadline.read(pa.table(table | {"bids": [cell(b) for b, _ in BOOKS], "asks": [cell(a) for _, a in BOOKS]}))
    assert market.values[1, :, :3].tolist() == [[41, 40, 0], [2, 2, 0], [42, 0, 0], [3, 0, 0]]
    for side, name in enumerate(("bid", "ask")):
        for field, part in enumerate(("prices", "sizes")):
            table[f"{name}_{part}"] = [[level[field] for level in book[side]] for book in BOOKS]
    assert_same_events(leadline.read(pa.table(table)), market)


def test_list_that_puts_the_size_first_is_refused():
    cells = ['[{"size": 1, "price": 10}]']
    with pytest.raises(LeadlineError, match="price, then size"):
        leadline.read(pa.table({"timestamp": [T0], "bids": cells, "asks": cells}))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_feather_reads_as_the_table_does(tmp_path, suffix):
    table = pa.table({"ask": [2] * 5, "x": [0] * 5, "ts": T0 + np.arange(5), "bid": [1] * 5})
    table = table.append_column("bid_size", [np.arange(1, 6)]).append_column("ask_size", [[1] * 5])
    pyarrow.feather.write_feather(table, tmp_path / "plain", chunksize=2)
    market = leadline.read(write(tmp_path / f"a{suffix}", (tmp_path / "plain").read_bytes()))
    assert market.values[:, BID_SZ, 0].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("by_ticker", [False, True])
def test_yfinances_frame_and_its_csv_hold_a_market_for_each_ticker(tmp_path, by_ticker):
    pandas = pytest.importorskip("pandas")
    names = pandas.MultiIndex.from_product([["Close", "High", "Low", "Open", "Volume"], ["AAA", "BBB"]])
    days = pandas.date_range("2024-03-04", periods=3, name="Date")
    frame = pandas.DataFrame([[10, 20, 11, 21, 9, 19, 10, 20, 5, 6]] * 3, days, names.set_names(["Price", "Ticker"]))
    frame = frame.swaplevel(axis=1) if by_ticker else frame
    frame.to_csv(tmp_path / "download.csv")
    for source in frame, tmp_path / "download.csv":
        market = leadline.read(source, symbol="BBB")
        assert (market.symbol, market.values[0].tolist()) == ("BBB", [20, 21, 19, 20, 6])
        assert times(market)[0] == "2024-03-05T00:00:00.000"
        with pytest.raises(LeadlineError, match="several instruments: AAA"):
            leadline.read(source)


def test_adjusted_close_takes_out_a_split_and_keeps_the_value_traded(read):
    rows = [
        "2024-03-04,200,202,198,200,100,50",
        "2024-03-05,200,202,198,200,100,50",
        "2024-03-06,100,101,99,100,100,80",
    ]
    market = read("X.csv", ["Date,Open,High,Low,Close,Adj Close,Volume", *rows])
    assert (market.values[:, CLOSE] * market.tick_size).tolist() == [100, 100, 100]
    assert market.values[:, VOLUME].tolist() == [100, 100, 80]


@pytest.mark.parametrize(
    "price", ['"$5,099.75"', "US$5099.75", "5099.75 €", "5\u00a0099.75", "5\u202f099.75", "5'099.75"]
)
def test_currency_signs_and_thousands_marks_are_left_out(read, price):
    assert read("X.csv", ["time,bid,bid_size,ask,ask_size", f"{T0},{price},1,5100,1"]).mid.tolist() == [5099.875]


@pytest.mark.parametrize("price", ["5\u00a0099,75", "5.099,75", "5 099,75 €"])
def test_decimal_comma_shows_through_thousands_marks(read, price):
    assert read("X.csv", ["time;bid;bid_size;ask;ask_size", f"{T0};{price};1;5100;1"]).mid.tolist() == [5099.875]


@pytest.mark.parametrize("size", ["0", ""])
def test_sizes_that_are_all_empty_are_no_sizes(read, size):
    market = read("X.csv", ["time,bid,bid_size,ask,ask_size", *(f"{T0 + n},1{n},{size},20,{size}" for n in range(3))])
    assert (len(market), market.summary()["has_sizes"]) == (3, False)


def test_damaged_first_record_is_not_taken_for_a_title(read):
    damaged, sound = klines()
    with pytest.raises(LeadlineError, match="line 2, column open: '#DIV/0!'"):
        read("X.csv", ["My klines", damaged.replace("10.5", "#DIV/0!", 1), sound])


def test_ctps_own_order_of_columns_is_known_under_a_chinese_header(tmp_path):
    header = ",".join(["交易日", "合约代码", *["申买价一"] * 42])
    row = ["20240301", "ag2406", "", "", *[0] * 16, "09:00:00", 500, 10, 1, 11, 2, *[0] * 17, "20240301"]
    market = leadline.read(write(tmp_path / "a.csv", f"{header}\n{','.join(map(str, row))}\n".encode("gbk")))
    assert (market.symbol, market.mid.tolist(), times(market)) == ("ag2406", [10.5], ["2024-03-01T01:00:00.500"])


@pytest.mark.parametrize(
    "lines",
    [
        f"instrument_name,trade_id,side,price,size,created_time,source\nBTC-USDT,1,sell,10.25,3,{MS + 50},0\n",
        f"trade_id/撮合id,side/交易方向,size/数量,price/价格,created_time/成交时间\n1,SELL,3,10.25,{MS + 50}\n",
        f"1,SELL,3,10.25,{MS + 50}\n",
    ],
)
def test_okxs_trades_join_their_book(tmp_path, lines):
    write(tmp_path / "BTC-USDT-trades-2024-03-01.csv", lines.encode("gbk"))
    write(
        tmp_path / "book.csv",
        f"time,symbol,bid,bid_size,ask,ask_size\n{MS},BTC-USDT,10,1,11,1\n{MS + 99},BTC-USDT,10,2,11,1\n",
    )
    trades = leadline.read(tmp_path).tape
    assert (trades.size.tolist(), trades.side.tolist()) == ([3], [-1])


def test_polygons_trades_have_no_side_and_those_reported_off_the_exchanges_are_dropped(read):
    quotes = [
        "ticker,ask_exchange,ask_price,ask_size,bid_exchange,bid_price,bid_size,participant_timestamp,sip_timestamp"
    ]
    quotes += [f"A,{venue},11,{venue},8,10,1,{T0},{T0 + venue}" for venue in (4, 12)]
    trades = ["ticker,exchange,price,sip_timestamp,size,trf_id", f"A,12,11,{T0 + 5},3,0", f"A,4,10,{T0 + 6},900,202"]
    market = read("quotes_v1/2024-03-01.csv", quotes, "trades_v1/2024-03-01.csv", trades)
    assert ((market.ts - T0).tolist(), market.tape.size.tolist(), market.tape.side.tolist()) == ([4, 12], [3], [0])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("ES 03-24.Last.txt", ["20240301 143000 5000000;10;10;11;2"]),
        ("DAT_ASCII_EURUSD_T_202403.csv", ["20240301 093000500,10,11,0"]),
        (
            "a.csv",
            ["time,tickAttribBidAsk,priceBid,priceAsk,sizeBid,sizeAsk", "2024-03-01 14:30:00.5+00:00,x,10,11,1,2"],
        ),
        ("a.csv", ["time,bid,ask,last,volume,time_msc,flags", f"{MS // 1000},10,11,0,0,{MS + 500},6"]),
        ("a.csv", ["Local time,Ask,Bid,AskVolume,BidVolume", "01.03.2024 17:30:00.500 GMT+0300,11,10,1,1"]),
    ],
)
def test_ticks_have_their_quote_and_their_time(read, name, lines):
    market = read(name, lines)
    assert (market.mid.tolist(), times(market)) == ([10.5], ["2024-03-01T14:30:00.500"])


@pytest.mark.parametrize(
    ("column", "hour"), [("Time (EET)", 12), ("time_et", 19), ("Europe/Zurich", 13), ("Date/Time", 14)]
)
def test_zone_in_the_name_of_the_time_column_counts(read, column, hour):
    market = read("x.csv", [f"{column},open,high,low,close", *(f"2024.03.01 14:3{n}:00,{BAR}" for n in (0, 1))])
    assert times(market)[0] == f"2024-03-01T{hour}:31:00.000"


@pytest.mark.parametrize(
    "names",
    [
        "bid,bsize,ask,asize",
        "BEST_BID,BEST_BIDSIZESHARES,BEST_ASK,BEST_ASKSIZESHARES",
        "price_bid,size_bid,price_ask,size_ask",
        "BID,BIDSIZ,OFR,OFRSIZ",
    ],
)
def test_sizes_are_found_under_other_names(read, names):
    assert read("x.csv", [f"ts,{names}", f"{T0},10,7,11,8"]).values[0, :, 0].tolist() == [10, 7, 11, 8]


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("ES.Last.txt", [f"20240301 14300{n} 0000000;10.5;10.25;10.5;{n + 2}" for n in range(3)]),
        (
            "sierra.txt",
            ["Date, Time, Open, High, Low, Last, Volume, NumberOfTrades, BidVolume, AskVolume"]
            + [f"2024/3/1, 14:30:0{n}.000, 0, 10.5, 10.25, 10.5, {n + 2}, 1, 0, {n + 2}" for n in range(3)],
        ),
        (
            "metatrader.csv",
            ["<DATE>\t<TIME>\t<BID>\t<ASK>\t<LAST>\t<VOLUME>\t<FLAGS>", "2024.03.01\t14:30:00\t10.25\t10.5\t\t\t6"]
            + [f"2024.03.01\t14:30:0{n}\t\t\t10.5\t{n + 1}\t56" for n in (1, 2)],
        ),
    ],
    ids=["NinjaTrader", "Sierra Chart", "MetaTrader"],
)
def test_ticks_with_a_quote_and_a_trade_keep_both(read, name, lines):
    market = read(name, lines)
    assert market.mid.tolist() == [10.375] * 3
    assert (market.tape.event.tolist(), market.tape.size.tolist()) == ([1, 2], [2, 3])


@pytest.mark.parametrize(
    ("rows", "first"),
    [
        (["20240311,SR405,21:00:00", "20240311,SR405,21:00:01", "20240311,SR405,09:00:00"], "08T13"),
        (["20240308,SR405,21:00:00", "20240308,SR405,21:00:01", "20240311,SR405,09:00:00"], "08T13"),
        (["20240311,SR405,09:00:00", "20240311,SR405,09:00:01", "20240311,SR405,21:00:00"], "11T01"),
        (["20240311,rb2405,21:00:00", "20240311,rb2405,21:00:01", "20240311,rb2405,21:00:02"], "08T13"),
    ],
)
def test_night_session_gets_its_true_date_where_the_action_day_is_blank(read, rows, first):
    header = "TradingDay,InstrumentID,UpdateTime,UpdateMillisec,BidPrice1,BidVolume1,AskPrice1,AskVolume1,ActionDay"
    market = read("x.csv", [header, *(f"{row},0,10,{n + 1},11,1," for n, row in enumerate(rows))])
    assert (times(market)[0][8:13], market.values[:, BID_SZ, 0].tolist()) == (first, [1, 2, 3])


def test_quoted_list_of_conditions_is_no_decimal_comma(read):
    header = "ticker,ask_price,ask_size,bid_price,bid_size,conditions,sip_timestamp"
    assert read("x.csv", [header, f'A,10.5,2,10.25,1,"1,81",{T0}']).mid.tolist() == [10.375]


def test_trades_reported_off_any_exchange_are_dropped(read):
    quotes = ["DATE,TIME_M,SYM_ROOT,BID,BIDSIZ,ASK,ASKSIZ", *(f"20240301,9:30:0{n},A,10,{n},11,1" for n in (1, 5))]
    trades = ["DATE,TIME_M,EX,SYM_ROOT,SIZE,PRICE", "20240301,9:30:02,N,A,3,11", "20240301,9:30:03,D,A,4,11"]
    market = read("q.csv", quotes, "t.csv", trades)
    assert (market.tape.size.tolist(), market.dropped["off_book_trade"]) == ([3], 1)


def test_history_from_before_1970_is_read_from_then_on(read):
    days = "1969-12-30", "1969-12-31", "1970-01-01", "1970-01-02"
    market = read("IBM.csv", ["Date,Open,High,Low,Close", *(f"{day},{BAR}" for day in days)])
    assert (len(market), market.dropped["before_1970"]) == (2, 2)


def test_date_with_an_hour_is_no_count_of_seconds(read):
    market = read("x.csv", ["datetime,open,high,low,close", f"2024030114,{BAR}", f"2024030115,{BAR}"])
    assert times(market) == ["2024-03-01T15:00:00.000", "2024-03-01T16:00:00.000"]


def test_frame_of_several_tickers_is_read_after_it_was_saved(tmp_path):
    columns = pd.MultiIndex.from_product([["Close", "High", "Low", "Open"], ["A", "B"]])
    frame = pd.DataFrame([[10.5, 20.5] * 4] * 3, pd.date_range("2024-03-01", periods=3, name="Date"), columns)
    frame.to_parquet(tmp_path / "x.parquet")
    frame.reset_index().to_csv(tmp_path / "x.csv", index=False)
    for source in tmp_path / "x.parquet", tmp_path / "x.csv", frame.reset_index():
        assert leadline.read(source, symbol="B").mid.tolist() == [20.5] * 3


@pytest.mark.parametrize("price", ["1\u00a0500,25", "1.500,25 €", "1\u00a0500,25\u00a0€"])
def test_numbers_as_excel_saves_them_in_europe(tmp_path, price):
    rows = [f"2024-03-0{day};{';'.join([price] * 4)}\n" for day in (1, 2)]
    (path := tmp_path / "x.csv").write_text("Date;Open;High;Low;Close\n" + "".join(rows), "cp1252")
    assert leadline.read(path).mid.tolist() == [1500.25] * 2


@pytest.mark.parametrize("as_text", [False, True])
def test_lists_may_have_the_worst_level_first(as_text):
    bids, asks = [[price, 1] for price in range(80, 100)], [[price, 2] for price in range(100, 120)]
    sides = {"bids": [json.dumps(bids) if as_text else bids], "asks": [json.dumps(asks) if as_text else asks]}
    book = leadline.read(pa.table({"ts": [T0], **sides})).values[0]
    assert book.tolist() == [[*range(99, 89, -1)], [1] * 10, [*range(100, 110)], [2] * 10]


def test_recorder_may_wrap_each_message_with_its_receive_time(read):
    snapshot = {"type": "snapshot", "product_id": "BTC-USD", "bids": [["99", "1"]], "asks": [["101", "2"]]}
    for line in {"recv_ts": MS, "msg": snapshot}, {"local_timestamp": MS, **snapshot}:
        market = read("x.jsonl", [json.dumps(line)])
        assert (market.ts.tolist(), market.mid.tolist()) == ([T0], [100])


@pytest.mark.parametrize("mark", [",", "\u00a0"])
def test_thousands_marks_in_every_column_change_nothing(read, mark):
    rows = [(T0 // 10**9 + 60 * n, 2039.8, 2040, 2039.6, 2039.9, 7.03, 1079) for n in range(3)]
    marked = [",".join(f'"{cell:,}"'.replace(",", mark) for cell in row) for row in rows]
    assert_same_events(read("a/X_1.csv", marked), read("b/X_1.csv", [",".join(map(str, row)) for row in rows]))


@pytest.mark.parametrize("price", ["\u22121.5", "(1.5)", "1.5-"])
def test_negative_price_as_accountants_write_it(read, price):
    lines = ["close_time,open,high,low,close", f"{T0},{','.join([price] * 4)}"]
    assert read("x.csv", lines).mid.tolist() == [-1.5]


def test_volume_in_coins_is_preferred_to_that_in_dollars(read):
    market = read("x.csv", ["close_time,open,high,low,close,Volume USDT,Volume ABC", f"{T0},{BAR},21,2"])
    assert market.values[0, VOLUME] == 2
