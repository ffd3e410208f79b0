"""What the tests of validation and tuning share."""

import json
import subprocess
import sys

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
    """The command in a process of its own, which writes to the file `log`."""
    with log.open("w") as file:
        return subprocess.Popen([sys.executable, "-m", "leadline", *map(str, arguments)], stdout=file, stderr=file)


def count_jobs(monkeypatch, stop_after=None):
    """Note each job that runs in this process. Ctrl-C comes in the one after `stop_after`."""
    from leadline.research import jobs

    seen, run = [], jobs._run

    def counted(view, job, device):
        if len(seen) == stop_after:
            monkeypatch.setattr(jobs, "_run", run)
            raise KeyboardInterrupt
        seen.append((view, job))
        return run(view, job, device)

    monkeypatch.setattr(jobs, "_run", counted)
    return seen
