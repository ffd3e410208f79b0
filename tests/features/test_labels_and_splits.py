from dataclasses import replace

import numpy as np
import pytest

from leadline import LeadlineError
from leadline.data.config import SplitConfig
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market
from leadline.features import labels as labelling
from leadline.features.labels import DOWN, FLAT, UNKNOWN, UP, Labeller
from leadline.features.splits import split_by_time
from leadline.forecast import passages


def market_of(bids, starts=(0,)):
    market = synthetic_market(len(bids))
    market.values[:, 0, 0], market.values[:, 2, 0] = bids, np.add(bids, 1)
    return replace(market, ts=np.arange(len(bids)) * 10, segment_starts=np.array(starts))


def test_label_compares_two_mids_and_nothing_between():
    labeller = Labeller(market_of([5, 9, 5, 4, 6]))
    assert labeller.labels(range(5), [1])[:, 0].tolist() == [UP, DOWN, DOWN, UP, UNKNOWN]
    assert labeller.labels(range(5), [2])[:, 0].tolist() == [FLAT, DOWN, UP, UNKNOWN, UNKNOWN]


@pytest.mark.parametrize("horizon", [2, "20ns", "15ns"])
def test_no_label_reaches_across_a_segment_or_a_cut(horizon):
    labels = Labeller(market_of(np.arange(9), starts=(0, 3)), cuts=[6]).labels(range(9), [horizon])[:, 0]
    assert labels.tolist() == [UP, UNKNOWN, UNKNOWN] * 3


def test_duration_ends_at_the_last_event_within_it():
    labeller = Labeller(replace(market_of([5, 6, 4, 9, 9]), ts=np.array([0, 3, 10, 11, 50])))
    assert labeller.labels(range(5), ["10ns"])[:, 0].tolist() == [DOWN, UP, UP, FLAT, UNKNOWN]
    assert labeller.span(range(2), "10ns") == 2


def test_late_label_starts_from_the_book_that_an_order_would_meet():
    labeller = Labeller(market_of([5, 6, 4, 4]))
    assert [labeller.labels(range(1), [1], latency)[:, 0][0] for latency in (0, 9, 10, 20, 30)] == [
        UP,
        UP,
        DOWN,
        FLAT,
        UNKNOWN,
    ]
    assert labeller.median_duration_ns(range(4), 2) == 20


def test_test_part_starts_where_asked():
    ts = np.arange(100) * DAY_NS
    assert split_by_time(ts, SplitConfig(test_from="1970-02-20")).cuts == (40, 50)
    with pytest.raises(LeadlineError, match="not within the data"):
        split_by_time(ts, SplitConfig(test_from="2020-01-01"))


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


def test_labels_and_passages_do_not_depend_on_the_chunks(monkeypatch):
    market = synthetic_market(5000)

    def both():
        late = Labeller(market, [3000]).labels(range(5000), [30, "200ms"], 50_000_000)
        return late.tolist(), passages.choose_passages(market, 4000)

    whole = both()
    for module in labelling, passages:
        monkeypatch.setattr(module, "_CHUNK_EVENTS", 77)
    assert whole[1] and both() == whole
