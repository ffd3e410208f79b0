import pytest
from sample_data import TINY

import leadline
from leadline.data.synthetic import synthetic_market
from leadline.features.sets import BOOK
from leadline.forecast.config import ForecastConfig
from leadline.forecast.dataset import prepare


@pytest.fixture(scope="package")
def market():
    return synthetic_market(20_000)


@pytest.fixture(scope="package")
def run(market, tmp_path_factory):
    """The folder of a tiny finished run on `market`."""
    folder = tmp_path_factory.mktemp("run")
    leadline.train(market, folder, steps=40, device="cpu", settings=TINY)
    return folder


@pytest.fixture(scope="package")
def data(market):
    return prepare(market, ForecastConfig(), BOOK)


@pytest.fixture(scope="package")
def three_horizons(market):
    return prepare(market, ForecastConfig(train={"horizons": (5, 30, 100)}), BOOK)
