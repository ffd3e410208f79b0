"""What a file is, and whose: neither is guessed, and no file is skipped unseen."""

import io
import os
import tarfile

import pytest
from sample_data import T0, bars_text, write

import leadline
from leadline import LeadlineError
from leadline.data.market import DAY_NS, NANO

TRADES = f"ts,side,qty,price\n{T0 + NANO},buy,5,11\n"


def bars(price, day=0):
    return bars_text([(1440 * day + minute, *[price] * 4, 1) for minute in range(3)])


def quotes(price=10, day=0, **more):
    cells = "".join(f",{value}" for value in more.values())
    rows = [f"{T0 + day * DAY_NS + n * NANO},{price},{n + 1},{price + 1},1{cells}\n" for n in range(3)]
    return ",".join(["ts,bid,bid_size,ask,ask_size", *more]) + "\n" + "".join(rows)


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            write(tmp_path / "in" / name, content)
        return tmp_path / "in"

    return folder


@pytest.mark.parametrize("name", ["META.csv", "README.txt", "metadata.csv", "META/2024-03-01.csv", "LICENSE.csv"])
def test_ticker_may_have_a_side_files_name(folder, name):
    path = folder({"AAPL.csv": bars(180), name: bars(350)})
    assert leadline.read(path, symbol=name.replace("/", ".").split(".")[0]).mid[0] == 350


def test_side_files_are_passed_over_with_a_note_even_from_a_glob(folder, capsys):
    sides = {"README.txt": "About\n\nThese\nare\nlike:\n" + bars(1), "metadata.json": "{}", "AAPL.csv.CHECKSUM": "ab 1"}
    path = folder({"AAPL.csv": bars(180), **sides})
    for source in path, path / "*":
        assert leadline.read(source).mid.tolist() == [180] * 3
        notes = capsys.readouterr().err
        assert all(name in notes for name in sides)


def test_symbol_that_matches_nothing_is_refused_and_the_advice_works(folder):
    path = folder({"AAPL.csv": bars(180)})
    with pytest.raises(LeadlineError, match=r"does not name an instrument\. There are: AAPL.*--default-symbol MSFT"):
        leadline.read(path, symbol="MSFT")
    assert leadline.read(path, settings={"data.default_symbol": "MSFT"}).symbol == "MSFT"


@pytest.mark.parametrize(
    ("first", "second", "symbol"),
    [
        ("AAPL.csv", "MSFT.csv", "msft"),
        ("PM.csv", "MAR.csv", "MAR"),
        ("BRK.A.csv", "BRK.B.csv", "BRK_B"),
        ("SH_600000.csv", "SH_600001.csv", "600001"),
        ("000001.SZ.csv", "000001.SH.csv", "000001_SH"),
        ("ETHUSD_240329.csv", "ETHUSD_240628.csv", "ETHUSD_240628"),
        ("AAPL/bars.csv", "MSFT/bars.csv", "MSFT"),
        ("AAPL_bars_2024.csv", "MSFT_bars_2024.csv", "MSFT"),
        ("2024-03-01_AAPL.csv", "2024-03-02_MSFT.csv", "MSFT"),
        ("symbol=A/part-0.csv", "symbol=B/part-0.csv", "B"),
    ],
)
def test_files_with_different_names_are_different_instruments(folder, first, second, symbol):
    path = folder({first: bars(180), second: bars(400, day=1)})
    with pytest.raises(LeadlineError, match=r"several instruments.*--default-symbol"):
        leadline.read(path)
    assert leadline.read(path, symbol=symbol).mid.tolist() == [400] * 3
    assert len(leadline.read(path, settings={"data.default_symbol": "X"})) == 6


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ES_2024-03-01.csv", "ES_20240302.csv.gz"),
        ("2024-03-01.csv", "2024-03-02.csv"),
        ("day1.csv", "day2.csv"),
        ("ES.csv", "ES (1).csv"),
        ("ES_jan.csv", "ES_feb.csv"),
        ("2024-03-01/book.csv", "2024-03-02/book.csv"),
        ("train/ES.csv", "later/ES.csv"),
        ("part-00000-3f2a.csv", "part-00001-77be.csv"),
    ],
)
def test_names_that_differ_only_in_a_date_or_a_part_are_one_instrument(folder, first, second):
    assert len(leadline.read(folder({first: bars(180), second: bars(181, day=1)}))) == 6


