"""Forecast from Databento MBP-10 or MBP-1 records, one at a time, as its live client delivers them.

    leadline demo
    python examples/live_databento.py runs/demo runs/demo/synthetic.mbp-10.dbn.zst

The file stands in for the connection. With Databento's own package and a key, the last lines become:

    client = databento.Live()
    client.subscribe(dataset="GLBX.MDP3", schema="mbp-10", symbols="ESH4")
    client.add_callback(listener.on_record)
    client.start()
    client.block_for_close()
"""

import argparse
import sys
from pathlib import Path

import databento_dbn as dbn
import numpy as np
import zstandard

import leadline


class Listener:
    """Gathers one book's records into updates, by the rules that Leadline reads files with."""

    def __init__(self, live, on_forecast, instrument_id=None, publisher_id=None):
        """Without ids, it follows the first book that it sees."""
        self.live, self.on_forecast, self.ids = live, on_forecast, (instrument_id, publisher_id)
        self.book = np.zeros((4, 10))  # bid prices, bid sizes, ask prices, ask sizes
        self.p_up = np.zeros(len(live.horizons), np.float32)
        self.bought = self.sold = self.trades = 0
        self.pending = None  # the latest record of an update that may not be over

    def on_record(self, record):
        if isinstance(record, dbn.Metadata) and record.schema not in (dbn.Schema.MBP_10, dbn.Schema.MBP_1):
            sys.exit(f"This example reads the schemas mbp-10 and mbp-1, not {record.schema}.")
        if not isinstance(record, dbn.MBP10Msg | dbn.MBP1Msg):
            return  # heartbeats, symbol mappings and so on
        ids = record.instrument_id, record.publisher_id
        if any(wanted not in (None, actual) for wanted, actual in zip(self.ids, ids, strict=True)):
            return
        self.ids = ids
        if self.pending and ends_before(self.pending, record):
            self.finish_update()
        self.pending = record

        if record.action == dbn.Action.CLEAR or record.flags & dbn.F_MAYBE_BAD_BOOK:
            self.live.reset()
            self.pending, self.bought, self.sold, self.trades = None, 0, 0, 0
        elif record.action == dbn.Action.TRADE:
            self.bought += record.size * (record.side == dbn.Side.BID)
            self.sold += record.size * (record.side == dbn.Side.ASK)
            self.trades += record.size > 0
        elif record.flags & dbn.F_LAST and record.action != dbn.Action.FILL:
            self.finish_update()

    def finish_update(self):
        record = self.pending
        for index, level in enumerate(record.levels):  # an absent level has size 0, and its price is ignored
            self.book[:, index] = level.bid_px / 1e9, level.bid_sz, level.ask_px / 1e9, level.ask_sz
        self.live.step(record.ts_recv, *self.book, self.bought, self.sold, self.trades, out=self.p_up)
        self.pending, self.bought, self.sold, self.trades = None, 0, 0, 0
        if self.live.status in ("first", "new"):
            self.on_forecast(record.ts_recv, self.p_up)


def ends_before(pending, record):
    """A trade shows the book from before it, so it waits for the next record, which usually brings the change."""
    if pending.action in (dbn.Action.TRADE, dbn.Action.FILL):
        return pending.flags & dbn.F_LAST and pending.sequence != record.sequence
    return pending.ts_recv != record.ts_recv


def records_of(path):
    decoder = dbn.DBNDecoder()
    with zstandard.open(path) if path.suffix == ".zst" else path.open("rb") as file:
        while chunk := file.read(1 << 16):
            decoder.write(chunk)
            yield from decoder.decode()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--instrument-id", type=int)
    parser.add_argument("--publisher-id", type=int)
    parser.add_argument("--tick-size", type=float, help="for another instrument than the run's")
    parser.add_argument("--every", type=float, default=60, help="seconds between printed forecasts")
    args = parser.parse_args()

    live, printed_at = leadline.load(args.run, device="cpu").stream(tick_size=args.tick_size), 0
    print(f"{'p_up at the horizons':29}", *(f"{horizon:>6}" for horizon in live.horizons))

    def show(ts, p_up):
        nonlocal printed_at
        if ts - printed_at >= args.every * 1e9:
            printed_at = ts
            print(np.datetime64(ts, "ns"), *(f"{p:6.3f}" for p in p_up))

    listener = Listener(live, show, args.instrument_id, args.publisher_id)
    try:
        for record in records_of(args.file):
            listener.on_record(record)
    except dbn.DBNError as error:
        sys.exit(f"{args.file} is not a DBN file: {error}")
    if not printed_at:
        sys.exit("No record of that instrument and publisher left a valid book.")
    print("These were forecasts for instrument {} from publisher {}.".format(*listener.ids))


if __name__ == "__main__":
    main()
