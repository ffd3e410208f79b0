"""No command harms its inputs or other people's files, and --force loses nothing until the new result is whole."""

import os
import shutil
import signal
from itertools import count
from pathlib import Path
from unittest import mock

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from planted import drifting_bars
from researching import AGENT, FEES, MOMENTUM, NETWORK, flags, fsync_failing_after, start, write_bars
from servers import wait_for

import leadline
from leadline import LeadlineError, LeadlineWarning
from leadline.data.synthetic import synthetic_market, write_dbn

TRAINING = {name: value for name, value in NETWORK.items() if name.startswith(("train.", "model."))}
# Each command that writes a folder, and a setting that changes its result
COMMANDS = {
    "train": (["train", "--device", "cpu", *flags(TRAINING)], "train.seed=1"),
    "agent": (["agent", "train", "--device", "cpu", *flags(AGENT)], "agent.seed=1"),
    "backtest": (["backtest", *flags(MOMENTUM)], "strategy.lookback=7"),
    "validate": (["validate", "--folds", 2, *flags(MOMENTUM)], "strategy.lookback=7"),
    "tune": (["tune", "--trials", 2, "--folds", 1, *flags(MOMENTUM)], "strategy.lookback=7"),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_bars(drifting_bars(2000, 0.1)[0], tmp_path_factory.mktemp("bars") / "bars.csv")


@pytest.fixture(scope="module")
def run(file, tmp_path_factory):
    leadline.train(leadline.read(file), folder := tmp_path_factory.mktemp("run"), device="cpu", settings=TRAINING)
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("name", ["predict", "log"])
@pytest.mark.parametrize("given", ["by name", "by its folder", "by a link", "not at all"])
def test_table_of_the_users_is_never_replaced(cli, file, run, tmp_path, name, given):
    (data := tmp_path / "data").mkdir()
    pd.read_csv(file).to_parquet(table := data / "bars.parquet")
    (tmp_path / "link.parquet").symlink_to(table)
    source = {"by name": table, "by its folder": data, "by a link": tmp_path / "link.parquet", "not at all": file}
    command = ["predict", run] if name == "predict" else ["agent", "log", *flags(MOMENTUM)]
    before = table.read_bytes()
    status, _, error = cli(*command, source[given], "-o", table, "--force")
    assert (status, table.read_bytes() == before) == (2, True)
    assert "one of the files to read" in error or "Leadline did not write this file" in error
    for force in [], ["--force"]:  # its own may be
        assert cli(*command, file, "-o", tmp_path / "own.parquet", *force)[0] == 0


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("foreign", ["config.toml", "metrics.json", "manifest.json", "report.html"])
def test_other_programs_file_with_a_runs_name_is_never_replaced(cli, file, tmp_path, name, foreign):
    (tmp_path / foreign).write_text("mine = 1\n")
    status, _, error = cli(*COMMANDS[name][0], file, "-o", tmp_path, "--force")
    assert (status, "Leadline did not write this file" in error) == (2, True)
    assert list(contents(tmp_path).values()) == [b"mine = 1\n"]


def test_runs_own_settings_are_not_replaced_while_they_are_an_input(cli, file, run, tmp_path):
    shutil.copytree(run, out := tmp_path / "run")
    status, _, error = cli("train", file, "-o", out, "--config", out / "config.toml", "--force")
    assert (status, "one of the files to read" in error, contents(out) == contents(run)) == (2, True, True)


def test_report_does_not_replace_another_page(cli, run, tmp_path):
    (page := tmp_path / "index.html").write_text("<!doctype html><p>mine")
    for command in ("report", run), ("compare", run, shutil.copytree(run, tmp_path / "copy")):
        assert (cli(*command, "-o", page)[0], page.read_text()) == (2, "<!doctype html><p>mine")
        assert [cli(*command, "-o", tmp_path / "own.html")[0] for _ in range(2)] == [0, 0]


def test_only_leadlines_own_partial_files_are_removed(cli, file, tmp_path):
    names = ".thesis.docx.partial", ".data.csv.123.partial", "notes.txt", ".metrics.json.123.partial"
    for name in names:
        (tmp_path / name).write_text("half")
    assert cli(*COMMANDS["backtest"][0], file, "-o", tmp_path)[0] == 0
    assert [(tmp_path / name).exists() for name in names] == [True, True, True, False]


@pytest.mark.parametrize("name", COMMANDS)
def test_force_keeps_the_old_result_if_the_disk_fills_at_any_write(cli, file, tmp_path, monkeypatch, name):
    command, change = [*COMMANDS[name][0], file, "-o", out := tmp_path / "out"], COMMANDS[name][1]
    assert cli(*command)[0] == 0
    old = contents(out)
    for limit in count():
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_failing_after(limit))
            status, _, error = cli(*command, "--set", change, "--force")
        if not status:
            break
        assert "No space left" in error
        assert {path: content for path, content in contents(out).items() if path in old} == old
    new = contents(out)
    assert (limit > 3, new.keys(), new != old) == (True, old.keys(), True)
    assert cli("report", out)[0] == 0


