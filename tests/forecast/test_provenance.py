"""A copy of the training data is known as seen, whatever its dates and its symbol."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sample_data import T0, cut, random_bars

import leadline
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market

OHLC = ["open", "high", "low", "close"]
REDATED = {
    "a year later": lambda ts: ts + 365 * DAY_NS,
    "an hour earlier": lambda ts: ts - DAY_NS // 24,
    "rounded to milliseconds and moved": lambda ts: ts // 10**6 * 10**6 + DAY_NS,
    "renumbered": lambda ts: ts[0] + 9 * DAY_NS + np.arange(len(ts)) * 10**9,
}


@pytest.fixture(scope="module")
def provenance(run):
    return leadline.load(run, device="cpu").provenance


@pytest.mark.parametrize("redate", REDATED.values(), ids=REDATED)
def test_copy_with_other_dates_is_seen_wherever_it_is_cut(market, provenance, redate):
    copy = replace(market, ts=redate(market.ts), instrument=replace(market.instrument, symbol="OTHER"))
    seen = provenance.seen_events(market)
    assert provenance.seen_events(copy) == seen == slice(0, 15_000)
    assert provenance.seen_events(cut(copy, 6000, 20_000)) == slice(0, 9000)
    assert provenance.seen_events(cut(copy, 2000, 5000)) == slice(0, 3000)
    assert provenance.seen_events(cut(copy, 15_000, 20_000)) == slice(0, 0)


def test_another_market_on_the_same_dates_is_not_seen(provenance):
    assert provenance.seen_events(synthetic_market(20_000, seed=1)) == slice(0, 0)


def test_run_without_passages_knows_a_whole_copy(market, provenance):
    older = replace(provenance, passages={}, validation_from=0, test_from=0)
    assert older.seen_events(replace(market, ts=market.ts + 365 * DAY_NS)) == slice(0, 15_000)


def test_bars_are_seen_after_they_were_adjusted_thinned_and_redated():
    frame = pd.DataFrame(random_bars(4000), columns=["minute", *OHLC, "volume"])
    frame["close_time"] = T0 + frame.pop("minute") * 60 * 10**9
    provenance = leadline.train(leadline.read(frame), model="logistic", device="cpu").provenance
    copy = frame.assign(close_time=frame["close_time"] + 400 * DAY_NS, **(frame[OHLC] * 0.9937).round(2))
    for changed in copy, copy.drop(columns="volume"), copy.sample(frac=0.9, random_state=0).sort_index():
        seen = provenance.seen_events(leadline.read(changed))
        assert seen == slice(0, (changed.index < provenance.test_from).sum())
    for seed in range(1, 6):
        other = frame.assign(**dict(zip(OHLC, np.array(random_bars(4000, seed))[:, 1:5].T, strict=True)))
        assert provenance.seen_events(leadline.read(other)) == slice(0, 0)
