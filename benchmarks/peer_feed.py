"""A market as hftbacktest takes it, and the call of peer.py. Prices count ticks, and sizes lots."""

import subprocess
import tempfile
from pathlib import Path

import databento_dbn
import numpy as np
import pyarrow as pa
import pyarrow.csv

from leadline.data.market import MISSING, NANO
from leadline.trading.simulator.exchange_view import simulated_prints

# `action` is Databento's letter, or D for a level's new size. A trade's side is the aggressor's, or 0 if unknown.
COLUMNS = "ts", "action", "side", "price", "size", "order_id"


def records(market):
    """Returns each event's trades as the simulator meets them, then its changed levels.

    A level that only leaves view is not removed, since that would clear the queue there.
    """
    prints = simulated_prints(market, 0, len(market))[0]
    prints, rows, books = prints[prints["size"] > 0], [], {1: {}, -1: {}}  # funding has no size
    starts = np.searchsorted(prints["event"], np.arange(len(market) + 1)).tolist()
    trade_ts = np.maximum(market.ts[prints["event"]] - prints["lead_ns"], market.ts[(prints["event"] - 1).clip(0)])
    columns = trade_ts, prints["side"], prints["price_nanos"] / market.instrument.tick_nanos, prints["size"]
    trades = [(ts, "T", *trade, 0) for ts, *trade in zip(*columns, strict=True)]
    for event, ts in enumerate(market.ts.tolist()):
        rows += trades[starts[event] : starts[event + 1]]
        values, changes = market.values[event].tolist(), []
        for side, prices, sizes in (1, *values[:2]), (-1, *values[2:]):
            displayed, held = {price: size for price, size in zip(prices, sizes, strict=True) if size}, books[side]
            deepest = prices[len(displayed) - 1]
            for price in [price for price in held if side * (price - deepest) > 0 and price not in displayed]:
                rows.append((ts, "D", side, price, 0, 0))
                del held[price]
            changes += [(ts, "D", side, price, size, 0) for price, size in displayed.items() if held.get(price) != size]
            held |= displayed
        rows += changes
    return _as_columns(rows)


def order_records(path, market):
    """Returns the records of a Databento MBO file of one book, without Leadline's reader.

    hftbacktest's cancel removes the whole order, so a partial one becomes a modify.
    """
    rows, sizes, instrument = [], {}, market.instrument
    for ts, action, side, price, size, order_id in _read_mbo(path):
        if action == "C" and size < sizes[order_id]:
            action, size = "M", sizes[order_id] - size
        if action in "AM":
            sizes[order_id] = size
        lots = size * NANO // instrument.lot_nanos
        ticks = 0 if price == MISSING else price / instrument.tick_nanos
        rows.append((ts, action, (side == "B") - (side == "A"), ticks, lots, order_id))
    return _as_columns(rows)


def _as_columns(rows):
    return dict(zip(COLUMNS, map(np.array, zip(*rows, strict=True)), strict=True))


def _read_mbo(path):
    with pa.input_stream(path) as stream:
        if ".dbn" in Path(path).suffixes:
            _, *records = databento_dbn.DBNDecoder().write_and_decode(stream.read())
            return [(r.ts_recv, str(r.action), str(r.side), r.price, r.size, r.order_id) for r in records]
        table = pyarrow.csv.read_csv(stream)
    prices = [MISSING if price is None else round(price * NANO) for price in table["price"].to_pylist()]
    columns = [table[name].to_pylist() for name in ("action", "side", "size", "order_id")]
    return zip(table["ts_recv"].cast("int64").to_pylist(), *columns[:2], prices, *columns[2:], strict=True)


def ask_peer(python, job, **inputs):
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
        np.savez(source, **inputs)
        subprocess.run([python, Path(__file__).with_name("peer.py"), job, source, target], check=True)
        return dict(np.load(target))
