"""From a DBN MBP-10 file to cached features, beside the vendor's client only decoding it, on one core.

    pip install databento
    python benchmarks/read_dbn.py [FILE --symbol NAME]

With no file it makes one of synthetic events.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from table import record

import leadline
from leadline.data.synthetic import synthetic_market, write_dbn

try:
    import databento
except ImportError:
    sys.exit("This benchmark compares with the vendor's client: pip install databento")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--symbol")
    parser.add_argument("--events", type=int, default=1_000_000)
    args = parser.parse_args()
    core = {min(os.sched_getaffinity(0))}
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), core)

    with tempfile.TemporaryDirectory() as scratch:
        path = args.file or Path(scratch, "synthetic.dbn.zst")
        if not args.file:
            write_dbn(synthetic_market(args.events), path)

        def ours():
            with tempfile.TemporaryDirectory(dir=scratch) as empty_cache:
                return leadline.read(path, symbol=args.symbol, settings={"cache.dir": empty_cache})

        def theirs():
            return databento.DBNStore.from_file(path).to_df()

        records, events = len(theirs()), len(ours())
        seconds = {ours: [], theirs: []}
        for _ in range(5):
            for run, own in seconds.items():
                start = time.perf_counter()
                run()
                own.append(time.perf_counter() - start)

    fast, slow = (records / statistics.median(own) / 1e6 for own in seconds.values())
    print(f"{path.name}: {records:,} records, {events:,} events; medians of five, one core")
    print(f"Leadline, to cached features      {fast:5.2f} M records/s")
    print(f"databento {databento.__version__}, to_df() only  {slow:5.2f} M records/s")
    record("read", fast)
    record("read", slow, "databento, decoding alone")


if __name__ == "__main__":
    main()