def test_venues_in_one_table_are_separate_books(folder):
    path = folder({"q.csv": quotes(10, exchange="Alpha") + quotes(20, exchange="Beta").split("\n", 2)[2]})
    assert leadline.read(path).mid.tolist() == [10.5] * 3
    assert leadline.read(path, settings={"data.publisher": "Beta"}).mid.tolist() == [20.5] * 2


def test_options_under_one_symbol_are_separate_books(folder):
    path = folder(
        {f"{strike}.csv": quotes(strike // 10, symbol="SPY", strike=strike, right="C") for strike in (50, 90)}
    )
    with pytest.raises(LeadlineError, match="SPY stands for several instruments: SPY 50 C"):
        leadline.read(path)
    assert leadline.read(path, symbol="SPY 90 C").mid.tolist() == [9.5] * 3


def test_new_expiry_under_one_symbol_starts_a_segment(folder):
    files = {f"{day}.csv": quotes(10 + day, day, symbol="ES", expiry=f"20240{3 + 3 * day}") for day in (0, 1)}
    assert leadline.read(folder(files), settings={"data.max_gap": "9d"}).segment_starts.tolist() == [0, 3]


@pytest.mark.parametrize(
    ("name", "content", "holds"),
    [
        ("x_liquidations_2024-03-01_ES.csv", TRADES, "liquidations"),
        ("ES_block_trades.csv", TRADES, "block trades"),
        ("orders.csv", TRADES, "a trader's own orders"),
        ("my_trades.csv", TRADES, "a trader's own orders"),
        ("a.csv", f"ts,side,qty,price,type\n{T0},buy,5,11,limit\n", "a trader's own orders"),
        ("trades.csv", f"ts,side,qty,price,fee\n{T0},buy,5,11,0.1\n", "a trader's own orders"),
        ("NQ.csv", f"calc_time,funding_interval_hours,last_funding_rate\n{T0},8,0.0001\n", "funding rates"),
        ("ES_ticker.csv", f"ts,last,high,low\n{T0},1,1,1\n", "tickers"),
        ("ES_status.csv", f"ts,state,reason\n{T0},open,\n", "trading status"),
    ],
)
def test_what_is_not_the_markets_trades_is_passed_over_by_name(folder, capsys, name, content, holds):
    path = folder({"ES.csv": quotes(), name: content})
    assert leadline.read(path).summary()["trades"] == 0
    assert f"Passed over as {holds}" in capsys.readouterr().err
    with pytest.raises(LeadlineError, match=f"holds only {holds}"):
        leadline.read(path / name)


def test_block_trades_among_the_trades_are_dropped(folder):
    trades = f"ts,side,qty,price,is_block_trade\n{T0 + NANO},buy,5,11,false\n{T0 + NANO},buy,900,9,true\n"
    market = leadline.read(folder({"ES.csv": quotes(), "trades.csv": trades}))
    assert (market.tape.size.tolist(), market.dropped) == ([5], {"off_book_trade": 1})


def test_ccxt_trades_are_the_markets_unless_they_name_an_order(folder):
    rows = [f"{T0 + NANO},{n},{order},,buy,taker,11,{n},55,\n" for n, order in ((5, ""), (7, "A17"))]
    trades = "timestamp,id,order,type,side,takerOrMaker,price,amount,cost,fee\n" + "".join(rows)
    market = leadline.read(folder({"ES.csv": quotes(), "ES_trades.csv": trades}))
    assert (market.tape.size.tolist(), market.dropped) == ([5], {"off_book_trade": 1})


def test_trades_that_name_no_instrument_go_by_their_files_name(folder):
    other_trades = TRADES.replace(",5,", ",7,")
    files = {
        "AA_quotes.csv": quotes(),
        "AA_trades.csv": TRADES,
        "BB_quotes.csv": quotes(20),
        "BB_trades.csv": other_trades,
    }
    path = folder(files | {"trades.csv": TRADES})
    assert leadline.read(path, symbol="BB").tape.size.tolist() == [7]
    mismatched = [path / "AA_quotes.csv", path / "BB_trades.csv"]
    with pytest.raises(LeadlineError, match=r"no trades of AA.*--default-symbol"):
        leadline.read(mismatched)
    assert leadline.read(mismatched, settings={"data.default_symbol": "X"}).tape.size.tolist() == [7]


def test_of_one_book_at_two_depths_the_deeper_is_read(folder):
    deep = quotes(symbol="ES", bid2=9, bid_size2=1, ask2=12, ask_size2=1)
    deep = deep.replace("bid,bid_size,ask,ask_size", "bid1,bid_size1,ask1,ask_size1")
    path = folder({"book_ticker.csv": quotes(symbol="ES"), "snapshots.csv": deep})
    assert leadline.read(path).summary()["levels"] == 2
    with pytest.raises(LeadlineError, match="differ in kind"):
        leadline.read(folder({"later.csv": quotes(day=1, symbol="ES")}))


def test_linked_folder_is_read_once_and_a_dangling_link_is_an_error(folder, tmp_path):
    path = folder({"1.csv": bars(1)})
    (tmp_path / "disk").mkdir()
    write(tmp_path / "disk" / "2.csv", bars(2, day=1))
    (path / "data").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / "loop").symlink_to(path)
    assert len(leadline.read(path)) == 6
    (path / "3.csv").symlink_to(tmp_path / "unmounted")
    for source in path, path / "*.csv":
        with pytest.raises(LeadlineError, match=r"3\.csv: this is a link to .*unmounted, which is not there"):
            leadline.read(source)


def test_unreadable_folder_is_an_error(folder, monkeypatch):
    path = folder({"a/1.csv": bars(1), "locked/2.csv": bars(2, day=1)})

    def denying(function):  # as permissions would, for any user but root
        def call(where, *more):
            if str(where).rstrip("/").endswith("locked"):
                raise PermissionError(13, "Permission denied", str(where))
            return function(where, *more)

        return call

    for name in "listdir", "scandir":
        monkeypatch.setattr(os, name, denying(getattr(os, name)))
    for source in path, path / "*" / "*.csv", path / "**" / "*.csv":
        with pytest.raises(LeadlineError, match="locked: cannot read it: Permission denied"):
            leadline.read(source)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_tar_archive_is_a_folder(tmp_path, suffix):
    with tarfile.open(tmp_path / f"all.{suffix}", "w:" + suffix[4:]) as archive:
        for name, text in {"x/1.csv": bars(1), "x/._1.csv": "\0", "x/2.csv": bars(2, day=1)}.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    assert leadline.read(tmp_path / f"all.{suffix}").mid.tolist() == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("first", "second", "symbol"),
    [
        ("AAPL/1min.csv", "MSFT/1min.csv", "MSFT"),
        ("AAPL/download.csv", "MSFT/download.csv", "MSFT"),
        ("1988.HK.csv", "2020.HK.csv", "2020.HK"),
        ("00001.csv", "00005.csv", "00005"),
        ("ES 03-24.csv", "ES 06-24.csv", "ES 06-24"),
        ("AAPL.csv", "BRK.B.csv", "BRK.B"),
    ],
)
def test_ticker_that_looks_like_a_date_a_count_or_an_extension_is_kept_whole(folder, first, second, symbol):
    market = leadline.read(folder({first: bars(180), second: bars(400, day=1)}), symbol=symbol)
    assert (market.symbol, market.mid.tolist()) == (symbol, [400] * 3)


def test_folders_of_venues_are_separate_books(folder):
    path = folder({f"exchange={venue}/symbol=X/0.csv": quotes(day + 10, day) for day, venue in enumerate("ab")})
    assert leadline.read(path, settings={"data.publisher": "b"}).mid.tolist() == [11.5] * 3


@pytest.mark.parametrize("column", ["tradingsymbol", "Stock", "isin", "conId", "thing"])
def test_instruments_in_one_table_are_never_mixed_whatever_their_column_is_called(folder, column):
    rows = [f"{T0 + n // 2 * NANO},{price},{n + 1},{price}.01,1,S{price}\n" for n, price in enumerate([100, 300] * 30)]
    path = folder({"quotes.csv": f"ts,bid,bid_size,ask,ask_size,{column}\n" + "".join(rows)})
    with pytest.raises(LeadlineError, match=r"several instruments.*(--symbol|columns\.symbol)"):
        leadline.read(path)
    assert set(leadline.read(path, symbol="S100", settings={"columns.symbol": column}).mid) == {100.005}
