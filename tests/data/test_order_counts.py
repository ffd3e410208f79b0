import io

import numpy as np
import pandas as pd
import pytest
from sample_data import csv_text, dbn_bytes, record, ticking, write

import leadline
from leadline import LeadlineError

COUNTS = {"data.order_counts": True}


def features_of(market):
    return np.column_stack([feature.values for feature in market.extra.values()])


def order(ts, action, side, price, size, order_id):
    return record(ts, action=action, side=side, price=price, size=size, order_id=order_id)


@pytest.mark.parametrize("encode", [dbn_bytes, csv_text])
def test_orders_are_counted_until_their_last_lot_is_gone(encode, tmp_path):
    records = [
        *(order(0, "A", "B", 100, 5, 1), order(1, "A", "A", 101, 5, 2)),
        *(order(2, "A", "B", 100, 5, 3), order(3, "A", "B", 99, 5, 4)),
        *(order(4, "C", "B", 100, 2, 1), order(5, "M", "B", 99, 3, 1), order(6, "C", "B", 99, 5, 4)),
    ]
    market = leadline.read(write(tmp_path / "data", encode(records, "mbo")), settings=COUNTS)
    assert market.extra_features == ("count_imbalance_1", "count_imbalance_3", "count_imbalance_10", "top_count")
    top, bids = np.array([1, 2, 2, 2, 1, 1]), np.array([1, 2, 3, 3, 3, 2])
    expected = [(top - 1) / (top + 1), *[(bids - 1) / (bids + 1)] * 2, np.log(top + 2)]
    np.testing.assert_allclose(features_of(market), np.transpose(expected), atol=1e-6)


def test_event_does_not_get_the_counts_of_a_later_one_at_the_same_time(tmp_path):
    records = [record(ts, bids=((100.0, size),), sequence=size) for size, ts in enumerate([0, 5, 5, 9], 1)]
    table = pd.read_csv(io.StringIO(csv_text(records, "mbp-1"))).assign(bid_ct_00=[1, 3, 7, 9], ask_ct_00=1)
    assert features_of(leadline.read(table, settings=COUNTS))[:, 0].tolist() == pytest.approx([0, 0, 0.75, 0.8])


def test_data_with_no_counts_is_refused(tmp_path):
    levels = pd.read_csv(io.StringIO(csv_text(ticking(9), "mbp-1"))).drop(columns=["action", "side", "flags", "price"])
    bars = pd.DataFrame(
        {"ts": pd.date_range("2024-01-01", periods=9), **dict.fromkeys(["open", "high", "low", "close"], 5)}
    )
    files = [write(tmp_path / encode.__name__, encode(ticking(9))) for encode in (dbn_bytes, csv_text)]
    for source in *files, levels, bars:
        with pytest.raises(LeadlineError, match="gives no counts of orders"):
            leadline.read(source, settings=COUNTS)


def test_counts_from_mbo_equal_the_vendors(real):
    given, orders = leadline.read(real("databento-csv/mbp.csv.gz"), settings=COUNTS), real("databento-csv/mbo.csv.gz")
    rebuilt = leadline.read(pd.read_csv(orders).drop(columns="ts_recv"), settings=COUNTS)  # as the other is stamped
    rows = np.flatnonzero(np.append(np.diff(given.ts) > 0, True))
    same_time = np.searchsorted(rebuilt.ts, given.ts[rows], "right") - 1
    assert len(rows) > 1000 and features_of(given)[:, 0].std() > 0.1
    np.testing.assert_array_equal(features_of(rebuilt)[same_time], features_of(given)[rows])


def test_run_reads_later_files_with_their_counts_and_names_the_setting_in_python(real, cli, tmp_path):
    file = real("databento-dbn/futures_mbp-1_2024-07-01T23-58_2024-07-02T00-02.dbn.zst")
    training = "--model", "logistic", "--horizons", 10, "--set", "data.order_counts=true"
    assert cli("train", file, "-o", tmp_path, *training)[0] == cli("evaluate", tmp_path, file)[0] == 0
    with pytest.raises(LeadlineError, match=r"data\.order_counts=true"):
        leadline.load(tmp_path).predict(leadline.read(file))
