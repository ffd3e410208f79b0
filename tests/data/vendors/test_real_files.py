"""Real vendor files read as expected. Each test skips without them."""

import csv
import gzip
import re
from decimal import Decimal

import numpy as np
import pytest

import leadline
from leadline import LeadlineError
from leadline.data.config import ReadConfig
from leadline.data.sources import open_readers
from leadline.data.vendors import databento
from leadline.data.vendors.reader import last_of_run
from leadline.native._core import OrderBook

BITMEX = {"time": 1, "time_offset": 2, "symbol": 3}
BITMEX |= {"ask_price": "4-13", "ask_size": "14-23", "bid_price": "24-33", "bid_size": "34-43"}
DAILY = "databento-dbn/glbx-mdp3-20100606-20250924.ohlcv-1d.dbn.zst"


def test_book_rebuilt_from_mbo_equals_the_vendors_mbp_after_every_sequence(real):
    (reader,) = open_readers(real("databento-csv/mbo.csv.gz"), ReadConfig())
    (rows,) = reader.decode(lambda rows: rows["ts"] > 0, size_decimals=9)
    last = last_of_run(rows["sequence"])
    levels, *_ = databento.replay_orders(OrderBook(), rows | {"wipe": np.zeros_like(last)}, last, "")
    rebuilt = dict(zip(rows["sequence"][last].tolist(), levels.tolist(), strict=True))

    with gzip.open(real("databento-csv/mbp.csv.gz"), "rt", newline="") as file:
        expected = {int(row["sequence"]): row for row in csv.DictReader(file)}
    assert len(expected) == 3360
    for sequence, row in expected.items():
        sides = [[row[f"{name}_{i:02}"] for i in range(10)] for name in ("bid_px", "bid_sz", "ask_px", "ask_sz")]
        assert rebuilt[sequence] == [[Decimal(cell or 0) * 10**9 for cell in side] for side in sides]


@pytest.mark.parametrize(
    ("name", "symbol", "records", "events", "mid_changes", "tick"),
    [
        ("databento-csv/SOUN_2025-05-02.mbp-10.csv.gz", "SOUN", 80_000, 75_870, 4875, 0.01),
        ("databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst", "ESH4", 68_792, 36_973, 1696, 0.25),
        ("databento-dbn/esh4-glbx-mdp3-20231224.mbo.dbn.zst", "ESH4", 8725, 1, 0, 0.25),
        ("databento-dbn/futures_mbp-1_2024-07-01T23-58_2024-07-02T00-02.dbn.zst", "ESU4", 2288, 2167, 84, 0.25),
        ("databento-dbn/dbeq-basic-20240703.mbp-10.dbn.zst", "RIOT", 43_736, 43_719, 9634, 0.01),
        ("lobster/AMZN_2012-06-21_34200000_57600000_message_1.csv.gz", "AMZN", 57_515, 53_276, 26_601, 0.01),
        ("lobster/MSFT_2012-06-21_34200000_37800000_orderbook_50.csv", "MSFT", 1000, 841, 12, 0.01),
    ],
)
def test_file_gives_its_known_counts(real, name, symbol, records, events, mid_changes, tick):
    summary = leadline.read(real(name), symbol=symbol).summary()
    assert (summary["counts"]["records"], summary["events"]) == (records, events)
    assert (summary["mid_changes"], summary["tick_size"]) == (mid_changes, tick)


@pytest.mark.parametrize("schema", ["mbp-1", "mbp-10", "tbbo"])
def test_dbn_versions_read_alike(real, schema):
    markets = [leadline.read(real(f"dbn-format-tests/test_data.{schema}.v{version}.dbn.zst")) for version in (1, 2, 3)]
    assert all(np.array_equal(market.values, markets[0].values) and market.symbol == "ESH1" for market in markets)


