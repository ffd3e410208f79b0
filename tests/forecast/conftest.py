import pytest
from made_up import TINY

import leadline
from leadline.data.synthetic import synthetic_market


@pytest.fixture(scope="package")
def market():
    return synthetic_market(20_000)


@pytest.fixture(scope="package")
def run(market, tmp_path_factory):
    """The folder of a tiny finished run on `market`."""
    folder = tmp_path_factory.mktemp("run")
    leadline.train(market, folder, steps=40, device="cpu", settings=TINY)
    return folder
