"""Time and private memory of `prepare` and `train` as the data grows, on synthetic daily files. Linux only.

    python benchmarks/scale.py [--days 2,20] [--device cpu]

A day has a million events, and training makes 50 updates a day. Private memory is the peak of RssAnon, which leaves
out the mapped cache: the system may drop those pages at any time.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from table import record

from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.runtime.threads import core_count


def write_day(day, path):
    market = synthetic_market(1_000_000, seed=day)
    write_dbn(replace(market, ts=market.ts + day * DAY_NS), path)


def measure(*arguments):
    start, peak_kb = time.perf_counter(), 0
    command = [sys.executable, "-m", "leadline", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        while process.poll() is None:
            if match := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak_kb = max(peak_kb, int(match[1]))
            time.sleep(0.01)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, peak_kb * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", default="2,20")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--commands", default="prepare,train", help="of prepare, table and train")
    parser.add_argument("--whole", action="store_true", help="train for as long as the default settings do")
    args = parser.parse_args()
    sizes = [int(days) for days in args.days.split(",")]

    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{day}.dbn.zst") for day in range(max(sizes))]
        with ProcessPoolExecutor(min(core_count(), 16)) as pool:
            list(pool.map(write_day, range(len(files)), files))
        print("M events  command  seconds  seconds per M  private GB")
        for days in sizes:
            shared = [*files[:days], "--set", f"cache.dir={scratch}/cache"]
            training = ["-o", f"{scratch}/run", "--force", "--device", args.device]
            training += [] if args.whole else ["--steps", 50 * days]
            commands = {"prepare": [], "table": ["-o", f"{scratch}/table.parquet", "--force"], "train": training}
            for command, flags in ((name, commands[name]) for name in args.commands.split(",")):
                seconds, peak = measure(command, *shared, *flags)
                print(f"{days:8}  {command:7}  {seconds:7.1f}  {seconds / days:13.2f}  {peak:10.2f}", flush=True)
            if args.whole:
                done = json.loads(Path(scratch, "run", "metrics.json").read_text())["training"]
                rate = done["updates"] * done["plan"]["lanes"] * done["plan"]["window"] / seconds / 1e6
                record("whole", rate)
                print(f"{done['updates']:,} updates: {rate:.2f} M events trained a second, over the whole command")


if __name__ == "__main__":
    main()
