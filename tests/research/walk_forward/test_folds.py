from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from planted import drifting_bars

from leadline.data.config import SplitConfig
from leadline.data.market import NANO, BookOutages, iso
from leadline.data.synthetic import synthetic_market
from leadline.features.labels import UNKNOWN
from leadline.features.sets import BARS, compute_features
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import prepare
from leadline.research.experiment import ResearchConfig, WalkConfig
from leadline.research.walk_forward.folds import first_test_event, make_folds
from leadline.runs.settings import build_config, duration_ns
from leadline.runtime.messages import LeadlineError

MARKET = drifting_bars(4000, 0)[0]


@settings(max_examples=150, deadline=None)
@given(
    seed=st.integers(0, 10**6),
    first=st.integers(1500, 3500),
    count=st.integers(1, 6),
    window=st.sampled_from(["rolling", "expanding"]),
    embargo=st.none() | st.integers(0, 300) | st.sampled_from(["0s", "1s", "10min"]),
    horizon=st.integers(1, 60) | st.sampled_from(["5s", "1min"]),
)
def test_no_training_label_overlaps_a_test_fold_or_its_embargo(seed, first, count, window, embargo, horizon):
    random = np.random.default_rng(seed)
    ts = MARKET.ts[0] + np.cumsum(random.integers(0, 4, len(MARKET))) * NANO  # some events share an instant
    market = replace(MARKET, ts=ts, segment_starts=np.unique([0, *random.integers(0, len(ts), 3)]))
    first = int(np.searchsorted(ts, ts[first]))
    folds = make_folds(ts, first, count, WalkConfig(window=window, embargo=embargo), learns=True)
    assert (len(folds), folds[0].test_start, folds[-1].stop) == (count, first, len(ts))
    assert all(one.stop == other.test_start for one, other in pairwise(folds))
    for fold in folds:
        events = fold.events_of(market)
        try:
            data = prepare(
                events,
                build_config(ForecastConfig, fold.split_settings(events, SplitConfig()), {"train.horizons": [horizon]}),
                BARS,
            )
        except LeadlineError:
            reject()
        labelled = fold.start + np.flatnonzero(data.labels[:, 0] != UNKNOWN)
        ends = ts[labelled + horizon] if isinstance(horizon, int) else ts[labelled] + duration_ns(horizon)
        assert ends.max() < ts[fold.embargo_start] <= ts[fold.test_start]
        if isinstance(embargo, str):
            assert ends.max() < ts[fold.test_start] - duration_ns(embargo)
        else:
            assert fold.test_start - fold.embargo_start >= (first // 100 if embargo is None else embargo)


def test_rolling_folds_keep_their_length_and_expanding_ones_their_start():
    rolling, expanding = (
        make_folds(MARKET.ts, 2000, 4, WalkConfig(window=name, embargo=10), learns=True)
        for name in ("rolling", "expanding")
    )
    assert [(fold.start, fold.embargo_start) for fold in rolling] == [(n, n + 1990) for n in (0, 500, 1000, 1500)]
    assert [(fold.start, fold.embargo_start) for fold in expanding] == [(0, n + 1990) for n in (0, 500, 1000, 1500)]


def test_testing_never_starts_on_events_that_a_study_saw():
    def first(learns=True, **named):
        values = {name.replace("__", "."): value for name, value in named.items()}
        config = build_config(ResearchConfig, values)
        return first_test_event(MARKET.ts, config.split, config.tuned, learns=learns)

    assert (first(), first(learns=False), first(split__test=0.1)) == (2000, 0, 3600)
    assert first(tuned__until=iso(MARKET.ts[3000])) == first(False, tuned__until=iso(MARKET.ts[3000])) == 3000
    with pytest.raises(LeadlineError, match="Start it later"):
        first(tuned__until=iso(MARKET.ts[3000]), split__test_from=iso(MARKET.ts[2999]))
    with pytest.raises(LeadlineError, match="goes on after that"):
        first(tuned__until="2030-01-01")


def test_window_keeps_its_trades_outages_segments_and_features():
    whole = synthetic_market(3000)
    whole = replace(
        whole,
        segment_starts=np.array([0, 1000, 1500, 2500]),
        outages=BookOutages(np.array([9, 1200]), np.array([1, 2])),
    )
    whole = whole.with_cached(compute_features(whole))
    part = whole.window(1000, 2500)
    assert (part.segment_starts.tolist(), part.outages.event.tolist(), part.outages.ts.tolist()) == (
        [0, 500],
        [200],
        [2],
    )
    assert np.array_equal(compute_features(replace(part)), whole.cached_features[1000:2500])
    assert np.array_equal(part.cached_features, whole.cached_features[1000:2500])
