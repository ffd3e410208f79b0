"""Ctrl-C, `kill -9` and a full disk leave nothing that reads as finished, and resuming gives the same result."""

import json
import os
import resource
import signal
import subprocess
import sys
from itertools import count

import pytest
from planted import drifting_bars
from researching import AGENT, MOMENTUM, NETWORK, flags, fsync_failing_after, start, write_bars
from servers import wait_for

from leadline.data.synthetic import synthetic_market, write_dbn

TRAINING = {name: value for name, value in NETWORK.items() if name.startswith(("train.", "model."))}
# The command, the flags that make it run longer, and the file that shows that it is under way
COMMANDS = {
    "train": (["train", "--device", "cpu", *flags(TRAINING)], ["--steps", 100], "checkpoint.safetensors"),
    "agent": (
        ["agent", "train", "--device", "cpu", *flags(AGENT)],
        ["--steps", 100, "--set", "agent.validations=5"],
        "checkpoint.safetensors",
    ),
    "tune": (["tune", "--trials", 2, "--folds", 1, *flags(MOMENTUM)], ["--trials", 12], "study.db"),
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_bars(drifting_bars(2000, 0.1)[0], tmp_path_factory.mktemp("bars") / "bars.csv")


def result(folder):
    return (folder / "metrics.json").read_bytes()


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_run_resumes_after_the_disk_fills_at_any_write(cli, file, tmp_path, monkeypatch, name):
    command = [*COMMANDS[name][0], file, "-o"]
    assert cli(*command, tmp_path / "whole")[0] == 0
    for limit in count():
        out = tmp_path / str(limit)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync_failing_after(limit))
            status, _, error = cli(*command, out)
        if not status:
            break
        assert (status, "No space left" in error, str(out) in error) == (2, True, True), error
        assert cli("report", out)[0] == 2
        status, _, error = cli(*command, out, "--resume")
        assert status == 0, (limit, error)
        assert result(out) == result(tmp_path / "whole")
    assert limit > 5


@pytest.mark.parametrize(
    ("name", "sent"), [*((name, signal.SIGINT) for name in COMMANDS), ("agent", signal.SIGKILL)]
)  # the others are killed in their own tests
def test_run_resumes_after_an_interrupt_or_a_kill(cli, file, tmp_path, name, sent):
    command, longer, marker = COMMANDS[name]
    command, out, log = [*command, *longer, file, "-o"], tmp_path / "stopped", tmp_path / "log"
    process = start(log, *command, out)
    wait_for((out / marker).exists)
    process.send_signal(sent)
    assert process.wait() == (130 if sent == signal.SIGINT else -sent)
    assert "Traceback" not in log.read_text()
    assert cli("report", out)[0] == 2
    status, _, notes = cli(*command, out, "--resume")
    assert (status, "Resuming" in notes or name == "tune") == (0, True), notes
    assert cli(*command, tmp_path / "whole")[0] == 0
    assert result(out) == result(tmp_path / "whole")


def run_with_file_size_limit(size, *arguments):
    """Runs a command under the system's limit, which also fails the writes of native code and of SQLite."""
    return subprocess.run(
        [sys.executable, "-m", "leadline", *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        capture_output=True,
        text=True,
    )


def test_study_resumes_after_its_database_cannot_grow(cli, file, tmp_path):
    command = *COMMANDS["tune"][0], file, "-o"
    assert cli(*command, tmp_path / "whole")[0] == 0
    done = run_with_file_size_limit(60_000, *command, tmp_path / "full")
    assert (done.returncode, "Cannot use the database" in done.stderr) == (2, True), done.stderr
    assert cli(*command, tmp_path / "full", "--resume")[0] == 0
    assert result(tmp_path / "full") == result(tmp_path / "whole")


def test_prepare_that_is_stopped_leaves_no_entry(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(cache := tmp_path / "cache"))
    write_dbn(synthetic_market(200_000), path := tmp_path / "book.dbn.zst")

    def entries():
        return [entry["events"] for entry in json.loads(cli("cache", "--json")[1])["entries"] if entry["events"]]

    done = run_with_file_size_limit(10**6, "prepare", path)
    assert (done.returncode, "cannot write the converted data" in done.stderr, entries()) == (2, True, [])
    for sent in signal.SIGINT, signal.SIGKILL:
        process = start(tmp_path / "log", "prepare", path)
        wait_for(lambda: list(cache.glob("*.partial/ts")))
        process.send_signal(sent)
        assert (process.wait() != 0, entries()) == (True, [])
    assert cli("prepare", path)[0] == 0
    assert (entries(), list(cache.glob("*.partial"))) == ([200_000], [])