@pytest.mark.parametrize(
    ("name", "messages", "trades", "mid_changes", "tick"),
    [
        ("binance/usdm", 6551, 21_313, 480, 0.1),
        ("binance/cm", 44_795, 5235, 1071, 0.1),
        ("binance/spot", 6495, 19_904, 744, 0.01),
        ("bybit", 49, 0, 7, 0.0001),
    ],
)
def test_every_message_of_a_stream_is_accounted_for(real, name, messages, trades, mid_changes, tick):
    summary = leadline.read(real(name), settings={"data.merge_quotes": False}).summary()
    dropped = summary["dropped"]
    assert summary["counts"]["updates"] + dropped.get("stale_message", 0) == messages + 1  # and the snapshot
    assert summary["trades"] + dropped.get("trade_without_book", 0) == trades
    assert (summary["mid_changes"], summary["tick_size"], summary["segments"]) == (mid_changes, tick, 1)


@pytest.mark.parametrize(
    ("symbol", "rows", "mid_changes", "tick"), [("XBTUSD", 91_779, 357, 0.5), ("ETHUSD", 28_221, 203, 0.05)]
)
def test_headerless_table_reads_with_a_mapping(real, symbol, rows, mid_changes, tick):
    """Row by row ETHUSD has 204 changes. Two of them share a millisecond, and so an event."""
    summary = leadline.read(real("bitmex"), symbol=symbol, settings={"columns": BITMEX}).summary()
    assert (summary["counts"]["records"], summary["mid_changes"], summary["tick_size"]) == (rows, mid_changes, tick)


@pytest.mark.parametrize(
    ("name", "symbol", "rows", "tick", "segments"),
    [
        ("bars/glbx-mdp3-20240101-20241231.ohlcv-1m.NQ.csv.gz", None, 519_878, 0.25, 5),
        ("bars/6EH4.XCME_1min_bars_20240101_20240131.csv.gz", None, 29_996, 0.00005, 1),
        ("bars/btc-perp-20211231-20220201_1m.csv.gz", None, 45_031, 0.125, 1),
        (DAILY, "ES", 46_941, 0.25, 63),
    ],
)
def test_every_bar_is_kept_or_counted(real, name, symbol, rows, tick, segments):
    market = leadline.read(real(name), symbol=symbol)
    assert len(market) + sum(market.dropped.values()) == rows
    assert (market.kind, market.tick_size, len(market.segment_starts)) == ("bars", tick, segments)


def test_definition_supplies_the_multiplier(real):
    summary = leadline.read(
        [real(DAILY), real("databento-dbn/definition-glbx-es-fut.dbn.zst")], symbol="ESM3"
    ).summary()
    assert (summary["multiplier"], summary["origins"]["tick_size"]) == (50, "from the definition")


REFUSALS = {
    r"frag": "DBN fragment",
    r"definition": "only definitions",
    r"trades": "only trades",
    r"imbalance|statistics|status": "no book or bars",
    r"test_data\.ohlcv-1d": "holds no records",
    r"test_data\.mbo|deribit": "no update leaves a two-sided",
    r"20240809|nexousdt_2024072[45]": "no snapshot",
    r"unpaired": "half of a pair",
    r"bitstamp/orders": "log of orders",
    r"bitmex/orderbooks": "Map them under",
    r"dbeq|20100606": "several instruments",
    r"README|meta\.json": "unknown format",
}


@pytest.mark.filterwarnings("ignore:.*no date in the name")
@pytest.mark.slow
def test_every_file_reads_or_is_refused_with_the_reason(real):
    paths = [path for path in sorted(real("").rglob("*")) if path.is_file()]
    assert paths
    for path in paths:
        name = str(path.relative_to(real("")))
        if reason := next((reason for pattern, reason in REFUSALS.items() if re.search(pattern, name)), None):
            with pytest.raises(LeadlineError, match=reason):
                leadline.read(path)
        else:
            assert np.isfinite(leadline.read(path).cached_features).all()