def test_replacement_that_was_stopped_while_moving_in_is_completed(cli, file, run, tmp_path, monkeypatch):
    shutil.copytree(run, out := tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", mock.Mock(side_effect=KeyboardInterrupt))
        assert cli(*COMMANDS["train"][0], file, "-o", out, "--seed", 5, "--force")[0] == 130
    assert leadline.load(out, device="cpu").run.config.train.seed == 5


@pytest.mark.parametrize("command", ["prepare", "inspect"])
def test_sigterm_leaves_no_temporary_files(tmp_path, monkeypatch, command):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(scratch))
    write_dbn(synthetic_market(200_000), path := tmp_path / "book.dbn.zst")
    process = start(tmp_path / "log", command, path, "--set", f"cache.enabled={command == 'prepare'}")
    wait_for(lambda: list(scratch.glob("*/ts")))
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM
    assert [path.name for path in scratch.iterdir() if path.name != "locks"] == []
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_read_only_cache_gives_what_it_has(file, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(tmp_path))
    market = leadline.read(file)

    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:  # permissions do not stop root
        patch.setattr("leadline.data.cache.tempfile.TemporaryFile", refuse)
        patch.setattr("leadline.data.reading.convert", refuse)
        assert leadline.read(file).ts.tolist() == market.ts.tolist()
    monkeypatch.setattr("leadline.data.cache.Cache._lock", refuse)
    with pytest.warns(LeadlineWarning, match="converted anew"):
        assert len(leadline.read(file, max_events=50)) == 50


@pytest.mark.parametrize("name", ["model", "checkpoint"])
def test_one_changed_bit_of_the_weights_is_noticed(cli, file, run, tmp_path, name):
    shutil.copytree(run, out := tmp_path / "run")
    content = bytearray((path := out / f"{name}.safetensors").read_bytes())
    content[-200] ^= 1
    path.write_bytes(content)
    if name == "checkpoint":
        (out / "metrics.json").unlink()
    status, _, error = cli(*(("evaluate", out, file) if name == "model" else ("train", file, "-o", out, "--resume")))
    assert (status, f"{path}: missing or damaged" in error, "checksum" in error) == (2, True, True)


def test_forecast_that_is_not_finite_is_an_error(file, run):
    market, model = leadline.read(file), leadline.load(run, device="cpu")
    model.run.model.baselines.weight[0, 0, 0] = float("nan")
    for use in model.predict, model.evaluate, lambda market: leadline.backtest(market, model, settings=FEES):
        with pytest.raises(LeadlineError, match="not finite"):
            use(market)
    with pytest.raises(LeadlineError, match="not finite"):
        model.stream().warm_up(market)
    with pytest.raises(LeadlineError, match="not finite"):
        model.stream().step_bar(int(market.ts[0]), 100, 101, 99, 100, 5)
    with pytest.raises(LeadlineError, match="not finite"):
        model.stream_batch(2)


def test_stored_run_without_a_checksum_is_refused_if_a_weight_is_not_finite(tmp_path):
    shutil.copytree(Path(__file__).parent / "fixtures/format-1/forecaster", out := tmp_path / "run")
    path = out / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-400] + b"\xff" * 400)
    with pytest.raises(LeadlineError, match=r"model\.safetensors: missing or damaged.*not finite"):
        leadline.load(out, device="cpu")


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "tensorboard"])
def test_file_that_was_put_into_a_run_is_never_replaced(cli, file, run, tmp_path, name):
    shutil.copytree(run, out := tmp_path / "run")
    (out / name).write_text("mine")
    before = contents(out)
    assert (cli(*COMMANDS["train"][0], file, "-o", out, "--force")[0], contents(out) == before) == (2, True)


def test_table_with_the_columns_of_a_result_is_not_taken_for_one(cli, file, run, tmp_path):
    pq.write_table(pa.table({"ts": [1], "equity": [2.0], "position": [3]}), path := tmp_path / "mine.parquet")
    assert (cli("predict", run, file, "-o", path, "--force")[0], len(pq.read_table(path))) == (2, 1)


def test_input_that_a_glob_names_is_not_replaced(cli, file, tmp_path):
    assert cli(*COMMANDS["backtest"][0], file, "-o", tmp_path)[0] == 0
    status, _, error = cli("backtest", file, "--positions", tmp_path / "equ*", "-o", tmp_path, "--force")
    assert (status, "one of the files to read" in error) == (2, True)
