"""Files whose tick, lot or size shows only late, and many files, however many threads read them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sample_data import T0, assert_same_events, read_in_small_blocks

import leadline
from leadline.data import merge, replay
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.features import reading as feature_reading
from leadline.features.sets import compute_features


@pytest.mark.parametrize(
    ("last", "tick", "lot", "dtype"),
    [((99.25, 3), 0.25, 1, np.int32), ((99, 0.07), 1, 0.01, np.int32), ((99, 2**31), 1, 1, np.int64)],
    ids=["finer tick", "finer lot", "larger size"],
)
def test_earlier_events_keep_their_values_when_the_units_change(tmp_path, monkeypatch, last, tick, lot, dtype):
    read_in_small_blocks(monkeypatch, 101)
    prices, sizes = np.transpose([*((98 + row % 2, 1 + row % 5) for row in range(60)), last])
    table = pd.DataFrame({"ts": T0 + 10**6 * np.arange(61), "bid_px_00": prices, "bid_sz_00": sizes})
    table.assign(ask_px_00=100, ask_sz_00=1).to_csv(tmp_path / "book.csv", index=False)
    market = leadline.read(tmp_path / "book.csv")
    assert (market.instrument.tick_nanos, market.instrument.lot_nanos) == (tick * 1e9, round(lot * 1e9))
    assert market.values.dtype == dtype
    np.testing.assert_allclose(market.to_pandas()[["bid_px_00", "bid_sz_00"]], np.c_[prices, sizes], rtol=1e-12)


def test_threads_and_joined_chunks_change_no_event_or_feature(tmp_path, monkeypatch):
    for day in range(9):
        market = synthetic_market(300, seed=day)
        write_dbn(replace(market, ts=market.ts + day * DAY_NS), tmp_path / f"{day}.dbn.zst")
    monkeypatch.setattr(replay, "_MIN_THREAD_RECORDS", 0)
    monkeypatch.setattr(feature_reading, "_PART_EVENTS", 500)
    monkeypatch.setattr(merge, "_SMALL_RECORDS", 600)
    joined = leadline.read(tmp_path, settings={"data.workers": 3, "cache.enabled": False})
    monkeypatch.setattr(merge, "_MANY_FILES", 10)
    for workers in 1, 3:
        market = leadline.read(tmp_path, settings={"data.workers": workers, "cache.enabled": False})
        assert_same_events(market, joined)
        assert np.array_equal(market.cached_features, joined.cached_features) and market.counts == joined.counts
    assert np.array_equal(joined.cached_features, compute_features(joined.with_cached(None)))
