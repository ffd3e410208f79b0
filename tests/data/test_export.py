"""Getting a market's events, features and labels out, and reading them back."""

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from own_features import hinted, random_walk
from sample_data import T0

import leadline
from leadline import LeadlineError
from leadline.data.market import NANO
from leadline.data.synthetic import write_dbn

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")
BOOK = pd.DataFrame(
    {
        "ts": T0 + NANO * np.array([0, 1, 2, 3, 7200, 7201]),
        **{
            "bid_px_00": [10.1, 10.2, 10.2, 10.0, 10.3, 10.4],
            "bid_sz_00": 0.3,
            "ask_px_00": 10.5,
            "ask_sz_00": [1, 2, 3, 4, 5, 6.0],
        },
        **{
            "bid_px_01": [9.9, None, 9.9, 9.9, 9.9, 9.9],
            "bid_sz_01": [2, None, 2, 2, 2, 2],
            "ask_px_01": 10.7,
            "ask_sz_01": 1.0,
        },
    }
)
TRADES = pd.DataFrame(
    {"ts": [T0 + 1, T0 + 2 * NANO], "price": [10.5, 10.2], "size": [0.1, 0.7], "side": ["buy", "sell"]}
)


def test_tables_hold_the_files_own_values():
    market = leadline.read([BOOK, TRADES])
    pd.testing.assert_frame_equal(market.to_pandas().drop(columns=["segment", "mid"]), BOOK, check_exact=True)
    assert market.to_polars()["segment"].to_list() == [0, 0, 0, 0, 1, 1]
    assert market.to_arrow()["bid_px_01"].null_count == 1
    pd.testing.assert_frame_equal(market.trades().to_pandas(), TRADES, check_exact=True)
    assert market.features()["imbalance_1"][0].as_py() == pytest.approx(-0.7 / 1.3)
    labels = market.labels([1, "2s"]).to_pydict()
    assert (labels["move_1"], labels["move_2s"]) == ([0.5, 0, -1, None, 0.5, None], [0.5, -1, None, None, None, None])
    assert market.labels(1, latency="1s")["move_1"].to_pylist()[:3] == [0, -1, None]


@pytest.mark.parametrize(
    "name",
    [None, "databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst", "lobster/AMZN_message_20k.csv.gz", "binance/cm"],
)
def test_table_reads_back_as_the_same_book(name, real):
    market = leadline.read(real(name)) if name else random_walk()
    again = leadline.read(market.to_pandas())
    assert again.to_arrow().equals(market.to_arrow())
    if not name:
        assert leadline.read([market.to_arrow(), market.trades()]).features().equals(market.features())


def test_book_that_was_sampled_at_trades_reads_back_as_sampled(tmp_path):
    rng = np.random.default_rng(0)
    ts, bid = T0 + rng.choice([10**3, 10**6, 10**9], 300).cumsum(), 100 + rng.integers(-1, 2, 300).cumsum()
    quotes = {"ts": ts, "bid": bid, "ask": bid + 1, "bid_size": np.arange(1, 301), "ask_size": 5}
    market = leadline.read([pd.DataFrame(quotes), pd.DataFrame({"ts": ts, "price": bid, "size": 1, "side": "sell"})])
    market.to_pandas().to_csv(tmp_path / "book.csv")
    assert market.summary()["sampled"] and not leadline.read(pd.DataFrame(quotes)).summary()["sampled"]
    for table in market.to_pandas(), market.to_polars(), tmp_path / "book.csv":
        assert leadline.read(table).sample_ns == market.sample_ns


def test_trades_of_a_market_with_no_date_ask_for_their_unit():
    book, trades = (table.assign(ts=table["ts"] - T0 + 52_200 * NANO) for table in (BOOK, TRADES))
    market = leadline.read([book, trades], settings={"data.time_unit": "ns"})
    with pytest.raises(LeadlineError, match=r"give its unit with data\.time_unit"):
        leadline.read([market.to_arrow(), market.trades()])


def test_bars_read_back_at_their_own_times():
    bars = pd.DataFrame(
        {
            "date": pd.date_range("2024-03-01", periods=9, freq="h"),
            "open": 5,
            "high": 7,
            "low": 4,
            "close": 6,
            "volume": 3,
        }
    )
    market = leadline.read(bars)
    assert leadline.read(market.to_pandas()).to_arrow().equals(market.to_arrow())
    assert market.plot().data[0].high[0] == 7


def test_cut_market_keeps_its_features_and_a_run_knows_its_events():
    market = hinted()
    model = leadline.train(market, model="logistic", horizons=[30], device="cpu")
    part = market.between(market.ts[4000], market.ts[5500])
    assert (type(part), len(part), part.features()["hint"]) == (
        leadline.Market,
        1500,
        market[4000:-500].features()["hint"],
    )
    assert model.evaluate(part)["seen_events"] == 500
    for rows in 3, slice(5, 5), slice(0, 9, 2):
        with pytest.raises(LeadlineError):
            market[rows]
    with pytest.raises(LeadlineError, match="It runs from"):
        market.between("2099-01-01")


def test_command_writes_what_the_methods_give(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("leadline.features.export._CHUNK_EVENTS", 700)
    write_dbn(random_walk(3000), data := tmp_path / "a.dbn.zst")
    pd.DataFrame({"mine": np.arange(3000.0)}).to_csv(own := tmp_path / "own.csv")
    command = "table", data, "-o", tmp_path / "a.parquet", "--horizons", "30,1s", "--latency", "1ms", "--features", own
    assert [cli(*command, *more)[0] for more in ((), (), ["--force"])] == [0, 2, 0]
    market, table = leadline.read(data).with_features(own), pyarrow.parquet.read_table(tmp_path / "a.parquet")
    for part in market.to_arrow(), market.features(), market.labels([30, "1s"], "1ms"):
        assert table.select(part.column_names).equals(part)


def test_read_names_the_columns_that_it_ignores(capsys):
    leadline.read(BOOK.assign(oracle=1.0, volume=2))
    assert "not read: oracle, volume. To learn from them, use market.with_features" in capsys.readouterr().err
    leadline.read(leadline.read(BOOK).to_pandas())
    assert "not read" not in capsys.readouterr().err


def test_notebook_shows_text_as_text_and_the_chart_the_depth():
    market = leadline.read([BOOK.assign(symbol="<i>"), TRADES.assign(symbol="<i>")]).with_features({"<u>": np.ones(6)})
    page, (depth, _, buys, sales) = market._repr_html_(), market.plot().data
    assert "&lt;i&gt;" in page and "&lt;u&gt;" in page and "<i>" not in page
    assert depth.z[np.isclose(depth.y, 10.1), 0] == pytest.approx(0.3) and (buys.y[0], sales.y[0]) == (10.5, 10.2)
    model = leadline.train(walk := random_walk(), model="logistic", horizons=[30], device="cpu")
    assert "rank IC" in model._repr_html_()
    assert "net P&amp;L" in leadline.backtest(walk, strategy="random", taker_fee=0)._repr_html_()
