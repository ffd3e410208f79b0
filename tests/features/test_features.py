from dataclasses import replace

import numpy as np
import pytest
from sample_data import csv_text, cut, dbn_bytes, mirrored, record, with_other_future, write

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.features import sets as features
from leadline.features.sets import BOOK, book_and_levels, compute_features


@pytest.fixture(scope="module")
def market():
    """With uneven gaps, uneven queues and missing levels, which the synthetic market lacks."""
    market, rng = synthetic_market(3000), np.random.default_rng(0)
    levels = market.values.copy()
    levels[:, ::2, 1:] += rng.integers(3, size=(3000, 2, 9)).cumsum(axis=2) * [[-1], [1]]
    levels[:, 1::2] = rng.integers(1, 80, (3000, 2, 10))
    return replace(market, values=levels * np.repeat(np.arange(10) < rng.integers(1, 11, (3000, 2, 1)), 2, axis=1))


def test_there_are_46_book_features_and_each_is_finite_and_varies(market):
    values = compute_features(market)
    assert values.shape == (3000, 46) == (3000, len(BOOK.names))
    assert np.isfinite(values).all()
    assert (values.std(axis=0) > 1e-3).all()


def test_book_features_match_a_worked_example(tmp_path):
    records = [
        record(0, bids=((100, 6), (99, 4)), asks=((101, 2), (104, 8))),
        record(2000, action="T", side="B", price=101, size=2, flags=0),
        record(2000, bids=((100, 6), (99, 4)), asks=((104, 8),)),
    ]
    first, second = (
        dict(zip(BOOK.names, row, strict=True))
        for row in compute_features(leadline.read(write(tmp_path / "a", csv_text(records))))
    )
    expected = {
        "imbalance_1": 0.5,
        "imbalance_2": 0,
        "microprice_offset": np.log1p(0.25),
        "first_gap_skew": np.log(3),
        "mid_change": 0,
    }
    assert {name: first[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    depth = (4 + 7) / 2
    expected = {
        "spread": np.log(4),
        "order_flow_level_1": np.log1p(2 / depth),
        "order_flow_level_2": np.log1p(8 / depth),
        "signed_volume": np.log1p(2 / depth),
        "mid_change": np.log1p(1.5),
        "mid_change_mean_5": np.log1p(1.5) / 5,
        "time_since_event": np.log1p(2),
        "relative_spread": np.log(4 / 2.5),
        "mid_change_over_20": np.log1p(1.5),
        "log_tick_volatility": np.log((1.5**2 + 0.25) / 2) / 2,
    }
    assert {name: second[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_short_returns_reach_back_their_number_of_events(market):
    mids, values = market.mid / market.tick_size, compute_features(market)
    for lag in 2, 3, 5, 10, 20:
        change = mids - mids[np.maximum(np.arange(len(mids)) - lag, 0)]
        column = values[:, BOOK.names.index(f"mid_change_over_{lag}")]
        np.testing.assert_allclose(column, np.sign(change) * np.log1p(np.abs(change)), atol=1e-6)


def test_first_version_is_the_same_from_the_cache(market):
    first = features.standard_set("book", 1)
    np.testing.assert_array_equal(first.compute(features.precompute_features(market)), first.compute(market))


def test_mirroring_the_market_is_a_sign_flip(market):
    np.testing.assert_array_equal(compute_features(mirrored(market)), compute_features(market) * BOOK.signs)


def test_price_level_and_unit_of_size_do_not_matter(market):
    levels = market.values * [[1], [100], [1], [100]] + np.array([[500], [0], [500], [0]]) * (market.values != 0)
    scaled = replace(market, values=levels, tape=replace(market.tape, size=market.tape.size * 100))
    np.testing.assert_allclose(compute_features(scaled), compute_features(market), atol=1e-6)


def test_later_events_change_no_earlier_feature(market):
    before, after = (
        compute_features(market),
        compute_features(with_other_future(market, synthetic_market(3000, seed=5), 1700)),
    )
    np.testing.assert_array_equal(before[:1700], after[:1700])
    assert (before[1700] != after[1700]).any()


def test_nothing_crosses_a_segment_start(market):
    broken = compute_features(replace(market, segment_starts=np.array([0, 1200])))
    np.testing.assert_array_equal(broken[1200:], compute_features(cut(market, 1200, 3000)))


def test_chunked_equals_whole(market, monkeypatch):
    whole = compute_features(market)
    monkeypatch.setattr(features, "CHUNK_EVENTS", 7)
    np.testing.assert_array_equal(compute_features(market), whole)


def test_level_features_match_a_worked_example(tmp_path):
    books = [
        record(0, bids=((100.0, 2),), asks=((100.5, 6),)),
        record(1, bids=((100.25, 4), (99.5, 8)), asks=((101.0, 4),)),
    ]
    inputs = book_and_levels().compute(leadline.read(write(tmp_path / "data", dbn_bytes(books))))
    # The previous mid is 100.25, the tick 0.25, and the mean best queue 4.
    top, second = [np.log(4), 0, np.log(4), 2 * np.log(2)], [-np.log(4), -np.log(3), np.log(4), np.log(3)]
    np.testing.assert_allclose(inputs[1, len(BOOK) :], [*top, *second, *[0] * 32], atol=1e-6)


def test_mirroring_flips_only_the_signed_level_features():
    market = synthetic_market(9000)
    plain, mirror = (book_and_levels().compute(image) for image in (market, mirrored(market)))
    np.testing.assert_allclose(mirror, plain * book_and_levels().signs, atol=1e-5)
