import os
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined, so set before any import of one


def pytest_addoption(parser):
    parser.addoption("--mangles", type=int, default=100, help="how many damaged copies of each format to read")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["LEADLINE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("LEADLINE_CACHE_SIZE", None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def real():
    """Find a vendor file under LEADLINE_TEST_DATA, or skip. Their licences keep them out of the repository."""

    def find(name):
        root = os.environ.get("LEADLINE_TEST_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"LEADLINE_TEST_DATA has no {name}")
        return Path(root) / name

    return find


@pytest.fixture
def cli(capsys):
    """Run the command in this process. Returns its exit status, stdout and stderr."""
    from leadline.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([str(argument) for argument in arguments])
        return stopped.value.code, *capsys.readouterr()

    return run
