"""The feed's delay, from files that hold both the exchange's time and the receiver's."""

import pandas as pd
import pytest
from sample_data import binance_line, dbn_bytes, ticking, write

import leadline

LEVELS = {"bid_px_00": 100.0, "bid_sz_00": [1, 2, 3, 4, 5], "ask_px_00": 100.25, "ask_sz_00": 1}
RECEIVED = [1_700_000_000_000_000_000 + 10**9 * second for second in range(5)]


def delay(**times):
    return leadline.read(pd.DataFrame(LEVELS | times)).summary()["feed_delay_ns"]


@pytest.mark.parametrize(("received", "sent"), [("ts_recv", "ts_event"), ("local_timestamp", "timestamp")])
def test_median_delay_is_shown_to_two_digits(received, sent):
    waits = -5, 100_000, 231_000, 900_000, 10**9
    assert delay(**{received: RECEIVED, sent: [ts - wait for ts, wait in zip(RECEIVED, waits, strict=True)]}) == 230_000


def test_no_delay_is_claimed_without_a_usable_second_time():
    assert delay(ts_recv=RECEIVED) is delay(ts_recv=RECEIVED, ts_event=RECEIVED) is None
    assert delay(ts_recv=RECEIVED, ts_event="") is delay(ts_recv=RECEIVED, ts_event=RECEIVED[3]) is None


def test_binary_files_and_streams_have_a_delay_too(tmp_path):
    stream = binance_line(0, "snapshot", 1, bids=[(100, 1)], asks=[(101, 1)]) + binance_line(9, "change", 1, 2, 0)
    files = write(tmp_path / "a.dbn", dbn_bytes(ticking(5))), write(tmp_path / "btcusdt.txt", stream)
    assert [leadline.read(file).summary()["feed_delay_ns"] for file in files] == [500, 5_000_000]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("databento-dbn/esh4-glbx-mdp3-20231225.mbo.dbn.zst", "120 µs"),
        ("tardis/binance-futures_book_snapshot_25_BTCUSDT.csv", "5.2 ms"),
    ],
)
def test_inspect_shows_the_delay_of_real_files(cli, real, name, shown):
    assert f"{shown} (median" in cli("inspect", real(name))[1]
