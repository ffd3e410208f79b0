import pytest
from sample_data import TINY
from simulating import SPLIT

import leadline
from leadline.data.synthetic import synthetic_market, write_dbn


@pytest.fixture(scope="package")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "market.dbn.zst"
    write_dbn(synthetic_market(100_000), path)
    return path


@pytest.fixture(scope="package")
def market(file):
    return leadline.read(file)


@pytest.fixture(scope="package")
def run(market, tmp_path_factory):
    """The folder of a small finished run on `market`."""
    folder = tmp_path_factory.mktemp("run")
    leadline.train(market, folder, horizons=[30, 100], steps=150, device="cpu", settings=TINY | SPLIT)
    return folder


@pytest.fixture(scope="package")
def model(run):
    return leadline.load(run, device="cpu")
