from dataclasses import replace

import numpy as np
import pytest

import leadline
from leadline import LeadlineError
from leadline.forecast.config import ForecastConfig
from leadline.forecast.horizons import wanted_horizons

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


def horizons_of(market, **sections):
    return wanted_horizons(ForecastConfig(**sections), [(market, len(market))])


def snapshots(market, every):
    books = replace(market, ts=market.ts[::every], values=market.values[::every])
    return replace(books, tape=market.tape.window(0, 0))


def test_ladder_starts_lower_on_snapshots_and_higher_where_the_mid_seldom_moves(market):
    assert horizons_of(market) == (30, 100, 300, 1000, 6000)
    assert horizons_of(snapshots(market, 10)) == (3, 10, 30, 100, 300)
    busy = replace(market, ts=market.ts[0] + np.arange(200_000) * 10**6, values=market.values.repeat(10, 0))
    assert horizons_of(busy)[0] == 100


def test_shortest_horizon_outlasts_the_latency_if_the_data_is_long_enough(market):
    assert horizons_of(market, score={"latency": "1s"})[0] == 100
    assert horizons_of(market.window(0, 5000), score={"latency": "1s"})[0] == 30


def test_setting_fixes_the_first_rung(market):
    assert horizons_of(market, train={"shortest_horizon": 3}) == (3, 10, 30, 100, 300)
    with pytest.raises(LeadlineError, match=r"one of 1, 3, 10, .* give train\.horizons"):
        leadline.train(market, settings={"train.shortest_horizon": 7})


def test_folds_share_the_horizons_that_the_first_would_choose(market):
    values = np.concatenate([market.values[:5000], market.values[5000::3]])  # whose second half is busier
    changing = replace(market.window(0, len(values)), values=values, tape=market.tape.window(0, 0))
    walk = {"model": "logistic", "folds": 3, "settings": {"walk.window": "rolling"}, "taker_fee": 0}
    folds = leadline.validate(leadline.Market.of(changing), device="cpu", **walk)["folds"]
    assert horizons_of(changing.window(5000, 10_000))[0] < 30 and {min(map(int, fold["auc"])) for fold in folds} == {30}


@pytest.mark.parametrize(
    ("name", "shortest"), [("ashare/SYM2.parquet", 3), ("nbbo/BAC_2013-10-07_11.quotes.parquet", 300)]
)
def test_real_books_get_horizons_that_suit_them(real, name, shortest):
    assert horizons_of(leadline.read(real(name)))[0] == shortest
