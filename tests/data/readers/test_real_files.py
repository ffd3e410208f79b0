"""Vendor files. Each test skips without them."""

import csv
import gzip
from decimal import Decimal

import numpy as np
import pytest

import leadline
from leadline.data.config import DataConfig
from leadline.data.events import Tally
from leadline.data.readers import _open_all
from leadline.data.readers.databento import Feed
from leadline.data.readers.reader import following


def test_book_rebuilt_from_mbo_equals_the_vendors_mbp_after_every_sequence(real):
    (reader,) = _open_all([real("databento-csv/mbo.csv.gz")], DataConfig())
    feed = Feed(Tally())
    (rows,) = feed.stamped(reader, set(reader.survey()))
    last = following(rows["sequence"], -1) != rows["sequence"]
    rebuilt = dict(zip(rows["sequence"][last].tolist(), feed.replay(rows, last).tolist(), strict=True))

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
def test_counts(real, name, symbol, records, events, mid_changes, tick):
    summary = leadline.read(real(name), symbol=symbol).summary()
    assert (summary["counts"]["records"], summary["events"]) == (records, events)
    assert (summary["mid_changes"], summary["tick_size"]) == (mid_changes, tick)


@pytest.mark.parametrize("schema", ["mbp-1", "mbp-10", "tbbo"])
def test_dbn_versions_read_alike(real, schema):
    markets = [leadline.read(real(f"dbn-format-tests/test_data.{schema}.v{version}.dbn.zst")) for version in (1, 2, 3)]
    assert all(np.array_equal(market.levels, markets[0].levels) and market.symbol == "ESH1" for market in markets)
