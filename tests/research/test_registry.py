import json
import os
import shutil
import sqlite3
import subprocess
import sys
import warnings
import zipfile

import pytest
from researching import AGENT, MOMENTUM, read_metrics
from servers import PASSWORD

import leadline
from leadline.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::leadline.LeadlineWarning")


@pytest.fixture(scope="module")
def runs(bars_file, tmp_path_factory):
    root, market = tmp_path_factory.mktemp("runs"), leadline.read(bars_file)
    with warnings.catch_warnings(action="ignore"):
        for name, horizon in ("first", 3), ("second", 5):
            leadline.train(market, root / name, model="logistic", horizons=[horizon], device="cpu")
        leadline.train_agent(market, root / "agent", run=root / "first", device="cpu", settings=AGENT)
    return root


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("LEADLINE_REGISTRY", request.getfixturevalue("postgres"))
    return os.environ["LEADLINE_REGISTRY"]


def test_versions_and_aliases_give_back_the_same_runs(
    cli, runs, bars, bars_file, location, tmp_path, monkeypatch, caplog
):
    def models(*arguments):
        status, out, error = cli("models", *arguments)
        assert (status, PASSWORD in out + error) == (0, False), error
        return out

    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    caplog.set_level("DEBUG")
    assert "0 versions" in models("list")
    shutil.copytree(runs / "first", copy := tmp_path / "es")
    assert "now models:/es/1" in models("register", copy, "--alias", "champion")
    shutil.rmtree(copy)
    assert "already models:/es/1" in models("register", runs / "first", "--name", "es")
    assert "now models:/es/2" in models("register", runs / "second", "--name", "es")
    models("register", runs / "agent")
    assert leadline.load("models:/es@champion").predict(bars) == leadline.load(runs / "first").predict(bars)
    assert "is version 2, and was 1" in models("promote", "es", 2)
    assert [
        leadline.load(f"models:/es{suffix}", registry=location).horizons for suffix in ("@champion", "/1", "/latest")
    ] == [
        (5,),
        (3,),
        (5,),
    ]

    first, second = json.loads(models("list", "es", "--json"))["versions"]
    trained_on = json.loads((runs / "first" / "manifest.json").read_text())["data"]
    assert (first["aliases"], second["aliases"], first["config"]["train.horizons"]) == ([], ["champion"], [3])
    assert first["metrics"]["auc"] == read_metrics(runs / "first")["auc"]
    assert first["data"]["events_sha256"] == trained_on["events_sha256"]
    assert first["data"]["files"] == [{"name": "bars.csv", "sha256": trained_on["files"][0]["sha256"]}]
    assert all(text in models("list") for text in ("(logistic 0.", "(buy and hold"))

    models("pull", "models:/agent/1", "-o", pulled := tmp_path / "pulled")
    for file in RunFolder(runs / "agent").files("agent"):
        if file.exists() and file.name != "checkpoint.safetensors":
            assert (pulled / file.relative_to(runs / "agent")).read_bytes() == file.read_bytes()
    assert "already holds a run" in cli("models", "pull", "agent/1", "-o", pulled)[2]
    assert (
        leadline.backtest(leadline.read(bars_file), "models:/agent/1").metrics["net_pnl"]
        == read_metrics(pulled)["net_pnl"]
    )
    assert json.loads(cli("evaluate", "models:/es@champion", bars_file, "--json")[1])["horizons"] == [5]
    if location.startswith("postgresql"):
        assert leadline.tune(bars, trials=2, storage=location, name="beside", settings=MOMENTUM)["complete"] == 2

    for command, message in [
        ("promote es 3", "has no version 3. It has: 1, 2."),
        ("promote es 1 --alias latest", "neither a version nor latest"),
        ("promote nq 1", "no model named 'nq'. It has: agent, es."),
        ("pull es@old -o x", "has no alias old. It has: champion."),
        ("pull es -o x", "write it as models:/NAME@ALIAS"),
        (f"register {runs}/first --name a'b", "A model's name is"),
        (f"register {runs}", "no run here"),
    ]:
        status, _, error = cli("models", *command.split())
        assert (status, message in error) == (2, True), error
    assert PASSWORD not in caplog.text
    assert not list((tmp_path / "empty").iterdir())


def test_damaged_files_are_refused_until_the_run_is_registered_again(cli, runs):
    cli("models", "register", runs / "first")
    with sqlite3.connect(os.environ["LEADLINE_REGISTRY"]) as connection:
        connection.execute("UPDATE leadline_bundles SET content = x'00'")
    with pytest.raises(leadline.LeadlineError, match="missing or damaged"):
        leadline.load("models:/first/1")
    cli("models", "register", runs / "first")
    assert leadline.load("models:/first/1").horizons == (3,)


def test_missing_or_foreign_registry_is_an_error_and_is_left_alone(cli, runs, tmp_path):
    with pytest.raises(leadline.LeadlineError, match="no model is registered here"):
        leadline.load("models:/es@champion")
    assert not list(tmp_path.iterdir())
    (text := tmp_path / "notes.txt").write_text("not a database" * 20)
    assert "file is not a database" in cli("models", "register", runs / "first", "--registry", text)[2]
    assert text.read_text() == "not a database" * 20


def test_bundle_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("../config.toml", "")
    with pytest.raises(leadline.LeadlineError, match="no file of a run"):
        RunFolder(tmp_path / "run").unzip((tmp_path / "bundle.zip").read_bytes())
    assert not (tmp_path / "config.toml").exists()


def test_registry_opens_no_connection_and_mlflow_itself_reads_it(runs):
    script = f"""
import os, sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        os._exit(7)
sys.addaudithook(refuse)
import leadline.cli
try:
    leadline.cli.main(["models", "register", "{runs}/first", "--alias", "best"])
finally:
    import mlflow
    url = "sqlite:///" + os.environ["LEADLINE_REGISTRY"]
    client = mlflow.MlflowClient(url, url)
    best = client.get_model_version_by_alias("first", "best")
    client.set_model_version_tag("first", "1", "data.source", "added with MLflow")
    leadline.load("models:/first@best", device="cpu")
    print(os.environ["MLFLOW_DISABLE_TELEMETRY"], best.tags["kind"])
"""
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("MLFLOW", "PYTEST")) and name != "CI"
    }
    done = subprocess.run([sys.executable, "-c", script], env=plain, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()[-1], done.stderr) == (0, "true forecaster", "")
