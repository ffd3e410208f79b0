"""Ctrl-C, `kill -9` and a full disk leave nothing that reads as finished, and the work goes on to the same end."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
from itertools import count

import pytest
from planted import drifting_bars
from researching import AGENT, MOMENTUM, NETWORK, flags, start, write_bars
from servers import wait_for

from leadline.data.synthetic import synthetic_market, write_dbn

TRAINING = {name: own for name, own in NETWORK.items() if name.startswith(("train.", "model."))}
# The command, how to make it last, and the file that shows it to be under way
WORK = {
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


def filling_after(room):
    """An `fsync` that works so many times. After that, the end of what is new in a file is lost."""
    writes, safe = count(), {}

    def fsync(descriptor):
        found = os.fstat(descriptor)
        if next(writes) >= room:
            os.ftruncate(descriptor, max(found.st_size - 5, safe.get(found.st_ino, 0)))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        safe[found.st_ino] = found.st_size

    return fsync


@pytest.mark.parametrize("name", WORK)
def test_disk_that_fills_at_any_write(cli, file, tmp_path, monkeypatch, name):
    command = [*WORK[name][0], file, "-o"]
    assert cli(*command, tmp_path / "whole")[0] == 0
    for room in count():
        out = tmp_path / str(room)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling_after(room))
            status, _, error = cli(*command, out)
        if not status:
            break
        assert (status, "No space left" in error, str(out) in error) == (2, True, True), error
        assert cli("report", out)[0] == 2
        status, _, error = cli(*command, out, "--resume")
        assert status == 0, (room, error)
        assert result(out) == result(tmp_path / "whole")
    assert room > 5


@pytest.mark.parametrize(
    ("name", "sent"), [*((own, signal.SIGINT) for own in WORK), ("agent", signal.SIGKILL)]
)  # the others are killed in their own tests
def test_signal(cli, file, tmp_path, name, sent):
    command, longer, sign = WORK[name]
    command, out, log = [*command, *longer, file, "-o"], tmp_path / "stopped", tmp_path / "log"
    process = start(log, *command, out)
    wait_for((out / sign).exists)
    process.send_signal(sent)
    assert process.wait() == (130 if sent == signal.SIGINT else -sent)
    assert "Traceback" not in log.read_text()
    assert cli("report", out)[0] == 2
    status, _, notes = cli(*command, out, "--resume")
    assert (status, "Resuming" in notes or name == "tune") == (0, True), notes
    assert cli(*command, tmp_path / "whole")[0] == 0
    assert result(out) == result(tmp_path / "whole")


def with_files_under(size, *arguments):
    """The system then refuses the writes of native code and of SQLite too."""
    return subprocess.run(
        [sys.executable, "-m", "leadline", *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        capture_output=True,
        text=True,
    )


def test_study_whose_database_cannot_grow(cli, file, tmp_path):
    command = *WORK["tune"][0], file, "-o"
    assert cli(*command, tmp_path / "whole")[0] == 0
    done = with_files_under(60_000, *command, tmp_path / "full")
    assert (done.returncode, "Cannot use the database" in done.stderr) == (2, True), done.stderr
    assert cli(*command, tmp_path / "full", "--resume")[0] == 0
    assert result(tmp_path / "full") == result(tmp_path / "whole")


def test_prepare_that_is_stopped_leaves_no_entry(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("LEADLINE_CACHE_DIR", str(cache := tmp_path / "cache"))
    write_dbn(synthetic_market(200_000), path := tmp_path / "book.dbn.zst")

    def entries():
        return [own["events"] for own in json.loads(cli("cache", "--json")[1])["entries"] if own["events"]]

    done = with_files_under(10**6, "prepare", path)
    assert (done.returncode, "cannot write the converted data" in done.stderr, entries()) == (2, True, [])
    for sent in signal.SIGINT, signal.SIGKILL:
        process = start(tmp_path / "log", "prepare", path)
        wait_for(lambda: list(cache.glob("*.partial/ts")))
        process.send_signal(sent)
        assert (process.wait() != 0, entries()) == (True, [])
    assert cli("prepare", path)[0] == 0
    assert (entries(), list(cache.glob("*.partial"))) == ([200_000], [])
