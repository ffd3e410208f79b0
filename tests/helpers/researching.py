"""What the tests of validation and tuning share."""

import errno
import json
import os
import signal
import subprocess
import sys
from itertools import count

import numpy as np

FEES = {"costs.taker_fee": 0.01, "costs.maker_fee": 0.01, "costs.spread": 0, "costs.multiplier": 1, "risk.equity": 1e9}
MOMENTUM = FEES | {"strategy.name": "momentum"}
NETWORK = FEES | {"train.horizons": 3, "train.steps": 20, "model.width": 8, "model.cell": 8, "model.head": 8}
NETWORK |= {"train.lanes": 8}
AGENT = FEES | {"agent.algo": "dqn", "agent.steps": 30, "agent.width": 16, "agent.lanes": 8, "agent.validations": 1}
AGENT |= {"dqn.batch": 16, "dqn.capacity": 500, "agent.decide_every": 5}


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={value}")]


def write_bars(market, path):
    rows = np.column_stack([market.ts // 10**9, market.values])
    np.savetxt(path, rows, "%d", ",", header="time,open,high,low,close,volume", comments="")
    return path


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def start(log, *arguments):
    """Starts the command in a new process, which writes to the file `log`."""
    with log.open("w") as file:
        # As the installed script does. Under -m, a Ctrl-C inside any library's exec() changes how Python exits.
        command = [sys.executable, "-c", "from leadline.cli import main; main()", *map(str, arguments)]
        # A shell's background job ignores Ctrl-C, and its children would too.
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            return subprocess.Popen(command, stdout=file, stderr=file)
        finally:
            signal.signal(signal.SIGINT, before)


def count_jobs(monkeypatch, stop_after=None):
    """Returns a list that gains each job run in this process, with its events. Ctrl-C comes after `stop_after` jobs."""
    from leadline.research.walk_forward import jobs

    seen, run = [], jobs._train_and_trade

    def counted(market, job, device):
        if len(seen) == stop_after:
            monkeypatch.setattr(jobs, "_train_and_trade", run)
            raise KeyboardInterrupt
        seen.append((market, job))
        return run(market, job, device)

    monkeypatch.setattr(jobs, "_train_and_trade", counted)
    return seen


def fsync_failing_after(limit):
    """Returns an `fsync` that works `limit` times, and then loses the end of a file's unsynced bytes."""
    writes, synced_size = count(), {}

    def fsync(descriptor):
        stat = os.fstat(descriptor)
        if next(writes) >= limit:
            os.ftruncate(descriptor, max(stat.st_size - 5, synced_size.get(stat.st_ino, 0)))
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        synced_size[stat.st_ino] = stat.st_size

    return fsync
