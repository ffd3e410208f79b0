"""Order files and target positions, as people save them."""

import gzip

import numpy as np
import pandas as pd
import pytest
from simulating import NO_RULES, at, backtest, bids_market, listed

import leadline
from leadline import LeadlineError

MARKET = bids_market([100, 101, 102, 100, 99])
HEADER = "ts,side,qty,type,price,cancel_ts"
ROWS = [f"{at(5)},sell,2,limit,102,{at(2500)}", f"{at(6)},buy,1,post_only,90,", f"{at(3500)},buy,1,market,,"]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
FILLS = [(2000, -2, 102), (3501, 1, 101)]


def with_iso_times(text):
    for ms in 5, 6, 2500, 3500:
        text = text.replace(str(at(ms)), f"{np.datetime64(at(ms), 'ns')}Z")
    return text


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\n".join([HEADER, ROWS[1], ROWS[0], ROWS[2]]),
        "\n".join([HEADER, *reversed(ROWS)]),
        with_iso_times(CLEAN),
        CLEAN.upper().replace("\n", "\r\n").encode("utf-16"),
        "My orders\n\n" + CLEAN.replace(",", ";").replace(";102;", ";102,00;").replace("post_only", "Post-Only"),
        CLEAN.replace("market,,", "market,NaN,NaT"),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["clean", "no last newline", "unsorted", "ISO", "UTF-16", "spreadsheet", "NaN", "gzip"],
)
def test_forms_of_an_order_file_give_the_same_fills(tmp_path, content):
    (path := tmp_path / "orders.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert listed(backtest(MARKET, orders=path)) == FILLS


def test_orders_may_be_a_frame_a_dict_or_parquet_and_fills_name_their_row(tmp_path):
    times = {"ts": pd.to_datetime([at(3500), at(5)]), "cancel_ts": pd.to_datetime([None, at(2500)])}
    frame = pd.DataFrame(
        times | {"side": ["buy", "sell"], "qty": [1, 2.0], "type": ["market", "limit"], "price": [None, 102]}
    )
    frame.to_parquet(tmp_path / "orders.parquet")
    for source in frame, frame.to_dict("series"), tmp_path / "orders.parquet":
        assert listed(backtest(MARKET, orders=source), "order") == [(*FILLS[0], 2), (*FILLS[1], 1)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (f"{at(7)},buy,1,limit,100.5,", "line 3, column price: '100.5' is off the tick grid of 1"),
        (f"{at(7)},buy,1,ioc,,", "line 3, column price: '' is empty"),
        (f"{at(7)},buy,-1,market,,", "line 3, column qty: '-1' is a negative size"),
        (f"{at(7)},buy,0,market,,", "line 3, column qty: '0' is a size of zero"),
        (f"{at(7)},buy,0.5,market,,", "line 3, column qty: '0.5' is not a whole number of lots"),
        (f"{at(7)},buy,2e15,market,,", "line 3, column qty: '2e15' would overflow"),
        (f"{at(7)},buy,1e30,market,,", "line 3, column qty: '1e30' is not a number .* or is too large"),
        (f"{at(7)},hold,1,market,,", "line 3, column side: 'hold' is not one of BUY, SELL"),
        (f"{at(7)},buy,1,stop,1,", "line 3, column type: 'stop' is not one of"),
        ("soon,buy,1,market,,", "line 3, column ts: 'soon' is not a time"),
        (f"{at(7)},buy,1,limit,90,{at(6)}", "line 3, column cancel_ts: .* is before the order's own time"),
        (f"{at(7)},buy,1", "line 3: 3 cells"),
    ],
)
def test_bad_row_is_refused_with_its_line_and_cause(tmp_path, row, message):
    (path := tmp_path / "orders.csv").write_text("\n".join([HEADER, ROWS[0], row]))
    with pytest.raises(LeadlineError, match=message):
        backtest(MARKET, orders=path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (CLEAN.replace("qty", "n").encode(), "the column qty is missing"),
        (CLEAN.replace("cancel_ts", "cancelled").encode(), "name it cancel_ts"),
        (gzip.compress((CLEAN + "\n".join(ROWS * 9)).encode())[:-8], "cut off"),
    ],
)
def test_bad_file_is_refused(tmp_path, content, message):
    (path := tmp_path / "orders.csv").write_bytes(content)
    with pytest.raises(LeadlineError, match=message):
        backtest(MARKET, orders=path)


def test_position_in_a_table_holds_from_the_first_event_at_or_after_its_time(tmp_path):
    (path := tmp_path / "positions.csv").write_text(f"ts,position\n{at(1)},2\n{at(3000)},0\n")
    for source in path, pd.read_csv(path), [0, 2, 2, 0, 0], pd.Series([0, 2, 2, 0, 0]):
        assert listed(backtest(MARKET, positions=source, settings=NO_RULES)) == [(1001, 2, 102), (3001, -2, 100)]


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ([1, 2], "one for each of 5 events"),
        ([0, 0, np.nan, 0, 0], "row 2: nan"),
        ([0, 0.5, 0, 0, 0], "row 1: 0.5 is not a whole"),
    ],
)
def test_bad_positions_are_refused(positions, message):
    with pytest.raises(LeadlineError, match=message):
        backtest(MARKET, positions=positions)


@pytest.fixture
def bars():
    """Each bar's own move is large, and says nothing of the next one's."""
    opens = pd.date_range("2024-03-01", periods=300, freq="min")
    close = 1000 + np.random.default_rng(0).choice([-5, 5], 300).cumsum()
    frame = pd.DataFrame({"ts_event": opens, "open": np.r_[1000, close[:-1]], "close": close})
    frame = frame.assign(high=frame[["open", "close"]].max(axis=1), low=frame[["open", "close"]].min(axis=1), volume=99)
    return leadline.read(frame, tick_size=1), pd.Series(np.sign(frame.close - frame.open).to_numpy(), opens)


def test_positions_with_the_bar_files_stamps_do_not_see_their_bar_ahead(bars):
    market, direction = bars
    honest = backtest(market, positions=direction.to_numpy()).fills
    for given in direction, direction[::-1], direction.shift(freq="min"), direction.shift(freq="min")[::-1]:
        assert backtest(market, positions=given).fills == honest
    later = backtest(market, positions=direction[1:])
    assert later.fills["ts"].to_pylist()[-50:] == honest["ts"].to_pylist()[-50:]
    assert "acted on at that bar's close" in " ".join(later.metrics["notices"])


def test_positions_outside_the_data_are_reported_and_a_time_zone_is_followed():
    local = pd.Series([1], [pd.Timestamp(at(1)) - pd.Timedelta(hours=5)])
    assert "1 of 1 positions lie outside" in " ".join(backtest(MARKET, positions=local).metrics["notices"])
    assert listed(backtest(MARKET, positions=local, settings={"data.timezone": "America/Chicago"}))[0][0] == 1001


@pytest.mark.parametrize(("column", "message"), [("symbol", "'OTHER' is not TEST"), ("expiry", "would be ignored")])
def test_column_that_changes_an_orders_meaning_is_not_ignored(column, message):
    orders = pd.DataFrame({"ts": [at(1)], "side": "buy", "qty": 1, "type": "market", "note": "fine", column: "OTHER"})
    with pytest.raises(LeadlineError, match=message):
        backtest(MARKET, orders=orders)
