"""Times reading a DBN MBP-10 file into cached features, against the vendor's client only decoding it, on one core.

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
            for run, timings in seconds.items():
                start = time.perf_counter()
                run()
                timings.append(time.perf_counter() - start)

    our_rate, their_rate = (records / statistics.median(timings) / 1e6 for timings in seconds.values())
    print(f"{path.name}: {records:,} records, {events:,} events; medians of five, one core")
    print(f"Leadline, to cached features      {our_rate:5.2f} M records/s")
    print(f"databento {databento.__version__}, to_df() only  {their_rate:5.2f} M records/s")
    record("read", our_rate)
    record("read", their_rate, "databento, decoding alone")


if __name__ == "__main__":
    main()
