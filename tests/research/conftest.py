import importlib.util
import shutil
import tempfile
from pathlib import Path

import pytest
from planted import drifting_bars
from researching import write_bars
from servers import Postgres, RayCluster, postgres_programs


@pytest.fixture(autouse=True)
def private_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("LEADLINE_REGISTRY", str(tmp_path / "registry.db"))


@pytest.fixture(scope="session")
def bars():
    return drifting_bars(6000, 0.08)[0]


@pytest.fixture(scope="session")
def bars_file(bars, tmp_path_factory):
    return write_bars(bars, tmp_path_factory.mktemp("bars") / "bars.csv")


@pytest.fixture(scope="session")
def postgres_server():
    if not (programs := postgres_programs()):
        pytest.skip("Debian's PostgreSQL server is not installed: apt-get install postgresql")
    server = Postgres(programs, Path(tempfile.mkdtemp(prefix="postgres-")))
    yield server
    server.stop()
    shutil.rmtree(server.folder)


@pytest.fixture
def postgres(postgres_server):
    """Returns the URL of a new database, with its password."""
    return postgres_server.new_database()


@pytest.fixture
def cluster(monkeypatch):
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    home = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))  # its sockets need a short path
    for name, value in RayCluster.private_variables(home).items():
        monkeypatch.setenv(name, value)
    started = RayCluster(home)
    yield started
    started.stop()
    shutil.rmtree(home, ignore_errors=True)
