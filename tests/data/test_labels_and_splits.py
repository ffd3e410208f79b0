from dataclasses import replace

import numpy as np
import pytest

from leadline.data.config import SplitConfig
from leadline.data.labels import DOWN, FLAT, UNKNOWN, UP, Labeller
from leadline.data.market import DAY_NS
from leadline.data.splits import split_by_time
from leadline.data.synthetic import synthetic_market


def market_of(bids, starts=(0,)):
    market = synthetic_market(len(bids))
    market.levels[:, 0, 0], market.levels[:, 2, 0] = bids, np.add(bids, 1)
    return replace(market, ts=np.arange(len(bids)) * 10, segment_starts=np.array(starts))


def test_label_compares_two_mids_and_nothing_between():
    labels = Labeller(market_of([5, 9, 5, 4, 6])).labels([1, 2], slice(0, 5))
    assert labels.T.tolist() == [[UP, DOWN, DOWN, UP, UNKNOWN], [FLAT, DOWN, UP, UNKNOWN, UNKNOWN]]


def test_no_label_reaches_across_a_segment_or_a_cut():
    labels = Labeller(market_of(np.arange(9), starts=(0, 3)), cuts=[6]).labels([2], slice(0, 9))
    assert labels[:, 0].tolist() == [UP, UNKNOWN, UNKNOWN] * 3


def test_late_label_starts_from_the_book_that_an_order_would_meet():
    labeller, first = Labeller(market_of([5, 6, 4, 4])), np.array([0])
    assert [labeller.at(first, 1, latency)[0] for latency in (0, 9, 10, 20, 30)] == [UP, UP, DOWN, FLAT, UNKNOWN]
    assert labeller.median_duration_ns(np.arange(4), 2) == 20


@pytest.mark.parametrize(
    ("ts", "cuts"),
    [
        (np.arange(100), (60, 75)),
        (np.arange(100) // 7, (56, 70)),
        (np.arange(100) // 20 * DAY_NS + np.arange(100), (60, 80)),
        (np.arange(100) // 50 * DAY_NS + np.arange(100), (60, 75)),
        (np.minimum(np.arange(100), 4) * DAY_NS + np.arange(100), (60, 75)),
    ],
    ids=["by events", "ties stay together", "five days", "two days", "one day holds nearly all"],
)
def test_splits_follow_time(ts, cuts):
    assert split_by_time(ts, SplitConfig()).cuts == cuts
