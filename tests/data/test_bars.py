from dataclasses import replace

import databento_dbn as dbn
import numpy as np
import pytest
from sample_data import T0, TINY, bars_text, cut, dbn_bytes, random_bars, write

import leadline
from leadline import LeadlineError
from leadline.data.market import NANO
from leadline.data.synthetic import synthetic_market
from leadline.features.sets import BARS, compute_features

BAR = 10, 12, 9, 11, 5


@pytest.fixture
def read(tmp_path):
    return lambda content, **options: leadline.read(write(tmp_path / "bars", content), **options)


def minutes(market):
    return ((market.ts - T0) // (60 * NANO)).tolist()


def test_databento_bar_is_stamped_at_its_close(read):
    bar = dbn.OHLCVMsg(0x21, 1, 1, T0, *(price * NANO for price in BAR[:4]), BAR[4])
    market = read(dbn_bytes([], "ohlcv-1m") + bytes(bar))
    assert (market.kind, minutes(market), market.values.tolist(), market.mid.tolist()) == (
        "bars",
        [1],
        [list(BAR)],
        [11],
    )


def test_other_bars_are_taken_as_stamped_at_the_open_unless_told(read, capsys):
    rows = [(minute, *BAR) for minute in (0, 5, 10, 30)]
    assert minutes(read(bars_text(rows))) == [5, 10, 15, 35]
    assert "data.bar_stamp=close" in capsys.readouterr().err
    assert minutes(read(bars_text(rows), settings={"data.bar_stamp": "close"})) == [0, 5, 10, 30]
    assert minutes(read(bars_text(rows, "Close Time,Open,High,Low,Close,Volume"))) == [0, 5, 10, 30]
    assert minutes(read(bars_text(rows), hours="14:35-14:45")) == [10, 15]
    with pytest.raises(LeadlineError, match=r"data\.bar_interval"):
        read(bars_text(rows[:1]))


def test_only_a_gap_over_96_hours_breaks_bars_and_bad_ones_are_counted(read):
    rows = [
        (0, *BAR),
        (1, *BAR),
        (1, *BAR),
        (2, 10, 9, 9, 9, 1),
        (3, "", "", "", "", ""),
        (1 + 5760, *BAR),
        (2 + 11_520, *BAR),
    ]
    market = read(bars_text(rows))
    assert market.segment_starts.tolist() == [0, 3]
    assert market.dropped == {"repeated_time": 1, "inconsistent_bar": 1, "empty_bar": 1}


def test_features_are_finite_causal_mirrored_and_free_of_scale(read):
    market = read(bars_text(random_bars(1500)))
    values = compute_features(market)
    assert values.shape == (1500, 25) and np.isfinite(values).all()
    np.testing.assert_array_equal(compute_features(cut(market, 0, 700)), values[:700])
    upside_down = market.values[:, [0, 2, 1, 3, 4]] * [-1, -1, -1, -1, 1]
    np.testing.assert_allclose(compute_features(replace(market, values=upside_down)), values * BARS.signs, atol=1e-6)
    scaled = market.values * 8 + [7, 7, 7, 7, 0]
    read_by_models = np.delete(np.arange(len(BARS)), BARS.unread_columns)  # the other is the volatility in ticks
    rescaled = compute_features(replace(market, values=scaled))
    np.testing.assert_allclose(rescaled[:, read_by_models], values[:, read_by_models], atol=1e-6)
    still = replace(market, values=np.tile([5, 5, 5, 5, 0], (1500, 1)))
    assert np.isfinite(compute_features(still)).all()


@pytest.mark.parametrize(
    ("momentum", "low", "high"), [(0, 0.46, 0.54), (0.6, 0.7, 1)], ids=["random walk", "planted momentum"]
)
def test_forecaster_trains_on_bars_and_is_refused_on_books(read, tmp_path, device, momentum, low, high):
    market = read(bars_text(random_bars(12_000, 0, momentum)))
    leadline.train(market, tmp_path / "run", horizons=[1, "5min"], steps=40, device=device, settings=TINY)
    model = leadline.load(tmp_path / "run", device=device)
    assert low < model.evaluate(market)["auc"]["1"] == pytest.approx(model.metrics["auc"]["1"])
    assert model.metrics["auc"]["1"] < high
    with pytest.raises(LeadlineError, match=r"'bars'.*'book'"):
        model.predict(synthetic_market(50))


def test_bars_that_cannot_be_timed_or_told_apart_are_refused(read):
    uneven = bars_text([(minute, *BAR) for minute in (0, 7, 9, 20, 33, 38)])
    with pytest.raises(LeadlineError, match="uneven length"):
        read(uneven)
    assert len(read(uneven, settings={"data.bar_stamp": "close"})) == 6
    with pytest.raises(LeadlineError, match=r"columns\.symbol"):
        read(bars_text([(i // 2, *BAR, "AB"[i % 2]) for i in range(20)], "time,open,high,low,close,volume,which"))
