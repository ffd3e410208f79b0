"""Times reading DBN MBP-10 files into cached features, against the vendor's client only decoding them, on one core.

    pip install databento
    python benchmarks/read_dbn.py [FILE --symbol NAME]

With no file it makes one of synthetic events, and then 300 small ones. Last come daily files, on one core and on all.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from table import record

import leadline
from leadline.data.market import DAY_NS
from leadline.data.synthetic import synthetic_market, write_dbn
from leadline.runtime.messages import silenced

_SMALL_FILES, _SMALL_EVENTS = 300, 500
_DAY_EVENTS = 250_000
_CORES = os.sched_getaffinity(0)


def keep_to(cores):
    for thread in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)


def keep_to_one_core():
    keep_to({min(_CORES)})


def median_seconds(*works):
    """Times each five times, in turns, after one run that is not timed."""
    seconds = [[] for _ in works]
    for _ in range(6):
        for work, timings in zip(works, seconds, strict=True):
            start = time.perf_counter()
            work()
            timings.append(time.perf_counter() - start)
    return [statistics.median(timings[1:]) for timings in seconds]


def read_afresh(source, scratch, symbol=None):
    with tempfile.TemporaryDirectory(dir=scratch) as empty_cache, silenced():
        return leadline.read(source, symbol=symbol, settings={"cache.dir": empty_cache})


def write_days(folder, days, events):
    paths = [Path(folder, f"{day}.dbn.zst") for day in range(days)]
    for day, path in enumerate(paths):
        market = synthetic_market(events, seed=day)
        write_dbn(replace(market, ts=market.ts + day * DAY_NS), path)
    return paths


def compare_cores(scratch):
    paths = write_days(scratch, 4 * min(len(_CORES), 8), _DAY_EVENTS)
    records = read_afresh(paths, scratch).counts["records"]

    def read_on(cores):
        keep_to(cores)
        read_afresh(paths, scratch)

    one, every = (
        records / own / 1e6 for own in median_seconds(lambda: read_on({min(_CORES)}), lambda: read_on(_CORES))
    )
    print(f"{len(paths)} daily files: {one:.2f} M records/s on one core, and {every:.2f} on {len(_CORES)}")
    record("cores", every)
    record("cores", one, "on one core")


def main():
    import databento

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--symbol")
    parser.add_argument("--events", type=int, default=1_000_000)
    args = parser.parse_args()
    keep_to_one_core()
    warnings.filterwarnings("ignore", module="databento")  # printing them would slow it

    def decode(*paths):
        return sum(len(databento.DBNStore.from_file(path).to_df()) for path in paths)

    with tempfile.TemporaryDirectory() as scratch:
        path = args.file or Path(scratch, "synthetic.dbn.zst")
        if not args.file:
            write_dbn(synthetic_market(args.events), path)
        records = decode(path)
        seconds = median_seconds(lambda: read_afresh(path, scratch, args.symbol), lambda: decode(path))
        ours, theirs = (records / own / 1e6 for own in seconds)
        print(f"{path.name}: {records:,} records; medians of five, one core")
        print(f"Leadline, to cached features      {ours:5.2f} M records/s")
        print(f"databento {databento.__version__}, to_df() only  {theirs:5.2f} M records/s")
        record("read", ours)
        record("read", theirs, "databento, decoding alone")
        if args.file:
            return

        paths = write_days(scratch, _SMALL_FILES, _SMALL_EVENTS)
        seconds = median_seconds(lambda: read_afresh(paths, scratch), lambda: decode(*paths))
        ours, theirs = (1e3 * own / _SMALL_FILES for own in seconds)
        print(f"{_SMALL_FILES} files of {_SMALL_EVENTS} events: {ours:.1f} ms each, and {theirs:.1f} for to_df()")
        record("files", ours)
        record("files", theirs, "databento, decoding alone")
        compare_cores(scratch)


if __name__ == "__main__":
    main()
