"""A market as hftbacktest takes it, and the call of peer.py."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from leadline.data.market import LEVELS


def records(market):
    """Each event's trades at their own times, then its changed levels. One that only leaves view is left alone."""
    trades, rows, books = market.trades, [], {1: {}, -1: {}}
    starts = np.searchsorted(trades.event, np.arange(len(market) + 1)).tolist()
    prices = trades.price_nanos / market.instrument.tick_nanos
    prints = list(zip(trades.lead_ns.tolist(), trades.side.tolist(), prices, trades.size, strict=True))
    for event, ts in enumerate(market.ts.tolist()):
        rows += [
            (ts - lead_ns, True, *trade) for lead_ns, *trade in prints[starts[event] : starts[event + 1]] if trade[0]
        ]
        values, changes = market.values[event].tolist(), []
        for side, prices, sizes in (1, *values[:2]), (-1, *values[2:]):
            displayed, held = {price: size for price, size in zip(prices, sizes, strict=True) if size}, books[side]
            in_view = [price for price in held if len(displayed) < LEVELS or side * (price - prices[-1]) > 0]
            for price in [price for price in in_view if price not in displayed]:
                rows.append((ts, False, side, price, 0))
                del held[price]
            changes += [(ts, False, side, price, size) for price, size in displayed.items() if held.get(price) != size]
            held |= displayed
        rows += changes
    return dict(zip(("ts", "traded", "side", "price", "size"), map(np.array, zip(*rows, strict=True)), strict=True))


def ask_peer(python, job, **inputs):
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "inputs.npz"), Path(scratch, "outputs.npz")
        np.savez(source, **inputs)
        subprocess.run([python, Path(__file__).with_name("peer.py"), job, source, target], check=True)
        return dict(np.load(target))
